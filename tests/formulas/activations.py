"""Softmax, gated and biased activations, and the rotary embedding."""

import math

import torch
import torch.nn.functional as F

from tests.formulas.formula import (
    STRIDES,
    TOO_LARGE,
    Draw,
    Formula,
    fuse,
    online_logsumexp,
    silu_slope,
    sum_rows,
)


def softmax_inputs(seed, dtype):
    return (Draw(seed, dtype).normal(120, 197, std=1.5),)


def softmax_reference(x):
    return F.softmax(x, dim=-1)


def softmax_eager(x):
    weights = (x - x.detach().amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def softmax_body(x, *, zero_padding=0, whole_dot=True, **options):
    y = (x - online_logsumexp(F.pad(x, (0, zero_padding)), 64, **options)).exp()

    def backward(dy):
        return (y * (dy - sum_rows((dy * y).T, 64, partial=whole_dot)[:, None]),)

    return y, backward


SOFTMAX = Formula(
    "softmax",
    softmax_inputs,
    softmax_reference,
    {"eager": softmax_eager, "fused": fuse(softmax_body), "library": softmax_reference},
    {
        "padding loaded as zero": fuse(softmax_body, zero_padding=59),
        "running sum not rescaled": fuse(softmax_body, rescale=False),
        "last partial tile lost": fuse(softmax_body, partial=False),
        "backward dot product misses the last tile": fuse(softmax_body, whole_dot=False),
        STRIDES: fuse(softmax_body, strides=False),
        TOO_LARGE: fuse(softmax_body, inflate=0),
    },
)


def swiglu_inputs(seed, dtype):
    draw = Draw(seed, dtype)
    return draw.normal(110, 344, std=1.5), draw.normal(110, 344)


def swiglu_reference(gate, up):
    return F.silu(gate) * up


def swiglu_eager(gate, up):
    return gate * torch.sigmoid(gate) * up


def swiglu_body(gate, up, *, beta=1.0, whole=True, clobber=False, unwritten=0):
    active = gate * (beta * gate).sigmoid()
    y = active * up
    y.view(-1)[y.numel() - unwritten :] = 0

    def backward(dy):
        dup = dy * active
        # Kernels write this gradient over `up` to save memory, which is safe only after the read.
        return dy * (dup if clobber else up) * silu_slope(beta * gate, whole=whole), dup

    return y, backward


SWIGLU = Formula(
    "SwiGLU",
    swiglu_inputs,
    swiglu_reference,
    {"eager": swiglu_eager, "fused": fuse(swiglu_body), "library": swiglu_reference},
    {
        "quick GELU for SiLU": fuse(swiglu_body, beta=1.702),
        "term missing from the slope of SiLU": fuse(swiglu_body, whole=False),
        "saved input overwritten before it is read": fuse(swiglu_body, clobber=True),
        "last element not written": fuse(swiglu_body, unwritten=1),
        STRIDES: fuse(swiglu_body, strides=False),
        TOO_LARGE: fuse(swiglu_body, inflate=1),
    },
)

ROOT = math.sqrt(2 / math.pi)
CUBIC = 0.044715


def gelu_inputs(seed, dtype):
    draw = Draw(seed, dtype)
    return draw.normal(140, 300), draw.normal(300, std=0.2)


def gelu_reference(x, bias):
    z = x + bias
    return 0.5 * z * (1.0 + torch.tanh(ROOT * (z + CUBIC * z**3)))


def gelu_library(x, bias):
    return F.gelu(x + bias, approximate="tanh")


def gelu_body(x, b, *, erf=False, power=3, rebias=True, all_rows=True, acc=torch.float32):
    def gate(z):
        # Half of one plus tanh(u) is the sigmoid of 2u, which needs a single exponential.
        return (2 * ROOT * z * (1 + CUBIC * z * z)).sigmoid()

    def backward(dy):
        z = x + b if rebias else x
        if erf:
            slope = torch.special.ndtr(z) + z * (-z * z / 2).exp() * ROOT / 2
        else:
            s = gate(z)
            slope = s + z * s * (1 - s) * 2 * ROOT * (1 + power * CUBIC * z * z)
        dx = dy * slope
        return dx, sum_rows(dx, 16 if acc == torch.float32 else 1, partial=all_rows, acc=acc)

    z = x + b
    return z * (torch.special.ndtr(z) if erf else gate(z)), backward


BIAS_GELU = Formula(
    "GELU with bias",
    gelu_inputs,
    gelu_reference,
    {"eager": gelu_reference, "fused": fuse(gelu_body), "library": gelu_library},
    {
        "erf form for the tanh form": fuse(gelu_body, erf=True),
        "factor of three missing from the slope": fuse(gelu_body, power=1),
        "bias not added in the backward pass": fuse(gelu_body, rebias=False),
        "bias gradient misses the last rows": fuse(gelu_body, all_rows=False),
        "bias gradient added in low precision (half only)": fuse(gelu_body, low=True),
        TOO_LARGE: fuse(gelu_body, inflate=1),
    },
)


def rotary_inputs(seed, dtype):
    frequencies = 10000.0 ** (-torch.arange(0, 48, 2, dtype=torch.float32) / 48)
    angles = torch.outer(torch.arange(75, dtype=torch.float32), frequencies).repeat(1, 2)
    return Draw(seed, dtype).normal(2, 3, 75, 48), angles.cos().to(dtype), angles.sin().to(dtype)


def rotary_reference(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


def rotary_complex(x, cos, sin):
    half = x.shape[-1] // 2
    wide = x.float()
    turn = torch.complex(cos[:, :half].float(), sin[:, :half].float())
    turned = torch.complex(wide[..., :half], wide[..., half:]) * turn
    return torch.cat((turned.real, turned.imag), dim=-1).to(x.dtype)


def rotary_body(x, cos, sin, *, interleave=False, inverse=True, position=lambda t: t):
    half = x.shape[-1] // 2
    at = position(torch.arange(len(cos)))
    cos, sin = cos[at, :half], sin[at, :half]
    left, right = slice(0, half), slice(half, None)
    if interleave:
        left, right = slice(0, None, 2), slice(1, None, 2)

    def rotate(v, sin):
        out = torch.empty_like(v)
        out[..., left] = v[..., left] * cos - v[..., right] * sin
        out[..., right] = v[..., right] * cos + v[..., left] * sin
        return out

    return rotate(x, sin), lambda dy: (rotate(dy, -sin if inverse else sin),)


ROTARY = Formula(
    "rotary embedding",
    rotary_inputs,
    rotary_reference,
    {"eager": rotary_reference, "fused": fuse(rotary_body), "complex": rotary_complex},
    {
        "neighbours paired instead of halves": fuse(rotary_body, interleave=True),
        "backward pass rotates the same way": fuse(rotary_body, inverse=False),
        "positions off by one": fuse(rotary_body, position=lambda t: (t - 1).clamp(min=0)),
        "positions restart in each block": fuse(rotary_body, position=lambda t: t % 64),
        STRIDES: fuse(rotary_body, strides=False),
        TOO_LARGE: fuse(rotary_body, inflate=0),
    },
)
