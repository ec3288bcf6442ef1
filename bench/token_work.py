"""Padding, masking and packing beside transformers, torch and NumPy."""

import itertools
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import batchops
from workload import EAGER, Workload, compiled, describe, draw_key, interfaces, lazily

CLS, SEP, MASK, VOCAB_SIZE, BLOCK = 101, 102, 103, 30522, 512
SPECIAL_IDS = [0, 100, CLS, SEP, MASK]
FORMS = {
    "lists": np.ndarray.tolist,
    "arrays": np.copy,
    "uint16": lambda ids: ids.astype(np.uint16),
    "tensors": torch.tensor,
}
MOST_COMPILED = 100  # tracing takes a millisecond for each tensor


@cache
def tokenizer():
    transformers = pytest.importorskip("transformers")
    return transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")


@dataclass(eq=False)
class Ragged(Workload):
    form: str
    count: int
    shortest: int
    longest: int

    family = "tokens"

    def __str__(self):
        return f"{self.count} {self.form} of {self.shortest} to {self.longest}"

    @cached_property
    def sequences(self):
        rng = np.random.default_rng(0)
        lengths = rng.integers(self.shortest, self.longest + 1, min(self.count, 20_000))
        distinct = [FORMS[self.form](rng.integers(1000, VOCAB_SIZE, each)) for each in lengths]
        return list(itertools.islice(itertools.cycle(distinct), self.count))

    def ours(self, call, op):
        """Only tensors can be passed to an op."""
        is_traceable = self.form == "tensors" and self.count <= MOST_COMPILED
        return interfaces(call, op) if is_traceable else {EAGER: call}


class Pad(Ragged):
    """The peers return no mask."""

    function = "pad_batch"

    def assign_rows(self):
        padded = np.zeros((self.count, max(map(len, self.sequences))), np.int64)
        for row, ids in enumerate(self.sequences):
            padded[row, : len(ids)] = ids
        return torch.from_numpy(padded)

    def contenders(self):
        ours = self.ours(
            lambda: batchops.pad_batch(self.sequences),
            lambda: torch.ops.batchops.pad_batch(self.sequences, 0, False, 1, None),
        )
        if self.form == "tensors":
            return ours | {"pad_sequence": lambda: pad_sequence(self.sequences, batch_first=True)}
        return ours | {"NumPy": self.assign_rows}


class Pack(Ragged):
    function = "pack_sequences"

    @cached_property
    def separator(self):
        return FORMS[self.form](np.array([SEP]))

    def join(self):
        parts = [self.separator] * (2 * self.count)
        parts[::2] = self.sequences
        if self.form == "tensors":
            return torch.cat(parts).numpy()
        if self.form == "lists":
            return np.fromiter(itertools.chain.from_iterable(parts), np.int64, sum(map(len, parts)))
        return np.concatenate(parts, dtype=np.int64)

    def cut(self, joined):
        end = len(joined) // BLOCK * BLOCK
        return torch.from_numpy(joined[:end].reshape(-1, BLOCK)), torch.from_numpy(joined[end:])

    def contenders(self):
        return self.ours(
            lambda: batchops.pack_sequences(self.sequences, BLOCK, separator=SEP),
            lambda: self.cut(torch.ops.batchops.join_sequences(self.sequences, SEP).numpy()),
        ) | {"torch.cat" if self.form == "tensors" else "NumPy": lambda: self.cut(self.join())}


@dataclass(eq=False)
class Collate(Ragged):
    masked: bool = False

    function = "Collator"

    def __str__(self):
        return super().__str__() + " masked" * self.masked

    @cached_property
    def samples(self):
        return [
            {
                "input_ids": ids,
                "token_type_ids": FORMS[self.form](np.zeros(len(ids), int)),
                "attention_mask": FORMS[self.form](np.ones(len(ids), int)),
                **({} if self.masked else {"label": 1}),
            }
            for ids in self.sequences
        ]

    def with_batchops(self):
        collator = batchops.Collator(tokenizer(), mlm_probability=0.15 if self.masked else None)
        return partial(collator, self.samples)

    def with_transformers(self):
        name = "DataCollatorForLanguageModeling" if self.masked else "DataCollatorWithPadding"
        return partial(
            getattr(pytest.importorskip("transformers"), name)(tokenizer()), self.samples
        )

    def contenders(self):
        return {EAGER: lazily(self.with_batchops), "transformers": lazily(self.with_transformers)}


@dataclass(eq=False)
class Mask(Workload):
    shape: tuple
    dtype: torch.dtype = torch.int64

    family, function = "tokens", "mask_tokens"

    def __str__(self):
        return describe("x".join(map(str, self.shape)), self.dtype)

    @cached_property
    def ids(self):
        return torch.randint(VOCAB_SIZE, self.shape, dtype=self.dtype)

    @cached_property
    def special(self):
        return torch.tensor(SPECIAL_IDS)

    def in_torch(self):
        ids = self.ids.long()
        draw = torch.rand(self.shape).masked_fill_(torch.isin(ids, self.special), 1)
        inputs, replaced = ids.masked_fill(draw < 0.12, MASK), (draw >= 0.12) & (draw < 0.135)
        inputs[replaced] = torch.randint(VOCAB_SIZE, (int(replaced.sum()),))
        return inputs, ids.masked_fill(draw >= 0.15, -100)

    def without_branches(self):
        ids, random_ids = self.ids.long(), torch.randint(VOCAB_SIZE, self.shape)
        draw = torch.rand(self.shape).masked_fill_(torch.isin(ids, self.special), 1)
        inputs = random_ids.where(draw < 0.135, ids).masked_fill(draw < 0.12, MASK)
        return inputs, ids.masked_fill(draw >= 0.15, -100)

    def contenders(self):
        return interfaces(
            lambda: batchops.mask_tokens(
                self.ids, mask_id=MASK, vocab_size=VOCAB_SIZE, protected=self.special
            ),
            lambda: torch.ops.batchops.mask_tokens(
                self.ids, draw_key(), MASK, VOCAB_SIZE, 0.15, None, self.special
            ),
        ) | {"torch": self.in_torch, "compiled torch": lazily(compiled, self.without_branches)}
