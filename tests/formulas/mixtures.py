"""A mixture of experts in which each token goes to its two best."""

import torch
import torch.nn.functional as F

from tests.formulas.formula import TOO_LARGE, Draw, Formula, fuse, silu_slope


def mixture_inputs(seed, dtype):
    draw = Draw(seed, dtype)
    scores = draw.raw(100, 6)
    # The router's scores are an input, and the best two stand clear of the rest, because a tie
    # made by rounding would let two right kernels choose different experts.
    scores += 0.1 * (scores >= scores.topk(2).values[:, 1:])
    up, down = draw.normal(6, 48, 72, std=48**-0.5), draw.normal(6, 72, 48, std=72**-0.5)
    return draw.normal(100, 48), draw.leaf(scores), up, down


def mixture_reference(x, scores, up, down):
    weights, chosen = F.softmax(scores, dim=-1).topk(2, dim=-1)
    weights = weights / weights.sum(-1, keepdim=True)
    y = torch.zeros_like(x)
    for expert in range(len(up)):
        tokens, slots = torch.where(chosen == expert)
        out = F.silu(x[tokens] @ up[expert]) @ down[expert]
        y = y.index_add(0, tokens, out * weights[tokens, slots, None])
    return y


def mixture_dense(x, scores, up, down):
    best, chosen = scores.topk(2, dim=-1)
    weights = torch.zeros_like(scores).scatter(1, chosen, best.softmax(-1))
    return ((F.silu(x @ up) @ down) * weights.T[..., None]).sum(0)


def mixture_body(
    x, scores, up, down, *, renormalise=True, capacity=None, coupled=True, add=True, weigh=True
):
    best, chosen = scores.topk(2, dim=-1)
    weights = scores.softmax(-1)
    if renormalise:
        weights = torch.zeros_like(scores).scatter(1, chosen, best.softmax(-1))
    y, saved = torch.zeros_like(x), []
    for expert in range(len(up)):
        tokens = torch.where(chosen == expert)[0][:capacity]
        z = x[tokens] @ up[expert]
        out = F.silu(z) @ down[expert]
        y[tokens] += out * weights[tokens, expert, None]
        saved.append((tokens, z, out))

    def backward(dy):
        dx, dweights, dup, ddown = map(torch.zeros_like, (x, scores, up, down))
        for expert, (tokens, z, out) in enumerate(saved):
            dweights[tokens, expert] = (dy[tokens] * out).sum(-1)
            dout = dy[tokens] * weights[tokens, expert, None]
            ddown[expert] = F.silu(z).T @ (dout if weigh else dy[tokens])
            dz = dout @ down[expert].T * silu_slope(z)
            dup[expert] = x[tokens].T @ dz
            dx[tokens] = dz @ up[expert].T + (dx[tokens] if add else 0)
        if coupled:
            dweights = dweights - (dweights * weights).sum(-1, keepdim=True)
        return dx, weights * dweights, dup, ddown

    return y, backward


MIXTURE = Formula(
    "mixture of experts",
    mixture_inputs,
    mixture_reference,
    {"eager": mixture_reference, "fused": fuse(mixture_body), "dense": mixture_dense},
    {
        "routing weights not renormalised": fuse(mixture_body, renormalise=False),
        "tokens past an expert's first block dropped": fuse(mixture_body, capacity=32),
        "term missing from the router's gradient": fuse(mixture_body, coupled=False),
        "token gradient overwritten by its other expert": fuse(mixture_body, add=False),
        "routing weight missing from an expert's gradient": fuse(mixture_body, weigh=False),
        TOO_LARGE: fuse(mixture_body, inflate=1),
    },
)
