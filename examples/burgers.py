"""Trains a physics-informed net for Burgers' equation with batchops and with autograd.

    u_t + u u_x = (0.01 / pi) u_xx,   u(x, 0) = -sin(pi x),   u(-1, t) = u(1, t) = 0

Both runs start from the same weights and see the same points. Needs the `examples` extra.
"""

import argparse
import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import trange

import batchops

VISCOSITY = 0.01 / math.pi


class Solution(nn.Module):
    """A tanh net, shaped so that the initial and boundary conditions hold exactly."""

    def __init__(self, width: int = 20, depth: int = 4) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(width if i else 2, width) for i in range(depth))
        self.out = nn.Linear(width, 1)
        for layer in self.hidden:
            nn.init.xavier_normal_(layer.weight, gain=5 / 3)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        h = torch.cat([x, 2 * t - 1], dim=1)
        for layer in self.hidden:
            h = torch.tanh(layer(h))
        return t * (1 - x**2) * self.out(h) - torch.sin(math.pi * x)


def residual_by_batchops(net: Solution, x: Tensor, t: Tensor) -> Tensor:
    found = batchops.derivatives(net, x, t, want=("value", "jacobian", "hessian_diagonal"))
    u_x, u_t = found.jacobian.unbind(-1)
    return u_t + found.value * u_x - VISCOSITY * found.hessian_diagonal[..., 0]


def residual_by_autograd(net: Solution, x: Tensor, t: Tensor) -> Tensor:
    x, t = x.detach().requires_grad_(), t.detach().requires_grad_()
    u = net(x, t)
    u_x, u_t = torch.autograd.grad(u.sum(), (x, t), create_graph=True)
    (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
    return u_t + u * u_x - VISCOSITY * u_xx


@dataclass
class Run:
    name: str
    net: Solution
    seconds: list[float]
    losses: list[float]


def train(
    name: str,
    residual: Callable[[Solution, Tensor, Tensor], Tensor],
    start: Solution,
    steps: int,
    points: int,
) -> Run:
    run = Run(name, copy.deepcopy(start), [], [])
    optimiser = torch.optim.Adam(run.net.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, steps, pct_start=0.05)
    generator = torch.Generator().manual_seed(0)
    began = time.perf_counter()
    progress = trange(steps, desc=f"{name:8}", unit="step")
    for _ in progress:
        x, t = torch.rand(2, points, 1, generator=generator)
        loss = residual(run.net, 2 * x - 1, t).square().mean()
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(run.net.parameters(), 1.0, foreach=True)
        optimiser.step()
        schedule.step()
        run.seconds.append(time.perf_counter() - began)
        run.losses.append(loss.item())
        progress.set_postfix_str(f"loss {run.losses[-1]:.1e}", refresh=False)
    return run


def exact(x: np.ndarray, t: np.ndarray) -> np.ndarray:
    """The Cole-Hopf solution, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(100)
    angle = math.pi * (x[..., None] - np.sqrt(4 * VISCOSITY * t)[..., None] * nodes)
    heat = weights * np.exp(-np.cos(angle) / (2 * math.pi * VISCOSITY))
    return -(np.sin(angle) * heat).sum(-1) / heat.sum(-1)


def predict(net: Solution, x: np.ndarray, t: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        u = net(*(torch.tensor(a, dtype=torch.float32).reshape(-1, 1) for a in (x, t)))
    return u.reshape(x.shape).numpy()


def plot(runs: list[Run], x: np.ndarray, t: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(13, 3.8), layout="constrained")
    field, slices, losses = figure.subplots(1, 3)
    u, truth = predict(runs[0].net, x, t), exact(x, t)

    figure.colorbar(field.pcolormesh(t, x, u, cmap="RdBu_r", vmin=-1, vmax=1), label="u")
    field.set(title=f"Solution trained with {runs[0].name}", xlabel="t", ylabel="x")

    for row, colour in ((25, "C2"), (50, "C4"), (100, "C5")):
        slices.plot(x[row], u[row], colour, linewidth=2.5, label=f"t = {t[row, 0]:g}")
    for row in (25, 50, 100):
        slices.plot(x[row], truth[row], "k--", linewidth=0.8, label="exact" if row == 25 else None)
    slices.set(title="Against the exact solution", xlabel="x", ylabel="u")
    slices.legend()

    for run in runs:
        label = f"{run.name}: {run.seconds[-1]:.1f} s"
        losses.semilogy(run.seconds, run.losses, linewidth=0.6, label=label)
    losses.set(title=f"The same {len(runs[0].losses)} steps", xlabel="wall time (s)", ylabel="loss")
    losses.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--points", type=int, default=2500, help="drawn afresh for each step")
    parser.add_argument("--plot", type=Path, default=Path("burgers.png"))
    arguments = parser.parse_args()
    if arguments.steps < 100 or arguments.points < 1 or not arguments.plot.parent.is_dir():
        parser.error("--steps must be 100 or more, --points positive, and --plot in a folder")

    torch.manual_seed(0)
    start = Solution()
    residuals = {"batchops": residual_by_batchops, "autograd": residual_by_autograd}
    runs = [train(*named, start, arguments.steps, arguments.points) for named in residuals.items()]

    x, t = np.meshgrid(np.linspace(-1, 1, 401), np.linspace(0, 1, 101))
    truth = exact(x, t)
    for run in runs:
        error = np.linalg.norm(predict(run.net, x, t) - truth) / np.linalg.norm(truth)
        print(f"{run.name}: {run.seconds[-1]:.1f} s, relative error {error:.1e}")
    print(f"batchops trained {runs[1].seconds[-1] / runs[0].seconds[-1]:.1f}x as fast")
    plot(runs, x, t, arguments.plot)
    print(f"wrote {arguments.plot}")


if __name__ == "__main__":
    main()
