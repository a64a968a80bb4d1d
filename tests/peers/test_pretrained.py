"""Published families beside transformers: tiny random checkpoints, and the smallest real ones."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from refbn import InputError, InputNotice, nn, oracle, pretrained
from refbn.pretrained.generation import generate
from tests.peers import transformers_bridge as bridge
from tests.peers.transformers_bridge import relative, tiny

IDS = np.random.default_rng(0).integers(3, bridge.SIZE, (3, 9))
VALID = np.arange(9) < np.array([[9], [4], [6]])
IDS[~VALID], IDS[range(3), VALID.sum(axis=1) - 1] = 1, 2
LABELS = "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MAIN = "GPT2LMHeadModel", "LlamaForCausalLM", "BertForMaskedLM", "DistilBertForMaskedLM"
MAIN += ("BartForConditionalGeneration",)
VARIANTS = [
    *((name, {}) for name in (*MAIN, "BertModel", "BartModel", "LlamaModel", "GPT2Model")),
    *((f + head, {}) for f in ("GPT2", "Bert", "DistilBert") for head in LABELS),
    *((f"Llama{head}", {"num_labels": 3}) for head in LABELS[:2]),
    *((f"Bart{head}", {}) for head in LABELS[::2]),
    *((name, {"tie_word_embeddings": "Llama" in name}) for name in MAIN[:4]),
    (MAIN[0], {"n_inner": 7, "activation_function": "relu", "layer_norm_epsilon": 0.1}),
    (MAIN[0], {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}),
    (MAIN[1], {"head_dim": 6, "attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    (MAIN[1], {"num_key_value_heads": 1, "rope_theta": 50.0, "rms_norm_eps": 0.1}),
    (MAIN[2], {"hidden_act": "gelu_new", "layer_norm_eps": 0.1, "type_vocab_size": 3}),
    (MAIN[3], {"sinusoidal_pos_embds": True, "activation": "relu"}),
    (MAIN[4], {"scale_embedding": True, "activation_function": "swish"}),
]


def both(lm, model, ids=IDS, valid=VALID, segments=None):
    return bridge.worst_gap(lm, model, ids, valid, segments)


@pytest.mark.parametrize(("architecture", "settings"), VARIANTS)
def test_states_and_logits(tmp_path, architecture, settings):
    model = tiny(tmp_path, architecture, **settings)
    segments = IDS % 2 if architecture.startswith("Bert") else None
    with bridge.llama_in_float64():
        assert both(pretrained.load(tmp_path), model, segments=segments) < 1e-12


@pytest.mark.parametrize("architecture", MAIN[:2])
def test_padding_on_the_left(tmp_path, architecture):
    model = tiny(tmp_path, architecture)
    with bridge.llama_in_float64():
        assert (
            both(pretrained.load(tmp_path), model, IDS[:, ::-1].copy(), VALID[:, ::-1].copy())
            < 1e-12
        )


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 4.0},
        LLAMA3 | {"original_max_position_embeddings": 100},
    ],
)
def test_scaled_rotary_positions(tmp_path, rope):
    model = tiny(tmp_path, MAIN[1], rope_parameters=rope | {"rope_theta": 1e4})
    assert both(pretrained.load(tmp_path), model) < 3e-6  # here transformers keeps its float32


@pytest.mark.parametrize("architecture", [*MAIN, "BertForTokenClassification"])
def test_gradients(tmp_path, architecture):
    """torch's gradients are saved as a checkpoint, so that they get the names of the weights."""
    model = tiny(tmp_path, architecture, pad_token_id=49 if "Bart" in architecture else None)
    lm, ids = pretrained.load(tmp_path), IDS.clip(max=48)
    how = {"source": ids, "source_valid": VALID} if lm.has_both_stacks else {"valid": VALID}
    ours, backward = nn.transformer(lm.weights, lm.shifted(ids) if "source" in how else ids, **how)
    upstream = np.random.default_rng(0).normal(size=ours.shape) * VALID[..., None]
    with bridge.llama_in_float64():
        theirs = model(torch.tensor(ids), attention_mask=torch.tensor(VALID).long()).logits
        theirs.backward(torch.tensor(upstream))
    for weight in model.parameters():
        weight.data = weight.grad
    if lm.has_both_stacks:  # a buffer, which torch gives no gradient
        model.final_logits_bias[:] = torch.tensor(upstream.sum(axis=(0, 1)))
    model.save_pretrained(tmp_path)
    expected, found = map(nn.named_arrays, (pretrained.load(tmp_path).weights, backward(upstream)))
    assert expected.keys() == found.keys()
    for name, gradient in expected.items():
        np.testing.assert_allclose(found[name], gradient, rtol=1e-9, atol=1e-11, err_msg=name)


@pytest.mark.parametrize("architecture", [MAIN[0], MAIN[1], MAIN[4]])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repetition_penalty": 1.5, "min_new_tokens": 6, "eos_token_id": list(range(2, 20))},
        {"no_repeat_ngram_size": 2, "suppress_tokens": [5, 6], "begin_suppress_tokens": [7, 8]},
        {"no_repeat_ngram_size": 1, "forced_bos_token_id": 4, "forced_eos_token_id": 2},
        *(
            {"num_beams": 3, "early_stopping": stop, "length_penalty": penalty, "min_length": 4}
            | {"eos_token_id": list(range(2, 14)), "no_repeat_ngram_size": 3}
            for stop in (True, False, "never")
            for penalty in (0.0, 2.0)
        ),
    ],
)
def test_generation_follows_the_models_settings(tmp_path, architecture, settings):
    model = tiny(tmp_path, architecture)
    model.generation_config.update(max_length=16, **settings)
    model.generation_config.save_pretrained(tmp_path)
    lm = pretrained.load(tmp_path)
    for ids in np.random.default_rng(1).integers(3, 50, (6, 3)).tolist():
        theirs = model.generate(torch.tensor([ids]))[0, 1 if lm.has_both_stacks else 3 :]
        assert generate(lm, ids, {}) == theirs.tolist()


@pytest.mark.parametrize("architecture", [MAIN[1], MAIN[4]])
def test_the_recorded_attention(tmp_path, architecture):
    model, recorder = tiny(tmp_path, architecture), nn.Recorder()
    model.set_attn_implementation("eager")
    out = model(torch.tensor(IDS), output_attentions=True)
    pretrained.load(tmp_path).last_state(IDS, recorder=recorder)
    theirs = (
        out.get("attentions")
        or out.encoder_attentions + out.decoder_attentions + out.cross_attentions
    )
    for ours, weights in zip(recorder.attention + recorder.cross_attention, theirs, strict=True):
        assert relative(ours, weights) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_shards_of_half_precision(tmp_path, dtype):
    model = tiny(tmp_path / "whole", MAIN[0]).to(dtype)
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    assert both(pretrained.load(tmp_path), model.double()) < 1e-12
    shards[1].unlink()
    with pytest.raises(InputError, match=f"{shards[1].name} is missing"):
        pretrained.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "t5"}, "the family 't5'"),
        ({"architectures": ["LlamaForMagic"]}, "LlamaForMagic"),
        ({"hidden_act": "mish"}, "hidden_act = 'mish'"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "'yarn'"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "beta": 1}}, "'beta'"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, "auto_map"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_hidden_layers": 2}, r"no place for the tensor 'model\.layers\.2"),
        ({"num_hidden_layers": 10**9}, r"'layers\.3\.self_attn\.q_proj\.weight' is missing"),
        ({"num_key_value_heads": 4}, r"k_proj\.weight' is \(16, 32\)"),
        ({"tie_word_embeddings": True}, "they differ"),
        ({"hidden_size": "32"}, "hidden_size must be a whole number"),
    ],
)
def test_a_configuration_that_does_not_fit_is_refused(tmp_path, change, message):
    tiny(tmp_path, MAIN[1])
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        pretrained.load(tmp_path)


def test_bad_files_and_inputs(tmp_path):
    tiny(tmp_path, MAIN[0], novelty=3)
    with pytest.warns(InputNotice, match="'novelty' means nothing"):
        pretrained.load(tmp_path)
    tiny(tmp_path, MAIN[0])
    lm, path = pretrained.load(tmp_path), tmp_path / "model.safetensors"
    for ids, message in ([[50]], "vocabulary of 50"), ([[1] * 81], "too many"), ([1], "batch"):
        with pytest.raises(InputError, match=message):
            lm.logits(ids)
    with pytest.raises(InputError, match=r"no tokenizer\.json"):
        pretrained.complete(lm, "a")
    with pytest.warns(InputNotice, match="room for 2"):
        assert len(generate(lm, [3] * 78, {"min_new_tokens": 9})) == 2
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["transformer.wpe.weight"][0, 0] = np.nan
    save_file(tensors, path)
    with pytest.raises(InputError, match="not finite"):
        pretrained.load(tmp_path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged"):
        pretrained.load(tmp_path)
    path.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="Pickled weights"):
        pretrained.load(tmp_path)


@pytest.mark.parametrize("architecture", MAIN)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_transformers_raises_no_false_alarm(tmp_path, architecture, dtype, attention):
    model = tiny(tmp_path, architecture).to(getattr(torch, dtype))
    model.set_attn_implementation(attention)
    report = oracle.check_model(bridge.port(model), pretrained.load(tmp_path), dtype=dtype)
    assert 0.02 < report.closest_typical < 0.7


@pytest.mark.parametrize("bug", bridge.BUGS)
def test_a_planted_bug_is_named_at_its_block(tmp_path, bug):
    family, block, mistake, plant = bridge.BUGS[bug]
    model = tiny(tmp_path, {"GPT2": MAIN[0], "Llama": MAIN[1], "Bert": "BertModel"}[family]).float()
    model.set_attn_implementation("eager")
    with plant(model), pytest.raises(oracle.CheckFailed) as failed:
        oracle.check_model(bridge.port(model), pretrained.load(tmp_path))
    assert (failed.value.block, failed.value.mistake) == (block, mistake)


def test_a_port_in_another_language(tmp_path, run):
    model = tiny(tmp_path / "m", MAIN[4]).float()
    assert run("vectors", "v", "--model", "m")[0] == 0
    for gain, status in (1, 0), (1.01, 1):
        model.model.decoder.layers[1].self_attn.scaling *= gain
        model.model.decoder.layers[1].encoder_attn.scaling *= gain
        for case in tmp_path.glob("v/case*"):
            (folder := tmp_path / "r" / case.name).mkdir(parents=True, exist_ok=True)
            states = bridge.port(model)(torch.tensor(np.load(case / "ids.npy")))
            np.save(folder / "hidden_states.npy", torch.stack(states).numpy())
        found = run("vectors", "v", "--judge", "r", "--json")
        assert found[0] == status
    assert (json.loads(found[1])["block"], json.loads(found[1])["mistake"]) == (3, "scale")
    tiny(tmp_path / "m", MAIN[4], seed=1)
    assert "other weights" in run("vectors", "v", "--judge", "r")[2]


def test_model_vectors_of_format_1_still_judge(tmp_path, run, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1] / "fixtures/release_5122282")
    for gain, status in (1, 0), (1.01, 1):
        for case in Path("model_vectors").glob("case*"):
            states = np.load(case / "hidden_states.npy").astype(np.float32)
            states[1] *= gain
            (tmp_path / case.name).mkdir(exist_ok=True)
            np.save(tmp_path / case.name / "hidden_states.npy", states)
        assert run("vectors", "model_vectors", "--judge", tmp_path)[0] == status


TEXTS = ["A Bayesian network is a graph whose nodes are random variables, and", "Naïve 猫 sat."]


def padded(name, texts=TEXTS):
    tokeniser = transformers.AutoTokenizer.from_pretrained(name)
    tokeniser.pad_token = tokeniser.pad_token or tokeniser.eos_token
    return tokeniser, tokeniser(texts, padding=True, return_tensors="np")


def test_distilgpt2(run):
    name = "distilbert/distilgpt2"
    lm, model, (tokeniser, batch) = pretrained.load(name), bridge.published(name), padded(name)
    assert both(lm, model, batch.input_ids, batch.attention_mask > 0) < 1e-9
    theirs = tokeniser.decode(
        model.generate(torch.tensor(batch.input_ids[:1]), max_new_tokens=20)[0]
    )
    assert TEXTS[0] + pretrained.complete(lm, TEXTS[0]) == theirs
    assert run("text", "complete", TEXTS[0])[:2] == (0, theirs + "\n")
    assert run("text", "summarise", "Words.", "--model", name)[0] == 2


def test_minilm(run, tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    lm, model, (_, batch) = pretrained.load(name), bridge.published(name), padded(name)
    assert both(lm, model, batch.input_ids, batch.attention_mask > 0) < 1e-9
    mask = torch.tensor(batch.attention_mask)
    sums = (model(torch.tensor(batch.input_ids), attention_mask=mask)[0] * mask[..., None]).sum(1)
    assert relative(pretrained.embed(lm, TEXTS), torch.nn.functional.normalize(sums)) < 1e-9
    with pytest.warns(InputNotice, match="takes 256 tokens"):
        assert (pretrained.embed(lm, "a " * 300) == pretrained.embed(lm, "a " * 254)).all()
    shutil.copytree(lm.folder.path, tmp_path / "m", ignore=shutil.ignore_patterns("tokenizer.json"))
    assert pretrained.load(tmp_path / "m").encode(TEXTS[1]) == lm.encode(TEXTS[1])
    assert "cosine" in run("text", "embed", *TEXTS)[1]
    out = run("text", "attention", TEXTS[0], "--model", name, "--head", 2, "--plot", "a.png")[1]
    assert "'[CLS]'" in out


class PlainLoop:
    """A weight whose products are summed one at a time, as a first port in C would."""

    ndim, __array_ufunc__ = 2, None

    def __init__(self, weight):
        self.weight, self.shape = np.ascontiguousarray(weight), weight.shape

    def __rmatmul__(self, x):
        return sum(column[:, None] * row for column, row in zip(x.T, self.weight, strict=True))


def test_a_port_with_plain_loops_raises_no_false_alarm():
    lm = pretrained.load("sentence-transformers/all-MiniLM-L6-v2", dtype="float32")
    encoder = nn.map_arrays(lambda a: PlainLoop(a) if a.ndim == 2 else a, lm.weights.encoder)
    looped = replace(lm, weights=replace(lm.weights, encoder=encoder))

    def port(ids):
        with mock.patch.object(np, "vecdot", lambda a, b: (a * b).cumsum(axis=-1)[..., -1]):
            return looped.hidden_states(ids)

    assert oracle.check_model(port, lm, lengths=[20]).closest_typical < 0.6


def test_an_answer_is_found_in_any_window():
    lm = pretrained.load("distilbert/distilbert-base-cased-distilled-squad", dtype="float32")
    fact, filler = "The zoo in Łódź is run by Maria Nowak. ", "It rained on the hills all day. "
    for before in 0, 100:
        found = pretrained.answer(
            lm, "Who runs the zoo?", context := filler * before + fact + filler
        )
        assert found.text == context[found.start : found.end] == "Maria Nowak"
