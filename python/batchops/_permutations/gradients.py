"""Derivatives of shuffle and apply_permutation. Both are linear, and each one's transpose is
another permutation, so every order of derivative is the same kernel again."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import unwrap_if_dead
from torch.compiler import is_dynamo_compiling

from batchops._native import ops
from batchops._op_rules import (
    Mapped,
    call_below_autograd,
    in_front,
    is_transformed,
    register_differentiable,
)
from batchops._permutations.dims import after_merging

_shuffle, _apply = ops.shuffle.default, ops.apply_permutation.default


def shuffle(
    x: Tensor,
    key: Tensor,
    dim: list[int],
    per: list[int],
    k: int | None = None,
    inverse: bool = False,
) -> Tensor:
    return _call(_shuffle, x, key, dim, per, k, inverse)


def apply_permutation(
    x: Tensor,
    perm: Tensor,
    dim: list[int],
    per: list[int],
    inverse: bool = False,
    n: int | None = None,
) -> Tensor:
    return _call(_apply, x, perm, dim, per, inverse, n)


def _call(op: Callable[..., Tensor], x: Tensor, order: Tensor, *options: Any) -> Tensor:
    if not is_dynamo_compiling():
        if is_transformed():
            return _Permute.apply(x, order, _Call(op, options, x.shape))  # type: ignore[no-any-return]
        if x.requires_grad and torch.is_grad_enabled():
            return _record(unwrap_if_dead(x), order, _Call(op, options, x.shape))
    return call_below_autograd(op, x, order, *options)


@dataclass
class _Call:
    """One call of either op, apart from its tensors: `x`, and the key or perm in `order`."""

    op: Callable[..., Tensor]
    options: tuple[Any, ...]
    source_shape: torch.Size

    def transposed(self, grad: Tensor, order: Tensor) -> Tensor:
        rank = len(self.source_shape)
        dim, per = ([each % rank for each in dims] for dims in self.options[:2])
        sizes = [self.source_shape[each] for each in dim]
        n, is_merged = math.prod(sizes), grad.ndim < rank
        if self.op is _apply:
            if self.options[2]:
                return apply_permutation(grad, order, dim, per)
            kept = order
        else:
            k, inverse = self.options[2:]
            if k is None or (len(dim) > 1 and not is_merged):
                return shuffle(grad, order, dim, per, None, not inverse)
            batch = [self.source_shape[each] for each in per]
            kept = ops.randperm_batched(order, batch, n, k, None, None, 0, False, inverse)
        if not is_merged:
            return apply_permutation(grad, kept, dim, per, True, n)
        first = min(dim)
        spread = apply_permutation(grad, kept, [first], after_merging(dim, per), True, n)
        return torch.unflatten(spread, first, sizes).movedim([*range(first, first + len(dim))], dim)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, order: Tensor, call: _Call) -> Tensor:
        return call_below_autograd(call.op, x, order, *call.options)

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
        return _call(ctx.call.op, tangent, order, *ctx.call.options)

    @staticmethod
    def vmap(
        info: Any, mapped: Mapped, x: Tensor, order: Tensor, call: _Call
    ) -> tuple[Tensor, int]:
        dim, per, *rest = call.options
        dim, per = ([each + (each >= 0) for each in dims] for dims in (dim, per))
        if mapped[1] is not None:  # each sample has a key or perm of its own
            order, per = order.movedim(mapped[1], 0), [0, *per]
        return _call(call.op, in_front(x, mapped[0], info.batch_size), order, dim, per, *rest), 0


# Function.apply takes 20 microseconds to prepare for torch.func.
_record: Callable[..., Tensor] = super(torch.autograd.Function, _Permute).apply  # type: ignore[misc]

register_differentiable("shuffle", shuffle)
register_differentiable("apply_permutation", apply_permutation)
