import copy

import pytest
import stream_reference as reference
import torch
from torch import nn

from batchops import shuffle, shuffle_weights_


def make_net():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.Conv2d(8, 6, 1),
        nn.Conv1d(6, 5, 7),
        nn.Linear(40, 50),
    )


def equal_states(a, b):
    return all(torch.equal(value, b[name]) for name, value in a.items())


def expected_shuffle(weight, name, mode, seed):
    dims = list(range(weight.ndim))
    dim, per = {
        "kernel": (dims[2:], dims[:2]),
        "unit": (dims[1:], dims[:1]),
        "tensor": (dims, []),
        "rows": (0, []),
        "columns": (1, []),
    }[mode]
    return shuffle(weight, dim, per=per, seed=reference.named_seed(seed, name))


@pytest.mark.parametrize("conv", ["kernel", "unit", "tensor", "rows", "columns"])
@pytest.mark.parametrize("linear", ["unit", "tensor", "rows", "columns"])
@pytest.mark.usefixtures("back_end")
def test_each_mode_is_a_shuffle_seeded_by_the_name(conv, linear):
    net = make_net()
    before = copy.deepcopy(net.state_dict())
    modes = {"0.weight": conv, "2.weight": linear, "3.weight": conv, "4.weight": linear}
    assert shuffle_weights_(net, conv=conv, linear=linear, seed=9) == list(modes)
    expected = {name: expected_shuffle(before[name], name, modes[name], 9) for name in modes}
    assert equal_states(net.state_dict(), before | expected)
    shuffle_weights_(net, conv=conv, linear=linear, seed=9, inverse=True)
    assert equal_states(net.state_dict(), before)


def test_modules_state_dicts_and_arrays_agree():
    net = make_net()
    state = dict(reversed(copy.deepcopy(net.state_dict()).items()))
    arrays = {name: value.numpy().copy() for name, value in state.items()}
    last = copy.deepcopy(net)
    last[0].to(memory_format=torch.channels_last)
    for form in (net, state, arrays, last):
        shuffle_weights_(form, generator=torch.Generator().manual_seed(1))
    assert equal_states(net.state_dict(), state) and equal_states(last.state_dict(), state)
    assert equal_states({name: torch.tensor(array) for name, array in arrays.items()}, state)


def test_select_overrides_the_default_choice():
    net = make_net()
    before = copy.deepcopy(net.state_dict())
    assert shuffle_weights_(net, select=lambda name, _: name == "4.bias", seed=2) == ["4.bias"]
    expected = expected_shuffle(before["4.bias"], "4.bias", "tensor", 2)
    assert equal_states(net.state_dict(), before | {"4.bias": expected})
    assert shuffle_weights_(net, select=lambda *_: False) == []
    assert "1.num_batches_tracked" in shuffle_weights_(net, select=lambda *_: True)


@pytest.mark.parametrize("tie", [lambda w: w, lambda w: nn.Parameter(w.data.T)])
@pytest.mark.usefixtures("back_end")
def test_tied_weights_are_shuffled_once_in_any_order(tie):
    net = nn.ModuleDict({"z": nn.Embedding(6, 6), "a": nn.Linear(6, 6)})
    net.a.weight = tie(net.z.weight)
    expected = expected_shuffle(net.a.weight.detach(), "a.weight", "tensor", 3)
    assert shuffle_weights_(net, seed=3) == ["z.weight"]
    assert torch.equal(net.a.weight, expected)
    assert net.a.weight.data_ptr() == net.z.weight.data_ptr()
    original = shuffle(expected, (0, 1), seed=reference.named_seed(3, "a.weight"), inverse=True)
    shuffle_weights_(dict(sorted(net.state_dict().items())), seed=3, inverse=True)
    assert torch.equal(net.a.weight, original)


@pytest.mark.usefixtures("back_end")
def test_the_op_finds_ties_too():
    weight = torch.randn(6, 6)
    expected = expected_shuffle(weight, "a", "tensor", 3)
    torch.ops.batchops.shuffle_weights_(
        [weight, weight.T], torch.tensor(3), ["a", "b"], "kernel", "tensor"
    )
    assert torch.equal(weight, expected)


@pytest.mark.usefixtures("back_end")
def test_partly_shared_weights_are_restored():
    whole = torch.randn(10, 10)
    before, state = whole.clone(), {"top.weight": whole[:7], "all.weight": whole}
    shuffle_weights_(state, seed=4)
    shuffle_weights_(state, seed=4, inverse=True)
    assert torch.equal(whole, before)


@pytest.mark.parametrize(
    ("extra", "options", "message"),
    [
        ({"z.weight": torch.ones(1, 3).expand(3, 3)}, {}, "z.weight cannot be written"),
        ({"z.weight": torch.eye(3).to_sparse()}, {}, "z.weight must be a dense"),
        ({"z.weight": torch.eye(3, device="meta")}, {}, "z.weight is on meta"),
        ({"z.weight": 2 * torch.eye(3, requires_grad=True)}, {}, "z.weight is computed"),
        ({"z.weight": nn.UninitializedParameter()}, {}, "z.weight is not initialised"),
        ({"model": {"z.weight": torch.eye(3)}}, {}, "'model' holds a nested state dict"),
        ({}, {"linear": "columns", "select": lambda _, t: t.ndim}, "bias .* no columns"),
        ({"model": nn.Linear(2, 2)}, {}, "'model' holds a nested state dict or module"),
        ({}, {"linear": "kernel"}, "linear must be"),
        ({}, {"conv": "all"}, "conv must be"),
    ],
)
def test_nothing_is_written_unless_everything_can_be(extra, options, message):
    state = make_net().state_dict()
    before = copy.deepcopy(state)
    with pytest.raises(ValueError, match=message):
        shuffle_weights_(state | extra, **options)
    assert equal_states(state, before)


def test_a_reshaped_tie_is_listed_once():
    weight = torch.randn(2, 2, 3, 3)
    assert shuffle_weights_({"a.weight": weight, "b.weight": weight.view(4, 9)}) == ["a.weight"]


def test_a_state_dict_of_copies_is_refused():
    net = nn.Linear(3, 3)
    net.register_state_dict_post_hook(
        lambda _, state, *__: state.update(weight=net.weight.data + 0)
    )
    with pytest.raises(ValueError, match="holds a copy of weight"):
        shuffle_weights_(net)
