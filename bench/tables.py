"""Markdown tables of batchops against its peers."""

from statistics import geometric_mean

from races import INTERFACES, grouped, times
from workload import EAGER


def ratios(races, interface=EAGER, large_only=False):
    return [
        race.ratio(interface)
        for race in races
        if interface in race.times and (race.is_large(interface) or not large_only)
    ]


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


def against_gather(races):
    """A row for each shape, with both functions that take a stored `perm`."""
    functions = "apply_permutation", "permute_copy_"
    shapes = {}
    for race in races:
        if race.function in functions and "gather" in race.times:
            shapes.setdefault(race.name.partition(" ")[2], {})[race.function] = race
    rows = [
        [
            shape,
            *(times(both[name].times["gather"] / both[name].times[EAGER]) for name in functions),
            *(f"{times(both[name].ratio())} {both[name].peer}" for name in functions),
        ]
        for shape, both in shapes.items()
        if len(both) == len(functions)
    ]
    return table(["Work", "Apply", "Copy", "Apply, fastest peer", "Copy, fastest peer"], rows)


def sweep_summary(races):
    def row(title, group):
        large = [ratio for each in INTERFACES for ratio in ratios(group, each, large_only=True)]
        return [
            title,
            str(len(group)),
            *(mean_of(ratios(group, interface)) for interface in INTERFACES),
            mean_of(ratios(group, large_only=True)),
            f"{sum(ratio < 1 for ratio in large)} of {len(large)}",
            times(min(large)) if large else "",
            megabytes([race.peaks[EAGER] for race in group]),
            megabytes([race.peaks[race.peer] for race in group]),
        ]

    rows = []
    for family, members in grouped(races, "family").items():
        rows += [row(f"`{name}`", group) for name, group in grouped(members, "function").items()]
        rows.append(row(f"**All {family}**", members))
    header = [
        "Function",
        "Shapes",
        "Eager",
        "`torch.ops`",
        "Compiled",
        "Over 100 us",
        "Slower",
        "Worst",
    ]
    return table([*header, "Peak MB", "Peer's"], rows)
