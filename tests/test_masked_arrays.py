"""A tensor has no mask, so a NumPy array with masked entries is refused wherever it is passed."""

import types

import numpy as np
import pytest
import torch

import batchops as b

X, PERM = torch.arange(4), [3, 2, 1, 0]
MASKING = {"mask_id": 9, "vocab_size": 10, "seed": 0}
COLLATE = b.Collator(types.SimpleNamespace(pad_token_id=0))

# By the argument that the error must name.
CALLS = [
    ("x", lambda a: b.shuffle(a, 0, seed=1)),
    ("x", lambda a: b.shuffle([[a], (a,)], 2, seed=1)),
    ("x", lambda a: b.shuffle_(a, 0, seed=1)),
    ("x", lambda a: b.apply_permutation(a, PERM, 0)),
    ("perm", lambda a: b.apply_permutation(X, a, 0)),
    ("perm", lambda a: b.invert_permutation(a)),
    ("dst", lambda a: b.permute_copy_(a, X, PERM, 0)),
    (r"src\[0\]", lambda a: b.permute_copy_([X.clone()], [a], PERM, 0)),
    ("lengths", lambda a: b.randperm_batched(4, 4, lengths=a, seed=1)),
    ("out", lambda a: b.randperm_batched((), 4, out=a, seed=1)),
    ("n", lambda a: b.randperm_batched(2, a[2:3].reshape(()), seed=1)),
    ("a.weight", lambda a: b.shuffle_weights_({"a.weight": a.reshape(2, 2)}, seed=1)),
    ("sample 1 of sequences", lambda a: b.pad_batch([[1], a])),
    ("sample 0 of sequences", lambda a: b.pad_batch(a[None])),
    ("sample 1 of sequences", lambda a: b.pack_sequences([X, a], 2)),
    ("leftover", lambda a: b.pack_sequences([[1]], 2, leftover=a)),
    ("input_ids", lambda a: b.mask_tokens(a, **MASKING)),
    ("input_ids", lambda a: b.mask_tokens([a, a], **MASKING)),
    ("protected", lambda a: b.mask_tokens(X, protected=a, **MASKING)),
    ("input_ids", lambda a: COLLATE([{"input_ids": a}])["input_ids"]),
    (
        "attention_mask",
        lambda a: COLLATE([{"input_ids": X, "attention_mask": a % 2}])["attention_mask"],
    ),
    ("labels", lambda a: COLLATE([{"input_ids": X, "labels": a}])["labels"]),
]


@pytest.mark.parametrize(("name", "call"), CALLS)
def test_masked_entries_are_refused(name, call):
    array = np.ma.masked_equal([1, 0, 3, 2], 3)
    with pytest.raises(TypeError, match=f"{name}.* has masked entries"):
        call(array)
    assert array.data.tolist() == [1, 0, 3, 2]


@pytest.mark.parametrize(("name", "call"), CALLS)
def test_an_array_with_nothing_masked_is_its_data(name, call):
    plain = np.array([1, 0, 3, 2])
    array = np.ma.masked_equal(plain, 7)
    got, expected = call(array), call(plain)
    if not isinstance(got, (np.ndarray, b.WeightShuffle)):
        torch.testing.assert_close(got, expected)
    assert array.tolist() == plain.tolist()


def test_a_compiled_function_refuses_it_too():
    torch.compiler.reset()
    compiled = torch.compile(lambda array: b.shuffle(array, 0), backend="aot_eager")
    with pytest.raises(TypeError, match="x has masked entries"):
        compiled(np.ma.masked_equal([1, 0, 3, 2], 3))
