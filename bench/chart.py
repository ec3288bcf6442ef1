"""Draws the benchmark results: speed against the naive loop and the best peer, and peak memory."""

from statistics import geometric_mean

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from races import grouped, times
from workload import EAGER, LOOP

OURS, FAINT, INK = "#1f6fb2", "#b9c2cc", "#22272e"
LEAST_MEMORY = 1e6  # smaller peaks are lost in the allocator's own noise


def draw(races, path):
    matplotlib.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "batchops"})
    figure = Figure(figsize=(9, 8.2), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=[1, 2.1])
    draw_usual(top.subplots(), [race for race in races if LOOP in race.times])
    speed, memory = bottom.subplots(1, 2, sharey=True, width_ratios=[2, 1])
    functions = grouped([race for race in races if race.is_sweep], "function")
    draw_speed(speed, functions)
    draw_memory(memory, functions)
    figure.savefig(path, metadata={"Date": None})


def draw_usual(axes, races):
    for shift, color, label, ratios in [
        (-0.2, FAINT, "than the naive loop", [r.times[LOOP] / r.times[EAGER] for r in races]),
        (0.2, OURS, "than the fastest peer", [race.ratio() for race in races]),
    ]:
        rows = [row + shift for row in range(len(races))]
        bars = axes.barh(rows, [r - 1 for r in ratios], 0.4, left=1, color=color, label=label)
        axes.bar_label(bars, [times(ratio) for ratio in ratios], padding=3, fontsize=8)
    axes.legend(frameon=False, loc="center right", bbox_to_anchor=(1, 0.7))
    axes.margins(x=0.12)
    finish(axes, [race.name for race in races], "Usual shapes: times faster")


def draw_speed(axes, functions):
    for row, races in enumerate(functions.values()):
        large = [race.ratio() for race in races if race.is_large()]
        small = [race.ratio() for race in races if not race.is_large()]
        dots(axes, row, small, FAINT, "under 100 us")
        dots(axes, row, large, OURS, "over 100 us")
        mean = geometric_mean(large + small)
        axes.plot(mean, row, "|", color=INK, ms=13, mew=2, label=None if row else "geometric mean")
    axes.legend(frameon=False, loc="upper right")
    finish(axes, functions, "Random shapes: times faster than the fastest peer")


def draw_memory(axes, functions):
    for row, races in enumerate(functions.values()):
        pairs = [(race.peaks[EAGER], race.peaks[race.peer]) for race in races]
        measured = [pair for pair in pairs if None not in pair and max(pair) > LEAST_MEMORY]
        savings = [max(theirs, LEAST_MEMORY) / max(ours, LEAST_MEMORY) for ours, theirs in measured]
        dots(axes, row, savings, OURS)
    finish(axes, functions, "Times less peak memory")


def dots(axes, row, values, color, label=None):
    label = None if row else label
    axes.plot(values, [row] * len(values), "o", color=color, ms=4, alpha=0.8, mew=0, label=label)


def finish(axes, names, title):
    axes.set_xscale("log")
    axes.xaxis.set(
        major_formatter=FuncFormatter(lambda value, _: f"{value:,.10g}x"),
        minor_formatter=NullFormatter(),
    )
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
