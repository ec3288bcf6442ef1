"""Times the founding workloads beside stock torch, and verifies the results."""

import copy
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

import batchops
from batchops._cli.check import describe_build, report_verdict
from batchops._cli.progress import progress
from batchops._cli.workloads import (
    VGG19_CHANNELS,
    TanhNet,
    conv_stack,
    jacobian_by_autograd,
    shuffle_kernels_in_loops,
)


def demo() -> bool:
    """Run the two founding workloads beside stock torch."""
    torch.manual_seed(0)
    print(describe_build())
    return all([demo_shuffle(VGG19_CHANNELS), demo_jacobian(samples=100)])


def demo_shuffle(channels: Sequence[int]) -> bool:
    original = conv_stack(channels)
    stock, ours = copy.deepcopy(original), copy.deepcopy(original)
    before = _kernels(original)
    print(f"\nShuffle each of the {len(before):,} kernels of VGG19's conv layers", flush=True)
    with progress("the nested loop") as report:
        stock_seconds = _seconds(lambda: shuffle_kernels_in_loops(stock, report))
    our_seconds = _median_seconds(lambda: batchops.shuffle_weights_(ours))
    _print_times(
        "nested torch.randperm loop", stock_seconds, "batchops.shuffle_weights_", our_seconds
    )

    ours.load_state_dict(original.state_dict())
    batchops.shuffle_weights_(ours, seed=1)
    shuffled = _kernels(ours)
    batchops.shuffle_weights_(ours, seed=1, inverse=True)
    same_values = torch.equal(shuffled.sort().values, _kernels(stock).sort().values)
    stayed = (shuffled == before).float().mean().item()
    return report_verdict(
        f"kernels keep their values, {stayed:.1%} stay put (1 in 9 should), the seed undoes it",
        same_values and abs(stayed - 1 / 9) < 0.01 and torch.equal(_kernels(ours), before),
    )


def demo_jacobian(samples: int) -> bool:
    net, x = TanhNet(), torch.linspace(-1, 1, samples)[:, None]
    print(f"\nJacobian of a 1-20-20-400 tanh net at {samples} inputs", flush=True)
    stock: list[Tensor] = []
    with progress("torch.autograd.functional.jacobian"):
        stock_seconds = _seconds(lambda: stock.append(jacobian_by_autograd(net, x)))
    our_seconds = _median_seconds(lambda: batchops.jacobian(net, x))
    _print_times(
        "torch.autograd.functional.jacobian", stock_seconds, "batchops.jacobian", our_seconds
    )
    error = (batchops.jacobian(net, x) - stock[0]).abs().max().item()
    return report_verdict(f"the two differ by {error:.1e} at most", error < 1e-5)


def _kernels(convs: nn.Module) -> Tensor:
    return torch.cat(
        [weight.detach().view(-1, 9) for weight in convs.parameters() if weight.ndim == 4]
    )


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _median_seconds(call: Callable[[], object]) -> float:
    call()  # the first call reads the model and starts the threads
    deadline, times = time.perf_counter() + 0.5, [_seconds(call)]
    while time.perf_counter() < deadline:
        times.append(_seconds(call))
    return statistics.median(times)


def _print_times(stock: str, stock_seconds: float, ours: str, our_seconds: float) -> None:
    print(f"  {stock:<36}{stock_seconds * 1e3:>12,.3f} ms")
    print(f"  {ours:<36}{our_seconds * 1e3:>12,.3f} ms  {stock_seconds / our_seconds:,.0f}x faster")
