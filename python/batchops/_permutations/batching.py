"""vmap rules of the index ops. Each is still one call: the mapped dim joins the batch."""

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


@register_vmap(ops.invert_permutation.default)
def _invert_permutation(info: Any, mapped: Mapped, perm: Tensor) -> tuple[Tensor, int]:
    return ops.invert_permutation(in_front(perm, mapped[0], info.batch_size)), 0
