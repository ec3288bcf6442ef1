"""Format 1 of the stream. A failure here means that saved seeds no longer undo saved shuffles."""

import json
from pathlib import Path

import pytest
import stream_reference as reference
import torch
from stream_reference import summary

from batchops import randperm_batched, shuffle_, shuffle_weights_

ANSWERS = json.loads(Path(__file__).with_name("known_answers.json").read_text())
pytestmark = pytest.mark.usefixtures("back_end")


def stored(answer):
    return {"head": answer["head"], "sha256": answer["sha256"]}


def test_reference_philox_gives_the_published_answer():
    assert reference.philox((0, 0), (0, 0, 0, 0)) == (
        0x6627E8D5,
        0xE169C58D,
        0xBC57AC4C,
        0x9B00DBD8,
    )


@pytest.mark.parametrize("answer", ANSWERS["rows"], ids=lambda a: f"n={a['n']}")
def test_rows(answer):
    seed, row, n, k = (answer[field] for field in ("seed", "row", "n", "k"))
    assert summary(reference.permutation(seed, row, n, k)) == stored(answer)
    for batch in (1, 70):
        rows = randperm_batched(batch, n, k=k, row_offset=row, seed=seed)
        assert summary(rows[0].tolist()) == stored(answer)
    if k == n and row < 100:
        shuffled = shuffle_(torch.arange(n).repeat(row + 1, 1), 1, per=0, seed=seed)
        assert summary(shuffled[row].tolist()) == stored(answer)


@pytest.mark.parametrize("answer", ANSWERS["weights"], ids=lambda a: a["name"])
def test_weights(answer):
    weight = torch.arange(torch.Size(answer["shape"]).numel()).view(answer["shape"])
    shuffle_weights_({answer["name"]: weight}, seed=answer["seed"], **answer["modes"])
    assert summary(weight.flatten().tolist()) == stored(answer)
