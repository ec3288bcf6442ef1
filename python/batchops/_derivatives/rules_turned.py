"""Rules for tensors with the batch second, as in `(W @ x.T).T` and `stack(parts).sum(0)`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchops._derivatives import rules_math, rules_shape
from batchops._derivatives.nested import collect, substitute
from batchops._derivatives.rules import ELEMENTWISE, RULES, rule, spellings
from batchops._derivatives.symbols import Symbol, Unfusable

_RULES: dict[object, Callable[..., Any]] = {}


class Turned(Symbol):
    """`upright.transpose(0, 1)`, for a symbol with one batch dim."""

    upright: Symbol

    def __new__(cls, upright: Symbol) -> "Turned":
        if len(upright.batch) != 1 or upright.cells.ndim == 0:
            raise Unfusable("it works along the batch")
        first, *rest = upright.cells.shape
        turned: Turned = cls.of_shape(upright.origin, (first, *upright.batch, *rest))
        turned.upright = upright
        return turned


def _turned_rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(apply: Callable[..., Any]) -> Callable[..., Any]:
        _RULES.update((function, apply) for name in names for function in spellings(name))
        return apply

    return register


def _first_dim(x: Turned, dim: Any) -> None:
    if dim not in (0, -x.ndim):
        raise Unfusable("it works on a transposed batch")


@rule("transpose", "swapaxes")
@_turned_rule("transpose", "swapaxes")
def transpose(input: Symbol, dim0: int, dim1: int) -> Symbol:
    if isinstance(input, Turned):
        if sorted((dim0 % input.ndim, dim1 % input.ndim)) != [0, 1]:
            raise Unfusable("it works on a transposed batch")
        return input.upright.holding(input.upright.cells)
    if input.batch and sorted((dim0 % input.ndim, dim1 % input.ndim)) == [0, 1]:
        return Turned(input)
    return input.holding(input.cells.swapaxes(input.axis(dim0), input.axis(dim1)))


@rule("T", "t")
@_turned_rule("T", "t")
def transpose_matrix(input: Symbol) -> Symbol:
    if input.ndim > 2:
        raise Unfusable("it works along the batch")
    return transpose(input, 0, 1) if input.ndim == 2 else input


rule("mT")(_turned_rule("mT")(lambda input: transpose(input, -2, -1)))


@rule("stack")
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Symbol:
    like = collect(tensors, Symbol)[0]
    if like.batch and dim in (0, -like.ndim - 1):
        return Turned(stack(tensors, 1))
    parts = rules_shape.lift_all(tensors)
    return parts[0].holding(np.stack([part.cells for part in parts], parts[0].axis(dim, added=1)))


@rule("vstack")
def vstack(tensors: Sequence[Tensor]) -> Symbol:
    return stack(tensors) if tensors[0].ndim == 1 else rules_shape.cat(tensors)


@_turned_rule("cat", "concat", "concatenate")
def cat(tensors: Sequence[Turned], dim: int = 0) -> Turned:
    _first_dim(tensors[0], dim)
    return Turned(rules_shape.cat([tensor.upright for tensor in tensors], 1))


@_turned_rule("unbind")
def unbind(input: Turned, dim: int = 0) -> tuple[Symbol, ...]:
    _first_dim(input, dim)
    return rules_shape.unbind(input.upright, 1)


@_turned_rule("__getitem__")
def get_item(x: Turned, index: Any) -> Symbol:
    if type(index) is int:
        return rules_shape.select(x.upright, 1, index)
    if not isinstance(index, slice):
        raise Unfusable("it works on a transposed batch")
    return Turned(rules_shape.get_item(x.upright, (slice(None), index)))


def _reduction(reduce: Callable[[Symbol, int], Symbol]) -> Callable[..., Symbol]:
    def apply(input: Turned, dim: Any = None) -> Symbol:
        _first_dim(input, dim)
        return reduce(input.upright, 1)

    return apply


_turned_rule("sum")(_reduction(rules_math.sum_))
_turned_rule("mean")(_reduction(rules_math.mean))
_turned_rule("dim", "ndim")(lambda input: input.ndim)
_turned_rule("__len__")(lambda input: input.shape[0])


@_turned_rule("matmul", "__matmul__", "mm")
def matmul(input: Tensor, other: Turned) -> Turned:
    if other.ndim != 2:
        raise Unfusable("it works on a transposed batch")
    return Turned(rules_math.linear(other.upright, input))


def apply_turned(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Applies a torch function to arguments of which some are turned."""
    if func in _RULES:
        return _RULES[func](*args, **kwargs)
    if func not in ELEMENTWISE:
        raise Unfusable("it works on a transposed batch")
    like = collect((args, kwargs), Turned)[0]

    def upright(x: Tensor) -> Any:
        if isinstance(x, Turned):
            return x.upright
        if isinstance(x, Symbol) or x.ndim not in (0, like.ndim):
            raise Unfusable("it works on a transposed batch")
        like.upright.origin.described.append(x)
        return like.upright.origin.tape.run(torch.transpose, x, 0, 1) if x.ndim else x

    args, kwargs = substitute((args, kwargs), Tensor, upright)
    return Turned(RULES[func](*args, **kwargs))
