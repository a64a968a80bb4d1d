"""Set a construction's tables beside counting, and beside the truth where that is known."""

from dataclasses import dataclass

import numpy as np

from refbn.bayes.counting import fit
from refbn.bayes.fast_counting import fast_counts
from refbn.bayes.network import Network
from refbn.bayes.rows import Rows
from refbn.bayes.tables import total_variation
from refbn.emulation.construction import Construction
from refbn.emulation.generation import emulate
from refbn.progress import Progress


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
class Comparison:
    model: Construction
    rows: Rows
    emulated: Network
    counted: Network
    truth: Network | None
    variables: list[Distances]
    unpromised: int  # configurations for which the model claims no bound


def compare(
    model: Construction, rows: Rows, truth: Network | None, progress: Progress | None = None
) -> Comparison:
    emulated = emulate(model, rows, progress=progress)
    counted = fit(model.graph, rows, prior=model.prior)
    counts = fast_counts(model.graph, rows)
    design = model.design
    variables = []
    unpromised = 0
    for name, table in emulated.tables.items():
        matches = counts[name].sum(axis=-1).ravel()
        bound = design.bound(name, len(rows), matches)
        promised = np.isfinite(bound)
        unpromised += int((~promised).sum())
        to_mle = total_variation(table, counted.tables[name]).ravel()
        to_truth = None
        if truth is not None:
            distances = total_variation(table, truth.tables[name]).ravel()
            to_truth = float(np.average(distances, weights=matches if matches.any() else None))
        variables.append(
            Distances(
                name,
                configurations=len(matches),
                unseen_configurations=int((matches == 0).sum()),
                tv_to_mle=float(to_mle[promised | (matches > 0)].max(initial=0)),
                bound=float(bound[promised].max(initial=0)),
                within_bound=bool((to_mle <= bound).all()),
                tv_to_truth=to_truth,
            )
        )
    return Comparison(model, rows, emulated, counted, truth, variables, unpromised)
