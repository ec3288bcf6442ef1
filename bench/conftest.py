"""Turns workloads into pytest-benchmark tests, one for each contender."""

import copy
import functools
import os
import time

import pytest
import torch

from memory import peak_bytes
from races import read_races
from tables import each_workload
from workload import Dice

RESULTS = pytest.StashKey()
SHORTEST_ROUND = 50e-6  # long beside the clock's own cost
LARGEST_REUSED_BYTES = 32 << 20  # past this, each call maps fresh pages, which start slow in a VM


def pytest_addoption(parser):
    parser.addoption("--device", help="where to run; by default a GPU if there is one")
    parser.addoption("--threads", type=int, default=2, help="CPU threads for every contender")
    parser.addoption("--seed", type=int, default=0, help="picks the sweep's shapes")
    parser.addoption("--draws", type=int, default=8, help="shapes for each function in the sweep")
    parser.addoption("--seconds", type=float, default=0.12, help="time spent on each contender")
    parser.addoption(
        "--without", action="append", default=[], help="leave out the contender of this exact name"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "usual(*workloads): time these")
    config.addinivalue_line("markers", "sweep(*draws): time what each draw(rng) returns")
    config.addinivalue_line("markers", "gpu_target: a usual workload that `make gpu-check` times")
    threads = config.getoption("threads")
    if hasattr(os, "sched_setaffinity"):  # JAX sizes its thread pool by nothing else
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    os.environ["NUMBA_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)


def pytest_generate_tests(metafunc):
    if "work" not in metafunc.fixturenames:
        return
    option, markers = metafunc.config.getoption, metafunc.definition.iter_markers
    seed, draws = f"{option('seed')} {option('threads')}", option("draws")
    workloads = [work for usual in markers("usual") for work in usual.args] + [
        draw(Dice(f"{seed} {draw.__qualname__}", number, draws))
        for sweep in markers("sweep")
        for draw in sweep.args
        for number in range(draws)
    ]
    present = torch.accelerator.current_accelerator(check_available=True)
    device = torch.device(option("device") or present or "cpu")
    for work in workloads:
        work.device = device
    metafunc.parametrize(
        ("work", "contender"),
        [
            pytest.param(
                work, name, id=f"{work.function} {work}-{name}", marks=getattr(work, "marks", ())
            )
            for work in workloads
            if device.type in work.device_types
            for name in work.contenders()
        ],
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def contender(item):
        return item.callspec.params.get("contender") if hasattr(item, "callspec") else None

    without = set(config.getoption("without"))
    if items and (unknown := without - set(map(contender, items))):
        raise pytest.UsageError(f"--without names no contender: {sorted(unknown)}")
    config.hook.pytest_deselected(items=[item for item in items if contender(item) in without])
    items[:] = [item for item in items if contender(item) not in without]


@functools.lru_cache(1)
def prepare(work):
    torch.manual_seed(0)
    work = copy.copy(work)
    return work, work.contenders()


def read_clock_when_idle():
    torch.accelerator.synchronize()
    return time.perf_counter()


def warm_up(call, clock, seconds, patience):
    """Returns the time of the quickest call. Threads that another library left spinning go to
    sleep, and malloc takes several calls to settle on the memory that it will reuse."""
    times, first = [], clock()
    while len(times) < 2 or clock() - first < seconds * (patience if len(times) < 16 else 1):
        start = clock()
        call()
        times.append(clock() - start)
    return min(times)


@pytest.fixture
def measure(request, benchmark, work, contender):
    """A call that checks and times one contender. On a GPU, each round waits for it to finish."""
    if work.device.type != "cpu":
        benchmark._timer = read_clock_when_idle
    seconds = request.config.getoption("seconds")

    def run():
        prepared, contenders = prepare(work)
        call = contenders[contender]
        prepared.run_and_check(contender, call)
        benchmark.group = f"{work.function} {work}"
        benchmark.extra_info.update(
            family=work.family,
            function=work.function,
            contender=contender,
            is_sweep=request.node.get_closest_marker("sweep") is not None,
            threads=torch.get_num_threads(),
            peak_bytes=peak_bytes(call, work.device),
        )
        is_large = (benchmark.extra_info["peak_bytes"] or 0) > LARGEST_REUSED_BYTES
        each = warm_up(call, benchmark._timer, seconds / 3, 25 if is_large else 8)
        iterations = max(round(SHORTEST_ROUND / each), 1)
        fewest = 5 if each < seconds else 2
        rounds = max(round(seconds / each / iterations), fewest)
        benchmark.pedantic(call, rounds=rounds, iterations=iterations)

    return run


def pytest_benchmark_group_stats(config, benchmarks, group_by):
    config.stash[RESULTS] = benchmarks
    return []  # the summary below replaces a table for each workload


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("median times, and the fastest peer's over batchops'")
    terminalreporter.line(each_workload(read_races(config.stash.get(RESULTS, []))))
