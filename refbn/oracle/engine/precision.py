"""What each floating-point format may lose."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refbn.errors import InputError, listing
from refbn.nn.layer import Array

# name: (significant bits, the error of an underflow, the largest number, how NumPy holds it)
# Only float16 is trusted to keep subnormal numbers; hardware flushes the others to zero.
_FORMATS = {
    "float64": (53, 2.0**-1022, float(np.finfo(np.float64).max), np.float64),
    "float32": (24, 2.0**-126, float(np.finfo(np.float32).max), np.float32),
    "tf32": (11, 2.0**-126, float(np.finfo(np.float32).max), np.float32),
    "float16": (11, 2.0**-25, 65504.0, np.float16),
    "bfloat16": (8, 2.0**-126, 3.38e38, np.float32),
}
DTYPES = tuple(_FORMATS)

TF32_ADVICE = (
    "The errors are no larger than TF32 would leave, which NVIDIA GPUs may use for float32 "
    'products. If the kernel does, give dtype="tf32"; or switch TF32 off.'
)

# The bounds are first order in the roundoff, and the float64 reference rounds too.
SAFETY = 2.0


@dataclass(frozen=True)
class Precision:
    name: str
    u: float  # the unit roundoff of what is stored: inputs, outputs and intermediate arrays
    w: float  # that of sums and of exp, tanh and sqrt
    eta: float  # the absolute error of an underflow
    largest: float

    @property
    def storage(self) -> str:
        """The dtype of arrays. In TF32 they are float32, and products round their operands."""
        return "float32" if self.name == "tf32" else self.name

    def round(self, values: ArrayLike) -> Array:
        """The nearest values of this format. NumPy has no bfloat16, so float32 holds those."""
        bits, *_, storage = _FORMATS[self.name]
        if self.name == "bfloat16":
            fraction, exponent = np.frexp(values)
            values = np.ldexp(np.rint(fraction * 2**bits), exponent - bits)
        return np.array(values, dtype=storage)


def precision_of(dtype: Any, accumulator: Any = None) -> Precision:
    """By name, or from a NumPy, PyTorch or JAX dtype. Sums are float32, or float64 for float64."""
    name = _name(dtype)
    summed = _name(accumulator or ("float64" if name == "float64" else "float32"))
    (bits, eta, largest, _), (sum_bits, sum_eta, *_) = _FORMATS[name], _FORMATS[summed]
    return Precision(name, 2.0 ** -min(bits, sum_bits), 2.0**-sum_bits, max(eta, sum_eta), largest)


def _name(dtype: Any) -> str:
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in _FORMATS:
        raise InputError(f"dtype must be one of {listing(DTYPES)}, not {dtype!r}")
    return name
