"""Per-sample models that have no kernel, and models that have no per-sample derivatives."""

import copy
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from model_checks import Net, around, assert_close, assert_matches, by_autograd, chain, points
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import batchops


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def frozen_gate(self, h):
    with torch.no_grad():
        gate = h.sigmoid()
    return h * gate


def swallowed(self, h):
    try:
        return h.erf()
    except Exception:
        return h


def written_view(self, h):
    g = h * 2
    g.reshape(-1, 2, 3)[:, 0].mul_(3)
    return g


def written_alias(self, h):
    out = torch.zeros(len(h), 6, dtype=h.dtype)
    alias = out.view(-1, 6)
    out[:, :3] = h[:, 3:]
    return alias + h


def inner_gradient(self, h):
    return torch.autograd.grad(h.sin().prod(-1).sum(), h, create_graph=True)[0]


UNFUSED = {
    "softmax": lambda s, h: h.softmax(-1),
    "normalize": lambda s, h: F.normalize(h),
    "group_norm": lambda s, h: F.group_norm(h, 2),
    "div": lambda s, h: h / (1 + h * h),
    "pow": lambda s, h: (1 + h * h) ** 0.5,
    "gt": lambda s, h: torch.where(h > 0, h, h * h),
    "isfinite": lambda s, h: h * h if h.isfinite().all() else h,
    "detach": lambda s, h: h * h.detach(),
    "cumsum": lambda s, h: h.T.cumsum(0).T,
    "max": lambda s, h: (e := (h - h.max().detach()).exp()) / e.sum(1, keepdim=True),
    "sum": lambda s, h: h.sin() if h.sum() > 0 else h.cos(),
    "setitem": written_alias,
    "no_grad": frozen_gate,
    "autograd.Function": lambda s, h: Cube.apply(h),
    "custom autograd.Function": lambda s, h: Reverse.apply(h),
    "erf": swallowed,
    "reshaped": written_view,
    "along the batch": inner_gradient,
    " in Net": lambda s, h: checkpoint(torch.sinh, h, use_reentrant=False),
}


@pytest.mark.parametrize("cause", UNFUSED)
def test_other_models_are_right_and_explain_says_why(cause):
    model, x = around(UNFUSED[cause]), points(6, 3)
    explanation = batchops.explain(model, x)
    assert not explanation.fused and cause in explanation.reason
    assert_matches(model, x)


def test_explain_prints_the_modules_of_an_unfused_model(capsys):
    batchops.explain(nn.Sequential(chain(3, 4), nn.Softmax(1)), points(5, 3))
    path, *layers = capsys.readouterr().out.splitlines()
    assert path.startswith("through torch.func, because softmax in Softmax '1'")
    assert [line.split("(")[0] for line in layers] == ["  0.0: Linear", "  1: Softmax"]


def test_model_too_long_for_the_kernels():
    def model(x):
        for _ in range(2100):
            x = x.sin() + 0.01
        return x

    x = points(2, 1)
    assert "steps" in batchops.explain(model, x).reason
    assert_close(batchops.jacobian(model, x), by_autograd(model, x)[1])


def test_a_number_taken_from_the_batch_is_a_constant_of_that_call():
    model = around(lambda s, h: h / h.max().item())
    for x in points(5, 3), 3 * points(5, 3):
        scale = model.a(x).max().item()
        assert_matches(model, x, reference=lambda x, k=scale: model.b((model.a(x) / k).tanh()))


def test_constant_model_has_zero_derivatives():
    model = Net(lambda s, x: s.gain.expand(len(x), 2), gain=nn.Parameter(points(2)))
    assert_close(batchops.hessian(model, points(4, 3)), torch.zeros(4, 2, 3, 3).double())
    assert_close(batchops.parameter_jacobian(model, points(4, 3))["gain"][3], torch.eye(2).double())


@pytest.mark.parametrize("before", [torch.sin, torch.erf])
def test_layer_norm_is_right_to_third_order(before):
    model = around(lambda s, h: s.norm(before(h)), norm=nn.LayerNorm(6))
    nn.init.normal_(model.norm.weight)

    def by_hand(x):
        h = before(model.a(x))
        h = (h - h.mean(-1, True)) / (h.var(-1, False, True) + 1e-5).sqrt()
        return model.b(torch.tanh(h * model.norm.weight + model.norm.bias))

    assert batchops.explain(model, points(4, 3)).fused == (before is torch.sin)
    x = points(4, 3)
    assert_matches(model, x, reference=by_hand)
    expected = by_autograd(by_hand, x)[1]
    with torch.no_grad():
        assert_close(batchops.jacobian(model, x), expected)


def test_attention_within_a_sample():
    def by_hand(self, h):
        tokens = h.view(-1, 1, 2, 3)
        return ((tokens @ tokens.mT / 3**0.5).softmax(-1) @ tokens).flatten(1)

    model = around(
        lambda s, h: F.scaled_dot_product_attention(*[h.view(-1, 1, 2, 3)] * 3).flatten(1)
    )
    assert_matches(model, points(4, 3), reference=lambda x: model.b(by_hand(0, model.a(x)).tanh()))


@pytest.mark.parametrize("batch", [(), (1,), (2, 3)])
@pytest.mark.parametrize("widths", [(1, 5), (3, 1)])
def test_batch_shapes(batch, widths):
    net = chain(widths[0], 4, widths[1])
    assert_matches(lambda x: net(x).erf(), points(*batch, widths[0]))
    assert_matches(lambda x: net(x).cumsum(-1), points(*batch, widths[0]))


@pytest.mark.parametrize("middle", [torch.sin, torch.erf, Cube.apply])
def test_empty_batch(middle):
    model = around(lambda s, h: middle(h))
    assert batchops.hessian(model, points(0, 3)).shape == (0, 2, 3, 3)
    assert batchops.parameter_jacobian(model, points(0, 3))["a.weight"].shape == (0, 2, 6, 3)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("middle", [torch.sin, torch.erf, Cube.apply, F.normalize])
def test_modes_without_gradients(mode, middle):
    model, x = around(lambda s, h: middle(h * s.a.bias.exp())), points(4, 3)
    expected = by_autograd(model, x)
    with mode():
        found = batchops.derivatives(model, x.clone(), want=("value", "jacobian", "hessian"))
    assert_close([found.value, found.jacobian, found.hessian], list(expected))
    assert not found.hessian.requires_grad


@pytest.mark.parametrize("middle", [torch.sin, torch.erf, F.normalize])
def test_inside_torch_func(middle):
    model, x = around(lambda s, h: middle(h * s.a.bias.exp())), points(2, 4, 3)
    assert_close(
        torch.vmap(lambda t: batchops.hessian(model, t))(x)[1], by_autograd(model, x[1])[2]
    )

    def loss(weights):
        swapped = lambda t: torch.func.functional_call(model, weights, t)
        return batchops.jacobian(swapped, x[0]).square().sum()

    weights = dict(model.named_parameters())
    expected = torch.autograd.grad(by_autograd(model, x[0])[1].square().sum(), model.a.bias)
    assert_close(torch.func.grad(loss)(weights)["a.bias"], expected[0])


@pytest.mark.parametrize("middle", [torch.sin, torch.erf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_float32(middle, dtype):
    model, x = around(lambda s, h: middle(h)).float(), torch.randn(4, 3).to(dtype)
    expected = batchops.jacobian(model, x.float())
    with torch.autocast("cpu", torch.bfloat16):
        found = batchops.jacobian(model, x)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6 if middle is torch.sin else 0.02)
    found.sum().backward()
    assert model.a.weight.grad.abs().sum() > 0


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_model():
    net = chain(3, 5, 2)
    scripted = torch.jit.script(net)
    for _ in range(3):  # it is optimised after the first calls
        assert_matches(scripted, points(4, 3), reference=net)


def test_side_effects_happen_once_for_each_call():
    seen = []

    def count(self, h):
        self.calls += 1
        self.total += 1
        self.last = h.detach()
        return h

    model = around(count, calls=0, total=torch.zeros(()))
    model.a.register_forward_hook(lambda module, inputs, output: seen.append(output.shape))
    batchops.explain(model, points(4, 3))
    assert (model.calls, model.total, seen, hasattr(model, "last")) == (0, 0, [], False)
    for _ in range(3):
        batchops.laplacian(model, points(4, 3))
    assert (model.calls, model.total, seen) == (3, 3, [(4, 6)] * 3)
    assert copy.deepcopy(model.last).shape == (4, 6)


@pytest.mark.parametrize("middle", [torch.sin, torch.erf])
def test_inside_a_checkpoint(middle):
    model, x = around(lambda s, h: middle(h * s.a.bias.exp() + 1)), points(4, 3).requires_grad_()
    jacobian = checkpoint(batchops.jacobian, model, x, use_reentrant=False)
    assert_close(torch.autograd.grad(jacobian.sum(), x)[0], by_autograd(model, x)[2].sum((1, 2)))


@pytest.mark.parametrize("last", [torch.sin, torch.erf])
def test_model_that_marks_its_input(last):
    net = chain(3, 4, 2)

    def model(x):
        x.requires_grad = True
        return last(net(x))

    assert_matches(model, points(4, 3), reference=lambda x: last(net(x)))


def test_model_that_calls_batchops():
    net = chain(3, 4, 1)
    assert_matches(lambda x: batchops.jacobian(net, x)[:, 0], points(4, 3))


def test_other_devices_take_the_general_path():
    model, x = chain(3, 4, 2).to("meta"), points(5, 3).to("meta")
    assert "on meta" in batchops.explain(model, x).reason
    assert batchops.hessian(model, x).shape == (5, 2, 3, 3)


def test_model_is_left_as_it_was():
    model = chain(3, 5, 2)
    before = pickle.dumps(copy.copy(model))
    batchops.laplacian(model, points(4, 3))
    assert pickle.dumps(copy.copy(model)) == before


REFUSED = {
    "batch_norm in BatchNorm1d 'norm'": lambda s, h: s.norm(h),
    "dropout in Dropout 'drop' draws": lambda s, h: s.drop(h),
    "randn_like in Net draws": lambda s, h: h + torch.randn_like(h),
    "rand in Net draws": lambda s, h: h * torch.rand(6),
    "numbers from random": lambda s, h: h * random.random(),
    "numbers from numpy": lambda s, h: h * np.random.rand(),
    "mean in Net mixes": lambda s, h: h - h.mean(0),
    "sum in Net mixes": lambda s, h: h + s.zero * h.sum(),
    "softmax in Net mixes": lambda s, h: h.softmax(0),
    "matmul in Net mixes": lambda s, h: h[:, :3] @ h[:, 3:].T @ h,
    "getitem in Net mixes": lambda s, h: h + h[:1].roll(1, 1) * 2,
    "roll in Net mixes": lambda s, h: h.roll(1, 0),
    "flip in Net mixes": lambda s, h: h * h[:, 0].flip(0)[:, None],
    "min in Net mixes": lambda s, h: h - h.min(0).values,
    "sort in Net mixes": lambda s, h: h.sort(0).values,
    "std in Net mixes": lambda s, h: h / h.detach().std(0),
    "median in Net mixes": lambda s, h: h * (h > h.median()),
    "argsort in Net mixes": lambda s, h: h * h.argsort(0),
    "from a new generator": lambda s, h: h * torch.tensor(np.random.default_rng().random(6)),
    "no path from its inputs": lambda s, h: h.detach(),
    "row for each sample": lambda s, h: h[:3],
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refusal_names_the_cause_and_changes_nothing(cause):
    members = {"norm": nn.BatchNorm1d(6), "drop": nn.Dropout(), "zero": torch.zeros(())}
    model, x = around(REFUSED[cause], **members), points(6, 3)

    def state():
        tensors = [torch.get_rng_state(), *model.state_dict().values()]
        return [t.tolist() for t in tensors], random.getstate(), pickle.dumps(np.random.get_state())

    before = state()
    for function in (batchops.jacobian, batchops.explain, batchops.parameter_jacobian):
        with pytest.raises(ValueError, match=cause):
            function(model, x)
    assert state() == before


@pytest.mark.parametrize("pair", list(itertools.combinations(range(5), 2)))
def test_swapping_any_two_samples_is_refused(pair):
    order = torch.arange(5)
    order[list(pair)] = order[list(pair[::-1])]
    with pytest.raises(ValueError, match="mixes the samples"):
        batchops.jacobian(lambda x: x[order], points(5, 3))


@pytest.mark.parametrize("first", [0, float("nan")])
def test_inputs_that_hide_mixing_are_not_trusted_later(first):
    def model(x):
        return x.relu().square().roll(1, 0)

    batchops.jacobian(model, points(4, 3).fill_(first))
    with pytest.raises(ValueError, match="mixes the samples"):
        batchops.jacobian(model, points(4, 3))


def test_broadcast_that_only_works_for_a_square_batch_is_refused():
    with pytest.raises(ValueError, match="mixes the samples"):
        batchops.jacobian(lambda x: x * x[:, 0], points(3, 3))


X = torch.zeros(4, 3, dtype=torch.float64)
BAD_CALLS = [
    (TypeError, "at least one tensor", (), {}),
    (TypeError, r"inputs\[0\] must be a tensor, got ndarray", (X.numpy(),), {}),
    (TypeError, "floating-point, got torch.int64", (X.long(),), {}),
    (TypeError, "must be dense", (X.to_sparse(),), {}),
    (TypeError, r"inputs\[0\] is torch.float32 .* are torch.float64", (X.float(),), {}),
    (ValueError, r"shape \[\*batch, features\]", (X[0, 0],), {}),
    (ValueError, "same batch shape", (X, X[:2]), {}),
    (RuntimeError, "4x2 and 3x5", (X[:, :2],), {}),
    (IndexError, "wrt=3 is out of range", (X,), {"wrt": 3}),
    (TypeError, "wrt must be", (X,), {"wrt": 1.0}),
    (TypeError, "wrt must be", (X,), {"wrt": [True]}),
    (ValueError, "each once", (X,), {"outputs": [0, -2]}),
    (ValueError, "outputs=slice", (X,), {"outputs": slice(0)}),
    (ValueError, "want must name", (X,), {"want": ["gradient"]}),
    (ValueError, "as many outputs as inputs", (X,), {"want": "divergence"}),
]


@pytest.mark.parametrize(("error", "message", "inputs", "options"), BAD_CALLS)
def test_bad_arguments(error, message, inputs, options):
    model = chain(3, 5, 2)
    for good in ({}, {"wrt": 1}, {"wrt": [1]}):
        batchops.derivatives(model, X, **good)
    with pytest.raises(error, match=message):
        batchops.derivatives(model, *inputs, **options)


def test_bad_models():
    with pytest.raises(TypeError, match="model must be"):
        batchops.jacobian(X, X)
    with pytest.raises(TypeError, match="returned dict"):
        batchops.jacobian(lambda x: {"u": x}, X)
    with pytest.raises(ValueError, match="lazy layers"):
        batchops.jacobian(nn.LazyLinear(2), X)
    with pytest.raises(ValueError, match=r"weights\[1\] must have shape \[out, 4\]"):
        batchops.MLP([X, X], None, "tanh")
    with pytest.raises(ValueError, match="activation must be"):
        batchops.MLP([X], None, "swirl")
