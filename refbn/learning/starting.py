"""The weights that a run starts from, when they are not the random ones."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, TypeAlias

import numpy as np

from refbn import nn
from refbn.bayes.graph import Graph
from refbn.emulation.editing import edited
from refbn.emulation.model import Model
from refbn.emulation.transformer import Weights
from refbn.errors import InputError, excerpt, listing
from refbn.formats.source import Path
from refbn.learning.model import Trained, TrainedModel, initial_weights, require_row_tokens
from refbn.learning.settings import Settings
from refbn.nn.layer import Array
from refbn.nn.tree import dense, outline

Start: TypeAlias = Model | Weights | Mapping[str, Any] | Path | None
OTHER_TOKENS = (
    "a run starts from a model for one graph, "
    'or from the construction kind="general" or kind="paper"'
)
READ_OUT_GAIN = 50.0  # softplus(50 p) / 50 is within 0.014 of p, and within 2e-4 from p = 0.1 on


def implied_settings(start: Model) -> dict[str, Any]:
    """The defaults of a run from this model."""
    if isinstance(start, TrainedModel):
        return {name: value for name, value in asdict(start.settings).items() if name != "seed"}
    require_row_tokens(start, OTHER_TOKENS)
    if (weights := start.weights).reads_parents:
        raise InputError(OTHER_TOKENS)
    widths = [block.attention.query.weight.shape[1] for block in weights.blocks]
    hidden = max(block.feed_forward.up.weight.shape[1] for block in weights.blocks)
    width = max(weights.read_in.weight.shape[1], *widths)
    sizes = {"width": max(width, Settings.width), "hidden": max(hidden, Settings.width)}
    return {**sizes, "blocks": len(weights.blocks), "heads": 1, "norm": False}


def starting_weights(graph: Graph, settings: Settings, start: Any) -> Weights:
    blank = initial_weights(graph, settings)
    if start is None:
        return blank
    if isinstance(start, Model):
        _require_same_tokens(graph, start.graph)
        if not isinstance(start, TrainedModel):
            return _embedded(start, blank, settings)
        start = start.weights
    arrays = nn.named_arrays(start) if isinstance(start, Weights) else start
    if not isinstance(arrays, Mapping):
        raise InputError(f"start must be a model, a checkpoint or weights, not {excerpt(start)}")
    arrays = {name: array for name, array in arrays.items() if name != "about"}  # of an export
    if lacking := [name for name in nn.named_arrays(blank) if name not in arrays]:
        raise InputError(f"the starting weights lack {listing(lacking, 3)}")
    weights = edited(Trained(graph, blank, settings=settings), arrays)
    if isinstance(start, Weights) and _constants(start) != _constants(blank):
        raise InputError(
            "the starting weights have other heads, norms or scale than the settings say"
        )
    return nn.as_dtype(nn.map_arrays(dense, weights), np.float32)


def _constants(weights: Weights) -> str:
    return outline(nn.map_arrays(lambda _: np.empty(0), weights))


def _require_same_tokens(graph: Graph, other: Graph) -> None:
    if (graph.names, graph.sizes) != (other.names, other.sizes):
        raise InputError(
            f"'read_in.weight' of the starting model is for the variables {listing(other.names)} "
            f"with {listing(other.sizes)} states, not {listing(graph.names)} with "
            f"{listing(graph.sizes)}"
        )


def _embedded(built: Model, blank: Weights, settings: Settings) -> Weights:
    """A construction in the top left corners of a trained model's matrices.

    The scale of the scores moves into the queries, and the answer is magnified onto the straight
    part of softplus. A unit that the construction leaves unused keeps its random input and gets a
    zero output: with zeros on both sides, no gradient would ever reach it.
    """
    least = implied_settings(built)
    for name in "blocks", "heads", "norm":  # the two widths may be larger
        if (given := getattr(settings, name)) != least[name]:
            raise InputError(f"this construction needs {name}={least[name]}, not {given}")

    def corner(name: str, own: nn.Linear, like: nn.Linear, gain: float = 1) -> nn.Linear:
        (n_in, n_out), weight = own.weight.shape, np.zeros(like.weight.shape)
        if n_in > weight.shape[0] or n_out > weight.shape[1]:
            raise InputError(
                f"'{name}.weight' has shape {own.weight.shape}, which does not fit in "
                f"{weight.shape}; give width={least['width']} and hidden={least['hidden']}"
            )
        weight[:n_in, :n_out] = gain * dense(own.weight)
        bias = np.zeros(weight.shape[1])
        bias[:n_out] = 0 if own.bias is None else gain * own.bias
        return nn.Linear(weight, None if like.bias is None else bias)

    def random_where(unused: Array, own: nn.Linear, like: nn.Linear) -> nn.Linear:
        return replace(own, weight=np.where(unused, like.weight, own.weight))

    weights, blocks = built.weights, []
    for i, (own, like) in enumerate(zip(weights.blocks, blank.blocks, strict=True)):
        ours, theirs, at = own.attention, like.attention, f"blocks.{i}"
        gain = (weights.scale or 1) * np.sqrt(settings.width)
        query = corner(f"{at}.attention.query", ours.query, theirs.query, np.sqrt(gain))
        key = corner(f"{at}.attention.key", ours.key, theirs.key, np.sqrt(gain))
        out = corner(f"{at}.attention.out", ours.out, theirs.out)
        value = corner(f"{at}.attention.value", ours.value, theirs.value)
        heads = nn.MultiHead(
            query,
            random_where(~query.weight.any(axis=0), key, theirs.key),
            random_where(~out.weight.any(axis=1), value, theirs.value),
            out,
            theirs.n_heads,
            theirs.n_key_heads,
        )
        up = corner(f"{at}.feed_forward.up", own.feed_forward.up, like.feed_forward.up)
        down = corner(f"{at}.feed_forward.down", own.feed_forward.down, like.feed_forward.down)
        up = random_where(~down.weight.any(axis=1), up, like.feed_forward.up)
        feed = replace(like.feed_forward, up=up, down=down)
        blocks.append(replace(like, attention=heads, feed_forward=feed))
    read_in = corner("read_in", weights.read_in, blank.read_in)
    read_out = corner("read_out", weights.read_out, blank.read_out, READ_OUT_GAIN)
    whole = replace(blank, read_in=read_in, blocks=tuple(blocks), read_out=read_out)
    return nn.as_dtype(whole, np.float32)
