import copy

import pytest
import torch
from torch import nn
from weight_models import MODES, equal_states, expected_shuffle, make_net, make_tied_net, snapshot

from batchops import shuffle, shuffle_weights_
from permutations import stream_reference as reference


@pytest.mark.parametrize("conv", ["kernel", *MODES])
@pytest.mark.parametrize("linear", MODES)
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
    assert shuffle_weights_(net, seed=3) == ["a.weight"]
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


def test_a_reshaped_tie_is_listed_once():
    weight = torch.randn(2, 2, 3, 3)
    assert shuffle_weights_({"a.weight": weight, "b.weight": weight.view(4, 9)}) == ["a.weight"]


def test_the_returned_names_select_what_was_shuffled():
    net = make_tied_net()
    before = snapshot(net)
    names = shuffle_weights_(net, seed=1)
    assert names == ["head.weight", "body.weight"]
    shuffle_weights_(net, seed=1, inverse=True, select=lambda name, _: name in names)
    assert equal_states(net.state_dict(), before)


def test_the_default_generator_can_be_named_to_undo_its_own_draw():
    net = make_net()
    before = snapshot(net)
    torch.manual_seed(5)
    shuffle_weights_(net)
    torch.manual_seed(5)
    shuffle_weights_(net, inverse=True, generator=torch.default_generator)
    assert equal_states(net.state_dict(), before)


@pytest.mark.parametrize(
    ("select", "modes"),
    [
        ("0.*", {"0.weight": "kernel"}),
        ("*.bias", {}),
        (
            ["[23].weight", "4.*"],
            {"2.weight": "tensor", "3.weight": "kernel", "4.weight": "tensor"},
        ),
        ({"4.weight"}, {"4.weight": "tensor"}),
        (
            {"4.*": "transposed_unit", "0.*": None, "*": "rows"},
            {
                "0.weight": "kernel",
                "2.weight": "rows",
                "3.weight": "rows",
                "4.weight": "transposed_unit",
            },
        ),
    ],
)
@pytest.mark.usefixtures("back_end")
def test_globs_choose_matrices_and_their_modes(select, modes):
    net = make_net()
    before = snapshot(net)
    record = shuffle_weights_(net, select=select, seed=6)
    assert record == list(modes)
    assert record.skipped == [f"{i}.weight" for i in (0, 2, 3, 4) if f"{i}.weight" not in modes]
    expected = {name: expected_shuffle(before[name], name, modes[name], 6) for name in modes}
    assert equal_states(net.state_dict(), before | expected)
    record.restore(net)
    assert equal_states(net.state_dict(), before)


def test_the_first_glob_that_matches_any_name_of_a_tie_sets_its_mode():
    net = make_tied_net()
    expected = expected_shuffle(net.head.weight.detach(), "head.weight", "rows", 1)
    shuffle_weights_(net, select={"tokens.*": "rows", "*": "unit"}, seed=1)
    assert torch.equal(net.tokens.weight, expected)


def test_skipped_shows_the_parameters_that_were_left():
    net = make_tied_net()
    net.experts = nn.Parameter(torch.randn(3, 4, 5))
    net.register_buffer("mask", torch.ones(4, 4))
    assert shuffle_weights_(net).skipped == ["experts"]
    assert shuffle_weights_(net, select="tokens.*").skipped == ["experts", "body.weight"]
    assert shuffle_weights_(net.state_dict()).skipped == ["experts", "mask"]
    net.register_state_dict_post_hook(lambda _, state, *__: state.__delitem__("body.weight"))
    assert shuffle_weights_(net).skipped == ["experts", "body.weight"]


def test_the_recipes_for_gpt2_and_mixtral():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20, n_positions=6)
    gpt2 = transformers.GPT2LMHeadModel(config)
    layer = gpt2.transformer.h[0].mlp.c_fc
    sums = layer(torch.ones(8))  # of each output unit's weights
    before = layer.weight.clone()
    shuffle_weights_(gpt2, select={"*.c_*.weight": "transposed_unit", "*.weight": "unit"})
    torch.testing.assert_close(layer(torch.ones(8)), sums)
    assert not torch.equal(layer.weight, before)

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "vocab_size": 20}
    config = transformers.MixtralConfig(num_hidden_layers=1, num_key_value_heads=2, **sizes)
    mixtral = transformers.MixtralForCausalLM(config)
    experts = [name for name, _ in mixtral.named_parameters() if ".experts." in name]
    assert shuffle_weights_(mixtral).skipped == experts != []
    before = snapshot(mixtral)
    record = shuffle_weights_(mixtral, select={"*.experts.*": "unit", "*.weight": "tensor"})
    assert record.skipped == []
    for name in experts:
        old, new = (state[name].flatten(1) for state in (before, mixtral.state_dict()))
        assert torch.equal(old.sort().values, new.sort().values) and not torch.equal(old, new)
