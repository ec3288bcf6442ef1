"""Moving data by drawn or stored permutations, beside torch, NumPy, Numba and JAX."""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pytest
import torch

import batchops
import numba_peers
from index_work import RNG, fastest_draw
from workload import LOOP, Workload, compiled, describe, draw_key, interfaces, lazily

BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
LAYOUTS = {
    "contiguous": lambda make, a, n, b: make(a, n, b),
    "transposed": lambda make, a, n, b: make(b, n, a).permute(2, 1, 0),
    "cropped": lambda make, a, n, b: make(a, n + 3, b + (b > 1))[:, 1 : n + 1, :b],
    "stepped": lambda make, a, n, b: make(a, n, 2 * b)[..., ::2],
}
OPS = torch.ops.batchops


def as_array(tensor):
    """NumPy lacks some of torch's dtypes, and a move needs only the bits."""
    return tensor.detach().view(BITS[tensor.element_size()]).numpy()


@dataclass(eq=False)
class Move(Workload):
    """Permutes dim 1 of a tensor of three dims, which is as general as a single dim gets."""

    shape: tuple
    per: tuple = ()
    k: int | None = None
    dtype: torch.dtype = torch.float32
    layout: str = "contiguous"
    backward: bool = False

    family = "permutations"
    device_types = ("cpu", "cuda", "mps")

    def __str__(self):
        size = f"{'x'.join(map(str, self.shape))} per={list(self.per)}"
        flags = {self.layout: self.layout != "contiguous", "backward": self.backward}
        return describe(size + (f" k={self.k}" if self.k else ""), self.dtype, **flags)

    def filled(self, *shape):
        count = math.prod(shape)
        return torch.arange(count, device=self.device).remainder_(251).to(self.dtype).view(shape)

    @cached_property
    def x(self):
        return LAYOUTS[self.layout](self.filled, *self.shape).requires_grad_(self.backward)

    @cached_property
    def kept_shape(self):
        return self.shape[0], self.k or self.shape[1], self.shape[2]

    @cached_property
    def out(self):
        return self.filled(*self.kept_shape)

    @cached_property
    def batch(self):
        return [self.shape[dim] for dim in self.per]

    def draw(self):
        rows = fastest_draw(math.prod(self.batch), self.shape[1], self.kept_shape[1], self.device)
        return rows.view(*self.batch, -1)

    def spread(self, perm):
        """`perm` as three dims that broadcast to the result."""
        a, b = (self.shape[dim] if dim in self.per else 1 for dim in (0, 2))
        return perm.reshape(a, b, -1).mT

    def gather(self, perm, out=None):
        return torch.gather(self.x, 1, self.spread(perm).expand(self.kept_shape), out=out)

    def select(self, perm, out=None):
        a, n, b = self.shape
        if not self.per:  # torch is fastest without the dims of size 1
            ones = [dim for dim in (0, 2) if self.shape[dim] == 1]
            out = None if out is None else out.squeeze(ones)
            return torch.index_select(self.x.squeeze(ones), int(a > 1), perm, out=out)
        rows = perm + torch.arange(0, a * n, n, device=self.device)[:, None]
        out = None if out is None else out.view(-1, b)
        return torch.index_select(self.x.flatten(0, 1), 0, rows.flatten(), out=out)

    def take(self, perm, out=None):
        out = None if out is None else as_array(out)
        return np.take(as_array(self.x), perm.numpy(), 1, out, mode="clip")

    def in_numba(self, perm, out=None):
        x = as_array(self.x)
        out = np.empty(self.kept_shape, x.dtype) if out is None else as_array(out)
        perm = perm.expand(self.kept_shape[:2]).numpy()
        if self.shape[2] == 1:
            numba_peers.gather_entries(out[..., 0], x[..., 0], perm)
        else:
            numba_peers.gather_vectors(out, x, perm)
        return out

    def movers(self):
        """Each takes `perm`, and a tensor to write to if there is one."""
        movers = {"gather": self.gather}
        if not self.per or (self.per == (0,) and self.shape[2] > 1):
            movers["index_select"] = self.select
        if self.device.type == "cpu" and not self.backward:
            if not self.per:
                movers["NumPy"] = self.take
            if 2 not in self.per:
                movers["Numba"] = self.in_numba
        return movers

    def with_backward(self, contenders):
        def step(forward):
            result = forward()
            return torch.autograd.grad(result, self.x, self.out.view_as(result))[0]

        if not self.backward:
            return contenders
        return {name: partial(step, forward) for name, forward in contenders.items()}


class Shuffle(Move):
    function = "shuffle"

    def contenders(self):
        ours = interfaces(
            lambda: batchops.shuffle(self.x, 1, per=self.per, k=self.k),
            lambda: OPS.shuffle(self.x, draw_key(self.device), [1], self.per, self.k),
        )
        peers = {name: lambda move=move: move(self.draw()) for name, move in self.movers().items()}
        return self.with_backward(ours | peers)


@dataclass(eq=False)
class ShuffleInPlace(Move):
    with_loop: bool = False

    function = "shuffle_"

    def move_and_copy_back(self, move):
        self.x.copy_(torch.as_tensor(move(self.draw())).view(self.dtype).view(self.shape))

    def in_a_loop(self):
        perms = torch.stack([torch.randperm(self.shape[1]) for _ in range(self.shape[0])])
        self.x.copy_(self.gather(perms))

    def contenders(self):
        contenders = interfaces(
            lambda: batchops.shuffle_(self.x, 1, per=self.per),
            lambda: OPS.shuffle_(self.x, draw_key(self.device), [1], self.per),
        ) | {name: partial(self.move_and_copy_back, move) for name, move in self.movers().items()}
        a, _, b = self.shape
        if self.device.type == "cpu" and math.prod(self.batch) == a * b:
            contenders["NumPy"] = lambda: RNG.permuted(x := as_array(self.x), axis=1, out=x)
            if b == 1:
                contenders["Numba"] = lambda: numba_peers.shuffle_each_row(as_array(self.x)[..., 0])
        return contenders | ({LOOP: self.in_a_loop} if self.with_loop else {})


class Stored(Move):
    @cached_property
    def perm(self):
        return batchops.randperm_batched(self.batch, self.shape[1], k=self.k, device=self.device)

    @cached_property
    def expected(self):
        return self.gather(self.perm).detach()

    def check(self, contender, result):
        if not self.backward:
            result = result if isinstance(result, torch.Tensor) else torch.tensor(np.array(result))
            assert torch.equal(result.view(self.dtype).view(self.kept_shape), self.expected)


class Apply(Stored):
    function = "apply_permutation"

    def in_jax(self):
        jax = pytest.importorskip("jax")
        jax.config.update("jax_enable_x64", self.dtype.itemsize == 8)
        cpu = jax.devices("cpu")[0]
        x, perm = jax.device_put((as_array(self.x), self.spread(self.perm).int().numpy()), cpu)
        take = jax.jit(partial(jax.numpy.take_along_axis, axis=1, mode="promise_in_bounds"))
        return lambda: take(x, perm).block_until_ready()

    def contenders(self):
        contenders = interfaces(
            lambda: batchops.apply_permutation(self.x, self.perm, 1, per=self.per),
            lambda: OPS.apply_permutation(self.x, self.perm, [1], self.per),
        ) | {name: lambda move=move: move(self.perm) for name, move in self.movers().items()}
        contenders["compiled gather"] = lazily(compiled, contenders["gather"])
        if self.device.type == "cpu" and self.layout == "contiguous" and not self.backward:
            contenders["JAX"] = lazily(self.in_jax)  # which has no strided arrays
        return self.with_backward(contenders)


@dataclass(eq=False)
class Copy(Stored):
    in_place: bool = False
    against_plain_copy: bool = False

    function = "permute_copy_"

    def __str__(self):
        return super().__str__() + " in place" * self.in_place

    @cached_property
    def dst(self):
        return self.x if self.in_place else self.out

    def move(self, mover):
        if not self.in_place:
            return mover(self.perm, self.out)
        return self.x.copy_(torch.as_tensor(mover(self.perm)).view(self.dtype).view(self.shape))

    def through_op(self):
        OPS.permute_copy_([self.dst], [self.x], self.perm, [1], self.per)
        return self.dst

    def contenders(self):
        ours = interfaces(
            lambda: batchops.permute_copy_(self.dst, self.x, self.perm, 1, per=self.per),
            self.through_op,
        )
        if self.against_plain_copy:
            return ours | {"plain copy_": lambda: self.out.copy_(self.x)}
        return ours | {name: partial(self.move, mover) for name, mover in self.movers().items()}

    def check(self, contender, result):
        if not self.in_place and contender != "plain copy_":
            super().check(contender, result)
