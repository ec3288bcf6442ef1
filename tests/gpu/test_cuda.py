"""What only a real card can show, and the errors that CUDA reports from the device."""

import subprocess
import sys

import pytest
import torch

import batchops
from batchops import _gpu
from batchops._metal import dispatch
from batchops._metal.trials import TRIALS
from emulator import emulate


def draws(x, perm):
    return [
        batchops.randperm_batched(8, 2000, device=x.device),
        batchops.shuffle(x, 1, per=0, k=50),
        batchops.shuffle_(x.clone(), (0, 1)),
        batchops.apply_permutation(x, perm, 1),
        batchops.permute_copy_(torch.empty_like(x), x, perm, 1, check=False),
    ]


@pytest.mark.cuda
def test_nothing_waits_for_the_device(cuda):
    x, perm = torch.randn(8, 500, device=cuda), torch.randperm(500, device=cuda)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = draws(x, perm)
        batchops.shuffle_weights_({"weight": x.clone()}, seed=1)
        batchops.apply_permutation(x, [1, 0], 0)
        batchops.shuffle(x, 0, generator=torch.Generator())
        batchops.randperm_batched(500, 500, lengths=perm, sort=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(results[-1], x[:, perm])


@pytest.mark.cuda
def test_a_replayed_graph_draws_afresh(cuda):
    x, perm = torch.randn(8, 500, device=cuda), torch.randperm(500, device=cuda)
    draws(x, perm)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = draws(x, perm)
    graph.replay()
    first = [result.clone() for result in results]
    graph.replay()
    assert list(map(torch.equal, first, results)) == [False, False, False, True, True]


@pytest.mark.cuda
def test_work_follows_the_current_stream_of_each_device(cuda):
    expected = batchops.shuffle(torch.arange(10**6), 0, seed=1)
    for device in range(torch.cuda.device_count()):
        with torch.cuda.stream(torch.cuda.Stream(device)):
            torch.cuda._sleep(10**8)  # a kernel on any other stream would run before x is filled
            x = torch.arange(10**6, device=device)
            with torch.cuda.device(0):
                assert torch.equal(batchops.shuffle(x, 0, seed=1).cpu(), expected)


@pytest.mark.cuda
def test_more_rows_than_blocks_and_offsets_past_32_bits(cuda):
    rows = 2**28 + 5
    tail = batchops.randperm_batched(100, 17, row_offset=rows - 100, seed=2, dtype=torch.uint8)
    perm = batchops.randperm_batched(rows, 17, seed=2, dtype=torch.uint8, device=cuda)
    assert torch.equal(perm[-100:].cpu(), tail)
    batchops.shuffle_(perm, 1, per=0, seed=2, inverse=True)
    assert (perm == torch.arange(17, dtype=torch.uint8, device=cuda)).all()


@pytest.mark.cuda
def test_mixed_devices_are_refused(cuda):
    with pytest.raises(ValueError, match="x is on cuda:0 and perm is on cpu"):
        batchops.apply_permutation(torch.ones(3, device=cuda), torch.arange(3), 0)


FAULTS = {
    "perm repeats an index": "batchops.apply_permutation(torch.ones(3), [0, 0, 1], 0)",
    "lengths must be between": "batchops.randperm_batched(1, 3, lengths=torch.tensor([4]))",
}


@pytest.mark.cuda
@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_asserted_on_the_device(cuda, message):
    code = f"import torch, batchops; torch.set_default_device('cuda'); {FAULTS[message]}.cpu()"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.returncode != 0 and message in run.stdout + run.stderr


@pytest.mark.emulated_cuda
@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_asserted_in_the_emulator(message):
    with emulate("cuda"), pytest.raises(RuntimeError, match=f"device-side assertion: {message}"):
        eval(FAULTS[message])


@pytest.mark.emulated_metal
@pytest.mark.parametrize("message", FAULTS)
def test_metal_waits_and_names_the_row_instead(message):
    with emulate("metal"), pytest.raises(ValueError, match="row 0"):
        eval(FAULTS[message])


def test_an_install_without_cuda_says_how_to_rebuild():
    with torch.library._scoped_library("batchops", "IMPL") as library:
        library.impl("_launch", _gpu._launch_without_kernels, "CPU")
        torch.ops.batchops._route_cpu_tensors_to("cuda")
        try:
            with pytest.raises(RuntimeError, match=r"nvcc.*pip install"):
                batchops.randperm_batched(2, 3)
        finally:
            torch.ops.batchops._route_cpu_tensors_to("cpu")


@pytest.mark.cuda
@pytest.mark.parametrize("name", TRIALS)
def test_small_cases_of_every_kernel_equal_the_cpu(cuda, name):
    """Metal's trials, which are also what compute-sanitizer watches."""
    op = getattr(torch.ops.batchops, name)
    assert dispatch._find_failure(name, op, cuda) is None
