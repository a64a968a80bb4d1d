"""A linear layer seen as its nonzero weights, so that work on a few inputs costs only as much."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from refbn import nn
from refbn.nn.layer import Array

Indices = NDArray[np.int64]
MAX_DENSE = 2**15  # entries: below this, a sparse product costs more to set up than it saves


class Connections:
    def __init__(self, layer: nn.Linear) -> None:
        self.weight: Any = sparse.csr_array(layer.weight.astype(np.float64))  # a copy
        self.weight.sum_duplicates()
        self.weight.eliminate_zeros()
        self.bias = layer.bias

    def reach(self, inputs: Indices) -> NDArray[np.bool_]:
        """Which outputs can be nonzero, if all other inputs are zero.  -> (out,)"""
        reached = np.zeros(self.weight.shape[1], bool) if self.bias is None else self.bias != 0
        reached[self._leaving(inputs)[1]] = True
        return reached

    def between(self, inputs: Indices, outputs: Indices) -> nn.Linear:
        """The layer with weight[inputs][:, outputs] and bias[outputs]."""
        place = np.full(self.weight.shape[1], -1)
        place[outputs] = np.arange(len(outputs))
        rows, columns, values = self._leaving(inputs)
        columns = place[columns]
        shape = (len(inputs), len(outputs))
        kept = columns >= 0
        bias = None if self.bias is None else self.bias[outputs]
        if shape[0] * shape[1] > MAX_DENSE:
            return nn.Linear(
                sparse.csc_array((values[kept], (rows[kept], columns[kept])), shape), bias
            )
        weight = np.zeros(shape)
        weight[rows[kept], columns[kept]] = values[kept]
        return nn.Linear(weight, bias)

    def _leaving(self, inputs: Indices) -> tuple[Indices, Indices, Array]:
        """The row, column and value of each entry of weight[inputs]."""
        stop = self.weight.indptr[inputs + 1]
        counts = stop - self.weight.indptr[inputs]
        rows = np.arange(len(inputs)).repeat(counts)
        entries = np.arange(len(rows)) + (stop - counts.cumsum())[rows]
        return rows, self.weight.indices[entries], self.weight.data[entries]
