"""A test case is built from named choices, each from a list that has its simplest value first.

That one description serves four uses. A check takes each list in shuffled turns, so that every
regime comes up equally often and a seed means the same cases in every version of Hypothesis. A
strategy draws them from Hypothesis. Shrinking moves them to the front, and a replay names them.
"""

import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from refbn.errors import InputError

Value = TypeVar("Value")
SEEDS = range(1000)
# The choices that decide the shapes of arrays.
SIZES = {"batch", "heads", "keys", "queries", "length", "lengths", "shape"}
SIZES |= {"width", "widths", "head width", "value width", "form"}


class Picker:
    def __init__(self, choose: Callable[[str, Sequence[Any]], Any]) -> None:
        self._choose = choose
        self.made: dict[str, Any] = {}
        self.offered: dict[str, Sequence[Any]] = {}

    def __call__(self, name: str, values: Sequence[Value]) -> Value:
        """One of the values. Listing a value twice makes it twice as common."""
        if not values:
            raise InputError(f"the settings leave no choice of {name}")
        if name not in self.made:
            self.made[name], self.offered[name] = self._choose(name, values), values
        chosen: Value = self.made[name]
        return chosen

    def rng(self, name: str) -> np.random.Generator:
        """A stream for each array, so that changing one choice leaves the other arrays alone."""
        return np.random.default_rng([self("seed", SEEDS), zlib.crc32(name.encode())])

    def recipe(self) -> dict[str, Any]:
        """The choices that are not the simplest, which is all that a replay needs."""
        return {name: value for name, value in self.made.items() if value != self.offered[name][0]}


def with_current_names(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Users keep replays in their tests, so a choice still answers to its released name."""
    renamed = {"shift" if name == "level" else name: value for name, value in recipe.items()}
    return renamed | ({"scores": "shifted"} if renamed.get("scores") == "level" else {})


def replay(recipe: Mapping[str, Any]) -> Picker:
    def choose(name: str, values: Sequence[Any]) -> Any:
        return recipe[name] if name in recipe and recipe[name] in values else values[0]

    return Picker(choose)


def generate_choices(
    rng: np.random.Generator, recipe: Mapping[str, Any] | None = None, per_shape: int = 1
) -> Iterator[Picker]:
    """The simplest case, and then cases without end. A recipe holds some choices fixed."""
    fixed = dict(recipe or {})
    unused: dict[tuple[str, int], list[int]] = {}  # of each list, until it is shuffled again

    def choose(name: str, values: Sequence[Any]) -> Any:
        if name in fixed and fixed[name] in values:
            return fixed[name]
        waiting = unused.setdefault((name, len(values)), [])
        if not waiting:
            waiting += rng.permutation(len(values)).tolist()
        value = values[waiting.pop()]
        if name in SIZES:
            fixed[name] = value
        return value

    yield replay(fixed)
    while True:
        fixed = dict(recipe or {})
        yield from (Picker(choose) for _ in range(per_shape))


def shrink(failing: Picker, fails: Callable[[Picker], bool], go_on: Callable[[], bool]) -> Picker:
    """Simplify one choice at a time, for as long as the case still fails.

    Whether a small case shows a fault is partly luck, so each is tried with a few seeds.
    """
    before = None
    while before is not failing:
        before = failing
        for name in [name for name in before.made if name != "seed"]:
            values = failing.offered.get(name, ())
            simpler = values[: values.index(failing.made[name])] if values else ()
            seeds = dict.fromkeys([failing.made.get("seed", 0), 0, 1])
            for value, seed in itertools.product(dict.fromkeys(simpler), seeds):
                if not go_on():
                    return failing
                if fails(candidate := replay({**failing.made, name: value, "seed": seed})):
                    failing = candidate
                    break
    return failing
