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
from workload import Workload, compiled, describe, draw_key, interfaces, lazily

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
    def array(self):
        return as_array(self.x)

    @cached_property
    def kept_shape(self):
        return self.shape[0], self.k or self.shape[1], self.shape[2]

    @cached_property
    def out(self):
        return self.filled(*self.kept_shape)

    @cached_property
    def batch(self):
        return [self.shape[dim] for dim in self.per]

    def spread(self, perm):
        """`perm` as three dims, expanded to the result's."""
        a, b = (self.shape[dim] if dim in self.per else 1 for dim in (0, 2))
        return perm.view(a, b, -1).mT.expand(self.kept_shape)

    # A mover takes the tensor to write to, or None, and returns two calls: one brings a perm to the
    # form that the other needs. Whatever else can be done once is done outside the timing.

    def gather(self, out):
        if self.shape[2] == 1 and self.per:
            x, out = self.x[..., 0], None if out is None else out[..., 0]
            return lambda perm: perm, partial(torch.gather, x, 1, out=out)
        return self.spread, partial(torch.gather, self.x, 1, out=out)

    def select(self, out):
        a, n, b = self.shape
        if not self.per:  # torch is fastest without the dims of size 1
            ones = [dim for dim in (0, 2) if self.shape[dim] == 1]
            x, out = self.x.squeeze(ones), None if out is None else out.squeeze(ones)
            return torch.flatten, partial(torch.index_select, x, int(a > 1), out=out)
        starts = torch.arange(0, a * n, n, device=self.device)[:, None]
        out = None if out is None else out.view(-1, b)
        return (
            lambda perm: (perm + starts).view(-1),
            lambda rows: torch.index_select(self.x.flatten(0, 1), 0, rows, out=out),
        )

    def take(self, out):
        out = None if out is None else as_array(out)
        return lambda perm: perm.numpy().ravel(), partial(
            self.array.take, axis=1, out=out, mode="clip"
        )

    def in_numba(self, out):
        x, out = self.array, None if out is None else as_array(out)
        kernel, shape = numba_peers.gather_vectors, self.kept_shape
        form = lambda perm: perm.expand(shape[:2]).numpy()
        if 2 in self.per:
            kernel, form = numba_peers.gather_each_column, lambda perm: self.spread(perm).numpy()
        elif shape[2] == 1:
            kernel, shape = numba_peers.gather_entries, shape[:2]
            x, out = x[..., 0], None if out is None else out[..., 0]

        def move(perm):
            result = np.empty(shape, x.dtype) if out is None else out
            kernel(result, x, perm)
            return result

        return form, move

    def movers(self):
        movers = {"gather": self.gather}
        if not self.per or (self.per == (0,) and self.shape[2] > 1):
            movers["index_select"] = self.select
        if self.device.type == "cpu" and not self.backward:
            movers |= {"Numba": self.in_numba} | ({} if self.per else {"NumPy": self.take})
        return movers

    def copying_back(self, move):
        """`move`, which makes a new tensor or array, followed by a copy into x."""
        if isinstance(move(), torch.Tensor):
            return lambda: self.x.copy_(move().view(self.shape))
        return lambda: self.x.copy_(torch.from_numpy(move()).view(self.dtype).view(self.shape))

    def with_backward(self, contenders):
        def step(forward):
            result = forward()
            return torch.autograd.grad(result, self.x, self.out.view_as(result))[0]

        if not self.backward:
            return contenders
        return {name: partial(step, forward) for name, forward in contenders.items()}

    def peers(self, build):
        return {name: lazily(build, mover) for name, mover in self.movers().items()}


class Drawn(Move):
    def draw_and_move(self, mover):
        draw = fastest_draw(math.prod(self.batch), self.shape[1], self.kept_shape[1], self.device)
        form, move = mover(None)
        return lambda: move(form(draw()))


class Shuffle(Drawn):
    function = "shuffle"

    def contenders(self):
        ours = interfaces(
            lambda: batchops.shuffle(self.x, 1, per=self.per, k=self.k),
            lambda: OPS.shuffle(self.x, draw_key(self.device), [1], self.per, self.k),
        )
        return self.with_backward(ours | self.peers(self.draw_and_move))


class ShuffleInPlace(Drawn):
    function = "shuffle_"

    def contenders(self):
        contenders = interfaces(
            lambda: batchops.shuffle_(self.x, 1, per=self.per),
            lambda: OPS.shuffle_(self.x, draw_key(self.device), [1], self.per),
        ) | self.peers(lambda mover: self.copying_back(self.draw_and_move(mover)))
        a, _, b = self.shape
        if self.device.type == "cpu" and math.prod(self.batch) == a * b:
            contenders["NumPy"] = lambda: RNG.permuted(self.array, axis=1, out=self.array)
            if b == 1:
                contenders["Numba"] = lambda: numba_peers.shuffle_each_row(self.array[..., 0])
        return contenders


class Stored(Move):
    @cached_property
    def perm(self):
        return batchops.randperm_batched(self.batch, self.shape[1], k=self.k, device=self.device)

    def move(self, mover, out=None):
        form, move = mover(out)
        return partial(move, form(self.perm))

    def require_equal(self, result, source):
        result = result if isinstance(result, torch.Tensor) else torch.tensor(np.array(result))
        expected = source.gather(1, self.spread(self.perm))
        assert torch.equal(result.view(self.dtype).view(self.kept_shape), expected)


class Apply(Stored):
    function = "apply_permutation"

    def in_jax(self):
        jax = pytest.importorskip("jax")
        jax.config.update("jax_enable_x64", self.dtype.itemsize == 8)
        a, b = (None if dim in self.per else 1 for dim in (0, 2))
        perm = self.spread(self.perm)[:a, :, :b].int().numpy()
        x, perm = jax.device_put((self.array, perm), jax.devices("cpu")[0])
        take = jax.jit(partial(jax.numpy.take_along_axis, axis=1, mode="promise_in_bounds"))
        return lambda: take(x, perm).block_until_ready()

    def contenders(self):
        contenders = interfaces(
            lambda: batchops.apply_permutation(self.x, self.perm, 1, per=self.per),
            lambda: OPS.apply_permutation(self.x, self.perm, [1], self.per),
        ) | self.peers(self.move)
        contenders["compiled gather"] = lazily(
            compiled, lambda: self.x.gather(1, self.spread(self.perm))
        )
        if self.device.type == "cpu" and self.layout == "contiguous" and not self.backward:
            contenders["JAX"] = lazily(self.in_jax)  # which has no strided arrays
        return self.with_backward(contenders)

    def check(self, contender, result):
        if not self.backward:
            self.require_equal(result, self.x)


@dataclass(eq=False)
class Copy(Stored):
    in_place: bool = False
    checked: bool = True
    against_plain_copy: bool = False

    function = "permute_copy_"

    def __str__(self):
        return super().__str__() + " in place" * self.in_place + " unchecked" * (not self.checked)

    @cached_property
    def dst(self):
        return self.x if self.in_place else self.out

    def line_by_line(self):
        perm, threads = self.perm.expand(self.shape[:2]).numpy(), torch.get_num_threads()
        return partial(numba_peers.gather_entries_in_place, self.array[..., 0], perm, threads)

    def contenders(self):
        ours = interfaces(
            lambda: batchops.permute_copy_(
                self.dst, self.x, self.perm, 1, per=self.per, check=self.checked
            ),
            lambda: OPS.permute_copy_(
                [self.dst], [self.x], self.perm, [1], self.per, [], False, self.checked
            ),
        )
        if self.against_plain_copy:
            return ours | {"plain copy_": lambda: self.out.copy_(self.x)}
        if not self.in_place:
            return ours | self.peers(lambda mover: self.move(mover, self.out))
        peers = self.peers(lambda mover: self.copying_back(self.move(mover)))
        if self.device.type == "cpu" and self.shape[2] == 1:
            peers["Numba in place"] = lazily(self.line_by_line)
        return ours | peers

    def run_and_check(self, contender, call):
        before = self.x.clone()
        self.out.zero_()
        call()
        if contender != "plain copy_":
            self.require_equal(self.dst.contiguous(), before)
