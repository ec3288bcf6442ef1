import math

import numpy as np
import pytest
import torch
from layouts import (
    DTYPES,
    PATHS,
    buffer_after_writing,
    indexed,
    random_bits,
    random_roles,
    random_view,
    same_bits,
)

from batchops import randperm_batched, shuffle, shuffle_

pytestmark = pytest.mark.usefixtures("back_end")


def check_every_form(rng, x, buffer, dims, per):
    seed, n = rng.getrandbits(64), math.prod(x.shape[d] for d in dims)
    perm = randperm_batched([x.shape[d] for d in per], n, seed=seed)
    case = (x.shape, x.stride(), x.dtype, dims, per)
    for inverse, rows in [(False, perm), (True, perm.argsort())]:
        options = {"per": per, "seed": seed, "inverse": inverse}
        expected = indexed(x, rows, dims, per)
        assert same_bits(shuffle(x, dims, **options), expected), case
        k = rng.choice([min(n, 1), rng.randint(0, n)])
        kept = indexed(x, rows[..., :k], dims, per)
        assert same_bits(shuffle(x, dims, k=k, **options), kept), (*case, k)
        whole = buffer_after_writing(buffer, x, expected)
        assert shuffle_(x, dims, **options) is x
        assert same_bits(buffer, whole), case


def test_random_layouts_match_indexing(rng):
    for _ in range(400):
        shape, dims, per = random_roles(rng)
        check_every_form(rng, *random_view(rng, shape, rng.choice(DTYPES)), dims, per)


@pytest.mark.parametrize("path", PATHS)
def test_each_path_matches_indexing(rng, path):
    shape, dims, per = PATHS[path]
    buffer = random_bits([math.prod(shape) + 200], torch.float32)
    check_every_form(rng, buffer[101:-99].view(shape), buffer, dims, per)
    check_every_form(rng, *random_view(rng, shape, torch.int16), dims, per)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_keeps_its_bits(rng, dtype):
    for dims, per in [([0], []), ([2], [0, 1]), ([1, 2], [0])]:
        check_every_form(rng, *random_view(rng, (9, 20, 7), dtype), dims, per)


def test_every_cell_size():
    for size in range(1, 140):
        x = random_bits((11, size), torch.uint8)
        assert torch.equal(shuffle(x, 0, seed=size), x[randperm_batched((), 11, seed=size)])


@pytest.mark.parametrize(("dims", "per"), [((2, 3), (0, 1)), ((1, 2, 3), (0,)), ((1,), ())])
def test_layout_does_not_change_the_result(dims, per):
    x = torch.randn(12, 40, 3, 3)
    last = x.contiguous(memory_format=torch.channels_last)
    expected = shuffle(x, dims, per=per, seed=1)
    result = shuffle(last, dims, per=per, seed=1)
    assert torch.equal(result, expected) and result.stride() == last.stride()
    assert torch.equal(shuffle_(last, dims, per=per, seed=1), expected)
    assert last.is_contiguous(memory_format=torch.channels_last)


def test_expanded_source_gives_independent_rows():
    values = torch.randn(50)
    rows = shuffle(values.expand(300, 50), 1, per=0, seed=2)
    assert torch.equal(rows, values[randperm_batched(300, 50, seed=2)])


def test_per_all_and_negative_dims():
    x = torch.randn(3, 4, 5)
    assert torch.equal(shuffle(x, -2, per="all", seed=3), shuffle(x, 1, per=(0, 2), seed=3))


def test_part_of_several_dims_is_one_dim():
    x = torch.randn(4, 2, 5, 3)
    perm = randperm_batched(3, 20, k=6, seed=4)
    merged = x.transpose(1, 2).flatten(0, 1)
    assert same_bits(shuffle(x, (0, 2), per=3, k=6, seed=4), indexed(merged, perm, [0], [2]))


def test_lazy_conjugates_and_negations_are_honoured():
    x = torch.randn(30, dtype=torch.complex64)
    perm = randperm_batched((), 30, seed=5)
    assert torch.equal(shuffle(x.conj(), 0, seed=5), x.conj()[perm])
    assert torch.equal(shuffle(x.conj().imag, 0, seed=5), -x.imag[perm])
    assert torch.equal(shuffle_(x.clone().conj(), 0, seed=5), x.conj()[perm])


def test_arrays_and_lists_give_the_same_result():
    array = np.arange(24.0).reshape(6, 4)
    expected = shuffle(torch.tensor(array, device="cpu"), 0, seed=6)
    frozen = array.copy()
    frozen.flags.writeable = False
    for form in [array, frozen, array[::-1].copy()[::-1], array.astype(">f8"), array.tolist()]:
        assert torch.equal(shuffle(form, np.int64(0), seed=np.uint64(6)).double(), expected)
    assert shuffle_(array, 0, seed=6) is array
    assert np.array_equal(array, expected.numpy())


def test_parameters_need_no_no_grad():
    weight = torch.nn.Parameter(torch.randn(8, 6))
    expected = shuffle(weight.detach(), 1, seed=7)
    shuffle_(weight[:4], 1, seed=7)
    shuffle_(weight[4:], 1, seed=7)
    assert torch.equal(weight, expected)
    assert weight.is_leaf and weight.requires_grad
