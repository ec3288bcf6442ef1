"""Batched permutations and per-sample MLP derivatives for PyTorch, one native call each."""

from batchops import _gpu  # noqa: F401  (loads the ops, and registers the GPU back ends)
from batchops._derivatives.api import (
    Derivatives,
    derivatives,
    divergence,
    hessian,
    hessian_diagonal,
    jacobian,
    laplacian,
    parameter_jacobian,
    value_and_jacobian,
)
from batchops._derivatives.explain import Explanation, explain
from batchops._derivatives.mlp import MLP
from batchops._permutations.inversion import invert_permutation
from batchops._permutations.permute import apply_permutation, permute_copy_
from batchops._permutations.randperm import randperm_batched
from batchops._permutations.shuffle import shuffle, shuffle_
from batchops._tokens.collator import Collator
from batchops._tokens.masking import mask_tokens
from batchops._tokens.sequences import pack_sequences, pad_batch
from batchops._weights.api import shuffle_weights_
from batchops._weights.record import WeightShuffle

__version__ = "0.2.0"
__all__ = [
    "MLP",
    "Collator",
    "Derivatives",
    "Explanation",
    "WeightShuffle",
    "apply_permutation",
    "derivatives",
    "divergence",
    "explain",
    "hessian",
    "hessian_diagonal",
    "invert_permutation",
    "jacobian",
    "laplacian",
    "mask_tokens",
    "pack_sequences",
    "pad_batch",
    "parameter_jacobian",
    "permute_copy_",
    "randperm_batched",
    "shuffle",
    "shuffle_",
    "shuffle_weights_",
    "value_and_jacobian",
]
