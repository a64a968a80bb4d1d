"""The definition of a model that reads a token for each row, in any order, and then the query."""

from abc import ABC
from typing import NamedTuple

import numpy as np

from refbn.bayes.rows import Rows, show_only
from refbn.emulation.counting.descriptions import (
    Description,
    describe_general,
    describe_paper,
    describe_unnamed,
)
from refbn.emulation.counting.general import General
from refbn.emulation.counting.paper import Paper
from refbn.emulation.design import Design, Tokens
from refbn.emulation.prompt import encode
from refbn.nn.layer import Mask


class Reading(NamedTuple):
    """A prompt's rows and queries, as the weights will see them."""

    rows: Rows
    queries: Rows
    used: slice | Mask  # which of the given rows these are


class RowTokens(Design, ABC):
    def read(self, rows: Rows, queries: Rows, target: str) -> Reading:
        """A subclass may leave rows out here, or change their cells."""
        return Reading(rows, queries, slice(None))

    def tokens(self, rows: Rows, query: Rows, target: str) -> Tokens:
        read, query, used = self.read(rows, query, target)
        prompt = encode(self.graph, read, query, target, self.weights.reads_parents)
        shown = show_only(self.graph, query, self.graph.earlier(target))
        return Tokens(prompt, np.vstack([read, shown]), np.arange(len(rows))[used])

    def describe(self) -> Description:
        if isinstance(self.proof, General):
            return describe_general(self.proof)
        if isinstance(self.proof, Paper):
            return describe_paper(self.proof)
        return describe_unnamed(self.weights)
