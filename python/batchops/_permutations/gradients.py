"""Derivatives of shuffle and apply_permutation. Both are linear, and each one's transpose is
another permutation, so every order of derivative is the same kernel again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from batchops._native import ops
from batchops._permutations.dims import length_along

_shuffle, _apply = ops.shuffle.default, ops.apply_permutation.default


def is_transformed() -> bool:
    """Whether forward-mode AD or a torch.func transform may be watching the tensors."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def shuffle(
    x: Tensor, key: Tensor, dim: list[int], per: list[int], k: int | None, inverse: bool
) -> Tensor:
    return _call(_shuffle, x, key, (dim, per, k, inverse))


def apply_permutation(
    x: Tensor, perm: Tensor, dim: list[int], per: list[int], inverse: bool, n: int | None = None
) -> Tensor:
    return _call(_apply, x, perm, (dim, per, inverse, n))


def _call(op: Callable[..., Tensor], x: Tensor, order: Tensor, options: tuple[Any, ...]) -> Tensor:
    """The cheapest way to call `op` that keeps every derivative in use right."""
    if torch.compiler.is_compiling():
        return op(x, order, *options)
    if x.requires_grad or is_transformed():
        permuted: Tensor = _Permute.apply(x, order, _Call(op, options, length_along(x, options[0])))
        return permuted
    with torch._C._AutoDispatchBelowAutograd():  # skips a round trip through Python
        return op(x, order, *options)


@dataclass
class _Call:
    """One call of either op, apart from its tensors: `x`, and the key or perm in `order`."""

    op: Callable[..., Tensor]
    options: tuple[Any, ...]
    source_length: int

    def transposed(self, grad: Tensor, order: Tensor) -> Tensor:
        n = self.source_length
        if self.op is _apply:
            dim, per, inverse, _ = self.options
            return apply_permutation(grad, order, dim, per, not inverse, None if inverse else n)
        dim, per, k, inverse = self.options
        if k is None or len(dim) > 1:
            return shuffle(grad, order, dim, per, None, not inverse)
        batch = [grad.shape[each] for each in per]
        kept = ops.randperm_batched(order, batch, n, k, None, None, 0, False, inverse)
        return apply_permutation(grad, kept, dim, per, True, n)


class _Permute(torch.autograd.Function):
    """Unlike the formula registered below, this serves forward mode and torch.func."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, order: Tensor, call: _Call) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            return call.op(x, order, *call.options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, order, ctx.call = inputs
        ctx.save_for_backward(order)
        ctx.save_for_forward(order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.call.transposed(grad, *ctx.saved_tensors), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        (order,) = ctx.saved_tensors
        return _call(ctx.call.op, tangent, order, ctx.call.options)


def _register_formula(op: Any) -> None:
    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, order, *options = inputs
        ctx.call = _Call(op, tuple(options), length_along(x, options[0]))
        ctx.save_for_backward(order)

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.call.transposed(grad, *ctx.saved_tensors), None, None, None, None, None

    torch.library.register_autograd(op, backward, setup_context=save)


_register_formula(_shuffle)
_register_formula(_apply)
