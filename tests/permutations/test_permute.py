import math

import numpy as np
import pytest
import torch
from layouts import (
    COLUMN_MAJOR_PATHS,
    DTYPES,
    LARGE_SIZES,
    PATHS,
    buffer_after_writing,
    indexed,
    random_bits,
    random_roles,
    random_view,
    same_bits,
)

from batchops import apply_permutation, invert_permutation, permute_copy_, randperm_batched, shuffle
from batchops._permutations.inversion import scatter_positions

pytestmark = pytest.mark.usefixtures("back_end")


def random_perm(rng, batch, n):
    dtype = rng.choice([torch.int64, torch.int32 if n > 256 else torch.uint8])
    perm, _ = random_view(rng, [*batch, n], dtype)
    return perm.copy_(torch.rand(*batch, n).argsort())


def check_every_form(rng, x, buffer, dims, per):
    n = math.prod(x.shape[d] for d in dims)
    perm = random_perm(rng, [x.shape[d] for d in per], n)
    forms = [(perm, False, perm), (perm, True, perm.argsort())]
    part = perm[..., : rng.randint(0, n)]
    forms.append((part, False, part))
    for given, inverse, rows in forms:
        case = (x.shape, x.stride(), x.dtype, dims, per, given.shape, inverse)
        options = {"per": per, "inverse": inverse}
        expected = indexed(x, rows, dims, per)
        assert same_bits(apply_permutation(x, given, dims, **options), expected), case
        targets = [random_view(rng, expected.shape, x.dtype), (x, buffer)]
        for dst, around in targets[: 1 + (expected.shape == x.shape)]:
            whole = buffer_after_writing(around, dst, expected)
            assert permute_copy_(dst, x, given, dims, **options) is dst
            assert same_bits(around, whole), (*case, dst.stride())


def test_random_layouts_match_indexing(rng):
    for _ in range(300):
        shape, dims, per = random_roles(rng)
        check_every_form(rng, *random_view(rng, shape, rng.choice(DTYPES)), dims, per)


def test_large_random_layouts_match_indexing(rng, back_end):
    if back_end.startswith("emulated"):
        pytest.skip("too slow to emulate")
    for _ in range(40):
        shape, dims, per = random_roles(rng, LARGE_SIZES, most_items=400_000)
        check_every_form(rng, *random_view(rng, shape, rng.choice(DTYPES)), dims, per)


@pytest.mark.parametrize("path", COLUMN_MAJOR_PATHS)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.int64])
def test_column_major_paths_match_indexing(rng, path, dtype, back_end):
    if back_end.startswith("emulated"):
        pytest.skip("only the CPU has these paths")
    shape, dims, per = COLUMN_MAJOR_PATHS[path]
    buffer = random_bits([math.prod(shape)], dtype)
    x = buffer.view(shape[::-1]).permute(*range(len(shape))[::-1])
    drawn = randperm_batched([shape[d] for d in per], shape[dims[0]], seed=1)
    assert same_bits(shuffle(x, dims, per=per, seed=1), indexed(x, drawn, dims, per))
    check_every_form(rng, x, buffer, dims, per)


@pytest.mark.parametrize("path", PATHS)
def test_each_path_matches_indexing(rng, path):
    shape, dims, per = PATHS[path]
    buffer = random_bits([math.prod(shape) + 200], torch.float32)
    check_every_form(rng, buffer[101:-99].view(shape), buffer, dims, per)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("inverse", [False, True])
def test_unchecked_garbage_stays_in_bounds(path, inverse):
    shape, dims, per = PATHS[path]
    n = math.prod(shape[d] for d in dims)
    perm = torch.randint(-n, 2 * n, [*(shape[d] for d in per), n])
    perm[..., 0] = 2**62
    buffer = torch.full([3 * math.prod(shape)], -1.0)
    _, x, _ = buffer.view(3, *shape)
    for src in [torch.rand(shape), x]:
        permute_copy_(x.uniform_(), src, perm, dims, per=per, inverse=inverse, check=False)
        assert (x >= 0).all() and (buffer.view(3, -1)[::2] == -1).all()


def test_per_defaults_to_the_first_other_dims():
    x, perm = torch.randn(3, 7, 4, 2), torch.rand(3, 4, 7).argsort()
    assert same_bits(apply_permutation(x, perm, 1), indexed(x, perm, [1], [0, 2]))


@pytest.mark.parametrize("shape", [(5, 3, 4), (40, 7, 1), (2, 0, 3)])
def test_kept_entries_go_back_to_their_places(shape):
    x, kept = torch.randn(shape), randperm_batched(shape[0], 30, k=shape[1])
    expected = x.new_zeros(shape[0], 30, shape[2]).scatter_(1, kept[..., None].expand(shape), x)
    assert torch.equal(apply_permutation(x, kept, 1, inverse=True, n=30), expected)


def test_perm_may_be_a_list_or_an_array():
    x = torch.randn(4, 3)
    for perm in [[3, 2, 1, 0], (3, 2, 1, 0), range(3, -1, -1), np.arange(4, dtype="u4")[::-1]]:
        assert torch.equal(apply_permutation(x, perm, 0), x.flip(0))
    assert apply_permutation(x, [], 0).shape == (0, 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int32, torch.bool, torch.complex64])
def test_dtype_is_converted_as_copy_does(dtype):
    src, perm = 3 * torch.randn(20, 5), torch.randperm(20)
    dst = permute_copy_(torch.empty(20, 5, dtype=dtype), src, perm, 0)
    assert torch.equal(dst, torch.empty_like(dst).copy_(src[perm]))


@pytest.mark.parametrize(
    "cut",
    [
        lambda x: (x[1:], x[:-1]),
        lambda x: (x[:-1], x[1:]),
        lambda x: (x, x.T),
        lambda x: (x[:, ::2], x[:, 1::2]),
        lambda x: (x[:10], x),
        lambda x: (x.view(torch.int32), x),
    ],
)
def test_overlapping_source_is_read_before_it_is_written(cut):
    dst, src = cut(100 * torch.randn(300, 300))
    perm = torch.randperm(len(src))[: len(dst)]
    expected = src[perm].to(dst.dtype)
    assert torch.equal(permute_copy_(dst, src, perm, 0), expected)


def test_python_floats_keep_their_precision(back_end):
    if back_end == "mps":
        pytest.skip("MPS has no float64")
    dst = permute_copy_(torch.empty(2, dtype=torch.float64), [0.1, 16777217.0], [1, 0], 0)
    assert dst.tolist() == [16777217.0, 0.1]


def test_a_conjugated_destination_gets_the_values_as_they_read():
    src, dst = torch.randn(5, dtype=torch.complex64), torch.empty(5, dtype=torch.complex64).conj()
    assert permute_copy_(dst, src, [4, 3, 2, 1, 0], 0).tolist() == src.tolist()[::-1]


def test_perm_may_be_the_destination():
    perm = torch.randperm(20_000)
    expected = perm[perm]
    assert torch.equal(permute_copy_(perm, perm, perm, 0), expected)


def test_lists_permute_a_hidden_layer_without_changing_the_net():
    net = torch.nn.Sequential(torch.nn.Linear(3, 9), torch.nn.Tanh(), torch.nn.Linear(9, 2))
    x, perm = torch.randn(5, 3), torch.randperm(9)
    before, bias = net(x), net[0].bias.clone()
    tensors = [net[0].weight, net[0].bias, net[2].weight]
    permute_copy_(tensors, tensors, perm, [0, 0, 1])
    assert torch.equal(net[0].bias, bias[perm])
    torch.testing.assert_close(net(x), before)


def test_lists_are_copied_in_order_with_their_own_dims():
    square, grid, perm = torch.randn(6, 6), torch.randn(4, 2, 3), torch.randperm(6)
    expected = [square[perm][:, perm], grid.flatten(1)[:, perm].view(4, 2, 3)]
    tensors = [square, square, grid]
    permute_copy_(tensors, tensors, perm, [0, 1, (1, 2)])
    assert torch.equal(square, expected[0]) and torch.equal(grid, expected[1])


@pytest.mark.parametrize("invert", [invert_permutation, scatter_positions])
@pytest.mark.parametrize("shape", [(0,), (1,), (5, 0), (0, 5), (3, 4, 200), (2, 70_000), (70_000,)])
def test_invert_permutation_equals_argsort(rng, invert, shape):
    for _ in range(8):
        perm = random_perm(rng, shape[:-1], shape[-1])
        assert same_bits(invert(perm), perm.argsort().to(perm.dtype))


def with_each_fault(good, n):
    """Copies of `good` with one bad index in the last row, and what the error must say."""
    for value, message in [(good[-1, 0], "repeats"), (n, "indices from 0"), (-1, "has -1")]:
        bad = good.clone()
        bad[-1, -1] = value
        for laid_out in [bad, bad.repeat_interleave(2, 1)[:, ::2], *[bad.int()] * (n < 2**31)]:
            yield laid_out, pytest.raises(ValueError, match=f"perm.*{message}")


@pytest.mark.parametrize("n", [5, 287, 288, 20_000, 2 * 10**6, 10**12])
@pytest.mark.parametrize("k", [2, 300, 4100])
def test_each_checker_finds_faults_in_any_row(n, k, back_end):
    k, rows = min(k, n), 70 if back_end == "cpu" else 2
    x = torch.zeros(()).expand(rows, n)
    good = shuffle(torch.arange(n - k, n).expand(rows, k), 1, per=0)
    dst = apply_permutation(x, good, 1)
    for bad, refused in with_each_fault(good, n):
        with refused:
            permute_copy_(dst, x, bad, 1)


@pytest.mark.parametrize(
    "shape", [(3000, 2), (3000, 7), (70, 300), (3, 40_000), (1, 40_000), (1, 2_200_000)]
)
def test_checks_made_while_moving_miss_nothing(shape, back_end):
    if back_end != "cpu":
        pytest.skip("a GPU checks first")
    x, good = torch.randn(shape), randperm_batched(*shape)
    assert torch.equal(apply_permutation(x, good, 1), x.gather(1, good))
    assert torch.equal(apply_permutation(x, good, 1, inverse=True).gather(1, good), x)
    assert torch.equal(
        invert_permutation(good).gather(1, good), torch.arange(shape[1]).expand(shape)
    )
    for bad, refused in with_each_fault(good, shape[1]):
        with refused:
            apply_permutation(x, bad, 1)
        with refused:
            apply_permutation(x, bad, 1, inverse=True)
        with refused:
            invert_permutation(bad)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.float32, torch.int64])
def test_lines_of_every_length_that_registers_hold(dtype, back_end):
    if back_end != "cpu":
        pytest.skip("only the CPU has this path")
    for n in [*range(1, 36), *(edge + step for edge in range(48, 530, 16) for step in (0, 1))]:
        x = random_bits([131, n], dtype)
        for perm in [randperm_batched(131, n), randperm_batched((), n)]:
            for kept in [perm, perm[..., : n // 2]]:
                buffer = random_bits([133, kept.shape[-1]], dtype)
                expected = buffer.clone()
                expected[1:-1] = x.gather(1, kept.expand(131, -1))
                permute_copy_(buffer[1:-1], x, kept, 1)
                assert same_bits(buffer, expected), (n, kept.shape)


@pytest.mark.parametrize("width", [1024, 1027])
def test_results_written_past_the_cache(width, back_end):
    if back_end.startswith("emulated"):
        pytest.skip("too slow to emulate, and only the CPU has this path")
    src, perm = torch.randn(6200, width), torch.randperm(6200)
    buffer = torch.zeros(src.numel() + 2)
    dst = buffer[1:-1].view_as(src)
    assert torch.equal(permute_copy_(dst, src, perm, 0), src[perm])
    assert torch.equal(permute_copy_(dst, src, perm, 0, inverse=True)[perm], src)
    assert buffer[0] == buffer[-1] == 0
    columns = torch.randperm(width)
    assert torch.equal(apply_permutation(src, columns, 1), src[:, columns])
