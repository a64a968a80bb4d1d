"""Layer, RMS and group normalisation."""

import torch
import torch.nn.functional as F

from tests.formulas.formula import (
    STRIDES,
    TOO_LARGE,
    Draw,
    Formula,
    accumulate,
    fuse,
    sum_rows,
    tiles,
)


def layer_inputs(seed, dtype):
    draw = Draw(seed, dtype)
    return draw.normal(150, 320, mean=0.2), draw.gain(320), draw.normal(320, std=0.1), 1e-5


def layer_reference(x, weight, bias, eps):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def layer_eager(x, weight, bias, eps):
    centred = x - x.mean(-1, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps) * weight + bias


def layer_body(
    x, w, b, eps, *, ddof=0, padding=0, mean_term=True, all_rows=True, acc=torch.float32
):
    width = x.shape[-1]
    mean = sum_rows(x.T, 128)[:, None] / width
    # Each lane of padding loads zero, so it adds the squared mean unless it is masked.
    squares = sum_rows((x - mean).square().T, 128)[:, None] + padding * mean.square()
    rstd = torch.rsqrt(squares / (width - ddof) + eps)
    unit = (x - mean) * rstd

    def backward(dy):
        g = dy * w
        dx = g - unit * (g * unit).mean(-1, keepdim=True)
        if mean_term:
            dx = dx - g.mean(-1, keepdim=True)
        block = 16 if acc == torch.float32 else 1
        dw = sum_rows(dy * unit, block, partial=all_rows, acc=acc)
        return dx * rstd, dw, sum_rows(dy, block, acc=acc)

    return unit * w + b, backward


LAYER_NORM = Formula(
    "layer norm",
    layer_inputs,
    layer_reference,
    {"eager": layer_eager, "fused": fuse(layer_body), "library": layer_reference},
    {
        "variance over n-1": fuse(layer_body, ddof=1),
        "padding counted in the variance": fuse(layer_body, padding=64),
        "mean term missing from the backward pass": fuse(layer_body, mean_term=False),
        "gain gradient misses the last rows": fuse(layer_body, all_rows=False),
        "parameter gradients added in low precision (half only)": fuse(layer_body, low=True),
        TOO_LARGE: fuse(layer_body, inflate=1),
    },
)


def rms_inputs(seed, dtype):
    draw = Draw(seed, dtype)
    return draw.normal(100, 576), draw.gain(576), 1e-6


def rms_reference(x, weight, eps):
    wide = x.float()
    wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    return weight * wide.to(x.dtype)


def rms_eager(x, weight, eps):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * weight


def rms_library(x, weight, eps):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def rms_body(
    x, w, eps, *, partial=True, ddof=0, gain_in_dot=True, all_rows=True, acc=torch.float32
):
    block = 128 if acc == torch.float32 else 4
    squares = sum_rows(x.square().T, block, partial=partial, acc=acc)[:, None]
    rstd = torch.rsqrt(squares / (x.shape[-1] - ddof) + eps)
    unit = x * rstd

    def backward(dy):
        dot = ((dy * w if gain_in_dot else dy) * unit).mean(-1, keepdim=True)
        return (dy * w - unit * dot) * rstd, sum_rows(dy * unit, partial=all_rows)

    return unit * w, backward


RMS_NORM = Formula(
    "RMS norm",
    rms_inputs,
    rms_reference,
    {"eager": rms_eager, "fused": fuse(rms_body), "library": rms_library},
    {
        "last partial tile lost": fuse(rms_body, partial=False),
        "gain missing from the backward dot product": fuse(rms_body, gain_in_dot=False),
        "gain gradient misses the last rows": fuse(rms_body, all_rows=False),
        "squares added in low precision (half only)": fuse(rms_body, low=True),
        STRIDES: fuse(rms_body, strides=False),
        TOO_LARGE: fuse(rms_body, inflate=0),
    },
)


def group_inputs(seed, dtype):
    draw = Draw(seed, dtype)
    return draw.normal(12, 24, 9, 11, mean=0.2), draw.gain(24), draw.normal(24, std=0.1), 6, 1e-5


def group_reference(x, weight, bias, groups, eps):
    return F.group_norm(x, groups, weight, bias, eps)


def group_eager(x, weight, bias, groups, eps):
    rows = x.reshape(len(x), groups, -1)
    centred = rows - rows.mean(-1, keepdim=True)
    unit = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps)
    return unit.view_as(x) * weight[:, None, None] + bias[:, None, None]


def group_body(x, w, b, groups, eps, *, ddof=0, between=True, own_gain=True, add_samples=True):
    rows = x.reshape(len(x), groups, -1)
    count = rows.shape[-1]
    mean = rows.mean(-1, keepdim=True)
    # The tiles' moments are merged as in the parallel form of Welford's algorithm.
    squares = torch.zeros_like(mean)
    for columns in tiles(count, 64):
        part = rows[..., columns]
        centre = part.mean(-1, keepdim=True)
        squares += (part - centre).square().sum(-1, keepdim=True)
        if between:
            squares += part.shape[-1] * (centre - mean).square()
    rstd = torch.rsqrt(squares / (count - ddof) + eps)
    unit = (rows - mean) * rstd
    if not own_gain:
        w = w[:: len(w) // groups].repeat_interleave(len(w) // groups)

    def backward(dy):
        g = (dy * w[:, None, None]).view_as(rows)
        dx = (g - g.mean(-1, keepdim=True) - unit * (g * unit).mean(-1, keepdim=True)) * rstd
        dw, db = (dy * unit.view_as(x)).sum((2, 3)), dy.sum((2, 3))
        return dx.view_as(x), accumulate(dw), accumulate(db) if add_samples else db[-1]

    return unit.view_as(x) * w[:, None, None] + b[:, None, None], backward


GROUP_NORM = Formula(
    "group norm",
    group_inputs,
    group_reference,
    {"eager": group_eager, "fused": fuse(group_body), "library": group_reference},
    {
        "variance over n-1": fuse(group_body, ddof=1),
        "tile variances merged without their means": fuse(group_body, between=False),
        "one gain for a whole group": fuse(group_body, own_gain=False),
        "bias gradient overwritten by each sample": fuse(group_body, add_samples=False),
        TOO_LARGE: fuse(group_body, inflate=2),
    },
)


def residual_inputs(seed, dtype):
    draw = Draw(seed, dtype)
    return draw.normal(90, 384), draw.normal(90, 384, std=2.0), draw.gain(384), 1e-6


def residual_reference(x, residual, weight, eps):
    total = x.float() + residual.float()
    normed = total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + eps) * weight.float()
    return normed.to(x.dtype), total.to(x.dtype)


def residual_eager(x, residual, weight, eps):
    total = x + residual
    return rms_eager(total, weight, eps), total


def residual_library(x, residual, weight, eps):
    total = x + residual
    return rms_library(total, weight, eps), total


def residual_body(x, residual, w, eps, *, stale=False, through=True, **options):
    total = x + residual
    normed, pull = rms_body(total, w, eps, **options)

    def backward(dy, dtotal):
        dx, dw = pull(dy)
        if through:
            dx = dx + dtotal
        return dx, dx, dw

    return (normed, residual if stale else total), backward


RESIDUAL_RMS_NORM = Formula(
    "residual add and RMS norm",
    residual_inputs,
    residual_reference,
    {"eager": residual_eager, "fused": fuse(residual_body), "library": residual_library},
    {
        "residual not updated": fuse(residual_body, stale=True),
        "gradient of the second output dropped": fuse(residual_body, through=False),
        "mean square over n-1": fuse(residual_body, ddof=1),
        "gain gradient misses the last rows": fuse(residual_body, all_rows=False),
        TOO_LARGE: fuse(residual_body, inflate=1),
    },
)
