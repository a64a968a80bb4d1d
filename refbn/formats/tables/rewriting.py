"""A table that is written again with new cells in some columns, and every other cell as it came."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from refbn.bayes.rows import MISSING, Rows
from refbn.errors import InputError, listing, notify, require_type
from refbn.formats.output import extension
from refbn.formats.source import Path
from refbn.formats.tables.cells import match_columns
from refbn.formats.tables.columns.column import Column
from refbn.formats.tables.columns.writing import draw_texts
from refbn.formats.tables.dataset import Dataset
from refbn.formats.tables.options import ReadOptions
from refbn.formats.tables.reader import Sheet
from refbn.formats.tables.records import Record, records
from refbn.formats.tables.spelling import Speller, guard, tidy
from refbn.formats.tables.writer import cell_for, delimited, require_writable_names

# For each row its new cell, or None to keep the old one
NewCells = Sequence[str | None] | NDArray[np.object_]


def format_filled(
    table: Dataset,
    options: ReadOptions,
    complete: Rows,
    rng: np.random.Generator | None,
    path: Path | None,
) -> Iterator[str]:
    """With its gaps taken from `complete`. In a column of numbers or dates, a bin gives a value."""
    graph, header = table.graph, require_type(table.sheet, Sheet).headings()
    observed = list(table.columns)
    position = dict(zip(observed, match_columns(header, options.headings(observed)), strict=True))
    changed, added, named = {}, {}, []
    for at, (name, states) in enumerate(graph.states.items()):
        gaps = np.flatnonzero(table.rows[:, at] == MISSING)
        cells, drawn = np.full(len(complete), None), complete[gaps, at]
        column = table.columns.get(name)
        cells[gaps] = _as_spelled(states, column)[drawn]
        if column is None:
            added[name] = cells
            continue
        texts = draw_texts(column, drawn, rng)
        cells[gaps] = np.where(texts.astype(bool), texts, cells[gaps])
        changed[position[name]] = cells
        named += [name] * bool(column.bins and len(gaps) == len(complete) > 0)
    if named:
        notify(
            f"{listing(named)} has no value in the table to imitate, so it is filled with the "
            "names of bins"
        )
    return rewritten(table, changed, added, path)


def _as_spelled(states: Sequence[str], column: Column | None) -> NDArray[np.object_]:
    """Each state as the column most often spells it, unless a spreadsheet would run that."""
    cells = np.array(list(map(cell_for, states)), object)
    if column is not None:
        is_named = (column.indices != MISSING) & np.isnan(column.numbers)
        for at in sorted(np.flatnonzero(is_named).tolist(), key=column.values.counts.__getitem__):
            if guard(cell := column.values.cells[at]) == cell:
                cells[column.indices[at]] = cell
    return cells


def require_fillable(table: Dataset) -> None:
    require_writable_names(table.graph)
    header = require_type(table.sheet, Sheet).headings()
    for name in table.graph.names:
        if name not in table.columns and any(map(Speller([name]).find, header)):
            raise InputError(f"{name!r} is said to be latent, but the table has a column for it")


def rewritten(
    table: Dataset,
    changed: Mapping[int, NewCells],
    added: Mapping[str, NewCells],
    path: Path | None,
) -> Iterator[str]:
    """`changed` goes by a column's position, and `added` by the new column's heading.

    The delimiter is the table's own, unless the path asks for another.
    """
    sheet = require_type(table.sheet, Sheet)
    ending = "" if path is None or path == "-" else extension(path)
    asked = {".tsv": "\t", ".csv": ",;"}.get(ending, ",;\t|")
    delimiter = sheet.delimiter if sheet.delimiter in asked else asked[0]
    if taken := [heading for heading in sheet.headings() if tidy(heading) in added]:
        raise InputError(f"the table has a column {taken[0]!r} already; rename or delete it")
    header, row_at = sheet.headings(), {line: row for row, line in enumerate(table.lines.tolist())}

    def quoted(cell: str) -> str:
        """Left bare, some cells would be read as a comment, end the line, or lose their spaces."""
        needs_quotes = cell.startswith((" ", "#")) or "\r" in cell
        return delimited([[cell]], delimiter, needs_quotes)[:-1] if cell else ""

    def lines() -> Iterator[list[str]]:
        if sheet.header_line:
            yield [quoted(cell) for cell in (*header, *map(guard, added))]
        for record in records(sheet.source, sheet.delimiter, empty=True):
            if (row := row_at.get(record.line)) is not None:
                is_same = delimiter == sheet.delimiter
                cells = _raw_cells(record, delimiter) if is_same else [*map(quoted, record.cells)]
                cells = [*cells, *[""] * len(header)][: len(header)]
                for at, own in changed.items():
                    cells[at] = cells[at] if (cell := own[row]) is None else quoted(cell)
                yield cells + [quoted(own[row] or "") for own in added.values()]

    texts = ((delimiter.join(cells) or '""') + "\n" for cells in lines())
    return iter(lambda: "".join(itertools.islice(texts, 10_000)), "")


def _raw_cells(record: Record, delimiter: str) -> list[str]:
    """Each cell as it stands in the file, with its own spaces and quotes."""
    text, mark = re.sub(r"\r?\n?\Z", "", record.text, count=1), re.escape(delimiter)
    return re.findall(rf'(?:\A|{mark})( *+(?:"(?:[^"]|"")*+")?[^{mark}]*+)', text)
