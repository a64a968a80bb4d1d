"""Keep the parameters that did best on data that they were not trained on."""

import math
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from refbn.errors import InputError, excerpt, require_count
from refbn.nn.tree import Tree
from refbn.training.loop import State, is_number

DEFAULT_VALIDATIONS = 20


@dataclass(frozen=True)
class EarlyStopping:
    validate: Callable[[Any], Any]  # parameters -> a loss
    _: KW_ONLY
    every: int | None = None  # steps, counted back from the last; None is a twentieth of the run
    patience: int | None = None  # stop after this many validations in a row that are not the best

    def __post_init__(self) -> None:
        if not callable(self.validate):
            raise InputError(
                f"validate must be a function of the parameters, not {excerpt(self.validate)}"
            )
        for name in "every", "patience":
            if (value := getattr(self, name)) is not None:
                require_count(name, value, least=1)
                object.__setattr__(self, name, int(value))


def validated(
    start: State[Tree], states: Iterator[State[Tree]], n_steps: int, rule: EarlyStopping
) -> Iterator[State[Tree]]:
    """The states with their validation losses and their best parameters, until patience runs out.

    Of equal losses the later parameters are kept, but only a lower loss renews the patience.
    """
    every = rule.every or max(1, n_steps // DEFAULT_VALIDATIONS)
    best, losses = start.best, start.validation_losses
    while not (len(losses) and len(losses) - 1 - losses.argmin() >= (rule.patience or math.inf)):
        if (state := next(states, None)) is None:
            return
        if (n_steps - state.step) % every == 0:
            loss = rule.validate(state.parameters)
            if not is_number(loss) or math.isnan(loss):
                raise InputError(
                    f"at step {state.step:,}, validate gave {excerpt(loss)}, not a number"
                )
            best = state.parameters if loss <= losses.min(initial=np.inf) else best
            losses = np.append(losses, float(loss))
        yield replace(state, best=best, validation_losses=losses)
