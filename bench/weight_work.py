"""Shuffling every weight of a model, beside torch, NumPy and Numba."""

from dataclasses import dataclass
from functools import cached_property, partial

import torch

import batchops
import numba_peers
from batchops._cli.workloads import conv_stack, shuffle_kernels_in_loops
from index_work import RNG, fastest_draw
from move_work import as_array
from workload import LOOP, Workload, describe, draw_key, interfaces

DIMS_BEFORE_A_ROW = {"kernel": 2, "unit": 1, "tensor": 0}


@dataclass(eq=False)
class ShuffleWeights(Workload):
    channels: tuple
    side: int = 3
    mode: str = "kernel"
    dtype: torch.dtype = torch.float32
    with_loop: bool = False

    family, function = "permutations", "shuffle_weights_"
    device_types = ("cpu", "cuda", "mps")

    def __str__(self):
        layers = f"{len(self.channels) - 1} convs up to {max(self.channels)} wide"
        return describe(f"{layers} {self.side}x{self.side} by {self.mode}", self.dtype)

    @cached_property
    def model(self):
        return conv_stack(self.channels, self.side).to(self.device, self.dtype)

    @cached_property
    def weights(self):
        return {f"{number}.weight": conv.weight.detach() for number, conv in enumerate(self.model)}

    def find_weights(self):
        return [each.detach() for name, each in self.model.named_parameters() if "weight" in name]

    def each_row(self, shuffle):
        for weight in self.find_weights():
            shuffle(weight.view(weight.shape[: DIMS_BEFORE_A_ROW[self.mode]].numel(), -1))

    def by_gather(self, rows):
        rows.copy_(
            rows.gather(1, fastest_draw(*rows.shape, rows.shape[1], self.device)().view_as(rows))
        )

    def by_index_select(self):
        dim = ("rows", "columns").index(self.mode)
        for weight in self.find_weights():
            perm = torch.randperm(weight.shape[dim], device=self.device)
            weight.copy_(weight.index_select(dim, perm))

    def contenders(self):
        conv, linear = self.mode, "tensor" if self.mode == "kernel" else self.mode
        ours = interfaces(
            lambda: batchops.shuffle_weights_(self.model, conv=conv, linear=linear),
            lambda: torch.ops.batchops.shuffle_weights_(
                [*self.weights.values()], draw_key(self.device), [*self.weights], conv, linear
            ),
        )
        if self.mode not in DIMS_BEFORE_A_ROW:
            return ours | {"index_select": self.by_index_select}
        shufflers = {"gather": self.by_gather}
        if self.device.type == "cpu":
            shufflers["NumPy"] = lambda rows: RNG.permuted(x := as_array(rows), axis=1, out=x)
            shufflers["Numba"] = lambda rows: numba_peers.shuffle_each_row(as_array(rows))
        peers = {name: partial(self.each_row, shuffle) for name, shuffle in shufflers.items()}
        if self.with_loop:
            peers[LOOP] = lambda: shuffle_kernels_in_loops(self.model)
        return ours | peers
