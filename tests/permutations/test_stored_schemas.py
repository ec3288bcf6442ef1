"""Exported programs call the ops by name, so each must go on taking what it took when released."""

import pytest
import torch

import batchops  # noqa: F401

RELEASED = [
    "batchops::randperm_batched(Tensor key, SymInt[] batch, SymInt n, SymInt? k=None, "
    "ScalarType? dtype=None, Tensor? lengths=None, SymInt row_offset=0, bool sort=False, bool "
    "inverse=False) -> Tensor",
    "batchops::randperm_batched_(Tensor(a!) out, Tensor key, SymInt n, Tensor? lengths=None, "
    "SymInt row_offset=0, bool sort=False) -> ()",
    "batchops::shuffle(Tensor x, Tensor key, int[] dim, int[] per, SymInt? k=None, bool "
    "inverse=False) -> Tensor",
    "batchops::shuffle_(Tensor(a!) x, Tensor key, int[] dim, int[] per, bool inverse=False) -> ()",
    "batchops::shuffle_weights_(Tensor(a!)[] weights, Tensor key, str[] names, str conv, str "
    "linear, bool inverse=False) -> ()",
    "batchops::apply_permutation(Tensor x, Tensor perm, int[] dim, int[] per, bool "
    "inverse=False, SymInt? n=None) -> Tensor",
    "batchops::invert_permutation(Tensor perm) -> Tensor",
    "batchops::permute_copy_(Tensor(a!)[] dst, Tensor[] src, Tensor perm, int[] dim, int[] per,"
    " int[] dim_counts=[], bool inverse=False, bool check=True) -> ()",
]


@pytest.mark.parametrize("text", RELEASED, ids=lambda text: text.partition("(")[0])
def test_the_schema_accepts_released_calls(text):
    released = torch._C.parse_schema(text)
    op = getattr(torch.ops.batchops, released.name.partition("::")[2]).default
    assert op._schema.is_backward_compatible_with(released)
