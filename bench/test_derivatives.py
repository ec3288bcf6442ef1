"""Derivatives of tanh nets, beside the fastest forms in torch and JAX.

The parameters require grad, as a user's do. Peers that need no backward run under no_grad, which
only helps them. Each result is checked against batchops before it is timed.
"""

import copy
import functools
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call, jacfwd, jacrev, vmap

import batchops


class Workload:
    def __init__(self, widths, batch, dtype=torch.float32):
        torch.manual_seed(0)
        self.widths, self.batch, self.dtype = widths, batch, dtype
        layers = []
        for features, width in itertools.pairwise(widths):
            layers += [nn.Linear(features, width, dtype=dtype), nn.Tanh()]
        self.model = nn.Sequential(*layers[:-1])
        self.x = torch.randn(batch, widths[0], dtype=dtype)

    @property
    def layers(self):
        return [(layer.weight, layer.bias) for layer in self.model[::2]]

    def on(self, device):
        if device.type == "mps" and self.dtype == torch.float64:
            pytest.skip("MPS has no float64")
        moved = copy.deepcopy(self)
        moved.model, moved.x = moved.model.to(device), moved.x.to(device)
        return moved

    def __str__(self):
        suffix = " float64" if self.dtype == torch.float64 else ""
        return f"{'-'.join(map(str, self.widths))} at {self.batch}{suffix}"


def chain_forward(layers, x):
    tangents = layers[0][0].T
    for (weight, bias), (following, _) in itertools.pairwise(layers):
        x = torch.addmm(bias, x, weight.T).tanh()
        tangents = (tangents * (1 - x * x)[:, None]) @ following.T
    return tangents.transpose(1, 2)


def chain_reverse(layers, x):
    slopes = []
    for weight, bias in layers[:-1]:
        x = torch.addmm(bias, x, weight.T).tanh()
        slopes.append(1 - x * x)
    adjoints = layers[-1][0]
    for slope, (weight, _) in zip(slopes[::-1], layers[-2::-1], strict=True):
        adjoints = (adjoints * slope[:, None]) @ weight
    return adjoints


def chain_laplacian(layers, x):
    tangents, laplacian = layers[0][0].T, 0
    for (weight, bias), (following, _) in itertools.pairwise(layers):
        x = torch.addmm(bias, x, weight.T).tanh()
        slope = 1 - x * x
        laplacian = (slope * (laplacian - 2 * x * tangents.square().sum(-2))) @ following.T
        tangents = (tangents * slope[:, None]) @ following.T
    return laplacian


def compiled(function, work, mode):
    if mode == "reduce-overhead" and not work.x.is_cuda:
        pytest.skip("graphs need CUDA")
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, mode=mode)


def chain_rule(work, mode=None):
    rule = chain_forward if work.widths[0] <= work.widths[-1] else chain_reverse
    return functools.partial(compiled(rule, work, mode) if mode else rule, work.layers, work.x)


def with_jax(build):
    """A contender from build(jax, net), which returns a function of the layers and the batch."""

    def contender(work):
        jax = pytest.importorskip("jax")
        if not work.x.is_cpu and jax.default_backend() == "cpu":
            pytest.skip("JAX has no GPU")
        device = jax.devices("cpu" if work.x.is_cpu else None)[0]

        def net(layers, x):
            for weight, bias in layers[:-1]:
                x = jax.numpy.tanh(x @ weight + bias)
            return x @ layers[-1][0] + layers[-1][1]

        def array(tensor):
            return jax.device_put(tensor.detach().cpu().numpy(), device)

        jax.config.update("jax_enable_x64", work.dtype == torch.float64)
        jax.config.update("jax_default_matmul_precision", "highest")  # no TF32, as in torch
        layers, x = [(array(weight.T), array(bias)) for weight, bias in work.layers], array(work.x)
        jitted = jax.jit(build(jax, net))
        return lambda: jitted(layers, x).block_until_ready()

    return contender


def per_sample(transform):
    return lambda work: functools.partial(vmap(transform(work.model)), work.x)


def public(name):
    return lambda work: functools.partial(getattr(batchops, name), work.model, work.x)


JACOBIAN = {
    "batchops": public("jacobian"),
    "vmap(jacfwd)": per_sample(jacfwd),
    "vmap(jacrev)": per_sample(jacrev),
    "chain rule": chain_rule,
    "chain rule compiled": functools.partial(chain_rule, mode="default"),
    "chain rule in CUDA graphs": functools.partial(chain_rule, mode="reduce-overhead"),
    "jax jacfwd": with_jax(lambda jax, net: jax.vmap(jax.jacfwd(net, 1), (None, 0))),
    "jax jacrev": with_jax(lambda jax, net: jax.vmap(jax.jacrev(net, 1), (None, 0))),
}

HESSIAN = {
    "batchops": public("hessian"),
    "vmap(jacfwd(jacrev))": per_sample(lambda model: jacfwd(jacrev(model))),
    "vmap(jacfwd(jacfwd))": per_sample(lambda model: jacfwd(jacfwd(model))),
    "vmap(jacrev(jacrev))": per_sample(lambda model: jacrev(jacrev(model))),
    "jax hessian": with_jax(lambda jax, net: jax.vmap(jax.hessian(net, 1), (None, 0))),
}


def func_parameter_jacobian(work):
    one_sample = jacrev(lambda parameters, x: functional_call(work.model, parameters, x))
    parameters = dict(work.model.named_parameters())
    return functools.partial(vmap(one_sample, (None, 0)), parameters, work.x)


PARAMETER_JACOBIAN = {
    "batchops": public("parameter_jacobian"),
    "vmap(jacrev)": func_parameter_jacobian,
}


def training_step(laplacian):
    """A contender that finds the gradients of a Laplacian loss, and returns the first weight's."""

    def contender(work):
        weights = list(work.model.parameters())

        def step():
            loss = laplacian(work.model, work.x).square().mean()
            return torch.autograd.grad(loss, weights, allow_unused=True)[0]

        return step

    return contender


def graphed_training_step(work):
    loss = compiled(lambda *args: chain_laplacian(*args).square().mean(), work, "reduce-overhead")
    layers, weights = work.layers, list(work.model.parameters())

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        return torch.autograd.grad(loss(layers, work.x), weights, allow_unused=True)[0]

    return step


def nested_autograd(model, x):
    x = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return sum(
        torch.autograd.grad(first[:, i].sum(), x, create_graph=True)[0][:, i]
        for i in range(x.shape[1])
    )


def jax_nested_jvp(jax, net):
    def loss(layers, x):
        def second(column):
            direction = jax.numpy.zeros_like(x).at[:, column].set(1)

            def derive(function):
                return lambda x: jax.jvp(function, (x,), (direction,))[1]

            return derive(derive(functools.partial(net, layers)))(x)

        return (sum(map(second, range(x.shape[1]))) ** 2).mean()

    def step(layers, x):
        # One array that depends on every gradient, so that none is optimised away.
        gradients = jax.grad(loss)(layers, x)
        return gradients[0][0].T + 0 * sum(each.sum() for each in jax.tree.leaves(gradients))

    return step


LAPLACIAN_STEP = {
    "batchops": training_step(batchops.laplacian),
    "nested autograd": training_step(nested_autograd),
    "chain rule in CUDA graphs": graphed_training_step,
    "jax nested jvp": with_jax(jax_nested_jvp),
}


def measure(benchmark, title, contenders, name, work, needs_grad=False):
    def as_tensors(result):
        return (
            result if isinstance(result, (torch.Tensor, dict)) else torch.tensor(np.array(result))
        )

    benchmark.group = f"{title} {work}"
    expected, run = contenders["batchops"](work)(), contenders[name](work)
    with torch.set_grad_enabled(needs_grad or name == "batchops"):
        torch.testing.assert_close(
            as_tensors(run()), expected, rtol=1e-3, atol=1e-5, check_device=False
        )
        benchmark(run)


@pytest.mark.parametrize("contender", JACOBIAN)
@pytest.mark.parametrize(
    "work",
    [
        Workload((1, 20, 20, 400), 100),
        Workload((2, 20, 20, 20, 20, 1), 10_000),
        Workload((3, 64, 64, 64, 3), 4096),
        Workload((12, 64, 64, 8), 1),
        Workload((12, 64, 64, 8), 10),
        Workload((3, 256, 256, 256, 1), 8192),
        Workload((3, 64, 64, 64, 3), 4096, torch.float64),
    ],
    ids=str,
)
def test_jacobian(benchmark, device, work, contender):
    measure(benchmark, "jacobian", JACOBIAN, contender, work.on(device))


@pytest.mark.parametrize("contender", ["batchops", "sgemm alone"])
def test_share_of_the_sgemm_rate(benchmark, device, contender):
    """A wide Jacobian beside nothing but the four large matrix products that it contains."""
    work = Workload((3, 256, 256, 256, 1), 8192).on(device)
    benchmark.group = f"jacobian {work} against sgemm"
    weight = work.layers[1][0].detach()
    hidden, result = torch.randn(2, 4 * work.batch, 256, device=device)
    if contender == "batchops":
        benchmark(batchops.jacobian, work.model, work.x)
    else:
        benchmark(torch.mm, hidden, weight, out=result)


@pytest.mark.parametrize("contender", HESSIAN)
@pytest.mark.parametrize(
    "work", [Workload((12, 64, 64, 8), 1), Workload((3, 64, 64, 64, 1), 4096)], ids=str
)
def test_hessian(benchmark, device, work, contender):
    measure(benchmark, "hessian", HESSIAN, contender, work.on(device))


@pytest.mark.parametrize("contender", PARAMETER_JACOBIAN)
@pytest.mark.parametrize(
    "work", [Workload((2, 20, 20, 20, 1), 2540), Workload((3, 64, 64, 64, 3), 1024)], ids=str
)
def test_parameter_jacobian(benchmark, device, work, contender):
    measure(benchmark, "parameter jacobian", PARAMETER_JACOBIAN, contender, work.on(device))


@pytest.mark.parametrize("contender", LAPLACIAN_STEP)
@pytest.mark.parametrize(
    "work", [Workload((2, 20, 20, 20, 1), 2540), Workload((2, 50, 50, 50, 50, 1), 2601)], ids=str
)
def test_laplacian_loss_and_backward(benchmark, device, work, contender):
    measure(
        benchmark,
        "laplacian and backward",
        LAPLACIAN_STEP,
        contender,
        work.on(device),
        needs_grad=True,
    )
