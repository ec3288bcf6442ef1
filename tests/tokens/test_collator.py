import json
import pickle

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import batchops
from ranks import run_on_ranks

transformers = pytest.importorskip("transformers")
tiny_bert = pytest.importorskip("tiny_bert")


@pytest.fixture
def tokenizer():
    return tiny_bert.make_tokenizer()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("multiple_of", [None, 16])
@pytest.mark.parametrize("form", [lambda value: value, np.array, torch.tensor])
@pytest.mark.parametrize(
    ("options", "extra"),
    [
        ({}, {"label": 2}),
        ({"return_attention_mask": False}, {"label": 0.25, "index": 7}),
        ({"return_special_tokens_mask": True}, {"label_ids": [0.0, 1.0]}),
        ({"return_token_type_ids": False, "padding": "max_length", "max_length": 70}, {}),
    ],
)
def test_gives_the_batch_of_transformers(tokenizer, side, multiple_of, form, options, extra):
    collator = batchops.Collator(tokenizer, multiple_of=multiple_of)
    tokenizer.padding_side = side
    samples = [
        {field: form(value) for field, value in {**sample, **extra}.items()}
        for sample in tiny_bert.make_samples(tokenizer, 5, **options)
    ]
    peer = transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=multiple_of)
    expected = dict(peer(samples))
    torch.testing.assert_close(dict(collator(samples)), expected, rtol=0, atol=0)
    columns = {field: [sample[field] for sample in samples] for field in samples[0]}
    torch.testing.assert_close(dict(collator(columns)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("marked", [False, True])
def test_masks_what_transformers_would(tokenizer, marked):
    samples = tiny_bert.make_samples(tokenizer, 9, return_special_tokens_mask=marked)
    if marked:
        samples[0]["special_tokens_mask"][1] = 1
    got = batchops.Collator(tokenizer, mlm_probability=1)(samples)
    expected = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=1)(samples)
    assert got.keys() == expected.keys()
    assert all(torch.equal(got[field], expected[field]) for field in got.keys() - {"input_ids"})
    chosen = got.labels != -100
    assert torch.equal(got.input_ids[~chosen], expected.input_ids[~chosen])
    assert 0.7 < (got.input_ids[chosen] == tokenizer.mask_token_id).float().mean() < 0.9


def test_padding_with_another_id_is_never_chosen(tokenizer):
    samples = [{"input_ids": [7, 8, 9], "attention_mask": [1, 1, 0]}]
    batch = batchops.Collator(tokenizer, mlm_probability=1)(samples)
    assert batch.copy().labels.tolist() == [[7, 8, -100]]


@pytest.mark.parametrize(
    "ones", [torch.ones, np.ones, lambda n: [1.0] * n, lambda n: [np.True_] * n]
)
def test_a_mask_need_not_hold_ints(tokenizer, ones):
    samples = [{"input_ids": [7] * n, "attention_mask": ones(n)} for n in (2, 1)]
    assert batchops.Collator(tokenizer)(samples).attention_mask.tolist() == [[1, 1], [1, 0]]


def test_a_square_attention_mask_is_stacked(tokenizer):
    samples = [{"input_ids": [7, 8], "attention_mask": torch.ones(1, 2, 2).tril()}] * 3
    batch = batchops.Collator(tokenizer)(samples)
    assert batch.attention_mask.tolist() == [[[[1, 0], [1, 1]]]] * 3


@pytest.mark.parametrize("form", [np.uint64, np.int64, lambda value: np.array(value, object)])
def test_large_integers_stay_exact(tokenizer, form):
    values = [np.array(2**62 + 1, np.uint64), form(2**62 + 3), form(5)]
    for column in (values, values[1:]):
        batch = batchops.Collator(tokenizer)([{"input_ids": [7], "id": id} for id in column])
        assert batch.id.tolist() == list(map(int, column))


def test_bare_sequences_are_input_ids(tokenizer):
    batch = batchops.Collator(tokenizer)([[7, 8], torch.tensor([9])])
    assert batch.input_ids.tolist() == [[7, 8], [9, 2]]
    assert batch.attention_mask.tolist() == [[1, 1], [1, 0]]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("persistent", [False, True])
def test_each_worker_and_epoch_masks_differently(tokenizer, persistent):
    collator = pickle.loads(pickle.dumps(batchops.Collator(tokenizer, mlm_probability=0.5)))

    def two_epochs():
        torch.manual_seed(0)
        options = {"num_workers": 2, "persistent_workers": persistent}
        loader = DataLoader([[9] * 200] * 4, collate_fn=collator, **options)
        return [tuple(batch.labels[0].tolist()) for _ in range(2) for batch in loader]

    masks = two_epochs()
    assert len(set(masks)) == 8 and masks == two_epochs()


def test_a_batch_takes_one_transfer(tokenizer):
    transfers = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if getattr(result, "is_meta", False) and any(getattr(x, "is_cpu", 0) for x in args):
                transfers.append(op)
            return result

    samples = [{**sample, "weight": 0.5} for sample in tiny_bert.make_samples(tokenizer, 3)]
    with Watch():
        batch = batchops.Collator(tokenizer, mlm_probability=0.15, device="meta")(samples)
    assert len(transfers) == 1 and len(batch) == 5 and all(x.is_meta for x in batch.values())


GOOD = {"input_ids": [5, 6], "attention_mask": [1, 1], "label": 1}


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "the batch is empty"),
        ([{"text": "hello"}], "sample 0 has no field input_ids"),
        (["hello"], "sample 0 of input_ids: it must be a sequence of token ids, not str"),
        ([GOOD, None], "sample 1 must be a dict"),
        ([GOOD, {"input_ids": [5], "label": 1}], "sample 1 has no field attention_mask"),
        ([GOOD, {**GOOD, "weight": 1}], "sample 0 has no field weight, but sample 1"),
        ([GOOD, {**GOOD, "input_ids": [5, "6"]}], "sample 1 of input_ids: item 1 must be an int"),
        ([GOOD, {**GOOD, "input_ids": [2**64, 6]}], "sample 1 of input_ids: item 0 does not fit"),
        ([GOOD, {**GOOD, "attention_mask": [1, None]}], "sample 1 of attention_mask: item 1"),
        ([GOOD, {**GOOD, "attention_mask": [1]}], "sample 1 of attention_mask has 1 items"),
        ([GOOD, {**GOOD, "attention_mask": [1, 0.5]}], "sample 1 of attention_mask: item 1"),
        ([{**GOOD, "id": np.uint64(id)} for id in (1, 2**63)], "sample 1 of id"),
        *[([GOOD, {**GOOD, "label": bad}], "sample 1 of label") for bad in ("a", None, 2**64, [1])],
    ],
)
def test_a_bad_sample_is_named(tokenizer, samples, message):
    with pytest.raises((TypeError, ValueError), match=message):
        batchops.Collator(tokenizer)(samples)


def test_bad_settings(tokenizer):
    for name, value in [("mlm_probability", 15), ("mlm_probability", False), ("multiple_of", 0)]:
        with pytest.raises((TypeError, ValueError), match=name):
            batchops.Collator(tokenizer, **{name: value})
    for role in ("mask", "pad"):
        setattr(tokenizer, f"{role}_token", None)
        with pytest.raises(ValueError, match=f"the tokenizer has no {role} token"):
            batchops.Collator(tokenizer, mlm_probability=0.15)


def test_masked_training_on_three_ranks(tmp_path):
    run_on_ranks(3, tiny_bert.__file__, tmp_path)
    first, *others = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(3))
    assert others == [first, first] and first["losses"][-1] < 0.8 * first["losses"][0]
