"""BERT's masking of tokens."""

import numbers
from collections.abc import Callable, Set
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from batchops._arguments import TensorLike, as_indices, as_int
from batchops._native import ops
from batchops._random import draw_key
from batchops._tokens.samples import gather_on_cpu, read_rows

_mask_tokens: Callable[..., tuple[Tensor, Tensor]] = ops.mask_tokens.default


def mask_tokens(
    input_ids: TensorLike,
    *,
    mask_id: int,
    vocab_size: int,
    probability: float = 0.15,
    protected: TensorLike | Set[int] | None = None,
    generator: torch.Generator | None = None,
    seed: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The inputs and labels of a masked language model, both int64 and shaped like `input_ids`.

    Of the tokens chosen, 80% become `mask_id`, 10% become a random id and 10% stay. Labels hold
    the original ids there, and -100 elsewhere.

    Args:
        input_ids: Token ids of any shape.
        mask_id: The id of the mask token.
        vocab_size: Random ids are below this.
        probability: The chance that a token is chosen.
        protected: What is never chosen: a list of token ids, or a mask that broadcasts to
            `input_ids`. A mask is bool, or has two or more dims.
        generator: Where to draw the seed from. By default, torch's global generator.
        seed: A 64-bit integer to use in place of a generator.
    """
    input_ids = _as_ids(input_ids)
    mask_id, vocab_size = as_int(mask_id, "mask_id"), as_int(vocab_size, "vocab_size")
    probability = as_probability(probability, "probability")
    protection = () if protected is None else _mask_and_ids(protected, input_ids)
    key = draw_key(generator, seed, input_ids.device)
    return _mask_tokens(input_ids, key, mask_id, vocab_size, probability, *protection)


def as_probability(value: Any, name: str) -> float:
    is_number = type(value) is float or isinstance(value, (numbers.Real, torch.SymFloat))
    if not is_number or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not 0 <= value <= 1:  # type: ignore[operator]
        raise ValueError(f"{name} must be between 0 and 1, but is {value}")
    return float(value)


def _as_ids(input_ids: Any) -> Tensor:
    """Lists go through the native reader, which is faster than torch's and names a bad item."""
    if not isinstance(input_ids, (list, tuple)) or not input_ids or is_compiling():
        return as_indices(input_ids, "input_ids")
    rank = _rank(input_ids)
    if rank > 2:
        return as_indices(input_ids, "input_ids")
    rows, origin = gather_on_cpu(tuple(input_ids) if rank == 2 else (input_ids,))
    ids, is_token = read_rows(rows, "input_ids")
    if not is_token.all():
        lengths = is_token.sum(1)
        number = (lengths != lengths[0]).argmax()
        raise ValueError(
            f"sample {number} of input_ids has {lengths[number]} tokens, but sample 0 has "
            f"{lengths[0]}; pad them with pad_batch"
        )
    return torch.from_numpy(ids if rank == 2 else ids[0]).to(origin)


def _rank(nested: Any) -> int:
    if isinstance(nested, (list, tuple, range)):
        return 1 + _rank(nested[0]) if nested else 1
    return nested.ndim if isinstance(nested, (Tensor, np.ndarray)) else 0


def _mask_and_ids(protected: Any, input_ids: Tensor) -> tuple[Tensor | None, Tensor | None]:
    if isinstance(protected, (set, frozenset)):
        protected = list(protected)
    given = as_indices(protected, "protected", input_ids.device)
    if given.dtype is not torch.bool and given.ndim < 2:
        if _looks_like_a_mask(given, input_ids):
            raise ValueError(
                "protected has one dim, so it would be read as token ids, but it holds a 0 or 1 "
                "for each position; pass a mask as bool"
            )
        return None, given
    if given.shape != input_ids.shape:
        sizes = zip(given.shape[::-1], input_ids.shape[::-1], strict=False)
        if given.ndim > input_ids.ndim or any(ours not in (1, size) for ours, size in sizes):
            raise ValueError(
                f"protected has shape {list(given.shape)}, which does not broadcast to that of "
                f"input_ids, {list(input_ids.shape)}"
            )
        given = given.expand(input_ids.shape)
    return given.bool(), None


def _looks_like_a_mask(given: Tensor, input_ids: Tensor) -> bool:
    """A tokenizer's `special_tokens_mask` for one sequence is a list of integers too."""
    if is_compiling() or given.shape != input_ids.shape[-1:]:
        return False
    if given.is_meta or torch._C._are_functorch_transforms_active():
        return False  # its values are out of reach
    values = set(given.tolist())
    return values <= {0, 1} and len(values) < given.numel()  # a list of ids has no repeats
