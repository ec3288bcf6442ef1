"""Drawing and inverting permutations, beside torch, NumPy, Numba and JAX."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pytest
import torch

import batchops
import numba_peers
from workload import LOOP, Workload, compiled, describe, draw_key, interfaces, lazily

RNG = np.random.default_rng(0)
MOST_SORTED = 10**5  # on a CPU, sorting random keys has never won past this many


def by_sorting(rows, n, k, device):
    keys = torch.rand(rows, n, device=device)
    return keys.argsort() if k == n else keys.topk(k, sorted=False).indices


def in_numba(rows, n, k, dtype=np.int64):
    out = np.empty((rows, k), dtype)
    if k == n:
        return torch.from_numpy(numba_peers.fisher_yates(out))
    return torch.from_numpy(numba_peers.first_k(out, n, torch.get_num_threads()))


def by_choice(rows, n, k):
    return np.stack([RNG.choice(n, k, replace=False) for _ in range(rows)])


def in_jax(rows, n):
    jax = pytest.importorskip("jax")
    if jax.default_backend() == "cpu":
        pytest.skip("JAX has no GPU")
    draw_row = jax.vmap(lambda key: jax.random.permutation(key, n))
    draw, key = jax.jit(lambda key: draw_row(jax.random.split(key, rows))), jax.random.key(0)
    return lambda: draw(key).block_until_ready()


def fastest_draw(rows, n, k, device):
    """The call that the peers of a shuffle draw their indices with."""
    if device.type == "cpu" and rows * (k + 1000) < n / 20:
        return lambda: torch.from_numpy(by_choice(rows, n, k))
    if rows == 1 and (n < 500 or device.type != "cpu"):
        whole = partial(torch.randperm, n, device=device)
        return whole if k == n else lambda: whole()[:k]
    if device.type == "cpu" and rows * n > 100:
        return partial(in_numba, rows, n, k)
    return partial(by_sorting, rows, n, k, device)


@dataclass(eq=False)
class Draw(Workload):
    rows: int
    n: int
    k: int | None = None
    dtype: torch.dtype = torch.int64
    ragged: bool = False
    sort: bool = False
    with_loop: bool = False

    family, function = "permutations", "randperm_batched"
    device_types = ("cpu", "cuda", "mps")

    def __str__(self):
        size = f"{self.rows}x{self.n}" + (f" k={self.k}" if self.k else "")
        return describe(size, self.dtype, ragged=self.ragged, sorted=self.sort)

    @cached_property
    def lengths(self):
        return torch.randint(self.n + 1, (self.rows,), device=self.device) if self.ragged else None

    def contenders(self):
        rows, n, k, dtype, device = self.rows, self.n, self.k or self.n, self.dtype, self.device
        ours = interfaces(
            lambda: batchops.randperm_batched(
                rows, n, k=self.k, sort=self.sort, lengths=self.lengths, dtype=dtype, device=device
            ),
            lambda: torch.ops.batchops.randperm_batched(
                draw_key(device), [rows], n, k, dtype, self.lengths, 0, self.sort
            ),
        )
        if self.ragged:
            return ours | {"Numba": self.ragged_in_numba}
        peers = {}
        if rows == 1:
            peers["torch.randperm"] = lambda: torch.randperm(n, dtype=dtype, device=device)[:k]
        if self.with_loop:
            peers[LOOP] = lambda: torch.stack([torch.randperm(n)[:k] for _ in range(rows)])
        if rows * n <= MOST_SORTED or self.with_loop or device.type != "cpu":
            peers["sort of rand()"] = lambda: by_sorting(rows, n, k, device).to(dtype)
        if device.type != "cpu":
            peers["compiled sort of rand()"] = lazily(compiled, peers["sort of rand()"])
            return ours | peers | {"JAX": lazily(in_jax, rows, n)}
        kind = torch.empty(0, dtype=dtype).numpy().dtype
        peers["Numba"] = lambda: in_numba(rows, n, k, kind)
        if k == n:
            peers["NumPy"] = lambda: self.in_numpy(np.tile(np.arange(n, dtype=kind), (rows, 1)))
        elif rows < 1000:
            peers["NumPy"] = partial(by_choice, rows, n, k)
        if self.sort:
            peers = {name: lambda draw=draw: np.sort(draw()) for name, draw in peers.items()}
        return ours | peers

    def in_numpy(self, rows):
        return RNG.permuted(rows, axis=1, out=rows)

    def ragged_in_numba(self):
        out = torch.empty(self.rows, self.n, dtype=self.dtype).numpy()
        return numba_peers.fisher_yates(out, self.lengths.numpy())

    def check(self, contender, result):
        assert np.prod(result.shape) == self.rows * (self.k or self.n)


@dataclass(eq=False)
class Invert(Workload):
    rows: int
    n: int
    dtype: torch.dtype = torch.int64

    family, function = "permutations", "invert_permutation"

    def __str__(self):
        return describe(f"{self.rows}x{self.n}", self.dtype)

    @cached_property
    def perm(self):
        return batchops.randperm_batched(self.rows, self.n, dtype=self.dtype)

    @cached_property
    def indices(self):
        return self.perm if self.dtype.itemsize >= 4 else self.perm.long()

    @cached_property
    def positions(self):
        return torch.arange(self.n, dtype=self.dtype).expand(self.rows, self.n)

    def contenders(self):
        return interfaces(
            lambda: batchops.invert_permutation(self.perm),
            lambda: torch.ops.batchops.invert_permutation(self.perm),
        ) | {
            "scatter_": lambda: torch.empty_like(self.perm).scatter_(
                1, self.indices, self.positions
            ),
            "Numba": lambda: numba_peers.invert(np.empty_like(perm := self.perm.numpy()), perm),
        }

    def check(self, contender, result):
        assert torch.equal(torch.as_tensor(result).gather(1, self.indices), self.positions)
