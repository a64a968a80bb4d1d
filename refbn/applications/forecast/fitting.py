"""Fit the networks and the two baselines. Each gives quantiles for every row: (N, C, quantiles)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from refbn import nn
from refbn.applications.forecast.features import Encoding
from refbn.applications.forecast.model import Parameters, causal, forward, initial, known_loss
from refbn.applications.forecast.news import News
from refbn.applications.forecast.options import Options
from refbn.applications.validation import split
from refbn.nn.layer import Array
from refbn.progress import Progress
from refbn.training import EarlyStopping, Recipe, minimise

TOKENS = 1024  # in a batch
LAGS = 10


@dataclass(frozen=True, eq=False)
class Fitted:
    parameters: Parameters
    data: Encoding
    news: News | None
    options: Options

    def predict(self, start: int, stop: int) -> Array:
        """The model's output for these rows. Stretches overlap, and each gives its last quarter."""
        context, n = self.options.context, len(self.data.price)
        kept, attend = max(1, context // 4), causal(self.options.window)
        firsts_kept = np.arange(start, stop, kept)[:, None]
        rows = (firsts_kept + np.arange(kept - context, kept)).clip(0, n - 1)
        batches = np.array_split(rows, -(-rows.size // (4 * TOKENS)))
        parts = [
            forward(self.parameters, self.data, self.news, b, attend)[0] for b in batches if len(b)
        ]
        predicted = np.concatenate(parts)[:, -kept:]
        return predicted.reshape(-1, *predicted.shape[2:])[: stop - start]

    def untrained(self) -> "Fitted":
        """As it was before the first step: the control for any picture of its attention."""
        return replace(self, parameters=_initial(self.data, self.news, self.options, False))

    def attention(self, ends: Array) -> tuple[Array, Array]:
        """From these rows: to earlier candles (B, blocks, heads, T), and to their headlines."""
        rows = (ends[:, None] + np.arange(1 - self.options.context, 1)).clip(0)
        window, recorder = self.options.window, nn.Recorder()
        forward(self.parameters, self.data, self.news, rows, causal(window), recorder)
        calls, on_news = recorder.calls, np.empty((len(ends), 0))
        if self.news is not None:
            on_news, calls = calls[0].weights()[:, -1, 0, 0], calls[1:]
        # The last candle's weights alone, since a context can be too long for all T x T of them.
        on_candles = [
            nn.attention_weights(
                call.q[..., -1:, :], call.k, window=(window, 0), align="bottom-right"
            )[0]
            for call in calls
        ]
        return np.stack(on_candles, axis=1)[..., 0, :], on_news


def fit_network(
    data: Encoding, news: News | None, options: Options, lstm: bool, progress: Progress | None
) -> Fitted:
    (validation, test), context = split(len(data.price)), options.context

    def objective(p: Parameters, rng: np.random.Generator) -> tuple[Array, Parameters]:
        starts = rng.integers(validation - context + 1, size=(max(2, TOKENS // context), 1))
        rows = starts + np.arange(context)
        predicted, backward = forward(p, data, news, rows, causal(options.window))
        value, back_loss = known_loss(predicted, data.wanted[rows], options.quantiles)
        return value, backward(back_loss(1.0))

    def validate(p: Parameters) -> float:
        predicted = Fitted(p, data, news, options).predict(validation, test)
        return float(known_loss(predicted, data.wanted[validation:test], options.quantiles)[0])

    start = _initial(data, news, options, lstm)
    recipe = Recipe(
        options.steps, 0.01, seed=options.seed, warmup=20, weight_decay=0 if options.raw else 0.3
    )
    rule = None if options.raw else EarlyStopping(validate)  # raw prices get time to memorise
    state = minimise(start, objective, recipe, early_stopping=rule, progress=progress)
    return Fitted(state.parameters, data, news, options)


def _initial(data: Encoding, news: News | None, options: Options, lstm: bool) -> Parameters:
    widths = [each.shape[1] for each in (data.price, data.volume, data.wanted)]
    n_words = None if news is None else news.bags.shape[1]
    rng = np.random.default_rng([options.seed, 0])
    return initial(widths, options.quantiles, n_words, lstm, rng)


def averaged(networks: list[Fitted]) -> Array:
    """On so little data, one network's answer depends on its seed by as much as it gains.

    Sorting keeps the quantiles from crossing, and never raises the pinball loss.
    """
    data = networks[0].data
    predicted = [each.predict(0, len(data.price)) for each in networks]
    return data.decode(np.sort(np.mean(predicted, axis=0, dtype=np.float64)))


def linear_autoregression(data: Encoding, quantiles: Sequence[float]) -> Array:
    """Least squares on the networks' inputs for the last LAGS candles, plus residual quantiles."""
    inputs = np.column_stack([data.price, data.volume]).astype(np.float64)
    lagged = inputs[(np.arange(len(inputs))[:, None] - np.arange(LAGS)).clip(0)]
    x = np.column_stack([lagged.reshape(len(inputs), -1), np.ones(len(inputs))])
    predicted = np.zeros((*data.wanted.shape, len(quantiles)))
    for target, wanted in enumerate(data.wanted[: split(len(x))[0]].T):
        if len(known := np.flatnonzero(~np.isnan(wanted))):
            a, b = x[known], wanted[known]
            # A unit ridge, since trailing means of neighbouring rows are nearly collinear.
            mean = x @ np.linalg.solve(a.T @ a + np.eye(x.shape[1]), a.T @ b)
            predicted[:, target] = mean[:, None] + np.quantile(b - mean[known], quantiles)
    return data.decode(predicted)


def unconditional(targets: Array, quantiles: Sequence[float]) -> Array:
    """The training period's quantiles, for every row."""
    known = (column[~np.isnan(column)] for column in targets[: split(len(targets))[0]].T)
    values = [np.quantile(column if len(column) else 0, quantiles) for column in known]
    return np.broadcast_to(values, (*targets.shape, len(quantiles)))
