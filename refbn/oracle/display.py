"""A failing call as text."""

from typing import Any

import numpy as np

from refbn.nn.layer import Array
from refbn.oracle.judging import Verdict
from refbn.oracle.kind import Case

SHOWN = 48  # elements; the replay rebuilds a larger array


def describe(failure: Verdict) -> str:
    """The call as the function received it, and a small result beside the right one."""
    case: Case = failure.case
    shown = {**case.inputs, **case.options}
    if failure.in_gradient:
        shown["d_out"] = case.d_out
    if failure.wrong is not None:
        shown[f"{failure.wrong}, returned"] = failure.results[failure.wrong]
        shown[f"{failure.wrong}, expected"] = failure.expected[failure.wrong].value
    width = max(map(len, shown))
    return "\n".join(f"  {name:<{width}}  {_value(value)}" for name, value in shown.items())


def _value(value: Any) -> str:
    if hasattr(value, "tables"):
        tables = ", ".join(f"{name}: {_numbers(table)}" for name, table in value.tables.items())
        return f"parents {value.graph.parents}, tables {{{tables}}}"
    if not isinstance(value, np.ndarray):
        return repr(value)
    layout = "" if value.flags.c_contiguous else f" with strides {value.strides}"
    return f"{value.shape}{layout} {_numbers(value)}"


def _numbers(array: Array) -> str:
    if array.size > SHOWN:
        return f"from {array.min():.6g} to {array.max():.6g}"
    while array.ndim > 2 and len(array) == 1:
        array = array[0]
    formats: Any = {"float_kind": "{:.6g}".format}
    return " ".join(np.array2string(array, separator=", ", formatter=formats).split())
