"""Each permutation op on the CPU, beside the fastest forms in torch, NumPy and Numba."""

import functools

import numpy as np
import pytest
import torch

import batchops
from batchops._cli.workloads import conv_stack

RNG = np.random.default_rng(0)


@functools.cache
def numba_fisher_yates():
    numba = pytest.importorskip("numba")

    @numba.njit(parallel=True)
    def draw(rows, n):
        out = np.empty((rows, n), np.int64)
        for row in numba.prange(rows):
            for i in range(n):
                j = int(np.random.random() * (i + 1))  # faster than randint, though not exact
                out[row, i] = out[row, j]
                out[row, j] = i
        return out

    return draw


def permuted_in_numpy(array, axis):
    return RNG.permuted(array, axis=axis, out=array)


def randperm(rows, n):
    contenders = {
        "batchops": lambda: batchops.randperm_batched(rows, n),
        "rand().argsort()": lambda: torch.rand(rows, n).argsort(),
        "NumPy permuted": lambda: permuted_in_numpy(np.tile(np.arange(n), (rows, 1)), 1),
        "Numba": lambda: numba_fisher_yates()(rows, n),
    }
    if n > 100:
        contenders["randperm loop"] = lambda: [torch.randperm(n) for _ in range(rows)]
    return contenders


def one_row(n):
    return {
        "batchops": lambda: batchops.randperm_batched(1, n),
        "torch.randperm": lambda: torch.randperm(n),
    }


def first_k(rows, n, k):
    return {
        "batchops": lambda: batchops.randperm_batched(rows, n, k=k),
        "rand().topk()": lambda: torch.rand(rows, n).topk(k, sorted=False).indices,
    }


def padded_rows(rows, n):
    lengths, positions = torch.randint(n + 1, (rows, 1)), torch.arange(n)
    return {
        "batchops": lambda: batchops.randperm_batched(rows, n, lengths=lengths[:, 0]),
        "rand().argsort()": lambda: (
            torch.rand(rows, n).where(positions < lengths, positions + 1).argsort()
        ),
    }


def inversion(rows, n):
    perm, positions = batchops.randperm_batched(rows, n), torch.arange(n).expand(rows, n)
    return {
        "batchops": lambda: batchops.invert_permutation(perm),
        "scatter_": lambda: torch.empty_like(perm).scatter_(1, perm, positions),
    }


def shuffle_rows_by_argsort(rows):
    rows.copy_(rows.gather(1, torch.rand(rows.shape).argsort()))


def conv_kernels(*shape):
    weight = torch.randn(shape)
    kernels = weight.view(shape[0] * shape[1], -1)
    return {
        "batchops": lambda: batchops.shuffle_(weight, (2, 3), per=(0, 1)),
        "gather by argsort": lambda: shuffle_rows_by_argsort(kernels),
        "NumPy permuted": lambda: permuted_in_numpy(kernels.numpy(), 1),
    }


def vgg19_convs():
    net = conv_stack()
    kernels = [conv.weight.detach().view(-1, 9) for conv in net]
    return {
        "batchops": lambda: batchops.shuffle_weights_(net),
        "gather by argsort": lambda: [shuffle_rows_by_argsort(each) for each in kernels],
        "NumPy permuted": lambda: [permuted_in_numpy(each.numpy(), 1) for each in kernels],
    }


def all_entries(*shape):
    x = torch.randn(shape)
    flat = x.view(-1)
    return {
        "batchops": lambda: batchops.shuffle_(x, (0, 1)),
        "index by randperm": lambda: flat.copy_(flat[torch.randperm(len(flat))]),
        "NumPy shuffle": lambda: RNG.shuffle(flat.numpy()),
    }


def keep_tokens(rows, n, width, k):
    x, starts = torch.randn(rows, n, width), n * torch.arange(rows)[:, None]

    def select():
        kept = torch.rand(rows, n).topk(k, sorted=False).indices + starts
        return x.view(-1, width).index_select(0, kept.view(-1))

    return {"batchops": lambda: batchops.shuffle(x, 1, per=0, k=k), "index_select by topk": select}


def apply_to_each_row(rows, n):
    x, perm = torch.randn(rows, n), batchops.randperm_batched(rows, n)
    return {
        "batchops": lambda: batchops.apply_permutation(x, perm, 1),
        "gather": lambda: x.gather(1, perm),
    }


def copy_rows(*shape):
    src, dst, perm = torch.randn(shape), torch.randn(shape), torch.randperm(shape[0])
    return {
        "batchops": lambda: batchops.permute_copy_(dst, src, perm, 0),
        "plain copy_": lambda: dst.copy_(src),
    }


def rows_in_place(*shape):
    x, perm = torch.randn(shape), torch.randperm(shape[0])
    return {
        "batchops": lambda: batchops.permute_copy_(x, x, perm, 0),
        "v.copy_(v[p])": lambda: x.copy_(x[perm]),
    }


def copy_columns(*shape):
    src, dst, perm = torch.randn(shape), torch.randn(shape), torch.randperm(shape[1])
    return {
        "batchops": lambda: batchops.permute_copy_(dst, src, perm, 1),
        "gather(out=)": lambda: torch.gather(src, 1, perm.expand(shape), out=dst),
        "index_select(out=)": lambda: torch.index_select(src, 1, perm, out=dst),
    }


MATRICES = [(1024, 1024), (4096, 4096), (50_000, 768)]
SHAPES = {
    randperm: [
        (25_000, 2),
        (262_144, 9),
        (256, 196),
        (2048, 1024),
        (49, 1025),
        (64, 50_000),
        (1, 10**6),
    ],
    one_row: [(10,)],
    first_k: [(2048, 3000, 8)],
    padded_rows: [(20_000, 12), (256, 512)],
    inversion: [(4096, 196)],
    conv_kernels: [(512, 512, 3, 3), (256, 256, 5, 5), (256, 128, 7, 7)],
    vgg19_convs: [()],
    all_entries: [(4096, 4096)],
    keep_tokens: [(256, 196, 768, 49)],
    apply_to_each_row: [(4096, 196)],
    copy_rows: MATRICES,
    rows_in_place: MATRICES,
    copy_columns: MATRICES,
}


def label(work, shape):
    return f"{work.__name__} {'x'.join(map(str, shape))}".strip()


@functools.lru_cache(1)
def contenders_of(work, shape):
    return work(*shape)


@pytest.mark.parametrize(
    ("work", "shape", "contender"),
    [
        pytest.param(work, shape, contender, id=f"{label(work, shape)}-{contender}")
        for work, shapes in SHAPES.items()
        for shape in shapes
        for contender in work(*shape)
    ],
)
@pytest.mark.only_on("cpu")
def test_beside_peers(benchmark, device, work, shape, contender):
    benchmark.group = label(work, shape)
    call = contenders_of(work, shape)[contender]
    call()
    benchmark(call)


@pytest.mark.parametrize("contender", ["batchops", "ten times the items"])
@pytest.mark.parametrize(
    ("work", "shape", "grown"),
    [
        pytest.param(work, shape, grown, id=label(work, shape))
        for work, shape, grown in [
            (randperm, (262_144, 9), 0),
            (randperm, (2048, 1024), 0),
            (randperm, (1, 10**6), 1),
            (conv_kernels, (512, 512, 3, 3), 0),
            (all_entries, (4096, 4096), 0),
            (rows_in_place, (4096, 4096), 0),
            (copy_columns, (4096, 4096), 0),
        ]
    ],
)
@pytest.mark.only_on("cpu")
def test_ten_times_the_size(benchmark, device, work, shape, grown, contender):
    benchmark.group = f"growth of {label(work, shape)}"
    scale = 1 if contender == "batchops" else 10
    benchmark(
        work(*(size * (scale if i == grown else 1) for i, size in enumerate(shape)))["batchops"]
    )
