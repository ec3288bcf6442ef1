"""The fused derivative kernels of every back end, against float64 autograd on the CPU."""

import contextlib
from dataclasses import dataclass, replace

import pytest
import torch
from random_programs import CONSTANTS, QUANTITIES, Case, gradients_of, mlp, random_case

from batchops._derivatives import interpret
from batchops._derivatives.program import Activation, Function, Input, Linear, Multiply, Request

# One count of CPU threads is enough here, where the references take most of the time.
pytestmark = pytest.mark.parametrize(
    "back_end",
    [
        pytest.param(name, marks=getattr(pytest.mark, "kernels" if name == "cpu2" else name))
        for name in ("cpu2", "emulated_cuda", "emulated_metal", "cuda", "mps")
    ],
    indirect=True,
)

TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


@dataclass
class Target:
    """Where the kernels run."""

    device: torch.device
    dtypes: list[torch.dtype]  # float32, and float64 where it exists
    is_emulated: bool

    def require(self, dtype):
        if dtype not in self.dtypes:
            pytest.skip("Metal has no float64")

    def shorten(self, case):
        """The emulator is slow, so it gets little more than one tile of samples."""
        if not self.is_emulated or case.inputs[0].dim() == 1:
            return case
        count = -(-5 // case.inputs[0][0, ..., 0].numel())
        return replace(case, inputs=[x[:count] for x in case.inputs]).to(case.inputs[0].dtype)

    def fused(self, case):
        return [result.cpu() for result in case.map(lambda t: t.to(self.device)).fused()]


@pytest.fixture
def target(back_end):
    device = torch.empty(0).device
    dtypes = [torch.float32] + [torch.float64] * (back_end not in ("mps", "emulated_metal"))
    with contextlib.nullcontext() if device.type == "cpu" else torch.device("cpu"):
        yield Target(device, dtypes, back_end.startswith("emulated"))


def assert_near(actual, expected, dtype):
    assert len(actual) == len(expected)
    tolerance = TOLERANCES[dtype] * max([1, *(each.abs().max().item() for each in expected)])
    for got, wanted in zip(actual, expected, strict=True):
        assert got.dtype == dtype
        torch.testing.assert_close(got.cpu().double(), wanted, rtol=0, atol=tolerance)


def assert_matches_autograd(case, target, dtypes=None):
    expected = case.by_autograd()
    gradients = gradients_of(expected, case.tensors)
    for dtype in dtypes or target.dtypes:
        converted = case.to(dtype).on(target.device)
        results = converted.fused()
        assert_near(results, expected, dtype)
        assert_near(gradients_of(results, converted.tensors), gradients, dtype)


@pytest.mark.parametrize("seed", range(150))
def test_random_programs(target, seed):
    assert_matches_autograd(target.shorten(random_case(seed)), target)


@pytest.mark.parametrize("seed", range(40))
def test_plain_torch_path_on_random_programs(target, seed):
    if target.is_emulated:
        pytest.skip("this path launches no kernel")
    case, dtype = random_case(seed), target.dtypes[-1]
    moved = case.to(dtype).on(target.device)
    results = interpret.differentiate(case.program, case.request, moved.inputs, moved.parameters)
    expected = case.by_autograd()
    assert_near(results, expected, dtype)
    assert_near(gradients_of(results, moved.tensors), gradients_of(expected, case.tensors), dtype)


@pytest.mark.parametrize(
    ("widths", "batch", "want"),
    [
        pytest.param((1, 20, 20, 400), 100, ["value", "jacobian"], id="wide output"),
        pytest.param((12, 64, 64, 8), 1, ["value", "jacobian", "hessian"], id="features in lanes"),
        pytest.param((40, 33, 33, 1), 35, ["hessian"], id="forward over reverse"),
        pytest.param((4, 50, 70, 70, 2), 35, ["hessian", "laplacian"], id="from adjoints"),
        pytest.param((70, 130, 70), 19, ["divergence"], id="many directions"),
        pytest.param((60, 150, 150, 1), 70, ["laplacian"], id="small tiles"),
        pytest.param((2, 9, 9, 1), 40_001, ["laplacian"], id="threads and double totals"),
    ],
)
def test_shapes_that_reach_each_path(target, widths, batch, want):
    assert_matches_autograd(target.shorten(mlp(widths, (batch,), want)), target)


@pytest.mark.parametrize(
    ("widths", "batch", "want"),
    [
        pytest.param((13, 37, 2), 50, ["hessian_diagonal", "jacobian"], id="derived matrices"),
        pytest.param((9, 37, 9), 3, ["divergence", "laplacian"], id="derived vectors"),
        pytest.param((50, 21, 1), 2, ["hessian"], id="derived blocks of rows"),
        pytest.param((11, 70, 45, 2), 33, ["hessian"], id="dots of samples"),
        pytest.param((11, 70, 45, 2), 3, ["hessian"], id="dots of features"),
        pytest.param((34, 90, 67, 3), 2, ["hessian_diagonal"], id="dots shared by outputs"),
        pytest.param((5, 6, 23, 19), 2, ["hessian", "jacobian"], id="squares of a table"),
        pytest.param((3, 1030, 1030, 1), 1, ["jacobian"], id="threads share, weights in place"),
        pytest.param((3, 1030, 1030, 1), 21, ["jacobian"], id="threads share, weights packed"),
        pytest.param((20, 2100, 270, 20), 1, ["divergence"], id="slabs of a deep product"),
        pytest.param((30, 260, 260, 1), 12, ["laplacian"], id="tiles of features, prefetched"),
        pytest.param((2, 5, 300, 1), 203, ["jacobian"], id="flipped gradients"),
    ],
)
def test_shapes_that_reach_each_cpu_path(target, widths, batch, want):
    if target.is_emulated:
        pytest.skip("too much work for the emulator")
    case = mlp(widths, (batch,), want)
    assert_matches_autograd(case, target)
    dense = case.to(torch.float32).on(target.device)
    by_columns = dense.map(lambda t: t.t().contiguous().t())
    found = [(each.fused(), each.tensors) for each in (dense, by_columns)]
    bits = [[*results, *gradients_of(results, tensors)] for results, tensors in found]
    torch.testing.assert_close(*bits, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(40))
def test_second_derivatives_of_one_output_in_every_input(target, seed):
    case = target.shorten(random_case(seed))
    wrt = tuple(range(sum(x.shape[-1] for x in case.inputs)))[: 5 if target.is_emulated else 20]
    want = ("hessian", "laplacian") if seed % 2 else ("hessian_diagonal", "jacobian")
    request = Request(want, wrt[::-1], case.request.outputs[:1])
    assert_matches_autograd(replace(case, request=request), target)


@pytest.mark.parametrize(
    ("widths", "batch", "want"),
    [
        pytest.param((2, 7, 6, 1), 2045, ["laplacian"], id="two quads a tile"),
        pytest.param((1, 2, 1), 33_901, ["jacobian"], id="several tiles a block"),
        pytest.param((2, *[3] * 40, 1), 5, ["laplacian"], id="many tensors and commands"),
        pytest.param((3, 67, 129, 2), 6, ["hessian"], id="several panels"),
        pytest.param((20, 64, 64, 20), 6, ["divergence"], id="off chip"),
        pytest.param((3, 140, 140, 80, 2), 9, ["value", "hessian"], id="wide"),
        pytest.param((1, 70_000, 1), 2, ["value"], id="rows past 16 bits"),
        pytest.param((20, 64, 64, 20), 2200, ["divergence"], id="several tiles off chip"),
        pytest.param((2, 3000, 8, 1), 5000, ["jacobian"], id="several chunks"),
    ],
)
def test_shapes_that_reach_each_gpu_path(target, widths, batch, want):
    if target.is_emulated and batch * max(widths) > 140_000:
        pytest.skip("too much work for the emulator")
    assert_matches_autograd(mlp(widths, (batch,), want), target)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wide_net_with_strided_weights_and_some_outputs(target, dtype):
    case = mlp((3, 140, 140, 140), (3, 2), ["jacobian"]).to(dtype).to(torch.float64)
    case = replace(case, request=Request(("jacobian",), (2, 0), tuple(range(70, 135))))
    assert_matches_autograd(
        case.map(lambda t: t.mT.contiguous().mT if t.dim() > 1 else t), target, [dtype]
    )


@pytest.mark.parametrize(
    ("batch", "wrt", "outputs"), [((3, 0), (0,), (0,)), ((5,), (), (0,)), ((5,), (1,), ())]
)
def test_nothing_to_compute(target, batch, wrt, outputs):
    case = mlp((2, 4, 2), batch, []).to(torch.float32).on(target.device)
    case.request = Request(("jacobian", "laplacian"), wrt, outputs)
    results = case.fused()
    assert not any(each.any() for each in [*results, *gradients_of(results, case.tensors)])
    assert case.parameter_jacobian([True] * 4)[0].shape == (*batch, len(outputs), 4, 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("features", "batch"), [(3, 1), (3, 300), (1, 40), (2, 40), (6, 2)])
def test_half_types_round_only_their_results(target, dtype, features, batch):
    case = mlp((features, 40, 40, features), (batch,), QUANTITIES).to(dtype).to(torch.float64)
    assert_matches_autograd(target.shorten(case), target, [dtype])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_is_read_and_rounded_as_torch_does(target, dtype):
    bits = torch.arange(-(2**15), 2**15, 257 if target.is_emulated else 1).to(torch.int16)
    x = bits.view(dtype)[1:, None]
    for scale in 1.0, 1.5, 2.0**-7, 3.0**-5:
        program = (Input(1, 0), Activation(1, 0, Function.AFFINE, scale, 0.0))
        (found,) = target.fused(Case(program, Request(("value",), (0,), (0,)), [x], []))
        expected = (x.float() * scale).to(dtype)
        flushed = 0 if target.device.type == "cpu" else torch.finfo(torch.float32).tiny * 2
        torch.testing.assert_close(found, expected, rtol=0, atol=flushed, equal_nan=True)


def test_scratch_memory_from_an_earlier_call_leaves_no_trace(target):
    if target.is_emulated:
        pytest.skip("too much work for the emulator")
    case = mlp((5, 300, 300, 1), (70,), ["hessian"]).to(torch.bfloat16).on(target.device)

    def run(case):
        results = case.fused()
        return [*results, *gradients_of(results, case.tensors)]

    expected = run(case)
    run(case.map(lambda tensor: tensor * torch.nan))
    torch.testing.assert_close(run(case), expected, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(20))
def test_strides_do_not_change_the_bits(target, seed):
    def spread(tensor):
        return torch.stack([tensor, tensor], -1)[..., 1]

    def reverse_dims(tensor):
        dims = tuple(reversed(range(tensor.dim())))
        return tensor.permute(dims).contiguous().permute(dims)

    case = target.shorten(random_case(seed)).to(torch.float32).on(target.device)
    expected = case.fused()
    seeds = [torch.randn_like(result) for result in expected]
    expected += torch.autograd.grad(expected, case.tensors, seeds)
    for restride in spread, reverse_dims:
        results = case.map(restride).fused()
        results += torch.autograd.grad(results, case.tensors, [*map(restride, seeds)])
        torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(40))
def test_parameter_jacobian(target, seed):
    case = target.shorten(random_case(seed))
    needed = [index % 3 != seed % 4 for index in range(len(case.parameters))]
    chosen = [index for index, need in enumerate(needed) if need]
    rows = [x.reshape(-1, x.shape[-1]) for x in case.inputs]
    expected = []
    if chosen:
        outputs = torch.tensor(case.request.outputs)
        one_sample = torch.func.jacrev(
            lambda p, x: interpret.run_steps(case.program, x, p)[-1][outputs]
        )
        by_func = torch.vmap(one_sample, (None, 0))(case.parameters, rows)
        batch = case.inputs[0].shape[:-1]
        expected = [by_func[index].reshape(*batch, *by_func[index].shape[1:]) for index in chosen]
    for dtype in target.dtypes:
        converted = case.to(dtype).on(target.device)
        results = converted.parameter_jacobian(needed)
        assert [result is not None for result in results] == needed
        results = [results[index] for index in chosen]
        assert_near(results, expected, dtype)
        for used in slice(None), slice(1, None, 2):
            found = gradients_of(results[used], converted.tensors)
            assert_near(found, gradients_of(expected[used], case.tensors), dtype)


@pytest.mark.parametrize("tied", [False, True])
def test_parameter_jacobian_of_a_half_type(target, tied):
    case = mlp((3, 20, 20, 20, 2), (50,), []).to(torch.bfloat16).on(target.device)
    if tied:
        case.program = (*case.program[:5], replace(case.program[5], weight=2), *case.program[6:])
    wide = case.to(torch.float32)
    results = case.parameter_jacobian([True] * 8)
    expected = wide.parameter_jacobian([True] * 8)
    torch.testing.assert_close(results, [each.bfloat16() for each in expected], rtol=0, atol=0)
    gradients = [each.cpu().double() for each in gradients_of(expected, wide.tensors)]
    assert_near(gradients_of(results, case.tensors), gradients, torch.bfloat16)


def error(actual, expected):
    return (actual.double() - expected).square().mean().sqrt().item()


@pytest.mark.parametrize("function", Function)
def test_error_is_within_twice_autograds(target, function):
    widths = (3, 64, 3) if function == Function.EXP else (3, 64, 64, 3)
    single = mlp(widths, (40 if target.is_emulated else 500,), QUANTITIES, function).to(
        torch.float32
    )
    double = single.to(torch.float64)
    results = [target.fused(single), single.by_autograd(), double.by_autograd()]
    for each, case in zip(results, [single, single, double], strict=True):
        each.append(torch.cat([part.flatten() for part in gradients_of(each, case.tensors)]))
    for ours, torchs, exact in zip(*results, strict=True):
        assert error(ours, exact) <= 2 * error(torchs, exact)


def activation_orders(function, points, method, constants=None):
    """An activation and its three derivatives at each point."""
    constants = constants or CONSTANTS.get(function, ())
    program = (Input(1, 0), Activation(1, 0, function, *constants))
    x = points[:, None].clone().requires_grad_()
    results = method(Case(program, Request(("value", "jacobian", "hessian"), (0,), (0,)), [x], []))
    results += torch.autograd.grad(results[2].sum() + 0 * x.sum(), x)
    return [result.detach().flatten() for result in results]


@pytest.mark.parametrize("function", Function)
def test_activation_error_is_within_twice_autograds(target, function):
    points = torch.linspace(-9, 9, 501 if target.is_emulated else 20_001)
    if function == Function.RSQRT:
        points = (points + 9.5) ** 2
    exact = activation_orders(function, points.double(), Case.by_autograd)
    ours = activation_orders(function, points, target.fused)
    torchs = activation_orders(function, points, Case.by_autograd)
    for order in range(4):
        assert error(ours[order], exact[order]) <= 2 * error(torchs[order], exact[order])
    if torch.float64 in target.dtypes:
        ours = activation_orders(function, points.double(), target.fused)
        torch.testing.assert_close(ours, exact, rtol=4e-15, atol=4e-14)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("function", [Function.TANH, Function.SIN, Function.ELU])
def test_relative_accuracy_near_zero(target, function, dtype):
    target.require(dtype)
    points = -torch.logspace(-30, -0.5, 200 if target.is_emulated else 2000, dtype=dtype)
    exact = activation_orders(function, points.double(), Case.by_autograd, (1.0, 1.0))[0]
    ours = activation_orders(function, points, target.fused, (1.0, 1.0))[0]
    torch.testing.assert_close(ours.double(), exact, rtol=1.5 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sine_of_large_arguments(target, dtype):
    target.require(dtype)
    points = torch.logspace(0, 30, 500 if target.is_emulated else 20_000, dtype=dtype)
    sine, cosine, *_ = activation_orders(Function.SIN, points, target.fused, (1.0, 0.0))
    eps = torch.finfo(dtype).eps * (1 if target.device.type == "cpu" else 2)  # as each GPU promises
    torch.testing.assert_close(sine.double(), points.double().sin(), rtol=0, atol=eps)
    torch.testing.assert_close(cosine.double(), points.double().cos(), rtol=0, atol=eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_exp_covers_the_whole_range(target, dtype):
    target.require(dtype)
    limits = torch.finfo(dtype)
    points = torch.linspace(-1.1, 1.1, 301 if target.is_emulated else 5001, dtype=dtype)
    points *= torch.tensor(limits.max, dtype=dtype).log()
    ours = activation_orders(Function.EXP, points, target.fused)[0]
    torch.testing.assert_close(ours, points.exp(), rtol=2 * limits.eps, atol=5 * limits.tiny)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("function", sorted(set(Function) - {Function.EXP, Function.RSQRT}))
def test_saturation_is_finite_and_nan_passes(target, function, dtype):
    target.require(dtype)
    sizes = torch.tensor([20, 50, 89, 200, 800, 1e4, 1e13, 1e20, 1e38], dtype=dtype)
    points = torch.cat([sizes, -sizes, torch.tensor([torch.nan])])
    orders = activation_orders(function, points, target.fused)
    assert all(order[:-1].isfinite().all() for order in orders)
    expected = activation_orders(function, points, Case.by_autograd)
    assert orders[0][-1].isnan()
    assert orders[1][-1].isnan() or orders[1][-1] == expected[1][-1]


@pytest.mark.parametrize(
    ("function", "constants", "kink"),
    [
        (Function.RELU, (0.0, 0.0), 0.0),
        (Function.LEAKY_RELU, (0.2, 0.0), 0.0),
        (Function.ELU, (1.6, 1.05), 0.0),
        (Function.SOFTPLUS, (2.0, 1.0), 0.5),
    ],
)
def test_kinks_follow_autograd(target, function, constants, kink):
    def plain(case):
        return interpret.differentiate(case.program, case.request, case.inputs, case.parameters)

    points = torch.tensor([kink, -kink], dtype=target.dtypes[-1])
    expected = activation_orders(function, points, Case.by_autograd, constants)
    for method in target.fused, plain:
        torch.testing.assert_close(activation_orders(function, points, method, constants), expected)


@pytest.mark.parametrize("batch", [3, 21, 150])
@pytest.mark.parametrize("width", [1, 37])
def test_idle_lanes_add_nothing_where_a_model_is_singular_at_zero(target, width, batch):
    program = (
        Input(3, 0),
        Multiply(3, 0, 0),
        Linear(width, 1, 0),
        Activation(width, 2, Function.RSQRT),
        Linear(30, 3, 1),
    )
    generator = torch.Generator().manual_seed(0)
    x, *weights = (
        torch.rand(each, generator=generator) + 0.5
        for each in [(batch, 3), (width, 3), (30, width)]
    )
    case = Case(program, Request(("jacobian",), (0, 1, 2), tuple(range(30))), [x], weights)
    assert_matches_autograd(target.shorten(case.to(torch.float64)), target)


@pytest.mark.parametrize("batch", [3, 50])
def test_a_nan_stays_in_its_sample(target, batch):
    case = target.shorten(mlp((3, 20, 20, 3), (batch,), QUANTITIES).to(target.dtypes[-1]))
    poisoned = case.inputs[0].detach().clone()
    poisoned[1, 0] = torch.nan
    others = torch.arange(len(poisoned)) != 1
    results = target.fused(replace(case, inputs=[poisoned]))
    for clean, result in zip(target.fused(case), results, strict=True):
        assert result[1].isnan().all()
        assert torch.equal(result[others], clean[others])
