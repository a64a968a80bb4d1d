"""A table that is written again with its gaps filled in, and every other cell as it came."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from refbn.bayes.graph import Graph
from refbn.bayes.rows import MISSING, Rows, blank_rows
from refbn.errors import InputError, located, notify
from refbn.formats.output import extension
from refbn.formats.source import Path, label
from refbn.formats.tables.cells import match_columns
from refbn.formats.tables.reader import Sheet
from refbn.formats.tables.records import filled, records
from refbn.formats.tables.rows import Declared, ReadOptions, read_sheet
from refbn.formats.tables.spelling import Speller, guard
from refbn.formats.tables.writer import delimited, require_writable_names


@dataclass(frozen=True)
class Gaps:
    graph: Graph
    rows: Rows
    lines: list[int]  # where each row starts in the file
    sheet: Sheet
    header: list[str]  # with a column added for each latent variable
    positions: list[int]  # of each variable in it

    def place(self, row: int) -> str:
        return f"line {self.lines[row]}"

    def format_filled(self, complete: Rows, path: Path | None) -> Iterator[str]:
        """With the table's own delimiter, unless the path asks for another."""
        ending = "" if path is None or path == "-" else extension(path)
        asked = {".tsv": "\t", ".csv": ",;"}.get(ending, ",;\t|")
        delimiter = self.sheet.delimiter if self.sheet.delimiter in asked else asked[0]
        header = [self.header] if self.sheet.header_line else []
        lines = itertools.chain(header, self._filled(complete))
        while piece := list(itertools.islice(lines, 10_000)):
            yield "".join(delimited([cells], delimiter, _needs_quotes(cells)) for cells in piece)

    def _filled(self, complete: Rows) -> Iterator[list[str]]:
        spellings = [list(map(guard, states)) for states in self.graph.states.values()]
        row_at = {line: row for row, line in enumerate(self.lines)}
        n_own, n_all = len(self.sheet.headings()), len(self.header)
        for line, cells, _ in records(self.sheet.source, self.sheet.delimiter, empty=True):
            if (row := row_at.get(line)) is not None:
                cells = cells[:n_own] + [""] * (n_all - min(n_own, len(cells)))
                for column in np.flatnonzero(self.rows[row] == MISSING):
                    cells[self.positions[column]] = spellings[column][complete[row, column]]
                yield cells


def read_gaps(path: Path, options: ReadOptions, declared: Declared) -> Gaps:
    with located(label(path)):
        graph, shown, sheet, starts = read_sheet(path, options, declared)
        lines = starts.tolist()
        require_writable_names(graph)
        header, observed = sheet.headings(), options.observed(graph.names)
        width = len(header)
        position = dict(
            zip(observed, match_columns(header, options.headings(observed)), strict=True)
        )
        for name in [name for name in graph.names if name not in position]:
            if any(map(Speller([name]).find, header)):
                raise InputError(
                    f"{name!r} is said to be latent, but the table has a column for it"
                )
            position[name], header = len(header), [*header, guard(name)]

        # Readers skip a line of bare delimiters, which says nothing. Here it is a row to fill in.
        top = min([sheet.header_line, *lines[:1]])
        empty = [
            record.line
            for record in records(sheet.source, sheet.delimiter, empty=True)
            if record.line > top and not filled(record.cells)
            if len(record.cells) == width and record.text.strip(" \r\n")
        ]
        if empty:
            notify(
                f"rows with no cell at all are filled in too: {len(empty):,}, from line {empty[0]}"
            )
        order = np.argsort([*lines, *empty])
        rows = np.vstack([shown, blank_rows(graph, len(empty))])[order]
    return Gaps(
        graph, rows, sorted([*lines, *empty]), sheet, header, [position[n] for n in graph.names]
    )


def _needs_quotes(cells: list[str]) -> bool:
    """Left bare, these would be read as a comment, end the line, or lose their spaces."""
    return any(cell.startswith((" ", "#")) or "\r" in cell for cell in cells)
