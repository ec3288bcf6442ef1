"""Batched permutations and per-sample MLP derivatives for PyTorch, one native call each."""

from batchops._derivatives.api import (
    Derivatives,
    derivatives,
    divergence,
    hessian,
    hessian_diagonal,
    jacobian,
    laplacian,
    value_and_jacobian,
)
from batchops._derivatives.explain import Explanation, explain
from batchops._derivatives.mlp import MLP

__all__ = [
    "MLP",
    "Derivatives",
    "Explanation",
    "derivatives",
    "divergence",
    "explain",
    "hessian",
    "hessian_diagonal",
    "jacobian",
    "laplacian",
    "value_and_jacobian",
]
