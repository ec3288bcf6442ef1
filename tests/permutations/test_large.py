"""Tensors past 2**31 elements, and peak memory."""

import subprocess
import sys

import pytest
import stream_reference as reference
import torch

from batchops import apply_permutation, permute_copy_, randperm_batched, shuffle, shuffle_

HUGE = 2**31 + 2**20


def numbered(count):
    """Byte i is i % 251."""
    return torch.arange(251, dtype=torch.uint8).repeat(count // 251 + 1)[:count]


def test_a_few_entries_of_a_row_past_32_bits():
    x = torch.arange(7.0)[:, None].expand(7, 2**33)
    assert torch.equal(shuffle(x, 1, per=0, k=100, seed=1), x[:, :100])


@pytest.mark.slow
def test_one_row_past_31_bits():
    x = shuffle_(numbered(HUGE), 0, seed=1)
    perm = torch.tensor(reference.permutation(1, 0, HUGE, 20_000))
    assert perm.max() > 2**31 and torch.equal(x[:20_000].long(), perm % 251)
    assert torch.equal(apply_permutation(numbered(HUGE), perm, 0), x[:20_000])
    assert torch.equal(shuffle_(x, 0, seed=1, inverse=True), numbered(HUGE))


@pytest.mark.slow
def test_many_rows_past_31_bits():
    rows = HUGE // 16
    tail = randperm_batched(100, 16, row_offset=rows - 100, seed=2)
    assert torch.equal(randperm_batched(rows, 16, dtype=torch.uint8, seed=2)[-100:].long(), tail)
    x = numbered(HUGE).view(rows, 16)
    expected = x[-100:].gather(1, tail)
    assert torch.equal(shuffle_(x, 1, per=0, seed=2)[-100:], expected)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [0, 1])
def test_rows_and_columns_past_31_bits(dim):
    x = numbered(HUGE).view(-1, 2**15)
    perm = torch.randperm(x.shape[dim])
    expected = x.index_select(dim, perm)
    assert torch.equal(apply_permutation(x, perm, dim), expected)
    assert torch.equal(permute_copy_(x, x, perm, dim), expected)


PEAK_GROWTH = """
import resource, torch
from batchops import shuffle_
torch.set_num_threads(2)
x = torch.ones(8192, 4096)
shuffle_(x[:64], 1)
for dim, per in [(1, 0), (0, 1), (0, ()), (1, ()), ((0, 1), ())]:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    shuffle_(x, dim, per=per)
    print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / x.nbytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss has other units elsewhere")
def test_scratch_is_small_unless_the_whole_tensor_is_one_line():
    # Through a shell, because a direct child would inherit this process's own peak.
    command = ["sh", "-c", '"$0" -c "$1"; exit', sys.executable, PEAK_GROWTH]
    *by_lines, whole = map(float, subprocess.check_output(command).split())
    assert max(by_lines) < 0.03 and 0.5 < whole < 1.03
