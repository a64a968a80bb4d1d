"""Aligned columns and wrapped paragraphs for a terminal."""

import textwrap
import unicodedata
from collections.abc import Iterable, Sequence

from refbn.markup import printable


def paragraph(text: str) -> str:
    return textwrap.fill(printable(text), 88, break_on_hyphens=False, break_long_words=False)


def columns(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> str:
    """A table whose first `left` columns are aligned left, and the others right."""
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]

    def pad(column: int, cell: str) -> str:
        spaces = " " * (widths[column] - _width(cell))
        return cell + spaces if column < left else spaces + cell

    return "\n".join(
        ("  " + "  ".join(map(pad, range(len(line)), line))).rstrip() for line in lines
    )


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(unicodedata.category(c) in ("Mn", "Me", "Cf") for c in text)
