"""The typical-error test: is a result much further off than rounding usually leaves it?

A proven bound must let every rounding err the same way. They seldom do, so in half precision the
bound can be as large as the value. This test is statistical instead. See docs/rounding.md.

With z = error / typical error, the root mean square of z over m independent rows is at most
1 + DEVIATIONS / sqrt(m). And rounding has no slope: error does not grow with the signed value.
"""

from typing import NamedTuple

import numpy as np

from refbn.nn.layer import Array
from refbn.oracle.kind import DEVIATIONS, Expected, Rows

TILES = (1, 8, 64, 512, 2**62)  # rows judged together; the last is the whole result


class Finding(NamedTuple):
    share: float  # the worst statistic over its limit: above 1 fails
    fault: str  # that statistic in words
    wrong_rows: Array  # the numbers of the rows in the smallest tiles that fail


def typical_test(name: str, got: Array, expected: Expected) -> Finding | None:
    """None if no element has a typical error."""
    typical, systematic, rows = expected.typical, expected.systematic, expected.rows
    if typical is None or systematic is None or rows is None:
        return None
    if not (known := np.isfinite(typical)).any():
        return None
    along = tuple(axis for axis, size in enumerate(rows.number.shape) if size == 1)

    def row_sums(terms: Array) -> Array:
        return np.bincount(rows.number.ravel(), terms.sum(axis=along, where=known).ravel())

    z, size = (got - expected.value) / typical, expected.value / typical
    terms = known, z * z, z * size, size * size, abs(size) * systematic / typical
    by_row = np.array([row_sums(each) for each in terms])
    distinct = _distinct_share(row_sums(expected.value)[by_row[0] > 0])

    findings = []
    for tile in TILES:
        starts = np.arange(0, by_row.shape[1], tile)
        n_rows = np.add.reduceat(by_row[0] > 0, starts)
        starts, n_rows = starts[n_rows > 0], n_rows[n_rows > 0]
        count, zz, z_size, size_size, lean = np.add.reduceat(by_row, starts, axis=1)
        chance = DEVIATIONS / np.sqrt(_independent(n_rows, rows, distinct))

        size_size = np.maximum(size_size, 1e-100)
        noise = np.sqrt(count / size_size)  # the typical error over the value
        # The last term: what is as small as its own error may be rounded to zero, as by underflow.
        slope, slope_limit = z_size / size_size, lean / size_size + chance * noise + 3 * noise**2
        # As much of the slope as rounding explains is not counted a second time.
        explained = np.clip(slope, -lean / size_size, lean / size_size)
        rest = np.maximum(zz - 2 * explained * z_size + explained**2 * size_size, 0)
        rms, rms_limit = np.sqrt(rest / count), 1 + chance

        at, steepest = np.argmax(rms / rms_limit), np.argmax(abs(slope) / slope_limit)
        failing = starts[(rms > rms_limit) | (abs(slope) > slope_limit)] // tile
        wrong = np.flatnonzero(np.isin(np.arange(by_row.shape[1]) // tile, failing))
        too_noisy = (
            f"the error of {_part(name, n_rows, at)} is {rms[at]:.3g} times the typical error of "
            f"rounding, where {rms_limit[at]:.2g} times is the limit"
        )
        too_steep = (
            f"{_part(name, n_rows, steepest)} is on average {100 * abs(slope[steepest]):.3g}% too "
            f"{'large' if slope[steepest] > 0 else 'small'}, where rounding explains "
            f"{100 * slope_limit[steepest]:.2g}%"
        )
        findings += [
            Finding(rms[at] / rms_limit[at], too_noisy, wrong),
            Finding(abs(slope[steepest]) / slope_limit[steepest], too_steep, wrong),
        ]
    worst = max(findings, key=lambda finding: finding.share)
    finest = next((finding for finding in findings if finding.share > 1), worst)
    return worst._replace(wrong_rows=finest.wrong_rows)


def _distinct_share(row_sums: Array) -> float:
    """Rows that repeat one another, as in a tiled batch, have the same errors too."""
    return len(np.unique(row_sums.astype(np.float32))) / len(row_sums)


def _independent(n_rows: Array, rows: Rows, distinct: float) -> Array:
    per_head = list(rows.axes.values())[-1]
    most = np.ceil(n_rows / per_head) * rows.independent
    return np.asarray(np.maximum(1, np.minimum(n_rows, most) * distinct))


def _part(name: str, n_rows: Array, at: np.intp) -> str:
    size = "a row" if n_rows[at] == 1 else f"a tile of {n_rows[at]} rows"
    return name if len(n_rows) == 1 else f"{size} of {name}"
