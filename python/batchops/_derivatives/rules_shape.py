"""Rules for ops that only move features about."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchops._derivatives.rules import rule
from batchops._derivatives.symbols import Symbol, Trace, Unfusable


def _integers(arguments: Sequence[Any]) -> list[int]:
    """Sizes or dims, given one by one or as one sequence."""
    if len(arguments) == 1 and isinstance(arguments[0], (list, tuple)):
        arguments = arguments[0]
    if any(isinstance(part, (Tensor, bool)) for part in arguments):
        raise Unfusable("a size or an index is not a plain integer")
    return [operator.index(part) for part in arguments]


def _index_list(trace: Trace, index: Any) -> Any:
    if isinstance(index, Symbol):
        raise Unfusable("its index depends on the inputs")
    if isinstance(index, Tensor):
        if index.dtype == torch.uint8:
            raise Unfusable("its index is a byte mask")
        trace.indices.append(index)
        index = index.tolist()
    elif any(isinstance(part, Tensor) for part in index):
        raise Unfusable("its index is a list of tensors")
    if np.ndim(index) != 1:
        raise Unfusable("its index is not a flat list")
    return np.asarray(index)


def _feature_index(x: Symbol, index: Any) -> tuple[Any, ...]:
    """An index of the whole tensor as an index of its cells."""
    parts = list(index) if isinstance(index, tuple) else [index]
    for at, part in enumerate(parts):
        if isinstance(part, slice):
            bounds = (part.start, part.stop, part.step)
            _integers([bound for bound in bounds if bound is not None])
            if part.step is not None and part.step < 1:
                raise Unfusable("its step is not positive")
        elif isinstance(part, (Tensor, np.ndarray, list, tuple, range)):
            parts[at] = _index_list(x.origin, part)
        elif part is not None and part is not ...:
            parts[at] = _integers([part])[0]
    lists = sum(isinstance(part, np.ndarray) for part in parts)
    if lists and lists + sum(isinstance(part, int) for part in parts) > 1:
        raise Unfusable("it combines a list with another index")  # NumPy orders those differently
    skipped = [slice(None)] * (x.ndim - sum(p is not None and p is not ... for p in parts))
    gap = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    parts[gap : gap + 1] = skipped
    for part in parts[: len(x.batch)]:
        if not isinstance(part, slice) or part not in (slice(None), slice(0, None)):
            raise Unfusable("it works along the batch")
    return (*parts[len(x.batch) :], ...)  # the ellipsis keeps a single cell a view


@rule("__getitem__")
def get_item(x: Symbol, index: Any) -> Symbol:
    return x.holding(x.cells[_feature_index(x, index)])


@rule("__setitem__")
def set_item(x: Symbol, index: Any, value: Any) -> None:
    where = _feature_index(x, index)
    part = x.holding(x.cells[where])
    trace, cells = x.origin, x.cells.copy()
    value = trace.lift(value, part) if isinstance(value, Tensor) else trace.filled(part, value)
    cells[where] = value.cells
    trace.overwrite(x, x.holding(cells))


def _along(x: Symbol, dim: int, index: Any) -> Symbol:
    return x.holding(x.cells[(*[slice(None)] * x.axis(dim), index, ...)])


@rule("select")
def select(input: Symbol, dim: int, index: int) -> Symbol:
    return _along(input, dim, *_integers([index]))


@rule("narrow")
def narrow(input: Symbol, dim: int, start: int, length: int) -> Symbol:
    start, length = _integers([start, length])
    start += input.shape[dim] if start < 0 else 0
    if not 0 <= start <= start + length <= input.shape[dim]:
        raise Unfusable("it reaches past the end of the dim")
    return _along(input, dim, slice(start, start + length))


@rule("index_select")
def index_select(input: Symbol, dim: int, index: Tensor) -> Symbol:
    return _along(input, dim, _index_list(input.origin, index))


@rule("unbind")
def unbind(input: Symbol, dim: int = 0) -> tuple[Symbol, ...]:
    return tuple(_along(input, dim, at) for at in range(input.cells.shape[input.axis(dim)]))


@rule("split", "split_with_sizes")
def split(tensor: Symbol, sections: Any, dim: int = 0) -> tuple[Symbol, ...]:
    length = tensor.cells.shape[tensor.axis(dim)]
    if isinstance(sections, int):
        edges = [*range(0, length, sections), length]
    else:
        edges = [0, *itertools.accumulate(_integers(sections))]
    if edges[-1] != length:
        raise Unfusable("its sizes do not add up")
    return tuple(_along(tensor, dim, slice(*pair)) for pair in itertools.pairwise(edges))


@rule("chunk")
def chunk(input: Symbol, chunks: int, dim: int = 0) -> tuple[Symbol, ...]:
    return split(input, -(-input.shape[dim] // chunks), dim)


@rule("tensor_split")
def tensor_split(input: Symbol, sections: Any, dim: int = 0) -> tuple[Symbol, ...]:
    places = sections if isinstance(sections, int) else _integers([sections])
    return tuple(map(input.holding, np.array_split(input.cells, places, input.axis(dim))))


@rule("hsplit")
def hsplit(input: Symbol, sections: Any) -> tuple[Symbol, ...]:
    dim = int(input.ndim > 1)
    if isinstance(sections, int) and input.shape[dim] % sections:
        raise Unfusable("its sizes do not add up")
    return tensor_split(input, sections, dim)


def lift_all(tensors: Sequence[Tensor]) -> list[Symbol]:
    like = next(tensor for tensor in tensors if isinstance(tensor, Symbol))
    return [like.origin.lift(tensor, like, broadcast=False) for tensor in tensors]


@rule("cat", "concat", "concatenate")
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Symbol:
    constants = [tensor for tensor in tensors if not isinstance(tensor, Symbol)]
    empty = [tensor for tensor in constants if tensor.shape == (0,)]  # torch skips these
    parts = lift_all([tensor for tensor in tensors if all(tensor is not e for e in empty)])
    for tensor in empty:
        parts[0].origin.convert(tensor)
    return parts[0].holding(np.concatenate([part.cells for part in parts], parts[0].axis(dim)))


@rule("hstack")
def hstack(tensors: Sequence[Tensor]) -> Symbol:
    return cat(tensors, int(tensors[0].ndim > 1))


@rule("column_stack")
def column_stack(tensors: Sequence[Tensor]) -> Symbol:
    parts = lift_all(
        [unsqueeze(t, 1) if isinstance(t, Symbol) and t.ndim == 1 else t for t in tensors]
    )
    return cat(parts, 1)


@rule("unsqueeze")
def unsqueeze(input: Symbol, dim: int) -> Symbol:
    return input.holding(np.expand_dims(input.cells, input.axis(dim, added=1)))


@rule("squeeze")
def squeeze(input: Symbol, dim: int | None = None) -> Symbol:
    if dim is None:
        input.origin.depends_on_batch = True
        batch = tuple(size for size in input.batch if size != 1)
        return Symbol(input.origin, batch, input.cells.squeeze())
    axis = input.axis(dim)
    return input.holding(input.cells.squeeze(axis) if input.cells.shape[axis] == 1 else input.cells)


@rule("reshape", "view")
def reshape(input: Symbol, *listed: Any, shape: Any = None) -> Symbol:
    sizes, trace, samples = _integers(listed or [shape]), input.origin, math.prod(input.batch)
    if sizes[:1] == [-1] and math.prod(sizes[1:]) == input.cells.size:
        trace.depends_on_batch |= len(trace.batch) > 1
        return trace.maybe_view(input, (samples,), input.cells.reshape(sizes[1:]))
    trace.depends_on_batch = True
    if -1 in sizes:
        sizes[sizes.index(-1)] = samples * input.cells.size // -math.prod(sizes)
    for rank in (len(trace.batch), *range(len(sizes) + 1)):
        if math.prod(sizes[:rank]) == samples:
            return trace.maybe_view(input, tuple(sizes[:rank]), input.cells.reshape(sizes[rank:]))
    raise Unfusable("it works along the batch")


@rule("view_as", "reshape_as")
def reshape_as(input: Symbol, other: Symbol) -> Symbol:
    if input.batch != other.batch:
        raise Unfusable("it works along the batch")
    return input.origin.maybe_view(input, input.batch, input.cells.reshape(other.cells.shape))


@rule("flatten")
def flatten(input: Symbol, start_dim: int = 0, end_dim: int = -1) -> Symbol:
    start, end = start_dim % input.ndim, end_dim % input.ndim + 1
    sizes = [*input.shape[:start], math.prod(input.shape[start:end]), *input.shape[end:]]
    if start < len(input.batch):
        return reshape(input, sizes)
    return input.origin.maybe_view(
        input, input.batch, input.cells.reshape(sizes[len(input.batch) :])
    )


@rule("unflatten")
def unflatten(input: Symbol, dim: int, sizes: Sequence[int]) -> Symbol:
    axis, shape = input.axis(dim), input.cells.shape
    cells = input.cells.reshape(*shape[:axis], *_integers(sizes), *shape[axis + 1 :])
    return input.origin.maybe_view(input, input.batch, cells)


@rule("permute")
def permute(input: Symbol, *listed: Any, dims: Any = None) -> Symbol:
    order, rank = _integers(listed or [dims]), len(input.batch)
    if [dim % input.ndim for dim in order[:rank]] != list(range(rank)):
        raise Unfusable("it works along the batch")
    return input.holding(input.cells.transpose([input.axis(dim) for dim in order[rank:]]))


@rule("flip")
def flip(input: Symbol, *listed: Any, dims: Any = None) -> Symbol:
    axes = tuple(input.axis(dim) for dim in _integers(listed or [dims]))
    return input.holding(np.flip(input.cells, axes).copy())


@rule("roll")
def roll(input: Symbol, shifts: int, dims: int) -> Symbol:
    return input.holding(np.roll(input.cells, _integers([shifts]), input.axis(dims)))


@rule("expand")
def expand(input: Symbol, *shape: Any) -> Symbol:
    sizes, rank = _integers(shape), len(input.batch)
    input.origin.depends_on_batch |= any(size != -1 for size in sizes[:rank])
    sizes = [old if new == -1 else new for old, new in zip(input.shape, sizes, strict=True)]
    if tuple(sizes[:rank]) != input.batch:
        raise Unfusable("it works along the batch")
    return input.holding(np.broadcast_to(input.cells, sizes[rank:]))


@rule("repeat")
def repeat(input: Symbol, *counts: Any) -> Symbol:
    repeats, rank = _integers(counts), len(input.batch)
    if len(repeats) != input.ndim or math.prod(repeats[:rank]) != 1:
        raise Unfusable("it works along the batch")
    return input.holding(np.tile(input.cells, repeats[rank:]))


@rule("tile")
def tile(input: Symbol, *counts: Any) -> Symbol:
    repeats = _integers(counts)
    return repeat(input, [1] * (input.ndim - len(repeats)) + repeats)


@rule("repeat_interleave")
def repeat_interleave(input: Symbol, repeats: int, dim: int) -> Symbol:
    (count,) = _integers([repeats])
    return input.holding(np.repeat(input.cells, count, input.axis(dim)))
