"""A faster reading of the rows of a regular table, equal to that of csv.reader.

If no quoted cell holds a delimiter, a quote or a line end, then every delimiter ends a cell. So
NumPy can find the cells of a whole block, and Python need only see the few that differ.
"""

import re

import numpy as np
from numpy.typing import NDArray

from refbn.formats.tables.cells import Codes

BLOCK = 2**17  # bytes, which stay in the cache
TAIL = 2**14  # bytes left to the plain reader, which knows a footer from a row
LONGEST = 64  # bytes in a wanted cell; every cell of its block pays for each 8 of them
QUOTE, SPACE, END = b'" \n'
_LINE_END = re.compile(rb"\r\n?|\n")
_FIRST_BYTES = np.array([256**n - 1 for n in range(9)], np.uint64)

Indices = NDArray[np.intp]


def regular_rows(
    data: bytes, start: int, delimiter: str, width: int, positions: list[int], code: Codes
) -> tuple[list[NDArray[np.integer]], int]:
    """Blocks of codes (columns, rows) for as long as the table is regular, and where they end."""
    parts = []
    while (stop := _LINE_END.search(data, start + BLOCK)) and stop.end() <= len(data) - TAIL:
        block = data[start : stop.end()].replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if delimiter == " " or not (spans := _spans(block, ord(delimiter), width)):
            break
        starts, ends = (each.reshape(-1, width).T[positions].ravel() for each in spans)
        if (ends - starts).max() > LONGEST:
            break
        twin, codes = _twins(block, starts, ends - starts), np.empty(len(starts), np.int32)
        own = np.flatnonzero(twin == np.arange(len(twin)))
        cells = map(slice, starts[own].tolist(), ends[own].tolist())
        texts, filled = [block[cell].decode() for cell in cells], np.zeros(len(starts), bool)
        codes[own], filled[own] = [code[t] for t in texts], [bool(t.strip()) for t in texts]
        if not filled[own].all() and not filled[twin].reshape(len(positions), -1).any(axis=0).all():
            break  # the other columns decide whether that is a row
        parts.append(codes[twin].reshape(len(positions), -1).astype(np.min_scalar_type(-len(code))))
        start = stop.end()
    return parts, start


def _spans(block: bytes, delimiter: int, width: int) -> tuple[Indices, Indices] | None:
    """Where each cell starts and ends, without its quotes."""
    data = np.frombuffer(block, np.uint8)
    ends = np.flatnonzero((data == delimiter) | (data == END))
    starts = np.append(0, ends[:-1] + 1)
    first = data[starts]
    quoted = first == QUOTE
    whole_rows = (
        len(ends) == width * block.count(END) and (data[ends[width - 1 :: width]] == END).all()
    )
    closed = (data[ends - 1] == QUOTE) & (ends - starts > 1)
    simple_quotes = (closed == quoted).all() and block.count(QUOTE) == 2 * quoted.sum()
    regular = whole_rows and simple_quotes and not (first == SPACE).any()
    return (starts + quoted, ends - quoted) if regular else None


def _twins(block: bytes, starts: Indices, lengths: Indices) -> Indices:
    """For each cell, one with the same bytes. Equal cells nearly always get the same one.

    A hash proposes the twin and a comparison confirms it, so a collision costs only time.
    """
    eights = np.ndarray(len(block) + LONGEST, "<u8", block + bytes(LONGEST + 8), strides=1)
    words, mixed = [lengths], lengths.astype(np.uint64)
    for offset in range(0, lengths.max(), 8):
        words.append(eights[starts + offset] & _FIRST_BYTES.take(lengths - offset, mode="clip"))
        mixed = (mixed ^ words[-1]) * np.uint64(0x9E3779B97F4A7C15)
    slot, cells = (mixed >> np.uint64(48)).astype(np.intp), np.arange(len(starts))
    holder = np.empty(2**16, np.intp)
    holder[slot] = cells
    twin = holder[slot]
    return np.where(np.all([word[twin] == word for word in words], axis=0), twin, cells)
