"""Turns a folder of pytest-benchmark's JSON files into tables and a chart."""

import argparse
import json
from pathlib import Path

import chart
from races import Race, read_races
from tables import against_gather, each_workload, sweep_summary


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the JSON files, and gets the results")
    folder = parser.parse_args().folder
    runs = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    everything = read_races(result for run in runs for result in run["benchmarks"])
    sweep = [race for race in everything if race.is_sweep]
    usual = [race for race in everything if not race.is_sweep]
    sections = {
        "The sweep": sweep_summary(sweep),
        "Usual shapes": each_workload(usual),
        "Against gather": against_gather(usual),
        "The sweep, worst first": each_workload(sorted(sweep, key=Race.ratio)),
    }
    (folder / "report.md").write_text(
        "\n".join(f"## {title}\n\n{text}\n" for title, text in sections.items())
    )
    chart.draw(everything, folder / "speed.svg")
    print(sections["The sweep"], f"\nEvery row is in {folder}/report.md, the chart in speed.svg.")


if __name__ == "__main__":
    main()
