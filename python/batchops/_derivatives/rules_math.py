"""Rules for arithmetic, activations and matrix products."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchops._derivatives.program import Add, Function, Linear, Multiply
from batchops._derivatives.rules import elementwise, rule
from batchops._derivatives.symbols import Symbol, Unfusable

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772848, 1.0507009873554804934
_MAX_POWER = 16
_NO_THRESHOLD = 1e30
_MAX_ROWS = 64  # of one sample that go through the same matrix


def activate(x: Symbol, function: Function, a: Any = 0.0, b: Any = 0.0) -> Symbol:
    if not all(isinstance(c, numbers.Real) and math.isfinite(c) for c in (a, b)):
        raise Unfusable("one of its constants is not a finite number")
    return x.holding(x.origin.builder.activate(x.cells, function, float(a), float(b)))


def _plain(function: Function, a: float = 0.0, b: float = 0.0) -> Callable[[Symbol], Symbol]:
    return lambda input: activate(input, function, a, b)


elementwise("tanh")(_plain(Function.TANH))
elementwise("sigmoid", "expit")(_plain(Function.SIGMOID))
elementwise("sin")(_plain(Function.SIN, 1))
elementwise("cos")(_plain(Function.COS, 1))
elementwise("exp")(_plain(Function.EXP))
elementwise("silu")(_plain(Function.SILU))
elementwise("selu")(_plain(Function.ELU, _SELU_ALPHA, _SELU_SCALE))
relu = elementwise("relu")(_plain(Function.RELU))
negate = elementwise("neg", "negative")(_plain(Function.AFFINE, -1))
rule("positive", "__pos__")(lambda input: input)


@elementwise("rsqrt")
def rsqrt(input: Symbol) -> Symbol:
    """Taken near 1, since its third derivative leaves float32's range outside 1e-10 to 1e10."""
    scale = activate(input, Function.RSQRT, 1)
    return multiply(activate(multiply(multiply(input, scale), scale), Function.RSQRT), scale)


@elementwise("softplus")
def softplus(input: Symbol, beta: float = 1.0, threshold: float = 20.0) -> Symbol:
    if beta < 0:
        return negate(softplus(negate(input), -beta, threshold))
    if beta == 0:
        raise Unfusable("its beta is zero")
    return activate(input, Function.SOFTPLUS, beta, min(threshold, _NO_THRESHOLD))


@elementwise("gelu")
def gelu(input: Symbol, approximate: str = "none") -> Symbol:
    return activate(input, {"none": Function.GELU, "tanh": Function.GELU_TANH}[approximate])


@elementwise("leaky_relu")
def leaky_relu(input: Symbol, negative_slope: float = 0.01) -> Symbol:
    return activate(input, Function.LEAKY_RELU, negative_slope)


@elementwise("elu")
def elu(input: Symbol, alpha: float = 1.0) -> Symbol:
    return activate(input, Function.ELU, alpha, 1)


@elementwise("celu")
def celu(input: Symbol, alpha: float = 1.0) -> Symbol:
    if alpha <= 0:
        raise Unfusable("its alpha is not positive")
    return activate(divide(input, alpha), Function.ELU, 1, alpha)


def _combine(kind: type[Add | Multiply], left: Any, right: Any) -> Symbol:
    if not isinstance(left, Symbol):
        left, right = right, left
    if not isinstance(right, Tensor):
        return activate(left, Function.AFFINE, *((1, right) if kind is Add else (right, 0)))
    right = left.origin.lift(right, left)
    result: Symbol = left.holding(left.origin.builder.combine(kind, left.cells, right.cells))
    return result


def _scale(value: Any, factor: float, like: Any) -> Any:
    if factor == 1:
        return value
    if isinstance(value, Symbol):
        return multiply(value, factor)
    if isinstance(value, Tensor):
        return like.origin.tape.run(torch.mul, like.origin.convert(value), factor)
    return float(value) * factor


@elementwise("mul", "multiply", "rmul")
def multiply(input: Any, other: Any) -> Symbol:
    return _combine(Multiply, input, other)


@elementwise("add", "radd")
def add(input: Any, other: Any, *, alpha: float = 1) -> Symbol:
    return _combine(Add, input, _scale(other, alpha, input))


@elementwise("sub", "subtract")
def subtract(input: Any, other: Any, *, alpha: float = 1) -> Symbol:
    return add(input, other, alpha=-alpha)


@elementwise("rsub")
def subtract_from(input: Any, other: Any) -> Symbol:
    return subtract(other, input)


@elementwise("div", "divide", "true_divide", "truediv")
def divide(input: Symbol, other: Any, *, rounding_mode: str | None = None) -> Symbol:
    if isinstance(other, Symbol) or rounding_mode is not None:
        raise Unfusable("it rounds, or its divisor depends on the inputs")
    if not isinstance(other, Tensor):
        return multiply(input, 1 / float(other))
    return multiply(input, input.origin.tape.run(torch.reciprocal, input.origin.convert(other)))


@elementwise("pow")
def power(input: Symbol, exponent: Any) -> Symbol:
    if isinstance(exponent, Tensor) or exponent not in range(_MAX_POWER + 1):
        raise Unfusable(f"its exponent is not a whole number from 0 to {_MAX_POWER}")
    if exponent == 0:
        return input.origin.filled(input, 1)
    if exponent == 1:
        return multiply(input, 1)
    half = power(input, exponent // 2)
    return multiply(multiply(half, half), input) if exponent % 2 else multiply(half, half)


elementwise("square")(lambda input: power(input, 2))


@elementwise("dropout", "dropout1d", "dropout2d", "dropout3d")
@elementwise("alpha_dropout", "feature_alpha_dropout", "feature_dropout")
def dropout(input: Symbol, p: float, training: bool = False, train: bool = False) -> Symbol:
    if p and (training or train):
        raise Unfusable("it is random")
    return input


@rule("linear")
def linear(input: Symbol, weight: Tensor, bias: Tensor | None = None) -> Symbol:
    if not isinstance(input, Symbol):
        raise Unfusable("its matrix depends on the inputs")
    if isinstance(weight, Symbol):
        raise Unfusable("both of its operands depend on the inputs")
    trace, (width, features) = input.origin, weight.shape
    if input.cells.shape[-1:] != (features,) or not 0 < input.cells.size <= features * _MAX_ROWS:
        raise Unfusable("it works along the batch, or on too many rows of each sample")
    if bias is not None and (isinstance(bias, Symbol) or bias.shape != (width,)):
        return add(linear(input, weight), bias)
    numbers = trace.weight(weight), None if bias is None else trace.weight(bias)
    rows = [
        trace.builder.add(Linear(width, trace.builder.gather(row), *numbers))
        for row in input.cells.reshape(-1, features)
    ]
    return input.holding(np.reshape(rows, (*input.cells.shape[:-1], width)))


@rule("matmul", "__matmul__", "mm", "mv")
def matmul(input: Symbol, other: Tensor) -> Symbol:
    if isinstance(other, Symbol):
        if other.cells.ndim == 1 and not other.batch:
            return linear(other, input)
        if other.cells.ndim < 2:
            raise Unfusable("it works along the batch")
        columns = linear(other.holding(other.cells.swapaxes(-1, -2)), input)
        return columns.holding(columns.cells.swapaxes(-1, -2).copy())
    if other.ndim != 1:
        return linear(input, input.origin.tape.run(Tensor.t, other))
    product = linear(input, input.origin.tape.run(Tensor.unsqueeze, other, 0))
    return product.holding(product.cells[..., 0])


@rule("addmm")
def addmm(input: Tensor, mat1: Symbol, mat2: Tensor) -> Symbol:
    return add(matmul(mat1, mat2), input)


def _total(x: Symbol, dim: Any, keepdim: bool, average: bool) -> Symbol:
    if dim is None or dim in ((), []):
        dim = range(x.ndim)
    axes = [x.axis(d) for d in ([dim] if isinstance(dim, int) else dim)]
    terms = np.moveaxis(x.cells, axes, range(-len(axes), 0))
    terms = terms.reshape(*terms.shape[: -len(axes)], -1)
    count, trace = terms.shape[-1], x.origin
    ones = trace.tape.run(torch.ones, 1, count, dtype=trace.dtype, device=trace.device)
    cells = linear(x.holding(terms), ones).cells[..., 0]
    total = x.holding(np.expand_dims(cells, tuple(axes)) if keepdim else cells)
    return divide(total, count) if average else total


@rule("sum")
def sum_(input: Symbol, dim: Any = None, keepdim: bool = False) -> Symbol:
    return _total(input, dim, keepdim, average=False)


@rule("mean")
def mean(input: Symbol, dim: Any = None, keepdim: bool = False) -> Symbol:
    return _total(input, dim, keepdim, average=True)


def _inverse_deviation(variance: Tensor, eps: float, weight: Tensor | None) -> Tensor:
    scale = (variance + eps).rsqrt()
    return scale if weight is None else scale * weight


@rule("batch_norm")
def batch_norm(
    input: Symbol,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Symbol:
    if training or (len(input.batch), input.cells.ndim) != (1, 1):
        raise Unfusable("it is not a fixed scaling of each feature")
    scale = input.origin.tape.run(_inverse_deviation, running_var, eps, weight)
    scaled = multiply(subtract(input, running_mean), scale)
    return scaled if bias is None else add(scaled, bias)
