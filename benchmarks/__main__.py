"""Run the benchmarks, or those named, and write their tables into docs/performance.md."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "performance.md"
OPTIONS = {"federated": ["--quick"]}  # one partition of the four

for name in sys.argv[1:] or re.findall(r"<!-- benchmarks\.(\w+) -->", PAGE.read_text()):
    print(f"benchmarks.{name}", flush=True)
    command = [sys.executable, "-m", f"benchmarks.{name}", *OPTIONS.get(name, [])]
    tables = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(tables, flush=True)
    before, marker, rest = PAGE.read_text().partition(f"<!-- benchmarks.{name} -->\n")
    PAGE.write_text(before + marker + tables.strip() + "\n" + rest[rest.index("<!-- end -->") :])
