"""The trained model's loss in PyTorch, with autograd. It takes rows merged or one by one."""

import numpy as np
import torch
from torch.nn import functional

from refbn import nn
from refbn.emulation.prompt import encode


def as_tensors(weights):
    return {n: torch.tensor(a, requires_grad=True) for n, a in nn.named_arrays(weights).items()}


def as_batch(graph, episodes, dtype, merged):
    """(prompt, what is added to the scores, truth)"""
    rows, copies = episodes.rows, episodes.copies
    if not merged:
        rows = np.array(
            [np.repeat(r, c.astype(int), axis=0) for r, c in zip(rows, copies, strict=True)]
        )
        copies = np.ones(rows.shape[:2])
    prompt = encode(graph, rows, episodes.queries, episodes.target)
    n, q = rows.shape[1], episodes.queries.shape[1]
    seen = torch.eye(n + q, dtype=torch.bool) | (torch.arange(n + q) < n)
    logs = functional.pad(torch.tensor(copies).log(), (0, q))[:, None, None] if merged else 0.0
    parts = torch.tensor(prompt), torch.where(seen, logs, -torch.inf)
    return [part.to(dtype) for part in (*parts, torch.tensor(episodes.truth))]


def tv_loss(p, weights, prompt, bias, truth, short=True):
    """If short, the last block is computed for the queries alone, as in refbn."""

    def linear(name, x):
        return x @ p[f"{name}.weight"] + p.get(f"{name}.bias", 0)

    x, n_queries = linear("read_in", prompt), truth.shape[1]
    for i, block in enumerate(weights.blocks):
        kept = slice(-n_queries if short and block is weights.blocks[-1] else 0, None)
        at, epsilon = f"blocks.{i}", block.attention_norm.epsilon
        h = functional.rms_norm(x, x.shape[-1:], p[f"{at}.attention_norm.gain"], epsilon)
        q, k, v = (
            linear(f"{at}.attention.{name}", source)[:, None]
            for name, source in (("query", h[:, kept]), ("key", h), ("value", h))
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, attn_mask=bias[..., kept, :])
        x = x[:, kept] + linear(f"{at}.attention.out", mixed[:, 0])
        h = functional.rms_norm(x, x.shape[-1:], p[f"{at}.feed_forward_norm.gain"], epsilon)
        x = x + linear(f"{at}.feed_forward.down", linear(f"{at}.feed_forward.up", h).relu())
    answers = functional.softplus(linear("read_out", x[:, -n_queries:]), threshold=50)
    return (answers / answers.sum(-1, keepdim=True) - truth).abs().sum(-1).mean() / 2
