"""As a script under torchrun, compares sharded models with their unsharded twins."""

import contextlib
import copy
import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from weight_models import MODES, equal_states, snapshot

from batchops import WeightShuffle, shuffle_, shuffle_weights_
from batchops._weights import sharded


class Net(nn.Module):
    """Few of its sizes divide among two or three ranks, and one tie leaves ranks with nothing."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.conv = nn.Embedding(1, 7), nn.Conv1d(7, 5, 3)
        self.wide, self.head = nn.Linear(5, 1031), nn.Linear(7, 1, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        hidden = self.tokens(ids)
        return self.wide(self.conv(hidden.T).T).sum() + self.head(hidden).square().sum()


def gathered(model):
    state = model.state_dict() if isinstance(model, nn.Module) else model
    return {
        n: v.full_tensor().clone() if isinstance(v, DTensor) else v.clone()
        for n, v in state.items()
    }


def check_modes(model, whole):
    before = snapshot(whole)
    for conv, linear in [("kernel", "unit"), *zip(MODES, MODES, strict=True)]:
        record = shuffle_weights_(model, conv=conv, linear=linear, seed=3)
        expected = shuffle_weights_(whole, conv=conv, linear=linear, seed=3)
        assert record == expected and equal_states(gathered(model), snapshot(whole)), (conv, linear)
        WeightShuffle.from_dict(expected.to_dict()).restore(model)
        record.restore(whole)
        assert equal_states(gathered(model), before) and equal_states(snapshot(whole), before)


def check_fsdp(mesh):
    whole, model, ids = Net(), Net(), torch.zeros(4, dtype=torch.int64)
    fully_shard(model.wide, mesh=mesh)
    fully_shard(model, mesh=mesh)
    check_modes(model, whole)
    check_modes(model.state_dict(), whole)

    with CommDebugMode() as communication, torch.inference_mode():
        shuffle_weights_(model, linear="unit", seed=1).restore(model)
    assert communication.get_total_counts() == 0

    model(ids)  # which leaves the root's parameters gathered
    torch.manual_seed(dist.get_rank())
    record = shuffle_weights_(model, linear="unit")
    torch.manual_seed(0)
    assert shuffle_weights_(whole, linear="unit").seed == record.seed
    assert torch.equal(model(ids), whole(ids))


def check_placements(mesh, all_placements):
    torch.manual_seed(0)
    whole = {"conv.weight": torch.randn(5, 7, 4), "fc.weight": torch.randn(7, 5).bfloat16()}
    whole["conv.weight"][0, 0, :2] = torch.tensor([-0.0, torch.inf])
    for placements in all_placements:
        state = {
            name: distribute_tensor(value.clone(), mesh, placements)
            for name, value in whole.items()
        }
        whole["plain.weight"] = torch.arange(30).view(5, 6)
        check_modes(state | {"plain.weight": whole["plain.weight"].clone()}, whole)
        del whole["plain.weight"]


def check_partial(mesh):
    terms = {"weight": DTensor.from_local(torch.randint(99, (4, 6)), mesh, [Partial()])}
    check_modes(terms, gathered(terms))


def check_fsdp_with_tensor_parallel(mesh):
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(5, 12))
    model = parallelize_module(copy.deepcopy(whole), mesh["tp"], {"0": ColwiseParallel()})
    check_modes(fully_shard(model, mesh=mesh["dp"]), whole)


def check_failures(mesh):
    model, is_last = fully_shard(Net(), mesh=mesh), dist.get_rank() == mesh.size() - 1
    before = gathered(model)
    with pytest.raises(ValueError, match="seed must be the same on every rank"):
        shuffle_weights_(model, seed=dist.get_rank())
    with pytest.raises(ValueError, match=r"sharded tensor.*shuffle_weights_"):
        shuffle_(model.conv.weight, 0)

    # One rank runs out of memory: in the local shuffles, or in either of the gathered ones.
    run_jobs = sharded.run_jobs
    for failing_call in range(3):
        calls = []

        def run_or_fail(*arguments, calls=calls, failing_call=failing_call):
            calls.append(None)
            if len(calls) == failing_call + 1:
                raise RuntimeError("cannot allocate")
            run_jobs(*arguments)

        failing = mock.patch.object(sharded, "run_jobs", run_or_fail)
        message = "cannot allocate" if is_last else "failed on another rank"
        with (
            failing if is_last else contextlib.nullcontext(),
            pytest.raises(RuntimeError, match=message),
        ):
            shuffle_weights_(model, seed=1)
        assert equal_states(gathered(model), before)

    # Ctrl-C reaches one rank while it gathers the widest layer, and again while that is undone.
    def interrupt_then_reduce(tensor, *arguments, reduce=dist.all_reduce, **options):
        if is_last and tensor.numel() > 100:
            signal.raise_signal(signal.SIGINT)
        reduce(tensor, *arguments, **options)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    interrupting = mock.patch.object(dist, "all_reduce", interrupt_then_reduce)
    with interrupting, pytest.raises(KeyboardInterrupt if is_last else RuntimeError):
        shuffle_weights_(model, seed=1)
    assert equal_states(gathered(model), before)


def main():
    count = dist.get_world_size()
    if count == 4:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        kinds = Shard(0), Shard(1), Replicate()
        check_placements(mesh, [(first, second) for first in kinds for second in kinds])
        check_fsdp_with_tensor_parallel(mesh)
        return
    mesh = init_device_mesh("cpu", (count,))
    check_fsdp(mesh)
    check_placements(mesh, [[Shard(0)], [Shard(1)], [Shard(-1)], [Replicate()]])
    check_partial(mesh)
    check_failures(mesh)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.barrier()
    # DTensor's caches keep gloo's threads alive past destroy_process_group, and one that frees a
    # tensor while Python shuts down aborts the process.
    os._exit(0)
