"""Rules for ops that are spelled out with other rules."""

import functools
import itertools
import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchops._derivatives.program import Function
from batchops._derivatives.rules import elementwise, rule
from batchops._derivatives.rules_math import (
    activate,
    add,
    linear,
    mean,
    multiply,
    negate,
    relu,
    rsqrt,
    softplus,
    subtract,
    sum_,
)
from batchops._derivatives.rules_shape import cat, chunk, permute, unbind, unsqueeze
from batchops._derivatives.symbols import Symbol, Unfusable


@elementwise("mish")
def mish(input: Symbol) -> Symbol:
    return multiply(input, activate(softplus(input), Function.TANH))


@elementwise("abs", "absolute")
def absolute(input: Symbol) -> Symbol:
    return add(relu(input), relu(negate(input)))


@rule("logsigmoid")
def log_sigmoid(input: Symbol) -> Symbol:
    return negate(softplus(negate(input), 1, math.inf))


@rule("glu")
def glu(input: Symbol, dim: int = -1) -> Symbol:
    value, gate = chunk(input, 2, dim)
    if value.shape != gate.shape:
        raise Unfusable("its width is odd")
    return multiply(value, activate(gate, Function.SIGMOID))


@elementwise("addcmul")
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Symbol:
    return add(input, multiply(tensor1, tensor2), alpha=value)


@elementwise("lerp")
def lerp(input: Tensor, end: Tensor, weight: Any) -> Symbol:
    return add(input, multiply(subtract(end, input), weight))


def _normalised_dims(x: Symbol, shape: Sequence[int], *affine: Tensor | None) -> list[int]:
    """Leaves to torch whatever torch would refuse."""
    given = [each for each in affine if each is not None]
    x.origin.described += [each for each in given if not isinstance(each, Symbol)]
    if not 0 < len(shape) <= x.cells.ndim:
        raise Unfusable("it works along the batch")
    if any(
        tuple(each) != tuple(shape) for each in (x.shape[-len(shape) :], *(t.shape for t in given))
    ):
        raise Unfusable("its shapes differ")
    if any(each.dtype != x.dtype for each in given) and not x.origin.autocast:
        raise Unfusable("it mixes dtypes")
    return list(range(-len(shape), 0))


@rule("rms_norm")
def rms_norm(
    input: Symbol,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Symbol:
    dims = _normalised_dims(input, normalized_shape, weight)
    if eps is None:
        eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    scaled = multiply(input, rsqrt(add(mean(multiply(input, input), dims, True), eps)))
    return scaled if weight is None else multiply(scaled, weight)


@rule("layer_norm")
def layer_norm(
    input: Symbol,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Symbol:
    dims = _normalised_dims(input, normalized_shape, bias)
    centred = subtract(input, mean(input, dims, True))
    scaled = rms_norm(centred, normalized_shape, weight, eps)
    return scaled if bias is None else add(scaled, bias)


@rule("prod")
def product(input: Symbol, dim: int, keepdim: bool = False) -> Symbol:
    first, *rest = unbind(input, dim)
    total = functools.reduce(multiply, rest, multiply(first, 1))
    return unsqueeze(total, dim) if keepdim else total


@rule("outer")
def outer(input: Symbol, vec2: Tensor) -> Symbol:
    return einsum("i,j->ij", input, vec2)


@rule("pad")
def pad(input: Symbol, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Symbol:
    if mode != "constant" or len(pad) != 2 or min(pad) < 0:
        raise Unfusable("it does more than add constant columns")
    before, after = (
        input.origin.filled(input.holding(np.empty((*input.cells.shape[:-1], count))), value or 0)
        for count in pad
    )
    return cat([before, input, after], -1)


def _subscripts(equation: str, operands: Sequence[Tensor]) -> list[str]:
    """The letters of each operand's dims and then of the result's, with no ellipsis left."""
    terms, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        once = (letter for letter in terms if letter.isalpha() and terms.count(letter) == 1)
        result = "..." + "".join(sorted(once))
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    pairs = list(zip(terms.split(","), operands, strict=True))
    counts = [x.ndim - len(term) + 3 if "..." in term else 0 for term, x in pairs]
    dots = spare[: max(counts)]
    found = [
        term.replace("...", dots[len(dots) - count :])
        for (term, _), count in zip(pairs, counts, strict=True)
    ]
    found.append(result.replace("...", dots))
    if any(len(set(letters)) < len(letters) for letters in found):
        raise Unfusable("it takes a diagonal")
    return found


def _arrange(x: Any, letters: str, wanted: str, like: Symbol) -> Any:
    """`x` with its dims in the wanted order, and of size 1 where it has none."""
    order = [letters.index(letter) for letter in wanted if letter in letters]
    index = tuple(slice(None) if letter in letters else None for letter in wanted)
    if isinstance(x, Symbol):
        return x.holding(permute(x, order).cells[(*index[len(x.batch) :], ...)])
    tape = like.origin.tape
    return tape.run(Tensor.__getitem__, tape.run(Tensor.permute, x, order), index)


def _without(letters: str, others: str) -> str:
    return "".join(letter for letter in letters if letter not in others)


@rule("einsum")
def einsum(equation: str, *operands: Any) -> Symbol:
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        operands = tuple(operands[0])
    *terms, result = _subscripts(equation, operands)
    pairs = sorted(zip(operands, terms, strict=True), key=lambda p: not isinstance(p[0], Symbol))
    x, letters = pairs[0]
    batch = letters[: len(x.batch)]
    if not result.startswith(batch):
        raise Unfusable("it works along the batch")
    if any(isinstance(y, Symbol) and term[: len(y.batch)] != batch for y, term in pairs):
        raise Unfusable("it works along the batch")
    if any(y.dtype != x.dtype for y in operands) and not x.origin.autocast:
        raise Unfusable("it mixes dtypes")
    x.origin.described += [y for y in operands if not isinstance(y, Symbol)]
    summed = _without("".join(dict.fromkeys(itertools.chain(*terms))), result)
    if len(pairs) == 2 and not isinstance(pairs[1][0], Symbol) and summed:
        matrix, term = pairs[1]
        if set(summed) == set(letters) & set(term):  # a plain matrix product
            kept, made = _without(letters, summed), _without(term, summed)
            cells = _arrange(x, letters, kept + summed, x).cells
            rows = cells.reshape(*cells.shape[: -len(summed)], -1)
            matrix = _arrange(matrix, term, made + summed, x)
            if matrix.shape[len(made) :] != cells.shape[-len(summed) :]:
                raise Unfusable("it broadcasts a dim that it sums over")
            weight = x.origin.tape.run(Tensor.reshape, matrix, -1, rows.shape[-1])
            cells = linear(x.holding(rows), weight).cells
            y = x.holding(cells.reshape((*rows.shape[:-1], *matrix.shape[: len(made)])))
            return _arrange(y, kept + made, result, x)  # type: ignore[no-any-return]
    factors = [_arrange(y, term, result + summed, x) for y, term in pairs]
    total: Symbol = functools.reduce(multiply, factors[1:], factors[0])
    return sum_(total, list(range(-len(summed), 0))) if summed else total
