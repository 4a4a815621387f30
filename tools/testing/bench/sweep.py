# SPDX-License-Identifier: GPL-2.0
"""Plot bandwidth and latency against message size, from the figures of the sweep/ rows.

From the top of the checkout:

    make bench ARGS='--rows sweep/' JSON=/tmp/sweep.json
    scripts/in-root python3 tools/testing/bench/sweep.py Documentation/images/sweep.svg \\
        </tmp/sweep.json
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from rows import SWEEP
from trial import Metric, size_name

TITLES = {"device": "one device", "veth9000": "veth, MTU 9000"}
QUANTITIES = {Metric.BW: "WRITE bandwidth", Metric.LAT: "WRITE latency"}
COLOURS = {"roxe": "tab:blue", "rxe": "tab:red", "siw": "tab:green", "tcp": "grey"}


def plot(rows: dict[str, Any], picture: Path) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "roxe"})
    figure = Figure(figsize=(7, 5), layout="constrained")
    grid = figure.subplots(len(QUANTITIES), len(TITLES), sharex=True, sharey="row")
    for line, (metric, quantity) in zip(grid, QUANTITIES.items(), strict=True):
        line[0].set_ylabel(f"{quantity} ({metric.value})")
        for axes, place in zip(line, TITLES, strict=True):
            medians = {
                stream.size: rows.get(trial.rows[0].name, {}).get("medians", {})
                for stream, trial in SWEEP[place].items()
                if stream.metric is metric
            }
            for driver, colour in COLOURS.items():
                points = {size: at[driver] for size, at in medians.items() if driver in at}
                if points:
                    name = "TCP" if driver == "tcp" else driver
                    axes.loglog(list(points), list(points.values()), ".-", color=colour, label=name)
            if not axes.lines:
                sys.exit(f"sweep: there is no {quantity} for {TITLES[place]}")
            axes.set_xticks(list(medians), [size_name(size).upper() for size in medians])
            axes.yaxis.set_major_formatter("{x:,.10g}")
            axes.minorticks_off()
            axes.grid(linewidth=0.3)
    for above, below, title in zip(grid[0], grid[-1], TITLES.values(), strict=True):
        above.set_title(title)
        above.legend(frameon=False)
        below.set_xlabel("bytes in a message")
    figure.savefig(picture, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("picture", type=Path, help="the SVG file to write")
    picture = parser.parse_args().picture
    try:
        plot(json.load(sys.stdin)["rows"], picture)
    except (KeyError, json.JSONDecodeError):
        sys.exit("sweep: standard input is not the JSON of make bench")
    except OSError as error:
        sys.exit(f"sweep: {error}")


if __name__ == "__main__":
    main()
