"""How many kernels each call takes, and what happens past the largest grid."""

import contextlib
import functools
import itertools

import pytest
import torch

import batchops
from batchops._cli.workloads import conv_stack
from emulator import emulate


@pytest.fixture(
    params=[
        pytest.param(name, marks=getattr(pytest.mark, name))
        for name in ("emulated_cuda", "emulated_metal", "cuda")
    ]
)
def count_launches(request):
    """A function that gives the number of kernels a call launches, apart from torch's own."""
    with contextlib.ExitStack() as stack:
        if request.param == "cuda":
            stack.enter_context(request.getfixturevalue("cuda"))
        else:
            launches = stack.enter_context(emulate(request.param.removeprefix("emulated_")))

        def count(call):
            call()  # the first Metal call makes trial launches
            if request.param != "cuda":
                launches.clear()
                call()
                return len(launches)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
                call()
                torch.cuda.synchronize()
            on_gpu = [e for e in trace.events() if e.device_type == torch.autograd.DeviceType.CUDA]
            return sum("batchops::gpu" in event.name for event in on_gpu)

        count.is_metal = request.param == "emulated_metal"
        yield count


def test_permutations(count_launches):
    x, perm, lengths = torch.randn(4, 3000), torch.randperm(3000), torch.tensor([5, 900, 0, 3000])
    dst = torch.empty_like(x)
    for launches, call in [
        (1, lambda: batchops.randperm_batched(500, 9)),
        (1, lambda: batchops.randperm_batched(1, 10_000)),
        (1, lambda: batchops.randperm_batched(4, 3000, k=100, sort=True, lengths=lengths)),
        (1, lambda: batchops.shuffle(x, 1, per=0)),
        (1, lambda: batchops.shuffle_(x[:, :2048], 1, per=0)),
        (1, lambda: batchops.shuffle_(x, 0)),
        (2, lambda: batchops.shuffle_(x, 1, per=0)),
        (1, lambda: batchops.permute_copy_(dst, x, perm, 1, check=False)),
        (2, lambda: batchops.permute_copy_(dst, x, perm, 1)),
        (2, lambda: batchops.apply_permutation(x, perm, 1)),
        (0, lambda: batchops.shuffle(x[:0], 1)),
    ]:
        assert count_launches(call) == launches


def tanh_net(*widths):
    layers = [(torch.nn.Linear(*pair), torch.nn.Tanh()) for pair in itertools.pairwise(widths)]
    return torch.nn.Sequential(*itertools.chain(*layers))[:-1]


@pytest.mark.parametrize(
    "widths", [(2, 20, 20, 20, 1), (2, 50, 50, 50, 50, 1), (3, 64, 64, 64, 3), (1, 20, 20, 400)]
)
def test_derivatives(count_launches, widths):
    net, x = tanh_net(*widths), torch.randn(3, widths[0])
    for function in batchops.jacobian, batchops.laplacian, batchops.hessian:
        assert count_launches(functools.partial(function, net, x)) == 1
    assert count_launches(lambda: batchops.laplacian(net, x).square().mean().backward()) == 1 + 2
    assert count_launches(lambda: batchops.jacobian(net, x[:0])) == 0


def test_other_derivatives(count_launches):
    net, x = tanh_net(64, 64, 64), torch.randn(2, 64)
    assert count_launches(lambda: batchops.jacobian(net, x)) == 1
    net, x = tanh_net(2, 20, 20, 1), torch.randn(3, 2, requires_grad=True)
    assert count_launches(lambda: batchops.parameter_jacobian(net, x)) == 1
    net.requires_grad_(False)
    assert count_launches(lambda: batchops.laplacian(net, x).sum().backward()) == 1 + 1
    # Torch multiplies the values, and then the tangents, by each of two large matrices.
    net = tanh_net(2, 200, 200, 200, 2)
    assert count_launches(lambda: batchops.jacobian(net, x)) == 5


def test_a_model_shaped_like_vgg19(count_launches):
    net = torch.nn.Sequential(
        conv_stack([3, *[4] * 16]), *(torch.nn.Linear(60, 60) for _ in range(3))
    )
    launches = count_launches(lambda: batchops.shuffle_weights_(net))
    assert launches == (16 + 3 * 2 if count_launches.is_metal else 4)


@pytest.mark.emulated_cuda
def test_blocks_loop_over_more_work_than_the_largest_grid():
    rows, n = 4100, 1025  # one task a row
    expected = batchops.randperm_batched(rows, n, seed=1, dtype=torch.int16)
    with emulate("cuda"):
        perm = batchops.randperm_batched(rows, n, seed=1, dtype=torch.int16)
        x = batchops.permute_copy_(*[torch.arange(n).repeat(rows, 1)] * 2, perm, 1)
        assert torch.equal(perm, expected) and torch.equal(x, expected.long())
        batchops.shuffle_(x, 1, per=0, seed=1, inverse=True)
    assert (x == torch.arange(n)).all()
