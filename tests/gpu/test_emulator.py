"""The emulator is only evidence if it catches faults, so these plant some in the real kernels."""

import functools
import re
from unittest import mock

import pytest
import torch

from batchops import randperm_batched, shuffle, shuffle_
from batchops._metal import dispatch
from emulator import emulate, host

platforms = pytest.mark.parametrize(
    "platform",
    [
        pytest.param(name, marks=getattr(pytest.mark, f"emulated_{name}"))
        for name in ("cuda", "metal")
    ],
)


@functools.cache
def replacing(pattern, replacement):
    return functools.partial(re.compile(pattern).sub, replacement)


@pytest.fixture(autouse=True)
def _without_metal_trials():
    """They would notice the faults first, and step around them."""
    with mock.patch.object(dispatch, "_passed", dict.fromkeys(dispatch.TRIALS, True)):
        yield


@platforms
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            replacing(r"block_barrier\(\);(?=\s*}\s*\w+ int64_t entry_of)", ""),
            "race|out of bounds",
        ),
        (
            replacing(
                r"i < count; i \+= kBlockThreads\) \{(?=\s*const Division item)",
                "i <= count; i += 256) {",
            ),
            "out of bounds",
        ),
        (
            replacing(r"if \(rows.source->is_swapped\) \{", "if (thread_index < 128) {"),
            "skip a barrier|race",
        ),
    ],
    ids=["dropped barrier", "off by one", "divergent barrier"],
)
def test_planted_faults_are_caught(platform, edit, message):
    with emulate(platform, edit=edit), pytest.raises(RuntimeError, match=message):
        randperm_batched(5, 100, seed=1)


@platforms
def test_a_race_is_caught_even_where_the_order_hides_it(platform):
    edit = replacing(r"block_barrier\(\);(?=\s*const uint32_t k =)", "")
    for _ in range(3):
        with emulate(platform, edit=edit), pytest.raises(RuntimeError, match="race"):
            randperm_batched(5, 100, k=9, sort=True, seed=1)


@platforms
def test_a_dropped_barrier_in_global_memory_shows_in_some_thread_order(platform):
    x = torch.arange(1000)
    expected = shuffle(x, 0, seed=1)
    with emulate(platform, edit=replacing(r"if \(move.in_place\) block_barrier\(\);", "")):
        assert not all(torch.equal(shuffle_(x.clone(), 0, seed=1), expected) for _ in range(3))


@platforms
def test_a_misaligned_access_is_caught(platform):
    edit = replacing(r"from \+ \(cell_src", "from + (1 + cell_src")
    with emulate(platform, edit=edit), pytest.raises(RuntimeError, match="misaligned"):
        shuffle(torch.ones(2000), 0, k=1, seed=1)


@pytest.mark.emulated_cuda
def test_shuffles_exchange_within_a_warp_and_shared_memory_starts_poisoned(tmp_path):
    source = tmp_path / "probe.cu"
    source.write_text(
        f"""#include "{host.ROOT}/cuda/entry.cuh"
        using namespace batchops::gpu;
        __global__ void probe(int* out, int64_t) {{
          int sum = threadIdx.x;
          for (int gap = 16; gap; gap /= 2) sum += __shfl_xor_sync(~0u, sum, gap);
          out[2 * threadIdx.x] = sum;
          out[2 * threadIdx.x + 1] = *shared_memory<int>();
        }}
        const bool registered = register_kernel("probe", probe);"""
    )
    out = torch.zeros(2, 32, 2, dtype=torch.int32)
    with emulate("cuda", sources=[source]):
        assert torch.ops.batchops._launch("probe", [out], torch.tensor(0), 1, 64, 4) == ""
        assert "out of bounds in shared" in torch.ops.batchops._launch(
            "probe", [out.clone()], torch.tensor(0), 1, 64, 0
        )
    assert out.unique(dim=1).tolist() == [[[sum(range(32)), -1]], [[sum(range(32, 64)), -1]]]


@pytest.mark.emulated_metal
@pytest.mark.parametrize(
    ("parameters", "body", "arguments", "message"),
    [
        ("constant float& x", "", [1], "8 bytes for a constant of 4"),
        ("constant Wide& x", "", [[0] * 513], "of 4096 at most"),
        (
            ", ".join(f"device char* b{i}" for i in range(32)),
            "",
            [torch.ones(1)] * 32,
            "of 31 at most",
        ),
        ("device char* x", "threadgroup char big[32769]; *x = big[0];", [torch.ones(1)], "32 KB"),
        ("device char* x", "", [[torch.ones(1)]], "unsupported argument"),
    ],
    ids=["width", "constants", "buffers", "threadgroup memory", "tensor list"],
)
def test_metal_binding_rules_are_enforced(parameters, body, arguments, message):
    source = f"""struct Wide {{ long words[513]; }};
        [[max_total_threads_per_threadgroup(32)]] kernel void probe({parameters}) {{ {body} }}"""
    with emulate("metal"), pytest.raises(RuntimeError, match=message):
        torch.mps.compile_shader(source).probe(*arguments, threads=32, group_size=32)
