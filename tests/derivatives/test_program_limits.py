"""Programs as users store them, and at the greatest depth that the kernels take."""

import io
import subprocess
import sys

import pytest
import torch
from torch import nn

import batchops

# The Jacobian of tanh(W x + b), as an exported program holds it.
FORMAT_1 = (
    "format 1;want jacobian;wrt 0 2;outputs 0 3;input 2 0;linear 3 0 0 1;activation 3 1 0 0 0"
)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_later_format_is_refused(device):
    tensors = [torch.ones(shape, device=device) for shape in [(4, 2), (3, 2), (3,)]]
    with pytest.raises(ValueError, match=r"'format 2'.*a later batchops"):
        torch.ops.batchops.derivatives(
            FORMAT_1.replace("format 1", "format 2"), tensors[:1], tensors[1:]
        )


def test_format_1_keeps_its_meaning():
    x, weight, bias = torch.randn(4, 2), torch.randn(3, 2), torch.randn(3)
    (got,) = torch.ops.batchops.derivatives(FORMAT_1, [x], [weight, bias])
    slopes = 1 - (x @ weight.T + bias).tanh().square()
    torch.testing.assert_close(got, slopes[..., None] * weight)


@pytest.mark.xfail(
    torch.__version__ >= "2.16", reason="a reading takes the exporter's own state for the model's"
)
def test_an_exported_program_saves_loads_and_runs_at_any_batch_size():
    class Forces(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(3, 9), nn.Tanh(), nn.Linear(9, 1))

        def forward(self, x):
            return batchops.jacobian(self.net, x)

    model, file, x = Forces(), io.BytesIO(), torch.rand(11, 3)
    dynamic = ({0: torch.export.Dim("batch")},)
    torch.export.save(torch.export.export(model, (torch.rand(6, 3),), dynamic_shapes=dynamic), file)
    file.seek(0)
    expected = torch.vmap(torch.func.jacrev(model.net))(x)
    torch.testing.assert_close(torch.export.load(file).module()(x), expected)


DEEP = """
import threading
from concurrent.futures import ThreadPoolExecutor
import torch
import batchops

def model(x):
    for _ in range(1300):
        x = x + 0.001 * x.sin()
    return x

def derive(x):
    assert batchops.explain(model, x).fused
    return batchops.derivatives(model, x, want=["divergence", "laplacian"])

x = torch.rand(3, 2, dtype=torch.float64, requires_grad=True)
threading.stack_size(512 << 10)
with ThreadPoolExecutor() as pool:
    got = pool.submit(derive, x).result()
(first,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
(second,) = torch.autograd.grad(first.sum(), x)
torch.testing.assert_close((got.divergence, got.laplacian), (first.sum(1), second))
"""


def test_a_program_of_thousands_of_steps_on_a_small_stack():
    run = subprocess.run([sys.executable, "-c", DEEP], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]
