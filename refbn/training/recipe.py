"""Every choice that the training loop makes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from refbn import nn
from refbn.errors import InputError, listing, require_count, require_number

OPTIMISERS = ("adam", "muon", "sgd")


@dataclass(frozen=True)
class Recipe:
    """Every choice that the training loop makes.

    A loss, a gradient or a weight that is not finite always raises `Diverged`.

    Attributes:
        steps: The number of steps.
        rate: The learning rate at its peak.
        seed: A step's random generator depends on this and on the step's number alone.
        optimiser: "adam", "sgd" or "muon". With "muon", every array with two axes takes Muon's
            step, and the others take Adam's.
        warmup: The number of steps in which the rate rises along a line to `rate`.
        cosine: Whether the rate then falls along a cosine to zero. False keeps it at its peak.
        clip: A gradient with a larger norm than this is scaled down to it. None sets no limit.
        weight_decay: Each step multiplies every array by `1 - rate * weight_decay`, with any
            optimiser.
        betas: The decay rates of Adam's two moments. The first is also Muon's momentum.
        muon_except: The arrays that take Adam's step although the optimiser is "muon". Give their
            dotted names or the first parts of those, such as `["embedding"]`.
        max_loss_growth: A loss this many times the first raises `Diverged`. If the first loss is
            below 1, the limit is this number itself. None sets no limit.
        max_weight: A weight larger than this raises `Diverged`. None sets no limit.
    """

    steps: int
    rate: float
    _: KW_ONLY
    seed: int = 0
    optimiser: str = "adam"
    warmup: int = 0
    cosine: bool = True
    clip: float | None = 1.0
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.99)
    muon_except: Sequence[str] = ()
    max_loss_growth: float | None = 1e6
    max_weight: float | None = None

    def __post_init__(self) -> None:
        for name in "steps", "seed", "warmup":
            require_count(name, getattr(self, name))
            object.__setattr__(self, name, int(getattr(self, name)))
        for name in "rate", "weight_decay", "clip", "max_loss_growth", "max_weight":
            required = name in ("rate", "weight_decay")
            if (value := getattr(self, name)) is not None or required:
                require_number(name, value, least=0 if required else 1e-300)
                object.__setattr__(self, name, float(value))
        if self.optimiser not in OPTIMISERS:
            raise InputError(
                f"the optimiser must be one of {listing(OPTIMISERS)}, not {self.optimiser!r}"
            )
        if not isinstance(self.cosine, bool):
            raise InputError(f"cosine must be True or False, not {self.cosine!r}")
        if np.shape(self.betas) != (2,):
            raise InputError(f"betas must be a pair of numbers, not {self.betas!r}")
        for beta in self.betas:
            require_number("each of betas", beta, most=1)
        names = [self.muon_except] if isinstance(self.muon_except, str) else self.muon_except or ()
        object.__setattr__(self, "muon_except", tuple(map(str, names)))
        object.__setattr__(self, "betas", tuple(map(float, self.betas)))
        if self.muon_except and self.optimiser != "muon":
            raise InputError(f'muon_except needs optimiser="muon", not {self.optimiser!r}')

    def rng_at(self, step: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, step])

    def rate_at(self, step: int) -> float:
        return nn.cosine_schedule(
            step,
            peak=self.rate,
            warmup=min(self.warmup, self.steps),
            total=self.steps + 1,
            floor=0 if self.cosine else self.rate,
        )
