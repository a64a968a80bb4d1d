import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from refbn import InputError, nn
from tests.nn.generators import blocks, check_layer, maybe, normals, norms
from tests.strategies import seeds

VOCABULARY = 3


@st.composite
def cases(draw):
    """(model, tokens (2, 5), the source's keywords)"""
    rng, encoder_blocks = np.random.default_rng(draw(seeds)), draw(st.integers(0, 2))
    n_heads, n_key_heads = draw(st.sampled_from([(1, None), (2, None), (2, 1)]))
    p = nn.init_transformer(
        VOCABULARY,
        4,
        draw(st.integers(1, 2)),
        n_heads,
        n_key_heads=n_key_heads,
        hidden=3,
        encoder_blocks=encoder_blocks,
        source_vocabulary=draw(maybe(st.just(5))) if encoder_blocks else None,
        tied=draw(st.booleans()),
        positions=draw(st.sampled_from(["sinusoidal", "learned", "rotary", "none"])),
        max_length=12,
        norm=draw(st.sampled_from(["layer", "rms", None])),
        norm_first=draw(st.booleans()),
        rng=rng,
    )
    p = nn.map_arrays(lambda array: array + 0.2 * rng.normal(size=array.shape), p)
    source = {"source": rng.integers(VOCABULARY, size=(2, 4))} if encoder_blocks else {}
    if source and draw(st.booleans()):
        source["source_valid"] = np.arange(4) < np.array([[4], [2]])
    return p, rng.integers(VOCABULARY, size=(2, 5)), source


@pytest.mark.slow
@settings(max_examples=25)
@given(cases(), st.sampled_from([0, 0.2]))
def test_gradients_of_the_whole_model(case, rate):
    p, tokens, source = case
    check_layer(
        lambda p: nn.transformer(p, tokens, drop=nn.dropper(rate, rng=0), **source), p, entries=1
    )


@pytest.mark.slow
@settings(max_examples=10)
@given(st.data(), maybe(norms(3)), normals(2, 4, 3), normals(2, 5, 2))
def test_gradients_of_stacks_reach_their_inputs(data, norm, x, memory):
    valid, memory_valid = np.arange(4) < np.array([[4], [2]]), np.arange(5) < np.array([[0], [3]])
    plain = nn.Stack((data.draw(blocks(3)), data.draw(blocks(3))), norm)
    crossed = nn.Stack((data.draw(blocks(3, 2)), data.draw(blocks(3, 2))), norm)
    check_layer(lambda p, x: nn.encoder(p, x, valid=valid), plain, x, entries=2)
    check_layer(lambda *a: nn.decoder(*a, memory_valid=memory_valid), crossed, x, memory, entries=2)


@given(cases(), st.integers(1, 4))
def test_logits_ignore_the_future_and_the_padding(case, now):
    p, tokens, source = case
    logits = nn.transformer(p, tokens, **source)[0]
    tokens[:, now:] = (tokens[:, now:] + 1) % VOCABULARY
    if "source_valid" in source:
        source["source"] = (source["source"] + ~source["source_valid"]) % VOCABULARY
    changed = nn.transformer(p, tokens, **source)[0]
    assert np.array_equal(changed[:, :now], logits[:, :now])
    assert not np.allclose(changed[:, now:], logits[:, now:])


@pytest.mark.parametrize("positions", ["sinusoidal", "learned", "rotary", "none"])
def test_only_positions_tell_the_order_of_the_source(positions):
    p = nn.init_transformer(5, 8, 1, 2, encoder_blocks=1, positions=positions, rng=0)
    one, other = (nn.transformer(p, [0], source=order)[0] for order in ([1, 2, 3], [3, 1, 2]))
    assert np.allclose(one, other) == (positions == "none")


@given(cases(), st.sets(st.integers(1, 4)))
def test_cached_decoding_equals_a_full_pass(case, cuts):
    p, tokens, source = case
    decoder, full = nn.CachedDecoder(p, **source), nn.transformer(p, tokens, **source)[0]
    rows = np.arange(2)
    for piece in np.split(np.arange(5), sorted(cuts)):
        assert decoder.step(tokens[rows][:, piece]) == pytest.approx(
            full[rows][:, piece], abs=1e-11
        )
        decoder.select([1, 0, 1])
        rows = rows[[1, 0, 1]]


@given(cases(), maybe(st.integers(0, 2)))
def test_greedy_takes_the_likeliest_until_the_end(case, end):
    p, prompt, source = case
    written = nn.greedy_decode(p, prompt, 4, end=end, **source)
    best = nn.transformer(p, np.hstack([prompt, written]), **source)[0].argmax(-1)[:, 4:-1]
    ended = np.cumsum(written == end, axis=1) - (written == end) > 0
    assert np.array_equal(written, np.where(ended, end or 0, best))
    assert written.shape[1] == 4 or ((written[:, -1] == end).all() and not ended[:, -1].all())
    for options in ({"temperature": 0}, {"top_k": 1}):
        assert np.array_equal(nn.sample_decode(p, prompt, 4, end=end, **options, **source), written)


def log_probability(p, prompt, new, temperature=1, **source):
    logits = nn.transformer(p, [*prompt, *new], **source)[0][len(prompt) - 1 : -1]
    return special.log_softmax(logits / temperature, axis=-1)[np.arange(len(new)), list(new)].sum()


def test_sampled_sequences_follow_the_model():
    p = nn.init_transformer(VOCABULARY, 4, 1, 1, tied=False, rng=1)
    drawn = nn.sample_decode(p, np.zeros((20_000, 1), int), 2, temperature=1.7, rng=0)
    expected = [np.exp(log_probability(p, [0], new, 1.7)) for new in np.ndindex(3, 3)]
    assert stats.chisquare(np.bincount(drawn @ [3, 1]), np.multiply(expected, 20_000)).pvalue > 1e-3
    top = nn.sample_decode(p, np.zeros((500, 1), int), 1, top_k=2, temperature=9, rng=0)
    assert set(top.ravel()) == set(nn.transformer(p, [0])[0][0].argsort()[1:])


@settings(max_examples=20)
@given(cases(), maybe(st.integers(0, 2)), st.sampled_from([0, 0.7]))
def test_a_wide_beam_is_brute_force_and_a_narrow_one_is_greedy(case, end, penalty):
    p, tokens, source = case
    prompt, source = tokens[0, :2], {"source": source["source"][0]} if source else {}
    every = itertools.product(range(VOCABULARY), repeat=3)
    whole = {new[: new.index(end) + 1] if end in new else new for new in every}
    scores = {new: log_probability(p, prompt, new, **source) / len(new) ** penalty for new in whole}
    found = nn.beam_search(p, prompt, 3, end=end, width=27, length_penalty=penalty, **source)
    assert {tuple(new): score for new, score in found} == pytest.approx(scores)
    assert [score for _, score in found] == pytest.approx(sorted(scores.values(), reverse=True))
    ((narrow, _),) = nn.beam_search(p, prompt, 3, end=end, width=1, **source)
    batched = {key: value[None] for key, value in source.items()}
    assert np.array_equal(narrow, nn.greedy_decode(p, prompt[None], 3, end=end, **batched)[0])


@pytest.mark.slow
def test_it_learns_to_reverse_a_sequence():
    rng, state = np.random.default_rng(0), None
    p = nn.as_dtype(nn.init_transformer(6, 32, 1, 4, encoder_blocks=1, rng=rng), np.float32)
    for step in range(1, 301):
        source = rng.integers(1, 6, (32, 4))
        target = np.pad(source[:, ::-1], [(0, 0), (1, 0)])
        logits, backward = nn.transformer(p, target[:, :-1], source=source)
        gradients = backward(nn.cross_entropy(logits, target[:, 1:])[1](1.0))
        rate = nn.cosine_schedule(step, peak=0.01, warmup=20, total=300)
        p, state = nn.adamw(p, nn.clip_gradients(gradients, 1.0)[0], state, rate=rate)
    source = rng.integers(1, 6, (50, 4))
    assert np.array_equal(
        nn.greedy_decode(p, np.zeros((50, 1), int), 4, source=source), source[:, ::-1]
    )


GPT = nn.init_transformer(3, 4, 1, 2, positions="learned", max_length=2, rng=0)
PAIR = nn.init_transformer(3, 4, 1, 2, encoder_blocks=1, rng=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.init_transformer(3, 6, 1, 4), "4 heads do not divide the width 6"),
        (lambda: nn.init_multi_head(6, 3, n_key_heads=2), "2 key heads do not divide"),
        (lambda: nn.transformer(GPT, [0, 1, 2]), r"\(2, 4\) does not cover 3 positions"),
        (lambda: nn.transformer(GPT, [3]), "index 3 is outside"),
        (lambda: nn.transformer(GPT, [0], source=[0]), "only if, it has an encoder"),
        (lambda: nn.transformer(GPT, [0], source_valid=[True]), "padding mask was given"),
        (lambda: nn.transformer(replace(GPT, positions="alibi"), [0]), "'alibi'"),
        (lambda: nn.transformer(PAIR, [[0], [1]], source=[[0]]), "same batch axes"),
        (lambda: nn.transformer(PAIR, [0], source=[0, 1], source_valid=[True] * 3), r"\(3,\)"),
        (lambda: nn.greedy_decode(GPT, [0], 1), r"\(batch, n\).*not \(1,\)"),
        (lambda: nn.beam_search(GPT, [[0]], 1), "one prompt"),
    ],
)
def test_errors(call, message):
    with pytest.raises(InputError, match=message):
        call()
