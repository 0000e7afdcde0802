"""A forest of over 500 MB, in one site's reply, through TLS, and back to the site."""

import argparse
import filecmp
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.timing import print_table
from drf_flower import load

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from parties import draft_study, parties


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--trees", type=int, default=600)
    options = parser.parse_args()
    # A regression tree with leaves of one row is as large as a tree gets.
    rows = pd.DataFrame(np.random.default_rng(0).random((options.rows, 3)), columns=list("abc"))
    target = rows.sum(axis=1)
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        rows.assign(y=target).to_parquet(table := folder / "rows.parquet")
        settings = f"--task regression --method all --leaf-floor 1 --trees {options.trees}"
        draft_study(folder, ["site"], *settings.split(), sample=table)
        with parties(folder) as live:
            live.site("site", "--leaf-floor", 1, file=table)
            live.expect_exit("coordinator", live.coordinate(), 0, seconds=2400)
        summary = json.loads((folder / "out/results.json").read_text())["methods"]["all"]
        file = folder / "out/model.drf"
        row = [
            summary["trees"],
            round(summary["bytes_sent"] / 1e6),
            round(file.stat().st_size / 1e6),
            filecmp.cmp(file, folder / "out-site/model.drf", shallow=False),
            load(file).score(rows[:1000], target[:1000]),
        ]
    print_table(["Trees", "Sent (MB)", "model.drf (MB)", "Site's copy is equal", "R²"], [row])


if __name__ == "__main__":
    main()
