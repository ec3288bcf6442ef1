"""Ends each run with one line a workload: batchops against its fastest peer."""

from collections import defaultdict

import pytest

RESULTS = pytest.StashKey()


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
