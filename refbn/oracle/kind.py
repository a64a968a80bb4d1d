"""What a check has to supply. The runner does the rest; see checks/softmax.py for a short one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from refbn.nn.layer import Array
from refbn.oracle.choices import Picker
from refbn.oracle.precision import Precision


@dataclass(frozen=True, eq=False)
class Case:
    """One call: fn(*inputs.values(), **options)."""

    inputs: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)
    d_out: Array | None = None  # the upstream gradient, if gradients can be checked
    gradients: tuple[str, ...] = ()  # the names of what backward returns, in order
    regimes: tuple[str, ...] = ()  # what the case exercises, for the report
    meaning: "Case | None" = field(default=None, repr=False)  # the same call in refbn's conventions

    def __getitem__(self, name: str) -> Any:
        """An input or option, or None if the call leaves it out."""
        return self.inputs.get(name, self.options.get(name))

    def but(self, **changes: Any) -> "Case":
        """A copy with some inputs or options changed."""
        inputs = {name: changes.pop(name, value) for name, value in self.inputs.items()}
        return replace(self, inputs=inputs, options={**self.options, **changes})

    def exact(self) -> "Case":
        """What a reference works from: refbn's conventions, and private copies in float64."""

        def widen(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                return value.astype(np.float64 if value.dtype.kind == "f" else value.dtype)
            return value

        own = self.meaning or self
        values = {name: widen(value) for name, value in {**own.inputs, **own.options}.items()}
        return replace(own.but(**values), d_out=widen(own.d_out))


class Expected(NamedTuple):
    value: Array
    bound: Array  # on |result - value|, for each element; infinite where anything goes


Results: TypeAlias = Mapping[str, Array]

# What a faulty implementation would return for an exact case, or None if the fault cannot show.
# A bare array stands for {"out": array}. NaN predicts a result that is not finite.
Mistake: TypeAlias = Callable[[Case], Results | Array | None]
UNPREDICTABLE = np.inf  # in a mistake's prediction: a wrong value, but no telling which


@dataclass(frozen=True)
class Kind:
    name: str  # the public function is check_<name>
    precision: Precision
    build: Callable[[Picker], Case | None]  # None for a case that the settings rule out
    expect: Callable[[Case, bool], Mapping[str, Expected]]  # of an exact case; True: gradients too
    mistakes: Mapping[str, Mistake]
    # The returned value as named arrays, and a named array of ours in the function's own layout.
    collect: Callable[[Case, Any], Results] = lambda case, returned: {"out": returned}
    arrange: Callable[[str, Array], Array] = lambda name, array: array
    # Mistakes that depend on how arrays lie in memory, which get the call and not its meaning.
    misreadings: Mapping[str, Mistake] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # what a pass does not cover
    cases: int = 200
    follow_up_cases: int = 30  # more cases after a failure, to tell apart the mistakes that fit it
