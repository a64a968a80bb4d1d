"""The choices of a forecast."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

from refbn.applications.forecast.features import QUANTILES
from refbn.applications.validation import MAX_STEPS
from refbn.errors import InputError, excerpt, require_count, require_known, require_number

WINDOWED_CONTEXT = 256
MAX_CONTEXT, MAX_FULL_CONTEXT = 16_384, 1024
MAX_ENSEMBLE, MAX_HORIZONS, MAX_QUANTILES = 1000, 32, 21


@dataclass(frozen=True)
class Options:
    context: int = 32
    window: int | None = None
    steps: int = 200
    ensemble: int = 4  # networks of each kind, whose answers are averaged
    raw: bool = False
    seed: int = 0
    horizons: tuple[int, ...] = (1,)  # in candles; sorted
    quantiles: tuple[float, ...] = QUANTILES  # sorted, with the median

    def __post_init__(self) -> None:
        require_count("steps", self.steps, least=1)
        require_count("the ensemble", self.ensemble, least=1, most=MAX_ENSEMBLE)
        require_count("the context", self.context, least=2)
        require_count("the window", self.window or 0)
        require_count("seed", self.seed)
        if self.context > (MAX_FULL_CONTEXT if self.window is None else MAX_CONTEXT):
            raise InputError(
                f"the context can be at most {MAX_FULL_CONTEXT:,}, or {MAX_CONTEXT:,} with --window"
            )
        for horizon in (horizons := _listed("horizons", self.horizons, MAX_HORIZONS)):
            require_count("a horizon", horizon, least=1)
        for level in (levels := _listed("quantiles", self.quantiles, MAX_QUANTILES)):
            require_number("a quantile", level, least=0.001, most=0.999)
        if set(levels) == {0.5}:
            raise InputError("the median is always forecast; give other quantiles for a band")
        object.__setattr__(self, "horizons", tuple(sorted(set(map(int, horizons)))))
        object.__setattr__(self, "quantiles", tuple(sorted({*map(float, levels), 0.5})))

    def require_keepable(self) -> None:
        if self.raw:
            raise InputError(
                "a model of raw prices cannot be kept, because it serves only to show that raw "
                "prices fail; save a model that is not raw"
            )


NAMES = [each.name for each in fields(Options)]


def choose_options(**given: Any) -> Options:
    """A window makes a long context cheap, so it lengthens the default one."""
    require_known(given, NAMES)
    require_count("steps", given.get("steps", 1), least=1, most=MAX_STEPS)
    windowed: dict[str, Any] = {} if given.get("window") is None else {"context": WINDOWED_CONTEXT}
    return Options(**(windowed | given))


def _listed(name: str, values: Any, most: int) -> list[Any]:
    values = [values] if isinstance(values, numbers.Real) else values
    if not isinstance(values, Iterable) or not 0 < len(values := list(values)) <= most:
        raise InputError(f"{name} must be from 1 to {most} numbers, not {excerpt(values)}")
    return list(values)
