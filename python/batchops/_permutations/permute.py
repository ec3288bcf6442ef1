"""Applying permutations that the caller already has."""

from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import numpy as np
from torch import Tensor

from batchops._arguments import (
    Ints,
    TensorLike,
    as_int,
    as_perm,
    as_tensor,
    as_writable_tensor,
    is_sequence,
)
from batchops._permutations import gradients, in_place
from batchops._permutations.dims import read_dims

Per = Ints | Literal["all"] | None
Written = TypeVar("Written", bound=TensorLike | Sequence[TensorLike])


def apply_permutation(
    x: TensorLike,
    perm: TensorLike,
    dim: Ints,
    *,
    per: Per = None,
    inverse: bool = False,
    n: int | None = None,
) -> Tensor:
    """A new tensor with `result[i] = x[perm[i]]` along `dim`.

    Args:
        x: The tensor to read. The result is differentiable in it.
        perm: Rows of distinct indices, of shape `[*sizes of per, k]`.
        dim: One dim, or several taken as one in row-major order.
        per: The dims that `perm`'s leading dims stand for. By default, the first
            `perm.ndim - 1` dims other than `dim`.
        inverse: Compute `result[perm[i]] = x[i]` instead.
        n: With `inverse`, the length of the result, which is zero wherever `perm` puts nothing.
    """
    x = as_tensor(x, "x")
    perm = as_perm(perm, x.device)
    dims, pers = read_dims(x, dim, per, perm)
    n = None if n is None else as_int(n, "n")
    return gradients.apply_permutation(x, perm, dims, pers, inverse, n)


def permute_copy_(
    dst: Written,
    src: TensorLike | Sequence[TensorLike],
    perm: TensorLike,
    dim: Ints | Sequence[Ints],
    *,
    per: Per = None,
    inverse: bool = False,
    check: bool = True,
) -> Written:
    """`dst.copy_(apply_permutation(src, perm, dim))` in one pass; returns `dst`.

    `dst` may be `src`, or overlap it. A parameter needs no `torch.no_grad()`.

    `dst` and `src` may be equally long lists that share `perm`, with one `dim` for all or a
    sequence with one for each. All pairs are checked first, then copied in order. A tied tensor is
    permuted once along each dim that it is listed with. A call that fails writes nothing.

    `check=False` skips the test that `perm` is a permutation. The values written are then
    unspecified if it is not, but no memory outside the tensors is touched.
    """
    pairs = _read_pairs(dst, src, dim)
    perm = as_perm(perm, pairs[0][0].device if pairs else None)
    targets, sources, dims, pers, dim_counts = [], [], [], [], []
    for target, source, each_dim in pairs:
        own_dims, own_pers = read_dims(source, each_dim, per, perm)
        targets.append(target)
        sources.append(source)
        dims += own_dims
        pers += own_pers
        dim_counts.append(len(own_dims))
    in_place.permute_copy_(targets, sources, perm, dims, pers, dim_counts, inverse, check)
    return dst


def _read_pairs(dst: Any, src: Any, dim: Any) -> list[tuple[Tensor, Tensor, Any]]:
    if not isinstance(dst, (list, tuple)):
        target = as_writable_tensor(dst, "dst")
        return [(target, _as_source(src, "src", target), dim)]
    if not isinstance(src, (list, tuple)) or len(src) != len(dst):
        raise ValueError(f"dst is a list of {len(dst)}, so src must be a list of {len(dst)} too")
    dims = dim if is_sequence(dim) else [dim] * len(dst)
    if len(dims) != len(dst):
        raise ValueError(f"dim has {len(dims)} items for {len(dst)} tensors")
    targets = [as_writable_tensor(target, f"dst[{i}]") for i, target in enumerate(dst)]
    # An array that has to be copied is copied once, so that it is still seen to be one source.
    copies: dict[int, Tensor] = {}
    pairs = []
    for i, target in enumerate(targets):
        source = _as_source(src[i], f"src[{i}]", target)
        if isinstance(src[i], np.ndarray):
            source = copies.setdefault(id(src[i]), source)
        pairs.append((target, source, dims[i]))
    return pairs


def _as_source(src: Any, name: str, target: Tensor) -> Tensor:
    # Python numbers have no dtype of their own, and torch's default would round them.
    dtype = target.dtype if isinstance(src, (list, tuple)) else None
    return as_tensor(src, name, target.device, dtype)
