"""The most memory that a command holds, each in a process of its own.

python -m tests.benchmarks.memory
"""

from tests.benchmarks.harness import report  # isort: skip

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

# getrusage would include what this process held when it forked.
PROGRAM = (
    "import re, sys, refbn.cli; status = refbn.cli.main(); "
    "print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1], file=sys.stderr); "
    "sys.exit(status)"
)


def measure(work, most, *arguments):
    start, command = time.perf_counter(), [sys.executable, "-c", PROGRAM, *map(str, arguments)]
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    megabytes = int(done.stderr.split()[-1]) / 1024
    measured = f"{megabytes:.0f} MB in {time.perf_counter() - start:.1f} s"
    report(work, measured, f"<= {most} MB", megabytes <= most)
    return done.stdout


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "rows.csv")
        cells = np.random.default_rng(0).integers(900, size=(100_000, 2))
        np.savetxt(table, cells, "s%d", ",", header="A,B", comments="")
        arguments = "emulate", "[A][B|A]", "--data", table, "--json"
        found = json.loads(measure("Emulate 900 x 900 states, 100,000 rows", 500, *arguments))
        report(
            "  its distance to the MLE",
            f"{found['max_tv_to_mle']:.1e}",
            "its bound",
            found["within_bound"],
        )
        measure(
            "Sample 20,000,000 Asia rows to a file",
            200,
            "sample",
            "asia",
            "-n",
            20_000_000,
            "-o",
            table,
        )
