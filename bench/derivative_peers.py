"""Other ways to get a workload's derivatives. Each takes the workload and returns a call."""

import functools
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from derivative_chain_rule import DERIVATIVES, by_chain_rule
from workload import compiled

SHARED = ("sin", "cos", "exp", "where", "ones_like", "moveaxis", "einsum", "diag", "broadcast_to")

TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in (*SHARED, "sigmoid", "erf")},
    activations={
        name: getattr(torch, name, None) or getattr(functional, name) for name in DERIVATIVES
    },
    linear=lambda x, matrix, bias: functional.linear(x, matrix.T, bias),
    normalise=lambda x: functional.layer_norm(x, x.shape[-1:]),
    outer=lambda adjoint, x: adjoint[..., :, None] * x[..., None, :],
)


def in_torch(work, results):
    """Parameters require grad, as a user's do. no_grad spares a peer the graph, which helps it."""
    return work.with_backward(results) if work.backward else torch.no_grad()(results)


def chain_rule(work, mode=None):
    # Without hardware for it, float16 is many times slower than converting.
    widens = work.dtype == torch.float16 and work.x.is_cpu

    def rule(parameters, x):
        if widens:
            parameters, x = [each.float() for each in parameters], x.float()
        layers = [(w.T, b) for w, b in zip(parameters[::2], parameters[1::2], strict=True)]
        found = by_chain_rule(TORCH, work.activation, work.want, layers, x)
        return [each.to(work.dtype) for each in found] if widens else found

    call = functools.partial(compiled(rule, mode=mode) if mode else rule, work.parameters, work.x)
    return in_torch(work, call)


def chain_rule_in_cuda_graphs(work):
    if not work.x.is_cuda:
        pytest.skip("graphs need CUDA")
    call = chain_rule(work, "reduce-overhead")

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        return call()

    return step


def by_transforms(library, want, inner, net, parameters, x):
    """One sample's results. `inner` names the transform that takes the first derivative."""
    first = getattr(library, inner)
    function = functools.partial(net, parameters)

    def hessian_diagonal():
        def along(direction):
            slope = lambda x: library.jvp(function, (x,), (direction,))[1]
            return library.jvp(slope, (x,), (direction,))[1]

        return library.vmap(along, 0, 1)(library.identity(x))

    if want == ("parameter_jacobian",):
        return library.jacrev(net)(parameters, x)
    quantities = {
        "value": lambda: function(x),
        "jacobian": lambda: first(function)(x),
        "divergence": lambda: first(function)(x).diagonal().sum(),
        "laplacian": lambda: hessian_diagonal().sum(-1),
        "hessian_diagonal": hessian_diagonal,
        "hessian": lambda: library.jacfwd(first(function))(x),
    }
    return [quantities[name]() for name in want]


def torch_func(work, inner):
    names = ("jacfwd", "jacrev", "jvp", "vmap")
    library = SimpleNamespace(
        **{name: getattr(torch.func, name) for name in names},
        identity=lambda x: torch.eye(len(x), dtype=x.dtype, device=x.device),
    )

    def net(parameters, x):
        if parameters is None:
            return work.model(x)
        return work.forward(TORCH, [each.t() for each in parameters], x)

    parameters = work.parameters if work.function == "parameter_jacobian" else None
    sample = functools.partial(by_transforms, library, work.want, inner, net, parameters)
    return in_torch(work, functools.partial(torch.vmap(sample), work.x))


def reverse_over_reverse(work):
    hessian = torch.vmap(torch.func.jacrev(torch.func.jacrev(work.model)))
    return in_torch(work, lambda: [hessian(work.x)])


def with_jax(work, build):
    """build(jax, xp) returns a function of the parameters and the batch."""
    jax = pytest.importorskip("jax")
    if not work.x.is_cpu and jax.default_backend() == "cpu":
        pytest.skip("JAX has no GPU")
    jax.config.update("jax_enable_x64", work.dtype == torch.float64)
    jax.config.update("jax_default_matmul_precision", "highest")  # no TF32, as in torch
    jnp, device = jax.numpy, jax.devices("cpu" if work.x.is_cpu else None)[0]
    xp = SimpleNamespace(
        **{name: getattr(jnp, name) for name in SHARED},
        sigmoid=jax.nn.sigmoid,
        erf=jax.lax.erf,
        activations={
            name: getattr(jax.nn, name, None) or getattr(jnp, name) for name in DERIVATIVES
        }
        | {"gelu": functools.partial(jax.nn.gelu, approximate=False)},
        linear=lambda x, matrix, bias: x @ matrix + bias,
        normalise=jax.nn.standardize,
        outer=lambda adjoint, x: x[..., :, None] * adjoint[..., None, :],
    )
    function, dtype = build(jax, xp), jnp.dtype(work.dtype_name)
    # On the CPU, XLA is faster when it does not round a half type after each step.
    computed = jnp.promote_types(dtype, jnp.float32) if work.x.is_cpu else dtype

    def step(parameters, x):
        parameters, x = jax.tree.map(lambda each: each.astype(computed), (parameters, x))
        if work.backward:
            found, pull = jax.vjp(lambda parameters: function(parameters, x), parameters)
            found = pull(found)[0]
        else:
            found = function(parameters, x)
        return [each.astype(dtype) for each in found]

    def array(tensor):
        return jax.device_put(tensor.detach().cpu().double().numpy().astype(dtype), device)

    parameters, x = [array(each.t()) for each in work.parameters], array(work.x)
    jitted = jax.jit(step)

    def call():
        results = jitted(parameters, x)
        results[0].block_until_ready()  # they are all ready at once
        return results

    return call


def jax_chain_rule(work):
    def build(jax, xp):
        def rule(parameters, x):
            layers = list(zip(parameters[::2], parameters[1::2], strict=True))
            return by_chain_rule(xp, work.activation, work.want, layers, x)

        return rule

    return with_jax(work, build)


def jax_transforms(work, inner):
    def build(jax, xp):
        library = SimpleNamespace(
            **{name: getattr(jax, name) for name in ("jacfwd", "jacrev", "jvp", "vmap")},
            identity=lambda x: jax.numpy.eye(len(x), dtype=x.dtype),
        )
        net = functools.partial(work.forward, xp)
        return jax.vmap(functools.partial(by_transforms, library, work.want, inner, net), (None, 0))

    return with_jax(work, build)


def jax_nested_jvp(work):
    """A Laplacian with its directions unrolled, which suits a few of them."""

    def build(jax, xp):
        def laplacian(parameters, x):
            def second(column):
                direction = jax.numpy.zeros_like(x).at[:, column].set(1)
                derive = lambda function: lambda x: jax.jvp(function, (x,), (direction,))[1]
                return derive(derive(functools.partial(work.forward, xp, parameters)))(x)

            return [sum(map(second, range(x.shape[1])))]

        return laplacian

    return with_jax(work, build)


def backward_for_each_output(work):
    def jacobian():
        x = work.x.clone().requires_grad_()
        columns = work.model(x).unbind(-1)
        rows = [torch.autograd.grad(y.sum(), x, retain_graph=True)[0] for y in columns]
        return [torch.stack(rows, 1)]

    return jacobian


def nested_autograd(work):
    def laplacian():
        x = work.x.clone().requires_grad_()
        (first,) = torch.autograd.grad(work.model(x).sum(), x, create_graph=True)
        seconds = (
            torch.autograd.grad(first[:, i].sum(), x, create_graph=True)[0][:, i]
            for i in range(x.shape[1])
        )
        return [sum(seconds)]

    return work.with_backward(laplacian)
