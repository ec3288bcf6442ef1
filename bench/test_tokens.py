"""The shapes that the token functions are timed on."""

import pytest
import torch

from token_work import FORMS, Collate, Mask, Pack, Pad
from workload import Growth, draw_size

BATCH = 64, 30, 510


@pytest.mark.usual(
    *(
        Collate(form, *BATCH, masked)
        for masked in (True, False)
        for form in ("lists", "arrays", "tensors")
    ),
    *(work(form, *BATCH) for work in (Pad, Pack) for form in ("lists", "arrays", "tensors")),
    Mask((64, 512)),
    *(Growth(*(work("lists", n, 500, 500) for n in (20_000, 200_000))) for work in (Pad, Pack)),
    Growth(Mask((20_000, 500)), Mask((200_000, 500))),
)
def test_usual(measure):
    measure()


def ragged(rng, most_tokens=3_000_000):
    tokens = draw_size(rng, 16, most_tokens, rng.scale)
    count = draw_size(rng, 1, min(tokens // 8, 20_000))
    longest = tokens // count
    return rng.choice([*FORMS]), count, rng.randint(1, longest), longest


def pad_batch(rng):
    return Pad(*ragged(rng))


def pack_sequences(rng):
    return Pack(*ragged(rng))


def collator(rng):
    form, *sizes = ragged(rng, most_tokens=300_000)
    # transformers cannot mask uint16 ids.
    return Collate(form, *sizes, masked=form != "uint16" and rng.random() < 0.5)


def mask_tokens(rng):
    _, count, _, longest = ragged(rng)
    return Mask((count, longest), rng.choice([torch.int64, torch.int64, torch.int32]))


@pytest.mark.sweep(pad_batch, pack_sequences, collator, mask_tokens)
def test_sweep(measure):
    measure()
