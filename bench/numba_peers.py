"""The permutation kernels that a user would write in Numba. None checks its input.

Draws scale a random float, which is two to three times faster than `randint`, though not exact.
"""

import numpy as np
import pytest

try:
    import numba
except ImportError:  # no GPU benchmark needs it

    def parallel(kernel):
        return lambda *arguments: pytest.skip("needs Numba")

    inlined = parallel
else:
    parallel, inlined = numba.njit(parallel=True, cache=True), numba.njit(inline="always")


@inlined
def below(limit):
    return int(np.random.random() * limit)


@parallel
def fisher_yates(out, lengths=None):
    for row in numba.prange(len(out)):
        length = out.shape[1] if lengths is None else lengths[row]
        for i in range(length):
            j = below(i + 1)
            out[row, i] = out[row, j]
            out[row, j] = i
        for i in range(length, out.shape[1]):
            out[row, i] = i
    return out


@parallel
def first_k(out, n, threads):
    """Stops Fisher-Yates early. A row may start from the last one's pool, so it is filled once."""
    rows, k = out.shape
    threads = min(threads, rows)
    for thread in numba.prange(threads):
        pool = np.arange(n)
        for row in range(thread * rows // threads, (thread + 1) * rows // threads):
            for i in range(k):
                j = i + below(n - i)
                pool[i], pool[j] = pool[j], pool[i]
                out[row, i] = pool[i]
    return out


@parallel
def shuffle_each_row(x):
    for row in numba.prange(len(x)):
        for i in range(1, x.shape[1]):
            j = below(i + 1)
            x[row, i], x[row, j] = x[row, j], x[row, i]


@parallel
def invert(out, perm):
    for row in numba.prange(len(perm)):
        for i in range(perm.shape[1]):
            out[row, perm[row, i]] = i
    return out


@parallel
def gather_entries(out, x, perm):
    rows, k = out.shape
    parts = 1 if rows >= 16 else 16
    for task in numba.prange(rows * parts):
        row, part = task // parts, task % parts
        to, source, indices = out[row], x[row], perm[row]
        for i in range(np.uint64(k * part // parts), np.uint64(k * (part + 1) // parts)):
            to[i] = source[np.uint64(indices[i])]


@parallel
def gather_entries_in_place(x, perm, threads):
    rows, n = x.shape
    for thread in numba.prange(threads):
        line = np.empty(n, x.dtype)
        for row in range(thread * rows // threads, (thread + 1) * rows // threads):
            for i in range(n):
                line[i] = x[row, i]
            for i in range(n):
                x[row, i] = line[np.uint64(perm[row, i])]


@parallel
def gather_each_column(out, x, perm):
    k = out.shape[1]
    for position in numba.prange(len(out) * k):
        row, i = position // k, position % k
        for column in range(out.shape[2]):
            out[row, i, column] = x[row, np.uint64(perm[row, i, column]), column]


@parallel
def gather_vectors(out, x, perm):
    k = out.shape[1]
    for position in numba.prange(len(out) * k):
        row, i = position // k, position % k
        to, source = out[row, i], x[row, perm[row, i]]
        for column in range(len(to)):
            to[column] = source[column]
