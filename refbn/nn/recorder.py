"""The one way to look inside a forward pass."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from refbn.nn.attention import Attend
from refbn.nn.layer import Array, Output


@dataclass(frozen=True, eq=False)
class AttentionCall:
    attend: Attend
    q: Array  # (..., H, T, K)
    k: Array  # (..., H, S, K)

    def weights(self) -> Array:
        """Attention returns weights @ v, so v = I gives the weights, whatever masks, biases and
        positions `attend` applies.  -> (..., H, T, S)"""
        n_keys = self.k.shape[-2]
        v = np.broadcast_to(np.eye(n_keys, dtype=self.k.dtype), (*self.k.shape[:-1], n_keys))
        return self.attend(self.q, self.k, v)[0]


@dataclass(frozen=True, eq=False, repr=False)
class Recorder:
    """Keeps the activations of a forward pass, when it is given to `stack` or `transformer`.

    The recorder finds attention weights by calling `attend` again, with the identity for values. So
    it serves any variant of attention, but not an `attend` that has a state or a dropout, or whose
    own arrays you change in the meantime.

    Attributes:
        streams: The stream before each block of a stack and after its last, in the order that they
            were computed. Each is (..., T, D). The last comes before the final norm.
        calls: For each self-attention, its `attend`, `q` and `k`. Its `weights()` gives the weights
            of that call alone.
        cross_calls: The same for each cross-attention.

    >>> import numpy as np
    >>> from refbn import nn
    >>> recorder = nn.Recorder()
    >>> y, _ = nn.stack(nn.init_stack(8, 2, n_heads=4, rng=0), np.ones((5, 8)), recorder=recorder)
    >>> len(recorder.streams), recorder.attention[0].shape
    (3, (4, 5, 5))
    """

    streams: list[Array] = field(default_factory=list, init=False)
    calls: list[AttentionCall] = field(default_factory=list, init=False)
    cross_calls: list[AttentionCall] = field(default_factory=list, init=False)

    @property
    def attention(self) -> list[Array]:
        """A list of the weights of each self-attention, each of shape (..., H, T, S)."""
        return [call.weights() for call in self.calls]

    @property
    def cross_attention(self) -> list[Array]:
        """A list of the weights of each cross-attention, each of shape (..., H, T, S)."""
        return [call.weights() for call in self.cross_calls]

    def watch(self, attend: Attend, *, cross: bool = False) -> Attend:
        """Wrap `attend` so that its calls are recorded, as cross-attention if `cross` is True."""

        def recorded(q: Array, k: Array, v: Array) -> Output[tuple[Array, ...]]:
            (self.cross_calls if cross else self.calls).append(AttentionCall(attend, q, k))
            return attend(q, k, v)

        return recorded
