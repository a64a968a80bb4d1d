"""The training loop. Everything that learns in refbn goes through it."""

from __future__ import annotations

import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, TypeAlias

import numpy as np
from numpy.typing import NDArray

from refbn import nn
from refbn.errors import Diverged, InputError, excerpt, nearest, require_type
from refbn.nn.layer import Array
from refbn.nn.tree import Tree
from refbn.progress import Progress, steps
from refbn.training.packing import Packing
from refbn.training.recipe import Recipe

# (parameters, this step's random numbers[, this step's batch]) -> (the loss, its gradient)
Objective: TypeAlias = Callable[..., tuple[Any, Tree]]


@dataclass(frozen=True, eq=False, repr=False)
class State(Generic[Tree]):
    """A training run after some step, with all that it needs to go on.

    `State(parameters)` is the state before the first step.

    Attributes:
        parameters: The tree of parameters.
        losses: The loss of each step so far.
        adam: The optimiser's moments, or None. Each is one vector, of all the arrays end to end.
        validation_losses: With early stopping, the loss of each validation so far.
        best: With early stopping, the parameters that had the least of those losses.
    """

    parameters: Tree
    _: KW_ONLY
    losses: Array = field(default_factory=lambda: np.empty(0, np.float32))
    adam: nn.AdamState | None = None
    validation_losses: Array = field(default_factory=lambda: np.empty(0))
    best: Tree | None = None

    @property
    def step(self) -> int:
        """The number of steps taken so far."""
        return len(self.losses)

    def __repr__(self) -> str:
        return f"<State after {self.step:,} steps" + (
            f", loss {self.losses[-1]:.4g}>" if self.step else ">"
        )


def descend(
    state: State[Tree],
    objective: Objective[Tree],
    recipe: Recipe,
    *,
    batches: Sequence[Any] | None = None,
    progress: Progress | None = None,
) -> Iterator[State[Tree]]:
    """Run the training loop, and yield the `State` after each remaining step.

    A step's random numbers and its batch depend on its number alone. So a run that goes on from a
    saved state is, bit for bit, the run that was never stopped.

    Args:
        state: `State(parameters)` for a new run, or any saved state to go on from.
        objective, recipe, batches, progress: As for `minimise`.

    Raises:
        Diverged: The loss or the weights ran away.
    """
    _require_runnable(state, objective, recipe, batches)
    packing = Packing(state.parameters)
    vector = packing.pack(state.parameters)
    adam = state.adam
    parameters = packing.unpack(vector)
    matrices = _muon_matrices(packing, recipe) if recipe.optimiser == "muon" else []
    losses = np.resize(state.losses.astype(packing.dtype), recipe.steps)
    for step in steps(range(1, recipe.steps + 1), progress, start=state.step):
        batch = () if batches is None else (batches[step - 1],)
        with np.errstate(all="ignore"):  # what goes wrong is reported below, in words
            loss, gradients = _checked(objective(parameters, recipe.rng_at(step), *batch))
            gradient, norm = nn.clip_gradients(packing.pack(gradients), recipe.clip or 1e300)
            vector, adam = _update(vector, gradient, adam, matrices, recipe, step)
            losses[step - 1] = loss
            parameters = packing.unpack(vector)
            if packing.rounds:  # go on from what a checkpoint would hold
                vector = packing.pack(parameters)
        if adam and not np.isfinite(adam.square).all():  # it would stop every step, in silence
            norm = math.inf
        _require_not_diverged(recipe, losses[:step], norm, float(abs(vector).max()))
        yield State(parameters, losses=losses[:step], adam=adam)


def _update(
    vector: Array,
    gradient: Array,
    adam: nn.AdamState | None,
    matrices: list[NDArray[np.int64]],
    recipe: Recipe,
    step: int,
) -> tuple[Array, nn.AdamState | None]:
    """SGD, or AdamW but for these matrices, which take the step of Muon (Jordan et al.):

        W = W (1 - rate * decay) - rate * 0.2 sqrt(longer side) * orthogonalise(b1 m + (1 - b1) g)

    m is Adam's mean. The factor makes the entries about as large as Adam's: one rate serves both.
    """
    rate = recipe.rate_at(step)
    decay = recipe.weight_decay
    betas = recipe.betas
    if recipe.optimiser == "sgd":
        return nn.sgd((1 - rate * decay) * vector, gradient, rate=rate), None
    new, adam = nn.adamw(vector, gradient, adam, rate=rate, betas=betas, weight_decay=decay)
    for index in matrices:
        direction = nn.orthogonalise(betas[0] * adam.mean[index] + (1 - betas[0]) * gradient[index])
        stride = rate * 0.2 * math.sqrt(max(index.shape[1:]))
        new[index] = (1 - rate * decay) * vector[index] - stride * direction
    return new, adam


def _muon_matrices(packing: Packing[Any], recipe: Recipe) -> list[NDArray[np.int64]]:
    """Where the matrices that take Muon's step lie: (count, m, n) indices for each shape."""
    names = set(packing.shapes)
    for start in recipe.muon_except:
        if not (
            excepted := {name for name in packing.shapes if f"{name}.".startswith(f"{start}.")}
        ):
            raise InputError(
                f"muon_except names no array with {start!r}; {nearest(start, packing.shapes)}"
            )
        names -= excepted
    by_shape = defaultdict(list)
    for name, shape in packing.shapes.items():
        if name in names and len(shape) == 2:
            place = packing.places[name]
            by_shape[shape].append(np.arange(place.start, place.stop).reshape(shape))
    if not by_shape:
        raise InputError(
            'Muon updates only matrices, and the parameters leave it none; use optimiser="adam"'
        )
    return [np.array(group) for group in by_shape.values()]


def _require_runnable(
    state: State[Any], objective: Any, recipe: Recipe, batches: Sequence[Any] | None
) -> None:
    if not callable(objective):
        raise InputError(f"the objective must be a function, not {excerpt(objective)}")
    if require_type(state, State).step > require_type(recipe, Recipe).steps:
        raise InputError(f"the state is at step {state.step:,}, past the recipe's {recipe.steps:,}")
    if batches is not None and not (hasattr(batches, "__len__") and len(batches) == recipe.steps):
        raise InputError(
            f"batches must be a sequence with one for each of the {recipe.steps:,} steps"
        )


def _checked(returned: Any) -> tuple[Any, Any]:
    if not (isinstance(returned, tuple) and len(returned) == 2 and is_number(returned[0])):
        raise InputError(
            f"the objective must return (one number, its gradient), not {excerpt(returned)}"
        )
    return returned


def is_number(value: Any) -> bool:
    """A real number, or an array of one with no axes."""
    return isinstance(value[()] if isinstance(value, np.ndarray) else value, numbers.Real)


def _require_not_diverged(recipe: Recipe, losses: Array, norm: float, largest: float) -> None:
    loss = float(losses[-1])
    first = float(losses[0])
    if not all(map(math.isfinite, (loss, norm, largest))):
        cause = f"the loss is {loss:.3g}, the gradient's norm {norm:.3g} and a weight {largest:.3g}"
    elif loss > (recipe.max_loss_growth or math.inf) * max(1, abs(first)):
        cause = f"the loss grew from {first:.3g} to {loss:.3g}, past max_loss_growth"
    elif largest > (recipe.max_weight or math.inf):
        cause = f"a weight is {largest:.3g}, past the limit of {recipe.max_weight:g}"
    else:
        return
    # No step has been taken before the first loss, so the rate cannot be to blame for it.
    at_start = len(losses) == 1 and not math.isfinite(loss + norm)
    advice = "check the objective and its data" if at_start else f"try a rate below {recipe.rate:g}"
    raise Diverged(f"training diverged at step {len(losses):,}: {cause}; {advice}")
