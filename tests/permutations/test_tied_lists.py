"""permute_copy_ on lists in which one tensor stands several times."""

import numpy as np
import pytest
import torch

from batchops import permute_copy_

PERM = torch.tensor([1, 2, 3, 4, 5, 0])

# Each writes to `w` from its own or from `v`'s values; then what `w` must hold.
CASES = {
    "twice": (lambda w, v: ([w, w], [w, w], 1), lambda w, v: w[:, PERM]),
    "aliases": (lambda w, v: ([w.detach(), v, w[:]], [w[:], v, w], -1), lambda w, v: w[:, PERM]),
    "two dims": (lambda w, v: ([w] * 4, [w] * 4, [0, 1, 1, -2]), lambda w, v: w[PERM][:, PERM]),
    "transposed": (lambda w, v: ([w, w.T], [w, w.T], [0, 1]), lambda w, v: w[PERM]),
    "transposed, the other dim": (
        lambda w, v: ([w, w.T], [w, w.T], 0),
        lambda w, v: w[PERM][:, PERM],
    ),
    "reshaped": (
        lambda w, v: ([w, w.view(6, 2, 3)], [w, w.view(6, 2, 3)], [1, (1, 2)]),
        lambda w, v: w[:, PERM],
    ),
    "from its transpose": (lambda w, v: ([w, w], [w.T, w.T], 0), lambda w, v: w.T[PERM]),
    "from another": (lambda w, v: ([w, w], [v, v], 0), lambda w, v: v[PERM]),
    "from another, two dims": (
        lambda w, v: ([w, w, w], [v, v, v], [0, 1, 0]),
        lambda w, v: v[PERM][:, PERM],
    ),
    "from one that has changed": (
        lambda w, v: ([w, v, w], [v, v, v], 0),
        lambda w, v: v[PERM][PERM],
    ),
    "a repeat changes no source": (
        lambda w, v: ([v, w, v, w], [v] * 4, [0, 0, 0, 1]),
        lambda w, v: v[PERM][PERM][:, PERM],
    ),
    "halves are no tie": (
        lambda w, v: ([w[:, :3], w[:, 3:], w[:, :3]], [w[:, :3], w[:, 3:], w[:, :3]], 0),
        lambda w, v: w[PERM],
    ),
}


def writer(case):
    def write(w, v):
        dst, src, dim = CASES[case][0](w, v)
        permute_copy_(dst, src, PERM, dim)

    return write


@pytest.mark.parametrize("case", CASES)
@pytest.mark.usefixtures("back_end")
def test_eager(case):
    w, v = torch.randn(6, 6), torch.randn(6, 6)
    expected = CASES[case][1](w, v)
    dst, src, dim = CASES[case][0](torch.nn.Parameter(w), v)
    permute_copy_(dst, src, PERM.to(w.device), dim)
    assert torch.equal(w, expected)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compiled(case, mode):
    torch.compiler.reset()
    w, v = torch.randn(6, 6), torch.randn(6, 6)
    expected = CASES[case][1](w, v)
    with mode():
        torch.compile(writer(case), fullgraph=True, backend="aot_eager")(w, v)
    assert torch.equal(w, expected)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_with_aliases_as_inputs(backend):
    torch.compiler.reset()
    w, other = torch.randn(6, 6), torch.randn(6)
    expected, listed = (w[PERM], other[PERM]), [w.detach(), other, w.detach()]
    torch.compile(lambda x: permute_copy_(x, x, PERM, 0), fullgraph=True, backend=backend)(listed)
    assert torch.equal(w, expected[0]) and torch.equal(other, expected[1])


@pytest.mark.parametrize("case", [case for case in CASES if case != "aliases"])
@pytest.mark.parametrize("how", ["recorded", "compiled", "vmap"])
def test_with_gradients_and_transforms(case, how):
    def function(w, v):
        w = w.clone()
        writer(case)(w, v.clone())
        return w

    torch.compiler.reset()
    inputs = [torch.randn(6, 6, requires_grad=True) for _ in "wv"]
    if how == "vmap":
        got = torch.vmap(function)(*(each[None] for each in inputs))[0]
    elif how == "compiled":
        got = torch.compile(function, fullgraph=True, backend="aot_eager")(*inputs)
    else:
        got = function(*inputs)
    expected, cotangent = CASES[case][1](*inputs), torch.randn(6, 6)
    assert torch.equal(got, expected)
    gradients = (
        torch.autograd.grad(each, inputs, cotangent, materialize_grads=True)
        for each in (got, expected)
    )
    torch.testing.assert_close(*gradients)


def test_arrays():
    w = np.arange(36.0).reshape(6, 6)
    expected = w[PERM.numpy()]
    permute_copy_([w, w.T], [w, w.T], PERM, [0, 1])
    assert (w == expected).all()
    reversed_source = np.arange(36.0).reshape(6, 6)[::-1]
    permute_copy_([w, w], [reversed_source] * 2, PERM, [0, 1])
    assert (w == reversed_source[PERM.numpy()][:, PERM.numpy()]).all()


def test_a_write_that_autograd_refuses_is_met_before_any_other():
    first, second = torch.arange(6.0), (2 * torch.randn(12, requires_grad=True)).chunk(2)[0]
    with pytest.raises(RuntimeError, match="view"):
        permute_copy_([first, second], [first, second], PERM, 0)
    assert first.tolist() == list(range(6))
