"""Stored permutations whose every index moves one word: their kernels, and their checks."""

import itertools

import pytest
import torch
from layouts import random_bits, same_bits

from batchops import apply_permutation, permute_copy_, randperm_batched


@pytest.fixture(autouse=True)
def _on_the_cpu(back_end):
    if back_end != "cpu":
        pytest.skip("only the CPU has these paths")


def column_major(tensor):
    return tensor.T.contiguous().T


def layouts_of(perm):
    yield from (perm, column_major(perm), perm.int(), column_major(perm.int()))
    yield perm.repeat_interleave(2, 1)[:, ::2]


# Around each vector, each word of a mask, and each limit of registers and of fingerprints.
LENGTHS = [*range(2, 35), 47, 48, 63, 64, 65, 127, 128, 129, 192, 193, 255, 256, 257, 384, 385]
LENGTHS += [1000, 32768, 32769]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.int64])
def test_every_layout_of_data_and_indices(dtype, rng):
    for n in LENGTHS:
        rows = rng.choice([3, 9]) if n > 1000 else rng.choice([1, 2, 5, 37, 256, 300])
        perm, values = randperm_batched(rows, n), random_bits([rows, n], dtype)
        forms = torch.clone, column_major
        for lay_src, lay_dst, inverse in itertools.product(forms, forms, [False, True]):
            src, given = lay_src(values).clone(), rng.choice(list(layouts_of(perm)))
            expected = values.gather(1, perm.argsort() if inverse else perm)
            case = n, rows, src.stride(), given.stride(), inverse
            assert same_bits(apply_permutation(src, given, 1, inverse=inverse), expected), case
            for dst in (lay_dst(torch.zeros_like(src)), src):
                assert same_bits(permute_copy_(dst, src, given, 1, inverse=inverse), expected), case


@pytest.mark.parametrize(
    "shape", [(900, 3, 2), (70, 33, 3), (3, 700, 5), (5, 40, 256), (2, 3000, 33), (1, 5000, 7)]
)
@pytest.mark.parametrize("per", [(2,), (0, 2)])
def test_a_permutation_for_each_column(shape, per):
    x = torch.randn(shape)
    index = torch.rand(shape[0] if 0 in per else 1, *shape[1:]).argsort(1)
    expected, as_it_lies = x.gather(1, index.expand(shape)), index.mT if 0 in per else index[0].T
    for perm in (as_it_lies, as_it_lies.contiguous()):
        assert torch.equal(apply_permutation(x, perm, 1, per=per), expected)
        assert torch.equal(apply_permutation(x, perm[..., :2], 1, per=per), expected[:, :2])
        moved = x.clone()
        assert torch.equal(permute_copy_(moved, moved, perm, 1, per=per), expected)
        assert torch.equal(permute_copy_(moved, moved, perm, 1, per=per, inverse=True), x)


def require_refused(perm, row):
    x = torch.zeros(perm.shape)
    refusal = lambda: pytest.raises(ValueError, match=f"perm must .* row {row} ")
    for given in layouts_of(perm):
        if given.dtype is perm.dtype or torch.equal(given.long(), perm):
            for src in (x, column_major(x)):
                with refusal():
                    apply_permutation(src, given, 1)
            with refusal():
                permute_copy_(x, x + 1, given, 1)
    assert not x.any()


def test_one_bad_index_is_found_at_any_place(rng):
    for n in [*LENGTHS, 262144, 262145]:
        rows = 2 if n > 1000 else rng.choice([1, 3, 8, 41, 300])
        good = randperm_batched(rows, n)
        for column in (0, n - 1, rng.randrange(n)):
            row = rng.choice([0, rows - 1, rng.randrange(rows)])
            index = int(good[row, column])
            # The last three equal the right index in their low bits.
            others = [n, -1, index + 2**32, index - 2**63, index + max(1024, 2 ** n.bit_length())]
            for value in (good[row, column - 1], rng.choice(others)):
                bad = good.clone()
                bad[row, column] = value
                require_refused(bad, row)


@pytest.mark.parametrize("n", [64, 512, 4096, 2**19])
def test_rows_that_fool_simpler_sums(n):
    positions = torch.arange(n)
    # Prouhet's split: the two halves agree in the sums of all powers below log2(n).
    is_odd = sum(positions >> bit & 1 for bit in range(n.bit_length())) % 2 == 1
    thrice = positions.clone()
    thrice[[0, 2]] = 1
    for row in (positions[is_odd].repeat(2), positions // 2 * 2, thrice, positions * 0):
        require_refused(torch.stack([positions, row]), 1)
    # Together, the two rows hold each index twice.
    require_refused(torch.stack([positions // 2 * 2, positions // 2 * 2 + 1]), "[01]")


@pytest.mark.parametrize("n", [5, 8, 31, 100, 300])
def test_unchecked_garbage_stays_in_bounds(n):
    garbage = torch.randint(-n, 2 * n, (70, n))
    garbage[::3, -1] = 2**62
    for perm, transposed, inverse in itertools.product(layouts_of(garbage), *[[False, True]] * 2):
        buffer = torch.full((2, 3, 70 * n), -1.0)
        dst, src = (each.view(n, 70).T if transposed else each.view(70, n) for each in buffer[:, 1])
        permute_copy_(dst.uniform_(), src.uniform_(), perm, 1, inverse=inverse, check=False)
        assert (dst >= 0).all() and (buffer[:, ::2] == -1).all()
