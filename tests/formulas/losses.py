"""Losses over a vocabulary.

The vocabularies are small because the gradient of a mean loss is a probability divided by the
number of rows, which a large vocabulary would make subnormal in float16.
"""

import torch
import torch.nn.functional as F

from tests.formulas.formula import (
    TOO_LARGE,
    UNSCALED,
    Draw,
    Formula,
    accumulate,
    fuse,
    online_logsumexp,
    tiles,
)

IGNORE = -100


def draw_targets(draw, rows, classes):
    targets = torch.randint(classes, (rows,), generator=draw.generator)
    targets[torch.randperm(rows, generator=draw.generator)[: rows // 5]] = IGNORE
    return targets


def log_softmax(x):
    shifted = x - x.detach().amax(-1, keepdim=True)
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


def entropy_inputs(seed, dtype):
    draw = Draw(seed, dtype)
    return draw.normal(70, 83), draw_targets(draw, 70, 83)


def entropy_reference(logits, targets):
    return F.cross_entropy(logits, targets, ignore_index=IGNORE)


def entropy_eager(logits, targets, smoothing=0.0):
    kept = targets != IGNORE
    logp = log_softmax(logits[kept])
    losses = -logp.gather(1, targets[kept, None])[:, 0]
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * logp.mean(-1)
    return losses.mean()


def entropy_rows(logits, targets, smoothing, *, mask=True, others=False, smooth=True, **options):
    """Each row's loss and its gradient, which fused kernels compute in the same pass."""
    kept = (targets != IGNORE)[:, None]
    classes = logits.shape[-1]
    logp = logits - online_logsumexp(logits, 32, **options)
    hot = F.one_hot(targets.clamp(min=0), classes) * kept.float()
    spread = (1 - hot) / (classes - 1) if others else 1 / classes
    wanted = (1 - smoothing) * hot + smoothing * spread
    slope = logp.exp() - (wanted if smooth else hot)
    return -(wanted * logp * kept).sum(-1), slope * kept if mask else slope


def entropy_body(logits, targets, *, count_all=False, scaled=True, **options):
    count = len(targets) if count_all else (targets != IGNORE).sum()
    losses, slope = entropy_rows(logits, targets, 0.0, **options)
    return losses.sum() / count, lambda dy: (slope * (dy if scaled else 1) / count,)


def loss_kernel(body, **options):
    return fuse(body, loss=True, **options)


CROSS_ENTROPY = Formula(
    "cross-entropy",
    entropy_inputs,
    entropy_reference,
    {"eager": entropy_eager, "fused": loss_kernel(entropy_body), "library": entropy_reference},
    {
        "mean counts ignored targets": loss_kernel(entropy_body, count_all=True),
        "ignored rows get a gradient": loss_kernel(entropy_body, mask=False),
        "last partial tile lost": loss_kernel(entropy_body, partial=False),
        "running sum not rescaled": loss_kernel(entropy_body, rescale=False),
        UNSCALED: loss_kernel(entropy_body, scaled=False),
        TOO_LARGE: loss_kernel(entropy_body, inflate=0),
    },
)


def linear_inputs(seed, dtype):
    draw = Draw(seed, dtype)
    hidden, weight = draw.normal(100, 96), draw.normal(250, 96, std=96**-0.5)
    return hidden, weight, draw_targets(draw, 100, 250), 0.1


def linear_reference(hidden, weight, targets, smoothing):
    logits = (hidden @ weight.T).float()
    return F.cross_entropy(logits, targets, ignore_index=IGNORE, label_smoothing=smoothing)


def linear_eager(hidden, weight, targets, smoothing):
    return entropy_eager(hidden @ weight.T, targets, smoothing)


def linear_library(hidden, weight, targets, smoothing):
    # The operator's sum of the smoothing term over all rows overflows in float16.
    logits = F.linear(hidden, weight).float()
    return F.cross_entropy(logits, targets, ignore_index=IGNORE, label_smoothing=smoothing)


def linear_body(hidden, weight, targets, smoothing, *, local=False, all_rows=True, **options):
    kept = targets != IGNORE
    chunks = tiles(len(hidden), 32)
    loss, dh, dw = 0.0, torch.zeros_like(hidden), torch.zeros_like(weight)
    for rows in chunks:
        losses, slope = entropy_rows(hidden[rows] @ weight.T, targets[rows], smoothing, **options)
        count = kept[rows].sum().clamp(min=1) * len(chunks) if local else kept.sum()
        loss = loss + losses.sum() / count
        dh[rows] = slope @ weight / count
        if all_rows or rows != chunks[-1]:
            dw += slope.T @ hidden[rows] / count
    return loss, lambda dy: (dh * dy, dw * dy)


LINEAR_CROSS_ENTROPY = Formula(
    "linear and cross-entropy",
    linear_inputs,
    linear_reference,
    {"eager": linear_eager, "fused": loss_kernel(linear_body), "library": linear_library},
    {
        "mean of the chunks' means": loss_kernel(linear_body, local=True),
        "smoothing missing from the gradient": loss_kernel(linear_body, smooth=False),
        "smoothing spread over n-1 classes": loss_kernel(linear_body, others=True),
        "weight gradient misses the last chunk": loss_kernel(linear_body, all_rows=False),
        "ignored rows get a gradient": loss_kernel(linear_body, mask=False),
        TOO_LARGE: loss_kernel(linear_body, inflate=1),
    },
)


def kl_inputs(seed, dtype):
    draw = Draw(seed, dtype)
    teacher = 1.5 * draw.raw(66, 50)
    return draw.leaf(0.5 * teacher + draw.raw(66, 50)), teacher.to(dtype), 2.0


def kl_reference(student, teacher, temperature):
    logq = F.log_softmax(student / temperature, dim=-1)
    logp = F.log_softmax(teacher / temperature, dim=-1)
    return (logp.exp() * (logp - logq)).sum(-1).mean() * temperature**2


def kl_eager(student, teacher, temperature):
    logq, logp = log_softmax(student / temperature), log_softmax(teacher / temperature)
    return (logp.exp() * (logp - logq)).sum(-1).mean() * temperature**2


def kl_library(student, teacher, temperature):
    logq = F.log_softmax(student / temperature, dim=-1)
    logp = F.log_softmax(teacher / temperature, dim=-1)
    return F.kl_div(logq, logp, reduction="batchmean", log_target=True) * temperature**2


def kl_body(student, teacher, heat, *, swap=False, chain=True, floor=0.0, ddof=0, partial=True):
    logq = student / heat - online_logsumexp(student / heat, 32)
    logp = teacher / heat - online_logsumexp(teacher / heat, 32)
    p, q = logp.exp(), logq.exp()
    if floor:
        logq = (q + floor).log()
    terms = q * (logq - logp) if swap else p * (logp - logq)
    slope = terms - q * terms.sum(-1, keepdim=True) if swap else q - p
    scale = heat**2 / (len(student) - ddof)
    total = accumulate(terms[rows].sum() for rows in tiles(len(terms), 16, partial=partial))
    return total * scale, lambda dy: (slope * (dy * scale / (heat if chain else 1)),)


KL_DIVERGENCE = Formula(
    "KL distillation loss",
    kl_inputs,
    kl_reference,
    {"eager": kl_eager, "fused": loss_kernel(kl_body), "library": kl_library},
    {
        "divergence taken the other way": loss_kernel(kl_body, swap=True),
        "temperature missing from the backward pass": loss_kernel(kl_body, chain=False),
        "epsilon added inside one logarithm": loss_kernel(kl_body, floor=1e-5),
        "mean over n-1 rows": loss_kernel(kl_body, ddof=1),
        "loss misses the last rows": loss_kernel(kl_body, partial=False),
        TOO_LARGE: loss_kernel(kl_body, inflate=0),
    },
)
