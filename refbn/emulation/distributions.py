"""Tables and new rows need distributions, and a read-out is only numbers."""

import numpy as np

from refbn.bayes.rows import Rows
from refbn.bayes.tables import as_distribution
from refbn.bayes.wording import row_name
from refbn.emulation.design import Predicts
from refbn.errors import InputError, listing, notify
from refbn.nn.layer import Array, Mask

TOLERANCE = 1e-6  # as for the tables of a Network


class Distributions:
    """A predictor that reports any answer that is further from a distribution than rounding."""

    def __init__(self, predictor: Predicts) -> None:
        self._predictor, self._notified = predictor, False
        self.design, self.graph = predictor.design, predictor.design.dependencies

    def predict(self, queries: Rows, target: str) -> Array:
        answers = self._predictor.predict(queries, target)
        fine = (answers.min(axis=1) >= -TOLERANCE) & (abs(answers.sum(axis=1) - 1) <= TOLERANCE)
        clippable = np.isfinite(answers).all(axis=1) & self.design.clips
        if self.design.construct_arguments is None:  # only a proof can vouch for a uniform answer
            clippable &= answers.max(axis=1) > 0
        if not (usable := fine | clippable).all():
            fault = self._fault(queries, answers, usable, target)
            raise InputError(f"{fault}; model.predict returns its answers as they are")
        if not fine.all() and not self._notified:
            fault = self._fault(queries, answers, fine, target)
            notify(f"{fault}; such answers are clipped at zero and normalised, or uniform if zero")
            self._notified = True
        return as_distribution(answers)

    def _fault(self, queries: Rows, answers: Array, fine: Mask, target: str) -> str:
        first = fine.argmin()
        parents = [self.graph.column(parent) for parent in self.graph.parents[target]]
        question = row_name(self.graph, target, tuple(queries[first, parents]))
        answer = listing(answers[first].round(7).tolist(), 8)
        return f"the model gives ({answer}) for {question}, which is not a distribution"
