"""The derivative functions, at their usual shapes and at drawn ones."""

import itertools

import pytest
import torch

from derivative_chain_rule import DERIVATIVES
from derivative_work import Derivative
from workload import draw_size

DTYPES = (*[torch.float32] * 3, torch.float64, torch.bfloat16, torch.float16)
CURVED = [name for name in DERIVATIVES if "relu" not in name]
MOST_MULTIPLY_ADDS, MOST_ELEMENTS = 2e9, 2e7  # about 100 ms for the slower peers


def gpu_target(work):
    work.marks = [pytest.mark.gpu_target]
    return work


@pytest.mark.usual(
    gpu_target(Derivative((1, 20, 20, 400), 100, loop=True)),
    gpu_target(Derivative((2, 20, 20, 20, 20, 1), 10_000)),
    gpu_target(Derivative((3, 64, 64, 64, 3), 4096)),
    Derivative((12, 64, 64, 8), 1),
    Derivative((12, 64, 64, 8), 10),
    Derivative((3, 256, 256, 256, 1), 8192),
    Derivative((3, 64, 64, 64, 3), 4096, dtype=torch.float64),
    gpu_target(Derivative((3, 64, 64, 3), 1024, layer_norm=True)),
    Derivative((12, 64, 64, 8), 1, "hessian"),
    Derivative((3, 64, 64, 64, 1), 4096, "hessian"),
    Derivative((2, 20, 20, 20, 1), 2540, "parameter_jacobian"),
    Derivative((3, 64, 64, 64, 3), 1024, "parameter_jacobian"),
    gpu_target(Derivative((2, 20, 20, 20, 1), 2540, "laplacian", backward=True, loop=True)),
    gpu_target(Derivative((2, 50, 50, 50, 50, 1), 2601, "laplacian", backward=True)),
)
def test_usual_derivatives(measure):
    measure()


def is_affordable(work):
    """Judged by the plainest form of the chain rule, so as to favour no contender."""
    features, *hidden, outputs = work.widths
    weights = sum(a * b for a, b in itertools.pairwise(work.widths))
    fewer = min(features, outputs)
    passes, results = {
        "jacobian": (1 + fewer, outputs * features),
        "divergence": (1 + features, 1),
        "laplacian": (1 + 2 * features, outputs),
        "hessian_diagonal": (1 + 2 * features, outputs * features),
        "hessian": ((1 + features) * (1 + fewer), outputs * features**2),
        "parameter_jacobian": (1 + outputs, outputs * weights),
    }[work.want[-1]]
    scale = work.batch * (3 if work.backward else 1)
    elements = scale * (passes * (sum(hidden) + outputs) + results)
    return scale * passes * weights <= MOST_MULTIPLY_ADDS and elements <= MOST_ELEMENTS


def draw_derivative(rng, function, activations):
    options = {
        "dtype": rng.choice(DTYPES),
        "activation": rng.choice(list(activations)),
        "backward": rng.random() < 1 / 3,
        "layout": rng.choice(["dense", "dense", "transposed", "sliced"]),
        "as_mlp": rng.random() < 0.25,
    }
    while True:
        features = draw_size(rng, 1, 128)
        outputs = 1 if rng.random() < 0.25 else draw_size(rng, 1, 512)
        hidden = [draw_size(rng, 4, 2048) for _ in range(rng.choice([1, 2, 2, 3, 3, 4, 6]))]
        if rng.random() < 0.7:
            hidden = hidden[:1] * len(hidden)
        widths = (features, *hidden, features if function == "divergence" else outputs)
        work = Derivative(widths, draw_size(rng, 1, 100_000), function, slow_peers=False, **options)
        if is_affordable(work):
            return work


def jacobian(rng):
    return draw_derivative(rng, "jacobian", DERIVATIVES)


def value_and_jacobian(rng):
    return draw_derivative(rng, "value_and_jacobian", DERIVATIVES)


def divergence(rng):
    return draw_derivative(rng, "divergence", DERIVATIVES)


def laplacian(rng):
    return draw_derivative(rng, "laplacian", CURVED)


def hessian_diagonal(rng):
    return draw_derivative(rng, "hessian_diagonal", CURVED)


def hessian(rng):
    return draw_derivative(rng, "hessian", CURVED)


def derivatives(rng):
    return draw_derivative(rng, "derivatives", CURVED)


def parameter_jacobian(rng):
    return draw_derivative(rng, "parameter_jacobian", DERIVATIVES)


@pytest.mark.sweep(
    jacobian,
    value_and_jacobian,
    divergence,
    laplacian,
    hessian_diagonal,
    hessian,
    derivatives,
    parameter_jacobian,
)
def test_drawn_derivatives(measure):
    measure()
