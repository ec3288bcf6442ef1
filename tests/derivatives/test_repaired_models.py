"""Models that autograd alone would get wrong, or would not run."""

import pytest
import torch
from model_checks import around, assert_close, assert_matches, by_autograd, chain, points
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

import batchops

pytestmark = pytest.mark.filterwarnings("ignore:To copy construct")


def set_flag(x):
    x = x.detach()
    x.requires_grad = True
    return x


@pytest.mark.parametrize(
    "ready",
    [
        lambda x: x.clone().detach().requires_grad_(True),
        lambda x: x.detach().clone().requires_grad_(),
        lambda x: x.data.requires_grad_(),
        lambda x: torch.tensor(x, requires_grad=True),
        set_flag,
    ],
)
def test_tensor_that_is_readied_for_autograd(ready):
    net = chain(3, 4, 3)
    assert_matches(
        lambda x: x + net(ready(x.sin())).erf(),
        points(4, 3),
        parameters=list(net.parameters()),
        reference=lambda x: x + net(x.sin()).erf(),
    )


def test_force_field_without_create_graph():
    energy = chain(3, 4, 1)

    def step(x, create_graph=False):
        at = x if create_graph else x.detach().requires_grad_()
        return x - torch.autograd.grad(energy(at).sum(), at, create_graph=create_graph)[0]

    weights = [energy[0].weight, energy[2].weight]
    assert_matches(step, points(4, 3), parameters=weights, reference=lambda x: step(x, True))


@pytest.mark.parametrize("middle", [torch.sin, torch.erf, lambda h: F.layer_norm(h.erf(), (6,))])
def test_tensors_made_under_inference_mode(middle):
    def make():
        torch.manual_seed(0)
        model = around(lambda s, h: middle(h * s.code * s.a.bias.exp()), code=points(4, 6))
        return model, points(4, 3)

    model, x = make()
    expected = batchops.hessian(model, x), batchops.parameter_jacobian(model, x)
    with torch.inference_mode():
        model, x = make()
        for _ in range(2):
            found = batchops.hessian(model, x), batchops.parameter_jacobian(model, x)
            assert_close(found, expected)


def test_writes_to_an_inference_tensor_happen_once():
    with torch.inference_mode():
        model = around(lambda s, h: h * s.count.add_(1), count=points(1).zero_())
        batchops.jacobian(model, points(4, 3))
    assert model.count == 1


@pytest.mark.parametrize(
    ("middle", "by_hand"),
    [
        (
            lambda s, h: torch.cdist(h, s.centres),
            lambda s, h: (h[:, None] - s.centres).square().sum(-1).sqrt(),
        ),
        (lambda s, h: F.hardsigmoid(4 * h), lambda s, h: (4 * h / 6 + 0.5).clamp(0, 1)),
    ],
)
def test_ops_whose_derivatives_torch_lacks(middle, by_hand):
    model, x = around(middle, centres=nn.Parameter(points(6, 6))), points(4, 3)

    def reference(x):
        return model.b(by_hand(model, model.a(x)).tanh())

    assert_matches(model, x, reference=reference)
    with torch.no_grad():
        found = batchops.jacobian(model, x)
    assert_close(found, by_autograd(reference, x)[1])


class Marked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


class InNumpy(Marked):
    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().numpy()
        return torch.from_numpy(3 * x**2 * grad.detach().numpy())


@pytest.mark.parametrize("cube", [Marked, InNumpy])
def test_backward_that_is_not_differentiable_gives_no_silent_zeros(cube):
    model, x = around(lambda s, h: cube.apply(h)), points(4, 3)
    value, jacobian = batchops.value_and_jacobian(model, x)
    assert_close(jacobian, by_autograd(lambda t: model.b((model.a(t) ** 3).tanh()), x)[1])
    value.sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match=cube.__name__):
        torch.autograd.grad(jacobian.sum(), model.a.weight)
    with pytest.raises(ValueError, match=cube.__name__):
        batchops.laplacian(model, x)
