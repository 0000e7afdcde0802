"""Measure what training gives away, in one process, on public data."""

import argparse
import logging

from threadpoolctl import threadpool_limits

from benchmarks.privacy import cheating, membership, rare_class, rebuilding, subtraction, targets
from benchmarks.privacy.cohorts import Effort

MEASUREMENTS = {
    module.__name__.rpartition(".")[2]: module
    for module in (membership, rebuilding, targets, cheating, subtraction, rare_class)
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.privacy", description=__doc__)
    parser.add_argument("name", nargs="?", choices=MEASUREMENTS, help="The default is all.")
    parser.add_argument("--runs", type=int, default=Effort().n_runs, help="At least 3.")
    parser.add_argument("--trees", type=int, default=Effort().n_trees)
    parser.add_argument("--rows", type=int, default=Effort().n_rows, help="Half of them train.")
    args = parser.parse_args()
    if args.runs < 3:
        parser.error("--runs must be at least 3: one to attack, and two to learn from")
    logging.disable(logging.WARNING)
    for name in [args.name] if args.name else MEASUREMENTS:
        module = MEASUREMENTS[name]
        print(f"\n{name}\n\n| {' | '.join(module.HEADER)} |\n{'| --- ' * len(module.HEADER)}|")
        with threadpool_limits(1):
            for row in module.measure(Effort(args.runs, args.trees, args.rows)):
                cells = (cell if isinstance(cell, str) else f"{cell:.2f}" for cell in row)
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
