"""Hold each of a port's hidden states to what its own previous one should have led to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from refbn.errors import InputError
from refbn.nn.layer import Array
from refbn.oracle.engine.kind import Case
from refbn.oracle.engine.outcome import CheckFailed, Report, wrap
from refbn.oracle.engine.precision import Precision
from refbn.oracle.formulas.noise import Noise
from refbn.oracle.ports import mistakes
from refbn.oracle.ports.mistakes import Mistake
from refbn.oracle.ports.rounding import tokens, typical_errors
from refbn.oracle.ports.stages import OneBlock, Run, Stage, count_states, stages
from refbn.pretrained import LanguageModel
from refbn.progress import Progress, steps

# Limits on the root mean square of the errors, in typical errors: of all, and of one token's.
LIMIT, TOKEN_LIMIT = 3.0, 12.0
EXPLAINED = 0.6  # a mistake reproduces a result if at most this share of the error is left
LAX = 0.25  # a stage is inconclusive if an error of this share of its result would pass


@dataclass(frozen=True)
class ModelReport(Report):
    def __str__(self) -> str:
        text = (
            f"PASSED model in {self.dtype}: {len(self.results)} hidden states, each from the "
            f"port's own input to it, on {self.cases} batches. The largest error was "
            f"{self.closest_typical:.2g} of the limit on typical error."
        )
        lax = [f"Rounding could hide nearly any fault in {name}." for name in self.not_checked]
        return wrap("\n".join([text, *lax, "The head, padding and any cache were not checked."]))


class Trial:
    """One stage, on all the runs."""

    def __init__(self, stage: Stage, at: int, runs: Sequence[Run], noise: Noise) -> None:
        self.stage, self.inputs = stage, [stage.inputs(run, at) for run in runs]
        self.got = tokens([run.states[at] for run in runs])
        exact = [stage(*given) for given in self.inputs]
        self.exact = tokens(exact)
        self.typical = typical_errors(stage, self.inputs, exact, noise)
        self.errors = (self.got - self.exact) / self.typical

    def errors_from(self, other: Stage) -> Array:
        expected = tokens([other(*given) for given in self.inputs])
        return np.asarray((self.got - expected) / self.typical)

    def fitted_scale(self, rounds: int) -> Iterator[Mistake]:
        """The factor on the scores that best explains the errors, by the secant method."""
        if isinstance(stage := self.stage, OneBlock):
            (gain, errors), guess = (1.0, self.errors), 1.01
            for _ in range(rounds):
                new = self.errors_from(mistakes.with_gain(stage, guess).stage)
                if not (size := np.vdot(errors - new, errors - new)):
                    break
                step = (guess - gain) * np.vdot(new, errors - new) / size
                gain, errors, guess = guess, new, float(np.clip(guess + step, 1e-3, 1e3))
            if abs(guess - 1) > 1e-3:
                yield mistakes.with_gain(stage, guess)

    def reproducing(self, candidates: Iterator[Mistake]) -> Iterator[tuple[float, Mistake]]:
        for mistake in candidates:
            try:
                left = self.errors_from(mistake.stage)
            except InputError:  # such as an offset past the end of the table
                continue
            if _share(left) <= 1 and _rms(left) < EXPLAINED * _rms(self.errors):
                yield _rms(left), mistake


def judge(
    lm: LanguageModel, runs: Sequence[Run], precision: Precision, progress: Progress | None = None
) -> Report:
    noise, closest = Noise(precision), 0.0
    names, lax = [], []
    for at, stage in zip(steps(range(count_states(lm)), progress), stages(lm), strict=True):
        trial = Trial(stage, at, runs, noise)
        if not np.isfinite(trial.got).all():
            raise _failure(trial, runs, precision, "holds a number that is not finite", None)
        # An error within the limit is still a fault if it has the very shape of a known mistake.
        found = [*trial.reproducing(mistakes.subtle(stage))]
        found += trial.reproducing(trial.fitted_scale(rounds=1))
        if (share := _share(trial.errors)) > 1 or found:
            found += trial.reproducing(mistakes.gross(stage))
            found += trial.reproducing(trial.fitted_scale(rounds=6))
            best = min(found, key=lambda pair: pair[0], default=None)
            fault = (
                f"is off by {_rms(trial.got - trial.exact) / (_rms(trial.exact) or 1):.2g} of its "
                f"size, which is {_rms(trial.errors):.3g} times the typical error of rounding"
            )
            raise _failure(trial, runs, precision, fault, best)
        closest = max(closest, share)
        names.append(stage.name)
        if LIMIT * np.median(trial.typical) > LAX * np.median(abs(trial.exact)):
            lax.append(stage.name)
    if len(lax) == len(names):
        raise InputError(f"in {precision.name}, rounding could hide any fault in this model")
    counts = len(runs), 0, 0, 0, 0
    return ModelReport(
        "model", precision.name, *counts, 0.0, tuple(names), {}, (), closest, tuple(lax)
    )


def _failure(
    trial: Trial,
    runs: Sequence[Run],
    precision: Precision,
    fault: str,
    best: tuple[float, Mistake] | None,
) -> CheckFailed:
    by_token = np.nan_to_num(np.sqrt(np.square(trial.errors).mean(axis=1)), nan=np.inf)
    places = [(run, *place) for run in runs for place in np.ndindex(run.ids.shape)]
    run, row, position = places[by_token.argmax()]
    where = (
        f"All before it passed. It is worst at position {position} of row {row} in the batch of "
        f"shape {run.ids.shape}, where the error is {by_token.max():.3g} times the typical one."
    )
    advice = "No known mistake reproduces it."
    if best is not None:
        left = best[0] / _rms(trial.errors)
        advice = (
            f"The port's numbers are those of {best[1].detail}: {left:.1%} of the error is left."
        )
    return CheckFailed(
        "model",
        precision.name,
        f"the result of {trial.stage.name} {fault}",
        "",
        best[1].name if best else None,
        advice,
        "",
        Case({"ids": run.ids}, {}),
        where=where,
        block=trial.stage.block,
    )


def _rms(x: Array) -> float:
    return float(np.sqrt(np.square(x).mean()))


def _share(errors: Array) -> float:
    worst_token = float(np.sqrt(np.square(errors).mean(axis=1).max()))
    return max(_rms(errors) / LIMIT, worst_token / TOKEN_LIMIT)
