"""Matrix products and convolutions."""

import torch
import torch.nn.functional as F

from tests.formulas.formula import (
    STRIDES,
    TOO_LARGE,
    Draw,
    Formula,
    accumulate,
    fuse,
    silu_slope,
    sum_rows,
    tiles,
)


def product(a, b, tile=32, *, partial=True, acc=torch.float32):
    """Multiply matrices one tile of the inner dimension at a time."""
    steps = tiles(a.shape[-1], tile, partial=partial)
    return accumulate((a[..., k] @ b[..., k, :] for k in steps), acc)


def long_inputs(seed, dtype):
    draw = Draw(seed, dtype)
    return draw.normal(72, 2600), draw.normal(40, 2600, std=2600**-0.5), draw.normal(40, std=0.1)


def long_reference(x, weight, bias):
    return F.linear(x, weight, bias)


def long_eager(x, weight, bias):
    return x @ weight.T + bias


def long_body(x, w, b, *, splits=1, bias_once=True, all_rows=True, **options):
    parts = zip(x.chunk(splits, -1), w.chunk(splits, -1), strict=True)
    y = accumulate(product(left, right.T, **options) for left, right in parts)

    def backward(dy):
        return product(dy, w), product(dy.T, x, partial=all_rows), sum_rows(dy)

    return y + (b if bias_once else splits * b), backward


LONG_PRODUCT = Formula(
    "long matrix product with bias",
    long_inputs,
    long_reference,
    {
        "eager": long_eager,
        "fused": fuse(long_body),
        "split": fuse(long_body, splits=4),
        "library": long_reference,
    },
    {
        "last partial tile lost": fuse(long_body, partial=False),
        "bias added by every split": fuse(long_body, splits=4, bias_once=False),
        "weight gradient misses the last rows": fuse(long_body, all_rows=False),
        "accumulator in low precision (half only)": fuse(long_body, low=True),
        STRIDES: fuse(long_body, strides=False),
        TOO_LARGE: fuse(long_body, inflate=2),
    },
)


def grouped_inputs(seed, dtype):
    draw = Draw(seed, dtype)
    sizes = torch.tensor([9, 21, 33, 40, 57])[torch.randperm(5, generator=draw.generator)]
    return draw.normal(160, 136), draw.normal(5, 136, 56, std=136**-0.5), sizes


def grouped_reference(x, weights, sizes):
    return torch.cat([rows @ w for rows, w in zip(x.split(sizes.tolist()), weights, strict=True)])


def grouped_library(x, weights, sizes):
    padded = torch.nn.utils.rnn.pad_sequence(x.split(sizes.tolist()), batch_first=True)
    return torch.bmm(padded, weights)[torch.arange(padded.shape[1]) < sizes[:, None]]


def grouped_body(x, w, sizes, *, early=0, overrun=False, overwrite=False, partial=True):
    ends = sizes.cumsum(0).tolist()
    spans = list(zip([0, *ends[:-1]], ends, strict=True))
    y = x.new_zeros(len(x), w.shape[-1])
    for group, (start, end) in enumerate(spans):
        rows = slice(max(start - early, 0), end)
        y[rows] = product(x[rows], w[group], partial=partial)

    def backward(dy):
        dx, dw = torch.zeros_like(x), torch.zeros_like(w)
        for group, (start, end) in enumerate(spans):
            dx[start:end] = product(dy[start:end], w[group].T)
            for first in range(start, end, 32):
                rows = slice(first, first + 32 if overrun else min(first + 32, end))
                dw[group] = x[rows].T @ dy[rows] + (0 if overwrite else dw[group])
        return dx, dw

    return y, backward


GROUPED_PRODUCT = Formula(
    "grouped matrix product",
    grouped_inputs,
    grouped_reference,
    {"eager": grouped_reference, "fused": fuse(grouped_body), "library": grouped_library},
    {
        "group starts one row early": fuse(grouped_body, early=1),
        "weight gradient reads into the next group": fuse(grouped_body, overrun=True),
        "weight gradient overwritten by each tile": fuse(grouped_body, overwrite=True),
        "last partial tile lost": fuse(grouped_body, partial=False),
        TOO_LARGE: fuse(grouped_body, inflate=0),
    },
)


def causal_inputs(seed, dtype):
    draw = Draw(seed, dtype)
    return draw.normal(3, 40, 150), draw.normal(40, 4, std=0.5), draw.normal(40, std=0.1)


def causal_reference(x, weight, bias):
    channels, width = weight.shape
    z = F.conv1d(x, weight[:, None], bias, padding=width - 1, groups=channels)
    return F.silu(z[..., : x.shape[-1]])


def causal_eager(x, weight, bias):
    windows = F.pad(x, (weight.shape[1] - 1, 0)).unfold(-1, weight.shape[1], 1)
    z = (windows * weight[:, None]).sum(-1) + bias[:, None]
    return z * torch.sigmoid(z)


def causal_body(x, w, b, *, halo=True, back_halo=True, leak=False, rebias=True, whole=True):
    length, width = x.shape[-1], w.shape[1]
    within = torch.arange(length) % 64

    def delayed(lag):
        if leak:
            # Without a mask, a row's first steps read the end of the row before it in memory.
            return F.pad(x.flatten(), (lag, 0))[: x.numel()].view_as(x)
        past = F.pad(x, (lag, 0))[..., :length]
        return past if halo else past * (within >= lag)

    taps = [delayed(width - 1 - k) for k in range(width)]
    z = accumulate(tap * w[:, k, None] for k, tap in enumerate(taps))

    def backward(dy):
        dz = dy * silu_slope(z + b[:, None] if rebias else z, whole=whole)
        dx = torch.zeros_like(x)
        for lag in range(width):
            sent = dz if back_halo else dz * (within >= lag)
            dx[..., : length - lag] += sent[..., lag:] * w[:, width - 1 - lag, None]
        return dx, torch.stack([(dz * tap).sum((0, 2)) for tap in taps], 1), dz.sum((0, 2))

    return F.silu(z + b[:, None]), backward


CAUSAL_CONVOLUTION = Formula(
    "causal depthwise convolution with SiLU",
    causal_inputs,
    causal_reference,
    {"eager": causal_eager, "fused": fuse(causal_body), "library": causal_reference},
    {
        "history lost at a chunk's edge": fuse(causal_body, halo=False, back_halo=False),
        "gradient stops at a chunk's edge": fuse(causal_body, back_halo=False),
        "first steps read the previous row": fuse(causal_body, leak=True),
        "bias not added in the backward pass": fuse(causal_body, rebias=False),
        "term missing from the slope of SiLU": fuse(causal_body, whole=False),
        TOO_LARGE: fuse(causal_body, inflate=1),
    },
)


def image_inputs(seed, dtype):
    draw = Draw(seed, dtype)
    x, weight = draw.normal(3, 12, 14, 15), draw.normal(20, 12, 3, 3, std=108**-0.5)
    return x, weight, draw.normal(20, std=0.1)


def image_reference(x, weight, bias):
    return F.conv2d(x, weight, bias, padding=1)


def image_eager(x, weight, bias):
    windows = F.pad(x, (1, 1, 1, 1)).unfold(2, 3, 1).unfold(3, 3, 1)
    return torch.einsum("nchwij,ocij->nohw", windows, weight) + bias[:, None, None]


def image_body(x, w, b, *, border="constant", flip=True, all_rows=True, partial=True):
    def patches(image, mode):
        return F.unfold(F.pad(image, (1, 1, 1, 1), mode=mode), 3)

    columns = patches(x, border)
    y = product(w.flatten(1), columns, partial=partial) + b[:, None]

    def backward(dy):
        turned = (w.flip(2, 3) if flip else w).transpose(0, 1).flatten(1)
        dx = product(turned, patches(dy, "constant"))
        dw = product(dy.flatten(2), columns.mT, partial=all_rows).sum(0)
        return dx.view_as(x), dw.view_as(w), dy.sum((0, 2, 3))

    return y.unflatten(-1, x.shape[2:]), backward


IMAGE_CONVOLUTION = Formula(
    "2-D convolution",
    image_inputs,
    image_reference,
    {"eager": image_eager, "fused": fuse(image_body), "library": image_reference},
    {
        "border clamped instead of masked": fuse(image_body, border="replicate"),
        "filter not flipped in the backward pass": fuse(image_body, flip=False),
        "weight gradient misses the last pixels": fuse(image_body, all_rows=False),
        "last partial tile lost": fuse(image_body, partial=False),
        STRIDES: fuse(image_body, strides=False),
        TOO_LARGE: fuse(image_body, inflate=0),
    },
)
