"""Inverting permutations."""

import torch
from torch import Tensor

from batchops._arguments import TensorLike, as_perm
from batchops._native import ops
from batchops._op_rules import pass_through

_invert = ops.invert_permutation.default


def invert_permutation(perm: TensorLike) -> Tensor:
    """The inverse of each permutation along the last dim: `result[..., perm[..., i]] == i`."""
    inverse: Tensor = _invert(as_perm(perm))
    return inverse


def scatter_positions(perm: Tensor) -> Tensor:
    """The op on a GPU, where a kernel of its own would do the same work."""
    *per, dim = range(perm.ndim)
    positions = torch.arange(perm.shape[-1], device=perm.device).to(perm.dtype).expand_as(perm)
    inverse: Tensor = ops.apply_permutation(positions, perm, [dim], per, True)
    return inverse


pass_through(["invert_permutation"], "Autograd")
_library = torch.library.Library("batchops", "IMPL")
for _key in ("CUDA", "MPS"):
    _library.impl("invert_permutation", scatter_positions, _key)
