"""Tests whether one group's mean exceeds another's, with batchops and with SciPy.

Each resample deals the pooled values into two new groups. Needs the `examples` extra.
"""

import argparse
import math
import sys
import time

import numpy as np
import scipy.stats
import torch

import batchops

CHUNK = 2000  # resamples held in memory at once


def difference_of_means(a: np.ndarray, b: np.ndarray, axis: int = -1) -> np.ndarray:
    return a.mean(axis) - b.mean(axis)


def p_value_by_batchops(a: np.ndarray, b: np.ndarray, resamples: int) -> float:
    pooled, observed = torch.from_numpy(np.concatenate([a, b])), difference_of_means(a, b)
    as_extreme = 1  # the observed grouping counts too
    for done in range(0, resamples, CHUNK):
        copies = pooled.expand(min(CHUNK, resamples - done), -1)
        dealt = batchops.shuffle(copies, 1, per=0).numpy()
        null = difference_of_means(dealt[:, : len(a)], dealt[:, len(a) :])
        as_extreme += np.count_nonzero(null >= observed - 1e-12)  # rounding must not break a tie
    return as_extreme / (resamples + 1)


def p_value_by_scipy(a: np.ndarray, b: np.ndarray, resamples: int) -> float:
    return scipy.stats.permutation_test(
        (a, b),
        difference_of_means,
        vectorized=True,
        n_resamples=resamples,
        batch=CHUNK,
        alternative="greater",
        rng=0,
    ).pvalue


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=200, help="values in each group")
    parser.add_argument("--resamples", type=int, default=200_000)
    size, resamples = vars(parser.parse_args()).values()
    if size < 2 or resamples < 1:
        parser.error("--size must be 2 or more, and --resamples positive")

    torch.manual_seed(0)
    a, b = np.random.default_rng(0).exponential(size=(2, size))
    a += 2.5 / math.sqrt(size) - difference_of_means(a, b)  # an effect on the edge of significance

    p_values, seconds = [], []
    for name, test in {"scipy": p_value_by_scipy, "batchops": p_value_by_batchops}.items():
        began = time.perf_counter()
        p_values.append(test(a, b, resamples))
        seconds.append(time.perf_counter() - began)
        print(f"{name:<10}p = {p_values[-1]:.5f}{1e3 * seconds[-1]:>10.1f} ms")
    print(f"batchops was {seconds[0] / seconds[1]:.1f}x as fast")

    # Each p-value is a binomial proportion. By chance, they differ by more once in 16,000 runs.
    p, gap = np.mean(p_values), abs(p_values[0] - p_values[1])
    bound = 4 * math.sqrt(2 * p * (1 - p) / resamples)
    if gap > bound:
        sys.exit(f"The p-values differ by {gap:.5f}, over four standard errors ({bound:.5f}).")
    print(f"The p-values agree to {gap:.5f}, within four standard errors ({bound:.5f}).")


if __name__ == "__main__":
    main()
