"""vmap rules. Each is still one call: the mapped dim becomes a dim of the op's own."""

from typing import Any

import torch
from torch import Tensor
from torch.library import register_vmap

from batchops._native import ops
from batchops._op_rules import Mapped, in_front


@register_vmap(ops.randperm_batched.default)
def _randperm_batched(
    info: Any,
    mapped: Mapped,
    key: Tensor,
    batch: list[int],
    n: int,
    k: int | None = None,
    dtype: torch.dtype | None = None,
    lengths: Tensor | None = None,
    *rest: Any,
) -> tuple[Tensor, int]:
    size = info.batch_size
    if lengths is not None:
        lengths = in_front(lengths, mapped[5], size)
    keys = in_front(key, mapped[0], size)
    return ops.randperm_batched(keys, [size, *batch], n, k, dtype, lengths, *rest), 0


def with_mapped_dim(
    size: int, mapped: Mapped, x: Tensor, order: Tensor, dim: list[int], per: list[int]
) -> tuple[Tensor, Tensor, list[int], list[int]]:
    """The arguments of shuffle or apply_permutation, whose `order` is a key or a perm."""
    dim, per = ([each + (each >= 0) for each in dims] for dims in (dim, per))
    if mapped[1] is not None:
        order, per = order.movedim(mapped[1], 0), [0, *per]
    return in_front(x, mapped[0], size), order, dim, per
