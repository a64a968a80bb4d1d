"""Models of the mistakes that ports make. Each is a stage with one thing changed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from refbn import nn
from refbn.nn.activations import ACTIVATIONS
from refbn.oracle.ports.stages import Embeddings, OneBlock, Stage

EPSILONS = (1e-5, 1e-6, 1e-12, 1e-8, 1e-4, 1e-3)
BASES = (1e3, 1e4, 5e4, 1e5, 5e5, 1e6)
BLOCK_NORMS = ("attention_norm", "cross_norm", "feed_forward_norm")
SPELLED = {"gelu": "the exact GELU", "gelu_tanh": "the tanh GELU"}


class Mistake(NamedTuple):
    name: str
    detail: str  # ends the sentence "The port's numbers are those of ..."
    stage: Stage


def subtle(stage: Stage) -> Iterator[Mistake]:
    """Those that can be smaller than the worst that rounding may do."""
    for epsilon in EPSILONS[:3]:
        yield from _with_epsilon(stage, epsilon)
    if isinstance(stage, OneBlock):
        yield from _with_activation(stage, *SPELLED)


def gross(stage: Stage) -> Iterator[Mistake]:
    for epsilon in EPSILONS[3:]:
        yield from _with_epsilon(stage, epsilon)
    for epsilon in EPSILONS[:3] if isinstance(stage, OneBlock) else ():
        for field in *BLOCK_NORMS, "norm":
            yield from _with_epsilon(stage, epsilon, field)
    yield from _in_a_block(stage) if isinstance(stage, OneBlock) else _in_the_embeddings(stage)


def with_gain(stage: OneBlock, gain: float) -> Mistake:
    detail = f"attention scores that are {gain:.4g} times what they should be"
    return Mistake("scale", detail, replace(stage, gain=gain))


def _in_a_block(stage: OneBlock) -> Iterator[Mistake]:
    heads = stage.weights.blocks[0].attention
    width = heads.query.weight.shape[1] // heads.n_heads
    yield from _with_activation(stage, *sorted(ACTIVATIONS.keys() - SPELLED.keys()))
    for gain in width**0.5, width**-0.5, heads.n_heads**-0.5:
        yield with_gain(stage, gain)
    detail = "attention without its causal mask" if stage.causal else "attention with a causal mask"
    yield Mistake("causal mask", detail, replace(stage, causal=not stage.causal))
    if stage.weights.norm:
        bare = replace(stage, weights=replace(stage.weights, norm=None))
        yield Mistake("final norm", "the last block before the final norm", bare)
    if 1 < (n_key_heads := heads.n_key_heads or heads.n_heads) < heads.n_heads:

        def tiled(p: nn.Linear) -> nn.Linear:
            return nn.map_arrays(lambda a: np.tile(a, heads.n_heads // n_key_heads), p)

        wrong = replace(heads, key=tiled(heads.key), value=tiled(heads.value), n_key_heads=None)
        detail = "key heads that are tiled (0, 1, 0, 1), where they should repeat (0, 0, 1, 1)"
        yield Mistake("grouping of heads", detail, _with_block(stage, attention=wrong))
    if (rotary := stage.rotary) is None:
        return
    other = replace(stage, rotary=replace(rotary, interleaved=not rotary.interleaved))
    pairs = "(i, i + K/2)" if rotary.interleaved else "(2i, 2i + 1)"
    yield Mistake("rotary layout", f"rotary positions that turn the pairs {pairs}", other)
    yield Mistake("no positions", "a block without rotary positions", replace(stage, rotary=None))
    for base in sorted(set(BASES) - {rotary.base}):
        detail = f"a rotary base of {base:,.0f}, where the model has {rotary.base:,.0f}"
        yield Mistake("rotary base", detail, replace(stage, rotary=replace(rotary, base=base)))
    if rotary.slowdown:
        plain = replace(stage, rotary=replace(rotary, slowdown=None))
        yield Mistake("rotary scaling", "rotary positions without rope_scaling", plain)
    for ahead in 1, -1:
        detail = f"queries whose positions are off by {ahead:+} against the keys'"
        yield Mistake("position offset", detail, replace(stage, queries_ahead=ahead))


def _in_the_embeddings(stage: Embeddings) -> Iterator[Mistake]:
    p = stage.weights

    def changed(**fields: Any) -> Embeddings:
        return replace(stage, weights=replace(p, **fields))

    own, root = p.position_offset or 0, p.embedding.shape[1] ** 0.5
    scale = root if p.embedding_scale == 1 else 1.0
    detail = f"token embeddings times {scale:.4g}, where the model has {p.embedding_scale:.4g}"
    yield Mistake("embedding scale", detail, changed(embedding_scale=scale))
    if p.segment_table is not None:
        yield Mistake("segments", "embeddings without a segment's", changed(segment_table=None))
    if p.position_table is not None:
        bare = changed(positions="none", position_table=None, source_position_table=None)
        yield Mistake("no positions", "embeddings without positions", bare)
        for offset in sorted(set(range(own + 3)) - {own}):
            detail = f"positions that start at row {offset} of their table, and not at row {own}"
            yield Mistake("position offset", detail, changed(position_offset=offset))


def _with_activation(stage: OneBlock, *names: str) -> Iterator[Mistake]:
    own = (feed := stage.weights.blocks[0].feed_forward).activation
    for name in names:
        kind = "kind of GELU" if name in SPELLED and own in SPELLED else "activation"
        detail = f"{SPELLED.get(name, name)}, where the model has {SPELLED.get(own, own)}"
        if name != own:
            other = replace(feed, activation=name)
            yield Mistake(kind, detail, _with_block(stage, feed_forward=other))


def _with_epsilon(stage: Stage, epsilon: float, only: str | None = None) -> Iterator[Mistake]:
    """In every norm of the stage, or in one."""
    before: set[float] = set()

    def change(holder: Any, *fields: str) -> Any:
        norms = {f: getattr(holder, f) for f in fields if only in (None, f) and getattr(holder, f)}
        before.update(norm.epsilon for norm in norms.values())
        return replace(holder, **{f: replace(n, epsilon=epsilon) for f, n in norms.items()})

    if isinstance(stage, OneBlock):
        blocks = (change(stage.weights.blocks[0], *BLOCK_NORMS),)
        weights = change(replace(stage.weights, blocks=blocks), "norm")
    else:
        weights = change(stage.weights, "embedding_norm", "source_embedding_norm")
    if before - {epsilon}:
        which = {None: "norms", "norm": "a final norm"}.get(only, f"its {only}")
        detail = f"{which} with an epsilon of {epsilon:g}, where the model has {max(before):g}"
        yield Mistake("epsilon", detail, replace(stage, weights=weights))


def _with_block(stage: OneBlock, **fields: Any) -> OneBlock:
    block = replace(stage.weights.blocks[0], **fields)
    return replace(stage, weights=replace(stage.weights, blocks=(block,)))
