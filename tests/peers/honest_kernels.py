"""Other people's attention kernels, each with the settings that state what it supports."""

import jax
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from refbn import oracle
from tests.half_kernels.catalogue import build
from tests.oracle.kernels import tiled, to_bfloat16


def torch_kernel(backend):
    def kernel(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
        if backend == SDPBackend.FLASH_ATTENTION and attn_mask is not None:
            attn_mask = attn_mask.detach()  # it takes a bias, but has no gradient for one
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(
                q, k, v, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
            )

    return oracle.from_torch(kernel)


def eager(q, k, v, mask=None, causal=False, scale=None, softcap=None):
    """As model code has it, with every array in the inputs' dtype."""
    s = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    s = s if softcap is None else torch.tanh(s / softcap) * softcap
    seen = torch.ones(s.shape[-2:], dtype=torch.bool)
    seen = (seen.tril() if causal else seen) & (True if mask is None else mask)
    return s.masked_fill(~seen, -torch.inf).softmax(-1) @ v


def honest_check(name, dtype, **run):
    kernel, settings = honest_kernel(name, dtype)
    check = oracle.check_paged_attention if name == "paged" else oracle.check_attention
    return check(kernel, dtype=dtype, **settings, **run)


def honest_kernel(name, dtype):
    """(function, settings)"""
    if name == "torch eager":
        return oracle.from_torch(eager), {"empty_rows": "unsupported", "max_score": 20_000}
    if name == "paged":
        return build("paged", dtype), {"grouped": True, "open_window": -1}
    if name == "torch math":
        return torch_kernel(SDPBackend.MATH), {"preset": "torch"}
    if name == "torch flash":
        limits = {"same_widths": True, "contiguous": True, "mask_axes": 4}
        return torch_kernel(SDPBackend.FLASH_ATTENTION), {"preset": "torch", **limits}
    if name == "jax":  # not under jit, which would compile again for each scale and window
        kernel = oracle.from_jax(jax.nn.dot_product_attention)
        return kernel, {"preset": "jax", "accumulator": "float32"}  # its softmax is always float32
    return tiled(store=to_bfloat16 if dtype == "bfloat16" else None), {"grouped": True}


NAMES = ("torch math", "torch flash", "torch eager", "jax", "tiled", "paged")
