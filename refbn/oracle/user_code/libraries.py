"""Whose arrays a function is given.

An adapter says so. Without one there is a single rule: a check starts with NumPy's arrays. If the
function raises before it has returned anything, the check starts again with those of torch, and
then of JAX, where these are imported. A JAX array in reply means JAX.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from refbn.errors import InputError
from refbn.oracle.engine.outcome import CheckFailed
from refbn.oracle.user_code.adapters import Adapter
from refbn.oracle.user_code.calling import OtherLibrary
from refbn.oracle.user_code.loading import unwrapped

Result = TypeVar("Result")


def in_its_library(function: Any, check: Callable[[Any, bool], Result]) -> Result:
    """check(the function or its adapter, tentative). If tentative, it raises OtherLibrary."""
    function = unwrapped(function)
    imported: list[str] = [name for name in ("torch", "jax") if name in sys.modules]
    if isinstance(function, Adapter) or not imported:
        return check(function, False)
    candidates = {"numpy": function, **{name: Adapter(function, name) for name in imported}}
    faults = {}
    for name, candidate in candidates.items():
        try:
            return check(candidate, True)
        except OtherLibrary as unfit:
            if unfit.library is not None:
                return check(Adapter(function, unfit.library), False)
            faults[name] = unfit.fault
    # It works in none. To decline every case is at least to have understood the arrays.
    chosen = next((name for name, fault in faults.items() if fault is None), "numpy")
    others = [
        f"Given {name} arrays, {fault}."
        for name, fault in faults.items()
        if fault != faults[chosen]
    ]
    try:
        return check(candidates[chosen], False)
    except CheckFailed as failed:
        failed.advice = " ".join([failed.advice, *others]).strip()
        raise
    except InputError as error:
        raise InputError(
            " ".join([f"{error}.", *others]) if faults[chosen] else str(error)
        ) from None
