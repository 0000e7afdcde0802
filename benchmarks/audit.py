"""Lower bounds on ε from attacks on neighbouring tables. The claim is ε = 1, δ = 1e-6."""

import argparse
import importlib.util
import sys
from functools import partial
from pathlib import Path

# Not `tests.auditing`: diffprivlib installs a package of that name.
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import auditing


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=4000, help="runs on each table")
    trials = parser.parse_args().trials
    audits = {
        f"one release of {name}": partial(auditing.audit_queries, queries, 5 * trials)
        for name, queries in auditing.single_queries().items()
    }
    audits["all of `private`"] = partial(auditing.audit_queries, auditing.whole_run(), trials)
    audits["a local forest"] = partial(auditing.audit_local_forest, trials // 8)
    print("| Attack on | As shipped | A fifth of the noise |\n| --- | --- | --- |")
    rows = []

    def report(name, shipped, weakened):
        rows.append(shipped <= auditing.CLAIM.epsilon < weakened)
        print(f"| {name} | {shipped:.2f} | {weakened:.2f} |", flush=True)

    for name, audit in audits.items():
        with auditing.noise_cut_to(0.2):
            weakened = audit()
        report(name, audit(), weakened)
    if importlib.util.find_spec("diffprivlib"):
        audit = partial(auditing.audit_local_forest, trials // 8, "diffprivlib")
        report("diffprivlib's forest", audit(epsilon=1), audit(epsilon=5))
    print("\n| Attack on 25 honest sites' sum of | As shipped | The noise of 24 known |")
    print("| --- | --- | --- |")
    for name, queries in auditing.single_queries().items():
        sums = (auditing.shared_noise(25, known) for known in (0, 24))
        report(name, *(auditing.audit_queries(queries, 2 * trials, answer) for answer in sums))
    if not all(rows):
        raise SystemExit(
            "A bound passed the claim, or there were too few trials to show weak noise."
        )


if __name__ == "__main__":
    main()
