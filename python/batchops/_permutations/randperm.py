"""Permutations as index tensors."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, TypedDict, overload

import torch
from torch import Tensor
from torch.types import Device

from batchops._arguments import (
    Ints,
    TensorLike,
    as_indices,
    as_int,
    as_ints,
    as_writable_tensor,
)
from batchops._native import ops
from batchops._op_rules import pass_through
from batchops._random import draw_key

if TYPE_CHECKING:
    from typing_extensions import Unpack

_randperm: Callable[..., Tensor] = ops.randperm_batched.default


class _Options(TypedDict, total=False):
    k: int | None
    sort: bool
    lengths: TensorLike | None
    row_offset: int
    generator: torch.Generator | None
    seed: int | None
    dtype: torch.dtype
    device: Device
    out: Tensor | None


@overload
def randperm_batched(
    batch: Ints, n: int, *, return_inverse: Literal[False] = False, **options: "Unpack[_Options]"
) -> Tensor: ...
@overload
def randperm_batched(
    batch: Ints, n: int, *, return_inverse: Literal[True], **options: "Unpack[_Options]"
) -> tuple[Tensor, Tensor]: ...
def randperm_batched(
    batch: Ints,
    n: int,
    *,
    k: int | None = None,
    sort: bool = False,
    lengths: TensorLike | None = None,
    return_inverse: bool = False,
    row_offset: int = 0,
    generator: torch.Generator | None = None,
    seed: int | None = None,
    dtype: torch.dtype = torch.int64,
    device: Device = None,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Independent permutations of `range(n)`, of shape `[*batch, k or n]`.

    Args:
        batch: The number of rows, or their shape.
        n: The length of each permutation.
        k: Return only the first `k` entries of each row, without building the rest.
        sort: Put those entries in ascending order.
        lengths: Row `r` permutes its first `lengths[r]` positions and leaves the rest in place.
        return_inverse: Also return the `[*batch, n]` inverse: the position of each index.
        row_offset: The number of the first row, so that chunks or ranks draw slices of one batch.
        generator: Where to draw the seed from. By default, torch's global generator.
        seed: A 64-bit integer to use in place of a generator.
        dtype: An integer dtype that holds `n - 1`.
        device: By default, that of `out` or `lengths`, or else torch's default device.
        out: A tensor to write the rows into, which then sets the dtype.
    """
    shape, n = as_ints(batch, "batch"), as_int(n, "n")
    is_plain = k is None and lengths is None and out is None and dtype is torch.int64
    if is_plain and type(row_offset) is int and not (row_offset or sort or return_inverse):
        # Each argument costs as much as a short row does, so the common call passes few.
        return _randperm(draw_key(generator, seed, device), shape, n)
    k = None if k is None else as_int(k, "k")
    row_offset = as_int(row_offset, "row_offset")
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, but is {dtype!r}")
    if out is not None:
        out = _checked_out(out, [*shape, n if k is None else k], dtype)
        dtype, device = out.dtype, out.device if device is None else device
    if lengths is not None:
        if device is None:
            device = lengths.device if isinstance(lengths, Tensor) else torch.empty(0).device
        lengths = as_indices(lengths, "lengths", device)
    key = draw_key(generator, seed, device)

    inverse = None
    if return_inverse:  # first, because `out` may overwrite `lengths`
        inverse = _randperm(key, shape, n, None, dtype, lengths, row_offset, False, True)
    if out is None:
        perm = _randperm(key, shape, n, k, dtype, lengths, row_offset, sort)
    else:
        ops.randperm_batched_(perm := out, key, n, lengths, row_offset, sort)
    if inverse is None:
        return perm
    if sort:  # the kept indices have new positions
        positions = torch.arange(perm.shape[-1], device=perm.device).expand_as(perm)
        inverse = inverse.long().scatter(-1, perm.long(), positions).to(dtype)
    return perm, inverse


def _checked_out(out: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    out = as_writable_tensor(out, "out")
    if list(out.shape) != shape:
        raise ValueError(f"out must have shape {shape}, but has {list(out.shape)}")
    if dtype not in (torch.int64, out.dtype):
        raise ValueError(f"out has dtype {out.dtype}, but dtype is {dtype}")
    return out


# Indices have no gradient, and torch's fallback would hide the version counter from the op.
pass_through(["randperm_batched", "randperm_batched_"], "Autograd")
