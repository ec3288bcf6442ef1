"""The shapes that the permutation functions are timed on."""

import math

import pytest
import torch

from batchops._cli.workloads import VGG19_CHANNELS
from index_work import Draw, Invert
from move_work import LAYOUTS, Apply, Copy, Shuffle, ShuffleInPlace
from weight_work import ShuffleWeights
from workload import Growth, draw_size

MOST_ITEMS = 30_000_000  # about ten times VGG19's largest layer
FLOATS = [torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16]
MATRICES = [(1024, 1024), (4096, 4096), (50_000, 768)]


@pytest.mark.usual(
    Draw(1, 10),
    Draw(25_000, 2),
    Draw(262_144, 9, with_loop=True),
    Draw(256, 196),
    Draw(2048, 1024),
    Draw(49, 1025),
    Draw(64, 50_000),
    Draw(1, 10**6),
    Draw(2048, 3000, k=8, with_loop=True),
    Draw(256, 512, ragged=True),
    Invert(4096, 196),
    Shuffle((256, 196, 768), per=(0,), k=49),
    ShuffleInPlace((512 * 512, 9, 1), per=(0,)),
    ShuffleInPlace((256 * 256, 25, 1), per=(0,)),
    ShuffleInPlace((256 * 128, 49, 1), per=(0,)),
    ShuffleInPlace((1, 4096 * 4096, 1)),
    ShuffleWeights(VGG19_CHANNELS, with_loop=True),
    Copy((4096, 196, 1), per=(0,), checked=False),
    *(Copy((1, 10**6, 1), checked=checked) for checked in (True, False)),
    *(Copy((1, *shape), against_plain_copy=True) for shape in MATRICES),
    *(Copy((1, *shape), in_place=True) for shape in MATRICES),
    *(Copy((*shape, 1)) for shape in MATRICES),
    Growth(Draw(262_144, 9), Draw(2_621_440, 9)),
    Growth(Draw(2048, 1024), Draw(20_480, 1024)),
    Growth(Draw(1, 10**6), Draw(1, 10**7)),
    Growth(*(ShuffleInPlace((rows, 9, 1), per=(0,)) for rows in (262_144, 2_621_440))),
    Growth(*(ShuffleInPlace((1, n, 1)) for n in (2**24, 10 * 2**24))),
    Growth(*(Copy((1, rows, 4096), in_place=True) for rows in (4096, 40_960))),
    Growth(*(Copy((rows, 4096, 1)) for rows in (4096, 40_960))),
)
def test_usual(measure):
    measure()


ROWS = [(100_000, 9), (12_000, 64), (4096, 196), (1500, 577), (512, 3000), (16, 50_000)]
COLUMNS = [(3, 200_000), (196, 4096), (3000, 512), (100_000, 7)]
TRANSPOSED_ROWS = [(200_000, 3), (20_000, 40), (4096, 196), (512, 3000), (7, 100_000)]


@pytest.mark.usual(
    *(
        work
        for kind in (Apply, Copy)
        for work in [
            *(kind((*shape, 1), per=(0,)) for shape in ROWS),
            *(kind((1, *shape), per=(2,)) for shape in COLUMNS),
            *(kind((*shape, 1), per=(0,), layout="transposed") for shape in TRANSPOSED_ROWS),
        ]
    )
)
def test_against_gather(measure):
    """For rows, 1.2x `gather` to apply and 1.0x to copy. For the other layouts, 0.9x."""
    measure()


def on_gpus_only(work):
    work.device_types = ("cuda", "mps")
    return work


@pytest.mark.usual(
    *map(
        on_gpus_only,
        [
            *(Draw(*shape) for shape in [(262_144, 9), (8192, 196), (2048, 1024), (64, 50_000)]),
            *(Draw(1, 10**digits) for digits in (6, 7, 8)),
            *(ShuffleInPlace((512 * 512, side**2, 1), per=(0,)) for side in (3, 5, 7)),
            ShuffleWeights(VGG19_CHANNELS),
            *(
                Copy((1, *shape), checked=checked, against_plain_copy=True)
                for shape in [(16_384, 16_384), (500_000, 256)]
                for checked in (False, True)
            ),
        ],
    )
)
def test_gpu_targets(measure):
    """3x for draws, 5x for conv kernels, 1 ms for VGG19, and 0.8x a plain copy for rows."""
    measure()


def rows_and_length(rng):
    items = draw_size(rng, 16, MOST_ITEMS, rng.scale)
    n = draw_size(rng, 2, items)
    return max(items // n, 1), n


def some_of(rng, n):
    return draw_size(rng, 1, n - 1) if rng.random() < 0.25 else None


def geometry(rng):
    others, n = rows_and_length(rng)
    width = rng.choice([1, 1, others, draw_size(rng, 1, others), draw_size(rng, 1, others)])
    shape = others // width, n, width
    per = rng.choice([(), (), (), (0,), (0,), (0,), (0, 2), (2,)])
    return {
        "shape": shape,
        "per": tuple(dim for dim in per if shape[dim] > 1),
        "dtype": rng.choice([*FLOATS, torch.int64, torch.uint8]),
        "layout": rng.choice(["contiguous"] * 3 + [*LAYOUTS]),
    }


def differentiable_geometry(rng):
    drawn = geometry(rng)
    backward = drawn["dtype"].is_floating_point and rng.random() < 0.4
    return {**drawn, "k": some_of(rng, drawn["shape"][1]), "backward": backward}


def randperm_batched(rng):
    rows, n = rows_and_length(rng)
    k, dtype = some_of(rng, n), rng.choice([torch.int64, torch.int64, torch.int32])
    unusual = rng.random() < 0.25
    return Draw(rows, n, k, dtype, ragged=unusual and not k, sort=unusual and bool(k))


def invert_permutation(rng):
    rows, n = rows_and_length(rng)
    dtypes = [torch.int64, torch.int64, torch.int32, torch.int16 if n < 2**15 else torch.int32]
    return Invert(rows, n, rng.choice(dtypes))


def shuffle(rng):
    return Shuffle(**differentiable_geometry(rng))


def shuffle_(rng):
    return ShuffleInPlace(**geometry(rng))


def apply_permutation(rng):
    return Apply(**differentiable_geometry(rng))


def permute_copy_(rng):
    return Copy(**geometry(rng), in_place=rng.random() < 0.5)


def shuffle_weights_(rng):
    layers, side = draw_size(rng, 1, 60), rng.choice([1, 3, 3, 5, 7])
    widest = draw_size(rng, 4, math.isqrt(2 * MOST_ITEMS // layers) // side, rng.scale)
    channels = tuple(rng.randint(widest // 2, widest) for _ in range(layers + 1))
    modes = ["unit", "tensor", "rows", "columns"] + ["kernel"] * 3 * (side > 1)
    return ShuffleWeights(channels, side, rng.choice(modes), rng.choice(FLOATS))


@pytest.mark.sweep(
    randperm_batched,
    invert_permutation,
    shuffle,
    shuffle_,
    apply_permutation,
    permute_copy_,
    shuffle_weights_,
)
def test_sweep(measure):
    measure()
