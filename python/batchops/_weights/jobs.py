"""One call of the native op, which shuffles all its tensors or none."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from batchops._permutations import in_place


class Job(NamedTuple):
    name: str
    mode: str | None  # None leaves it to the options
    tensor: Tensor
    row_offset: int = 0  # for a part of a weight: the number of its first permutation in the whole


class Options(NamedTuple):
    conv: str
    linear: str
    inverse: bool

    def inverted(self) -> "Options":
        return Options(self.conv, self.linear, not self.inverse)


def run_jobs(jobs: list[Job], key: Tensor, options: Options) -> None:
    """Ctrl-C or an alarm during the op is raised only once the op is done. The caller would then
    hold shuffled weights and no record of them, so the shuffle is undone."""
    if is_compiling() or not jobs:
        return _call_op(jobs, key, options)
    if jobs[-1].tensor.is_inference():  # which has no version
        with torch.inference_mode(False):
            jobs = [*jobs, Job("", "tensor", torch.empty(0, device=key.device))]
    # The op raises the last tensor's version just before it begins to write.
    version = jobs[-1].tensor._version
    try:
        return _call_op(jobs, key, options)
    except BaseException:
        if jobs[-1].tensor._version != version:
            _call_op(jobs, key, options.inverted())
        raise


def _call_op(jobs: list[Job], key: Tensor, options: Options) -> None:
    modes, row_offsets = [job.mode or "" for job in jobs], [job.row_offset for job in jobs]
    in_place.shuffle_weights_(
        [job.tensor for job in jobs],
        key,
        [job.name for job in jobs],
        *options,
        modes if any(modes) else None,
        row_offsets if any(row_offsets) else [],
    )
