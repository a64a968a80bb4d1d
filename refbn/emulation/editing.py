"""Weights that someone has changed: check them, and tell that they were changed."""

import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from refbn import nn
from refbn.bayes.rows import blank_rows
from refbn.errors import InputError, excerpt, located, nearest

if TYPE_CHECKING:
    from refbn.emulation.model import Model, Weights


def edited(model: "Model", changes: "Weights | Mapping[str, Any]") -> "Weights":
    """Whole weights that fit the model's graph, or its own with some arrays replaced by copies."""
    if isinstance(changes, Mapping):
        arrays = nn.named_arrays(model.weights)
        for name, values in changes.items():
            if name not in arrays:
                raise InputError(
                    f"the weights have no array {excerpt(name)}; {nearest(name, arrays)}"
                )
            arrays[name] = _like(arrays[name], values, name)
        weights = nn.with_arrays(model.weights, arrays)
    elif isinstance(changes, type(model.weights)):
        weights = changes
        _require_fit(model, weights)
    else:
        raise InputError(
            "expected a model's .weights, or a mapping from dotted names to arrays, "
            f"not a {type(changes).__name__}"
        )
    for name, array in nn.named_arrays(weights).items():
        if not np.isfinite(sparse.coo_array(array).data).all():
            raise InputError(f"{name!r} holds a number that is not finite")
    return weights


def fingerprint(weights: "Weights") -> str:
    """A text that changes with any number or setting in the weights."""

    def checksum(array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return array.shape, zlib.crc32(array.tobytes())
        stored = array.tocsc()
        return array.shape, *map(checksum, (stored.data, stored.indices, stored.indptr))

    return repr(nn.map_arrays(checksum, weights))


def _like(old: Any, values: Any, name: str) -> Any:
    """A copy of the values as floats. One with the wrong shape is refused, never broadcast."""
    try:
        as_array: Any = sparse.csc_array if sparse.issparse(values) else np.asarray
        new = as_array(values)
    except ValueError:
        raise InputError(f"{name!r} must be a rectangular array") from None
    if new.dtype.kind not in "fiub":
        raise InputError(f"{name!r} must hold real numbers, not {excerpt(values)}")
    if new.shape != old.shape:
        raise InputError(f"{name!r} has shape {old.shape}, and cannot become {new.shape}")
    return new.astype(np.result_type(new.dtype, old.dtype))


def _require_fit(model: "Model", weights: "Weights") -> None:
    from refbn.emulation.model import Model  # which imports this file

    graph = model.graph
    query = np.zeros_like(blank_rows(graph, 1))
    largest = graph.names[int(np.argmax(graph.sizes))]
    with located("these weights do not fit the model"):
        answer = Model(graph, weights).predict_plain([], query, largest)
        if answer.shape[1] < max(graph.sizes):
            raise InputError(
                f"they give {answer.shape[1]} numbers, and {largest!r} has more states"
            )
