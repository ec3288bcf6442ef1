"""The derivative ops under autograd, torch.func and torch.compile, and with bad arguments."""

import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from random_programs import QUANTITIES, gradients_of, mlp, random_case
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from batchops._derivatives.encoding import decode, encode
from batchops._derivatives.fused import prepare
from batchops._derivatives.program import Request
from batchops._native import ops


def small(batch=(5,), want=QUANTITIES):
    return mlp((2, 4, 3, 2), batch, want)


def arguments(case):
    return encode(case.program, case.request), case.inputs, case.parameters


def through_prepared(case):
    return case.fused()


def through_the_op(case):
    return ops.derivatives(*arguments(case))


def through_the_backward_op(case):
    gradients = [result.sin() for result in case.fused()]
    return ops.derivatives_backward(*arguments(case), gradients, [0, 2, 3])


def through_parameter_jacobian(case):
    return case.parameter_jacobian([True] * len(case.parameters))


def through_the_parameter_jacobian_op(case):
    return ops.parameter_jacobian(*arguments(case), [0, 3])


ROUTES = [
    through_prepared,
    through_the_op,
    through_the_backward_op,
    through_parameter_jacobian,
    through_the_parameter_jacobian_op,
]


def as_function(route, case):
    def function(*tensors):
        return torch.cat([result.flatten() for result in route(case.with_tensors(tensors))])

    return function


@pytest.mark.parametrize("seed", range(30))
def test_encoding_round_trips(seed):
    case = random_case(seed)
    assert decode(encode(case.program, case.request)) == (case.program, case.request)


def test_opcheck():
    case = small().to(torch.float32)
    gradients = [torch.randn_like(result).requires_grad_() for result in case.fused()]
    torch.library.opcheck(ops.derivatives, arguments(case))
    torch.library.opcheck(ops.parameter_jacobian, (*arguments(case), [0, 1, 4]))
    torch.library.opcheck(ops.derivatives_backward, (*arguments(case), gradients, [0, 1, 4]))
    gradients = [
        torch.randn_like(each) for each in ops.parameter_jacobian(*arguments(case), [0, 4])
    ]
    torch.library.opcheck(
        ops.parameter_jacobian_backward, (*arguments(case), gradients, [0, 1, 4], [0, 4])
    )


@pytest.mark.parametrize("route", ROUTES)
def test_higher_orders_and_forward_mode_match_finite_differences(route):
    case = small((2,))
    function = as_function(route, case)
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(function, case.tensors, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, case.tensors, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize("route", ROUTES)
def test_func_transforms(route):
    case = small()
    function, tensors = as_function(route, case), tuple(case.tensors)
    result = function(*tensors)
    everything = tuple(range(len(tensors)))
    gradients = torch.func.grad(lambda *t: function(*t).square().sum(), everything)(*tensors)
    torch.testing.assert_close(gradients, torch.autograd.grad(result.square().sum(), tensors))

    tangents = tuple(torch.randn_like(tensor) for tensor in tensors)
    tangent = torch.func.jvp(function, tensors, tangents)[1]
    slope = sum((g * t).sum() for g, t in zip(gradients, tangents, strict=True))
    torch.testing.assert_close(2 * result @ tangent, slope)

    stacked = [torch.stack(pair) for pair in zip(tensors, tangents, strict=True)]
    expected = torch.stack([result, function(*tangents)])
    torch.testing.assert_close(torch.vmap(function)(*stacked), expected)


def test_backward_under_vmap_and_forward_mode():
    case = small(want=["jacobian"])
    (result,), weight = case.fused(), case.parameters[0]

    def backward(seed):
        return torch.autograd.grad(result, weight, seed, retain_graph=True)[0]

    seeds = torch.randn(2, *result.shape, dtype=result.dtype)
    expected = torch.stack([backward(seed) for seed in seeds])
    torch.testing.assert_close(torch.vmap(backward)(seeds), expected)
    with forward_ad.dual_level():
        dual = backward(forward_ad.make_dual(seeds[0], seeds[1]))
        torch.testing.assert_close(torch.stack(forward_ad.unpack_dual(dual)), expected)


@pytest.mark.parametrize("create_graph", [False, True])
def test_inputs_computed_from_parameters_and_unused_results(create_graph):
    case = small()
    tied = replace(case, inputs=[case.inputs[0] * case.parameters[-1]])
    ours = gradients_of(tied.fused()[1::2], case.tensors, create_graph=create_graph)
    untied = replace(case, inputs=[tied.inputs[0].clone()])
    torch.testing.assert_close(ours, gradients_of(untied.by_autograd()[1::2], case.tensors))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_modes_change_no_result(route, mode):
    case = small().to(torch.float32)
    expected = route(case)
    with mode():
        torch.testing.assert_close(route(case), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    case = small()
    function = as_function(through_prepared, case)
    expected = torch.autograd.grad(function(*case.tensors).sum(), case.tensors)
    checkpoint(function, *case.tensors, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close([tensor.grad for tensor in case.tensors], expected)


def test_a_stale_backward_is_refused():
    case = small()
    loss = case.fused()[1].sum()
    with torch.no_grad():
        case.parameters[0].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_compiles_once_for_every_batch():
    case = small()
    prepared = prepare(case.program, case.request)

    def compute(x, *parameters):
        return prepared([x], parameters)[1:4]

    compiled = torch.compile(compute, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch, stance in (7, "default"), (50, "fail_on_recompile"):
        tensors = small((batch,)).tensors
        with torch.compiler.set_stance(stance):
            results = compiled(*tensors)
        expected = compute(*tensors)
        torch.testing.assert_close(results, expected)
        torch.testing.assert_close(gradients_of(results, tensors), gradients_of(expected, tensors))


@pytest.mark.parametrize("route", ROUTES)
def test_meta_tensors(route):
    case = small()
    results = route(case.map(lambda tensor: tensor.to("meta")))
    assert [result.shape for result in results] == [result.shape for result in route(case)]


@pytest.mark.parametrize("route", ROUTES)
def test_empty_batch(route):
    case = small((3, 0))
    results = route(case)
    assert results[0].shape[:2] == (3, 0)
    assert not any(gradient.any() for gradient in gradients_of(results, case.tensors))


@pytest.mark.parametrize(("wrt", "outputs"), [((), (0,)), ((1,), ()), ((), ())])
def test_no_columns(wrt, outputs):
    case = replace(small(), request=Request(("jacobian", "laplacian"), wrt, outputs))
    jacobian, laplacian = case.fused()
    assert jacobian.shape == (5, len(outputs), len(wrt))
    assert torch.equal(laplacian, laplacian.new_zeros(5, len(outputs)))
    assert not any(gradient.any() for gradient in gradients_of([laplacian], case.tensors))


def test_backward_is_deterministic():
    case = mlp((2, 30, 30, 1), (20_000,), ["laplacian"]).to(torch.float32)
    first, *others = (gradients_of(case.fused(), case.tensors) for _ in range(5))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


PEAK_MEMORY_PROBE = """
import resource, sys, torch
sys.path.insert(0, {tests!r})
from random_programs import mlp

def peak_after(batch, calls):
    case = mlp((2, 50, 50, 1), (1,), ["laplacian"]).to(torch.float32)
    case.inputs = [torch.randn(2, batch).T]
    for _ in range(calls):
        case.fused()[0].sum().backward()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

print(peak_after(10**4, 5), peak_after(1, 10**4), peak_after(10**6, 1))
"""


def test_memory_grows_with_neither_the_calls_nor_the_batch():
    probe = PEAK_MEMORY_PROBE.format(tests=str(Path(__file__).parent))
    output = subprocess.check_output([sys.executable, "-c", probe])
    start, after_many_calls, after_a_large_batch = map(int, output.split())
    assert after_many_calls - start < 1e6
    inputs_and_results = 10**6 * 3 * 4
    assert after_a_large_batch - start < inputs_and_results + 4e6


def without_storage(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t, x, p: (t, [], p), "inputs must hold"),
        (lambda t, x, p: (t, [x[0][0, 0]], p), "dim of features"),
        (lambda t, x, p: (t, [x[0][:, :1]], p), r"inputs\[0\] must have 2 features"),
        (lambda t, x, p: (t, [x[0], x[0][1:]], p), r"inputs\[1\] must have batch shape"),
        (lambda t, x, p: (t, x, p[:-1]), "parameters: the program reads number 5"),
        (lambda t, x, p: (t, x, [p[0].T, *p[1:]]), r"parameters\[0\] must have shape \[4, 2\]"),
        (lambda t, x, p: (t, x, [p[0].float(), *p[1:]]), r"parameters\[0\] must have the dtype"),
        (lambda t, x, p: (t, x, [without_storage(p[0]), *p[1:]]), "no memory behind it"),
        (lambda t, x, p: (t, [x[0].long()], [each.long() for each in p]), "must be float16"),
        (lambda t, x, p: ("", x, p), "program: expected"),
        (lambda t, x, p: (t.replace("value", "volume"), x, p), "expected a quantity"),
        (lambda t, x, p: (t.replace("wrt 0 2", "wrt 1 2"), x, p), "wrt names column 2"),
        (lambda t, x, p: (t.replace("wrt 0 2", "wrt 0 1"), x, p), "divergence needs"),
        (lambda t, x, p: (t.replace("outputs 0 2", "outputs 1 2"), x, p), "a run that fits"),
        (lambda t, x, p: (t.replace("linear 4 0", "linear 4 1"), x, p), "an earlier step"),
    ],
)
def test_bad_arguments_are_named(spoil, message):
    spoiled = spoil(*arguments(small().map(torch.Tensor.detach)))
    for op, rest in [
        (ops.derivatives, ()),
        (ops.parameter_jacobian, ([0],)),
        (ops.derivatives_backward, ([result.detach() for result in small().fused()], [0])),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            op(*spoiled, *rest)


@torch.no_grad()
def test_bad_gradients_and_choices_are_named():
    case = small(want=["value"])
    (value,) = case.fused()
    for chosen in [-1], [7], [1, 1], [2, 1]:
        with pytest.raises(ValueError, match="chosen must ascend"):
            ops.derivatives_backward(*arguments(case), [value], chosen)
        with pytest.raises(ValueError, match="chosen must ascend"):
            ops.parameter_jacobian(*arguments(case), chosen)
    for gradients in [], [value[1:]], [value.float()]:
        with pytest.raises(ValueError, match="gradients"):
            ops.derivatives_backward(*arguments(case), gradients, [0])


@torch.no_grad()
def test_a_mistyped_program_is_refused_or_means_the_same_to_every_reader():
    rng, accepted = random.Random(0), 0
    for seed in range(60):
        case = random_case(seed)
        text, inputs, parameters = arguments(case)
        for _ in range(20):
            words = text.split(" ")
            words[rng.randrange(len(words))] = str(rng.choice([-(2**60), 0, 1, 2, 3, 2**31, 2**70]))
            try:
                results = ops.derivatives(" ".join(words), inputs, parameters)
            except ValueError:
                continue
            with forward_ad.dual_level():
                expected = ops.derivatives(" ".join(words), inputs, parameters)
            if all(each.isfinite().all() for each in expected):
                torch.testing.assert_close(results, expected)
                accepted += 1
    assert accepted > 50
