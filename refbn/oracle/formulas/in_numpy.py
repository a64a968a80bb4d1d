"""Noise in NumPy: an array type that disturbs the result of every operation on it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refbn.errors import InputError
from refbn.nn.layer import Array
from refbn.oracle.engine.arrays import stored
from refbn.oracle.formulas.measuring import Ran, Results
from refbn.oracle.formulas.noise import Noise, not_understood
from refbn.oracle.formulas.trees import gradient_leaves, leaves, mapped

# Of ufuncs. Any other with a floating result is compound.
EXACT = {"negative", "positive", "absolute", "fabs", "maximum", "minimum", "fmax", "fmin", "clip"}
EXACT |= {"equal", "not_equal"}
STEPS = {"greater", "greater_equal", "less", "less_equal", "floor", "ceil", "rint", "trunc", "sign"}
ELEMENTARY = {"add", "subtract", "multiply", "divide", "reciprocal", "sqrt", "square"}
# Of other functions. Most are written with ufuncs or only move numbers; these do their own sums.
PRODUCTS = {"dot", "vdot", "inner", "outer", "einsum", "tensordot", "convolve", "correlate"}
ORDERINGS = {"argmax", "argmin", "argsort", "argpartition", "searchsorted", "digitize", "round"}
REFUSED = {"interp", "bincount", "histogram", "trapezoid", "cov", "corrcoef"}


class Noisy(np.ndarray[Any, Any]):
    watches_operations = True  # so the layers of refbn.nn do not make it a plain array
    noise: Noise
    u: float  # the roundoff of what is computed from it

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, Noisy):
            self.noise, self.u = source.noise, source.u

    def __getitem__(self, index: Any) -> Any:
        return noisy(super().__getitem__(index), self.noise, self.u)  # a single number too

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **keywords: Any) -> Any:
        name, out = ufunc.__name__, keywords.pop("out", None)
        u, plain = _roundoff(operands, out), mapped(_plain, operands)
        keywords = mapped(_plain, _widened(keywords))
        self.noise.steps += name in STEPS
        if method == "at":  # it adds its last operand into its first
            ufunc.at(*plain[:-1], self._disturbed(plain[-1], u, np.size(plain[-1])))
            return None
        if name in EXACT | STEPS:
            result = getattr(ufunc, method)(*plain, **keywords)
        elif name in ELEMENTARY and method in ("__call__", "outer"):
            plain = [self.noise.constant(x, u) if type(x) is float else x for x in plain]
            exact = getattr(ufunc, method)(*plain, **keywords)
            result = self._disturbed(exact, u)
            if name in ("add", "subtract") and method == "__call__":  # to add zero is exact
                result = np.where(np.logical_and(*plain), result, exact)
        else:
            terms = _terms(ufunc, method, plain[0], keywords.get("axis", 0))
            given = [self._disturbed(each, u, terms) for each in plain]
            result = self._disturbed(getattr(ufunc, method)(*given, **keywords), u, terms)
        if out is None:
            return mapped(lambda each: noisy(each, self.noise, u), result)
        np.copyto(_plain(out[0]), result, "unsafe", keywords.get("where", True))
        return noisy(out[0], self.noise, u)

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        name, u = function.__name__, _roundoff(args, keywords)
        if name in REFUSED or (name != "norm" and function.__module__.endswith(("linalg", "fft"))):
            raise not_understood(f"{function.__module__}.{name}")
        self.noise.steps += name in ORDERINGS
        if name in PRODUCTS or name == "norm":
            terms = max(max(np.shape(each), default=1) for each in leaves(args).values())
            given = mapped(lambda each: self._disturbed(_plain(each), u, terms), args)
            result = self._disturbed(function(*given, **_widened(keywords)), u, terms)
        else:
            result = super().__array_function__(function, types, args, _widened(keywords))
        return mapped(lambda each: noisy(each, self.noise, u), result)

    def dot(self, other: Any) -> Any:  # type: ignore[override]
        return np.dot(self, other)

    def astype(self, dtype: Any, *args: Any, **keywords: Any) -> Any:
        """A cast to a narrower float is one more rounding, and the numbers stay in float64."""
        if np.dtype(dtype).kind != "f":
            self.noise.steps += self.dtype.kind == "f"
            return super().astype(dtype, *args, **keywords)
        wide = self.view(np.ndarray).astype(np.float64)
        if np.dtype(dtype) == np.float64 or self.dtype.kind != "f":
            return noisy(wide, self.noise, self.u)
        u = max(self.u, float(np.finfo(dtype).eps) / 2)
        return noisy(self._disturbed(wide, u), self.noise, u)

    def _disturbed(self, x: Any, u: float, terms: int = 0) -> Any:
        is_float = isinstance(x, np.ndarray | np.floating) and x.dtype.kind == "f"
        return self.noise.disturbed(x.astype(np.float64, copy=False), u, terms) if is_float else x


def noisy(x: Any, noise: Noise, u: float | None = None) -> Any:
    """An array as a Noisy one, with floats in float64. Anything else stays as it is."""
    if not (isinstance(x, np.ndarray | np.floating) and x.dtype.kind in "fiu"):
        return x
    is_float = x.dtype.kind == "f"
    array = np.asarray(x, np.float64 if is_float else None).view(Noisy)
    array.noise, array.u = noise, u or (noise.precision.u if is_float else noise.precision.w)
    return array


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray)


def run(
    function: Callable[..., Any], inputs: Sequence[Any], names: Sequence[str], noise: Noise | None
) -> Ran:
    """With `noise`, in float64. Gradients come from a function that returns (out, backward)."""

    def given(x: Any) -> Any:
        if not isinstance(x, np.ndarray):
            return x
        return x.copy("K") if noise is None else noisy(x.copy(), noise)

    def called(arguments: Any) -> tuple[dict[str, Any], Any]:
        returned = function(*arguments)
        is_layer = isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])
        return (leaves(returned[0]), returned[1]) if is_layer else (leaves(returned), None)

    def around(x: Any) -> Any:
        """The noise of one compound operation, for an operand or a result."""
        if noise is None or not is_opaque or not _is_float_array(x):
            return x
        return noise.disturbed(
            np.asarray(x, np.float64), noise.precision.u, max(x.shape, default=0)
        )

    outputs, back = called(mapped(given, tuple(inputs)))
    # np.asarray, with which SciPy's functions begin, drops the noise. It then goes around them.
    is_opaque = noise is not None and noise.gain != 0 and not noise.roundings
    if is_opaque := is_opaque and not any(isinstance(y, Noisy) for y in outputs.values()):
        outputs, back = called(mapped(around, tuple(inputs)))
        outputs = mapped(around, outputs)
    if back is None:
        return Ran(outputs)

    def backward(upstream: Results, layout: str) -> dict[str, Any]:
        def like(name: str, dy: Array) -> Any:
            dtype = np.asarray(outputs[name]).dtype
            return stored(dy.astype(dtype), layout) if noise is None else noisy(dy.copy(), noise)

        found = mapped(around, back(*(around(like(name, dy)) for name, dy in upstream.items())))
        floats = [x for x in gradient_leaves(names, inputs).items() if _is_float_array(x[1])]
        listed = list(found) if isinstance(found, tuple | list) else [found]
        if len(listed) > len(floats):
            raise InputError("a backward pass returns one gradient for each floating input")
        return {name: d for (name, _), d in zip(floats, listed, strict=False) if d is not None}

    return Ran(
        outputs, backward, tuple(x for x in outputs if _is_float_array(np.asarray(outputs[x])))
    )


def _is_float_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind == "f"


def _plain(x: Any) -> Any:
    return x.view(np.ndarray) if isinstance(x, Noisy) else x


def _roundoff(*operands: Any) -> float:
    return max((x.u for x in leaves(operands).values() if isinstance(x, Noisy)), default=0.0)


def _widened(keywords: dict[str, Any]) -> dict[str, Any]:
    dtype = keywords.get("dtype")
    return keywords | ({"dtype": np.float64} if dtype and np.dtype(dtype).kind == "f" else {})


def _terms(ufunc: Any, method: str, first: Any, axis: Any) -> int:
    """How many terms each result adds up."""
    shape = np.shape(first)
    if ufunc.signature:  # a product of matrices or of vectors
        return int(shape[-1])
    if method == "__call__" or not shape:
        return 0
    return math.prod(shape if axis is None else np.take(shape, np.atleast_1d(axis)).tolist())
