"""Each refusal names its cause, and leaves the destination and its version as they were."""

import warnings

import numpy as np
import pytest
import torch

from batchops import (
    apply_permutation,
    invert_permutation,
    permute_copy_,
    randperm_batched,
    shuffle,
    shuffle_,
    shuffle_weights_,
)

ops = torch.ops.batchops
KEY, PERM = torch.tensor(1), torch.tensor([3, 1, 0, 2])


def ones(*shape, **options):
    return torch.ones(*shape, **options)


def quantized():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.quantize_per_tensor(ones(4, 6), 0.1, 0, torch.qint8)


def freed():
    tensor = ones(4, 6)
    tensor.untyped_storage().resize_(0)
    return tensor


def from_inference_mode():
    with torch.inference_mode():
        return ones(4, 6)


def tracked():
    return ones(4, 6, requires_grad=True) * 2


# Each takes a [4, 6] int64 tensor, which must come through unchanged.
VALUE_ERRORS = [
    (lambda x: randperm_batched(-1, 6), "batch must not be negative"),
    (lambda x: randperm_batched((0, -2), 6), "batch must not be negative"),
    (lambda x: randperm_batched(4, -6), "n must be between 0"),
    (lambda x: randperm_batched(4, 2**62 + 1, k=1), r"n must be between 0 and 2\*\*62"),
    (lambda x: randperm_batched(4, 2**70), "n must fit in 64 bits"),
    (lambda x: randperm_batched(4, 5, k=6, out=x), "k must be between 0 and n = 5"),
    (lambda x: randperm_batched(4, 6, k=-1), "k must be between"),
    (lambda x: randperm_batched(4, 129, dtype=torch.int8), "dtype is too small for n = 129"),
    (lambda x: randperm_batched(4, 2**31 + 1, k=1, dtype=torch.int32), "dtype is too small"),
    (lambda x: randperm_batched(4, 6, dtype=torch.float32), "dtype must be of an integer"),
    (lambda x: randperm_batched(4, 6, dtype=torch.int32, out=x), "out has dtype"),
    (lambda x: randperm_batched(4, 7, out=x), r"out must have shape \[4, 7\]"),
    (lambda x: randperm_batched(4, 6, out=x[0].expand(4, 6)), "out cannot be written"),
    (lambda x: randperm_batched(4, 6, lengths=[1, 2, 3, 7], out=x), "lengths .* row 3 has 7"),
    (lambda x: randperm_batched(4, 6, lengths=[1, -2, 3, 4], out=x), "lengths .* row 1 has -2"),
    (lambda x: randperm_batched(4, 6, lengths=[1, 2], out=x), "lengths must have the batch's"),
    (lambda x: randperm_batched(4, 6, lengths=ones(4), out=x), "lengths must be of an integer"),
    (lambda x: randperm_batched(4, 6, lengths=PERM.to("meta"), out=x), "lengths is on meta"),
    (lambda x: randperm_batched(4, 6, device="meta", out=x), "one device"),
    (lambda x: randperm_batched(4, 6, row_offset=-1, out=x), "row_offset must not be negative"),
    (lambda x: randperm_batched(4, 6, row_offset=2**63 - 3, out=x), "row_offset"),
    (lambda x: randperm_batched(4, 6, seed=2**64, out=x), "seed must fit in 64 bits"),
    (lambda x: randperm_batched((2**40, 2**40), 6), "too large to allocate"),
    (lambda x: randperm_batched(2**40, 2**40), "too large to allocate"),
    (lambda x: shuffle_(x, 0, seed=1, generator=torch.Generator()), "seed or generator, not both"),
    (lambda x: shuffle(x, 0, inverse=True), "inverse=True needs the seed or the generator"),
    (lambda x: shuffle_(x, 0, inverse=True), "inverse=True needs the seed"),
    (lambda x: shuffle_weights_({"weight": x}, inverse=True), "inverse=True needs"),
    (lambda x: permute_copy_([x, x, ones(5)], [x, x, ones(5)], PERM, 0), r"dst\[2\] must have"),
    (lambda x: shuffle_(x, 2), "dim 2 is out of range"),
    (lambda x: shuffle_(x, ()), "dim must name at least one"),
    (lambda x: shuffle_(x, (1, -1)), "dim .* names a dim twice"),
    (lambda x: shuffle_(x, 0, per=-3), "per -3 is out of range"),
    (lambda x: shuffle_(x, 0, per=0), "must not share a dim"),
    (lambda x: shuffle_(x, 0, per="rows"), "per must be"),
    (lambda x: shuffle_(x[0].expand(4, 6), 1), "x cannot be written"),
    (lambda x: shuffle_(x.unfold(1, 3, 1), 0), "x cannot be written"),
    (lambda x: shuffle_(x.numpy()[::-1], 0), "x cannot be written"),
    (lambda x: shuffle_(from_inference_mode(), 0), "x cannot be written.*inference_mode"),
    (lambda x: shuffle_(freed(), 0), "x has no memory"),
    (lambda x: shuffle_(quantized(), 0), "x must not be quantized"),
    (lambda x: shuffle(x.to_sparse(), 0), "x must be a dense"),
    (lambda x: shuffle(torch.nested.as_nested_tensor([x], layout=torch.jagged), 0), "x .* nested"),
    (lambda x: shuffle(x, 0, k=5), "k must be between 0 and n = 4"),
    (lambda x: shuffle(x, (0, 1), k=25), "k must be between 0 and n = 24"),
    (lambda x: permute_copy_(x, x, [0, 1, 1, 2], 0), "perm .* row 0 repeats 1"),
    (lambda x: permute_copy_(x, x, [0, 1, 4, 2], 0), "perm .* from 0 to 3, but row 0 has 4"),
    (lambda x: permute_copy_(x, x, [0, 1, -1, 2], 0), "perm .* has -1"),
    (lambda x: permute_copy_(x, x, [0, 1, 2, 2**32 + 3], 0), "perm .* has 4294967299"),
    (lambda x: permute_copy_(x, x, PERM.float(), 0), "perm must be of an integer"),
    (lambda x: permute_copy_(x, x, PERM > 1, 0), "perm must be of an integer"),
    (lambda x: permute_copy_(x, x, PERM, 1), r"dst must have shape \[4, 4\]"),
    (lambda x: permute_copy_(x, x, range(5), 0), "perm has rows of 5"),
    (lambda x: permute_copy_(x, x, PERM.expand(5, 4), 0), "perm has shape"),
    (lambda x: permute_copy_(x, x, 0, 0), "perm must have at least one dim"),
    (lambda x: permute_copy_(x[:2], x, [0, 1], 0, inverse=True), "perm has rows of 2"),
    (lambda x: permute_copy_(x[0].expand(4, 6), x, PERM, 0), "dst cannot be written"),
    (lambda x: permute_copy_(x, x.to("meta"), PERM, 0), "src is on meta"),
    (lambda x: permute_copy_(x, x, PERM.to("meta"), 0), "perm is on meta"),
    (lambda x: permute_copy_(x, x.to_sparse(), PERM, 0), "src must be a dense"),
    (lambda x: permute_copy_([x, ones(5)], [x, ones(5)], PERM, 0), r"dst\[1\] must have shape"),
    (lambda x: permute_copy_([x, ones(4)], [x, tracked()], PERM, 0), "dst must have shape"),
    (lambda x: permute_copy_([x, ones(6).expand(4, 6)], [x, tracked()], PERM, 0), "dst cannot be"),
    (lambda x: permute_copy_([x, from_inference_mode()], [x, tracked()], PERM, 0), "dst cannot be"),
    (lambda x: shuffle_(tracked().unfold(1, 3, 1), 0), "x cannot be written"),
    (lambda x: permute_copy_([x, x], [x], PERM, 0), "src must be a list of 2"),
    (lambda x: permute_copy_([x], [x], PERM, [0, 1]), "dim has 2 items for 1"),
    (lambda x: apply_permutation(x, [0, 0], 0), "perm .* repeats 0"),
    (lambda x: invert_permutation([0, 2]), "perm .* has 2"),
    (lambda x: ops.randperm_batched(KEY, [-1], 6), "batch must not be negative"),
    (lambda x: ops.randperm_batched(KEY, [4], 6, 7), "k must be between"),
    (lambda x: ops.randperm_batched(KEY, [4], 257, None, torch.uint8), "dtype is too small"),
    (lambda x: ops.randperm_batched(KEY.int(), [4], 6), "key must be an int64"),
    (lambda x: ops.randperm_batched(PERM, [5], 6), "key must be one integer"),
    (lambda x: ops.randperm_batched_(x, KEY, 5), "k must be between"),
    (lambda x: ops.randperm_batched_(x, KEY, 6, PERM + 4), "lengths must be between"),
    (lambda x: ops.randperm_batched_(x[0, 0], KEY, 6), "out must have at least one dim"),
    (
        lambda x: ops.apply_permutation(x, torch.arange(24), [0, 1], [], True, 30),
        "dim must be a single dim",
    ),
    (lambda x: ops.shuffle(x.to_sparse(), KEY, [0], []), "x must be a dense"),
    (lambda x: ops.shuffle(quantized(), KEY, [0], []), "x must not be quantized"),
    (lambda x: ops.shuffle_(x, KEY, [2], []), "dim 2 is out of range"),
    (lambda x: ops.shuffle_(x, KEY, [0], [-3]), "per -3 is out of range"),
    (lambda x: ops.shuffle_(x, KEY.to("meta"), [0], []), "key is on meta"),
    (lambda x: ops.shuffle_(x[0].expand(4, 6), KEY, [0], []), "x cannot be written"),
    (lambda x: ops.shuffle_(x, x[0, 0], [0], []), "key must not share memory with x"),
    (lambda x: ops.shuffle_weights_([x], KEY, [], "kernel", "tensor"), "names has 0 items"),
    (lambda x: ops.shuffle_weights_([x], PERM, ["w"], "kernel", "tensor"), "key must be one"),
    (lambda x: ops.apply_permutation(x, PERM, [0], [], True, 3), "n must be at least the 4"),
    (lambda x: apply_permutation(x, PERM, 0, n=6), "n is only for"),
    (lambda x: ops.apply_permutation(x, PERM, [0], [], False, 4), "n is only for"),
    (lambda x: ops.permute_copy_([x], [x], PERM * 0, [0], []), "repeats 0"),
    (lambda x: ops.permute_copy_([x], [x], PERM + 1, [0], []), "has 4"),
    (lambda x: ops.permute_copy_([x], [], PERM, [0], []), "src has 0"),
    (lambda x: ops.permute_copy_([x], [x], PERM, [0], [], [-1]), "does not divide"),
    (lambda x: ops.permute_copy_([x, x], [x, x], PERM, [0], []), "does not divide"),
]

TYPE_ERRORS = [
    (lambda x: randperm_batched(4.0, 6), "batch must be an integer"),
    (lambda x: randperm_batched(4, "6"), "n must be an integer"),
    (lambda x: randperm_batched(4, 6, k=True), "k must be an integer"),
    (lambda x: randperm_batched(4, x), "n must be one integer"),
    (lambda x: randperm_batched(4, 6, dtype=np.int32), "dtype must be a torch.dtype"),
    (lambda x: shuffle_(x, 0, seed=1.5), "seed must be an integer"),
    (lambda x: shuffle_(x, 0, generator=np.random.default_rng()), "generator must be a torch"),
    (lambda x: shuffle_(x, None), "dim must be an integer"),
    (lambda x: shuffle_([1, 2], 0), "x is written in place"),
    (lambda x: shuffle(["a", "b"], 0), "x cannot be read as a tensor"),
    (lambda x: permute_copy_(x, x, [[0], [1, 2]], 0), "perm cannot be read"),
    (lambda x: shuffle_weights_([x]), "model_or_state_dict must be"),
    (lambda x: shuffle_weights_({"weight": x}, conv=None), "conv must be"),
]

RUNTIME_ERRORS = [
    (lambda x: randperm_batched(4, 10**15, k=6, out=x, return_inverse=True), "cannot allocate"),
    (
        lambda x: permute_copy_([x, x.byte().view(torch.float4_e2m1fn_x2)], [x, x], PERM, 0),
        "cannot copy",
    ),
    (lambda x: randperm_batched(10**7, 10**7), "cannot allocate memory"),
    (lambda x: shuffle(x[0].expand(10**14, 6), 1), "cannot allocate memory"),
]


@pytest.mark.parametrize(
    ("error", "call", "message"),
    [
        pytest.param(error, call, message, id=message)
        for error, cases in [
            (ValueError, VALUE_ERRORS),
            (TypeError, TYPE_ERRORS),
            (RuntimeError, RUNTIME_ERRORS),
        ]
        for call, message in cases
    ],
)
def test_refusal(error, call, message):
    x = torch.arange(24).view(4, 6)
    with pytest.raises(error, match=message):
        call(x)
    assert x.flatten().tolist() == list(range(24)) and x._version == 0
