"""The public derivative functions on each device, and what only a real card can show of them."""

import copy

import pytest
import torch
from torch import nn

import batchops
from emulator import emulate


class Net(nn.Module):
    """Makes constants on its input's device, and holds one that stays on the CPU."""

    def __init__(self, width, depth=2):
        super().__init__()
        self.first = nn.Linear(2, width)
        self.hidden = nn.ModuleList(nn.Linear(width, width) for _ in range(depth - 1))
        self.scale = torch.tensor(0.5, device="cpu")

    def forward(self, x):
        h = self.first(x.to(self.first.weight.device) * self.scale).tanh()
        for layer in self.hidden:
            h = torch.sin(layer(h) + torch.ones_like(h))
        return h.mean(-1, keepdim=True)


def training_step(net, x):
    laplacian = batchops.laplacian(net, x)
    gradients = torch.autograd.grad(laplacian.square().sum(), list(net.parameters()))
    return [laplacian.detach(), *gradients, batchops.jacobian(net, x).detach()]


def assert_matches_the_cpu(results, net, x):
    expected = training_step(copy.deepcopy(net).cpu(), x.cpu())
    for got, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(got.cpu(), wanted, rtol=0, atol=1e-4 * wanted.abs().max().item())


# On chip, with too many commands for one launch's parameters, and wide.
NETS = pytest.mark.parametrize(("width", "depth"), [(20, 3), (4, 20), (200, 2)])


def test_a_model_is_fused_on_every_back_end(back_end):
    net, x = Net(8), torch.randn(5, 2)
    assert batchops.explain(net, x).fused
    expected = torch.vmap(torch.func.jacrev(net))(x)
    torch.testing.assert_close(batchops.jacobian(net, x), expected)
    with torch.autocast(x.device.type):
        torch.testing.assert_close(batchops.jacobian(net, x), expected)


@pytest.mark.emulated_metal
def test_metal_refuses_float64():
    net, x = nn.Linear(2, 2).double(), torch.randn(3, 2).double()
    with emulate("metal"), pytest.raises(ValueError, match="must not be float64 on an Apple GPU"):
        batchops.jacobian(net, x)


@pytest.mark.cuda
@NETS
def test_nothing_waits_for_the_device(cuda, width, depth):
    net, x = Net(width, depth).to(cuda), torch.randn(3000, 2, device=cuda)
    training_step(net, x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = training_step(net, x)
        batchops.parameter_jacobian(net, x[:10])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_matches_the_cpu(results, net, x)


@pytest.mark.cuda
@NETS
def test_a_graph_replays_on_new_values_after_its_plan_is_forgotten(cuda, width, depth):
    net, x = Net(width, depth).to(cuda), torch.randn(3000, 2, device=cuda)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        training_step(net, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        results = training_step(net, x)
    for other in range(1, 600):
        batchops.jacobian(nn.Linear(2, other, device=cuda), x[:1])
    torch.cuda.empty_cache()
    x.normal_()
    nn.init.normal_(net.first.weight)
    graph.replay()
    assert_matches_the_cpu(results, net, x)


@pytest.mark.cuda
@NETS
def test_the_backward_is_deterministic_and_its_memory_bounded(cuda, width, depth):
    net, x = Net(width, depth).to(cuda), torch.randn(10**6, 2, device=cuda)
    first = training_step(net, x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.testing.assert_close(training_step(net, x), first, rtol=0, atol=0)
    assert torch.cuda.max_memory_allocated() - before < 256 << 20


@pytest.mark.cuda
def test_a_model_that_moves_between_devices(cuda):
    net, x = Net(8), torch.randn(5, 2)
    expected = batchops.jacobian(net, x)
    torch.testing.assert_close(batchops.jacobian(net.to(cuda), x.to(cuda)).cpu(), expected)
    with pytest.raises(TypeError, match=r"on cpu, but the model's parameters are .* on cuda"):
        batchops.jacobian(net.first, x)
