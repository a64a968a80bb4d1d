"""The ways of smoothing counts that a trained model is scored against.

Each turns a table of counts into a table of probabilities.  (J configurations, K states) -> same
"""

from collections.abc import Callable

import numpy as np
from scipy.special import digamma, gammaln, softmax

from refbn.bayes.bdeu import ESS
from refbn.bayes.tables import Table, as_distribution
from refbn.nn.layer import Array

STRENGTHS = np.geomspace(0.1, 300, 12)  # equally likely
BASE_CONCENTRATION = 0.5
DRAWS = 32  # bases for each strength


def hierarchical(counts: Array, draws: int = DRAWS) -> Table:
    """The posterior mean when all rows are Dirichlet(strength * base), with both of those unknown.

    The base is Dirichlet(1/2, ...). The mean over bases is by importance sampling, from a fixed
    seed. A base learns from how many of the rows' draws came fresh from it, and not from an earlier
    draw (the tables of a Chinese restaurant), so the proposal is the Dirichlet with those counts.
    """
    seen, n_states = counts[counts.any(axis=1)], counts.shape[1]
    proposal = np.full((len(STRENGTHS), 1, n_states), BASE_CONCENTRATION)
    for _ in range(4):
        a = STRENGTHS[:, None, None] * as_distribution(proposal)
        fresh = a * (digamma(a + seen) - digamma(a))
        proposal = BASE_CONCENTRATION + fresh.sum(axis=1, keepdims=True)
    proposal = BASE_CONCENTRATION + 0.7 * (proposal - BASE_CONCENTRATION)  # so that it is wider
    drawn = np.random.default_rng(0).standard_gamma(proposal, (len(STRENGTHS), draws, n_states))
    bases = as_distribution(drawn + 1e-300)
    a, strengths = STRENGTHS[:, None, None] * bases, STRENGTHS[:, None, None]
    rows, states = np.nonzero(seen)
    log_likelihood = (gammaln(a[..., states] + seen[rows, states]) - gammaln(a[..., states])).sum(
        -1
    )
    log_likelihood += (gammaln(strengths) - gammaln(strengths + seen.sum(axis=1))).sum(axis=-1)
    log_ratio = ((BASE_CONCENTRATION - proposal) * np.log(bases) + gammaln(proposal)).sum(axis=-1)
    weights = softmax(log_likelihood + log_ratio - gammaln(proposal.sum(axis=-1)))
    shares = 1 / (counts.sum(axis=1, keepdims=True) + STRENGTHS)  # (J, strengths)
    own = counts * (shares @ weights.sum(axis=1))[:, None]
    return np.asarray(own + shares @ (weights[..., None] * a).sum(axis=1))


BASELINES: dict[str, Callable[[Array], Table]] = {
    "add_one": lambda counts: as_distribution(counts + 1.0),
    "add_half": lambda counts: as_distribution(counts + 0.5),
    "bdeu": lambda counts: as_distribution(counts + ESS / counts.size),
    "hierarchical": hierarchical,
}
