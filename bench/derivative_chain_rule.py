"""The derivatives of a stack of layers as an expert would write them out, for torch and for JAX.

`xp` holds one library's functions. A layer is a matrix of shape [in, out] and a bias. Tangents
and adjoints carry their direction in a leading dim, and have no batch dim until they need one.
"""

import itertools
import math

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _tanh(xp, x, y):
    slope = 1 - y * y
    return slope, lambda: -2 * y * slope


def _sigmoid(xp, x, y):
    slope = y * (1 - y)
    return slope, lambda: slope * (1 - 2 * y)


def _softplus(xp, x, y):
    gate = xp.sigmoid(x)
    return gate, lambda: gate * (1 - gate)


def _silu(xp, x, y):
    gate = xp.sigmoid(x)
    return gate + y * (1 - gate), lambda: gate * (1 - gate) * (2 + x - 2 * y)


def _gelu(xp, x, y):
    density = xp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return 0.5 + 0.5 * xp.erf(x / math.sqrt(2)) + x * density, lambda: density * (2 - x * x)


def _exponential_linear(scale, alpha):
    def derive(xp, x, y):
        tail = y + scale * alpha
        return xp.where(x > 0, scale, tail), lambda: xp.where(x > 0, 0, tail)

    return derive


# Each takes an activation's argument and value, and gives its slope and a call for its curvature.
DERIVATIVES = {
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "sin": lambda xp, x, y: (xp.cos(x), lambda: -y),
    "cos": lambda xp, x, y: (-xp.sin(x), lambda: -y),
    "softplus": _softplus,
    "silu": _silu,
    "gelu": _gelu,
    "elu": _exponential_linear(1.0, 1.0),
    "selu": _exponential_linear(SELU_SCALE, SELU_ALPHA),
    "relu": lambda xp, x, y: (xp.where(x > 0, xp.ones_like(x), 0), None),
    "leaky_relu": lambda xp, x, y: (xp.where(x > 0, xp.ones_like(x), 0.01), None),
}


class ChainRule:
    """Has a method for each quantity. What several of them need is computed once."""

    def __init__(self, xp, activation, layers, x):
        self.xp, self.layers = xp, layers
        self.matrices = [matrix for matrix, _ in layers]
        self.features, self.outputs = x.shape[-1], self.matrices[-1].shape[-1]
        self.inputs, self.slopes, self.curvatures = [x], [], []
        for layer in layers[:-1]:
            before = xp.linear(self.inputs[-1], *layer)
            self.inputs.append(xp.activations[activation](before))
            slope, curvature = DERIVATIVES[activation](xp, before, self.inputs[-1])
            self.slopes.append(slope)
            self.curvatures.append(curvature)
        self._tangents = []

    def tangents(self):
        """Of each activation's argument, [in, batch, width]."""
        if not self._tangents:
            self._tangents.append(self.matrices[0][:, None])
            for slope, matrix in zip(self.slopes, self.matrices[1:-1], strict=False):
                self._tangents.append((self._tangents[-1] * slope) @ matrix)
        return self._tangents

    def adjoints(self):
        """Of each activation's value, [out, batch, width]."""
        found = [self.matrices[-1].T[:, None]]
        for slope, matrix in zip(self.slopes[::-1], self.matrices[-2:0:-1], strict=False):
            found.append((found[-1] * slope) @ matrix.T)
        return found[::-1]

    def value(self):
        return self.xp.linear(self.inputs[-1], *self.layers[-1])

    def jacobian(self):
        if self.features <= self.outputs or self._tangents:
            columns = (self.tangents()[-1] * self.slopes[-1]) @ self.matrices[-1]
            return self.xp.moveaxis(columns, 0, -1)
        rows = (self.adjoints()[0] * self.slopes[0]) @ self.matrices[0].T
        return self.xp.moveaxis(rows, 0, 1)

    def divergence(self):
        diagonal = (self.tangents()[-1] * self.matrices[-1].T[:, None]).sum(0)
        return (diagonal * self.slopes[-1]).sum(-1)

    def _second_order(self, pair):
        """Carries forward the second derivatives along pair(tangents)."""
        carried = None
        steps = zip(self.tangents(), self.slopes, self.curvatures, self.matrices[1:], strict=True)
        for tangents, slope, curvature, matrix in steps:
            own = curvature() * pair(tangents)
            carried = (own if carried is None else own + slope * carried) @ matrix
        return carried

    def _from_adjoints(self, contract):
        """Sums contract(adjoints * curvature, tangents) over the activations."""
        steps = zip(self.adjoints(), self.curvatures, self.tangents(), strict=True)
        return sum(contract(a * curvature(), tangents) for a, curvature, tangents in steps)

    def laplacian(self):
        return self._second_order(lambda tangents: (tangents * tangents).sum(0))

    def hessian_diagonal(self):
        if self.outputs >= self.features:
            return self.xp.moveaxis(self._second_order(lambda t: t * t), 0, -1)
        return self._from_adjoints(lambda c, t: self.xp.einsum("obh,ibh->boi", c, t * t))

    def hessian(self):
        if self.outputs >= self.features:
            entries = self._second_order(lambda tangents: tangents[:, None] * tangents)
            return self.xp.moveaxis(entries, (0, 1), (2, 3))
        return self._from_adjoints(
            lambda c, t: self.xp.einsum("oibh,jbh->boij", c[:, None] * t, t),
        )

    def parameter_jacobian(self):
        """The weight's and then the bias's, for each layer."""
        xp, last = self.xp, self.layers[-1][1]
        shape = len(self.inputs[0]), self.outputs, self.outputs
        steps = zip(self.adjoints(), self.slopes, strict=True)
        biases = [xp.moveaxis(adjoints * slope, 0, 1) for adjoints, slope in steps]
        biases.append(xp.broadcast_to(xp.diag(xp.ones_like(last)), shape))
        weights = [xp.outer(b, x[:, None]) for b, x in zip(biases, self.inputs, strict=True)]
        return list(itertools.chain(*zip(weights, biases, strict=True)))


def by_chain_rule(xp, activation, want, layers, x):
    """A list of results. The last quantity is found first, since the others can reuse its parts."""
    rule = ChainRule(xp, activation, layers, x)
    if want == ("parameter_jacobian",):
        return rule.parameter_jacobian()
    return [getattr(rule, name)() for name in want[::-1]][::-1]
