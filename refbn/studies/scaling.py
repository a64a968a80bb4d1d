"""Why attention divides its scores by the square root of the key width (Vaswani et al., 3.2.1).

q . k sums K products of variance 1, so its variance is K. Softmax then puts nearly all its weight
on one key, and its gradient, p (dp - p . dp), vanishes.
"""

from collections import defaultdict
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from refbn import nn
from refbn.nn.attention import dot_scores
from refbn.nn.layer import Array, Output
from refbn.progress import Progress, steps
from refbn.studies.finding import Check, Finding, Panel, exponent, megabytes, milliseconds
from refbn.training import Recipe, minimise

CLAIM = (
    "Unscaled scores have a variance equal to the key width, which saturates softmax and shrinks "
    "its gradient. Unscaled, scaled and additive attention can all learn a simple retrieval, but "
    "wide unscaled attention breaks at a rate that scaled attention survives, and additive "
    "attention needs far more memory."
)
WIDTHS = (4, 16, 64, 256, 1024)
SCALES = {"unscaled": 1.0, "scaled": None}
KINDS = (*SCALES, "additive")
KEYS, FEATURES, CLASSES, BATCH = 16, 128, 8, 16

Parameters: TypeAlias = dict[str, Any]


def at_the_start(width: int, scale: float | None, rng: np.random.Generator) -> list[float]:
    """The scores' variance, and the medians of the top weight and of the gradient on the scores."""
    q, k = rng.normal(size=(2, 100, KEYS, width))
    scores, _ = dot_scores(q, k, scale=scale)
    weights, backward = nn.softmax(scores)
    gradient = np.linalg.norm(backward(rng.normal(size=scores.shape)), axis=-1)
    return [scores.var(), float(np.median(weights.max(axis=-1))), float(np.median(gradient))]


def draw_task(rng: np.random.Generator, batch: int = BATCH) -> tuple[Array, Array, Array, Array]:
    """Each query is one of the keys, and must fetch that key's class."""
    keys = rng.normal(size=(batch, KEYS, FEATURES)).astype(np.float32)
    keys *= FEATURES**0.5 / np.linalg.norm(keys, axis=-1, keepdims=True)
    classes = rng.integers(CLASSES, size=(batch, KEYS))
    asked = np.arange(batch)[:, None], rng.integers(KEYS, size=(batch, KEYS))
    return keys[asked], keys, np.eye(CLASSES, dtype=np.float32)[classes], classes[asked]


def initial(kind: str, width: int, rng: np.random.Generator) -> Parameters:
    """Entries of q and k start with variance 1, as the argument assumes."""
    query, key = (nn.Linear(w) for w in rng.normal(0, FEATURES**-0.5, (2, FEATURES, width)))
    score = None
    if kind == "additive":  # without a bias its score would be odd in (q, k), and a match is even
        query = nn.Linear(query.weight, rng.normal(size=width))
        score = nn.init_linear(width, 1, bias=False, rng=rng)
    p = {"query": query, "key": key, "score": score, "out": nn.Linear(np.eye(CLASSES))}
    return nn.as_dtype(p, np.float32)


def forward(
    kind: str, p: Parameters, queries: Array, keys: Array, values: Array
) -> Output[Parameters]:
    if kind == "additive":
        additive = nn.Additive(p["query"], p["key"], p["score"])
        y, back_attention = nn.additive_attention(additive, queries, keys, values)
    else:
        (q, back_query), (k, back_key) = nn.linear(p["query"], queries), nn.linear(p["key"], keys)
        y, back_attention = nn.attention(q, k, values, scale=SCALES[kind])
    logits, back_out = nn.linear(p["out"], y)

    def backward(d_logits: Array) -> Parameters:
        d_out, dy = back_out(d_logits)
        first, second, *_ = back_attention(dy)
        if kind == "additive":
            return {**vars(first), "out": d_out}
        return {**p, "query": back_query(first)[0], "key": back_key(second)[0], "out": d_out}

    return logits, backward


def objective(kind: str, p: Parameters, rng: np.random.Generator) -> tuple[Array, Parameters]:
    *inputs, wanted = draw_task(rng)
    logits, backward = forward(kind, p, *inputs)
    loss, back_loss = nn.cross_entropy(logits, wanted)
    return loss, backward(back_loss(1.0))


def accuracy(kind: str, p: Parameters) -> float:
    *inputs, wanted = draw_task(np.random.default_rng(0), 64)
    return float((forward(kind, p, *inputs)[0].argmax(axis=-1) == wanted).mean())


def untrained_checks(rng: np.random.Generator) -> tuple[list[Check], list[Panel]]:
    found = {k: np.transpose([at_the_start(w, SCALES[k], rng) for w in WIDTHS]) for k in SCALES}
    variance, top, gradient = ({kind: found[kind][i] for kind in SCALES} for i in range(3))

    def check(what: str, values: dict[str, float], **expected: float) -> Check:
        return Check(
            f"unscaled: {what}", values["unscaled"], "scaled", values["scaled"], **expected
        )

    slope = {kind: exponent(WIDTHS, variance[kind]) for kind in SCALES}
    shrunk = {kind: gradient[kind][-1] / gradient[kind][0] for kind in SCALES}
    return [
        check("exponent of the variance in the width", slope, least=0.95, most=1.05),
        check("median top weight at width 1,024", {k: top[k][-1] for k in SCALES}, least=0.99),
        check("median gradient at width 1,024, against width 4", shrunk, most=0.01),
    ], [
        Panel("key width", "variance of a score", WIDTHS, variance, "xy"),
        Panel("key width", "median top weight", WIDTHS, top, "x"),
        Panel("key width", "median gradient on the scores", WIDTHS, gradient, "xy"),
    ]


def run(
    seed: int,
    progress: Progress | None,
    *,
    n_steps: int = 300,
    widths: tuple[int, ...] = (16, 512),
    rates: tuple[float, ...] = (0.003, 0.01, 0.03, 0.1),
) -> Finding:
    rng, wide = np.random.default_rng(seed), widths[-1]
    checks, panels = untrained_checks(rng)
    starts = {(kind, w): initial(kind, w, rng) for kind in KINDS for w in widths}
    learned = defaultdict(list)
    for (kind, width), rate in steps([(key, rate) for key in starts for rate in rates], progress):
        last = minimise(
            starts[kind, width], partial(objective, kind), Recipe(n_steps, rate, seed=seed)
        )
        learned[kind, width].append(accuracy(kind, last.parameters))
    time, memory = (
        {k: [cost(partial(objective, k, starts[k, w], rng)) for w in widths] for k in KINDS}
        for cost in (milliseconds, megabytes)
    )
    checks += [
        Check(
            "all three, each at its best rate: the least accuracy at any width",
            min(map(max, learned.values())),
            "the most before training",
            max(accuracy(kind, p) for (kind, _), p in starts.items()),
            least=0.95,
        ),
        Check(
            f"unscaled: accuracy at width {wide} and rate {rates[-1]}",
            learned["unscaled", wide][-1],
            "scaled",
            learned["scaled", wide][-1],
            most=0.6,
        ),
        Check(
            f"additive: memory against scaled, at width {wide}",
            memory["additive"][-1] / memory["scaled"][-1],
            "unscaled",
            memory["unscaled"][-1] / memory["scaled"][-1],
            least=4,
        ),
    ]
    for width in widths:
        by_kind = {kind: learned[kind, width] for kind in KINDS}
        panels.append(Panel("learning rate", f"accuracy at key width {width}", rates, by_kind, "x"))
    panels.append(Panel("key width", "megabytes in a step", widths, memory, "xy"))
    times = "; ".join(f"{k} {time[k][0]:.1f} and {time[k][-1]:.1f} ms" for k in KINDS)
    remarks = [
        "The stronger claim, that wide unscaled attention cannot learn, is not shown by this task: "
        f"at its best rate, its accuracy is {max(learned['unscaled', wide]):.2f}.",
        f"A step at widths {widths[0]} and {wide} takes: {times}.",
    ]
    return Finding(CLAIM, checks, panels, remarks)
