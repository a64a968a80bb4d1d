"""A model as stages: each makes one hidden state from the one before."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from refbn import nn
from refbn.nn.attention import Attend
from refbn.nn.layer import Array
from refbn.nn.transformer import read_in
from refbn.pretrained import LanguageModel


@dataclass(frozen=True)
class Run:
    """What a port gave for one batch."""

    ids: Array  # (batch, length)
    states: Sequence[Array]


@dataclass(frozen=True, eq=False)
class Embeddings:
    name: str
    weights: nn.Transformer
    lm: LanguageModel
    is_source: bool
    block = None

    def inputs(self, run: Run, at: int) -> tuple[Array, ...]:
        is_shifted = self.lm.has_both_stacks and not self.is_source
        return (self.lm.shifted(run.ids) if is_shifted else run.ids,)

    def __call__(self, ids: Array) -> Array:
        return read_in(self.weights, ids, is_source=self.is_source)[0]


@dataclass(frozen=True, eq=False)
class OneBlock:
    name: str
    weights: nn.Stack  # the block, and the final norm if it is the last
    block: int  # among all of the model's
    causal: bool
    rotary: nn.Rotary | None
    memory_at: int | None  # the encoder's last state
    attention: Any = nn.attention
    gain: float = 1.0  # on the scale of the scores
    queries_ahead: int = 0  # of the keys, in rotary positions

    def inputs(self, run: Run, at: int) -> tuple[Array, ...]:
        return run.states[at - 1], *([] if self.memory_at is None else [run.states[self.memory_at]])

    def __call__(self, x: Array, memory: Array | None = None) -> Array:
        attend, cross = self._attend(x.shape[-2]), self._scaled
        return nn.stack(
            self.weights, x, memory, attend=attend, cross_attend=cross, gradients=False
        )[0]

    def _scaled(self, q: Array, k: Array, v: Array, causal: bool = False) -> Any:
        return self.attention(q, k, v, causal=causal, scale=self.gain / q.shape[-1] ** 0.5)

    def _attend(self, length: int) -> Attend:
        plain = partial(self._scaled, causal=self.causal)
        if self.rotary is None:
            return plain
        how = vars(self.rotary)
        turned = nn.with_rotary(plain, np.arange(length), **how)
        return lambda q, k, v: turned(nn.rotary(q, self.queries_ahead, **how)[0], k, v)


Stage: TypeAlias = Embeddings | OneBlock


def count_states(lm: LanguageModel) -> int:
    return sum(len(own.blocks) + 1 for own in (lm.weights.encoder, lm.weights.decoder) if own)


def stages(lm: LanguageModel) -> Iterator[Stage]:
    """In float64, made one at a time, so that a float32 model is never copied whole."""
    p, number = lm.weights, 0
    rotary = p.rotary or nn.Rotary() if p.positions == "rotary" else None
    for side, stack in {"encoder": p.encoder, "decoder": p.decoder}.items():
        if stack is None:
            continue
        whose = f"the {side}'s" if lm.has_both_stacks else "the"
        tables = replace(p, encoder=None, decoder=None, output=None, before_output=None)
        yield Embeddings(f"{whose} embeddings", _wide(tables), lm, side == "encoder")
        memory_at = len(p.encoder.blocks) if p.encoder and side == "decoder" else None
        for i, block in enumerate(stack.blocks):
            own = nn.Stack((block,), stack.norm if block is stack.blocks[-1] else None)
            name = f"block {number}" + f" ({whose} block {i})" * lm.has_both_stacks
            yield OneBlock(name, _wide(own), number, side == "decoder", rotary, memory_at)
            number += 1


def _wide(tree: Any) -> Any:
    return nn.map_arrays(partial(np.asarray, dtype=np.float64), tree)
