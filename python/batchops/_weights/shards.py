"""Which entries of a DTensor this rank holds."""

import math
from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor


class Run(NamedTuple):
    """Indices along one dim that are consecutive both in the shard and in the whole tensor."""

    local: int
    whole: int
    length: int


class Shard:
    def __init__(self, name: str, tensor: DTensor) -> None:
        self.shape, self.mesh = tensor.shape, tensor.device_mesh
        with torch.no_grad():
            self.local = tensor.to_local().detach()
        self.is_held = self.mesh.get_coordinate() is not None
        # A permutation commutes with a pending sum, so a partial tensor counts as a replicated one.
        self.split_dims: dict[int, int] = {}  # from the mesh's dim to the tensor's
        for axis, placement in enumerate(tensor.placements):
            if hasattr(placement, "dim"):
                if self.mesh.size(axis) > 1:
                    self.split_dims[axis] = placement.dim % tensor.ndim
            elif not (placement.is_replicate() or placement.is_partial()):
                raise ValueError(f"{name} has the unknown placement {placement}; redistribute it")
        self.runs = [self._runs_along(tensor, dim) for dim in range(tensor.ndim)]

    def has_expected_shape(self) -> bool:
        held = tuple(sum(run.length for run in runs) for runs in self.runs)
        return held == self.local.shape or math.prod(held) == self.local.numel() == 0

    def blocks(self, whole: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each block of the shard, and the same block of the whole tensor."""
        for runs in product(*self.runs):
            yield (
                self.local[tuple(slice(run.local, run.local + run.length) for run in runs)],
                whole[tuple(slice(run.whole, run.whole + run.length) for run in runs)],
            )

    def consecutive_rows(self, per: list[int]) -> list[tuple[Tensor, int]]:
        """The shard in parts, each with the number in the whole tensor of its first index of `per`.
        The numbers of each part are consecutive."""
        parts = [(self.local, 0)] if self.local.numel() else []
        for position, dim in enumerate(per):
            runs = self.runs[dim]
            if any(later in self.split_dims.values() for later in per[position + 1 :]):
                runs = [Run(r.local + i, r.whole + i, 1) for r in runs for i in range(r.length)]
            parts = [
                (part.narrow(dim, run.local, run.length), first * self.shape[dim] + run.whole)
                for part, first in parts
                for run in runs
            ]
        return parts

    def _runs_along(self, tensor: DTensor, dim: int) -> list[Run]:
        if not self.is_held:
            return []
        if dim not in self.split_dims.values():
            return [Run(0, 0, self.shape[dim])]
        # torch's own rules split a tensor of positions, with no communication.
        shape = [size if each == dim else 1 for each, size in enumerate(self.shape)]
        positions = torch.arange(shape[dim], device=self.mesh.device_type).view(shape)
        placements = [
            placement if self.split_dims.get(axis) == dim else Replicate()
            for axis, placement in enumerate(tensor.placements)
        ]
        split = distribute_tensor(positions, self.mesh, placements, src_data_rank=None)
        held = split.to_local().flatten().cpu()
        jumps = (held.diff() != 1).nonzero().flatten() + 1
        edges = [0, *jumps.tolist(), len(held)]
        return [Run(start, int(held[start]), end - start) for start, end in pairwise(edges) if end]
