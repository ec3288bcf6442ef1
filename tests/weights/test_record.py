"""The record that shuffle_weights_ returns undoes the shuffle by itself."""

import copy
import dataclasses
import json
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._functorch import config as functorch_config
from weight_models import equal_states, make_net, make_tied_net, snapshot

from batchops import WeightShuffle, permute_copy_, shuffle_weights_

TIES = {
    "same": lambda weight: weight,
    "aliased": lambda weight: nn.Parameter(weight.data),
    "transposed": lambda weight: nn.Parameter(weight.data.T),
    "reshaped": lambda weight: nn.Parameter(weight.data.view(4, 3, 8)),
}


needs_aliased_inputs = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="this torch cannot compile a write to aliased parameters"
)


def through_json(record):
    return WeightShuffle.from_dict(json.loads(json.dumps(record.to_dict())))


def prefixed(prefix, model):
    return {prefix + name: value for name, value in model.state_dict().items()}


@pytest.mark.parametrize("source", ["seed", "generator", "global"])
@pytest.mark.usefixtures("back_end")
def test_the_record_knows_its_seed(source):
    options = {"seed": {"seed": 2**64 - 3}, "generator": {"generator": torch.Generator()}}
    net = make_net()
    before, twin = snapshot(net), copy.deepcopy(net)
    record = shuffle_weights_(net, linear="unit", **options.get(source, {}))
    assert isinstance(record, list) and type(record.seed) is int
    shuffle_weights_(twin, linear="unit", seed=record.seed)
    assert equal_states(net.state_dict(), twin.state_dict())
    assert not equal_states(net.state_dict(), before)
    record.restore(net)
    through_json(record).restore(twin)
    assert equal_states(net.state_dict(), before) and equal_states(twin.state_dict(), before)


def test_the_record_of_an_inverse_undoes_that():
    net = make_net()
    before = snapshot(net)
    through_json(shuffle_weights_(net, seed=1, inverse=True)).restore(net)
    assert equal_states(net.state_dict(), before)


def wrap_one_layer(net):
    return nn.Sequential(nn.DataParallel(net[0]), *net[1:4], torch.compile(net[4]))


WRAPPERS = [
    lambda net: net,
    nn.DataParallel,
    torch.compile,
    lambda net: torch.compile(nn.DataParallel(net)),
    torch.optim.swa_utils.AveragedModel,
    wrap_one_layer,
]


@pytest.mark.parametrize("wrap_before", WRAPPERS)
@pytest.mark.parametrize("wrap_after", WRAPPERS)
def test_wrappers_may_come_and_go(wrap_before, wrap_after):
    net = make_net()
    before, shuffled = snapshot(net), wrap_before(net)
    record = through_json(shuffle_weights_(shuffled))
    for own, moved in zip(net.parameters(), shuffled.parameters(), strict=True):
        own.data.copy_(moved)  # AveragedModel holds a copy
    restored = wrap_after(net)
    record.restore(restored)
    originals = [before[name] for name, _ in net.named_parameters()]
    assert all(map(torch.equal, restored.parameters(), originals))


@pytest.mark.parametrize("select", ["*", "weight", "module.weight"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_a_layer_that_is_named_like_a_wrapper(select, prefix):
    net = nn.Linear(5, 5)
    net.module = nn.Linear(5, 5)
    before = snapshot(net)
    shuffle_weights_(net, select=select).restore(prefixed(prefix, net))
    assert equal_states(net.state_dict(), before)


@pytest.mark.parametrize("tie", TIES)
@pytest.mark.parametrize("select", [None, "tokens.*"])
@pytest.mark.parametrize("dropped", [None, "head.weight", "tokens.weight"])
def test_ties_are_restored_whole_apart_or_by_one_name(tie, select, dropped):
    net = make_tied_net(TIES[tie])
    before = snapshot(net)
    record = through_json(shuffle_weights_(net, select=select, linear="unit"))
    saved = {
        name: value.clone(memory_format=torch.contiguous_format)
        for name, value in net.state_dict().items()
        if name != dropped
    }
    assert not equal_states(saved, before)
    for model in (saved, net.state_dict()):
        record.restore(model)
        assert equal_states(model, before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.pop("4.weight"), r"4\.weight was shuffled, but is missing"),
        (lambda s: s.update({"other.4.weight": s.pop("4.weight")}), "is missing"),
        (lambda s: s.update({"4.weight": s["4.weight"].T}), r"4\.weight has shape \[40, 50\]"),
        (lambda s: s.update({"module.4.weight": s["4.weight"] + 1}), r"4\.weight is ambiguous"),
        (lambda s: s.update({"5.weight": s["4.weight"]}), "is ambiguous: it is tied to"),
        (lambda s: s.update({"5.weight": torch.ones(1, 40).expand(50, 40)}), "cannot be written"),
    ],
)
def test_a_model_that_does_not_fit_is_left_alone(change, message):
    state = make_net().append(nn.Linear(40, 50)).state_dict()
    record = shuffle_weights_(state)
    change(state)
    before = snapshot(state)
    with pytest.raises(ValueError, match=message):
        record.restore(state)
    assert equal_states(state, before)


@pytest.mark.parametrize("select", ["*", "qkv.*"])
def test_tensors_that_overlap_in_part_are_restored_only_while_they_do(select):
    fused = torch.randn(9, 4)
    state = {"qkv.weight": fused, "q.weight": fused[:3]}
    before = snapshot(state)
    record = through_json(shuffle_weights_(state, select=select))
    with pytest.raises(ValueError, match="shared part of their memory"):
        record.restore(snapshot(state))
    record.restore(state)
    assert equal_states(state, before)


def test_columns_of_one_matrix_do_not_overlap():
    state = dict(zip(["q.weight", "k.weight"], torch.randn(4, 6).chunk(2, 1), strict=True))
    before, record = snapshot(state), shuffle_weights_(state)
    record.restore(apart := {name: value.contiguous() for name, value in state.items()})
    assert equal_states(apart, before)


def test_helpers_that_rebuild_lists():
    Run = dataclasses.make_dataclass("Run", ["names"])
    names = dataclasses.asdict(Run(shuffle_weights_(nn.Linear(2, 2))))["names"]
    assert copy.deepcopy(names) == ["weight"]
    with pytest.raises(ValueError, match="from its names alone"):
        names.restore({})


def test_a_record_stored_in_format_1():
    stored = json.loads(Path(__file__).with_name("record_format_1.json").read_text())
    state = {name: torch.tensor(values) for name, values in stored["shuffled"].items()}
    record = WeightShuffle.from_dict(stored["record"])
    assert record.to_dict() == stored["record"]
    record.restore(state)
    assert all(value.flatten().tolist() == list(range(value.numel())) for value in state.values())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data.update(format=2), "has format 2"),
        (lambda data: data.pop("format"), "its format must be"),
        (lambda data: data.update(seed=float(data["seed"])), "its seed must be of type int"),
        (lambda data: data["weights"].append(data["weights"][0]), "lists a name twice"),
        (lambda data: data["weights"][0].update(mode="all"), r"the mode of 0\.weight"),
        (lambda data: data["weights"][0].update(shape=[1]), "a shape and its strides"),
    ],
)
def test_a_damaged_record_is_refused(damage, message):
    data = shuffle_weights_(make_net()).to_dict()
    damage(data)
    with pytest.raises(ValueError, match=message):
        WeightShuffle.from_dict(data)


def test_records_survive_copies_pickles_and_checkpoints(tmp_path):
    net = make_tied_net()
    record = shuffle_weights_(net)
    torch.save({"record": record}, tmp_path / "checkpoint.pt")
    loaded = torch.load(tmp_path / "checkpoint.pt", weights_only=True)["record"]
    for twin in (loaded, copy.deepcopy(record), pickle.loads(pickle.dumps(record))):
        assert twin == record and twin.to_dict() == record.to_dict()
    assert json.loads(json.dumps(record)) == ["head.weight", "body.weight"]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("tie", ["same", pytest.param("aliased", marks=needs_aliased_inputs)])
@pytest.mark.parametrize("select", [None, {"*d.weight": "unit", "tok*": "unit"}])
def test_a_compiled_call_returns_a_record(backend, tie, select):
    torch.compiler.reset()
    net = make_tied_net(TIES[tie])
    before = snapshot(net)
    shuffle = torch.compile(
        lambda: shuffle_weights_(net, select=select), fullgraph=True, backend=backend
    )
    first, second = shuffle(), shuffle()
    assert first.seed != second.seed and not equal_states(net.state_dict(), before)
    untied = snapshot(net)
    for record in (second, through_json(first)):
        record.restore(net)
        record.restore(untied)
    assert equal_states(net.state_dict(), before) and equal_states(untied, before)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("order", [(True, False), (False, True)])
@needs_aliased_inputs
@functorch_config.patch(enable_autograd_cache=False)  # it confuses the two, for any in-place op
def test_one_function_serves_tied_and_untied_models(backend, order):
    def scramble(net):
        shuffle_weights_(net, seed=1)
        both = [net.tokens.weight, net.head.weight]
        permute_copy_(both, both, torch.arange(8).roll(1), 1)

    torch.compiler.reset()
    compiled = torch.compile(scramble, fullgraph=True, backend=backend)
    for is_tied in order:
        tie = lambda weight, is_tied=is_tied: nn.Parameter(weight.data if is_tied else weight + 1)
        states = []
        for function in (compiled, scramble):
            torch.manual_seed(0)
            function(net := make_tied_net(tie))
            states.append(net.state_dict())
        assert equal_states(*states), is_tied


def test_one_graph_shuffles_evaluates_and_restores():
    net, x = nn.Sequential(nn.Linear(5, 7)), torch.randn(3, 5)
    before = snapshot(net)

    def evaluate_shuffled():
        record = shuffle_weights_(net, seed=1)
        result = net(x)
        record.restore(net)
        return result

    torch.compiler.reset()
    with torch.no_grad():
        got = torch.compile(evaluate_shuffled, fullgraph=True, backend="aot_eager")()
        assert equal_states(net.state_dict(), before)
        assert torch.equal(got, evaluate_shuffled()) and not torch.equal(got, net(x))
