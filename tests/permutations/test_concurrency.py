from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.utils.data import DataLoader

from batchops import randperm_batched, shuffle, shuffle_

RANKS, ROWS_PER_RANK = 3, 11


def draw_in_worker(_):
    return randperm_batched(100, 500)


def test_forked_workers_draw_their_own_reproducible_rows():
    randperm_batched(1000, 1000)  # the parent's thread pool is running when it forks

    def two_epochs():
        torch.manual_seed(1)
        loader = DataLoader(
            range(4),
            num_workers=2,
            collate_fn=draw_in_worker,
            multiprocessing_context="fork",
            timeout=60,
        )
        return torch.cat([*loader, *loader])

    rows = two_epochs()
    assert len(rows.unique(dim=0)) == 800 and torch.equal(two_epochs(), rows)


def test_python_threads_do_not_disturb_each_other():
    x = torch.randn(200, 300)

    def work(seed):
        return shuffle_(x.clone(), 1, per=0, seed=seed), randperm_batched((), 30)

    with ThreadPoolExecutor(6) as pool:
        shuffled, drawn = zip(*pool.map(work, range(60)), strict=True)
    for seed, result in enumerate(shuffled):
        assert torch.equal(result, x.gather(1, randperm_batched(200, 300, seed=seed)))
    assert len(torch.stack(drawn).unique(dim=0)) == 60


def run_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=RANKS, rank=rank)
    for n in (196, 3000):
        own = randperm_batched(ROWS_PER_RANK, n, row_offset=rank * ROWS_PER_RANK, seed=7)
        parts = [torch.empty_like(own) for _ in range(RANKS)]
        dist.all_gather(parts, own)
        torch.save(torch.cat(parts), folder / f"{rank}-{n}.pt")
    sharded = distribute_tensor(torch.ones(6, 4), init_device_mesh("cpu", (RANKS,)), [Shard(0)])
    with pytest.raises(ValueError, match="x must not be a sharded tensor"):
        shuffle(sharded, 0)
    with pytest.raises(NotImplementedError, match="sharding strategy"):
        torch.ops.batchops.shuffle(
            sharded, distribute_tensor(torch.tensor(1), sharded.device_mesh), [0], []
        )
    dist.destroy_process_group()


def test_three_ranks_join_to_the_single_process_batch(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=RANKS)
    for n in (196, 3000):
        whole = randperm_batched(RANKS * ROWS_PER_RANK, n, seed=7)
        assert all(torch.equal(torch.load(tmp_path / f"{r}-{n}.pt"), whole) for r in range(RANKS))
