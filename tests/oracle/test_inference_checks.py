"""Routines by enumeration, which share no code with the checks, each with a switch for a bug."""

import math

import numpy as np
import pytest
from hypothesis import find

import refbn
from refbn import oracle
from refbn.oracle import strategies
from tests.independent import completions, every_row


def inference(bug=None, dtype=np.float64):
    def posterior(network, target, given):
        graph, p = network.graph, np.zeros(len(network.graph.states[target]), dtype)
        if bug == "first":
            given = dict(list(given.items())[:1])
        for row in every_row(graph):
            at = dict(zip(graph.names, row, strict=True))
            if all(graph.states[name][at[name]] == state for name, state in given.items()):
                used = [name for name in graph.names if bug != "do" or name not in given]
                cells = (network.tables[n][(*map(at.get, graph.parents[n]), at[n])] for n in used)
                joint, old = math.prod(map(dtype, cells)), p[at[target]]
                p[at[target]] = max(old, joint) if bug == "max" else old + joint
        p += 1e-9 * (bug == "smoothed")
        return p if bug == "joint" else p / p.sum()

    return posterior


def em_step(bug=None):
    def step(network, rows, prior=0.0):
        graph = network.graph
        counts = {n: np.full(graph.shape(n), 0.0 if bug == "prior" else prior) for n in graph.names}
        for row in rows.tolist():
            found = completions(network, row)
            total = 1 if bug == "joint" else sum(found.values())
            for whole, p in ({} if bug == "drop" and -1 in row else found).items():
                at = dict(zip(graph.names, whole, strict=True))
                for name, parents in graph.parents.items():
                    counts[name][(*map(at.get, parents), at[name])] += p / total
        fallback = network.tables if bug == "old" else dict.fromkeys(counts, 1)
        counts = {
            n: np.where(c.any(axis=-1, keepdims=True), c, fallback[n]) for n, c in counts.items()
        }
        return {name: c / c.sum(axis=-1, keepdims=True) for name, c in counts.items()}

    return step


def test_honest_routines_pass():
    oracle.check_inference(inference(), cases=80)
    oracle.check_inference(inference(dtype=np.float32), dtype="float32", cases=40)
    oracle.check_em_step(em_step(), cases=60)
    oracle.check_em_step(em_step(), whole_columns=True, zeros=False, cases=20)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "fn", "words"),
    [
        (oracle.check_inference, inference("first"), "only the first"),
        (oracle.check_inference, inference("do"), "set, and not observed"),
        (oracle.check_inference, inference("max"), "maximised"),
        (oracle.check_inference, inference("joint"), "not normalised"),
        (oracle.check_inference, inference("smoothed"), ""),
        (oracle.check_inference, inference(dtype=np.float32), ""),
        (oracle.check_em_step, em_step("prior"), "prior is ignored"),
        (oracle.check_em_step, em_step("joint"), "not normalised"),
        (oracle.check_em_step, em_step("drop"), "any missing cell is dropped"),
        (oracle.check_em_step, em_step("old"), "keeps its old row"),
    ],
)
def test_bugs_are_caught_and_named(check, fn, words):
    with pytest.raises(oracle.CheckFailed) as caught:
        check(fn)
    assert words in (caught.value.mistake or "")
    with pytest.raises(oracle.CheckFailed):
        exec(caught.value.replay, {"your_function": fn})


def test_the_strategies_reach_rare_evidence_and_every_kind_of_gap():
    asia = refbn.load_network("asia")
    rare = find(strategies.evidence(asia, exclude=["lung"]), lambda e: e.get("tub") == "yes")
    assert "lung" not in rare
    gaps = strategies.rows_with_gaps(asia, min_rows=5).map(lambda rows: rows < 0)
    assert find(gaps, lambda g: g.all(axis=0).any()).any()
    assert find(gaps, lambda g: g.any() and not g.all(axis=0).any()).any()
