"""The networks: embed a candle, attend to the news, mix over time, and read out quantiles."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import ndtri

from refbn import nn
from refbn.applications.forecast.features import Encoding
from refbn.applications.forecast.news import News
from refbn.nn.attention import Attend
from refbn.nn.layer import Array, Output

WIDTH, BLOCKS, HEADS = 32, 2, 8


@dataclass(frozen=True, eq=False)
class Parameters:
    price: nn.Linear
    volume: nn.Linear
    core: nn.Stack | nn.LSTM
    out: nn.Linear
    words: Array | None = None  # (words, D)
    cross: nn.MultiHead | None = None  # to the headlines; one head, so its attention can be read


def initial(
    widths: Sequence[int],
    quantiles: Sequence[float],
    n_words: int | None,
    lstm: bool,
    rng: np.random.Generator,
) -> Parameters:
    """It starts from the quantiles of a normal score, whatever its input.

    `widths` are those of an Encoding's price, volume and wanted.
    """
    core = nn.init_stack(WIDTH, BLOCKS, HEADS, hidden=2 * WIDTH, rng=rng)
    start = np.tile(ndtri(quantiles), widths[2])
    p = Parameters(
        price=nn.init_linear(widths[0], WIDTH, rng=rng),
        volume=nn.init_linear(widths[1], WIDTH, rng=rng),
        core=nn.init_lstm(WIDTH, WIDTH, rng=rng) if lstm else core,
        out=nn.Linear(np.zeros((WIDTH, len(start))), start),
    )
    if n_words is not None:
        words = rng.normal(0, 0.1, (n_words, WIDTH))
        p = replace(p, words=words, cross=nn.init_multi_head(WIDTH, 1, rng=rng))
    return nn.as_dtype(p, np.float32)


def causal(window: int | None) -> Attend:
    """Each candle sees all earlier ones, or only so many."""
    if window is None:
        return partial(nn.attention, causal=True)
    return partial(nn.windowed_attention, window=(window, 0))


def forward(
    p: Parameters,
    data: Encoding,
    news: News | None,
    rows: Array,
    attend: Attend,
    recorder: nn.Recorder | None = None,
) -> Output[Parameters]:
    """Quantiles at each row of each stretch.  rows (B, T) -> (B, T, targets, quantiles)"""
    from_price, back_price = nn.linear(p.price, data.price[rows])
    from_volume, back_volume = nn.linear(p.volume, data.volume[rows])
    x = from_price + from_volume
    if news is not None:
        answer, back_news = attend_to_news(p, news, news.visible[rows], x, recorder)
        x = x + answer
    if isinstance(p.core, nn.LSTM):
        y, back_core = nn.lstm(p.core, x)
    else:
        places = nn.sinusoids(np.arange(rows.shape[1]), WIDTH, dtype=x.dtype)
        y, back_core = nn.stack(p.core, x + places, attend=attend, recorder=recorder)
    predicted, back_out = nn.linear(p.out, y)

    def backward(d_predicted: Array) -> Parameters:
        d_out, dy = back_out(d_predicted.reshape(predicted.shape))
        (d_core, dx), d_cross, d_words = back_core(dy), None, None
        if news is not None:
            d_cross, d_words, through_news = back_news(dx)
            dx = dx + through_news
        return Parameters(back_price(dx)[0], back_volume(dx)[0], d_core, d_out, d_words, d_cross)

    return predicted.reshape(*rows.shape, data.wanted.shape[1], -1), backward


def attend_to_news(
    p: Parameters, news: News, visible: Array, x: Array, recorder: nn.Recorder | None
) -> Output[tuple[nn.MultiHead, Array, Array]]:
    """Cross-attention from each candle to its headlines.  (B, T, slots), (B, T, D) -> (B, T, D)"""
    assert p.cross is not None
    assert p.words is not None
    bags = news.bags[visible.clip(0).ravel()]
    memory = (bags @ p.words).reshape(*visible.shape, WIDTH)
    attend: Attend = partial(nn.attention, mask=nn.padding_mask(visible >= 0))
    attend = recorder.watch(attend) if recorder else attend
    y, back_cross = nn.multi_head(p.cross, x[..., None, :], memory, attend=attend)

    def backward(dy: Array) -> tuple[nn.MultiHead, Array, Array]:
        d_cross, dx, d_memory = back_cross(dy[..., None, :])
        return d_cross, bags.T @ d_memory.reshape(-1, WIDTH), dx[..., 0, :]

    return y[..., 0, :], backward


def known_loss(predicted: Array, wanted: Array, quantiles: Sequence[float]) -> Output[Array]:
    """The pinball loss, to which an unknown target adds nothing."""
    known = ~np.isnan(wanted)[..., None]
    value, backward = nn.quantile_loss(predicted * known, np.nan_to_num(wanted), quantiles)
    return value, lambda d: backward(d) * known
