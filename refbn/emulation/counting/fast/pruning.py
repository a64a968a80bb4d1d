"""For one target, cut the weights down to those that can matter.

Say that block 1 is silent: its attention adds nothing. After it, a token with prompt p is

    x = p Win + activation(p Win W1 + b) W2        Win is the read-in, and b all the biases

Say also that the units which read variable m read no other variable. Then m adds a term of its own
to x, with one value for each of its states. If that term is always zero, m and its units can go.
The target's marks are the same in every token, so they only shift the biases of the few units that
they are wired to. Which terms are zero is therefore worked out once, with no target, and a target
brings back the variables whose units it shifts. In a construction, these are its family.

What is left writes to few entries of the stream. The others stay zero, so their weights go too.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from refbn import nn
from refbn.bayes.graph import Graph
from refbn.bayes.rows import Rows
from refbn.emulation.prompt import marks, prompt_widths, value_meanings
from refbn.emulation.transformer import Weights
from refbn.emulation.wiring import Layout
from refbn.nn.activations import ACTIVATIONS
from refbn.nn.layer import Array, Mask
from refbn.nn.tree import stored_numbers

Indices = NDArray[np.int64]
MAX_DENSE = 2**15  # entries: below this, a sparse product costs more to set up than it saves
NO_VARIABLE = -1


class Connections:
    """A linear layer as its nonzero weights, so that work on a few inputs costs only as much."""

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


@dataclass(frozen=True, eq=False)
class Pruned:
    """Weights that give the same answers, from tokens that hold only some of the variables."""

    weights: Weights
    columns: Indices  # of the rows: the variables that are left
    sizes: Indices  # their numbers of states
    rest: Array  # (2, n): what follows the values, in a row's token and in a query's
    unit_reads: Indices | None  # for block 1's units, the place in `columns` of the one variable

    def encode(self, rows: Rows, queries: Rows) -> Array:
        """(N, columns), (Q, columns) -> (N + Q, width)"""
        variable, state = value_meanings(self.sizes.tolist())
        values = np.concatenate([rows, queries])[:, variable] == state
        return np.hstack([values, self.rest.repeat([len(rows), len(queries)], axis=0)])


class Pruner:
    def __init__(self, weights: Weights, graph: Graph) -> None:
        self._weights = weights
        self._graph = graph
        self._sizes = np.array(graph.sizes)
        self._token = Layout("prompt", **prompt_widths(graph, weights.reads_parents))
        self._prunable = is_prunable(weights)
        if self._prunable:
            first = weights.blocks[0].feed_forward
            self._read_in, self._read_out = map(Connections, (weights.read_in, weights.read_out))
            self._up, self._down = Connections(first.up), Connections(first.down)
            self._later = [BlockPruner(block) for block in weights.blocks[1:]]
            self._drive = Connections(nn.Linear(self._read_in.weight @ self._up.weight))  # Win W1
            self._variable, _ = value_meanings(graph.sizes)
            self._find_readers()
            self._find_what_always_matters(first)

    def prune(self, target: str) -> Pruned:
        flag = self._token.slices["flag"].start
        marked = marks(self._graph, self._token, target)
        if not self._prunable:
            rest = np.zeros((2, self._token.width))
            rest[:, marked] = rest[1, flag] = 1
            everything = np.arange(len(self._sizes))
            return Pruned(
                self._weights, everything, self._sizes, rest[:, self._sizes.sum() :], None
            )

        shifted = self._drive.reach(np.array(marked))
        is_kept = self._always_kept.copy()
        is_kept[self._reads[shifted]] = True
        is_kept[NO_VARIABLE] = False
        columns = np.flatnonzero(is_kept)
        units = np.flatnonzero(shifted | self._always_active | is_kept[self._reads])
        entries = np.concatenate([np.flatnonzero(is_kept[self._variable]), [*marked, flag]])
        rest = np.ones((2, len(marked) + 1))
        rest[0, -1] = 0
        reads = np.where(
            self._reads[units] == NO_VARIABLE, NO_VARIABLE, columns.searchsorted(self._reads[units])
        )
        weights = self._cut(entries, units)
        return Pruned(
            weights, columns, self._sizes[columns], rest, reads if self._separate else None
        )

    def _cut(self, entries: Indices, units: Indices) -> Weights:
        """The weights for tokens with only these entries, and a block 1 with only these units."""
        written = self._read_in.reach(entries) | self._down.reach(units)
        inner = [block.follow(written) for block in self._later]
        stream = np.flatnonzero(written)
        first = self._weights.blocks[0].feed_forward
        up, down = self._up.between(stream, units), self._down.between(units, stream)
        into = nn.Linear(np.zeros((len(stream), 0)))
        out = nn.Linear(np.zeros((0, len(stream))))
        silent = nn.Block(nn.MultiHead(into, into, into, out), replace(first, up=up, down=down))
        later = [block.cut(stream, *kept) for block, kept in zip(self._later, inner, strict=True)]
        return replace(
            self._weights,
            read_in=self._read_in.between(entries, stream),
            blocks=(silent, *later),
            read_out=self._read_out.between(stream, np.arange(self._read_out.weight.shape[1])),
        )

    def _find_readers(self) -> None:
        """Which variable each unit reads. Variables that share a unit have no term of their own."""
        wires = self._drive.weight[: len(self._variable)].tocoo()
        variable = self._variable[wires.row]
        unit = wires.col
        self._reads = np.full(wires.shape[1], NO_VARIABLE)
        self._reads[unit] = variable
        shared = np.isin(unit, unit[self._reads[unit] != variable])
        self._separate = not shared.any()
        self._always_kept = np.zeros(len(self._sizes) + 1, bool)  # the last is for NO_VARIABLE
        self._always_kept[variable[shared]] = True

    def _find_what_always_matters(self, first: nn.FeedForward) -> None:
        """Run the block with no target, on a row and on a query: blank, and with each one value."""
        activation = ACTIVATIONS[first.activation]
        n_values = len(self._variable)
        blank = np.zeros((2, self._token.width))
        blank[1, self._token.slices["flag"]] = 1
        hidden, _ = nn.linear(first.up, nn.linear(self._weights.read_in, blank)[0])
        self._always_active = activation(hidden)[0].any(axis=0)
        self._always_kept[self._reads[self._always_active]] = True
        # The other variables' units rest at zero, so a value's term is what it switches on.
        for at_rest in hidden:
            active = self._drive.weight[:n_values]
            active.data = activation(at_rest[active.indices] + active.data)[0]
            terms = self._read_in.weight[:n_values] + active @ self._down.weight
            self._always_kept[self._variable[terms.nonzero()[0]]] = True


class BlockPruner:
    """A later block. It relies on activation(0) = 0."""

    def __init__(self, block: nn.Block) -> None:
        heads, feed, self._block = block.attention, block.feed_forward, block
        self._query, self._key = Connections(heads.query), Connections(heads.key)
        self._value, self._out = Connections(heads.value), Connections(heads.out)
        self._up, self._down = Connections(feed.up), Connections(feed.down)
        self._n_heads = heads.n_heads
        self._n_key_heads = heads.n_key_heads or heads.n_heads

    def follow(self, written: Mask) -> tuple[Mask, Mask, Indices]:
        """Add to `written` the entries of the stream that the block can write, given those so far.

        -> what is in use: of a head's key and of its value, and the units
        """
        stream = np.flatnonzero(written)
        # Heads must stay equally wide, so an entry is kept in all if it is used in any.
        in_query = _in_any_head(self._query.reach(stream), self._n_heads)
        in_key = _in_any_head(self._key.reach(stream), self._n_key_heads)
        in_value = _in_any_head(self._value.reach(stream), self._n_key_heads)
        written |= self._out.reach(_in_each_head(in_value, self._n_heads))
        units = np.flatnonzero(self._up.reach(np.flatnonzero(written)))
        written |= self._down.reach(units)
        return in_query & in_key, in_value, units

    def cut(self, stream: Indices, in_key: Mask, in_value: Mask, units: Indices) -> nn.Block:
        heads = replace(
            self._block.attention,
            query=self._query.between(stream, _in_each_head(in_key, self._n_heads)),
            key=self._key.between(stream, _in_each_head(in_key, self._n_key_heads)),
            value=self._value.between(stream, _in_each_head(in_value, self._n_key_heads)),
            out=self._out.between(_in_each_head(in_value, self._n_heads), stream),
        )
        up, down = self._up.between(stream, units), self._down.between(units, stream)
        return nn.Block(heads, replace(self._block.feed_forward, up=up, down=down))


def is_prunable(weights: Weights) -> bool:
    """Block 1 is silent, and no norm or default scale depends on a width, which pruning changes."""

    def is_zero(array: Array | None) -> bool:
        return array is None or not stored_numbers(array).any()

    extras = [(p.attention_norm, p.feed_forward_norm, p.cross) for p in weights.blocks]
    if len(weights.blocks) < 2 or weights.scale is None or any(map(any, extras)):
        return False
    value, out = weights.blocks[0].attention.value, weights.blocks[0].attention.out
    return is_zero(out.bias) and (
        is_zero(out.weight) or (is_zero(value.weight) and is_zero(value.bias))
    )


def _in_any_head(used: Mask, n_heads: int) -> Mask:
    return np.asarray(used.reshape(n_heads, len(used) // n_heads).any(axis=0))


def _in_each_head(used: Mask, n_heads: int) -> Indices:
    return (len(used) * np.arange(n_heads)[:, None] + np.flatnonzero(used)).ravel()
