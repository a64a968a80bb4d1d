"""Recurrences along the last axis."""

import torch
import torch.nn.functional as F

from tests.formulas.formula import STRIDES, TOO_LARGE, Draw, Formula, fuse, tiles


def delay(x, steps=1, fill=0.0):
    return F.pad(x, (steps, 0), value=fill)[..., : x.shape[-1]]


def gated_inputs(seed, dtype):
    draw = Draw(seed, dtype)
    return draw.leaf((draw.raw(2, 40, 100) + 2).sigmoid()), draw.normal(2, 40, 100)


def gated_reference(a, b):
    state = torch.zeros_like(b[..., 0])
    states = []
    for gate, term in zip(a.unbind(-1), b.unbind(-1), strict=True):
        state = gate * state + term
        states.append(state)
    return torch.stack(states, dim=-1)


def doubling_scan(a, b):
    """Return the running products of the gates and the states, in logarithmic depth."""
    step = 1
    while step < a.shape[-1]:
        a, b = a * delay(a, step, 1.0), a * delay(b, step) + b
        step *= 2
    return a, b


def gated_parallel(a, b):
    return doubling_scan(a.float(), b.float())[1].to(b.dtype)


def chunked_scan(a, b, *, carry=True, decay_carry=True):
    states, state = torch.empty_like(b), torch.zeros_like(b[..., :1])
    for steps in tiles(b.shape[-1], 32):
        decay, local = doubling_scan(a[..., steps], b[..., steps])
        states[..., steps] = local + decay * state
        if carry:
            state = (states[..., steps] if decay_carry else local)[..., -1:]
    return states


def gated_body(a, b, *, back_carry=True, next_gate=True, previous_state=True, **options):
    states = chunked_scan(a, b, **options)

    def backward(dy):
        gates = delay(a.flip(-1)) if next_gate else a.flip(-1)
        db = chunked_scan(gates, dy.flip(-1), carry=back_carry).flip(-1)
        return db * (delay(states) if previous_state else states), db

    return states, backward


GATED_SCAN = Formula(
    "gated linear scan",
    gated_inputs,
    gated_reference,
    {"eager": gated_reference, "fused": fuse(gated_body), "parallel": gated_parallel},
    {
        "state reset at a chunk's edge": fuse(gated_body, carry=False),
        "state carried over one chunk only": fuse(gated_body, decay_carry=False),
        "gradient stops at a chunk's edge": fuse(gated_body, back_carry=False),
        "backward gates off by one": fuse(gated_body, next_gate=False),
        "gate gradient uses the new state": fuse(gated_body, previous_state=False),
        TOO_LARGE: fuse(gated_body, inflate=0),
    },
)


def cumulative_inputs(seed, dtype):
    return (Draw(seed, dtype).normal(64, 300),)


def cumulative_reference(x):
    return torch.cumsum(x, dim=-1)


def cumulative_eager(x):
    return x @ x.new_ones(x.shape[-1], x.shape[-1]).triu()


def chunked_sum(x, *, carry=True, add_carry=True, partial=True, acc=torch.float32):
    sums, total = torch.zeros_like(x), torch.zeros_like(x[..., :1])
    for steps in tiles(x.shape[-1], 64 if acc == torch.float32 else 1, partial=partial):
        local = x[..., steps].cumsum(-1)
        sums[..., steps] = local + total
        if carry:
            total = (local[..., -1:] + (total if add_carry else 0)).to(acc).float()
    return sums


def cumulative_body(x, *, inclusive=True, back_carry=True, **options):
    def backward(dy):
        dx = chunked_sum(dy.flip(-1), carry=back_carry).flip(-1)
        return (dx if inclusive else dx - dy,)

    return chunked_sum(x, **options), backward


CUMULATIVE_SUM = Formula(
    "cumulative sum",
    cumulative_inputs,
    cumulative_reference,
    {"eager": cumulative_eager, "fused": fuse(cumulative_body), "library": cumulative_reference},
    {
        "carry holds the last chunk only": fuse(cumulative_body, add_carry=False),
        "last partial tile lost": fuse(cumulative_body, partial=False),
        "backward scan leaves out its own step": fuse(cumulative_body, inclusive=False),
        "gradient stops at a chunk's edge": fuse(cumulative_body, back_carry=False),
        "accumulator in low precision (half only)": fuse(cumulative_body, low=True),
        STRIDES: fuse(cumulative_body, strides=False),
        TOO_LARGE: fuse(cumulative_body, inflate=0),
    },
)
