"""What every network reader shares: from the pieces of a file to a checked Network."""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import numpy as np
from numpy.typing import ArrayLike

from refbn.bayes.checking import as_table
from refbn.bayes.graph import Graph
from refbn.bayes.names import MAX_STATES
from refbn.bayes.network import Network
from refbn.bayes.tables import Table
from refbn.bayes.wording import row_name
from refbn.errors import InputError, excerpt, listing, located, nearest, notify

QUIET = 0.0011  # 0.333 three times is rounding
TOLERATED = 0.0101  # 0.33 three times is worth a notice; further off, the file is wrong
MAX_VARIABLES = 100_000


class Pieces:
    """A file's variables and families, in any order. Tables are read last, once the whole graph is
    known to be valid and small enough."""

    def __init__(self) -> None:
        self.states: dict[str, Sequence[str]] = {}
        self.parents: dict[str, Sequence[str]] = {}
        self._tables: dict[str, Callable[[Graph], Table]] = {}
        self._places: dict[str, str] = {}

    def declare(self, name: str, states: Sequence[str], line: int) -> None:
        with located(f"line {line}"):
            if name in self.states:
                raise InputError(f"the variable {name!r} is declared twice")
            if len(self.states) == MAX_VARIABLES:
                raise InputError(f"too many variables: the limit is {MAX_VARIABLES:,}")
            if states and not any(states):
                states = [str(index) for index in range(len(states))]
                notify(f"the states of {name!r} have no names, so they are numbered from 0")
            self.states[name] = Graph({name: states}).states[name]

    def define(
        self, name: str, parents: Sequence[str], line: int, table: Callable[[Graph], Table]
    ) -> None:
        if name in self.parents:
            raise InputError(f"line {line}: {name!r} has two tables")
        self.parents[name], self._tables[name], self._places[name] = parents, table, f"line {line}"

    def network(self) -> Network:
        for name, parents in self.parents.items():
            with located(self._places[name]):
                if name not in self.states:
                    raise InputError(f"{name!r} has probabilities but is not declared")
                for parent in filter(lambda parent: parent not in self.states, parents):
                    hint = nearest(parent, self.states)
                    raise InputError(f"{name!r} has the unknown parent {parent!r}; {hint}")
        graph, tables = Graph(self.states, self.parents), {}
        graph.require_tables_fit()
        for name, read in self._tables.items():
            with located(self._places[name]):
                tables[name] = read(graph)
        return assemble(graph, tables, self._places)


def assemble(graph: Graph, tables: Mapping[str, ArrayLike], places: Mapping[str, str]) -> Network:
    """Normalise rows that are off by rounding. `places` says where in the file each table is."""
    checked: dict[str, Table] = {}
    first, n_off = "", 0
    for name, values in tables.items():
        with located(places[name]):
            checked[name] = as_table(graph, name, values, tolerance=TOLERATED)
        sums = np.asarray(values, dtype=np.float64).sum(axis=-1, keepdims=True)
        n_off += int((off := abs(sums - 1) > QUIET).sum())
        if off.any() and not first:
            cell = tuple(map(int, np.unravel_index(off.argmax(), off.shape)))
            first = f"{row_name(graph, name, cell[:-1])} sums to {sums[cell]:.4g}"
    network = Network(graph, checked)
    if first:
        others = f", as were {n_off - 1:,} more rows" if n_off > 1 else ""
        notify(f"{first} and was normalised{others}")
    return network


def refuse_node(name: str, kind: str, line: int) -> NoReturn:
    advice = "; save it as an ordinary table" if "noisy" in kind else ""
    raise InputError(
        f"line {line}: the node {name!r} is of the kind {excerpt(kind)}, and refbn reads only "
        f"discrete chance nodes with full tables{advice}"
    )


def labels_or(labels: list[str], implied: list[str]) -> list[str]:
    """A numeric node may leave its states without labels, and they then go by their values."""
    return implied if not all(labels or [""]) and len(labels) in (0, len(implied)) else labels


def intervals(edges: list[str]) -> list[str]:
    return [f"{low} - {high}" for low, high in itertools.pairwise(edges)]


def words(text: str, most: int = MAX_STATES) -> list[str]:
    """The text cut at spaces, but not beyond one word more than anything could use."""
    return text.split(maxsplit=most)


def numbers(name: str, text: str, expected: int) -> list[float]:
    """Exactly so many numbers, between spaces or commas."""
    found = words(text.replace(",", " "), expected)
    if len(found) != expected:
        rest = itertools.islice(re.finditer(r"\S+", "".join(found[expected:])), 10**6)
        count = min(len(found), expected) + sum(1 for _ in rest)
        hint = "; a decimal mark must be a point" if "," in text and "." not in text else ""
        raise InputError(f"{name!r} needs {expected:,} probabilities here, not {count:,}{hint}")
    try:
        return list(map(float, found))
    except ValueError as error:
        word = str(error).partition(": ")[2][:60]
        raise InputError(f"expected the probabilities of {name!r}, not {word}") from None


def flat_table(graph: Graph, name: str, text: str, *, child_first: bool) -> Table:
    """A table from a list of all its cells. The last parent changes faster than the first, and the
    child either slowest or fastest."""
    *parents, size = shape = graph.shape(name)
    cells = np.array(numbers(name, text, math.prod(shape)))
    fastest, slowest = cells.reshape(-1, size), cells.reshape(size, -1).T
    table, other = (slowest, fastest) if child_first else (fastest, slowest)
    with np.errstate(all="ignore"):
        fits = [(abs(each.sum(axis=1) - 1) <= TOLERATED).all() for each in (table, other)]
    if fits[1] and not fits[0]:
        raise InputError(
            f"the table of {name!r} sums to 1 only when transposed: in this format, the states of "
            f"{name!r} must change {'slowest' if child_first else 'fastest'}"
        )
    return table.reshape(*parents, size)


class LabelledTable:
    """A table from a flat list, a default row and rows that name their parents' states."""

    def __init__(self, graph: Graph, name: str) -> None:
        self._graph, self._name, self._size = graph, name, len(graph.states[name])
        self._indices = {
            parent: {state: i for i, state in enumerate(graph.states[parent])}
            for parent in graph.parents[name]
        }
        self._rows: dict[int, list[float]] = {}
        self._rest: ArrayLike | None = None

    def add_row(self, states: Sequence[str], text: str) -> None:
        """It goes by its label. Its position in the file means nothing."""
        if len(states) != len(self._indices):
            parents = listing(self._indices) or "no parent"
            raise InputError(f"the row ({listing(states)}) must name a state of each of {parents}")
        row = 0
        for (parent, index), state in zip(self._indices.items(), states, strict=True):
            if state not in index:
                known = listing(index)
                raise InputError(f"unknown state {excerpt(state)} of {parent!r}, which has {known}")
            row = row * len(index) + index[state]
        if row in self._rows:
            raise InputError(f"{self._name!r} has the row ({', '.join(states)}) twice")
        self._rows[row] = numbers(self._name, text, self._size)

    def add_rest(self, text: str, *, default: bool, child_first: bool = True) -> None:
        """What the labelled rows leave open: one row for all of it, or a whole flat table."""
        if self._rest is not None:
            raise InputError(f"{self._name!r} has more than one table or default")
        if default:
            self._rest = numbers(self._name, text, self._size)
        else:
            table = flat_table(self._graph, self._name, text, child_first=child_first)
            self._rest = table.reshape(-1, self._size)

    def finish(self) -> Table:
        *parents, size = self._graph.shape(self._name)
        table = np.empty((math.prod(parents), size))
        if self._rest is not None:
            table[:] = self._rest
        elif len(self._rows) < len(table):
            absent = next(row for row in range(len(table)) if row not in self._rows)
            configuration = tuple(map(int, np.unravel_index(absent, parents)))
            raise InputError(f"{row_name(self._graph, self._name, configuration)} is not given")
        if self._rows:
            table[list(self._rows)] = list(self._rows.values())
        return table.reshape(*parents, size)
