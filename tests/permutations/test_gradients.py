import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

from batchops import (
    apply_permutation,
    permute_copy_,
    randperm_batched,
    shuffle,
    shuffle_,
    shuffle_weights_,
)

PERM = randperm_batched(3, 4, seed=0)
FUNCTIONS = {
    "shuffle": lambda x: shuffle(x, 1, per=0, seed=1),
    "shuffle, inverse": lambda x: shuffle(x, (0, 2), inverse=True, seed=1),
    "shuffle, first k": lambda x: shuffle(x, 1, per=0, k=2, seed=1),
    "shuffle, first k of inverse": lambda x: shuffle(x, 1, k=3, inverse=True, seed=1),
    "shuffle, first k of two dims": lambda x: shuffle(x, (1, 2), per=0, k=3, seed=1),
    "shuffle, first k of dims apart": lambda x: shuffle(x, (2, 0), per=1, k=5, seed=1),
    "shuffle_": lambda x: shuffle_(2 * x, 1, per="all", seed=1),
    "shuffle_ of a slice": lambda x: shuffle_((2 * x)[1:], 1, seed=1),
    "apply": lambda x: apply_permutation(x, PERM, 1),
    "apply, inverse": lambda x: apply_permutation(x, PERM, 1, inverse=True),
    "apply, first k": lambda x: apply_permutation(x, PERM[:, :2], 1),
    "apply, spread": lambda x: apply_permutation(x, 2 * PERM, 1, inverse=True, n=9),
    "apply, first k of two dims": lambda x: apply_permutation(x, PERM[0], (1, 0)),
    "op": lambda x: torch.ops.batchops.shuffle(x, torch.tensor(1), [1], [0]),
    "op, dims from the end": lambda x: torch.ops.batchops.shuffle(x, PERM[0, 0], [-2, -3], [-1], 5),
    "permute_copy_": lambda x: permute_copy_(x.new_zeros(x.shape), x, PERM, 1),
    "permute_copy_ in place": lambda x: permute_copy_(*[2 * x] * 2, PERM, 1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_derivatives_match_finite_differences(name):
    x = torch.randn(3, 4, 2, dtype=torch.float64, requires_grad=True)
    assert gradcheck(FUNCTIONS[name], x, check_forward_ad=True)
    assert gradgradcheck(lambda x: FUNCTIONS[name](x) ** 2, x, check_fwd_over_rev=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_torch_func_matches_autograd(name):
    def loss(x):
        return (FUNCTIONS[name](x.sin()).flatten().cumsum(0) ** 3).sum()

    x = torch.randn(3, 4, 2, dtype=torch.float64)
    expected = torch.autograd.functional.hessian(loss, x)
    torch.testing.assert_close(torch.func.jacrev(torch.func.grad(loss))(x), expected)
    torch.testing.assert_close(
        torch.func.jacfwd(torch.func.jacfwd(loss, randomness="same"), randomness="same")(x),
        expected,
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_same_shuffle(reentrant):
    x = torch.randn(8, 50, requires_grad=True)
    kept = checkpoint(lambda x: shuffle(x, 1, per=0, k=10) ** 2, x, use_reentrant=reentrant)
    kept.sum().backward()
    torch.testing.assert_close((x.grad**2).sum(1) / 4, kept.sum(1))
    assert ((x.grad != 0).sum(1) == 10).all()


WRITES = {
    "shuffle_": lambda w: shuffle_(w, 0),
    "permute_copy_": lambda w: permute_copy_(w, w, [1, 0, 2], 0),
    "shuffle_weights_": lambda w: shuffle_weights_({"weight": w}),
    "op": lambda w: torch.ops.batchops.shuffle_(w, torch.tensor(1), [0], []),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_between_forward_and_backward_is_caught(name, mode):
    layer = torch.nn.Linear(3, 3)
    loss = layer(torch.randn(2, 3, requires_grad=True)).sum()
    with mode():
        WRITES[name](layer.weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_redrawing_saved_indices_is_caught():
    perm = randperm_batched((), 5)
    loss = apply_permutation(torch.randn(5, requires_grad=True), perm, 0).sum()
    randperm_batched((), 5, out=perm)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
