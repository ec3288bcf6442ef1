"""Rules for ops that only move features about, or ask about a tensor's shape."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchops._derivatives.rules import RULES, rule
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


def _lift_all(tensors: Sequence[Tensor]) -> list[Symbol]:
    like = next(tensor for tensor in tensors if isinstance(tensor, Symbol))
    return [like.origin.lift(tensor, like, broadcast=False) for tensor in tensors]


@rule("cat", "concat", "concatenate")
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Symbol:
    parts = _lift_all(tensors)
    return parts[0].holding(np.concatenate([part.cells for part in parts], parts[0].axis(dim)))


@rule("stack")
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Symbol:
    parts = _lift_all(tensors)
    return parts[0].holding(np.stack([part.cells for part in parts], parts[0].axis(dim, added=1)))


@rule("hstack")
def hstack(tensors: Sequence[Tensor]) -> Symbol:
    return cat(tensors, int(tensors[0].ndim > 1))


@rule("column_stack")
def column_stack(tensors: Sequence[Tensor]) -> Symbol:
    parts = _lift_all(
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
def reshape(input: Symbol, *shape: Any) -> Symbol:
    sizes, trace, samples = _integers(shape), input.origin, math.prod(input.batch)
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


@rule("transpose", "swapaxes")
def transpose(input: Symbol, dim0: int, dim1: int) -> Symbol:
    return input.holding(input.cells.swapaxes(input.axis(dim0), input.axis(dim1)))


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


@rule("clone")
def clone(input: Symbol) -> Symbol:
    copy = input.holding(input.cells.copy())
    copy.detached = input.detached
    return copy


@rule("detach")
def detach(input: Symbol) -> Symbol:
    """For `x.clone().detach().requires_grad_()`, by which models ready an input for autograd."""
    if not input.origin.builder.reads_inputs(input.cells):
        raise Unfusable("it stops gradients")
    alias = contiguous(input)
    alias.detached = True
    return alias


@rule("contiguous")
def contiguous(input: Symbol) -> Symbol:
    return input.origin.maybe_view(input, input.batch, input.cells)


@rule("requires_grad_")
def requires_grad_(input: Symbol, requires_grad: bool = True) -> Symbol:
    if not requires_grad:
        raise Unfusable("it stops gradients")
    input.detached = False
    return input


RULES[Tensor.requires_grad.__set__] = requires_grad_  # type: ignore[attr-defined]


def _require_no_conversion(x: Symbol, options: Sequence[Any]) -> None:
    for option in options:
        if isinstance(option, Tensor):
            if not isinstance(option, Symbol):
                x.origin.described.append(option)
            _require_no_conversion(x, [option.dtype, option.device])
        elif option not in (None, False, x.dtype, "cpu", x.device):
            raise Unfusable("it changes the dtype or the device")


@rule("to", "type_as", "cpu")
def to(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if isinstance(input, Symbol):
        _require_no_conversion(input, [*args, *kwargs.values()])
        return input
    (like,) = args
    like.origin.described.append(input)
    return like.origin.tape.run(Tensor.to, input, like.device, like.dtype)


rule("float")(lambda input: to(input, torch.float32))
rule("double")(lambda input: to(input, torch.float64))


@rule("full_like")
def full_like(input: Symbol, fill_value: float, *, dtype: Any = None, device: Any = None) -> Symbol:
    _require_no_conversion(input, [dtype, device])
    return input.origin.filled(input, fill_value)


rule("ones_like")(lambda input, **options: full_like(input, 1, **options))
rule("zeros_like", "empty_like")(lambda input, **options: full_like(input, 0, **options))


@rule("expand_as")
def expand_as(input: Tensor, other: Symbol) -> Symbol:
    return other.holding(np.broadcast_to(other.origin.lift(input, other).cells, other.cells.shape))


def _factory(name: str) -> Callable[..., Any]:
    def create(like: Symbol, *args: Any, **kwargs: Any) -> Any:
        empty = like.origin.tape.run(torch.empty, 0, dtype=like.dtype, device=like.device)
        return like.origin.tape.run(getattr(Tensor, name), empty, *args, **kwargs)

    return create


for _name in ("new_zeros", "new_ones", "new_full", "new_tensor"):
    rule(_name)(_factory(_name))


@rule("size", "shape")
def size(input: Symbol, dim: int | None = None) -> Any:
    input.origin.depends_on_batch |= dim is None or dim % input.ndim < len(input.batch)
    return input.shape if dim is None else input.shape[dim]


rule("__len__")(lambda input: size(input, 0))
rule("numel")(lambda input: size(input).numel())
rule("dim", "ndim")(lambda input: input.ndim)
rule("dtype")(lambda input: input.dtype)
rule("device")(lambda input: input.device)
rule("is_cuda", "is_complex", "is_sparse", "is_nested")(lambda input: False)
rule("is_cpu", "is_floating_point", "requires_grad")(lambda input: True)
