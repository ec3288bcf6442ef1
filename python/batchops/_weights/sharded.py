"""Shuffles DTensors, with the result that the unsharded tensors would have."""

import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from batchops import _C
from batchops._permutations.in_place import require_stored, require_writable
from batchops._weights.jobs import Job, Options, run_jobs
from batchops._weights.shards import Shard


def shuffle_sharded_(jobs: list[Job], key: Tensor, options: Options, is_drawn: bool) -> Tensor:
    """Returns the key that it used, which is the first rank's if each has drawn its own."""
    local, gathered, shards = [], [], {}
    for job in jobs:
        if not isinstance(job.tensor, DTensor):
            local.append(job)
            continue
        require_stored(job.tensor, job.name)
        shard = Shard(job.name, job.tensor)
        shards[job.name] = shard
        # A part of a tensor could be taken for another kind of layer.
        mode = job.mode or _C.weight_mode(shard.shape, options.conv, options.linear)
        job = job._replace(mode=mode)
        dim, per = _C.weight_roles(job.name, shard.shape, mode)
        if any(each in dim for each in shard.split_dims.values()):
            gathered.append((job, shard))
        elif shard.has_expected_shape():
            parts = shard.consecutive_rows(per)
            local += [job._replace(tensor=part, row_offset=first) for part, first in parts]

    ranks = _Ranks(list(shards.values()))
    if is_drawn:
        key = ranks.first_value(key)
    if gathered:
        # With two seeds, ranks would keep parts of different shuffles, and so lose weights.
        is_one_seed = ranks.agree_on(key)
        with ranks.failing_together():
            if not is_one_seed:
                raise ValueError("seed must be the same on every rank of a sharded model")
            _require_usable(shards)
        steps = [partial(_shuffle_whole, job, shard, key, ranks) for job, shard in gathered]
        _all_or_none(steps, partial(run_jobs, local, key), options, ranks)
    else:
        _require_usable(shards)
        run_jobs(local, key, options)
    torch.autograd.graph.increment_version([job.tensor for job in jobs if job.name in shards])
    return key


class _Ranks:
    """The ranks that share any of the tensors."""

    def __init__(self, shards: list[Shard]) -> None:
        meshes = dict.fromkeys(shard.mesh for shard in shards if shard.is_held)
        self.have_failed_together = False
        self._groups = {
            group: mesh.device_type for mesh in meshes for group in mesh.get_all_groups()
        }

    def first_value(self, value: Tensor) -> Tensor:
        shared = value.clone()
        for group, device in self._groups.items():
            dist.broadcast(shared := shared.to(device), group=group, group_src=0)
        return shared.to(value.device)

    def agree_on(self, key: Tensor) -> bool:
        largest, complement_of_least = self._largest(torch.stack([key, ~key])).tolist()
        return bool(largest == ~complement_of_least)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raises on every rank if the body, which must not communicate, raises on any."""
        try:
            yield
        except BaseException:
            self.have_failed_together = bool(self._largest(torch.tensor(1, device="cpu")))
            raise
        if self._largest(torch.tensor(0, device="cpu")):
            self.have_failed_together = True
            raise RuntimeError("shuffle_weights_ failed on another rank")

    def _largest(self, values: Tensor) -> Tensor:
        for group, device in self._groups.items():
            dist.all_reduce(values := values.to(device), dist.ReduceOp.MAX, group)
        return values


def _require_usable(shards: dict[str, Shard]) -> None:
    for name, shard in shards.items():
        require_writable(shard.local, name)
        if shard.is_held and not shard.has_expected_shape():
            raise ValueError(
                f"the shard of {name} has shape {list(shard.local.shape)}, which is not what its "
                "placements give; split it as distribute_tensor does"
            )


def _all_or_none(
    steps: Sequence[Callable[[Options], None]],
    shuffle_local: Callable[[Options], None],
    options: Options,
    ranks: _Ranks,
) -> None:
    """Each step fails on all ranks or on none, and needs no more memory to undo than it has had."""
    done = []
    with _interrupts_held() as raise_held_interrupt:
        try:
            with ranks.failing_together():
                shuffle_local(options)
                done.append(shuffle_local)
            for step in steps:
                step(options)
                done.append(step)
                with ranks.failing_together():
                    raise_held_interrupt()
        except BaseException as error:
            if ranks.have_failed_together:  # or else they are out of step, and cannot gather again
                traceback.clear_frames(error.__traceback__)  # they hold the failed step's buffers
                for step in reversed(done):
                    step(options.inverted())
            raise


@contextmanager
def _interrupts_held() -> Iterator[Callable[[], None]]:
    """Holds Ctrl-C back until the call that it yields, where all ranks can stop together."""
    handler = signal.getsignal(signal.SIGINT)
    held: list[tuple[Any, ...]] = []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield lambda: None
        return

    def raise_held() -> None:
        while held:
            handler(*held.pop())

    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield raise_held
    finally:
        signal.signal(signal.SIGINT, handler)
    raise_held()


def _shuffle_whole(job: Job, shard: Shard, key: Tensor, ranks: _Ranks, options: Options) -> None:
    """Every rank assembles the whole tensor, shuffles it and keeps its own part.

    Adding zero-filled copies as integers is exact, and suits any placement. Unlike `full_tensor`,
    it allocates before it communicates, so a rank that runs out of memory can tell the others.
    """
    dtype, device = shard.local.dtype, shard.mesh.device_type
    shape = shard.shape if shard.is_held else torch.Size([0] * len(shard.shape))
    size = shape.numel() * dtype.itemsize
    with ranks.failing_together():
        words = torch.zeros(-(-size // 8), dtype=torch.int64, device=device)
        whole = words.view(torch.uint8)[:size].view(dtype).view(shape)
        for own, in_whole in shard.blocks(whole):
            in_whole.copy_(own)
    for axis in shard.split_dims if shard.is_held else ():
        dist.all_reduce(words, group=shard.mesh.get_group(axis))
    with ranks.failing_together():
        run_jobs([job._replace(tensor=whole)] * shard.is_held, key.to(device), options)
    for own, in_whole in shard.blocks(whole):
        own.copy_(in_whole)
