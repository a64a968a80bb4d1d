"""A linear layer with an activation and a norm, as in BERT's heads."""

from dataclasses import dataclass, replace

from refbn.nn.activations import activation
from refbn.nn.layer import Array, Output, layer
from refbn.nn.linear import Linear, linear
from refbn.nn.norms import Norm, normalise
from refbn.nn.tree import Summarised


@dataclass(frozen=True, eq=False, repr=False)
class Dense(Summarised):
    linear: Linear
    activation: str
    norm: Norm = None


@layer
def dense(p: Dense, x: Array) -> Output[tuple[Dense, Array]]:
    """y = norm(activation(x W + b)): what BERT puts before its output.  (..., in) -> (..., out)"""
    hidden, back_linear = linear(p.linear, x)
    active, back_activation = activation(p.activation)(hidden)
    y, back_norm = normalise(p.norm, active)

    def backward(dy: Array) -> tuple[Dense, Array]:
        d_norm, d_active = back_norm(dy)
        d_linear, dx = back_linear(back_activation(d_active))
        return replace(p, linear=d_linear, norm=d_norm), dx

    return y, backward
