"""Memory stays flat over many calls, failing ones included."""

import contextlib
import ctypes
import gc
import platform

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
CALLS = {
    "randperm_batched": lambda: batchops.randperm_batched(4, 9, k=3, lengths=PERM, sort=True),
    "shuffle": lambda: batchops.shuffle(X, 0, k=2),
    "permute_copy_": lambda: batchops.permute_copy_([X], [X], PERM, 0),
    "shuffle_weights_": lambda: batchops.shuffle_weights_({"a.rather.long.name.weight": X}),
    "laplacian": lambda: batchops.laplacian(NET, X).sum().backward(),
    "bad k": lambda: batchops.randperm_batched(4, 9, k=10, lengths=PERM),
    "bad perm": lambda: batchops.permute_copy_([X], [X], PERM * 0, 0),
    "bad mode": lambda: batchops.shuffle_weights_({"weight": X}, conv="no such mode as this one"),
    "bad program": lambda: torch.ops.batchops.derivatives("no such program as this one", [X], []),
}


@pytest.mark.parametrize("calls", [5000, pytest.param(10**6, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CALLS)
def test_memory_is_flat(name, calls):
    def repeat(count):
        for _ in range(count):
            with pytest.raises(ValueError) if name.startswith("bad") else contextlib.nullcontext():
                CALLS[name]()

    repeat(100)
    before = bytes_in_use()
    repeat(calls)
    assert bytes_in_use() - before < 50_000  # the smallest leak is 32 bytes a call
