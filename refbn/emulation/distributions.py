"""Tables and new rows need distributions, and a read-out is only numbers."""

import numpy as np

from refbn.bayes.rows import Rows
from refbn.bayes.tables import as_distribution, row_name
from refbn.emulation.fast import Predictor
from refbn.errors import InputError, notify
from refbn.nn.layer import Array

TOLERANCE = 1e-6  # as for the tables of a Network


class Distributions(Predictor):
    """A predictor that reports any answer that is further from a distribution than rounding."""

    _notified = False

    def predict(self, queries: Rows, target: str) -> Array:
        answers = super().predict(queries, target)
        fine = (answers.min(axis=1) >= -TOLERANCE) & (abs(answers.sum(axis=1) - 1) <= TOLERANCE)
        if not fine.all() and not self._notified:
            first = fine.argmin()
            parents = [self.graph.column(parent) for parent in self.graph.parents[target]]
            question = row_name(self.graph, target, tuple(queries[first, parents]))
            answer = np.array2string(answers[first], precision=6, threshold=8, max_line_width=999)
            fault = f"the model gives {answer} for {question}, which is not a distribution"
            if not self.design.clips:
                raise InputError(f"{fault}; model.predict returns its answers as they are")
            notify(
                f"{fault}; such answers are clipped at zero and normalised, or uniform if all zero"
            )
            self._notified = True
        return as_distribution(answers)
