"""Gathers pytest-benchmark's results into one race for each workload."""

from collections import defaultdict
from dataclasses import dataclass, field

from workload import COMPILED, EAGER, OP

INTERFACES = (EAGER, OP, COMPILED)
LEAST_WORK = 100e-6  # below this, a call is mostly dispatch


@dataclass
class Race:
    """Every contender's result on one workload."""

    name: str
    family: str
    function: str
    threads: int
    is_sweep: bool
    times: dict = field(default_factory=dict)
    peaks: dict = field(default_factory=dict)

    @property
    def peer(self):
        return min(self.times.keys() - INTERFACES, key=self.times.get, default=None)

    def ratio(self, interface=EAGER):
        return self.times[self.peer] / self.times[interface]

    def is_large(self, interface=EAGER):
        return max(self.times[self.peer], self.times[interface]) > LEAST_WORK


def read_races(benchmarks):
    found = {}
    for result in benchmarks:
        info = result["extra_info"]
        key = result["group"], info["family"], info["function"], info["threads"], info["is_sweep"]
        race = found.setdefault(key, Race(*key))
        race.times[info["contender"]] = result.get("stats", result)["median"]
        race.peaks[info["contender"]] = info["peak_bytes"]
    return [race for race in found.values() if EAGER in race.times and race.peer]


def grouped(races, attribute):
    groups = defaultdict(list)
    for race in races:
        groups[getattr(race, attribute)].append(race)
    return groups


def times(ratio):
    return f"{ratio:.2f}x" if ratio < 2 else f"{ratio:.1f}x" if ratio < 10 else f"{ratio:,.0f}x"
