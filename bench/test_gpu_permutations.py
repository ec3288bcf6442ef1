"""Each permutation op on a GPU, beside the fastest forms in torch and JAX."""

import pytest
import torch

import batchops
from batchops._cli.workloads import conv_stack

pytestmark = pytest.mark.only_on("cuda", "mps")


def by_argsort(rows, n, device):
    return torch.rand(rows, n, device=device).argsort()


def in_jax(rows, n):
    jax = pytest.importorskip("jax")
    if jax.default_backend() == "cpu":
        pytest.skip("JAX has no GPU")
    draw = jax.jit(
        lambda key: jax.vmap(lambda row: jax.random.permutation(row, n))(
            jax.random.split(key, rows)
        )
    )
    key = jax.random.key(0)
    return lambda: draw(key).block_until_ready()


def measure(benchmark, group, call):
    benchmark.group = group
    call()
    benchmark(call)


@pytest.mark.parametrize("contender", ["batchops", "rand().argsort()", "compiled argsort", "JAX"])
@pytest.mark.parametrize(("rows", "n"), [(262_144, 9), (8192, 196), (2048, 1024), (64, 50_000)])
def test_randperm_batched(benchmark, device, rows, n, contender):
    if contender == "batchops":
        call = lambda: batchops.randperm_batched(rows, n, device=device)
    elif contender == "JAX":
        call = in_jax(rows, n)
    else:
        draw = torch.compile(by_argsort, dynamic=False) if "compiled" in contender else by_argsort
        call = lambda: draw(rows, n, device)
    measure(benchmark, f"randperm {rows}x{n} (target 3x)", call)


@pytest.mark.parametrize("contender", ["batchops", "torch.randperm"])
@pytest.mark.parametrize("n", [10**6, 10**7, 10**8])
def test_one_row(benchmark, device, n, contender):
    calls = {
        "batchops": lambda: batchops.randperm_batched((), n, device=device),
        "torch.randperm": lambda: torch.randperm(n, device=device),
    }
    measure(benchmark, f"one row of {n} (target 3x)", calls[contender])


def shuffle_by_argsort(weight):
    kernels = weight.detach().flatten(0, 1).flatten(1)
    kernels.copy_(kernels.gather(1, by_argsort(*kernels.shape, weight.device)))


@pytest.mark.parametrize("contender", ["batchops", "gather by argsort"])
@pytest.mark.parametrize("side", [3, 5, 7])
def test_conv_kernels(benchmark, device, side, contender):
    weight = torch.randn(512, 512, side, side, device=device)
    calls = {
        "batchops": lambda: batchops.shuffle_(weight, (2, 3), per=(0, 1)),
        "gather by argsort": lambda: shuffle_by_argsort(weight),
    }
    measure(benchmark, f"conv kernels {side}x{side} (target 5x)", calls[contender])


@pytest.mark.parametrize("contender", ["batchops", "gather by argsort"])
def test_vgg19(benchmark, device, contender):
    net = conv_stack().to(device)
    calls = {
        "batchops": lambda: batchops.shuffle_weights_(net),
        "gather by argsort": lambda: [shuffle_by_argsort(conv.weight) for conv in net],
    }
    measure(benchmark, "VGG19 conv layers (target 1,000 us)", calls[contender])


@pytest.mark.parametrize("contender", ["batchops", "plain copy_"])
@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("shape", [(16_384, 16_384), (500_000, 256)], ids=str)
def test_copy_rows(benchmark, device, shape, check, contender):
    src, dst = torch.randn(2, *shape, device=device)
    perm = torch.randperm(len(src), device=device)
    calls = {
        "batchops": lambda: batchops.permute_copy_(dst, src, perm, 0, check=check),
        "plain copy_": lambda: dst.copy_(src),
    }
    measure(benchmark, f"rows {shape}, check={check} (target 0.8x)", calls[contender])
