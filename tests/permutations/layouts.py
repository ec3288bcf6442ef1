"""Tensors in the layouts that users have, and plain indexing to compare the kernels with."""

import math

import torch

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.int64]
DTYPES += [torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32]
DTYPES += [torch.float64, torch.complex64, torch.complex128]

NOT_ON_MPS = [torch.uint16, torch.float8_e4m3fn, torch.float8_e5m2, torch.float64, torch.complex128]


def random_bits(shape, dtype):
    """Any bit pattern, NaNs included, so results must be compared with `same_bits`."""
    if torch.empty(0).is_mps and dtype in NOT_ON_MPS:
        dtype = torch.int16
    count = math.prod(shape) * dtype.itemsize
    raw = torch.randint(2 if dtype == torch.bool else 256, (count + 16,), dtype=torch.uint8)
    return raw[16:].view(dtype).reshape(shape)


def same_bits(a, b):
    def raw(tensor):
        flat = tensor.cpu().reshape(-1)
        return flat.new_empty(len(flat) + 1)[1:].copy_(flat).view(torch.uint8)

    return (a.shape, a.dtype) == (b.shape, b.dtype) and torch.equal(raw(a), raw(b))


def random_view(rng, shape, dtype):
    """A transposed, stepped or offset view, and the buffer that it is cut from."""
    order = list(range(len(shape)))
    if rng.random() < 0.4:
        rng.shuffle(order)
    plain = rng.random() < 0.5
    steps = [1 if plain else rng.choice([1, 1, 1, 2]) for _ in shape]
    margins = [0 if plain else rng.choice([0, 0, 1]) for _ in shape]
    sizes = [shape[d] * steps[d] + 2 * margins[d] for d in order]
    guard = 67
    buffer = random_bits([math.prod(sizes) + 2 * guard], dtype)
    view = buffer[guard:-guard].view(sizes).permute([order.index(d) for d in range(len(shape))])
    cuts = zip(shape, steps, margins, strict=True)
    return view[tuple(slice(m, m + size * step, step) for size, step, m in cuts)], buffer


def buffer_after_writing(buffer, view, values):
    """What `buffer` must hold once `values`, and nothing else, have been written to `view`."""
    expected = buffer.to("cpu", copy=True)
    offset = view.storage_offset() - buffer.storage_offset()
    expected.as_strided(view.shape, view.stride(), offset).copy_(values)
    return expected


def indexed(x, perm, dims, per):
    """`result[i] = x[perm[i]]` by plain indexing."""
    order = [*per, *dims, *(d for d in range(x.ndim) if d not in (*per, *dims))]
    moved = x.cpu().permute(order)
    groups, n = math.prod(perm.shape[:-1]), math.prod(x.shape[d] for d in dims)
    rest, k = moved.shape[len(per) + len(dims) :], perm.shape[-1]
    rows = perm.cpu().reshape(groups, k).long()
    picked = moved.reshape(groups, n, *rest)[torch.arange(groups, device="cpu")[:, None], rows]
    shape = moved.shape if k == n else (*perm.shape, *rest)
    order = order if k == n else [*per, min(dims), *order[len(per) + len(dims) :]]
    return picked.reshape(shape).permute([order.index(d) for d in sorted(order)])


SIZES = [0, *[1, 2, 2, 3, 3, 4, 5, 7, 9, 16, 17, 33, 64, 65, 130, 300, 1025, 5000] * 4]
LARGE_SIZES = [2, 3, 8, 15, 50, 257, 700, 8200, 20_000, 70_000]


def random_roles(rng, sizes=SIZES, most_items=60_000):
    """A shape, with the dims to permute and the dims that get their own permutations."""
    while True:
        shape = [rng.choice(sizes) for _ in range(rng.randint(1, 5))]
        if math.prod(max(size, 1) for size in shape) <= most_items:
            break
    order = rng.sample(range(len(shape)), len(shape))
    split = rng.choice([1, 1, rng.randint(1, len(shape))])
    dims, per = order[:split], order[split : rng.randint(split, len(shape))]
    return (shape, sorted(dims), sorted(per)) if rng.random() < 0.7 else (shape, dims, per)


# (shape, dim, per) in float32, named for the path that they take through the CPU kernels.
PATHS = {
    "several lines in a register": ((70, 5), [1], [0]),
    "16 in a register": ((70, 16), [1], [0]),
    "17 in registers": ((70, 17), [1], [0]),
    "256 in registers": ((70, 256), [1], [0]),
    "257 in memory": ((70, 257), [1], [0]),
    "conv kernels": ((64, 35, 3, 3), [2, 3], [0, 1]),
    "longest short rows": ((37, 1024), [1], [0]),
    "shortest long rows": ((37, 1025), [1], [0]),
    "indices kept": ((9, 4096), [1], [0]),
    "indices streamed": ((9, 4097), [1], [0]),
    "long row shared by threads": ((300_001,), [0], []),
    "short row shared by threads": ((1024, 63), [0], []),
    "too few columns for squares": ((83, 64), [1], []),
    "fewest columns in squares": ((83, 65), [1], []),
    "squares of several groups": ((9, 22, 131), [2], [0]),
    "longest in place on a GPU": ((3, 2048), [1], [0]),
    "shortest staged on a GPU": ((3, 2049), [1], [0]),
    "columns": ((40, 5000), [1], []),
    "interleaved lines": ((700, 50), [0], [1]),
    "long interleaved lines": ((9000, 20), [0], [1]),
    "cells too short for cycles": ((2100, 63), [0], []),
    "line too short for cycles": ((2047, 64), [0], []),
    "shortest cycles": ((2048, 64), [0], []),
    "cycles of several lines": ((3, 2, 700, 197), [2], [0]),
    "cycles in many slices": ((5, 40_001), [0], []),
    "cells fetched ahead": ((30_000, 20), [0], []),
    "few repeats of many groups": ((500, 3, 11), [2], [0]),
    "dims apart": ((30, 7, 41), [0, 2], [1]),
}

# The same, for tensors whose first dim is the innermost.
COLUMN_MAJOR_PATHS = {
    "one band": ((20_000, 7), [0], []),
    "bands and a rest": ((700, 401), [0], []),
    "bands and one more column": ((2048, 193), [0], []),
    "bands of several groups": ((5, 4000, 11), [1], [0]),
    "short lines fetched ahead": ((3000, 33), [1], [0]),
    "lines shared by threads": ((6, 20_000), [1], [0]),
    "repeats a block at a time": ((9, 40, 300), [1], [0]),
    "groups together": ((14, 700, 3), [1], [0]),
}
