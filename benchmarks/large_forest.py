"""A forest of over 500 MB, in one site's reply, through TLS and nginx, and back to the site."""

import argparse
import filecmp
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.timing import print_table
from drf_flower import load
from tests.flower_runtime import deployment


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--trees", type=int, default=600)
    options = parser.parse_args()
    # A regression tree with leaves of one row is as large as a tree gets.
    rows = pd.DataFrame(np.random.default_rng(0).random((options.rows, 3)), columns=list("abc"))
    target = rows.sum(axis=1)
    with TemporaryDirectory() as scratch, deployment(Path(scratch)) as live:
        rows.assign(y=target).to_parquet(live.folder / "rows.parquet")
        arguments = "rows.parquet --target y --task regression --leaf-floor 1 --out kept.drf"
        live.start_site("site", *arguments.split())
        live.wait_for_sites("site")
        config = {"method": "all", "task": "regression", "trees": options.trees, "sites": 1}
        config |= {"evaluate": False, "timeout": 1200, "out": "out"}
        output = live.run(live.write_app(), config=config, timeout=2400)
        assert "Wrote model.drf" in output, (
            output + live.log("site") + live.log("superlink")[-5000:]
        )
        found = json.loads((live.folder / "out/results.json").read_text())["methods"]["all"]
        file = live.folder / "out/model.drf"
        row = [
            found["trees"],
            round(found["bytes_sent"] / 1e6),
            round(file.stat().st_size / 1e6),
            filecmp.cmp(file, live.folder / "kept.drf", shallow=False),
            load(file).score(rows[:1000], target[:1000]),
        ]
    print_table(["Trees", "Sent (MB)", "model.drf (MB)", "Site's copy is equal", "R²"], [row])


if __name__ == "__main__":
    main()
