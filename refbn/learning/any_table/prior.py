"""What the model believes about tables before it sees a row: the families that it is trained on.

Each sampler takes the parents' states in every configuration, (J, P), and the number of the
target's states, K. It returns a weight for each state in each configuration, (J, K).
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy.special import softmax

from refbn.bayes.rows import Rows
from refbn.bayes.tables import Table, as_distribution

MAX_CONFIGURATIONS = 1500
PARENT_COUNTS = (0.10, 0.22, 0.30, 0.20, 0.10, 0.05, 0.03)  # the chances of 0, 1, 2, ... parents
MAX_STATES = 40


def draw_shape(rng: Generator) -> tuple[int, ...]:
    """The numbers of states of the parents, and then of the target."""

    def size() -> int:
        return min(
            int(1 + rng.lognormal(0.6, 1.0 if rng.random() < 0.5 else 0.5) + 0.5), MAX_STATES
        )

    n_states, n_parents = max(size(), 2), rng.choice(len(PARENT_COUNTS), p=PARENT_COUNTS)
    sizes = [n_states if rng.random() < 0.35 else max(size(), 2) for _ in range(n_parents)]
    while math.prod(sizes) > MAX_CONFIGURATIONS:
        sizes.pop()
    return (*sizes, n_states)


def draw_family(shape: tuple[int, ...], rng: Generator) -> tuple[Table, Table]:
    """(the chance of each configuration, the target's table).  -> shape[:-1], shape"""
    parents = np.indices(shape[:-1]).reshape(len(shape) - 1, math.prod(shape[:-1])).T
    chances = _configuration_chances(parents, rng)
    table = _finished(_any_table(parents, shape[-1], rng), rng)
    chances, table = chances.reshape(shape[:-1]), table.reshape(shape)
    # The samplers put a variable's usual state first. Real tables have it anywhere.
    all_reversed, shuffled = rng.random() < 0.4, rng.random() < 0.2
    for axis, size in enumerate(shape):
        order = np.arange(size)[:: -1 if all_reversed != (rng.random() < 0.15) else 1]
        order = rng.permutation(size) if shuffled and rng.random() < 0.7 else order
        table = table.take(order, axis)
        chances = chances.take(order, axis) if axis < chances.ndim else chances
    return chances, table


def about_a_base(parents: Rows, n_states: int, rng: Generator) -> Table:
    """Dirichlet rows, which are anything from nearly equal to nearly deterministic."""
    base = _distribution(n_states, rng) if rng.random() < 0.7 else np.full(n_states, 1 / n_states)
    return rng.standard_gamma(_between(0.3, 200, rng) * base + 1e-3, (len(parents), n_states))


def log_linear(parents: Rows, n_states: int, rng: Generator) -> Table:
    """Each parent adds to the logits, often in step with its state and with the target's."""
    logits = np.log(_distribution(n_states, rng) + 1e-3) + np.zeros((len(parents), 1))
    scale = _between(0.2, 3, rng)
    for column in parents.T:
        effect = rng.normal(size=(column.max() + 1, n_states))
        if rng.random() < 0.6:
            trend = np.outer(np.linspace(0, 2, len(effect)), np.linspace(0, 2, n_states))
            effect = 0.25 * effect + rng.normal(0.6, 0.7) * trend
        logits += scale * rng.exponential() * effect[column]
    logits += rng.normal(0, _between(0.02, 0.7, rng), logits.shape)
    return np.asarray(softmax(logits, axis=1))


def noisy_max(parents: Rows, n_states: int, rng: Generator) -> Table:
    """Each parent that is not in its first state may raise the target, and the highest wins."""
    leak = _between(1e-4, 0.3, rng)
    at_most = 1 - leak * (1 - _distribution(n_states, rng).cumsum()) * np.ones((len(parents), 1))
    for column in parents.T:
        alone = np.arange(column.max() + 1)[:, None]
        effect = (about_a_base if rng.random() < 0.4 else ordered)(alone, n_states, rng)
        cumulative = as_distribution(effect).cumsum(axis=1)
        at_most *= np.where(column[:, None] > 0, cumulative[column], 1)
    return np.asarray(np.diff(at_most, axis=1, prepend=0))


def ordered(parents: Rows, n_states: int, rng: Generator) -> Table:
    """The states are bins of a number, which is a smooth function of the parents, plus noise."""
    centre = _level(parents, rng) * (n_states - 1)
    if rng.random() < 0.7:
        centre = centre * rng.uniform(0.4, 1.2) + rng.normal(0, 0.12 * n_states)
    centre = centre + rng.normal(0, _between(0.01, 0.5, rng), len(parents))
    spread = _between(0.2, 0.3 + 0.3 * n_states, rng) * np.exp(
        rng.normal(0, 0.6) * (centre / n_states - 0.5)
    )
    distance = abs(np.arange(n_states) - centre.clip(-0.3, n_states - 0.7)[:, None])
    return np.asarray(softmax(-((distance / spread[:, None]) ** rng.uniform(1, 2.2)), axis=1))


def function(parents: Rows, n_states: int, rng: Generator) -> Table:
    """The parents decide the state, perhaps with a few errors."""
    if rng.random() < 0.7:
        states = np.rint(_level(parents, rng) * (n_states - 1)).astype(int)
    else:
        states = rng.choice(n_states, len(parents), p=_distribution(n_states, rng))
    errors = 0 if rng.random() < 0.45 else _between(0.008, 0.3, rng)
    uneven = np.exp(rng.normal(0, rng.random(), (len(parents), 1)))
    return np.asarray(np.eye(n_states)[states] + errors * uneven / n_states)


def contexts(parents: Rows, n_states: int, rng: Generator) -> Table:
    """One parent decides how the others act, and often whether they act at all."""
    column = rng.integers(parents.shape[1])
    switch, others = parents[:, column], np.delete(parents, column, axis=1)
    special = switch == rng.choice([0, switch.max(), rng.integers(switch.max() + 1)])
    special = rng.random(switch.max() + 1)[switch] < 0.4 if rng.random() < 0.4 else special
    usual = _any_table(parents if rng.random() < 0.6 else others, n_states, rng)
    if rng.random() < 0.3:
        return np.where(special[:, None], _any_table(others, n_states, rng), usual)
    fixed = np.eye(n_states)[0 if rng.random() < 0.7 else -1]
    return np.where(
        special[:, None], fixed if rng.random() < 0.6 else _distribution(n_states, rng), usual
    )


SAMPLERS: dict[Callable[[Rows, int, Generator], Table], float] = {
    about_a_base: 0.15,
    log_linear: 0.17,
    noisy_max: 0.12,
    ordered: 0.24,
    function: 0.16,
    contexts: 0.16,
}


def _any_table(parents: Rows, n_states: int, rng: Generator) -> Table:
    if not parents.shape[1]:
        return np.tile(_distribution(n_states, rng), (len(parents), 1))
    sampler = list(SAMPLERS)[rng.choice(len(SAMPLERS), p=list(SAMPLERS.values()))]
    return as_distribution(sampler(parents, n_states, rng))


def _finished(table: Table, rng: Generator) -> Table:
    """People write small probabilities as zero, or else leave no state impossible."""
    chance = rng.random()
    if chance < 0.3:
        least = np.minimum(_between(0.002, 0.08, rng), table.max(axis=1, keepdims=True))
        return as_distribution(np.where(table < least, 0, table))
    return as_distribution(table + (chance > 0.65) * _between(5e-4, 0.03, rng))


def _level(parents: Rows, rng: Generator) -> Table:
    """A number from 0 to 1 that rises with the parents' states.  (J, P) -> (J,)"""
    x = parents / np.maximum(parents.max(axis=0), 1)
    if rng.random() < 0.4:
        x = x ** rng.lognormal(0, 0.5, x.shape[1])
    share = rng.dirichlet(np.full(x.shape[1], _between(0.3, 10, rng)))
    leader = np.argmax(parents.max(axis=0) + rng.random(x.shape[1]))  # one with the most states
    shifted = x[:, leader] + (x - rng.random()) @ (share * rng.normal(0, 0.3, x.shape[1]))
    ways = x @ share, x.max(axis=1), x.min(axis=1), x.prod(axis=1), x.sum(axis=1), shifted
    return np.asarray(ways[rng.choice(6, p=[0.35, 0.15, 0.1, 0.07, 0.08, 0.25])].clip(0, 1))


def _distribution(n_states: int, rng: Generator) -> Table:
    """Of one variable: a usual state and rare ones, a bell, or any shape at all."""
    chance = rng.random()
    if chance < 0.3:
        rare = rng.dirichlet(np.full(n_states - 1, 2.0)) * _between(0.005, 0.5, rng)
        return np.append(1 - rare.sum(), np.sort(rare)[::-1] if rng.random() < 0.6 else rare)
    if chance < 0.55:
        distance = abs(np.linspace(0, 1, n_states) - rng.uniform(0, 0.8))
        return np.asarray(softmax(-((distance / _between(0.12, 1, rng)) ** rng.uniform(1, 2))))
    return as_distribution(rng.standard_gamma(_between(0.4, 20, rng), n_states))


def _configuration_chances(parents: Rows, rng: Generator) -> Table:
    """The parents are uneven, and a hidden class makes them depend on each other.  -> (J,)"""
    n_classes = rng.integers(1, 4)
    chances = np.ones((n_classes, len(parents))) * rng.dirichlet(np.ones(n_classes))[:, None]
    for column in parents.T:
        usual = _distribution(size := column.max() + 1, rng)
        for each in chances:
            each *= (usual if rng.random() < 0.6 else _distribution(size, rng))[column]
    return as_distribution(chances.sum(axis=0))


def _between(low: float, high: float, rng: Generator) -> float:
    """Uniform on a log scale."""
    return math.exp(rng.uniform(math.log(low), math.log(high)))
