"""Derivatives of shuffle and apply_permutation. Both are linear, and each one's transpose is
another permutation, so every order of derivative is the same kernel again."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from batchops._native import ops
from batchops._permutations.dims import length_along


def is_transformed() -> bool:
    """Whether forward-mode AD or a torch.func transform may be watching the tensors."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, order, *ctx.options = inputs
    ctx.length = length_along(x, ctx.options[0])
    ctx.save_for_backward(order)


def _shuffle_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (key,), (dim, per, k, inverse) = ctx.saved_tensors, ctx.options
    if k is None or len(dim) > 1:
        return shuffle(grad, key, dim, per, None, not inverse), *[None] * 5
    batch = [grad.shape[each] for each in per]
    kept = ops.randperm_batched(key, batch, ctx.length, k, None, None, 0, False, inverse)
    return apply_permutation(grad, kept, dim, per, True, ctx.length), *[None] * 5


def _apply_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (perm,), (dim, per, inverse, _) = ctx.saved_tensors, ctx.options
    n = None if inverse else ctx.length
    return apply_permutation(grad, perm, dim, per, not inverse, n), *[None] * 5


def _differentiable(op: Any, backward: Any) -> Any:
    """`op`, called in the cheapest way that keeps every derivative in use right."""
    torch.library.register_autograd(op, backward, setup_context=_save)

    def save_for_both_modes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _save(ctx, inputs, output)
        ctx.save_for_forward(inputs[1])

    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return call(tangent, ctx.saved_tensors[0], *ctx.options)

    # The registered formula serves neither forward mode nor torch.func, and this one cannot be
    # compiled.
    function: Any = type(
        "Permute",
        (torch.autograd.Function,),
        {
            "generate_vmap_rule": True,
            "forward": staticmethod(lambda *arguments: op(*arguments)),
            "setup_context": staticmethod(save_for_both_modes),
            "backward": staticmethod(backward),
            "jvp": staticmethod(jvp),
        },
    )

    def call(x: Tensor, *rest: Any) -> Any:
        if is_transformed():
            return function.apply(x, *rest)
        if x.requires_grad or torch.compiler.is_compiling():
            return op(x, *rest)
        with torch._C._AutoDispatchBelowAutograd():  # skips a round trip through Python
            return op(x, *rest)

    return call


shuffle = _differentiable(ops.shuffle.default, _shuffle_backward)
apply_permutation = _differentiable(ops.apply_permutation.default, _apply_backward)


# The in-place ops record no gradient and say so themselves, and a permutation commutes with lazy
# conjugation and negation, so torch's fallbacks for those keys have nothing to add.
_library = torch.library.Library("batchops", "IMPL")
for _name in (
    "randperm_batched",
    "randperm_batched_",
    "permute_copy_",
    "shuffle_",
    "shuffle_weights_",
):
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
for _name in ("shuffle_", "shuffle_weights_"):
    _library.impl(_name, torch.library.fallthrough_kernel, "Conjugate")
    _library.impl(_name, torch.library.fallthrough_kernel, "Negative")


def needs_recording(dst: Tensor, src: Tensor) -> bool:
    """Whether writing values of `src` into `dst` has to go through autograd.

    A parameter, or a view of one, is overwritten as torch.nn.init does, with no record.
    """
    if is_transformed():
        return True
    if not (torch.is_grad_enabled() and (dst.requires_grad or src.requires_grad)):
        return False
    owner = dst if dst._base is None else dst._base
    return not (owner.is_leaf and dst.requires_grad)


def unrecorded(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor
