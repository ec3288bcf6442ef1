import array
import io
import sys

import numpy as np
import pytest
import torch

import batchops
from batchops._tokens import transfer

FORMS = {
    "list": list,
    "tuple": tuple,
    "NumPy scalars": lambda ids: list(np.array(ids)),
    "array.array": lambda ids: array.array("i", ids),
    "array": np.array,
    "reversed array": lambda ids: np.array(ids[::-1], np.int32)[::-1],
    "unaligned array": lambda ids: np.array([(0, i) for i in ids], "i1,i8")["f1"],
    **{kind: lambda ids, kind=kind: np.array(ids, kind) for kind in ("i1", "u2", "u8", ">i4", "O")},
    "tensor": torch.tensor,
    "int16 tensor": lambda ids: torch.tensor(ids, dtype=torch.int16),
    "strided tensor": lambda ids: torch.tensor(ids).repeat_interleave(2)[::2],
    "mixed": lambda ids: (list, np.array, torch.tensor)[len(ids) % 3](ids),
}


def random_sequences(rng, count, longest):
    return [rng.choices((0, 1, 1, 77, 127), k=rng.randint(0, longest)) for _ in range(count)]


def padded_in_python(sequences, width, value, side):
    gaps = [[value] * (width - len(ids)) for ids in sequences]
    pairs = zip(sequences, gaps, strict=True)
    return [gap + ids if side == "left" else ids + gap for ids, gap in pairs]


@pytest.mark.kernels
@pytest.mark.parametrize("form", FORMS)
def test_padding(rng, form):
    for _ in range(40):
        sequences = random_sequences(rng, rng.randint(1, 6), rng.choice((0, 3, 80)))
        value, side = rng.choice((0, -100, 2**40)), rng.choice(("left", "right"))
        multiple = rng.choice((None, 1, 8))
        padded, mask = batchops.pad_batch(
            map(FORMS[form], sequences), value=value, side=side, multiple_of=multiple
        )
        width = max(map(len, sequences))
        width += -width % (multiple or 1)
        assert (padded.dtype, mask.dtype) == (torch.int64, torch.bool)
        assert padded.tolist() == padded_in_python(sequences, width, value, side)
        ones = [[True] * len(ids) for ids in sequences]
        assert mask.tolist() == padded_in_python(ones, width, False, side)


@pytest.mark.kernels
@pytest.mark.parametrize("form", FORMS)
def test_packing_in_chunks_loses_nothing(rng, form):
    for _ in range(20):
        size, separator = rng.choice((1, 7, 500)), rng.choice((None, 0, 102))
        expected, got, leftover = [], [], None
        for _ in range(3):
            sequences = random_sequences(rng, rng.randint(1, 6), 40)
            for ids in sequences:
                expected += ids if separator is None else [*ids, separator]
            blocks, leftover = batchops.pack_sequences(
                map(FORMS[form], sequences), size, separator=separator, leftover=leftover
            )
            assert blocks.shape[1] == size > len(leftover)
            assert blocks.dtype == leftover.dtype == torch.int64
            got += blocks.flatten().tolist()
        assert got + leftover.tolist() == expected


def test_tensors_on_each_back_end_agree_with_lists(back_end, rng):
    sequences = [[], *random_sequences(rng, 60, 6000), [], []]
    tensors = [torch.tensor(ids, dtype=torch.int64) for ids in sequences]
    for call in (batchops.pad_batch, lambda each: batchops.pack_sequences(each, 999, separator=5)):
        for got, expected in zip(call(tensors), call(sequences), strict=True):
            assert got.device == tensors[0].device and torch.equal(got.cpu(), expected)


@pytest.mark.parametrize("form", [list, torch.tensor])
def test_max_length_is_a_limit(form):
    sequences = [form([1]), form([-(2**63), 2**63 - 1, 0])]
    assert batchops.pad_batch(sequences, max_length=9)[0][1].tolist() == [-(2**63), 2**63 - 1, 0]
    assert batchops.pad_batch(sequences, max_length=6, multiple_of=8)[0].shape == (2, 6)
    with pytest.raises(ValueError, match="sample 1 of sequences has 3 tokens, but max_length is 2"):
        batchops.pad_batch(sequences, max_length=2)
    with pytest.raises(ValueError, match="too large to allocate; check multiple_of"):
        batchops.pad_batch(sequences, multiple_of=2**63 - 1)


@pytest.mark.parametrize("call", [batchops.pad_batch, lambda x: batchops.pack_sequences(x, 2)])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([1, "a"], "item 1 must be an integer, not str"),
        ([None], "item 0 must be an integer, not NoneType"),
        ([1, 2.0], "item 1 must be an integer, not float"),
        ([[1]], "item 0 must be an integer, not list"),
        ([1, 2**63], "item 1 does not fit in int64"),
        ([np.uint64(2**63)], "item 0 does not fit in int64"),
        (np.array([1, 2**63], np.uint64), "item 1 does not fit in int64"),
        (torch.tensor([1, 2**63], dtype=torch.uint64), "item 1 does not fit in int64"),
        (np.ones(2), "item 0 must be an integer, not float"),
        (torch.ones(2), "it must be of an integer type"),
        (np.ones((1, 2), int), r"it must have one dim, but has shape \[1, 2\]"),
        (torch.ones(1, 2, dtype=int), r"it must have one dim, but has shape \[1, 2\]"),
        *[(bad, "it must be a sequence of token ids") for bad in ("text", None, 5, {1: 2}, {1})],
    ],
)
@pytest.mark.kernels
def test_a_bad_sample_is_named(call, bad, message):
    with pytest.raises((TypeError, ValueError), match=f"sample 1 of sequences: {message}"):
        call([torch.tensor([1]), bad])


def test_bad_arguments():
    for call, message in [
        (lambda: batchops.pad_batch([]), "the batch is empty"),
        (lambda: batchops.pack_sequences([], 4), "the batch is empty"),
        (lambda: torch.ops.batchops.pad_batch([torch.ones(0)], 0, False, 0, None), "multiple_of"),
        (lambda: batchops.pad_batch({"input_ids": [[1]]}), "sequences must be a list"),
        (lambda: batchops.pad_batch([[1]], side="top"), "side"),
        (lambda: batchops.pad_batch([[1]], value=None), "value"),
        (lambda: batchops.pad_batch([[1]], multiple_of=0), "multiple_of"),
        (lambda: batchops.pad_batch([[1]], max_length=-1), "max_length"),
        (lambda: batchops.pack_sequences([[1]], 0), "block_size"),
        (lambda: batchops.pack_sequences([[1]], 2, separator="[SEP]"), "separator"),
        (lambda: batchops.pack_sequences([[1]], 2, leftover=["a"]), "leftover"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


class Meddler:
    def __init__(self, action):
        self.action = action

    def __index__(self):
        self.action()
        return 7


@pytest.mark.parametrize(
    "action",
    [
        lambda batch: batch[0].clear(),
        lambda batch: batch[0].extend(range(10_000)),
        lambda batch: batch[1].clear(),
        lambda batch: batch[2].resize(1, refcheck=False),
    ],
)
@pytest.mark.kernels
def test_a_sequence_that_changes_while_read_is_refused(action):
    batch = [[Meddler(lambda: action(batch)), *range(1000, 1100)], [1000, 2000], np.arange(999)]
    with pytest.raises(ValueError, match="changed while it was read"):
        batchops.pad_batch(batch)


@pytest.mark.kernels
def test_the_batch_may_be_emptied_while_read():
    batch = [[Meddler(lambda: batch.clear()), 1000], list(range(2000, 2002))]
    assert batchops.pad_batch(batch)[0].tolist() == [[7, 1000], [2000, 2001]]


def test_failing_calls_keep_no_references():
    item = np.float32(1)
    sequences = [np.arange(3), range(3), [np.int8(1), item]]
    before = [sys.getrefcount(each) for each in (item, *sequences)]
    for _ in range(10):
        with pytest.raises(TypeError):
            batchops.pad_batch(sequences)
    assert [sys.getrefcount(each) for each in (item, *sequences)] == before


def test_the_ops_trace():
    sequences = [torch.arange(3), torch.arange(9, dtype=torch.int32)]
    torch.library.opcheck(torch.ops.batchops.pad_batch.default, (sequences, 1, True, 4, 10))
    torch.library.opcheck(torch.ops.batchops.join_sequences.default, (sequences, 5))

    def both(sequences):
        return batchops.pad_batch(sequences, multiple_of=4), batchops.pack_sequences(sequences, 5)

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(sequences), both(sequences))


def test_tensors_survive_sharing_a_buffer():
    tensors = [torch.rand(3) < 0.5, torch.rand(2, 5).T, torch.tensor(4), torch.ones(0, 2).half()]
    arrived = transfer.unpacked(transfer.staged(tensors, pinned=False).clone(), tensors)
    torch.testing.assert_close(arrived, tensors, rtol=0, atol=0)
    torch.save(arrived, io.BytesIO())


def test_editing_one_tensor_of_a_transfer_spares_the_gradient_through_another():
    tensors = [torch.arange(3), torch.arange(3)]
    ids, labels = transfer.unpacked(transfer.staged(tensors, pinned=False), tensors)
    table = torch.nn.Embedding(3, 1)
    loss = table(ids).sum()
    labels.fill_(-100)
    loss.backward()
    assert table.weight.grad.tolist() == [[1], [1], [1]]


def test_device(back_end):
    device, sequences = torch.empty(0).device, [[1, 2, 3], [4]]
    moved = batchops.pad_batch(sequences, device=device)
    assert all(each.device == device for each in moved)
    torch.testing.assert_close(moved, batchops.pad_batch(sequences), check_device=False)
