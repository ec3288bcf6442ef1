"""Padding, masking and packing beside transformers, torch and NumPy."""

import functools
import itertools

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import batchops

CLS, SEP, MASK, VOCAB_SIZE, BLOCK = 101, 102, 103, 30522, 512
SPECIAL_IDS = [0, 100, CLS, SEP, MASK]
FORMS = {
    "lists": np.ndarray.tolist,
    "arrays": np.copy,
    "uint16": lambda ids: ids.astype(np.uint16),
    "tensors": torch.tensor,
}
BATCH, TINY, LONG, MANY = (64, 30, 510), (2, 5, 20), (8, 20_000, 130_000), (20_000, 3, 20)


@functools.cache
def tokenizer():
    transformers = pytest.importorskip("transformers")
    return transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")


@functools.lru_cache(1)
def sequences_of(form, count, shortest, longest):
    rng = np.random.default_rng(0)
    lengths = rng.integers(shortest, longest + 1, count)
    return [FORMS[form](rng.integers(1000, VOCAB_SIZE, length)) for length in lengths]


def collate(form, *shape, peer="DataCollatorWithPadding", **options):
    transformers = pytest.importorskip("transformers")
    samples = [
        {
            "input_ids": ids,
            "token_type_ids": FORMS[form](np.zeros(len(ids), int)),
            "attention_mask": FORMS[form](np.ones(len(ids), int)),
            **({} if options else {"label": 1}),
        }
        for ids in sequences_of(form, *shape)
    ]
    return {
        "batchops": functools.partial(batchops.Collator(tokenizer(), **options), samples),
        "transformers": functools.partial(getattr(transformers, peer)(tokenizer()), samples),
    }


def collate_masked(*shape):
    return collate(*shape, peer="DataCollatorForLanguageModeling", mlm_probability=0.15)


def pad(form, *shape):
    """The peers return no mask."""
    sequences = sequences_of(form, *shape)

    def assign_rows():
        padded = np.zeros((len(sequences), max(map(len, sequences))), np.int64)
        for row, ids in enumerate(sequences):
            padded[row, : len(ids)] = ids
        return torch.from_numpy(padded)

    peer = (lambda: pad_sequence(sequences, batch_first=True)) if form == "tensors" else assign_rows
    return {"batchops": lambda: batchops.pad_batch(sequences), "torch or NumPy": peer}


def pack(form, *shape):
    sequences = sequences_of(form, *shape)
    separator = FORMS[form](np.array([SEP]))

    def join():
        parts = [separator] * (2 * len(sequences))
        parts[::2] = sequences
        if form == "tensors":
            return torch.cat(parts).numpy()
        if form == "lists":
            return np.fromiter(itertools.chain.from_iterable(parts), np.int64, sum(map(len, parts)))
        return np.concatenate(parts, dtype=np.int64)

    def join_and_cut():
        joined = join()
        end = len(joined) // BLOCK * BLOCK
        return torch.from_numpy(joined[:end].reshape(-1, BLOCK)), torch.from_numpy(joined[end:])

    return {
        "batchops": lambda: batchops.pack_sequences(sequences, BLOCK, separator=SEP),
        "torch or NumPy": join_and_cut,
    }


def mask(*shape):
    ids, special = torch.randint(VOCAB_SIZE, shape), torch.tensor(SPECIAL_IDS)

    def in_torch():
        draw = torch.rand(shape).masked_fill_(torch.isin(ids, special), 1)
        inputs, replaced = ids.masked_fill(draw < 0.12, MASK), (draw >= 0.12) & (draw < 0.135)
        inputs[replaced] = torch.randint(VOCAB_SIZE, (int(replaced.sum()),))
        return inputs, ids.masked_fill(draw >= 0.15, -100)

    options = {"mask_id": MASK, "vocab_size": VOCAB_SIZE, "protected": special}
    return {"batchops": lambda: batchops.mask_tokens(ids, **options), "torch or NumPy": in_torch}


RAGGED = [(form, *shape) for form in FORMS for shape in (BATCH, TINY, LONG, MANY)]
SAMPLES = [("lists", *BATCH), ("lists", *TINY), ("arrays", *BATCH), ("tensors", *BATCH)]
WORKLOADS = [
    (collate_masked, "transformers", SAMPLES),
    (collate, "transformers", SAMPLES),
    (pad, "torch or NumPy", RAGGED),
    (pack, "torch or NumPy", RAGGED),
    (mask, "torch or NumPy", [(2, 16), (64, 512), (4096, 2048)]),
]


def label(work, shape):
    return " ".join([work.__name__, *map(str, shape)])


@pytest.mark.parametrize(
    ("work", "shape", "contender"),
    [
        pytest.param(work, shape, contender, id=f"{label(work, shape)}-{contender}")
        for work, peer, shapes in WORKLOADS
        for shape in shapes
        for contender in ("batchops", peer)
    ],
)
@pytest.mark.only_on("cpu")
def test_beside_peers(benchmark, device, work, shape, contender):
    benchmark.group = label(work, shape)
    call = work(*shape)[contender]
    call()
    benchmark(call)


@pytest.mark.parametrize("contender", ["batchops", "ten times the items"])
@pytest.mark.parametrize("work", ["pad_batch", "pack_sequences", "mask_tokens"])
@pytest.mark.only_on("cpu")
def test_ten_times_the_size(benchmark, device, work, contender):
    benchmark.group = f"growth of {work} to 10^8 tokens"
    sequences = sequences_of("lists", 1000, 500, 500) * (20 if contender == "batchops" else 200)
    if work == "mask_tokens":
        ids, _ = batchops.pad_batch(sequences)
        benchmark(batchops.mask_tokens, ids, mask_id=MASK, vocab_size=VOCAB_SIZE)
    else:
        benchmark(getattr(batchops, work), sequences, *[BLOCK] * (work == "pack_sequences"))
