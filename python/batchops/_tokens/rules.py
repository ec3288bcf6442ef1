"""What each token op returns for meta tensors and tracing, and how masking is mapped."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.library import register_fake, register_vmap

from batchops._native import ops
from batchops._op_rules import Mapped, in_front, require_one_device


@register_fake(ops.mask_tokens.default)
def _mask_tokens(
    input_ids: Tensor,
    key: Tensor,
    mask_id: int,
    vocab_size: int,
    probability: float,
    protected_mask: Tensor | None = None,
    protected_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    require_one_device(
        input_ids=input_ids, key=key, protected_mask=protected_mask, protected_ids=protected_ids
    )
    inputs = input_ids.new_empty(input_ids.shape, dtype=torch.int64)
    return inputs, torch.empty_like(inputs)


@register_vmap(ops.mask_tokens.default)
def _mask_tokens_mapped(
    info: Any,
    mapped: Mapped,
    input_ids: Tensor,
    key: Tensor,
    mask_id: int,
    vocab_size: int,
    probability: float,
    mask: Tensor | None = None,
    ids: Tensor | None = None,
) -> tuple[tuple[Tensor, Tensor], tuple[int, int]]:
    size = info.batch_size
    input_ids, key = in_front(input_ids, mapped[0], size), in_front(key, mapped[1], size)
    if mask is not None:
        mask = in_front(mask, mapped[5], size)
    if ids is not None and mapped[6] is not None:  # the op takes one set of ids for all samples
        own_ids = ids.movedim(mapped[6], 0).reshape(size, 1, -1)
        is_own = (input_ids.reshape(size, -1, 1) == own_ids).any(2).view(input_ids.shape)
        mask, ids = is_own if mask is None else mask | is_own, None
    return ops.mask_tokens(input_ids, key, mask_id, vocab_size, probability, mask, ids), (0, 0)


def _lengths(sequences: list[Tensor]) -> list[int]:
    require_one_device(**{f"sample {number}": each for number, each in enumerate(sequences)})
    return [each.shape[0] for each in sequences]


@register_fake(ops.pad_batch.default)
def _pad_batch(
    sequences: list[Tensor], value: int, left: bool, multiple_of: int, max_length: int | None
) -> tuple[Tensor, Tensor]:
    longest = functools.reduce(torch.sym_max, _lengths(sequences))
    width = (longest + multiple_of - 1) // multiple_of * multiple_of
    shape = len(sequences), width if max_length is None else torch.sym_min(width, max_length)
    padded = sequences[0].new_empty(shape, dtype=torch.int64)
    return padded, torch.empty_like(padded, dtype=torch.bool)


@register_fake(ops.join_sequences.default)
def _join_sequences(sequences: list[Tensor], separator: int | None) -> Tensor:
    separators = 0 if separator is None else len(sequences)
    return sequences[0].new_empty(sum(_lengths(sequences)) + separators, dtype=torch.int64)
