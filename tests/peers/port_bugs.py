"""Small random decoders, an honest port of each, and twelve bugs that real ports have."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
import transformers

WIDTH, HEADS, HEAD, WINDOW = 128, 4, 32, 48
LOCAL, GLOBAL = "sliding_attention", "full_attention"
TOKENS = {"vocab_size": 500, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
SHAPE = {
    **{"hidden_size": WIDTH, "num_hidden_layers": 4, "num_attention_heads": HEADS},
    "max_position_embeddings": 8192,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": HEAD, "intermediate_size": 256}
QWEN = GROUPED | {
    **{"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 2},
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
GEMMA = GROUPED | {"sliding_window": WINDOW, "query_pre_attn_scalar": 36}
SETTINGS = {
    "MistralForCausalLM": GROUPED | {"sliding_window": WINDOW},
    "Qwen2ForCausalLM": QWEN,
    "Qwen3ForCausalLM": QWEN | {"tie_word_embeddings": True},
    "GemmaForCausalLM": GROUPED,
    "Gemma2ForCausalLM": GEMMA | {"layer_types": [LOCAL, GLOBAL, LOCAL, GLOBAL]},
    "Gemma3ForCausalLM": GEMMA | {"layer_types": [LOCAL, LOCAL, GLOBAL, LOCAL]},
    "LlamaForCausalLM": GROUPED,
    "GPT2LMHeadModel": {},
}


def small(architecture, dtype=torch.float32):
    """A seeded model with activations of a trained one's size, and weights that fit a bfloat16."""
    kind = getattr(transformers, architecture)
    config = kind.config_class(**TOKENS | SHAPE | SETTINGS[architecture])
    config.architectures = [architecture]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        # Built in its dtype, not cast to it: the rotary frequencies stay float32.
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation="eager"
        )
        torch.manual_seed(list(SETTINGS).index(architecture))
        for name, weight in model.named_parameters():
            drawn = _drawn(architecture, name, weight.shape).bfloat16()
            weight.copy_(drawn * (drawn.abs() >= 2**-17))  # float16 would round smaller ones
    return model.eval()


def _drawn(architecture, name, shape):
    noise = torch.randn(shape, dtype=torch.float32)
    module, kind = name.split(".")[-2:]
    if kind == "bias":
        return noise * {"q_proj": 0.5, "k_proj": 1.0, "c_attn": 0.3}.get(module, 0.1)
    if len(shape) == 1:
        typical = {"norm": 2.5, "ln_f": 2.5, "q_norm": 1.6, "k_norm": 1.6}.get(module, 1.0)
        if module.endswith("_norm") and ".1." in name:
            typical = 2.2  # normed heads share a gain, so a whole block is sharp
        return typical * (0.25 * noise).exp() - float(architecture.startswith("Gemma"))
    if module in ("embed_tokens", "wte", "wpe", "lm_head"):
        return noise * (0.05 if module == "wpe" else 0.1)
    sharpness = 2 + torch.rand(HEADS)  # the spread of each head's scores, about
    sharpness[torch.randint(HEADS, ())] = 6
    if module == "q_proj":
        noise *= sharpness.repeat_interleave(HEAD)[:, None]
    if module == "c_attn":
        noise[:, :WIDTH] *= sharpness.repeat_interleave(HEAD)
    inputs = shape[0] if module.startswith("c_") else shape[1]  # GPT-2 stores the transpose
    writes = module in ("o_proj", "down_proj", "c_proj")
    size = (1.0 if architecture.startswith("Gemma") else 0.2) if writes else 1.0
    return noise * size / inputs**0.5


def port(model):
    """fn(ids, attention_mask, position_ids, prefill), which gives (hidden states, logits)."""
    return _port(model)


def _counted(mask):
    return (mask.long().cumsum(-1) - 1).clamp(min=0)


def _port(model, count=_counted, masks_padding=True, decoding_offset=0):
    @torch.no_grad()
    def fn(ids, attention_mask=None, position_ids=None, prefill=None):
        # Always a mask: without one, gaps in the positions would mean packed sequences.
        mask = torch.ones_like(ids) if attention_mask is None else attention_mask
        positions = count(mask) if position_ids is None else position_ids
        mask = mask if masks_padding else torch.ones_like(ids)
        length = ids.shape[1]
        first = length if prefill is None else min(max(prefill, 1), length)
        cache = None if prefill is None else transformers.DynamicCache(config=model.config)
        steps = []
        with _finite_masks(model):
            for start, end in [(0, first), *((n, n + 1) for n in range(first, length))]:
                output = model(
                    ids[:, start:end],
                    attention_mask=mask[:, :end],
                    position_ids=positions[:, start:end] + (decoding_offset if start else 0),
                    cache=cache,
                    use_cache=cache is not None,
                    output_hidden_states=True,
                )
                steps.append((*output.hidden_states, output.logits))
        *states, logits = (torch.cat(parts, dim=1) for parts in zip(*steps, strict=True))
        return tuple(states), logits

    return fn


@contextmanager
def _finite_masks(model):
    """A float64 mask is -inf to the float32 softmax, which turns a left-padded row into NaN."""

    def finite(_, args, kwargs):
        mask = kwargs["attention_mask"].clamp(min=torch.finfo(torch.float32).min)
        return args, kwargs | {"attention_mask": mask}

    with ExitStack() as stack:
        if model.dtype == torch.float64 and model.config.model_type != "gpt2":
            for block in model.model.layers:
                hook = block.self_attn.register_forward_pre_hook(finite, with_kwargs=True)
                stack.enter_context(hook)
        yield


@contextmanager
def _planted(changes, model, **mistakes):
    """The changes, each (owner, name, value), hold only during a call of the buggy port."""
    run = _port(model, **mistakes)

    def fn(ids, attention_mask=None, position_ids=None, prefill=None):
        with ExitStack() as stack:
            for change in changes(model):
                stack.enter_context(mock.patch.object(*change))
            return run(ids, attention_mask, position_ids, prefill)

    yield fn


def _in_model(changes):
    return partial(_planted, changes)


def _in_driver(**mistakes):
    return partial(_planted, lambda _: (), **mistakes)


def _attentions(model):
    return [block.self_attn for block in model.model.layers]


def no_window(model):
    yield model.config, "sliding_window", 2**20


def window_from_one_block_later(model):
    """`index > max_window_layers`, for `>=`."""
    yield model.config, "layer_types", [GLOBAL, GLOBAL, GLOBAL, LOCAL]


def plain_gains(model):
    def forward(norm, x):
        return (norm._norm(x.float()) * norm.weight.float()).type_as(x)

    yield type(model.model.norm), "forward", forward


def no_attention_cap(model):
    for attention in _attentions(model):
        yield attention, "attn_logit_softcapping", None


def no_final_cap(model):
    yield model.config, "final_logit_softcapping", None


def norms_after_rotation(model):
    """Rotation keeps a head's length, so only the gains land in the wrong place."""
    source = transformers.models.qwen3.modeling_qwen3
    rotate, waiting = source.apply_rotary_pos_emb, []

    def postponed(forward, x):
        waiting.append(forward)
        return x

    def rotate_then_norm(*args, **kwargs):
        return tuple(waiting.pop(0)(x) for x in rotate(*args, **kwargs))

    yield source, "apply_rotary_pos_emb", rotate_then_norm
    for attention in _attentions(model):
        for norm in (attention.q_norm, attention.k_norm):
            yield norm, "forward", partial(postponed, norm.forward)


def no_key_bias(model):
    """Softmax would cancel it, were the keys not rotated."""
    for attention in _attentions(model):
        keys = attention.k_proj
        yield keys, "forward", partial(torch.nn.functional.linear, weight=keys.weight)


def tied_head(model):
    table = model.get_input_embeddings().weight
    yield model.lm_head, "forward", partial(torch.nn.functional.linear, weight=table)


def half_positions(model):
    """float16 holds every integer up to 2048, and every other one from there to 4096."""
    right = model.model.rotary_emb.forward
    yield model.model.rotary_emb, "forward", lambda x, position_ids: right(x, position_ids.half())


def _columns(mask):
    return _counted(torch.ones_like(mask))


# name: (architecture, the first wrong block or "embeddings" or "head", make)
BUGS = {
    "sliding window ignored": ("MistralForCausalLM", 0, _in_model(no_window)),
    "window starts a block late": ("Qwen2ForCausalLM", 2, _in_model(window_from_one_block_later)),
    "gain for 1 + gain": ("GemmaForCausalLM", 0, _in_model(plain_gains)),
    "no attention softcap": ("Gemma2ForCausalLM", 0, _in_model(no_attention_cap)),
    "no final softcap": ("Gemma2ForCausalLM", "head", _in_model(no_final_cap)),
    "q and k norms after rotation": ("Qwen3ForCausalLM", 0, _in_model(norms_after_rotation)),
    "no key bias": ("Qwen2ForCausalLM", 0, _in_model(no_key_bias)),
    "cached positions one ahead": ("Gemma3ForCausalLM", 0, _in_driver(decoding_offset=1)),
    "positions count left padding": ("GPT2LMHeadModel", "embeddings", _in_driver(count=_columns)),
    "padding not masked": ("LlamaForCausalLM", 0, _in_driver(masks_padding=False)),
    "untied head tied": ("MistralForCausalLM", "head", _in_model(tied_head)),
    "positions in float16": ("LlamaForCausalLM", 0, _in_model(half_positions)),
}
