import masking_reference
import numpy as np
import pytest
import torch

import batchops
from emulator import emulate

BERT = {"mask_id": 103, "vocab_size": 30522}
KNOWN_ANSWER = (
    [10, 103, 3209, 13, 14, 103, 103, 103, 103, 19, 103, 21, 22, 103, 1678, 12871],
    [-100, 11, 12, -100, -100, 15, 16, 17, 18, -100, 20, -100, -100, 23, 24, 25],
)
op = torch.ops.batchops.mask_tokens.default


def masked(ids, probability=0.5, seed=1, **options):
    results = batchops.mask_tokens(ids, probability=probability, seed=seed, **BERT, **options)
    return torch.stack(results).cpu()


def test_the_known_answer(back_end):
    assert masking_reference.mask(range(10, 26), 0, 103, 30522, 0.75) == KNOWN_ANSWER
    assert tuple(masked(torch.arange(10, 26), 0.75, seed=0).tolist()) == KNOWN_ANSWER


@pytest.mark.parametrize("shape", [(), (0, 4), (1,), (63,), (5, 13), (256,), (257,), (3, 7, 53)])
def test_follows_the_specification(back_end, rng, shape):
    ids = torch.randint(2**40, shape)
    for probability, vocab_size in [(0, 9), (0.15, 30522), (0.6, 1), (1, 2**32)]:
        seed = rng.randrange(-(2**63), 2**64)
        options = {"seed": seed, "mask_id": 7, "vocab_size": vocab_size, "probability": probability}
        got = batchops.mask_tokens(ids, **options)
        assert all(each.shape == shape and each.dtype == torch.int64 for each in got)
        expected = masking_reference.mask(ids.flatten().tolist(), **options)
        assert tuple(each.flatten().tolist() for each in got) == expected


def test_a_batch_split_between_threads(back_end):
    ids = torch.randint(30522, (70_001,))
    inputs, labels = masked(ids)
    for i in range(0, len(ids), 97):
        word = masking_reference.block(1, 2**32 - 2, i // 256 * 64 + i % 64)[i % 256 // 64]
        assert (labels[i] != -100) == (word < 2**31)
    assert torch.equal(torch.where(labels == -100, inputs, labels), ids.cpu())


@pytest.mark.emulated_cuda
def test_threads_loop_over_more_work_than_the_largest_grid():
    ids = torch.arange(17_000)  # with a key each, every token takes a group of 64 threads
    expected = op(ids, ids, 103, 30522, 0.5)
    with emulate("cuda") as launches:
        torch.testing.assert_close(op(ids, ids, 103, 30522, 0.5), expected)
    assert launches == ["masking"]


def test_the_form_of_the_ids_changes_nothing(back_end):
    ids = torch.randint(100, (9, 70))
    before, expected = ids.clone(), masked(ids)
    forms = [ids.T.contiguous().T, ids.repeat_interleave(2, 1)[:, ::2], ids.tolist()]
    forms += [ids.to(dtype) for dtype in (torch.int8, torch.uint8, torch.int16, torch.int32)]
    forms += [ids.cpu().numpy().astype(dtype) for dtype in ("u2", ">i4")]
    assert all(torch.equal(masked(form), expected) for form in forms)
    assert torch.equal(ids, before)


def test_protected_tokens_are_spared_and_the_rest_are_unaffected(back_end):
    ids = torch.randint(12, (7, 90)) + 2**14 * torch.randint(2, (7, 90))
    spared = (ids == 3) | (ids == 0) | (ids == 2**14 + 9)
    untouched = torch.stack([ids, torch.full_like(ids, -100)]).cpu()
    for protected, where in [
        ([2**14 + 9, 3, 0, 3], spared),
        ({0, 3, 2**14 + 9}, spared),
        (torch.tensor([0, 3, 2**14 + 9], dtype=torch.int32), spared),
        (3, ids == 3),
        ([], ids < 0),
        (spared, spared),
        (spared.long(), spared),
        (spared.cpu().numpy(), spared),
        (spared[0], spared[0]),
        (spared[:, :1], spared[:, :1]),
    ]:
        expected = torch.where(where.cpu(), untouched, masked(ids))
        assert torch.equal(masked(ids, protected=protected), expected)


def test_the_shares_are_bert_s():
    count, vocab_size = 2_000_000, 50
    inputs, labels = batchops.mask_tokens(
        torch.full((count,), 99), mask_id=77, vocab_size=vocab_size, seed=0
    )
    chosen = labels == 99
    shares = [(chosen, 0.15), (inputs == 77, 0.12), (chosen & (inputs == 99), 0.015)]
    shares += [(inputs == token, 0.015 / vocab_size) for token in range(vocab_size)]
    shares += [(chosen & chosen.roll(lag), 0.15**2) for lag in (1, 64, 256)]
    for event, share in shares:
        assert abs(event.sum() - count * share) < 5 * (count * share) ** 0.5


def test_generators_decide_the_draw():
    ids = torch.arange(500)
    first, second = masked(ids, seed=None), masked(ids, seed=None)
    assert not torch.equal(first, second)
    assert torch.equal(masked(ids, seed=None, generator=torch.Generator().manual_seed(0)), first)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input_ids": torch.ones(3)}, ValueError, "input_ids must be of an integer type"),
        ({"input_ids": [1, None]}, TypeError, "input_ids"),
        ({"mask_id": None}, TypeError, "mask_id"),
        ({"mask_id": -1}, ValueError, "mask_id"),
        ({"vocab_size": 0}, ValueError, "vocab_size"),
        ({"vocab_size": 2**32 + 1}, ValueError, "vocab_size"),
        ({"probability": 15}, ValueError, "probability"),
        ({"probability": float("nan")}, ValueError, "probability"),
        ({"probability": "0.1"}, TypeError, "probability"),
        ({"protected": np.ones((3, 4), bool)}, ValueError, "protected .* does not broadcast"),
        ({"protected": [0.5]}, ValueError, "protected must be of an integer type"),
        ({"protected": ["[CLS]"]}, TypeError, "protected"),
        ({"protected": [1, 0, 0, 1]}, ValueError, "pass a mask as bool"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        batchops.mask_tokens(**{"input_ids": torch.ones(2, 4, dtype=int), **BERT, **change})


def test_bad_input_to_the_op():
    ids, key = torch.ones(2, 4, dtype=int), torch.tensor(1)
    for arguments, message in [
        ((key.repeat(3), 1, 9, 0.5), "key must be one integer"),
        ((key, 1, 9, -0.5), "probability"),
        ((key, 1, 9, 0.5, ids), "must be a bool tensor"),
        ((key, 1, 9, 0.5, ids[0].bool()), "must have the shape of input_ids"),
        ((key, 1, 9, 0.5, None, ids.to("meta")), "one device"),
    ]:
        with pytest.raises(ValueError, match=message):
            op(ids, *arguments)


def test_opcheck():
    ids, key = torch.randint(9, (5, 7), dtype=torch.int32).T, torch.tensor(4)
    torch.library.opcheck(op, (ids, key, 3, 9, 0.5))
    torch.library.opcheck(op, (ids, key, 3, 9, 0.5, ids > 5, torch.tensor([1])))


def test_compiles_whole_and_draws_afresh():
    def thrice(ids):
        options = {**BERT, "probability": 0.5, "protected": [0, 2]}
        return [batchops.mask_tokens(ids, seed=seed, **options)[1] for seed in (1, None, None)]

    compiled = torch.compile(thrice, fullgraph=True, dynamic=True, backend="aot_eager")
    for ids in (torch.randint(9, (4, 50)), torch.randint(9, (3, 70))):
        seeded, first, second = compiled(ids)
        assert torch.equal(seeded, thrice(ids)[0]) and not torch.equal(first, second)


def test_vmap(back_end):
    ids, keys = torch.randint(9, (300, 3)), torch.tensor([4, 5, 6])
    mask, own_ids = torch.rand(3, 300) < 0.3, torch.tensor([[0, 1], [2, 3], [4, 4]])

    def call(ids, key, mask, own_ids):
        return torch.stack(op(ids, key, 103, 30522, 0.5, mask, own_ids))

    expected = torch.stack(list(map(call, ids.T, keys, mask, own_ids)))
    assert torch.equal(torch.vmap(call, (1, 0, 0, 0))(ids, keys, mask, own_ids), expected)
    for randomness in ("same", "different"):
        draw = torch.vmap(lambda x: batchops.mask_tokens(x, **BERT)[1], randomness=randomness)
        first, second = draw(ids[:, 0].expand(2, -1))
        assert torch.equal(first, second) == (randomness == "same")


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor])
def test_a_list_of_rows_is_masked_as_a_tensor_is(form):
    ids, options = torch.arange(60).view(3, 20), {"mask_id": 1, "vocab_size": 99, "seed": 0}
    got = batchops.mask_tokens([form(row) for row in ids.tolist()], **options)
    torch.testing.assert_close(got, batchops.mask_tokens(ids, **options))


@pytest.mark.parametrize(
    "ids",
    [
        *[[[1, 2], row] for row in ([3, None], [3, "a"], [3, 2**63], [3], None)],
        np.array([[1, 2], [3, 2**63]], np.uint64),
    ],
)
def test_a_bad_sample_is_named(ids):
    with pytest.raises((TypeError, ValueError), match="sample 1 of input_ids"):
        batchops.mask_tokens(ids, mask_id=1, vocab_size=9)


def test_the_special_tokens_mask_of_an_empty_text_is_not_read_as_ids():
    with pytest.raises(ValueError, match="pass a mask as bool"):
        batchops.mask_tokens([101, 102], mask_id=103, vocab_size=999, protected=[1, 1])
