"""Llama (Touvron et al.): a decoder with RMS norms, rotary positions, grouped heads and a gate."""

import numpy as np

from refbn import nn
from refbn.errors import InputError, listing
from refbn.nn.positions import angles
from refbn.pretrained.config import Config, Head
from refbn.pretrained.tensors import Tensors, require_heads

PREFIX = "model"
HEADS = {
    "ForCausalLM": Head.VOCABULARY,
    "Model": Head.NONE,
    "ForSequenceClassification": Head.SEQUENCE,
    "ForTokenClassification": Head.TOKEN,
}
UNNEEDED = r".*rotary_emb\.inv_freq"


def build(c: Config, t: Tensors, head: str) -> tuple[nn.Transformer, int]:
    width, n_heads = c.count("hidden_size", 4096), c.count("num_attention_heads", 32)
    n_key_heads = c.count("num_key_value_heads", n_heads)
    per_head = c.count("head_dim", width // n_heads)
    hidden, size = c.count("intermediate_size", 11008), c.count("vocab_size", 32000)
    length, rotary = c.count("max_position_embeddings", 2048), _rotary(c, per_head)
    activation = c.activation("hidden_act", "silu")
    require_heads(n_heads, n_key_heads)

    def norm(name: str) -> nn.RMSNorm:
        return nn.RMSNorm(t.take(f"{name}.weight", width), c.number("rms_norm_eps", 1e-6))

    def read_block(i: int) -> nn.Block:
        at, bias = f"layers.{i}.self_attn", c.flag("attention_bias", False)
        q = t.linear(f"{at}.q_proj", width, n_heads * per_head, bias)
        k, v = (t.linear(f"{at}.{x}_proj", width, n_key_heads * per_head, bias) for x in "kv")
        out = t.linear(f"{at}.o_proj", n_heads * per_head, width, bias)
        at, bias = f"layers.{i}.mlp", c.flag("mlp_bias", False)
        up, gate = (t.linear(f"{at}.{x}_proj", width, hidden, bias) for x in ("up", "gate"))
        return nn.Block(
            nn.MultiHead(q, k, v, out, n_heads, n_key_heads),
            nn.FeedForward(up, t.linear(f"{at}.down_proj", hidden, width, bias), activation, gate),
            norm(f"layers.{i}.input_layernorm"),
            norm(f"layers.{i}.post_attention_layernorm"),
        )

    is_tied, output = c.flag("tie_word_embeddings", False), None
    embedding = t.tied(["embed_tokens.weight", *["lm_head.weight"] * is_tied], size, width)
    decoder = nn.Stack(
        tuple(map(read_block, range(c.count("num_hidden_layers", 32)))), norm("norm")
    )
    if head == Head.VOCABULARY and not is_tied:
        output = t.linear("lm_head", width, size, bias=False)
    elif labels := c.labels(head):
        output = t.linear("score", width, len(labels), bias=head == Head.TOKEN)
    return nn.Transformer(
        embedding, decoder, output=output, positions="rotary", rotary=rotary
    ), length


def _rotary(c: Config, width: int) -> nn.Rotary:
    c.one_of("rope_interleaved", False)
    given = c.get("rope_scaling") or c.get("rope_parameters") or {}
    if not isinstance(given, dict) or width % 2:
        raise InputError("rotary positions need an even head_dim, and rope_scaling as an object")
    rope = Config(given)
    base = rope.number("rope_theta", c.get("rope_theta", 10_000), least=1)
    rope.one_of("partial_rotary_factor", 1)
    key = "rope_type" if "rope_type" in rope.values else "type"
    kind = rope.one_of(key, "default", "linear", "dynamic", "llama3")
    slowdown = np.full(width // 2, 1 if kind == "default" else rope.number("factor", None, least=1))
    if kind == "llama3":  # pairs that turn often within the first context keep their speed
        first = rope.count("original_max_position_embeddings", c.get("max_position_embeddings"))
        low, high = rope.number("low_freq_factor", None), rope.number("high_freq_factor", None)
        kept = np.interp(angles(first, width, base) / (2 * np.pi), [low, high], [0, 1])
        slowdown = 1 / (kept + (1 - kept) / slowdown)
    if unread := rope.unread("type|original_max_position_embeddings"):
        raise InputError(f"in rope_scaling, {listing(unread)} is not implemented")
    is_plain = kind in ("default", "dynamic")  # the second differs only past the model's length
    return nn.Rotary(base, False, None if is_plain else tuple(slowdown.tolist()))
