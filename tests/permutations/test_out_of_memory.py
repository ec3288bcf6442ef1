"""A call that cannot get its scratch memory has written nothing to any of its tensors."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")

SCRIPT = """
import contextlib, resource, sys
import torch
import batchops
from emulator import emulate

N = 2**14
small, large = torch.rand(N, 2), torch.rand(N, 1024)  # the large one is 64 MB
narrow, perm, long_perm = large.half(), torch.randperm(N), torch.randperm(2**24, dtype=torch.int32)
long_small, tracked = torch.arange(2**24).byte(), torch.rand(N, 1024, requires_grad=True)
state = {"a.weight": small, "b.weight": large, "c.weight": small.clone()}
record = batchops.shuffle_weights_(state)  # which also starts the threads
CALLS = [
    lambda: batchops.shuffle_weights_(state),
    lambda: batchops.shuffle_weights_(state, select={"a.*": "rows", "*": "tensor"}),
    lambda: record.restore(state),
    lambda: batchops.permute_copy_([small, narrow], [small, large], perm, 0),
    lambda: batchops.permute_copy_([small, large], [small, tracked], perm, 0),
    lambda: batchops.permute_copy_(
        *[[long_small, large.view(-1)]] * 2, long_perm, 0, check=False
    ),
]
tensors = [*state.values(), narrow, long_small]
before = [(each.clone(), each._version) for each in tensors]

with emulate(sys.argv[1]) if sys.argv[1] != "cpu" else contextlib.nullcontext():
    batchops.shuffle_weights_({"weight": torch.ones(3, 3)})  # which builds the emulator
    for number, call in enumerate(CALLS):
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (used + (40 << 20), limits[1]))
        try:
            call()
            sys.exit(f"call {number} found its memory")
        except RuntimeError as error:
            assert "allocate" in str(error), error
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
        for tensor, (values, version) in zip(tensors, before):
            assert torch.equal(tensor, values) and tensor._version == version, number
"""


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.emulated_cuda)])
def test_nothing_is_written(platform, pytestconfig, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath / "tests"), prepend=":")
    # One arena, so that no thread holds address space in reserve.
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    run = subprocess.run([sys.executable, "-c", SCRIPT, platform], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]
