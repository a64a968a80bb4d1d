"""Default checks of the broken half-precision kernels. Takes a dtype, and names of bugs.

It prints each diagnosis beside what the bug is, so that a reader can see whether a name is wrong.
"""

import sys

from tests.benchmarks.harness import report  # isort: skip

from refbn import oracle
from tests.half_kernels.catalogue import BUGS, error_ratio
from tests.oracle.half import FUSED, check_half


def failure(name, dtype, **settings):
    try:
        check_half(BUGS[name].interface, dtype, name, **settings)
    except oracle.CheckFailed as failed:
        return failed
    return None


for dtype in sys.argv[1:2] or ("bfloat16", "float16"):
    outcomes = []
    for name in sys.argv[2:] or [name for name, bug in BUGS.items() if dtype in bug.dtypes]:
        ratio, by_default = error_ratio(name, dtype), failure(name, dtype)
        found = by_default or failure(name, dtype, **FUSED)
        verdict = "caught" if by_default else "caught with unrounded=" if found else "missed"
        print(f"{name}, {ratio:.3g} times the honest error: {verdict}", flush=True)
        if found and found.mistake:
            print(f"    is:    {BUGS[name].what}\n    named: {found.mistake}", flush=True)
        outcomes += [(bool(by_default), bool(found))] * (ratio >= 5)
    caught, declared = map(sum, zip(*outcomes, strict=True))
    measured = f"{caught} of {len(outcomes)}; {declared} with unrounded="
    report(f"5 times the honest error or more, {dtype}", measured, "all", caught == len(outcomes))
