"""One attention layer is a context-conditioned Markov chain (Ildiz et al., arXiv 2402.13512).

Token j has the embedding E[j], and the read-out C undoes it: C E' = I. Every copy of j in the
prompt gets the same score from the query i, so with m_j copies and P[i] = softmax(E W E[i]):

    P(next = j) = m_j P[i, j] / sum_l m_l P[i, l]
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from refbn import nn
from refbn.bayes.sampling import draw
from refbn.nn.layer import Array, Output
from refbn.progress import Progress, steps
from refbn.studies.finding import Check, Finding, Panel, exponent
from refbn.training import Recipe, minimise

CLAIM = (
    "One attention layer is a Markov chain whose transitions are weighted by the prompt's token "
    "counts. Data identify it only if the tokens that share prompts form a connected graph, and "
    "fed its own output it loses its weaker token."
)
TRUE_ROW = np.array([0.1, 0.2, 0.3, 0.4])
WEAK = 0.2  # the chance of the weaker token, before the counts


@dataclass(frozen=True, eq=False)
class Tokens:
    embedding: Array  # E (tokens, D), of full rank
    read_out: Array  # C (tokens, D)

    @staticmethod
    def random(n: int, rng: np.random.Generator) -> "Tokens":
        embedding = rng.normal(size=(n, 2 * n)) / np.sqrt(2 * n)
        return Tokens(embedding, np.linalg.pinv(embedding).T)

    def chain_of(self, w: Array) -> Array:
        return nn.softmax(self.embedding @ w.T @ self.embedding.T)[0]

    def weights_of(self, chain: Array) -> Array:
        return np.asarray(self.read_out.T @ np.log(chain).T @ self.read_out)


def layer(
    tokens: Tokens, w: Array, prompt: ArrayLike, query: ArrayLike, bias: Array | None = None
) -> Output[Array]:
    """C X' softmax(X W E[query]), with X = E[prompt].  (B, T), (B,) -> (B, tokens)"""
    x, query_token = tokens.embedding[np.asarray(prompt)], tokens.embedding[np.asarray(query), None]
    q, back_query = nn.linear(nn.Linear(w.T), query_token)
    y, back_attention = nn.attention(q, x, x @ tokens.read_out.T, scale=1, bias=bias)
    return y[:, 0], lambda dy: back_query(back_attention(dy[:, None])[0])[0].weight.T


def conditioned(rows: Array, prompt: Array) -> Array:
    """The formula at the top.  (B, tokens), (B, T) -> (B, tokens)"""
    weights = rows * (prompt[..., None] == np.arange(rows.shape[-1])).sum(axis=1)
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def identify(groups: list[list[int]], n_steps: int, seed: int) -> tuple[Array, float]:
    """Train on prompts that each use one group of tokens.  -> (P[0], the worst error on them)"""
    tokens = Tokens.random(len(TRUE_ROW), np.random.default_rng(seed))

    def batch(w: Array, rng: np.random.Generator) -> tuple[Output[Array], Array]:
        prompt = np.take_along_axis(rng.choice(groups, 64), rng.integers(2, size=(64, 8)), axis=1)
        return layer(tokens, w, prompt, [0] * 64), conditioned(TRUE_ROW, prompt)

    def objective(w: Array, rng: np.random.Generator) -> tuple[float, Array]:
        (predicted, backward), wanted = batch(w, rng)
        # A token that is not in the prompt adds nothing.
        predicted = np.where(wanted > 0, predicted, 1)
        loss = -(wanted * np.log(predicted)).sum() / len(predicted)
        return loss, backward(-wanted / predicted / len(predicted))

    start = np.zeros((tokens.embedding.shape[1],) * 2)
    w = minimise(start, objective, Recipe(n_steps, 0.05, seed=seed)).parameters
    (predicted, _), wanted = batch(w, np.random.default_rng(seed))
    return tokens.chain_of(w)[0], abs(predicted - wanted).max()


def collapse(weak: float, n_runs: int, length: int, rng: np.random.Generator) -> Array:
    """The weak token's mean share after each step of generation.  -> (length,)"""
    tokens = Tokens.random(2, rng)
    w = tokens.weights_of(np.array([[1 - weak, weak]] * 2))
    runs, counts, shares = np.arange(n_runs), np.ones((n_runs, 2)), np.empty(length)
    both, last = np.tile([0, 1], (n_runs, 1)), np.zeros(n_runs, int)
    for t in range(length):
        # m equal tokens are one token with ln(m) added to its score.
        predicted, _ = layer(tokens, w, both, last, bias=np.log(counts)[:, None])
        last = draw(predicted, runs, rng.random(n_runs))
        counts[runs, last] += 1
        shares[t] = counts[:, 1].mean() / (t + 3)
    return shares


def run(
    seed: int,
    progress: Progress | None,
    *,
    n_steps: int = 1500,
    runs: int = 2000,
    length: int = 5000,
) -> Finding:
    rng = np.random.default_rng(seed)
    tokens = Tokens.random(6, rng)
    w = rng.normal(size=(12, 12))
    prompt = rng.integers(6, size=(500, 20))
    predicted, _ = layer(tokens, w, prompt, prompt[:, -1])
    rows = tokens.chain_of(w)[prompt[:, -1]]

    linked, _ = identify([[0, 1], [1, 2], [2, 3]], n_steps, seed)
    split, split_error = identify([[0, 1], [2, 3]], n_steps, seed)

    t, late = np.arange(length) + 3, slice(length // 10, None)
    shares = {f"p = {p}": collapse(p, runs, length, rng) for p in steps((WEAK, 0.5), progress)}
    slope, control_slope = (exponent(t[late], each[late]) for each in shares.values())
    theory = WEAK / (1 - WEAK) - 1
    checks = [
        Check(
            "distance from the formula",
            abs(predicted - conditioned(rows, prompt)).max(),
            "from a plain Markov chain",
            abs(predicted - rows).max(),
            most=1e-12,
        ),
        Check(
            "error in the chain learned from prompts over 01, 12 and 23",
            abs(linked - TRUE_ROW).max(),
            "over 01 and 23 only",
            abs(split - TRUE_ROW).max(),
            most=1e-3,
        ),
        Check(
            f"exponent of the weak token's share, in theory {theory:g}",
            slope,
            "equally strong tokens",
            control_slope,
            least=theory - 0.05,
            most=theory + 0.05,
        ),
    ]
    learned = {"truth": TRUE_ROW, "connected": linked, "disconnected": split}
    panels = [
        Panel("next token", "probability", range(len(TRUE_ROW)), learned),
        Panel("tokens so far", "share of the weak token", t, shares, "xy"),
    ]
    remark = f"The disconnected model fits its own prompts to {split_error:.0e}."
    return Finding(CLAIM, checks, panels, [remark])
