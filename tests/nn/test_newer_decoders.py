"""What Mistral, Qwen and Gemma add. The peer tests hold these to transformers."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings

import refbn
from refbn import InputError, nn
from tests.strategies import seeds

TOKENS = np.array([[1, 4, 2, 2, 0, 3, 1], [3, 3, 0, 1, 4, 2, 0]])


def gemma_like(seed):
    rng = np.random.default_rng(seed)
    p = nn.init_transformer(
        5, 8, 2, 2, n_key_heads=1, positions="rotary", activation="silu", rng=rng
    )

    def norm(width):
        return nn.RMSNorm(rng.normal(0, 0.3, width), 0.1, offset=1.0)

    blocks = tuple(
        replace(
            b,
            attention=replace(b.attention, query_norm=norm(4), key_norm=norm(4), out_norm=norm(8)),
            feed_forward=replace(b.feed_forward, out_norm=norm(8)),
        )
        for b in p.decoder.blocks
    )
    local = nn.AttentionSettings(window=3, scale=0.7, softcap=1.5, rotary=nn.Rotary(base=3.0))
    own = {"attention_settings": (local, nn.AttentionSettings(window=2)), "logit_softcap": 2.0}
    return replace(p, decoder=replace(p.decoder, blocks=blocks), **own)


@settings(max_examples=8)
@given(seeds)
def test_gradients_and_the_cache(seed):
    p, positions = gemma_like(seed), TOKENS.cumsum(axis=1)
    nn.check_gradients(lambda p: nn.transformer(p, TOKENS, positions=positions), p, entries=2)
    decoder = nn.CachedDecoder(p)
    cached = np.hstack([decoder.step(part) for part in np.split(TOKENS, [4, 5], axis=1)])
    assert cached == pytest.approx(nn.transformer(p, TOKENS)[0])


def test_windows_reach_as_far_as_they_add_up_to_and_rotary_positions_are_relative():
    p = gemma_like(0)
    logits, _ = nn.transformer(p, TOKENS)
    changed, _ = nn.transformer(p, np.where(np.arange(7) == 0, 2, TOKENS))
    assert (abs(changed - logits).max(axis=(0, 2)) > 0).tolist() == [True] * 4 + [False] * 3
    assert abs(logits).max() < 2
    assert nn.transformer(p, TOKENS, positions=np.arange(7) + 50)[0] == pytest.approx(logits)
    assert nn.transformer(p, TOKENS, positions=np.arange(7) * 2)[0] != pytest.approx(logits)


def test_settings_that_do_not_fit_are_refused():
    p = gemma_like(0)
    for change, message in [
        ({"attention_settings": p.attention_settings[:1]}, "do not fit 2 blocks"),
        ({"positions": "none"}, "rotary settings"),
        ({"logit_softcap": 0}, "logit_softcap"),
        ({"attention_settings": (nn.AttentionSettings(window=0),) * 2}, "window"),
    ]:
        with pytest.raises(InputError, match=message):
            nn.transformer(replace(p, **change), TOKENS)
    with pytest.raises(InputError, match="no norm inside a sublayer"):
        replace(refbn.load_model("chain").weights, blocks=p.decoder.blocks)
