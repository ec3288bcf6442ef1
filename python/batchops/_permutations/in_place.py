"""How in-place permutations meet autograd. The ops themselves record nothing."""

import torch
from torch import Tensor

from batchops._permutations.gradients import is_transformed

_library = torch.library.Library("batchops", "IMPL")

# torch's autograd fallback would hide the version counter from these ops, which raise it.
for _op in ("randperm_batched_", "permute_copy_", "shuffle_", "shuffle_weights_"):
    _library.impl(_op, torch.library.fallthrough_kernel, "Autograd")

# A shuffle commutes with lazy conjugation and negation.
for _op in ("shuffle_", "shuffle_weights_"):
    _library.impl(_op, torch.library.fallthrough_kernel, "Conjugate")
    _library.impl(_op, torch.library.fallthrough_kernel, "Negative")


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


def has_lazy_sign(tensor: Tensor) -> bool:
    """Whether it is a conjugated or negated view, which torch cannot pass in a list to write to."""
    return not torch.compiler.is_compiling() and (tensor.is_conj() or tensor.is_neg())
