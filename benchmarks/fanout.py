"""One no-op on every rank of a gang, beside as many Ray actors. Run `python -m benchmarks.fanout`.

A gang has up to four pods. Each size starts both systems afresh.
"""

import argparse
import os
import sys

from benchmarks import harness, peers, report
from benchmarks.rows import Scale


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 16, 32])
    parser.add_argument("--seconds", type=float, default=Scale().seconds)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--ray-python", type=os.path.abspath, default=str(peers.python("ray")))
    options = parser.parse_args()
    if not os.path.isfile(options.ray_python):
        sys.exit(f"There is no {options.ray_python}: run `python -m benchmarks install --peers ray`")

    pythons = {"aiokt": sys.executable, "ray-actor": options.ray_python}
    print("| Ranks | aiokt p50, ms | Per rank | Ray actors p50, ms | Per actor | aiokt ÷ Ray |")
    print("|--:|--:|--:|--:|--:|--:|")
    for ranks in options.ranks:
        run = harness.run(pythons, ["spmd"], Scale(options.seconds, ranks=ranks), options.repeats, {})
        if run["errors"]:
            sys.exit(f"With {ranks} ranks: {run['errors']['spmd']}")
        medians = {summary.system: summary.median for summary in report.summarise(run, "spmd")}
        ours, theirs = medians["aiokt"], medians["ray-actor"]
        cells = ours, ours / ranks, theirs, theirs / ranks, ours / theirs
        print(f"| {ranks} | {' | '.join(f'{cell:.2f}' for cell in cells)} |", flush=True)


if __name__ == "__main__":
    main()
