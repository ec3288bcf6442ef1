"""Sequences of different lengths, padded into rows or packed into blocks."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.types import Device

from batchops import _C
from batchops._arguments import TensorLike, as_int
from batchops._native import ops
from batchops._tokens.samples import are_tensors, as_readable, as_samples, gather_on_cpu, read_rows
from batchops._tokens.transfer import move_together

_pad, _join = ops.pad_batch.default, ops.join_sequences.default


def pad_batch(
    sequences: Iterable[TensorLike],
    *,
    value: int = 0,
    side: Literal["left", "right"] = "right",
    multiple_of: int | None = None,
    max_length: int | None = None,
    device: Device = None,
) -> tuple[Tensor, Tensor]:
    """The sequences as int64 rows as long as the longest, and a bool mask that is True at tokens.

    Args:
        sequences: Lists, NumPy arrays or tensors of integers.
        value: The id to pad with.
        side: Where the padding goes.
        multiple_of: Round the width up to a multiple of this, but not past `max_length`.
        max_length: A longer sequence is an error.
        device: Where to send both results, in one transfer. By default, that of `sequences`.
    """
    options = (
        as_int(value, "value"),
        is_left(side, "side"),
        1 if multiple_of is None else as_int(multiple_of, "multiple_of"),
        None if max_length is None else as_int(max_length, "max_length"),
    )
    samples, origin = gather_on_cpu(as_samples(sequences, "sequences"))
    if are_tensors(samples):
        padded, mask = _pad(samples, *options)
    else:
        arrays = read_rows(samples, "sequences", *options)
        padded, mask = map(torch.from_numpy, arrays)
    if device is not None or origin is not None:
        padded, mask = move_together((padded, mask), origin if device is None else device)
    return padded, mask


def pack_sequences(
    sequences: Iterable[TensorLike],
    block_size: int,
    *,
    separator: int | None = None,
    leftover: TensorLike | None = None,
) -> tuple[Tensor, Tensor]:
    """The sequences end to end, as int64 `[blocks, block_size]` and the tokens left over.

    Args:
        sequences: Lists, NumPy arrays or tensors of integers.
        block_size: The length of each block.
        separator: An id to put after every sequence.
        leftover: What the previous call left over. It goes first, with no separator added.
    """
    block_size = as_int(block_size, "block_size")
    if block_size < 1:
        raise ValueError(f"block_size must be at least 1, but is {block_size}")
    separator = None if separator is None else as_int(separator, "separator")
    samples, origin = gather_on_cpu(as_samples(sequences, "sequences"))
    joined: Any  # an array for as long as possible, because NumPy slices faster
    if are_tensors(samples):
        joined = _join(samples, separator)
    else:
        joined = _C.join_sequences(samples, as_readable, separator)
    if leftover is not None:
        first = read_rows((leftover,), "leftover")[0][0]
        joined = np.concatenate([first, joined])
    if origin is not None:
        joined = torch.as_tensor(joined, device=origin)
    count = joined.shape[0] // block_size
    blocks = joined[: count * block_size].reshape(count, block_size)
    rest = joined[count * block_size :]  # copied, so that keeping it does not keep the blocks
    if isinstance(joined, Tensor):
        return blocks, rest.clone()
    return torch.from_numpy(blocks), torch.from_numpy(rest.copy())


def is_left(side: str, name: str) -> bool:
    if side not in ("left", "right"):
        raise ValueError(f'{name} must be "left" or "right", but is {side!r}')
    return side == "left"
