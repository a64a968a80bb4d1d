"""The typical error of a stage, measured by running it with the noise of formulas/noise.py.

A stage is too deep for a proven bound: that of one attention, carried through a feed-forward, is
larger than any fault.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from refbn import nn
from refbn.nn.layer import Array
from refbn.oracle.formulas.in_numpy import noisy
from refbn.oracle.formulas.measuring import deviations, typical_error
from refbn.oracle.formulas.noise import Noise
from refbn.oracle.ports.stages import OneBlock, Stage

GAINS = (1.0,) * 3  # of the runs; a stage is dear, and its limits pool many numbers


def typical_errors(
    stage: Stage, inputs: list[tuple[Array, ...]], exact: list[Array], noise: Noise
) -> Array:
    """The typical error of each number of each token.  -> (tokens in all the runs, D)"""

    def evaluate(own: Noise) -> dict[str, Array]:
        weights: Any = nn.map_arrays(lambda array: noisy(array, own), stage.weights)
        changed = replace(stage, weights=weights)
        if isinstance(changed, OneBlock) and changed.rotary is not None:
            changed = replace(changed, rotary=_rounded_frequencies(changed, own))
        # A port rounds what it is given and what it returns, where the reference only moves them.
        results = [changed(*(_stored(each, own) for each in given)) for given in inputs]
        return {"states": tokens([_stored(each, own) for each in results])}

    value = tokens(exact)
    errors = deviations(evaluate, {"states": value}, noise, GAINS)["states"]
    own = typical_error(value, errors, noise.precision) ** 2 + 1e-300
    # So few runs say little about one number, so pool them over its token and its column too.
    of_token = own.mean(axis=1, keepdims=True)
    return np.asarray(np.sqrt(np.maximum(own, of_token * (own / of_token).mean(axis=0))))


def tokens(states: Any) -> Array:
    return np.concatenate([np.asarray(each).reshape(-1, each.shape[-1]) for each in states])


def _stored(x: Array, noise: Noise) -> Array:
    rounded = noise.disturbed(np.asarray(x), noise.precision.u) if x.dtype.kind == "f" else None
    return x if rounded is None else noisy(rounded, noise)


def _rounded_frequencies(stage: OneBlock, noise: Noise) -> nn.Rotary:
    """A port's frequencies may be in its own dtype."""
    rotary, heads = stage.rotary or nn.Rotary(), stage.weights.blocks[0].attention
    pairs = np.ones(heads.query.weight.shape[1] // heads.n_heads // 2) * (rotary.slowdown or 1)
    return replace(rotary, slowdown=tuple(noise.disturbed(pairs, 1.25 * noise.precision.u)))
