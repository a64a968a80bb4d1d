"""What an ideal learner believes about a query, knowing the prior. Nothing can do better.

Given the target's parents, the belief about its row is a Dirichlet distribution, cut to the prior's
margin. If edges are uncertain, it is a mixture of those, with a part for each set of parents.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betainc, betaincinv, gammaln, softmax, xlogy

from refbn.bayes.graph import Graph
from refbn.bayes.rows import cell_index
from refbn.learning.episodes import Episodes
from refbn.learning.settings import Settings
from refbn.nn.layer import Array


@dataclass(frozen=True, eq=False)
class Posterior:
    weights: Array  # (parts, B, Q, 1)
    alpha: Array  # (parts, B, Q, K): the counts plus the prior's concentration
    margin: float

    def mean(self) -> Array:
        """The best answer under log-loss.  -> (B, Q, K)"""
        a = self.alpha
        b = _rest(self.alpha)
        cut = _mass(a + 1, b, self.margin) / _mass(a, b, self.margin) if self.margin else 1
        return np.asarray((self.weights * a / (a + b) * cut).sum(axis=0))

    def median(self) -> Array:
        """The best answer under total variation.  -> (B, Q, K)

        Raising p_k changes E|theta_k - p_k| at the rate 2 F_k(p_k) - 1. At the best p that sums to
        one, these rates are equal: every state is at the same quantile. For two, it is the median.
        """
        shape = (*self.alpha.shape[1:-1], 1)
        if self.alpha.shape[-1] == 1:
            return np.ones(shape)
        probability = np.full(shape, 0.5)
        if self.alpha.shape[-1] > 2:
            probability = _solve(lambda t: self._quantile(t).sum(axis=-1, keepdims=True) - 1, shape)
        answer = self._quantile(probability)
        return np.asarray(answer / answer.sum(axis=-1, keepdims=True))

    def _quantile(self, probability: Array) -> Array:
        a = self.alpha
        b = _rest(self.alpha)
        below = betainc(a, b, self.margin)
        mass = _mass(a, b, self.margin)
        if len(self.weights) == 1:
            return np.asarray(betaincinv(a, b, below + probability * mass)[0])

        def excess(x: Array) -> Array:
            cdf = np.clip((betainc(a, b, x) - below) / mass, 0, 1)
            return np.asarray((self.weights * cdf).sum(axis=0) - probability)

        return _solve(excess, a.shape[1:])


def posterior(
    graph: Graph, settings: Settings, episodes: Episodes, given: Sequence[str] | None = None
) -> Posterior:
    """The exact belief or, with `given`, that of a learner who takes those for the parents."""
    parents = graph.parents[episodes.target]
    p = settings.edge_probability
    prior = settings.prior
    states = episodes.truth.shape[-1]
    sets = [parents if given is None else tuple(given)]
    if given is None and p < 1:
        sets = [s for n in range(len(parents) + 1) for s in itertools.combinations(parents, n)]
    alpha = np.array([matching_counts(graph, episodes, s) for s in sets]) + prior.concentration
    scores = np.zeros((len(sets), len(episodes.rows)))
    for score, chosen in zip(scores, sets, strict=True) if len(sets) > 1 else ():
        score += xlogy(len(chosen), p) + xlogy(len(parents) - len(chosen), 1 - p)
        score += _log_evidence(graph, settings, episodes, chosen)
    return Posterior(softmax(scores, axis=0)[..., None, None], alpha, prior.margin(states))


def matches(graph: Graph, episodes: Episodes, names: Sequence[str]) -> Array:
    """Whether a row agrees with a query on each of these variables.  -> (B, Q, U, names)"""
    columns = [graph.column(name) for name in names]
    return np.asarray(episodes.queries[:, :, None, columns] == episodes.rows[:, None, :, columns])


def same_real_parents(graph: Graph, episodes: Episodes) -> Array:
    """Whether a row agrees with a query on every parent that its episode kept.  -> (B, Q, U)"""
    agreeing = matches(graph, episodes, graph.parents[episodes.target])
    return np.asarray((agreeing | ~episodes.edges[:, None, None]).all(axis=-1))


def matching_counts(graph: Graph, episodes: Episodes, names: Sequence[str]) -> Array:
    """The target's states among the rows that agree with each query on these.  -> (B, Q, K)"""
    return tally(graph, episodes, matches(graph, episodes, names).all(axis=-1))


def tally(graph: Graph, episodes: Episodes, chosen: ArrayLike) -> Array:
    """The target's states among the chosen rows.  (B, Q, U) -> (B, Q, K)"""
    state = episodes.rows[..., graph.column(episodes.target), None]
    one_hot = state == np.arange(episodes.truth.shape[-1])
    return np.asarray(np.multiply(chosen, episodes.copies[:, None]) @ one_hot)


def _log_evidence(
    graph: Graph, settings: Settings, episodes: Episodes, parents: tuple[str, ...]
) -> Array:
    """ln P(the target's column | the other columns), if these are its parents.  -> (B,)"""
    family = (*parents, episodes.target)
    batch = len(episodes.rows)
    size = math.prod(len(graph.states[name]) for name in family)
    states = episodes.truth.shape[-1]
    index = np.arange(batch)[:, None] * size + cell_index(graph, episodes.rows, family)
    counts = np.bincount(index.ravel(), episodes.copies.ravel(), batch * size)
    start = np.full(states, settings.prior.concentration)
    margin = settings.prior.margin(states)

    def log_volume(alpha: Array) -> Array:
        """ln of the integral of the product of theta_k^(alpha_k - 1), within the margin."""
        whole = gammaln(alpha).sum(axis=-1) - gammaln(alpha.sum(axis=-1))
        return np.asarray(whole + np.log(_mass(alpha, _rest(alpha), margin)[..., 0]))

    each = log_volume(counts.reshape(batch, -1, states) + start) - log_volume(start)
    return np.asarray(each.sum(axis=1))


def _rest(alpha: Array) -> Array:
    """State k of a Dirichlet(alpha) is Beta(alpha_k, the sum of the others)."""
    return np.asarray(alpha.sum(axis=-1, keepdims=True) - alpha)


def _mass(a: Array, b: Array, margin: float) -> Array:
    """The share of Beta(a, b) within the margin, from the side on which no digits cancel."""
    if not margin:
        return np.ones_like(a)
    a, b = np.maximum(a, b), np.minimum(a, b)
    return np.asarray(np.maximum(betainc(a, b, 1 - margin) - betainc(a, b, margin), 1e-300))


def _solve(increasing: Callable[[Array], Array], shape: tuple[int, ...]) -> Array:
    """Roots in (0, 1) by bisection, to 1e-5. At a minimum, that costs only its square."""
    x = np.full(shape, 0.5)
    for step in range(2, 18):
        x -= np.sign(increasing(x)) / 2**step
    return x
