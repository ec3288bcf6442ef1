"""Memory stays flat over many calls, failing ones included."""

import contextlib
import ctypes
import gc
import platform

import numpy as np
import pytest
import torch

import batchops

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc's malloc")


class MallocInfo(ctypes.Structure):
    _fields_ = [("fields", ctypes.c_size_t * 10)]


def bytes_in_use():
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    fields = mallinfo().fields
    return fields[4] + fields[7]  # mapped, and on the heap


X, PERM = torch.ones(4, 3), torch.arange(4)
NET = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))
ROWS = [[1000, np.int8(2)], np.arange(3), range(999, 1003), PERM]
MASKING = {"mask_id": 1, "vocab_size": 9, "protected": [2, 3]}


class Tokenizer:
    pad_token_id, mask_token_id, all_special_ids = 0, 1, (0, 1)

    def __len__(self):
        return 2000


COLLATE = batchops.Collator(Tokenizer(), mlm_probability=0.5)
CALLS = {
    "randperm_batched": lambda: batchops.randperm_batched(4, 9, k=3, lengths=PERM, sort=True),
    "shuffle": lambda: batchops.shuffle(X, 0, k=2),
    "apply_permutation": lambda: batchops.apply_permutation(torch.ones(8), torch.arange(8), 0),
    "invert_permutation": lambda: batchops.invert_permutation(PERM.short()),
    "permute_copy_": lambda: batchops.permute_copy_([X], [X], PERM, 0),
    "shuffle_weights_": lambda: batchops.shuffle_weights_({"a.rather.long.name.weight": X}),
    "restore": lambda: batchops.shuffle_weights_({"w": X}, select={"*": "transposed_unit"}).restore(
        {"w": X}
    ),
    "laplacian": lambda: batchops.laplacian(NET, X).sum().backward(),
    "pad_batch": lambda: (batchops.pad_batch(ROWS), batchops.pad_batch([PERM, PERM[1:]])),
    "pack lists": lambda: batchops.pack_sequences(ROWS, 4, separator=0, leftover=PERM),
    "pack tensors": lambda: batchops.pack_sequences([PERM, PERM[1:]], 4, separator=0),
    "mask_tokens": lambda: batchops.mask_tokens(PERM, **MASKING),
    "Collator": lambda: COLLATE([{"input_ids": ids, "label": 0.5} for ids in ROWS]),
    "bad id": lambda: batchops.pad_batch([*ROWS, [2**64]]),
    "bad length": lambda: batchops.pad_batch([PERM, PERM], max_length=3),
    "bad tensor to pack": lambda: batchops.pack_sequences([PERM, X], 4),
    "bad ids to mask": lambda: batchops.mask_tokens(np.full(4, 2**63, np.uint64), **MASKING),
    "bad type of id": lambda: COLLATE([*ROWS, [1000, None]]),
    "bad type of sample": lambda: batchops.pack_sequences([*ROWS, "text"], 4),
    "bad k": lambda: batchops.randperm_batched(4, 9, k=10, lengths=PERM),
    "bad perm": lambda: batchops.permute_copy_([X], [X], PERM * 0, 0),
    "bad perm met while moving": lambda: batchops.apply_permutation(torch.ones(8), [0] * 8, 0),
    "bad perm to invert": lambda: batchops.invert_permutation(PERM * 0),
    "bad mode": lambda: batchops.shuffle_weights_({"weight": X}, conv="no such mode as this one"),
    "bad program": lambda: torch.ops.batchops.derivatives("no such program as this one", [X], []),
}


@pytest.mark.parametrize("calls", [5000, pytest.param(10**6, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CALLS)
def test_memory_is_flat(name, calls):
    error = TypeError if name.startswith("bad type") else ValueError

    def repeat(count):
        for _ in range(count):
            with pytest.raises(error) if name.startswith("bad") else contextlib.nullcontext():
                CALLS[name]()

    repeat(100)
    before = bytes_in_use()
    repeat(calls)
    assert bytes_in_use() - before < 50_000  # the smallest leak is 32 bytes a call
