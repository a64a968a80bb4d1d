"""Checks of honest kernels, forward and backward, on 20 seeds. Takes dtypes and kernels."""

import sys

from tests.benchmarks.harness import report  # isort: skip

from refbn import oracle
from refbn.oracle.engine.precision import DTYPES
from tests.peers.honest_kernels import NAMES, honest_check

SEEDS = range(20)
CASES = {"cases": 100}  # a quarter of a default check, so that all 480 checks take under an hour

for dtype in [each for each in DTYPES if each in sys.argv] or DTYPES:
    for name in [each for each in NAMES if each in sys.argv] or NAMES:
        passes, alarms = [], 0
        for seed in SEEDS:
            try:
                passes.append(
                    honest_check(name, dtype, seed=seed, **({} if name == "jax" else CASES))
                )
            except oracle.CheckFailed as failure:
                alarms += 1
                print(failure, file=sys.stderr)
        cases = sum(each.cases for each in passes)
        outputs = 1 - sum(each.inconclusive for each in passes) / max(cases, 1)
        bound = max((each.closest for each in passes), default=0)
        typical = max((each.closest_typical for each in passes), default=0)
        measured = (
            f"{alarms} alarms; {cases:,} cases, {outputs:.0%} conclusive; at most {bound:.2f} of "
            f"the bound and {typical:.2f} of the typical limit"
        )
        report(f"{name}, {dtype}", measured, "no alarm", alarms == 0)
