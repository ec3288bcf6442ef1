"""Quick seeded statistics. Each is a z-score, which a uniform shuffle keeps within a few units."""

import math

import pytest
import torch

from batchops import randperm_batched

LIMIT = 5


def chi_square_z(counts):
    """By the Wilson-Hilferty cube root, for equally likely cells."""
    counts = counts.double()
    cells = counts.numel() - 1
    ratio = ((counts - counts.mean()) ** 2).sum() / counts.mean() / cells
    return (ratio.item() ** (1 / 3) - 1 + 2 / (9 * cells)) / math.sqrt(2 / (9 * cells))


def count_cycles(perm):
    lowest = position = torch.arange(perm.shape[1]).expand_as(perm)
    for _ in range(perm.shape[1].bit_length()):
        lowest, perm = lowest.minimum(lowest.gather(1, perm)), perm.gather(1, perm)
    return (lowest == position).sum(1)


@pytest.mark.parametrize("n", [2, 3, 5, 7])
def test_every_permutation_is_equally_likely(n):
    codes = (randperm_batched(500_000, n, seed=n) * n ** torch.arange(n)).sum(1)
    counts = codes.unique(return_counts=True)[1]
    assert len(counts) == math.factorial(n) and chi_square_z(counts) < LIMIT


@pytest.mark.parametrize("n", [25, 256, 1024, 1025, 2048, 5000])
def test_positions_gaps_and_cycles_are_those_of_a_uniform_shuffle(n):
    rows = 3_000_000 // n
    perm = randperm_batched(rows, n, seed=n)
    first = randperm_batched(100 * n, n, k=2, seed=n)
    assert chi_square_z(first[:, 0].bincount(minlength=n)) < LIMIT
    assert chi_square_z(first[:, 1].bincount(minlength=n)) < LIMIT
    for lag in {1, 2 ** ((n - 1).bit_length() // 2)}:
        gaps = (perm[:, lag:] - perm[:, :-lag]) % n
        assert chi_square_z(gaps.flatten().bincount(minlength=n)[1:]) < LIMIT
    cycles = count_cycles(perm)
    chance = 1 / torch.arange(1, n + 1)
    assert (
        abs(cycles.sum() - rows * chance.sum()) < LIMIT * (rows * (chance - chance**2).sum()).sqrt()
    )
    assert abs((cycles % 2).sum() - rows / 2) < LIMIT * math.sqrt(rows / 4)


@pytest.mark.parametrize("n", [9, 1025])
def test_neighbouring_seeds_and_rows_agree_only_by_chance(n):
    rows = 4000
    perm, next_seed = (randperm_batched(rows + 1, n, seed=seed) for seed in (0, 1))
    for other in (perm[1:], next_seed[:-1], next_seed[1:], torch.arange(n)):
        assert abs((perm[:-1] == other).sum() - rows) < LIMIT * math.sqrt(rows)
