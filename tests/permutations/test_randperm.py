import numpy as np
import pytest
import stream_reference as reference
import torch

from batchops import randperm_batched

pytestmark = pytest.mark.usefixtures("back_end")

# Either side of each change in draws per word, in method, and in the split into digits.
LENGTHS = [0, 1, 2, 3, 4, 5, 8, 9, 16, 17, 24, 25, 32, 33, 48, 49, 64, 65, 96, 97, 256, 257]
LENGTHS += [1023, 1024, 1025, 2048, 2049, 4096, 4097]


@pytest.mark.parametrize("n", LENGTHS)
def test_rows_follow_the_specification(n):
    perm, inverse = randperm_batched(43, n, seed=n, return_inverse=True)
    for row in [0, 31, 42]:
        assert perm[row].tolist() == reference.permutation(n, row, n)
    assert torch.equal(perm.sort().values, torch.arange(n).expand(43, n))
    assert torch.equal(inverse, perm.argsort())


@pytest.mark.parametrize("n", [2**31 - 1, 2**31, 2**31 + 1, 2**32 + 5, 10**12, 2**62])
@pytest.mark.parametrize("k", [4, 150])
def test_first_k_of_huge_rows_follow_the_specification(n, k):
    perm = randperm_batched(5, n, k=k, seed=1)
    assert perm.tolist() == [reference.permutation(1, row, n, k) for row in range(5)]


def test_rejected_words_are_replaced_in_batches_and_lone_rows():
    rejections = []
    expected = [reference.fisher_yates(3, row, 250, rejections) for row in range(96)]
    assert len(rejections) >= 2
    assert randperm_batched(96, 250, seed=3).tolist() == expected
    assert [randperm_batched((), 250, seed=3, row_offset=r).tolist() for r in range(96)] == expected


def test_a_row_depends_only_on_the_seed_its_number_and_its_length(rng):
    for _ in range(150):
        n, rows, seed = rng.choice(LENGTHS), rng.choice([1, 2, 7, 8, 33, 70]), rng.getrandbits(64)
        offset = rng.choice([0, 5, 2**32 - 20, 2**63 - rows])
        k = rng.choice([min(n, 3), min(n, 60), rng.randint(0, n)])
        lone = [randperm_batched((), n, seed=seed, row_offset=offset + r) for r in range(rows)]
        assert torch.equal(
            randperm_batched(rows, n, seed=seed, row_offset=offset), torch.stack(lone)
        )
        first = randperm_batched(rows, n, k=k, seed=seed, row_offset=offset)
        assert torch.equal(first, torch.stack(lone)[:, :k])


def test_batch_shapes_number_rows_in_row_major_order():
    flat = randperm_batched(24, 7, seed=1)
    for batch in [(2, 3, 4), [24], torch.Size([4, 6]), np.array([6, 4]), np.int32(24)]:
        assert torch.equal(randperm_batched(batch, 7, seed=1).view(24, 7), flat)
    assert randperm_batched((3, 0, 2), 7).shape == (3, 0, 2, 7)


@pytest.mark.parametrize(
    ("dtype", "n"),
    [(torch.uint8, 256), (torch.int8, 128), (torch.int16, 32768), (torch.int32, 40_000)],
)
def test_dtype_does_not_change_the_rows(dtype, n):
    perm = randperm_batched(9, n, seed=2, dtype=dtype)
    assert perm.dtype == dtype and torch.equal(perm.long(), randperm_batched(9, n, seed=2))


@pytest.mark.parametrize(
    ("n", "k"),
    [
        (196, 49),
        (9, 9),
        (3000, 11),
        (3000, 12),
        (10**6, 64),
        (10**6, 65),
        (10**6, 1024),
        (10**6, 1025),
        (10**12, 9000),
        (5, 0),
    ],
)
def test_sort_orders_the_same_entries(n, k):
    expected = randperm_batched(9, n, k=k, seed=3).sort().values
    assert torch.equal(randperm_batched(9, n, k=k, sort=True, seed=3), expected)


@pytest.mark.parametrize("sort", [False, True])
def test_inverse_locates_the_kept_entries_and_covers_the_rest(sort):
    kept, inverse = randperm_batched(20, 196, k=49, sort=sort, return_inverse=True, seed=4)
    whole = torch.cat([kept, randperm_batched(20, 196, seed=4)[:, 49:]], 1)
    assert torch.equal(inverse, whole.argsort())


@pytest.mark.parametrize("n", [12, 1024, 9000])
def test_lengths_permute_a_prefix_of_each_row(n):
    lengths = torch.randint(n + 1, (4, 5))
    lengths[0, :4] = torch.tensor([0, 1, n, min(n, 1024)])
    perm, inverse = randperm_batched((4, 5), n, lengths=lengths, return_inverse=True, seed=5)
    for row, length in enumerate(lengths.flatten().tolist()):
        own = randperm_batched((), length, seed=5, row_offset=row)
        assert torch.equal(perm.view(20, n)[row], torch.cat([own, torch.arange(length, n)]))
    assert torch.equal(inverse, perm.argsort())
    for form in [
        lengths.tolist(),
        lengths.cpu().numpy(),
        lengths.short(),
        lengths.T.contiguous().T,
    ]:
        first = randperm_batched((4, 5), n, k=9, sort=True, lengths=form, seed=5)
        assert torch.equal(first, perm[..., :9].sort().values)


@pytest.mark.parametrize("n", [3, 40])
def test_many_rows_of_each_length(n):
    lengths = torch.randint(n + 1, (9000,))
    perm = randperm_batched(9000, n, lengths=lengths, seed=5, row_offset=7)
    for length in {0, 2, 3, n - 1, n}:
        whole = randperm_batched(9000, length, seed=5, row_offset=7)
        expected = torch.cat([whole, torch.arange(length, n).expand(9000, -1)], 1)
        assert torch.equal(perm[lengths == length], expected[lengths == length])


def test_out_may_hold_the_lengths():
    expected = randperm_batched(3, 4, lengths=[4] * 3, return_inverse=True, seed=1)
    out = torch.full((3, 4), 4)
    for lengths in (out[:, 0], out.fill_(4)[0, :3]):
        got = randperm_batched(3, 4, lengths=lengths, out=out.fill_(4), return_inverse=True, seed=1)
        torch.testing.assert_close(got, expected)


def test_lengths_do_not_depend_on_the_padding():
    lengths = [3, 1024, 1025, 2**40]
    rows = randperm_batched(4, 2**41, k=3, lengths=lengths, seed=6).tolist()
    assert rows == [reference.permutation(6, row, n, 3) for row, n in enumerate(lengths)]


def test_out_is_filled_and_its_surroundings_are_not():
    for cut in [lambda x: x[2:8], lambda x: x[::2], lambda x: x[:, 3:9].T]:
        buffer = torch.full((12, 12), -1, dtype=torch.int32)
        out = cut(buffer)
        assert randperm_batched(6, 12, seed=7, out=out) is out
        assert torch.equal(out.long(), randperm_batched(6, 12, seed=7))
        assert (buffer == -1).sum() == 72


def test_generators_reproduce_and_advance(back_end):
    generator = torch.Generator("cuda" if back_end == "cuda" else "cpu").manual_seed(8)
    state = torch.get_rng_state()
    first, second = (randperm_batched(4, 50, generator=generator) for _ in range(2))
    randperm_batched(4, 50, seed=1)
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(first, second)
    torch.manual_seed(8)
    assert torch.equal(randperm_batched(4, 50), first)
    assert torch.equal(randperm_batched(4, 50), second)


def test_every_bit_of_the_seed_counts():
    seeds = [0, *(2**bit for bit in range(64))]
    assert len({tuple(randperm_batched((), 30, seed=seed).tolist()) for seed in seeds}) == 65
    assert torch.equal(randperm_batched(2, 30, seed=-1), randperm_batched(2, 30, seed=2**64 - 1))
