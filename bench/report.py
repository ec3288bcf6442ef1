"""Tables of batchops against its peers. Run it on pytest-benchmark's JSON to get a chart too."""

import argparse
import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean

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


def races(benchmarks):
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


def ratios(races, interface=EAGER, large_only=False):
    return [
        race.ratio(interface)
        for race in races
        if interface in race.times and (race.is_large(interface) or not large_only)
    ]


def times(ratio):
    return f"{ratio:.2f}x" if ratio < 2 else f"{ratio:.1f}x" if ratio < 10 else f"{ratio:,.0f}x"


def mean_of(values):
    return times(geometric_mean(values)) if values else ""


def megabytes(peaks):
    return "" if None in peaks else f"{max(peaks) / 1e6:,.1f}"


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def each_workload(races):
    header = ["Work", "Threads", "us", "Eager", "`torch.ops`", "Compiled", "Fastest peer"]
    rows = [
        [
            race.name,
            str(race.threads),
            f"{race.times[EAGER] * 1e6:,.1f}",
            *(mean_of(ratios([race], interface)) for interface in INTERFACES),
            race.peer,
            megabytes([race.peaks[EAGER]]),
            megabytes([race.peaks[race.peer]]),
        ]
        for race in races
    ]
    return table([*header, "Peak MB", "Peer's"], rows)


def sweep_summary(races):
    def row(title, group):
        large = [ratio for each in INTERFACES for ratio in ratios(group, each, large_only=True)]
        return [
            title,
            str(len(group)),
            *(mean_of(ratios(group, interface)) for interface in INTERFACES),
            f"{sum(ratio < 1 for ratio in large)} of {len(large)}",
            times(min(large)) if large else "",
            megabytes([race.peaks[EAGER] for race in group]),
            megabytes([race.peaks[race.peer] for race in group]),
        ]

    rows = []
    for family, members in grouped(races, "family").items():
        rows += [row(f"`{name}`", group) for name, group in grouped(members, "function").items()]
        rows.append(row(f"**All {family}**", members))
    header = ["Function", "Shapes", "Eager", "`torch.ops`", "Compiled", "Slower", "Worst"]
    return table([*header, "Peak MB", "Peer's"], rows)


def main():
    import chart  # needs matplotlib, which timing does not

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the JSON files, and gets the results")
    folder = parser.parse_args().folder
    runs = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    everything = races(result for run in runs for result in run["benchmarks"])
    sweep = [race for race in everything if race.is_sweep]
    usual = [race for race in everything if not race.is_sweep]
    sections = {
        "The sweep": sweep_summary(sweep),
        "Usual shapes": each_workload(usual),
        "The sweep, worst first": each_workload(sorted(sweep, key=Race.ratio)),
    }
    (folder / "report.md").write_text(
        "\n".join(f"## {title}\n\n{text}\n" for title, text in sections.items())
    )
    chart.draw(everything, folder / "speed.svg")
    print(sections["The sweep"], f"\nEvery row is in {folder}/report.md, the chart in speed.svg.")


if __name__ == "__main__":
    main()
