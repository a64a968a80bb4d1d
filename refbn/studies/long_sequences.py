"""What cheaper attention saves on long sequences, and what it loses.

Full attention scores all T^2 pairs. A window scores the neighbours, Linformer a fixed number of
mixtures of the keys, and linear attention no pair at all. None is trained here, so the error says
how far each is from softmax attention, and not how well a model could learn to use it.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from refbn import nn
from refbn.nn.layer import Array, Output
from refbn.progress import Progress, steps
from refbn.studies.finding import Check, Finding, Panel, exponent, megabytes, milliseconds

CLAIM = (
    "Full attention's cost grows as the square of the length, and that of windowed, Linformer and "
    "linear attention as the length. A window is accurate if attention is local, and none of the "
    "three can fetch one distant token."
)
WIDTH, REACH, RANK, SHARPNESS = 64, 64, 128, 30.0
CHEAP = ("windowed", "Linformer", "linear")


def linformer(q: Array, k: Array, v: Array) -> Output[Any]:
    """Each of the RANK mixtures is the mean of a stretch of the sequence."""
    stretch = np.arange(len(k)) * RANK // len(k) == np.arange(RANK)[:, None]
    means = (stretch / stretch.sum(axis=1, keepdims=True).clip(1)).astype(k.dtype)
    return nn.linformer_attention(nn.Linformer(means, means), q, k, v)


METHODS: dict[str, Callable[[Array, Array, Array], Output[Any]]] = {
    "full": nn.attention,
    "windowed": partial(nn.windowed_attention, window=(REACH, REACH)),
    "Linformer": linformer,
    "linear": nn.linear_attention,
}


def draw_inputs(length: int, local: bool, rng: np.random.Generator) -> tuple[Array, Array, Array]:
    """Local: keys and values drift slowly, and a query is its own key. If not, it is any key."""
    span = 16 if local else 1
    walk = rng.normal(size=(2, length + span, WIDTH)).cumsum(axis=1)
    k, v = (walk[:, span:] - walk[:, :-span]).astype(np.float32)
    k *= (SHARPNESS * WIDTH**0.5) ** 0.5 / np.linalg.norm(k, axis=-1, keepdims=True)
    return k if local else rng.permutation(k), k, v


def both_passes(name: str, q: Array, k: Array, v: Array) -> object:
    return METHODS[name](q, k, v)[1](v)


def error(method: Callable[..., Output[Any]], inputs: tuple[Array, ...], exact: Array) -> float:
    return float(np.linalg.norm(method(*inputs)[0] - exact) / np.linalg.norm(exact))


def run(
    seed: int,
    progress: Progress | None,
    *,
    lengths: tuple[int, ...] = (512, 1024, 2048, 4096, 8192),
) -> Finding:
    rng = np.random.default_rng(seed)
    time, memory, near, far = (defaultdict[str, list[float]](list) for _ in range(4))
    for length in steps(lengths, progress):
        for errors, local in (near, True), (far, False):
            inputs = draw_inputs(length, local, rng)
            exact, _ = nn.attention(*inputs)
            for name in CHEAP:
                errors[name].append(error(METHODS[name], inputs, exact))
        for name in METHODS:
            time[name].append(milliseconds(partial(both_passes, name, *inputs)))
            memory[name].append(megabytes(partial(both_passes, name, *inputs)))
    growth = {name: exponent(lengths, memory[name]) for name in METHODS}
    steepest = max(growth[name] for name in CHEAP)
    checks = [
        Check("full: exponent of memory", growth["full"], "the steepest other", steepest, 1.8, 2.2),
        Check(
            "the others: the steepest exponent of memory",
            steepest,
            "full",
            growth["full"],
            most=1.2,
        ),
        Check(
            "windowed: the worst error on local attention",
            max(near["windowed"]),
            "the least on distant attention",
            min(far["windowed"]),
            most=0.01,
        ),
        Check(
            "the three: the least error on distant attention",
            min(min(each) for each in far.values()),
            "blocked attention, which is exact in linear memory",
            error(nn.blocked_attention, inputs, exact),
            least=0.5,
        ),
    ]
    exponents = (
        f"{name} {exponent(lengths, time[name]):.2f} and {growth[name]:.2f}" for name in METHODS
    )
    remarks = [
        f"The exponents of time and memory: {'; '.join(exponents)}. Time is not judged, since it "
        "depends on the machine.",
        "Nothing is trained, so an error is the distance from softmax attention.",
    ]
    panels = [
        Panel("length", "milliseconds, forward and backward", lengths, time, "xy"),
        Panel("length", "megabytes", lengths, memory, "xy"),
        Panel("length", "relative error, local attention", lengths, near, "x"),
        Panel("length", "relative error, distant attention", lengths, far, "x"),
    ]
    return Finding(CLAIM, checks, panels, remarks)
