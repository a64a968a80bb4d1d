"""Tied weights can stick at the unigram loss (Makkuva et al., arXiv 2402.04161).

A binary chain leaves 0 with probability p, and 1 with probability q. The model embeds a token x as
x e, and its logit is a . block(x e + position) + b: for a small block, about x (a . e) + b.
If p + q > 1, a 1 makes the next 1 less likely, so a . e must be negative. Tied, it is |e|^2.
"""

from functools import partial
from typing import Any, TypeAlias

import numpy as np
from scipy.special import entr

from refbn import nn
from refbn.nn.layer import Array
from refbn.progress import Progress, steps
from refbn.studies.finding import Check, Finding, Panel
from refbn.studies.markov import MarkovChain
from refbn.training import Recipe, State, descend

CLAIM = (
    "On a binary chain with p + q > 1, a one-block transformer with tied input and output weights "
    "sticks at the unigram loss under SGD, and an untied one reaches the entropy rate."
)
WIDTH, LENGTH, BATCH, SCALE = 4, 32, 16, 0.02

Parameters: TypeAlias = dict[str, Any]


def initial(tied: bool, norm: str | None, rng: np.random.Generator) -> Parameters:
    def small(array: Array) -> Array:
        return rng.normal(0, SCALE, array.shape) if array.ndim == 2 else array

    shapes = {"e": (1, WIDTH), "places": (LENGTH, WIDTH), "b": (1,)}
    if not tied:
        shapes["a"] = (1, WIDTH)
    p = {name: np.zeros(shape) for name, shape in shapes.items()}
    return nn.map_arrays(small, {**p, "stack": nn.init_stack(WIDTH, 1, 1, norm=norm, rng=rng)})


def loss(p: Parameters, tokens: Array, wanted: Array) -> tuple[Array, Parameters]:
    """Cross-entropy and its gradient.  tokens (B, T), wanted (B, T, 2)"""
    x, back_in = nn.linear(nn.Linear(p["e"]), tokens[..., None].astype(np.float64))
    y, back_stack = nn.decoder(p["stack"], x + p["places"])
    logit, back_out = nn.linear(nn.Linear(p["a" if "a" in p else "e"].T, p["b"]), y)
    value, back_loss = nn.soft_cross_entropy(logit * [0, 1], wanted)
    d_out, dy = back_out(back_loss(1.0)[..., 1:])
    d_stack, dx = back_stack(dy)
    d_e, d_a = back_in(dx)[0].weight, d_out.weight.T
    d = {"e": d_e if "a" in p else d_e + d_a, "a": d_a, "b": d_out.bias}
    d |= {"places": dx.sum(axis=0), "stack": d_stack}
    return value, {name: d[name] for name in p}


def progress_made(chain: MarkovChain, start: Parameters, recipe: Recipe) -> Array:
    """The share of the way from the unigram loss to the entropy rate, at 25 points of a run."""

    def objective(p: Parameters, rng: np.random.Generator) -> tuple[Array, Parameters]:
        tokens = chain.sample(BATCH, LENGTH + 1, rng=rng)
        return loss(p, tokens[:, :-1], np.eye(2)[tokens[:, 1:]])

    # Scored against the true conditionals, which takes most of the noise out.
    tokens = chain.sample(64, LENGTH, rng=recipe.seed)
    truth = chain.table[tokens]
    best, unigram = entr(truth).sum(axis=-1).mean(), entr(truth.mean(axis=(0, 1))).sum()
    states = descend(State(start), objective, recipe)
    kept = (
        state for state in states if (recipe.steps - state.step) % max(1, recipe.steps // 25) == 0
    )
    return np.array(
        [(unigram - loss(s.parameters, tokens, truth)[0]) / (unigram - best) for s in kept]
    )


def run(seed: int, progress: Progress | None, *, n_steps: int = 1000, runs: int = 5) -> Finding:
    restless, sticky = MarkovChain([[0.5, 0.5], [0.8, 0.2]]), MarkovChain([[0.8, 0.2], [0.3, 0.7]])
    sgd = partial(Recipe, n_steps, 0.5, optimiser="sgd", cosine=False, clip=None)
    settings = {
        "tied": (restless, True, None, sgd),
        "untied": (restless, False, None, sgd),
        "tied, p + q < 1": (sticky, True, None, sgd),
        "tied, Adam": (restless, True, None, partial(Recipe, n_steps, 0.01)),
        "tied, layer norm": (restless, True, "layer", sgd),
    }
    curves: dict[str, list[Array]] = {name: [] for name in settings}
    for name, number in steps([(name, n) for n in range(runs) for name in settings], progress):
        (chain, tied, norm, recipe), own = settings[name], seed * runs + number
        start = initial(tied, norm, np.random.default_rng([own, 0]))
        curves[name].append(progress_made(chain, start, recipe(seed=own)))
    final = {name: np.array(each)[:, -1] for name, each in curves.items()}
    way = "the way from the unigram loss to the entropy rate"
    checks = [
        Check(
            f"tied: the most of {way}",
            final["tied"].max(),
            "the least with p + q < 1",
            final["tied, p + q < 1"].min(),
            most=0.1,
        ),
        Check(
            f"untied: the least of {way}",
            final["untied"].min(),
            "the most when tied",
            final["tied"].max(),
            least=0.8,
        ),
    ]
    unigram = entr(restless.stationary()).sum()
    escaped = {n: sum(f > 0.5) for n, f in final.items()}
    remarks = [
        f"At p = 0.5 and q = 0.8, the unigram loss is {unigram:.4f} and the entropy rate is "
        f"{restless.entropy_rate():.4f}.",
        f"The claim is for plain SGD. Of {runs} tied runs, {escaped['tied, Adam']} "
        f"escaped with Adam, and {escaped['tied, layer norm']} with SGD and layer norm.",
    ]
    medians = {name: np.median(each, axis=0) for name, each in curves.items()}
    at = np.arange(n_steps, 0, -max(1, n_steps // 25))[::-1]
    panel = Panel("step", "0 = unigram loss, 1 = entropy rate; median run", at, medians)
    return Finding(CLAIM, checks, [panel], remarks)
