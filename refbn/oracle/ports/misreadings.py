"""Mistakes in what a port makes of its arguments. Each turns a batch into the one that it runs."""

from dataclasses import replace
from functools import partial

import numpy as np

from refbn import nn
from refbn.nn.positions import angles
from refbn.oracle.engine.precision import precision_of
from refbn.oracle.ports.batches import Batch
from refbn.oracle.ports.stages import Misreading


def _unmasked(batch: Batch) -> Batch:
    return replace(batch, valid=None, positions=batch.spelled_out()["positions"])


def _counting_padding(batch: Batch) -> Batch:
    is_counted = batch.positions is None
    return replace(batch, positions=np.indices(batch.ids.shape)[1]) if is_counted else batch


def _ignoring_positions(batch: Batch) -> Batch:
    is_given = batch.positions is not None
    return replace(batch, positions=np.indices(batch.ids.shape)[1]) if is_given else batch


def _cached(batch: Batch, ahead: int | None) -> Batch:
    """The tokens after the prefill are this far ahead, or for None they are all at position 0."""
    own = batch.spelled_out()
    is_cached = np.arange(batch.ids.shape[1]) >= own["prefill"]
    wrong = 0 if ahead is None else np.maximum(own["positions"] + ahead, 0)
    return replace(batch, positions=np.where(is_cached, wrong, own["positions"]))


def _rounded(batch: Batch, dtype: str) -> Batch:
    precision = precision_of(dtype)
    held = precision.round(batch.spelled_out()["positions"].clip(max=precision.largest))
    return replace(batch, positions=held.astype(np.int64))


# (the mistake's name, what the port's numbers are those of, the misreading)
MISREADINGS: list[tuple[str, str, Misreading]] = [
    ("padding mask", "attention that does not hide the padding", _unmasked),
    (
        "positions under padding",
        "positions that count the padding on the left, as those of transformers' forward pass do "
        "unless it is given position_ids, so that padding changes a text's result",
        _counting_padding,
    ),
    # This one counts the padding too. In the embeddings the two tie, and the first is named.
    ("padding mask", "padding that is taken for tokens", partial(replace, valid=None)),
    (
        "positions ignored",
        "positions 0, 1, 2 and so on, and not the given ones",
        _ignoring_positions,
    ),
    (
        "cache positions",
        "cached tokens that are one position too far on",
        partial(_cached, ahead=1),
    ),
    (
        "cache positions",
        "cached tokens that are one position too early",
        partial(_cached, ahead=-1),
    ),
    ("cache positions", "cached tokens that are all at position 0", partial(_cached, ahead=None)),
    *(
        ("rounded angles", f"positions that are rounded to {dtype}", partial(_rounded, dtype=dtype))
        for dtype in ("bfloat16", "float16")
    ),
]


def with_frequencies_in(dtype: str, rotary: nn.Rotary, width: int) -> nn.Rotary:
    unscaled = angles(1, width, rotary.base)
    held = precision_of(dtype).round(unscaled / (rotary.slowdown or 1)).astype(np.float64)
    return replace(rotary, slowdown=tuple(unscaled / held.clip(1e-300)))
