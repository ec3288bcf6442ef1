"""Finds tied tensors: those that cover the same memory, such as a weight and its transpose."""

from collections.abc import Hashable, Sequence
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.func import debug_unwrap

from batchops._arguments import is_dtensor
from batchops._op_rules import is_transformed

# Tests of `isinstance` against torch's classes are slow, so quick paths test for these exact types.
PLAIN_TYPES = (nn.Parameter, Tensor)


def first_of_each_tie(tensors: Sequence[Tensor]) -> list[int]:
    """For each tensor, the position of the first that it is tied to, which may be its own.

    Dynamo sees only the ties that are one Python object.
    """
    if have_distinct_addresses(tensors):
        return list(range(len(tensors)))
    firsts = []
    neighbours: dict[Hashable, list[int]] = {}
    for position, tensor in enumerate(tensors):
        earlier = neighbours.setdefault(place_of(tensor), [])
        for first in earlier:
            if tensors[first] is tensor or _extent(tensors[first]) == _extent(tensor):
                firsts.append(first)
                break
        else:
            earlier.append(position)
            firsts.append(position)
    return firsts


def have_distinct_addresses(tensors: Sequence[Tensor]) -> bool:
    """A quick test that no list with a tie passes, and no traced one."""
    if is_dynamo_compiling() or not set(map(type, tensors)).issubset(PLAIN_TYPES):
        return False
    try:
        return len(set(map(Tensor.data_ptr, tensors))) == len(tensors)
    except RuntimeError:  # one has no address
        return False


def overlapping_pairs(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    """The positions of each two tensors that have an element in common, tied ones included."""
    ranges = sorted(
        (start, start + _span_bytes(tensor), position)
        for position, tensor in enumerate(tensors)
        if type(tensor) in PLAIN_TYPES and (start := _address(tensor))
    )
    pairs = []
    for number, (_, end, one) in enumerate(ranges, 1):
        while number < len(ranges) and ranges[number][0] < end:
            other = ranges[number][2]
            if _have_common_element(tensors[one], tensors[other]):
                pairs.append((min(one, other), max(one, other)))
            number += 1
    return pairs


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a subclass stands between the tensor and its data, as in a traced or sharded one."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def place_of(tensor: Tensor) -> Hashable:
    """The tensor's address, or its storage if it has no address, or else its identity."""
    if is_dynamo_compiling():
        return id(tensor)
    try:
        held = _held(tensor)
        if is_wrapper(held) or held.is_meta or is_dtensor(tensor):
            return held.untyped_storage()  # the shards of a tie may be empty on this rank
        return held.data_ptr() or id(tensor)
    except (RuntimeError, ValueError):  # sparse or uninitialised
        return id(tensor)


def _address(tensor: Tensor) -> int:
    try:
        return 0 if tensor.is_meta or tensor.is_nested else tensor.data_ptr()
    except RuntimeError:
        return 0


def _span_bytes(tensor: Tensor) -> int:
    return tensor.nbytes if tensor.is_contiguous() else (_span(tensor) + 1) * tensor.itemsize


def _span(tensor: Tensor) -> int:
    return sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def _have_common_element(one: Tensor, other: Tensor) -> bool:
    """Column slices interleave without sharing. NumPy can tell from the addresses alone."""
    if _buffer(one) != _buffer(other):
        return False
    descriptions = [
        {
            "data": (each.data_ptr(), True),
            "shape": tuple(each.shape),
            "strides": tuple(step * each.itemsize for step in each.stride()),
            "typestr": f"|V{each.itemsize}",
            "version": 3,
        }
        for each in (one, other)
    ]
    a, b = (np.asarray(SimpleNamespace(__array_interface__=each)) for each in descriptions)
    return np.shares_memory(a, b)


def _buffer(tensor: Tensor) -> tuple[object, ...]:
    # On MPS, data_ptr() is an offset added to a handle, so equal values need not be one place.
    return tensor.device, tensor.untyped_storage().data_ptr() if tensor.is_mps else None


def _held(tensor: Tensor) -> Tensor:
    """The shard of a DTensor, or what a torch.func transform has wrapped."""
    if not is_dtensor(tensor):
        return debug_unwrap(tensor) if is_transformed() else tensor
    with torch.no_grad():
        return tensor.to_local()  # type: ignore[attr-defined,no-any-return]


def _extent(tensor: Tensor) -> tuple[object, ...]:
    """What two tensors in one place must also share to be tied."""
    if tensor.is_nested:
        return (id(tensor),)
    held = _held(tensor)
    where = _buffer(held) if isinstance(place_of(tensor), int) else held.storage_offset()
    return where, _span(tensor), tensor.numel()
