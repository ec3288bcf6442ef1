"""Whatever changes what a model computes changes the next result."""

import argparse
import collections
import dataclasses
import functools
import gc
import os
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from model_checks import around, assert_close, by_autograd, chain, points
from torch import nn
from torch.nn import functional as F

import batchops
from batchops._derivatives import plans

X = torch.linspace(-1, 1, 12, dtype=torch.float64).view(4, 3)
SCALE = 1.0


def assert_follows(model, change, x=X):
    for _ in range(2):
        before = batchops.value_and_jacobian(model, x)
    assert_close(before, by_autograd(model, x)[:2])
    change()
    after = batchops.value_and_jacobian(model, x)
    assert_close(after, by_autograd(model, x)[:2])
    assert after[0].shape != before[0].shape or not torch.allclose(after[0], before[0])


def optimiser_step(net):
    net(X).sum().backward()
    torch.optim.SGD(net.parameters(), 0.1).step()


def widen(net):
    net[2].weight.data, net[2].bias.data = points(5, 3), points(5)


def narrow_bias(net):
    net[0].bias.data = points(1)


def double_output(module, inputs, output):
    return 2 * output


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


CHANGES = {
    "optimiser step": optimiser_step,
    "load_state_dict": lambda net: net.load_state_dict(chain(3, 3, 3).state_dict()),
    "assigning load": lambda net: net.load_state_dict(chain(3, 3, 3).state_dict(), assign=True),
    "data write": lambda net: net[0].weight.data.mul_(2),
    "data assignment": lambda net: setattr(net[0].weight, "data", points(3, 3).T),
    "data of another shape": widen,
    "bias of another shape": narrow_bias,
    "new parameter": lambda net: setattr(net[0], "weight", nn.Parameter(points(3, 3))),
    "tied weight": lambda net: setattr(net[2], "weight", net[0].weight),
    "no bias": lambda net: setattr(net[0], "bias", None),
    "swapped layer": lambda net: net.__setitem__(1, nn.Sigmoid()),
    "appended layer": lambda net: net.append(nn.Tanh()),
    "deleted layer": lambda net: net.__delitem__(1),
    "changed class": lambda net: setattr(net[0], "__class__", Doubled),
    "forward of one instance": lambda net: setattr(net[1], "forward", torch.sin),
    "forward hook": lambda net: net[0].register_forward_hook(double_output),
    "pre-hook": lambda net: net.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0]),
    "parametrisation": lambda net: nn.utils.parametrize.register_parametrization(
        net[0], "weight", nn.Sigmoid()
    ),
}


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_changes_to_a_module(name, wrap):
    net = chain(3, 3, 3)
    assert_follows((lambda x: net(x)) if wrap else net, lambda: CHANGES[name](net))


@dataclasses.dataclass(slots=True)
class Slotted:
    k: float = 1.0


class AttributeDict(dict):
    def __getattr__(self, name):
        return self[name]


class Computed:
    hidden = 1.0

    @property
    def k(self):
        return self.hidden


def set_k(held):
    held.k = 2.0


def set_first(held):
    held[0] = 2.0


# What the model holds, how it reads a number from that, and how the number is changed.
HELD = {
    "namespace": (types.SimpleNamespace(k=1.0), lambda held: held.k, set_k),
    "arguments": (argparse.Namespace(k=1.0), lambda held: held.k, set_k),
    "new argument": (argparse.Namespace(), lambda held: 1.0 + ("k" in held), set_k),
    "slots": (Slotted(), lambda held: held.k, set_k),
    "property": (Computed(), lambda held: held.k, lambda held: setattr(held, "hidden", 2.0)),
    "__getattr__": (AttributeDict(k=1.0), lambda held: held.k, lambda held: held.update(k=2.0)),
    "new attribute": (types.SimpleNamespace(), lambda held: getattr(held, "k", 1.0), set_k),
    "hasattr": (types.SimpleNamespace(), lambda held: 1.0 + hasattr(held, "k"), set_k),
    "computed name": (types.SimpleNamespace(k=1.0), lambda held: getattr(held, "K".lower()), set_k),
    "vars": (types.SimpleNamespace(k=1.0), lambda held: sum(vars(held).values()), set_k),
    "list item": ([1.0], lambda held: held[0], set_first),
    "list length": ([1.0], len, lambda held: held.append(0)),
    "nested": ({"a": ([1.0],)}, lambda held: held["a"][0][0], lambda held: set_first(held["a"][0])),
    "new key": ({}, lambda held: held.get(0, 1.0), set_first),
    "set": ({1}, len, lambda held: held.add(2)),
    "deque": (collections.deque([1.0]), lambda held: held[0], set_first),
    "order": (
        collections.OrderedDict(a=1.0, b=2.0),
        lambda held: next(iter(held.values())),
        lambda held: held.move_to_end("a"),
    ),
    "array": (np.ones(1), lambda held: held[0], set_first),
    "array as a tensor": (np.ones(1), torch.tensor, set_first),
    "array shared with a tensor": (np.ones(1), torch.from_numpy, set_first),
    "bytearray": (
        bytearray(b"a"),
        lambda held: held[0] / 97,
        lambda held: held.reverse() or held.insert(0, 9),
    ),
    "item": (torch.ones(1), lambda held: held.item(), set_first),
    "tolist": (torch.ones(1), lambda held: held.tolist()[0], set_first),
    "branch on a tensor": (torch.ones(1), lambda held: 1 if held < 2 else 2, set_first),
    "mask": (torch.zeros(2), lambda held: 1 + len(held[held > 0]), set_first),
    "tensor shape": (torch.ones(1), lambda held: held.shape[0], lambda held: held.resize_(2)),
    "requires_grad": (
        torch.ones(1),
        lambda held: 1 + held.requires_grad,
        torch.Tensor.requires_grad_,
    ),
    "partial": (
        functools.partial(lambda k: k, k=1.0),
        lambda held: held(),
        lambda held: held.keywords.update(k=2.0),
    ),
}


@pytest.mark.parametrize("name", HELD)
def test_changes_to_what_a_module_holds(name):
    held, read, change = HELD[name]
    model = around(lambda s, h: h * s.read(s.held), held=held, read=read)
    assert_follows(model, lambda: change(model.held))


def test_parsed_arguments_are_guarded():
    model = around(lambda s, h: h * s.args.k, args=argparse.Namespace(k=2.0))
    assert batchops.explain(model, X).reread is None


def test_attribute_of_a_layer():
    net = chain(3, 3, 3, activation=nn.Softplus)
    assert_follows(net, lambda: setattr(net[1], "beta", 3))


def test_attribute_given_to_a_tensor():
    model = around(lambda s, h: h * getattr(s.a.weight, "gain", 1))
    assert_follows(model, lambda: setattr(model.a.weight, "gain", 2))


def test_index_tensor():
    model = around(lambda s, h: h[:, s.order], order=torch.arange(6))
    assert_follows(model, lambda: model.order.copy_(torch.arange(6).flip(0)))


def test_train_and_eval():
    model = around(lambda s, h: h if s.training else -h)
    assert_follows(model, model.eval)
    net = nn.Sequential(chain(3, 3), nn.Dropout()).eval()
    batchops.jacobian(net, X)
    with pytest.raises(ValueError, match="dropout"):
        batchops.jacobian(net.train(), X)


def test_dtype():
    net = chain(3, 3, 3)
    expected = batchops.jacobian(net, X)
    torch.testing.assert_close(batchops.jacobian(net.float(), X.float()), expected.float())
    with pytest.raises(TypeError, match="float32"):
        batchops.jacobian(net, X)


def test_untying_and_tying_layers():
    net = chain(3, 3, 3)
    net[2] = net[0]
    assert_follows(net, lambda: net.__setitem__(2, nn.Linear(3, 3).double()))

    def each_once(x):
        return functools.reduce(lambda h, layer: layer(h), net.children(), x)

    assert_follows(each_once, lambda: net.__setitem__(2, net[0]))


def test_closure_cell_default_and_code():
    net, k = chain(3, 3), 1.0

    def model(x, shift=0.0, *, gain=1.0):
        return gain * net(k * x + shift)

    def other(x, shift=0.0, *, gain=1.0):
        return gain * net(k * x + shift).sin()

    def rebind():
        nonlocal k
        k = 2.0

    assert_follows(model, rebind)
    assert_follows(model, lambda: setattr(model, "__defaults__", (1.0,)))
    assert_follows(model, lambda: model.__kwdefaults__.update(gain=2.0))
    assert_follows(model, lambda: setattr(model, "__code__", other.__code__))


def scaled(h):
    return [SCALE * part for part in [h]][0]  # noqa: RUF015


def test_global_read_by_a_helper(monkeypatch):
    model = around(lambda s, h: scaled(h))
    assert_follows(model, lambda: monkeypatch.setitem(globals(), "SCALE", 2.0))
    assert_follows(model, lambda: monkeypatch.setitem(globals(), "scaled", torch.sin))


def test_setting_in_another_python_module(monkeypatch):
    settings = types.ModuleType("some_settings")
    settings.gain = 1.0
    monkeypatch.setitem(sys.modules, "some_settings", settings)

    def importing(x):
        from some_settings import gain

        return gain * x

    assert_follows(lambda x: settings.gain * x, lambda: setattr(settings, "gain", 2.0))
    assert_follows(importing, lambda: setattr(settings, "gain", 3.0))


def test_environment_variable(monkeypatch):
    model = around(lambda s, h: h * float(os.environ.get("SOME_GAIN", 1)))
    assert "os" in batchops.explain(model, X).reread
    assert_follows(model, lambda: monkeypatch.setenv("SOME_GAIN", "2"))


@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [
        (torch, "tanh", torch.sin),
        (F, "linear", lambda x, weight, bias=None: x @ weight.T),
        (nn.Linear, "forward", lambda self, x: x @ self.weight.T),
        (nn.Module, "__call__", lambda self, x: 2 * self.forward(x)),
        (torch.Tensor, "cos", lambda x: x),
    ],
)
def test_patched_torch(monkeypatch, owner, name, patch):
    assert_follows(around(lambda s, h: h.cos()), lambda: monkeypatch.setattr(owner, name, patch))


def test_class_attributes_and_base_classes():
    class Base(nn.Module):
        gain = 1.0

        def forward(self, x):
            return self.gain * x

    class Derived(Base):
        def forward(self, x):
            return super().forward(x).sin()

    model = Derived()
    assert_follows(model, lambda: setattr(Base, "gain", 2.0))
    assert_follows(model, lambda: setattr(Derived, "gain", 3.0))
    assert_follows(model, lambda: setattr(Base, "forward", lambda self, x: x))


def test_global_hook():
    handles = []
    register = nn.modules.module.register_module_forward_hook
    try:
        assert_follows(chain(3, 3), lambda: handles.append(register(double_output)))
    finally:
        handles[0].remove()


@pytest.mark.parametrize(
    "middle",
    [
        lambda s, h: h / len(h),
        lambda s, h: h if h.shape[0] < 4 else -h,
        lambda s, h: h * h.numel(),
        lambda s, h: h * h.dim(),
    ],
)
def test_batch_shape(middle):
    model = around(middle)
    for batch in [(2,), (5,), (2,), (2, 2), (1,)]:
        x = points(*batch, 3)
        assert_close(batchops.jacobian(model, x), by_autograd(model, x)[1])


def test_branch_that_starts_to_mix_samples():
    model = around(lambda s, h: h - h.mean(0) if s.on else h.erf(), on=torch.tensor(False))
    batchops.jacobian(model, X)
    model.on.fill_(True)
    with pytest.raises(ValueError, match="mixes"):
        batchops.jacobian(model, X)


def test_mixing_that_small_values_hide():
    def model(x):
        return x / x.square().sum().clamp(min=1)

    batchops.jacobian(model, X / 100)
    with pytest.raises(ValueError, match="sum mixes"):
        batchops.jacobian(model, X)


def test_mutated_selection():
    net, wrt = chain(3, 3), [0]
    batchops.jacobian(net, X, wrt=wrt)
    wrt[0] = 2
    assert_close(batchops.jacobian(net, X, wrt=wrt), net[0].weight[:, 2:].expand(4, 3, 1))


def test_unchanged_model_is_read_once(monkeypatch):
    net = chain(3, 7, 3)
    batchops.jacobian(net, X)
    for first in (True, False):
        batchops.jacobian(lambda t: net(t), X)
        if first:
            monkeypatch.setattr(plans, "Reading", None)
            optimiser_step(net)
    other = chain(3, 7, 3)
    assert_close(batchops.jacobian(other, X[:2]), by_autograd(other, X[:2])[1])


def test_cache_is_bounded_and_keeps_no_model_alive():
    net = chain(3, 3, 3)
    nn.utils.parametrizations.weight_norm(net[0])
    for k in range(140):
        batchops.jacobian(lambda x: k * x, X)  # noqa: B023
    assert len(plans.CACHE) == 128
    batchops.jacobian(net, X)
    batchops.parameter_jacobian(net, X)
    batchops.jacobian(lambda x, net=net: net(x).erf(), X)
    alive = [weakref.ref(thing) for thing in (net, net[0], *net.parameters())]
    del net
    gc.collect()
    assert [thing() for thing in alive] == [None] * len(alive)


def test_threads():
    net = chain(3, 4, 2)
    expected = by_autograd(net, X)[1]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda k: batchops.jacobian(lambda x: k % 150 * net(x), X), range(400))
    assert_close(list(found), [k % 150 * expected for k in range(400)])


@pytest.mark.parametrize(
    "use",
    [
        lambda x, number: torch.add(x, x.tanh(), alpha=number),
        lambda x, number: torch.addcmul(x, x, x, value=number),
        lambda x, number: nn.functional.pad(x, (1, 0), value=number - 1),
        lambda x, number: nn.functional.leaky_relu(x, number),
    ],
)
def test_a_number_given_as_a_tensor(use):
    number, x = torch.tensor(1.0), points(4, 3)
    model = lambda x: use(x, number)
    for _ in range(2):
        assert_close(batchops.value_and_jacobian(model, x)[0], model(x))
        number.fill_(5)


def test_columns_in_any_mutable_sequence():
    model, x, wrt = chain(3, 2), points(4, 3), collections.deque([0])
    for wrt[0] in (0, 2):
        assert_close(
            batchops.jacobian(model, x, wrt=wrt), batchops.jacobian(model, x)[..., [wrt[0]]]
        )


@pytest.mark.parametrize("model", [lambda x: x.narrow(1, 2, 5), lambda x: x[:, ::-1]])
def test_what_torch_rejects_gets_no_answer(model):
    with pytest.raises((RuntimeError, ValueError), match=r"exceeds|step"):
        batchops.jacobian(model, points(4, 3))
