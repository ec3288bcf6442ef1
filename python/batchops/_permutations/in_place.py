"""How in-place permutations meet autograd.

A parameter, or a view of one, is overwritten as torch.nn.init does, with no record. Any other
write that a derivative depends on becomes a new tensor and a `copy_`, which autograd records.
"""

from collections.abc import Callable, Sequence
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
from batchops._permutations.memory import first_of_each_tie, have_distinct_addresses, is_wrapper
from batchops._permutations.pairs import (
    Pair,
    join_pairs,
    reads_earlier_write,
    resolve_ties,
    split_pairs,
    without_repeats,
)

_shuffle, _permute_copy = ops.shuffle_.default, ops.permute_copy_.default


def shuffle_(x: Tensor, key: Tensor, dim: list[int], per: list[int], inverse: bool = False) -> None:
    if _needs_recording(x, x):
        require_writable(x, "x")
        x.copy_(gradients.shuffle(x, key, dim, per, None, inverse))
    else:
        _overwrite(_shuffle, _detached(x), key, dim, per, inverse)


def shuffle_weights_(weights: list[Tensor], key: Tensor, names: list[str], *options: Any) -> None:
    for name, weight in zip(names, weights, strict=False):
        require_stored(weight, name)
    weights = [_detached(each) for each in weights]
    tied = []
    if weights and not is_dynamo_compiling() and is_wrapper(weights[0]):
        firsts = first_of_each_tie(weights)
        tied = [position for position, first in enumerate(firsts) if firsts.count(first) > 1]
    # A traced op works on copies, in which it cannot find ties. Each name gets a copy of its own,
    # and the first is written back last. That is also right if torch, which does not guard on
    # shared memory, runs the graph on tensors that are not tied.
    copies = {position: weights[position].clone() for position in tied}
    given = (
        [copies.get(position, each) for position, each in enumerate(weights)] if tied else weights
    )
    _overwrite(ops.shuffle_weights_.default, given, key, names, *options)
    for position in reversed(tied):
        weights[position].copy_(copies[position])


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
    # Dynamo cannot see which tensors share memory, so it keeps a list as one call of the op. That
    # leads back here in the next stage of compiling, which can.
    is_kept_whole = len(dst) > 1 and is_dynamo_compiling()
    if len(dst) > 1 and not is_kept_whole and not have_distinct_addresses(dst):
        pairs, repeats = resolve_ties(split_pairs(dst, src, dim, per, dim_counts))
        if is_wrapper(dst[0]) and (repeats or reads_earlier_write(pairs)):
            return _trace_one_by_one(pairs, repeats, perm, inverse, check)
        dst, src, dim, per, dim_counts = join_pairs(without_repeats(pairs, repeats))
    options = perm, dim, per, dim_counts, inverse, check
    if not any(map(_needs_torch_copy, dst, src)):
        _overwrite(_permute_copy, list(map(_detached, dst)), src, *options)
    elif is_kept_whole:
        _permute_copy(dst, src, *options)
    else:
        _copy_through_torch(split_pairs(dst, src, dim, per, dim_counts), perm, inverse)


def _trace_one_by_one(
    pairs: list[Pair], repeats: dict[int, int], perm: Tensor, inverse: bool, check: bool
) -> None:
    """A traced op reads all its sources first, so later pairs would miss earlier writes.

    torch does not guard on shared memory, and may run the graph on tensors that are not tied. So a
    repeat is still written, from a copy of its source as the pair that it repeats found it.
    """
    for position, pair in enumerate(pairs):
        if position in repeats:
            continue
        later = [pairs[repeat] for repeat, first in repeats.items() if first == position]
        copies = [
            each._replace(source=each.source.clone())
            for each in later
            if each.target is not pair.target
        ]
        for target, source, dim, per in [pair, *copies]:
            permute_copy_([target], [source], perm, dim, per, (), inverse, check)


def _copy_through_torch(pairs: list[Pair], perm: Tensor, inverse: bool) -> None:
    perm = perm.clone()  # it may be one of the targets

    def permuted(target: Tensor, source: Tensor, dim: list[int], per: list[int]) -> Tensor:
        require_writable(target, "dst")
        result = gradients.apply_permutation(source, perm, dim, per, inverse)
        if (target.shape, target.device) != (result.shape, result.device):
            raise ValueError(
                f"dst must have shape {list(result.shape)} and be on {result.device}, "
                f"but has {list(target.shape)} and is on {target.device}"
            )
        return result.to(target.dtype)

    def write(target: Tensor, result: Tensor) -> None:
        if _needs_recording(target, result):
            target.copy_(result)
        else:
            target.detach().copy_(result.detach())

    # A trial meets any fault, a lack of memory included, before the first write.
    for pair in pairs[1:]:
        permuted(*pair)
    for pair in pairs[1:] if not is_compiling() else ():
        # torch refuses some writes, such as to one of the views that `chunk` returns.
        target, source = (each[None][:0] for each in pair[:2])
        if _needs_recording(target, source):
            target.copy_(source.flatten()[:0].view(target.shape).to(target.dtype))
    for pair in pairs:
        write(pair.target, permuted(*pair))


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


def require_stored(weight: Tensor, name: str) -> None:
    if weight.requires_grad and _needs_recording(weight, weight):
        raise ValueError(f"{name} is computed from other tensors; shuffle those instead")


def require_writable(tensor: Tensor, name: str) -> None:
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
