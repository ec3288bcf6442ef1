"""A collate function for tokenized text."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.types import Device

from batchops._arguments import as_int, is_masked
from batchops._native import ops
from batchops._random import draw_key
from batchops._tokens.masking import as_probability
from batchops._tokens.samples import as_samples, gather_on_cpu, read_rows
from batchops._tokens.sequences import is_left
from batchops._tokens.stacking import Column, stack
from batchops._tokens.transfer import move_together


class Batch(dict[str, Tensor]):
    """A dict of tensors, which are also its attributes."""

    def to(self, device: Device, non_blocking: bool = False) -> "Batch":
        """Moves every field in one transfer, in place as transformers' batches do.

        A transfer to CUDA never blocks, whatever `non_blocking` says.
        """
        tensors = {field: value for field, value in self.items() if isinstance(value, Tensor)}
        self.update(zip(tensors, move_together(list(tensors.values()), device), strict=True))
        return self

    def copy(self) -> "Batch":
        return Batch(self)

    def __getattr__(self, field: str) -> Tensor:
        if field not in self:
            raise AttributeError(f"the batch has no field {field!r}")
        return self[field]


class Collator:
    """Pads tokenized samples into a batch: a `collate_fn`, or a Trainer's `data_collator`.

    Args:
        tokenizer: A transformers tokenizer, or anything with the same attributes.
        mlm_probability: Mask this share of the tokens, other than padding and special ones, and
            put the originals in `labels`.
        multiple_of: Round the width up to a multiple of this.
        device: Where to send the batch, in one transfer.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        mlm_probability: float | None = None,
        multiple_of: int | None = None,
        device: Device = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.mlm_probability = mlm_probability
        self.multiple_of = 1 if multiple_of is None else as_int(multiple_of, "multiple_of")
        self.device = None if device is None else torch.device(device)
        if self.multiple_of < 1:
            raise ValueError(f"multiple_of must be at least 1, but is {multiple_of}")
        self._token_id("pad")
        if mlm_probability is not None:
            self.mlm_probability = as_probability(mlm_probability, "mlm_probability")
            self._token_id("mask")

    def __call__(self, samples: Any) -> Batch:
        columns = _columns(samples)
        if self.mlm_probability is None:
            batch = self._pad(columns)
            for field in ("label", "label_ids"):
                if field in batch:
                    batch["labels"] = batch.pop(field)
        else:
            for unused in ("labels", "offset_mapping"):
                columns.pop(unused, None)
            batch = self._pad(columns)
            batch["input_ids"], batch["labels"] = self._mask(batch)
        return batch if self.device is None else batch.to(self.device)

    # The tokenizer is read at each call, because scripts often change it after making the collator.
    def _token_id(self, role: str) -> int:
        name = f"{role}_token_id"
        token_id = getattr(self.tokenizer, name, None)
        if token_id is None:
            raise ValueError(f"the tokenizer has no {role} token; set tokenizer.{role}_token")
        return as_int(token_id, name)

    def _pad(self, columns: dict[str, Column]) -> Batch:
        tokenizer = self.tokenizer
        left = is_left(getattr(tokenizer, "padding_side", "right"), "the tokenizer's padding_side")
        fillers = {
            "input_ids": self._token_id("pad"),
            "token_type_ids": getattr(tokenizer, "pad_token_type_id", 0),
            "attention_mask": 0,
            "special_tokens_mask": 1,
        }
        batch, masks = Batch(), {}
        for field, column in columns.items():
            column, _ = gather_on_cpu(column)
            is_square_mask = field == "attention_mask" and getattr(column[0], "ndim", 1) > 1
            if field not in fillers or is_square_mask:
                batch[field] = stack(column, field)
                continue
            options = fillers[field], left, self.multiple_of
            try:
                padded, masks[field] = read_rows(column, field, *options)
            except TypeError:
                if field == "input_ids":
                    raise
                column = tuple(map(_with_integer_flags, column))
                padded, masks[field] = read_rows(column, field, *options)
            batch[field] = torch.from_numpy(padded)
        is_token = masks.pop("input_ids")
        for field, mask in masks.items():
            _require_same_lengths(mask, is_token, field)
        wanted = getattr(tokenizer, "model_input_names", ["attention_mask"])
        if "attention_mask" in wanted and "attention_mask" not in batch:
            batch["attention_mask"] = torch.from_numpy(is_token.astype(np.int64))
        return batch

    def _mask(self, batch: Batch) -> tuple[Tensor, Tensor]:
        marked = batch.pop("special_tokens_mask", None)
        protected = None if marked is None else marked.bool()
        attended = batch.get("attention_mask")
        if attended is not None and attended.ndim == 2:  # samples may come padded with any id
            padding = torch.from_numpy(attended.numpy() == 0)  # NumPy compares faster
            protected = padding if protected is None else protected | padding
        special_ids = np.array([self._token_id("pad"), *self.tokenizer.all_special_ids], np.int64)
        return ops.mask_tokens.default(  # type: ignore[no-any-return]
            batch["input_ids"],
            draw_key(None, None, "cpu"),  # a DataLoader seeds this anew for each worker and epoch
            self._token_id("mask"),
            len(self.tokenizer),
            self.mlm_probability,
            protected,
            torch.from_numpy(special_ids),
        )


def _columns(samples: Any) -> dict[str, Column]:
    """Each field's value in every sample. A sample that is not a mapping is its own input_ids."""
    if isinstance(samples, Mapping):
        columns = {field: as_samples(column, field) for field, column in samples.items()}
        if len(set(map(len, columns.values()))) > 1:
            counts = {field: len(column) for field, column in columns.items()}
            raise ValueError(f"the fields must have equally many samples, but have {counts}")
    elif isinstance((samples := as_samples(samples, "samples"))[0], Mapping):
        try:
            columns = {field: tuple([each[field] for each in samples]) for field in samples[0]}
        except (LookupError, TypeError):
            _require_same_fields(samples)
            raise
        if len(set(map(len, samples))) > 1:
            _require_same_fields(samples)
    else:
        columns = {"input_ids": samples}
    if "input_ids" not in columns:
        raise ValueError(f"sample 0 has no field input_ids, only {list(columns)}; tokenize it")
    return columns


def _require_same_fields(samples: Column) -> None:
    for number, sample in enumerate(samples):
        if not isinstance(sample, Mapping):
            raise TypeError(f"sample {number} must be a dict, not {type(sample).__name__}")
        for field in (*samples[0], *sample):
            if (field in sample) != (field in samples[0]):
                lacks, has = (0, number) if field in sample else (number, 0)
                raise ValueError(f"sample {lacks} has no field {field}, but sample {has} does")


def _require_same_lengths(mask: Any, is_token: Any, field: str) -> None:
    if mask.shape != is_token.shape or mask.tobytes() != is_token.tobytes():
        lengths, expected = mask.sum(1), is_token.sum(1)
        number = (lengths != expected).argmax()
        raise ValueError(
            f"sample {number} of {field} has {lengths[number]} items, "
            f"but its input_ids has {expected[number]}"
        )


def _with_integer_flags(flags: Any) -> Any:
    """Masks are often floats, as from `torch.ones(n)`. The reader names whatever else is wrong."""
    if isinstance(flags, (Tensor, np.ndarray)) and not is_masked(flags):
        flags = flags.tolist()
    if not isinstance(flags, (list, tuple)):
        return flags
    kinds = float, np.floating, np.bool_
    return [int(flag) if isinstance(flag, kinds) and flag in (0, 1) else flag for flag in flags]
