"""The derivative functions inside torch.compile, and on compiled models."""

import pytest
import torch
from model_checks import around, assert_close, by_autograd, chain, points
from torch import nn

import batchops
from batchops._derivatives import reading

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def programs(monkeypatch):
    """The layer programs that have been handed to the kernels."""
    seen, prepare = [], reading.prepare
    monkeypatch.setattr(reading, "prepare", lambda *args: seen.append(args[0]) or prepare(*args))
    return seen


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


MODELS = {
    "chain": (True, lambda: chain(3, 5, 2)),
    "derived": (
        True,
        lambda: around(lambda s, h: torch.sin(h * s.a.bias.exp()).relu_() + h[:, :1]),
    ),
    "weight norm": (True, lambda: nn.utils.weight_norm(nn.Linear(3, 2).double())),
    "parametrised": (True, lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2).double())),
    "layer norm": (True, lambda: around(lambda s, h: s.norm(h), norm=nn.LayerNorm(6))),
    "unfused norm": (False, lambda: around(lambda s, h: s.norm(h.erf()), norm=nn.LayerNorm(6))),
    "index": (False, lambda: around(lambda s, h: h[:, s.order], order=torch.randperm(6))),
}


@pytest.mark.parametrize("name", MODELS)
def test_training_step(name, programs):
    fused, make = MODELS[name]
    model, x = make(), points(4, 3).requires_grad_()

    def loss(x):
        found = batchops.derivatives(lambda t: model(t), x, wrt=[0, 2])
        return (found.value.sum() + found.jacobian.sum()) * found.hessian_diagonal.cos().sum()

    def with_gradients(value):
        return value, torch.autograd.grad(value, [x, *model.parameters()], materialize_grads=True)

    found = with_gradients(compiled(loss)(x))
    assert bool(programs) == fused
    assert_close(found, with_gradients(loss(x)))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_every_function(backend):
    net, x = chain(3, 5, 3), points(4, 3)
    unfused = around(lambda s, h: h.erf())

    def everything(x):
        functions = [batchops.jacobian, batchops.value_and_jacobian, batchops.divergence]
        functions += [batchops.laplacian, batchops.hessian, batchops.parameter_jacobian]
        return [function(net, x) for function in functions], batchops.parameter_jacobian(unfused, x)

    with torch.no_grad():
        assert_close(compiled(everything, backend)(x), everything(x))


def test_a_stored_view_of_a_parameter_counts_as_it_does_eagerly():
    model, x = around(lambda s, h: h.tanh() * s.stored[0]), points(4, 3)
    model.stored = [model.a.weight[:, 0]]
    jacobians = lambda x: batchops.parameter_jacobian(model, x)
    assert_close(torch.compile(jacobians, backend="aot_eager")(x), jacobians(x))


def test_changes_to_the_model():
    model, x = around(lambda s, h: s.gain * h, gain=1.0), points(4, 3)
    jacobian = compiled(lambda x: batchops.jacobian(model, x))
    changes = [
        lambda: None,
        lambda: model.a.weight.data.mul_(2),
        lambda: setattr(model, "gain", 2.0),
        lambda: setattr(model, "gain", 3.0),
        lambda: setattr(model, "b", chain(6, 4, 1)),
        lambda: model.a.register_forward_hook(lambda module, inputs, output: 2 * output),
    ]
    for change in changes:
        change()
        assert_close(jacobian(x), by_autograd(model, x)[1])


@pytest.mark.parametrize("dynamic", [None, True])
def test_many_batch_sizes(dynamic, programs):
    net = chain(4, 5, 2)

    def jacobian(x, t):
        return batchops.jacobian(lambda x: net(torch.cat([x, t], -1)), x)

    fast = compiled(jacobian, dynamic=dynamic)
    for batch in range(6, 18):
        x, t = points(batch, 3), points(batch, 1)
        assert_close(fast(x, t), by_autograd(net, torch.cat([x, t], -1))[1][..., :3])
    assert len(programs) == (1 if dynamic else 2)


def test_dependence_on_the_batch_size():
    model = around(lambda s, h: h.view(h.shape[0], -1) / h.shape[0])
    jacobian = compiled(lambda x: batchops.jacobian(model, x))
    for batch in range(4, 16):
        x = points(batch, 3)
        assert_close(jacobian(x), by_autograd(model, x)[1])


def test_refusal():
    model = around(lambda s, h: h - h.mean(0))
    with pytest.raises(Exception, match=r"mean in .* mixes the samples"):
        compiled(lambda x: batchops.jacobian(model, x))(points(4, 3))


@pytest.mark.parametrize(
    "middle", [lambda s, h: h * 2 if h.isfinite().all() else h, lambda s, h: Cube.apply(h)]
)
def test_graph_break_in_the_model(middle):
    model, x = around(middle).requires_grad_(False), points(4, 3)
    hessian = torch.compile(lambda x: batchops.hessian(model, x) + 1, backend="aot_eager")
    assert_close(hessian(x), by_autograd(model, x)[2] + 1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_grad_inside_the_model_and_outside(mode):
    def gated(self, h):
        with torch.no_grad():
            gate = h.sigmoid()
        return h * gate

    x = points(4, 3)
    for model in (around(gated), chain(3, 4, 2)):
        expected = by_autograd(model, x)[1]
        with mode():
            assert_close(compiled(batchops.jacobian)(model, x), expected)


@pytest.mark.parametrize("middle", [torch.sin, torch.erf])
def test_compiled_model(middle):
    model, x = around(lambda s, h: middle(h)), points(4, 3)
    fast = torch.compile(model, backend="aot_eager")
    for _ in range(2):
        assert_close(batchops.hessian(fast, x), by_autograd(model, x)[2])
    assert batchops.explain(fast, x).fused == (middle is torch.sin)
