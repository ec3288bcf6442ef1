"""Reads a batch of sequences in any of the forms that users hold them in."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from batchops import _C
from batchops._arguments import MASK_ADVICE, is_masked

_NOT_SEQUENCES = (str, bytes, Mapping, Set)


def read_rows(
    samples: tuple[Any, ...],
    field: str,
    value: int = 0,
    left: bool = False,
    multiple_of: int = 1,
    max_length: int | None = None,
) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.bool_]]:
    """The samples as padded rows, and a mask that is True at their tokens."""
    return _C.pad_sequences(samples, field, as_readable, value, left, multiple_of, max_length)


def as_samples(batch: Any, name: str) -> tuple[Any, ...]:
    if not isinstance(batch, (list, tuple)) and not _is_ordered(batch):
        raise TypeError(f"{name} must be a list of samples, not {type(batch).__name__}")
    samples = tuple(batch)
    if not samples:
        raise ValueError(f"the batch is empty: {name} must hold at least one sample")
    return samples


def as_readable(sequence: Any) -> Any:
    """A list or an integer array, for a sequence that the native reader cannot take as it is."""
    if isinstance(sequence, Tensor):
        sequence = sequence.numpy(force=True)
    if isinstance(sequence, np.ndarray):
        if sequence.ndim != 1:
            raise TypeError(f"it must have one dim, but has shape {list(sequence.shape)}")
        if is_masked(sequence):
            raise TypeError(f"it {MASK_ADVICE}")
        is_readable = sequence.dtype.kind in "iub" and sequence.dtype.isnative
        return np.asarray(sequence) if is_readable else sequence.tolist()
    if not _is_ordered(sequence):
        raise TypeError(f"it must be a sequence of token ids, not {type(sequence).__name__}")
    return list(sequence)


def gather_on_cpu(samples: tuple[Any, ...]) -> tuple[tuple[Any, ...], torch.device | None]:
    """The samples, fetched in one transfer if they are alike and on a GPU, and then that GPU."""
    first = samples[0]
    if not isinstance(first, Tensor) or first.is_cpu or first.is_meta:
        return samples, None
    kind = first.device, first.dtype, 1
    if are_tensors(samples) and all((x.device, x.dtype, x.ndim) == kind for x in samples):
        return torch.cat(samples).cpu().split([x.shape[0] for x in samples]), first.device
    return tuple(x.cpu() if isinstance(x, Tensor) else x for x in samples), first.device


def _is_ordered(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, _NOT_SEQUENCES)


def are_tensors(samples: tuple[Any, ...]) -> bool:
    return isinstance(samples[0], Tensor) and all(
        issubclass(kind, Tensor) for kind in set(map(type, samples))
    )
