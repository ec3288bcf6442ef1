"""What each permutation op returns, for meta tensors and tracing."""

from typing import Any

import torch
from torch import Tensor
from torch.library import register_fake

from batchops._native import ops
from batchops._op_rules import require_one_device
from batchops._permutations.dims import length_along


def _require_first_k(k: int, n: int) -> None:
    torch._check_value(k >= 0, lambda: f"k must be between 0 and n = {n}, but is {k}")
    torch._check_value(k <= n, lambda: f"k must be between 0 and n = {n}, but is {k}")


def _resized(x: Tensor, dim: list[int], length: int) -> Tensor:
    shape = list(x.shape)
    if len(dim) == 1:
        shape[dim[0]] = length
    elif length != length_along(x, dim):
        first, *others = sorted(each % x.ndim for each in dim)
        shape[first] = length
        shape = [size for each, size in enumerate(shape) if each not in others]
    if x.ndim <= 5 and len(shape) >= 4 and x.shape[1] > 1 and x.stride(1) == 1 and x.stride(-1) > 1:
        layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
        return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)
    return x.new_empty(shape)


@register_fake(ops.randperm_batched.default)
def _randperm_batched(
    key: Tensor,
    batch: list[int],
    n: int,
    k: int | None = None,
    dtype: torch.dtype | None = None,
    lengths: Tensor | None = None,
    *_: Any,
) -> Tensor:
    require_one_device(key=key, lengths=lengths)
    count = n if k is None else k
    _require_first_k(count, n)
    return key.new_empty([*batch, count], dtype=dtype or torch.int64)


@register_fake(ops.randperm_batched_.default)
def _randperm_batched_(
    out: Tensor, key: Tensor, n: int, lengths: Tensor | None = None, *_: Any
) -> None:
    require_one_device(out=out, key=key, lengths=lengths)
    _require_first_k(out.shape[-1], n)


@register_fake(ops.shuffle.default)
def _shuffle(
    x: Tensor, key: Tensor, dim: list[int], per: list[int], k: int | None = None, *_: Any
) -> Tensor:
    require_one_device(x=x, key=key)
    n = length_along(x, dim)
    _require_first_k(n if k is None else k, n)
    return _resized(x, dim, n if k is None else k)


@register_fake(ops.shuffle_.default)
def _shuffle_(x: Tensor, key: Tensor, *_: Any) -> None:
    require_one_device(x=x, key=key)


@register_fake(ops.shuffle_weights_.default)
def _shuffle_weights_(weights: list[Tensor], key: Tensor, names: list[str], *_: Any) -> None:
    for name, weight in zip(names, weights, strict=True):
        require_one_device(**{name: weight, "the key": key})


@register_fake(ops.apply_permutation.default)
def _apply_permutation(
    x: Tensor,
    perm: Tensor,
    dim: list[int],
    per: list[int],
    inverse: bool = False,
    n: int | None = None,
) -> Tensor:
    require_one_device(x=x, perm=perm)
    _require_first_k(perm.shape[-1], length_along(x, dim))
    if inverse:
        is_whole = perm.shape[-1] == length_along(x, dim)
        torch._check_value(is_whole, lambda: "perm must be as long as dim, with inverse=True")
    if n is not None:
        torch._check_value(inverse, lambda: "n is only for inverse=True")
        _require_first_k(perm.shape[-1], n)
        if len(dim) > 1:
            torch._check_value(n == perm.shape[-1], lambda: "dim must be a single dim to spread")
    return _resized(x, dim, perm.shape[-1] if n is None else n)


@register_fake(ops.invert_permutation.default)
def _invert_permutation(perm: Tensor) -> Tensor:
    return perm.new_empty(perm.shape)


@register_fake(ops.permute_copy_.default)
def _permute_copy_(dst: list[Tensor], src: list[Tensor], perm: Tensor, *_: Any) -> None:
    for target, source in zip(dst, src, strict=True):
        require_one_device(dst=target, src=source, perm=perm)
