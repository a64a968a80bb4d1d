"""The training loop. Everything that learns in refbn goes through it."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from refbn import nn
from refbn.errors import Diverged
from refbn.nn.layer import Array
from refbn.nn.tree import Tree, flatten, unflattener
from refbn.progress import Progress, steps

# (parameters, random numbers for this step) -> (the loss on a batch, its gradient)
Objective: TypeAlias = Callable[[Tree, np.random.Generator], tuple[Any, Tree]]

BETAS = (0.9, 0.99)  # Adam's
EXPLODED = 1e6  # a loss this many times the first is not coming back
MAX_WEIGHT = 1e3  # norms and bounded losses stay finite however far the weights have run away


@dataclass(frozen=True)
class Recipe:
    steps: int
    rate: float  # at its peak
    seed: int = 0
    optimiser: Literal["adam", "muon", "sgd"] = "adam"
    warmup: int = 0
    decay: bool = True  # along a cosine, to zero
    clip: float | None = 1.0  # on the gradient's norm
    weight_decay: float = 0.0

    def rng_at(self, step: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, step])

    def rate_at(self, step: int) -> float:
        return nn.cosine_schedule(
            step,
            peak=self.rate,
            warmup=min(self.warmup, self.steps),
            total=self.steps + 1,
            floor=0 if self.decay else self.rate,
        )


@dataclass(frozen=True, eq=False)
class State(Generic[Tree]):
    """All that a run needs to go on. Adam's moments are flat vectors."""

    parameters: Tree
    step: int = 0
    adam: nn.AdamState | None = None
    losses: Array = field(default_factory=lambda: np.empty(0, np.float32))  # one for each step


def descend(
    state: State[Tree], objective: Objective[Tree], recipe: Recipe, progress: Progress | None = None
) -> Iterator[State[Tree]]:
    """Yield the state after each remaining step.

    A step's random numbers depend on the seed and the step's number alone. So a run that goes on
    from a saved state is, bit for bit, the run that was never stopped.
    """
    # One vector: a small model has dozens of arrays, and Python would take longer than the sums.
    parameters, adam = state.parameters, state.adam
    vector, unflatten = flatten(parameters), unflattener(parameters)
    matrices = _block_matrices(unflatten, len(vector)) if recipe.optimiser == "muon" else []
    losses = np.resize(state.losses, recipe.steps)
    # Once glibc has freed a large array, it keeps that much instead of returning each step's memory
    # to the system and faulting it in again, which takes a sixth of the time.
    np.empty(30 * 2**20, np.uint8)
    for step in steps(range(1, recipe.steps + 1), progress, start=state.step):
        with np.errstate(all="ignore"):  # what goes wrong is reported below, in words
            loss, gradients = objective(parameters, recipe.rng_at(step))
            limit = 1e300 if recipe.clip is None else recipe.clip
            gradient, norm = nn.clip_gradients(flatten(gradients), limit)
            vector, adam = _update(vector, gradient, adam, matrices, recipe, recipe.rate_at(step))
            losses[step - 1] = loss
        bounded = abs(float(loss)) <= EXPLODED * max(1, abs(float(losses[0])))
        largest = abs(vector).max()
        if not (bounded and math.isfinite(norm) and largest <= MAX_WEIGHT):
            raise Diverged(
                f"training diverged at step {step:,}: the loss is {loss:.3g}, the gradient's norm "
                f"{norm:.3g} and the largest weight {largest:.3g}; try a rate below {recipe.rate:g}"
            )
        parameters = unflatten(vector)
        yield State(parameters, step, adam, losses[:step])


def minimise(
    parameters: Tree, objective: Objective[Tree], recipe: Recipe, progress: Progress | None = None
) -> State[Tree]:
    """The last state of a whole run."""
    last = deque(descend(State(parameters), objective, recipe, progress), maxlen=1)
    return last[0] if last else State(parameters)


def _update(
    vector: Array,
    gradient: Array,
    adam: nn.AdamState | None,
    matrices: list[NDArray[np.int64]],
    recipe: Recipe,
    rate: float,
) -> tuple[Array, nn.AdamState | None]:
    """SGD, or AdamW but for these matrices, which take the step of Muon (Jordan et al.):

        W = W (1 - rate * decay) - rate * 0.2 sqrt(longer side) * orthogonalise(b1 m + (1 - b1) g)

    m is Adam's mean. The factor makes the entries about as large as Adam's: one rate serves both.
    """
    if recipe.optimiser == "sgd":
        return nn.sgd(vector, gradient, rate=rate), None
    b1, decay = BETAS[0], recipe.weight_decay
    new, adam = nn.adamw(vector, gradient, adam, rate=rate, betas=BETAS, weight_decay=decay)
    for index in matrices:
        direction = nn.orthogonalise(b1 * adam.mean[index] + (1 - b1) * gradient[index])
        stride = rate * 0.2 * math.sqrt(max(index.shape[1:]))
        new[index] = (1 - rate * decay) * vector[index] - stride * direction
    return new, adam


def _block_matrices(unflatten: Callable[[Array], Any], size: int) -> list[NDArray[np.int64]]:
    """Where the matrices inside blocks lie in the vector: (count, m, n) indices for each shape."""
    by_shape = defaultdict(list)
    for name, places in nn.named_arrays(unflatten(np.arange(size, dtype=np.float64))).items():
        if "blocks" in name.split(".") and places.ndim == 2:
            by_shape[places.shape].append(places)
    return [np.array(group, dtype=np.int64) for group in by_shape.values()]
