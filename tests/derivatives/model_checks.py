"""Compares the public derivative functions with nested autograd on the model itself."""

import torch
from torch import nn

import batchops


def columns(output, batch):
    parts = output if isinstance(output, (tuple, list)) else [output]
    return torch.cat([part.reshape(*batch, -1) for part in parts], -1)


def by_autograd(model, *inputs):
    """The value, Jacobian and Hessian, all differentiable."""
    inputs = [x if x.requires_grad else x.clone().requires_grad_() for x in inputs]

    def rows(y):
        y = y + 0 * inputs[0][..., :1]
        found = [
            torch.autograd.grad(column.sum(), inputs, create_graph=True, materialize_grads=True)
            for column in y.unbind(-1)
        ]
        return torch.stack([torch.cat(row, -1) for row in found], -2)

    value = columns(model(*[x.clone() for x in inputs]), inputs[0].shape[:-1])
    jacobian = rows(value)
    return value, jacobian, rows(jacobian.flatten(-2)).unflatten(-2, jacobian.shape[-2:])


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-10)


def assert_matches(model, *inputs, parameters=(), reference=None):
    """Checks a float64 model's derivatives, and the gradients of a loss on them."""
    inputs = [x.clone().requires_grad_() for x in inputs]
    if isinstance(model, nn.Module):
        parameters = list(model.parameters())
    everything = batchops.derivatives(model, *inputs, want=("value", "jacobian", "hessian"))
    found = [
        everything.value,
        batchops.jacobian(model, *inputs),
        everything.hessian,
        batchops.laplacian(model, *inputs),
    ]
    expected = by_autograd(reference or model, *inputs)
    expected = [*expected, expected[2].diagonal(0, -2, -1).sum(-1)]
    assert_close(found, expected)

    def gradients(results):
        loss = sum(result.sin().sum() for result in results)
        return torch.autograd.grad(loss, [*inputs, *parameters], materialize_grads=True)

    assert_close(gradients(found), gradients(expected))


class Net(nn.Module):
    """A module with these members whose forward is `function(self, *inputs)`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)
        self.double()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def chain(*widths, activation=nn.Tanh):
    layers = []
    for features, width in zip(widths, widths[1:], strict=False):  # noqa: RUF007
        layers += [nn.Linear(features, width), activation()]
    return nn.Sequential(*layers[:-1]).double()


def around(function, **members):
    """A 3-6-2 net with `function(self, hidden)` in the middle."""
    return Net(
        lambda self, x: self.b(torch.tanh(self.middle(self, self.a(x)))),
        a=nn.Linear(3, 6),
        b=nn.Linear(6, 2),
        middle=function,
        **members,
    )


def points(*shape):
    return torch.randn(*shape, dtype=torch.float64)
