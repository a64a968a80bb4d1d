"""Set a construction's tables beside counting, and beside the truth where that is known."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refbn.bayes.em import Schedule, fit_em
from refbn.bayes.factors import plan_for
from refbn.bayes.fast_counting import fast_counts
from refbn.bayes.graph import Graph
from refbn.bayes.network import Network
from refbn.bayes.rows import Rows, cell_index, configurations
from refbn.bayes.tables import Table, total_variation
from refbn.emulation.fast.looping import Loop, loops
from refbn.emulation.generation import emulate, tabulate
from refbn.emulation.model import Model
from refbn.progress import Progress

UNSEEN = 1e-9  # rows; EM gives nearly every configuration some share of one


@dataclass(frozen=True)
class Distances:
    """One variable's table. A configuration with neither a row nor a bound is not compared."""

    name: str
    configurations: int
    unseen_configurations: int
    tv_to_mle: float  # the largest over configurations
    bound: float  # the largest
    within_bound: bool  # each configuration against its own bound
    tv_to_truth: float | None  # the mean over rows, or over configurations if there is no row


@dataclass(frozen=True)
class Loops:
    """How a looped model ran. Its `counted` network is plain EM after as many steps."""

    steps: int
    converged: bool
    log_likelihood: float
    last_step_tv: float  # to one plain step from the tables of the loop before; this has the bound


@dataclass(frozen=True)
class Comparison:
    model: Model
    rows: Rows
    emulated: Network
    counted: Network
    counts: Mapping[str, NDArray[Any]]
    truth: Network | None
    variables: list[Distances]
    unpromised: int  # configurations for which the model claims no bound
    loops: Loops | None = None


def compare(
    model: Model,
    rows: Rows,
    truth: Network | None,
    progress: Progress | None = None,
    schedule: Schedule | None = None,
) -> Comparison:
    design, schedule = model.design, schedule or Schedule()
    if design.runs_em:
        return compare_loops(model, rows, truth, schedule, progress)[0]
    emulated = emulate(model, rows, schedule, progress)
    counted, counts = design.reference(rows), fast_counts(emulated.graph, rows)
    if truth is not None and truth.graph != emulated.graph:
        truth = _with_more_parents(truth, emulated.graph)
    bounds = {name: design.bound(name, len(rows), n.sum(axis=-1)) for name, n in counts.items()}
    variables = [
        _distances(name, emulated, counted, counted, truth, counts[name], bounds[name])
        for name in model.graph.names
    ]
    unpromised = sum(int(np.isinf(bound).sum()) for bound in bounds.values())
    return Comparison(model, rows, emulated, counted, counts, truth, variables, unpromised)


def compare_loops(
    model: Model,
    rows: Rows,
    truth: Network | None,
    schedule: Schedule,
    progress: Progress | None = None,
    watch: Callable[[Loop], None] = lambda loop: None,
) -> tuple[Comparison, Loop]:
    """Beside plain EM, and with the last loop, which is held to the bound for one step."""
    graph, design = model.graph, model.design
    plan_for(graph, rows)  # refuses, before the loops, a network that plain EM cannot take
    schedule = schedule.started(graph, design.accept(rows))
    last_two: deque[Loop] = deque(maxlen=2)
    for loop in loops(model, rows, schedule, progress):
        watch(loop)
        last_two.append(loop)
    emulated = tabulate(last := last_two[-1])
    before = tabulate(last_two[0]) if last.number > 1 else schedule.start
    stepped = fit_em(graph, rows, design.pseudo_count, Schedule(1, before))
    plain = fit_em(graph, rows, design.pseudo_count, replace(schedule, steps=last.number))
    bound = np.array(design.step_bound(len(rows)))
    variables = [
        _distances(name, emulated, plain, stepped, truth, plain.counts[name], bound)
        for name in graph.names
    ]
    step_tv = max(total_variation(p, stepped.tables[n]).max() for n, p in emulated.tables.items())
    log_likelihood = float(last.log_probabilities[last.which].sum())
    ran = Loops(last.number, last.converged, log_likelihood, float(step_tv))
    return Comparison(model, rows, emulated, plain, plain.counts, truth, variables, 0, ran), last


def mean_distance(network: Network, truth: Network, name: str, counts: NDArray[Any]) -> float:
    """Between their tables for one variable: the mean over rows or, with none, configurations."""
    distances, matches = total_variation(network.tables[name], truth.tables[name]), counts.sum(-1)
    return float(np.average(distances, weights=matches if matches.any() else None))


def _with_more_parents(network: Network, graph: Graph) -> Network:
    """The same distribution, on a graph that has all of its edges."""
    tables = {}
    for name, table in network.tables.items():
        every = configurations(graph, graph.parents[name])
        rows = table.reshape(-1, table.shape[-1])
        own = cell_index(graph, every, network.graph.parents[name])
        tables[name] = rows[own].reshape(graph.shape(name))
    return Network(graph, tables)


def _distances(
    name: str,
    emulated: Network,
    counted: Network,
    bounded: Network,
    truth: Network | None,
    counts: NDArray[Any],
    bound: Table,
) -> Distances:
    """`bounded` is what the bound is about."""
    table, matches = emulated.tables[name], counts.sum(axis=-1)
    promised, seen = np.broadcast_to(np.isfinite(bound), matches.shape), matches > UNSEEN
    to_truth = None if truth is None else mean_distance(emulated, truth, name, counts)
    to_mle = total_variation(table, counted.tables[name])
    return Distances(
        name,
        configurations=matches.size,
        unseen_configurations=int((~seen).sum()),
        tv_to_mle=float(to_mle.max(initial=0, where=promised | seen)),
        bound=float(np.max(bound, initial=0, where=np.isfinite(bound))),
        within_bound=bool((total_variation(table, bounded.tables[name]) <= bound).all()),
        tv_to_truth=to_truth,
    )
