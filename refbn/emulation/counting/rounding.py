"""What float64 adds to a construction's error.

docs/explanation/constructions.md derives each term.
"""

import math

import numpy as np
from numpy.typing import NDArray

from refbn.emulation.proof import UNIT_ROUNDOFF
from refbn.nn.layer import Array


def score_rounding(sharpness: float, n_rows: int, n_parents: int, alpha: float) -> float:
    """Scores that are each off by at most delta move the weights by at most delta / 2."""
    logs = abs(math.log(alpha)) + math.log(n_rows + 1)
    largest = sharpness * (n_parents + 1) + logs
    in_dot_product = 2 if float(sharpness).is_integer() else n_parents + 1  # integers add exactly
    return UNIT_ROUNDOFF * ((in_dot_product + 2) * largest + 4 * logs + 4) / 2


def sum_rounding(leak: Array, n_rows: int, terms: int) -> Array:
    """Each addition is off by at most one roundoff, and by at most its smaller operand."""
    return np.asarray((terms + 8) * UNIT_ROUNDOFF + 2 * np.minimum(leak, n_rows * UNIT_ROUNDOFF))


def unmerged_rounding(matches: NDArray[np.int64], n_parents: int) -> Array:
    """What the plain pass adds to a bound: it sums every matching row, and not one of each kind."""
    return (n_parents + 1) * matches * UNIT_ROUNDOFF
