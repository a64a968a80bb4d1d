"""The time of a default check, and its verdicts beside torch.testing.assert_close."""

import itertools
from functools import partial

from tests.benchmarks.harness import race, report  # isort: skip

import numpy as np
import torch

from refbn import oracle
from refbn.oracle.adapters import Adapter, prepared
from refbn.oracle.judging import Subject, judge
from refbn.oracle.precision import precision_of
from refbn.oracle.runner import generate_cases
from refbn.oracle.sdpa.check import attention_kind
from refbn.oracle.sdpa.conventions import settings_for
from refbn.oracle.sdpa.signature import read_signature
from tests.oracle.kernels import BUGS, tiled, to_bfloat16
from tests.peers.honest_kernels import honest_kernel


def verdicts(kernel, dtype, preset=None, **settings):
    """The outputs of a default check's 400 cases, which go on after a failure."""
    chosen = settings_for(preset, settings)
    kind = attention_kind(precision_of(dtype), chosen, read_signature(kernel, chosen, preset))
    kernel = prepared(kernel, dtype, gradients=False) if isinstance(kernel, Adapter) else kernel
    cases = itertools.islice(generate_cases(kind.build, 0), kind.cases)
    return [judge(kind, Subject(kernel, gradients=False), case) for _, case in cases]


def torch_objects(verdict, dtype):
    pair = verdict.results["out"], verdict.expected["out"].value
    try:
        torch.testing.assert_close(*(torch.tensor(x).to(getattr(torch, dtype)) for x in pair))
    except AssertionError:
        return True
    return False


def flagged(judged, dtype):
    shares = np.mean([(each.failed, torch_objects(each, dtype)) for each in judged], axis=0)
    return f"bound {shares[0]:.1%}, assert_close {shares[1]:.1%} of {len(judged):,}"


(seconds,) = race(partial(oracle.check_attention, tiled()), repeats=3)
report("A default check, forward and backward", f"{seconds:.1f} s", "< 10 s", seconds < 10)

for dtype in ("float32", "float16", "bfloat16"):
    kernels = [honest_kernel(name, dtype) for name in ("tiled", "torch math", "torch flash")]
    honest = [verdicts(kernel, dtype, **settings) for kernel, settings in kernels]
    report(f"False alarms, {dtype}", flagged(list(itertools.chain(*honest)), dtype))
    # A case counts as broken if the bug changed its output at all, if only in the last bit.
    broken = [
        [
            wrong
            for wrong, right in zip(verdicts(kernel, dtype, grouped=True), honest[0], strict=True)
            if wrong.results and not np.array_equal(wrong.results["out"], right.results["out"])
        ]
        for kernel in (tiled(bug, store=to_bfloat16 if dtype[0] == "b" else None) for bug in BUGS)
    ]
    broken = [changed for changed in broken if changed]
    report(f"Broken cases caught, {dtype}", flagged(list(itertools.chain(*broken)), dtype))
    caught = sum(any(each.failed for each in changed) for changed in broken)
    report(f"Broken forward passes caught, {dtype}", f"{caught} of {len(broken)}")
