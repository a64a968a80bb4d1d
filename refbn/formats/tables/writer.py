"""Rows as delimited text, which the table reader undoes."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refbn.bayes.bins import interval
from refbn.bayes.graph import Graph
from refbn.bayes.names import NO_VALUE
from refbn.bayes.rows import Rows
from refbn.errors import InputError
from refbn.formats.output import extension
from refbn.formats.source import Path, label
from refbn.formats.tables.records import is_decoration
from refbn.formats.tables.spelling import MISSING_MARKS, guard, tidy

_OTHER_FORMATS = re.compile(
    r"\.(?:bif|json|np[yz]|xls[xmb]?|ods|parquet|pq|feather|arrow|orc|avro|pkl|pickle|h5|hdf5?|mat"
    r"|rds|rda|rdata|sav|dta|db|sqlite3?|jsonl|ndjson|xml|html?|pdf|png|svg|arff"
    r"|zip|bz2|xz|lzma|zst|lz4|7z|rar|tar|tgz|gz)"
)
_UNWRITABLE = re.compile(r"\A\s*+\Z|[\0\ud800-\udfff]")
# Any delimiter counts, since a spreadsheet may be set to split at any of them.
_NEEDS_QUOTES = re.compile(r'[,;\t|"\r\n\ufeff]|\A[\s#]|\s\Z|\Asep=')


def delimiter_for(path: Path) -> str:
    if _OTHER_FORMATS.fullmatch(extension(path)):
        raise InputError(f"cannot write {label(path)}: rows are saved as .csv or .tsv, or with .gz")
    return "\t" if extension(path) == ".tsv" else ","


def format_rows(
    graph: Graph,
    chunks: Iterable[Rows],
    delimiter: str = ",",
    values: Mapping[str, Callable[[Rows], NDArray[np.object_]]] | None = None,
) -> Iterator[str]:
    """Delimited text with state names, in pieces. The rows may come in several chunks.

    For some variables, `values` gives the cells to write in place of the names of bins.
    """
    require_writable_names(graph)
    header, values = list(map(guard, graph.names)), values or {}
    spellings = {name: _spellings(name, states) for name, states in graph.states.items()}
    texts = [t for v, own in spellings.items() for t in own if not (v in values and interval(t))]
    quote_all = any(_NEEDS_QUOTES.search(text) or is_decoration(text) for text in header + texts)
    yield delimited([header], delimiter, quote_all)
    by_index = {name: np.array(own, dtype=object) for name, own in spellings.items()}
    for rows in chunks:
        drawn = {name: draw(rows[:, graph.column(name)]) for name, draw in values.items()}
        for start in range(0, len(rows), 10_000):
            part = slice(start, start + 10_000)
            cells = dict(zip(by_index, map(np.take, by_index.values(), rows[part].T), strict=True))
            for name, own in drawn.items():
                cells[name] = np.where(own[part].astype(bool), own[part], cells[name])
            yield delimited(zip(*cells.values(), strict=True), delimiter, quote_all)


def cell_for(state: str) -> str:
    return "" if state == NO_VALUE else guard(state)


def format_columns(columns: Mapping[str, Sequence[Any]], delimiter: str = ",") -> str:
    """A table of results. None and NaN are empty cells."""

    def cell(value: Any) -> Any:
        return guard(value) if isinstance(value, str) else None if value != value else value

    rows = [columns, *zip(*columns.values(), strict=True)]
    return delimited((map(cell, row) for row in rows), delimiter)


def delimited(rows: Iterable[Iterable[Any]], delimiter: str, quote_all: bool = False) -> str:
    text = io.StringIO()
    quoting: Any = csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
    csv.writer(text, delimiter=delimiter, lineterminator="\n", quoting=quoting).writerows(rows)
    return text.getvalue()


def require_writable_names(graph: Graph) -> None:
    names = [each for name, states in graph.states.items() for each in (name, *states)]
    if unwritable := list(filter(_UNWRITABLE.search, names)):
        raise InputError(f"a table cannot hold the name {unwritable[0]!r}; rename it")


def missing_mark(name: str, states: Sequence[str]) -> str:
    """How to write a missing cell so that it is none of the states."""
    taken = {tidy(cell_for(state)) for state in states}
    if not (marks := [mark for mark in MISSING_MARKS if mark not in taken]):
        raise InputError(
            f"the states of {name!r} leave no way to write a missing value, because each mark for "
            "one is also the name of a state; rename such a state"
        )
    return marks[0]


def _spellings(name: str, states: Sequence[str]) -> list[str]:
    """Each state's cell and, at the index -1, that for a missing one."""
    return [*map(cell_for, states), missing_mark(name, states)]
