"""parameter_jacobian names each parameter as the model does, on every path."""

import pytest
import torch
from model_checks import around, assert_close, chain, points
from torch import nn

import batchops


def by_autograd(model, x, named):
    y = model(x)
    rows = [
        torch.autograd.grad(entry, list(named.values()), retain_graph=True, materialize_grads=True)
        for entry in y.flatten()
    ]
    stacked = [torch.stack(column).unflatten(0, y.shape) for column in zip(*rows, strict=True)]
    return dict(zip(named, stacked, strict=True))


MIDDLES = {
    "unused parameters": lambda s, h: h,
    "used twice": lambda s, h: s.square(s.square(h).sin()),
    "derived": lambda s, h: s.normed(h) * s.square.bias.exp() + s.square(h),
    "a row for each sample": lambda s, h: h * s.rows,
    "rows from parameters": lambda s, h: h * s.square(s.rows),
    "unfused": lambda s, h: s.square(h).softmax(-1),
    "unfused, with rows": lambda s, h: h.erf() * s.rows,
    "batch size": lambda s, h: h.erf() * len(h),
    "branch": lambda s, h: h * 2 if h.isfinite().all() else h,
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", MIDDLES)
def test_modules(name, mode):
    torch.manual_seed(0)
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))
    model = around(MIDDLES[name], square=nn.Linear(6, 6), normed=normed, rows=points(3, 6))
    x = points(3, 3)
    for _ in range(2):
        expected = by_autograd(model, x, dict(model.named_parameters()))
        with mode():
            assert_close(batchops.parameter_jacobian(model, x), expected)
        model.square.weight.data.mul_(2)


@pytest.mark.parametrize("activation", [torch.tanh, torch.erf])
def test_callables_and_frozen_parameters(activation):
    first, second, x = chain(3, 4), chain(4, 2), points(2, 2, 3)

    def both(t):
        return second(activation(first(t)))

    named = dict(nn.ModuleDict({"first": first, "second": second}).named_parameters())
    expected = by_autograd(both, x, named)
    mlp = batchops.MLP([first[0].weight, second[0].weight], [first[0].bias, None], activation)
    assert_close(
        batchops.parameter_jacobian(mlp, x), by_autograd(mlp, x, dict(mlp.named_parameters()))
    )
    first.requires_grad_(False)
    assert_close(batchops.parameter_jacobian(both, x), expected)
    assert list(batchops.parameter_jacobian(lambda t: first(t), x)) == ["0.weight", "0.bias"]
    with pytest.raises(TypeError, match="no parameters"):
        batchops.parameter_jacobian(torch.sin, x)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, weight):
        ctx.save_for_backward(h, weight)
        return h @ weight

    @staticmethod
    def backward(ctx, grad):
        h, weight = ctx.saved_tensors
        return grad @ weight.T, h.T @ grad


INDIRECT_USES = {
    "in a list": lambda s, h: h @ s.listed[0],
    "a stored view": lambda s, h: h @ s.listed[1],
    "a stored slice": lambda s, h: h * s.listed[2],
    "computed before the call": lambda s, h: h @ s.listed[3],
    "in a custom Function": lambda s, h: Product.apply(h, s.listed[0]),
    "handed back in a tuple": lambda s, h: (
        h @ torch.broadcast_tensors(s.square.weight, s.square.weight)[0]
    ),
}


@pytest.mark.parametrize("activation", [torch.tanh, torch.erf])
@pytest.mark.parametrize("name", INDIRECT_USES)
def test_every_use_of_a_parameter_counts(name, activation):
    use = INDIRECT_USES[name]
    model = around(lambda s, h: use(s, activation(s.square(h))), square=nn.Linear(6, 6))
    weight, x = model.square.weight, points(3, 3)
    model.listed = [weight, weight.T, weight[2], 2 * weight]
    for _ in range(2):
        expected = by_autograd(model, x, dict(model.named_parameters()))
        assert_close(batchops.parameter_jacobian(model, x), expected)


def test_a_method_of_an_unfused_mlp():
    mlp, x = batchops.MLP([points(4, 3), points(2, 4)], None, torch.erf), points(2, 3)
    assert_close(batchops.parameter_jacobian(mlp.__call__, x), batchops.parameter_jacobian(mlp, x))
