# SPDX-License-Identifier: GPL-2.0
"""Measure roxe beside rxe, siw and TCP with stock perftest and qperf, in one boot.

Each round takes one figure for every row and driver, the drivers in turn and a
different one first each round. The table gives the medians, and how many times
better roxe is than each of the others. The limit/ rows show what one CPU can do.

The fair/ rows run three victims beside a flood. They have tables of their own, and
run once whatever --rounds says, with timed runs four times as long.
"""

import argparse
import itertools
import json
import platform
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import fairness
import rig
from rows import ROWS, Metric, Row

DRIVERS = ("roxe", "rxe", "siw", "tcp", "cpu")

# The figures of each row and driver; None stands for a run that failed.
type Samples = dict[tuple[Row, str], list[float | None]]


def words(text: str) -> list[str]:
    return text.lower().replace(",", " ").split()


def parse_arguments() -> argparse.Namespace:
    names = [*(row.name for row in ROWS), *fairness.PLACES]
    parser = argparse.ArgumentParser(
        prog="make bench ARGS=",
        description=__doc__,
        epilog="rows:\n  " + "\n  ".join(names),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--rows", type=words, help="parts of row names, such as device/,loss")
    parser.add_argument("--drivers", type=words, default=DRIVERS, help=",".join(DRIVERS))
    parser.add_argument("--rounds", type=int, default=3, help="figures for each median (3)")
    parser.add_argument("--seconds", type=int, default=1, help="length of a timed run (1)")
    parser.add_argument(
        "--patience",
        type=int,
        default=20,
        help="seconds over time at which a victim is starved (20)",
    )
    parser.add_argument("--events", action="store_true", help="victims sleep, and do not poll")
    parser.add_argument("--json", type=Path, help="write every figure here (make bench JSON=FILE)")
    args = parser.parse_args()

    if min(args.rounds, args.seconds, args.patience) < 1:
        parser.error("--rounds, --seconds and --patience must be at least 1")
    for driver in set(args.drivers) - set(DRIVERS):
        parser.error(f"there is no driver {driver!r}; there are {', '.join(DRIVERS)}")
    for part in args.rows or []:
        if not any(part in name for name in names):
            parser.error(f"no row has {part!r} in its name; --help lists them")
    parts = args.rows or [""]

    def chosen(name: str, drivers: tuple[str, ...]) -> bool:
        return any(part in name for part in parts) and any(d in args.drivers for d in drivers)

    args.rows = [row for row in ROWS if chosen(row.name, row.drivers)]
    args.places = [name for name in fairness.PLACES if chosen(name, fairness.DRIVERS)]
    if not args.rows and not args.places:
        parser.error("none of those drivers takes part in those rows")
    return args


def measure(args: argparse.Namespace) -> Samples:
    samples: Samples = defaultdict(list)
    for topology, group in itertools.groupby(args.rows, lambda row: row.topology):
        rows = list(group)
        with topology.build() as link:
            for turn, row in itertools.product(range(args.rounds), rows):
                drivers = [driver for driver in row.drivers if driver in args.drivers]
                first = turn % len(drivers)
                for driver in drivers[first:] + drivers[:first]:
                    try:
                        figure = row.measure(link, driver, args.seconds)
                        note = f"{figure:.1f} {row.metric.value}"
                    except rig.RunError as error:
                        figure, note = None, f"FAILED: {error}"
                    samples[row, driver].append(figure)
                    print(f"round {turn + 1} {row.name} {driver}: {note}", file=sys.stderr)
    return samples


def medians(samples: Samples, row: Row) -> dict[str, float]:
    """Return the median of each driver that finished every round of the row."""
    return {
        driver: statistics.median(figure for figure in figures if figure is not None)
        for (measured, driver), figures in samples.items()
        if measured == row and None not in figures
    }


def ratios(row: Row, median: dict[str, float]) -> dict[str, float]:
    """Return how many times better roxe is than each other driver."""
    ours = median.get("roxe")
    return {
        driver: theirs / ours if row.metric is Metric.LAT else ours / theirs
        for driver, theirs in median.items()
        if driver != "roxe" and ours and theirs
    }


def print_table(samples: Samples, rows: list[Row]) -> None:
    drivers = [driver for driver in DRIVERS if any((row, driver) in samples for row in rows)]
    peers = [d for d in drivers[1:] if d != "cpu"] if "roxe" in drivers else []

    def line(name: str, unit: str, cells: list[str]) -> None:
        print(f"{name:<24}{unit:<7}" + "".join(f"{cell:>9}" for cell in cells))

    line("row", "unit", [*drivers, *(f"vs {peer}" for peer in peers)])
    for row in rows:
        median = medians(samples, row)
        ratio = ratios(row, median)
        cells = [
            f"{median[d]:.1f}" if d in median else "failed" if (row, d) in samples else "-"
            for d in drivers
        ]
        cells += [f"{ratio[peer]:.2f}x" if peer in ratio else "-" for peer in peers]
        line(row.name, row.metric.value, cells)


def write_json(samples: Samples, places: list[fairness.Place], args: argparse.Namespace) -> None:
    rows = {
        row.name: {
            "unit": row.metric.value,
            "samples": {d: samples[row, d] for d in DRIVERS if (row, d) in samples},
            "medians": medians(samples, row),
            "ratios": ratios(row, medians(samples, row)),
        }
        for row in args.rows
    }
    fair = {place.name: place.report() for place in places}
    report = {"kernel": platform.release(), "seconds": args.seconds, "rows": rows, "fairness": fair}
    args.json.write_text(json.dumps(report, indent=2) + "\n")


def main() -> int:
    args = parse_arguments()
    try:
        for driver in rig.MODULES.keys() & args.drivers:
            rig.run("modprobe", rig.MODULES[driver])
        samples = measure(args)
        places = [fairness.measure(name, args) for name in args.places]
    except rig.RunError as error:
        print(f"bench: {error}", file=sys.stderr)
        return 1
    if args.rows:
        print_table(samples, args.rows)
    for place in places:
        place.print_tables()
    if args.json:
        write_json(samples, places, args)
    return any(None in figures for figures in samples.values()) or any(p.failed for p in places)


if __name__ == "__main__":
    sys.exit(main())
