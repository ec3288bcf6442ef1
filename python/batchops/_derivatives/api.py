"""The public derivative functions.

Every derivative is per sample and with respect to the inputs, each of shape [*batch, features].
`in` runs over the inputs' columns in order, and `wrt` and `outputs` choose columns.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from batchops._derivatives.arguments import Selection
from batchops._derivatives.plans import evaluate, evaluate_parameters

Model = Callable[..., Any]


def jacobian(
    model: Model, *inputs: Tensor, wrt: Selection = None, outputs: Selection = None
) -> Tensor:
    """Each sample's Jacobian, [*batch, out, in]."""
    return evaluate(model, inputs, ("jacobian",), wrt, outputs)[0]


def value_and_jacobian(
    model: Model, *inputs: Tensor, wrt: Selection = None, outputs: Selection = None
) -> tuple[Tensor, Tensor]:
    """The model's output, [*batch, out], and each sample's Jacobian, [*batch, out, in]."""
    value, first = evaluate(model, inputs, ("value", "jacobian"), wrt, outputs)
    return value, first


def divergence(
    model: Model, *inputs: Tensor, wrt: Selection = None, outputs: Selection = None
) -> Tensor:
    """The trace of each sample's Jacobian, [*batch]."""
    return evaluate(model, inputs, ("divergence",), wrt, outputs)[0]


def laplacian(
    model: Model, *inputs: Tensor, wrt: Selection = None, outputs: Selection = None
) -> Tensor:
    """The trace of each output's Hessian, [*batch, out]."""
    return evaluate(model, inputs, ("laplacian",), wrt, outputs)[0]


def hessian_diagonal(
    model: Model, *inputs: Tensor, wrt: Selection = None, outputs: Selection = None
) -> Tensor:
    """Each output's second derivative along each input, [*batch, out, in]."""
    return evaluate(model, inputs, ("hessian_diagonal",), wrt, outputs)[0]


def hessian(
    model: Model, *inputs: Tensor, wrt: Selection = None, outputs: Selection = None
) -> Tensor:
    """Each output's Hessian, [*batch, out, in, in]."""
    return evaluate(model, inputs, ("hessian",), wrt, outputs)[0]


def parameter_jacobian(model: Model, *inputs: Tensor) -> dict[str, Tensor]:
    """Each sample's Jacobian in each of the model's named parameters, [*batch, out, *shape]."""
    return evaluate_parameters(model, inputs)


@dataclass
class Derivatives:
    """What `derivatives` returns. Quantities that were not asked for are None."""

    value: Tensor | None = None
    jacobian: Tensor | None = None
    divergence: Tensor | None = None
    laplacian: Tensor | None = None
    hessian_diagonal: Tensor | None = None
    hessian: Tensor | None = None


def derivatives(
    model: Model,
    *inputs: Tensor,
    want: str | Iterable[str] = ("value", "jacobian", "hessian_diagonal"),
    wrt: Selection = None,
    outputs: Selection = None,
) -> Derivatives:
    """Several quantities in one pass, named as the functions that give each alone."""
    names = (want,) if isinstance(want, str) else tuple(want)
    results = evaluate(model, inputs, names, wrt, outputs)
    return Derivatives(**dict(zip(names, results, strict=True)))
