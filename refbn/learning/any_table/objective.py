"""What training minimises: the KL divergence from the true table, on families from the prior."""

import math

import numpy as np
from numpy.random import Generator
from scipy.special import rel_entr

from refbn import nn
from refbn.bayes.tables import Table
from refbn.emulation.transformer import Weights
from refbn.learning.any_table.network import posterior_mean, pseudo_counts
from refbn.learning.any_table.prior import draw_family, draw_shape
from refbn.learning.any_table.tokens import MAX_KEYS, Family, Prompt, encode
from refbn.nn.layer import Array, Output

MIN_ROWS, MAX_ROWS = 4, 4000
SHAPES = 4  # in a step; the families of one shape are run as a batch
TOKENS = 800  # for each shape, unless one family needs more
MAX_FAMILIES = 6  # for each shape
LEAST = 1e-12  # is added to the pseudo-counts, which may underflow, so that the loss is finite


def objective(weights: Weights, rng: Generator) -> tuple[float, Weights]:
    """One step's loss and its gradient."""
    losses, gradients = [], []
    for _ in range(SHAPES):
        loss, backward = divergence(weights, *draw_batch(draw_shape(rng), rng))
        losses.append(loss)
        gradients.append(backward(1 / SHAPES))
    return float(np.mean(losses)), nn.map_arrays(lambda *each: np.sum(each, axis=0), *gradients)


def divergence(
    weights: Weights, prompt: Prompt, truth: Table, importance: Array
) -> Output[Weights]:
    """sum importance * KL(truth, (n + a) / sum(n + a)).  truth (..., J, K), importance (..., J)

    d_a = importance * (1 / sum(n + a) - truth / (n + a))
    """
    a, back_model = pseudo_counts(weights, prompt)
    total = prompt.counts + LEAST + a
    loss = (
        importance * rel_entr(truth, posterior_mean(prompt.counts + LEAST, a)).sum(axis=-1)
    ).sum()
    d_a = importance[..., None] * (1 / total.sum(axis=-1, keepdims=True) - truth / total)
    return loss, lambda d_loss: back_model((d_loss * d_a).astype(a.dtype))


def draw_batch(shape: tuple[int, ...], rng: Generator) -> tuple[Prompt, Table, Array]:
    """Families of one shape, each with its own table and its own number of rows."""
    tokens_each = len(shape) * shape[-1]  # for one configuration
    n_asked = min(math.prod(shape[:-1]), MAX_KEYS, max(16, 2 * TOKENS // tokens_each))
    n_families = np.clip(TOKENS // (n_asked * tokens_each), 1, MAX_FAMILIES)
    prompts, truths, importance = zip(
        *(_draw_example(shape, n_asked, rng) for _ in range(n_families)), strict=True
    )
    tokens, *others = map(np.stack, zip(*prompts, strict=True))
    prompt = Prompt(tokens.astype(np.float32), *others)  # float32 is twice as fast
    return prompt, np.stack(truths), np.stack(importance) / math.sqrt(n_families * MAX_FAMILIES)


def _draw_example(
    shape: tuple[int, ...], n_asked: int, rng: Generator
) -> tuple[Prompt, Table, Array]:
    chances, table = draw_family(shape, rng)
    chances, table = chances.ravel(), table.reshape(-1, shape[-1])
    n_rows = int(math.exp(rng.uniform(math.log(MIN_ROWS), math.log(MAX_ROWS))))
    n_rows *= rng.random() > 0.005  # now and then, no row at all
    counts = rng.multinomial(rng.multinomial(n_rows, chances), table).astype(np.float64)
    n = counts.sum(axis=1)
    every = np.indices(shape[:-1]).reshape(len(shape) - 1, len(table)).T
    family = Family(shape[:-1], every[n > 0], counts[n > 0])
    # The prompt has the keys, and then others that are drawn by their chances without replacement.
    keys = family.keys(n_asked if n_asked == len(table) else n_asked * 3 // 4)
    is_key = (every[:, None] == keys).all(axis=-1).any(axis=-1)
    asked = np.lexsort((chances / rng.exponential(size=len(table)), is_key))[-n_asked:]
    # The divisor is about the error of smoothed counting, so large and small samples count alike.
    usual_error = chances[asked] @ (math.log(shape[-1]) / (2 * n[asked] + 2))
    return encode(family, every[asked], is_key[asked]), table[asked], chances[asked] / usual_error
