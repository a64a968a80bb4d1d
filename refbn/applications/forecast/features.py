"""What the models see and predict. Row t has what is known at candle t, and what comes next.

Every statistic comes from the training period.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from refbn.applications.forecast.candles import Candles
from refbn.nn.layer import Array

TARGETS = ("return", "range", "volume")
QUANTILES = (0.1, 0.5, 0.9)
SPANS = (5, 20, 60)  # candles in each trailing mean


@dataclass(frozen=True, eq=False)
class Encoding:
    price: Array  # (N, P)
    volume: Array  # (N, V)
    wanted: Array  # (N, 3), NaN where unknown
    decode: Callable[[Array], Array]  # quantiles of `wanted` -> quantiles of the targets, (N, 3, Q)


def next_values(c: Candles) -> Array:
    """The next log return, ln(high / low) and change in log1p(volume).  -> (N, 3), NaN last"""
    values = np.diff(np.log(c.close)), np.log(c.high / c.low)[1:], np.diff(np.log1p(c.volume))
    return np.vstack([np.column_stack(values), np.full(3, np.nan)])


class Ranks:
    """A value's rank among the training values, as a normal score.

    The map increases, so a quantile of the scores maps back to that quantile of the values.
    """

    def __init__(self, training: Array) -> None:
        known = training[~np.isnan(training)]
        self.values, counts = np.unique(known if len(known) else 0.0, return_counts=True)
        self.scores = ndtri((counts.cumsum() - counts / 2) / counts.sum())

    def score(self, values: Array) -> Array:
        return np.where(np.isnan(values), np.nan, np.interp(values, self.values, self.scores))

    def value(self, scores: Array) -> Array:
        return np.asarray(np.interp(scores, self.scores, self.values))


def ranked(c: Candles, n_training: int) -> Encoding:
    """Returns and ratios, which mean the same at any price."""
    targets = next_values(c)
    move, spread, change = np.roll(targets, 1, axis=0).T
    log_volume = np.log1p(c.volume)
    price = [move, abs(move), spread, np.log(c.close / c.open), *_trailing(spread)]
    volume = [change, *(log_volume - mean for mean in _trailing(log_volume))]

    def scores(columns: list[Array]) -> Array:
        each = [Ranks(column[:n_training]).score(column) for column in columns]
        return np.asarray(np.nan_to_num(np.column_stack(each)), np.float32)

    ranks = [Ranks(column[:n_training]) for column in targets.T]
    wanted = np.column_stack([r.score(column) for r, column in zip(ranks, targets.T, strict=True)])

    def decode(predicted: Array) -> Array:
        return np.stack([r.value(predicted[:, i]) for i, r in enumerate(ranks)], axis=1)

    return Encoding(scores(price), scores(volume), wanted, decode)


def raw(c: Candles, n_training: int) -> Encoding:
    """Prices and volumes as they are, only standardised. Later prices leave the range seen."""
    log_volumes = np.column_stack([c.close, c.high - c.low, c.volume, c.open, c.high, c.low])
    seen = np.ma.masked_invalid(log_volumes[:n_training])
    mean, spread = seen.mean(axis=0).filled(0), np.maximum(seen.std(axis=0).filled(1), 1e-100)
    standard = ((log_volumes - mean) / spread).clip(-1e3, 1e3)
    inputs = np.nan_to_num(standard).astype(np.float32)

    def decode(predicted: Array) -> Array:
        close, width, volume = (
            (predicted * spread[:3, None] + mean[:3, None]).clip(0).swapaxes(0, 1)
        )
        last, change = c.close[:, None], np.log1p(volume) - np.log1p(c.volume)[:, None]
        return np.stack([np.log((close / last).clip(1e-3)), np.log1p(width / last), change], axis=1)

    wanted = np.vstack([standard[1:, :3], np.full(3, np.nan)])
    return Encoding(inputs[:, [0, 1, 3, 4, 5]], inputs[:, 2:3], wanted, decode)


def _trailing(values: Array) -> list[Array]:
    """The mean of the known values among each row and those just before it, for each span."""
    parts = np.nan_to_num(values), ~np.isnan(values) * 1.0
    sums = ([np.convolve(part, np.ones(span))[: len(part)] for part in parts] for span in SPANS)
    return [np.where(count > 0, total / count.clip(1), np.nan) for total, count in sums]
