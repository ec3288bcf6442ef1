"""How in-place permutations meet autograd.

A parameter, or a view of one, is overwritten as torch.nn.init does, with no record. Any other
write that a derivative depends on becomes a new tensor and a `copy_`, which autograd records.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from batchops import _C
from batchops._native import ops
from batchops._op_rules import (
    call_below_autograd,
    is_transformed,
    pass_through,
    register_differentiable,
)
from batchops._permutations import gradients

_shuffle, _permute_copy = ops.shuffle_.default, ops.permute_copy_.default


def shuffle_(x: Tensor, key: Tensor, dim: list[int], per: list[int], inverse: bool = False) -> None:
    if _needs_recording(x, x):
        _require_writable(x, "x")
        x.copy_(gradients.shuffle(x, key, dim, per, None, inverse))
    else:
        _overwrite(_shuffle, _detached(x), key, dim, per, inverse)


def shuffle_weights_(weights: list[Tensor], key: Tensor, names: list[str], *options: Any) -> None:
    for name, weight in zip(names, weights, strict=False):
        if weight.requires_grad and _needs_recording(weight, weight):
            raise ValueError(f"{name} is computed from other tensors; shuffle those instead")
    _overwrite(
        ops.shuffle_weights_.default, [_detached(each) for each in weights], key, names, *options
    )


def permute_copy_(
    dst: list[Tensor],
    src: list[Tensor],
    perm: Tensor,
    dim: list[int],
    per: list[int],
    dim_counts: Sequence[int] = (),
    inverse: bool = False,
    check: bool = True,
) -> None:
    if len(dst) > 1 and is_compiling():
        # A traced op reads all its sources first, so later pairs would miss earlier writes.
        for target, source, dims, pers in _pairs(dst, src, dim, per, dim_counts):
            permute_copy_([target], [source], perm, dims, pers, (), inverse, check)
    elif any(map(_needs_torch_copy, dst, src)):
        _copy_through_torch(list(_pairs(dst, src, dim, per, dim_counts)), perm, inverse)
    else:
        targets = list(map(_detached, dst))
        _overwrite(_permute_copy, targets, src, perm, dim, per, dim_counts, inverse, check)


Pair = tuple[Tensor, Tensor, list[int], list[int]]


def _pairs(
    dst: list[Tensor], src: list[Tensor], dim: list[int], per: list[int], dim_counts: Sequence[int]
) -> Iterator[Pair]:
    dims, pers = iter(dim), iter(per)
    counts = dim_counts or [len(dim) // len(dst)] * len(dst)
    for target, source, count in zip(dst, src, counts, strict=True):
        yield target, source, list(islice(dims, count)), list(islice(pers, len(per) // len(dst)))


def _copy_through_torch(pairs: list[Pair], perm: Tensor, inverse: bool) -> None:
    perm = perm.clone()  # it may be one of the targets

    def permuted(target: Tensor, source: Tensor, dim: list[int], per: list[int]) -> Tensor:
        _require_writable(target, "dst")
        result = gradients.apply_permutation(source, perm, dim, per, inverse)
        if (target.shape, target.device) != (result.shape, result.device):
            raise ValueError(
                f"dst must have shape {list(result.shape)} and be on {result.device}, "
                f"but has {list(target.shape)} and is on {target.device}"
            )
        return result.to(target.dtype)

    for pair in pairs[1:]:  # a trial, to find any fault before the first write
        permuted(*pair)
    for pair in pairs:
        target, result = pair[0], permuted(*pair)
        if _needs_recording(target, result):
            target.copy_(result)
        else:
            target.detach().copy_(result.detach())


def _overwrite(op: Callable[..., None], *arguments: Any) -> None:
    # An exported program may meet tensors that need the gradient that its example did not.
    if not is_dynamo_compiling() or torch.compiler.is_exporting():
        return call_below_autograd(op, *arguments)
    with torch.no_grad():  # or the compiler writes to a copy of each parameter, and copies it back
        return op(*arguments)


def _needs_recording(dst: Tensor, src: Tensor) -> bool:
    if is_transformed():
        return True
    if not (torch.is_grad_enabled() and (dst.requires_grad or src.requires_grad)):
        return False
    owner = dst if dst._base is None else dst._base
    return not (owner.is_leaf and dst.requires_grad)


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def _needs_torch_copy(dst: Tensor, src: Tensor) -> bool:
    # torch cannot pass a conjugated or negated view in a list to write to.
    has_lazy_sign = not is_dynamo_compiling() and (dst.is_conj() or dst.is_neg())
    return has_lazy_sign or _needs_recording(dst, src)


def _require_writable(tensor: Tensor, name: str) -> None:
    if is_compiling():
        return
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{name} cannot be written: it was made under inference_mode")
    if tensor.layout == torch.strided and _C.may_overlap_itself(tensor.shape, tensor.stride()):
        raise ValueError(f"{name} cannot be written: its elements overlap in memory")


register_differentiable("shuffle_", shuffle_)
register_differentiable("permute_copy_", permute_copy_)
_library = torch.library.Library("batchops", "IMPL")
_library.impl("shuffle_weights_", shuffle_weights_, "Autograd")

# A shuffle commutes with lazy conjugation and negation.
pass_through(["shuffle_", "shuffle_weights_"], "Conjugate", "Negative")
