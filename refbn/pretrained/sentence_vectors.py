"""One vector for each text, pooled as the model's sentence-transformers files say."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from refbn.errors import InputError, excerpt, listing, located, notify, require_type
from refbn.nn.layer import Array
from refbn.pretrained.config import Config
from refbn.pretrained.model import LanguageModel
from refbn.progress import Progress, steps

BATCH = 8
# (tokens, D) -> (D,), in the order in which several are joined
POOLS: dict[str, Callable[[Array], Array]] = {
    "cls": lambda x: x[0],
    "max": lambda x: x.max(axis=0),
    "mean": lambda x: x.mean(axis=0),
    "mean_sqrt_len": lambda x: x.sum(axis=0) / len(x) ** 0.5,
    "weightedmean": lambda x: np.average(
        x, axis=0, weights=np.arange(1, len(x) + 1, dtype=x.dtype)
    ),
    "lasttoken": lambda x: x[-1],
}


@dataclass(frozen=True)
class Pooling:
    modes: list[str]
    max_length: int
    normalises: bool = False
    lowers: bool = False
    prompt: str = ""


def embed(
    lm: LanguageModel, texts: str | Iterable[str], *, progress: Progress | None = None
) -> Array:
    """-> (texts, width), or (width,) for one string"""
    if require_type(lm, LanguageModel).has_both_stacks:
        raise InputError(f"{lm.name} has two stacks; pool the hidden_states that you want")
    if not isinstance(texts, Iterable):
        raise InputError(f"expected text, or a list of texts, not {excerpt(texts)}")
    with located(lm.name):
        how = _pooling(lm)
    listed = [texts] if isinstance(texts, str) else texts
    whole = [(how.prompt + require_type(text, str)).strip() for text in listed]
    encoded = [lm.tokeniser.fitted(how.max_length, t.lower() if how.lowers else t) for t in whole]
    if not all(map(len, encoded)):
        raise InputError("a text is empty, and has no token to pool")
    table = lm.weights.embedding
    vectors = np.empty((len(encoded), len(how.modes) * table.shape[1]), table.dtype)
    order = np.argsort(list(map(len, encoded)))  # so that a batch needs little padding
    for start in steps(range(0, len(order), BATCH), progress):
        batch = order[start : start + BATCH]
        states = lm.last_state(**lm.padded([encoded[i] for i in batch]))
        for i, x in zip(batch, states, strict=True):
            vectors[i] = np.concatenate([POOLS[mode](x[: len(encoded[i])]) for mode in how.modes])
    if how.normalises:
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
    return vectors[0] if isinstance(texts, str) else vectors


def _pooling(lm: LanguageModel) -> Pooling:
    folder = lm.folder
    if not folder.has("modules.json"):
        notify("it does not say how to pool, so a vector is the mean of the last hidden states")
        return Pooling(["mean"], lm.max_length)
    try:
        modules = json.loads(folder.text("modules.json"))
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        path = modules[kinds.index("Pooling")]["path"]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InputError("modules.json is damaged, or lists no Pooling") from None
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise InputError(f"in modules.json, {listing(kinds)} is not implemented")
    pool, modes = Config(folder.document(f"{path}/config.json")), []
    for key, value in pool.values.items():
        if key.startswith("pooling_mode") and value:
            named = np.ravel(value if key == "pooling_mode" else key.removeprefix("pooling_mode_"))
            modes += [str(name).removesuffix("_tokens").removesuffix("_token") for name in named]
    if not modes or set(modes) - set(POOLS):
        raise InputError(f"the pooling {excerpt(modes)} is not implemented")
    own = Config(folder.document("sentence_bert_config.json"))
    general = Config(folder.document("config_sentence_transformers.json"))
    if prompt := general.get("prompts", {}).get(general.get("default_prompt_name"), ""):
        pool.one_of("include_prompt", True)
    stated = folder.document("tokenizer_config.json").get("model_max_length") or lm.max_length
    return Pooling(
        modes if pool.get("pooling_mode") else sorted(modes, key=list(POOLS).index),
        min(own.count("max_seq_length", int(stated)), lm.max_length),
        "Normalize" in kinds,
        own.flag("do_lower_case", False),
        prompt,
    )
