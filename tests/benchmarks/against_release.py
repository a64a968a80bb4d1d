"""This checkout's time as a multiple of a release's. They take turns, in new processes.

python -m tests.benchmarks.against_release COMMIT
"""

from tests.benchmarks.harness import data_folder, report  # isort: skip

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
KEEPING = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**26)}
TRAIN = "refbn.train(refbn.load_graph('chain'), steps=1000)"
# work: (set-up, the statement that is timed, how often in one process, environment)
JOBS = {
    "refbn train chain, 1,000 steps": (
        "",
        "main('train chain --steps 1000 -o m.npz'.split())",
        1,
        {},
    ),
    "refbn.train, the same": ("", TRAIN, 1, {}),
    "  with glibc told to keep freed memory": ("", TRAIN, 1, KEEPING),
    "refbn forecast, one network of each kind": (
        "",
        "main('forecast --ensemble 1'.split())",
        1,
        {},
    ),
    "Sample 100,000 ALARM rows": (
        f"net = refbn.load_network({str(data_folder().resolve() / 'bnlearn/alarm.bif.gz')!r})",
        "refbn.sample(net, 100_000, rng=0)",
        30,
        {},
    ),
    "Blocked attention, forward and backward": (
        "q, k, v = np.random.default_rng(0).normal(size=(3, 2, 8, 1024, 64))",
        "nn.blocked_attention(q, k, v)[1](v)",
        3,
        {},
    ),
}


def seconds(source, folder, setup, statement, repeats, environment):
    program = (
        f"import timeit, numpy as np, refbn\nfrom refbn import nn\nfrom refbn.cli import main\n"
        f"{setup}\nassert refbn.__file__.startswith({str(source)!r})\n"
        f"print(min(timeit.repeat(lambda: {statement}, number=1, repeat={repeats})))"
    )
    environment = {**os.environ, **environment, "PYTHONPATH": str(source)}
    command = [sys.executable, "-c", program]
    return float(subprocess.check_output(command, cwd=folder, env=environment).split()[-1])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as release, tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(["git", "archive", sys.argv[1], "refbn"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
        for work, job in JOBS.items():
            turns = [[seconds(each, scratch, *job) for each in (ROOT, release)] for _ in range(5)]
            ours, theirs = map(min, zip(*turns, strict=True))
            measured = f"{ours / theirs:.2f}x ({ours:.3f} against {theirs:.3f} s)"
            report(work, measured, "<= 1x", ours <= theirs)
