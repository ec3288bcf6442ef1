"""Shuffles named tensors, whether whole or sharded."""

import torch
from torch import Tensor

from batchops._arguments import is_dtensor, moved_to
from batchops._random import draw_key
from batchops._weights.jobs import Job, Options, run_jobs


def shuffle_tensors_(
    jobs: list[Job], options: Options, generator: torch.Generator | None, seed: int | Tensor | None
) -> Tensor:
    """Returns the key that it used."""
    # The order matters only where tensors partly overlap. It is part of the stream's format.
    jobs = sorted(jobs, key=lambda job: job.name)
    device = jobs[0].tensor.device if jobs else torch.device("cpu")
    key = moved_to(seed, device) if isinstance(seed, Tensor) else draw_key(generator, seed, device)
    if not any(
        type(job.tensor) is not torch.nn.Parameter and is_dtensor(job.tensor) for job in jobs
    ):
        run_jobs(jobs, key, options)
        return key
    from batchops._weights.sharded import shuffle_sharded_  # which imports torch.distributed

    return shuffle_sharded_(jobs, key, options, is_drawn=seed is None)
