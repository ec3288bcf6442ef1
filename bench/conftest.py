"""Chooses the device, and ends each run with batchops against the fastest peer on each workload."""

import time
from collections import defaultdict

import pytest
import torch

RESULTS = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--device", help="where to run; by default a GPU if there is one")


def pytest_configure(config):
    config.addinivalue_line("markers", "only_on(*device_types): skip on any other device")


def read_clock_when_idle():
    torch.accelerator.synchronize()
    return time.perf_counter()


@pytest.fixture
def device(request, benchmark):
    """Where to run. On a GPU, each timing waits for it to finish."""
    present = torch.accelerator.current_accelerator(check_available=True)
    chosen = torch.device(request.config.getoption("device") or present or "cpu")
    only_on = request.node.get_closest_marker("only_on")
    if only_on and chosen.type not in only_on.args:
        pytest.skip(f"not for {chosen.type}")
    if chosen.type != "cpu":
        benchmark._timer = read_clock_when_idle
    return chosen


def pytest_benchmark_group_stats(config, benchmarks, group_by):
    config.stash[RESULTS] = benchmarks


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    workloads = defaultdict(dict)
    for result in config.stash.get(RESULTS, []):
        workloads[result["group"]][result["params"]["contender"]] = result["median"]
    terminalreporter.section("median times, and the fastest peer's over batchops'")
    for workload, times in workloads.items():
        ours = times.pop("batchops", None)
        if ours and times:
            peer = min(times, key=times.get)
            terminalreporter.line(
                f"{workload:<52}{ours * 1e6:>11,.1f} us {times[peer] / ours:>11,.2f}x  {peer}"
            )
