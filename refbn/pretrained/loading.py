"""From a name or a folder to a model."""

from typing import Any

import numpy as np

from refbn.errors import InputError, excerpt, listing, located, notify
from refbn.formats.source import Path
from refbn.pretrained.config import Config
from refbn.pretrained.families import FAMILIES
from refbn.pretrained.files import find
from refbn.pretrained.generation import KEYS
from refbn.pretrained.model import LanguageModel
from refbn.pretrained.tensors import Tensors

# Keys that change the forward pass of any family, each with the values that leave it alone.
PLAIN: dict[str, tuple[Any, ...]] = {
    "auto_map": (None,),  # the repository's own code
    "quantization_config": (None,),
    "add_cross_attention": (False,),
    "pruned_heads": ({},),
    "position_embedding_type": ("absolute",),
    "partial_rotary_factor": (1,),
    "sliding_window": (None,),
    "attn_logit_softcapping": (None,),
    "final_logit_softcapping": (None,),
    "is_causal": (None,),
}
# Keys about training, storage, speed, or another task's head.
HARMLESS = "|".join(
    [
        *(r"_.*", r".*(dropout|drop|dropout_prob)", r"summary_.*", r"output_.*", r".*_token_ids?"),
        *(r"(torch_)?dtype", r"transformers.*", r"init(ializer_range|_std)", r"sbert_.*", *KEYS),
        "gradient_checkpointing|id2label|label2id|num_labels|finetuning_task|problem_type|n_ctx",
        "task_specific_params|tokenizer_class|tie_weights_|pretraining_tp|is_llama_config|prefix",
        "reorder_and_upcast_attn|num_hidden_layers|return_dict|chunk_size_feed_forward|n_special",
        "force_bos_token_to_be_generated|add_bias_logits|torchscript|use_bfloat16|rope_parameters",
        "is_decoder|is_encoder_decoder|directionality|pooler_.*|sentence_transformers",
    ]
)


def load(source: Path, *, dtype: Any = "float64") -> LanguageModel:
    """A checkpoint of the family GPT-2, Llama, BERT, DistilBERT or BART, by its name or folder."""
    if (kind := str(getattr(dtype, "__name__", dtype))) not in ("float32", "float64"):
        raise InputError(f"dtype must be 'float32' or 'float64', not {excerpt(dtype)}")
    with located(source):
        folder = find(source, config_only=True)  # so that a refusal downloads no weights
        if not folder.has("config.json"):
            raise InputError("it has no config.json")
        config = Config(folder.document("config.json"))
        name = config.get("model_type")
        if not isinstance(name, str) or name not in FAMILIES:
            raise InputError(
                f"the family {excerpt(name)} is not implemented; refbn has {listing(FAMILIES)}"
            )
        for key, values in PLAIN.items():
            config.one_of(key, *values)
        family = FAMILIES[name]
        head, folder = _head(config, name), find(source)
        tensors = Tensors(folder, family.PREFIX, np.dtype(kind))
        weights, max_length = family.build(config, tensors, head)
        tensors.require_used(family.UNNEEDED)
        labels = tuple(config.labels(head))
        if unknown := config.unread(HARMLESS):
            notify(f"in config.json, {listing(unknown)} means nothing to {name}, and has no effect")
    return LanguageModel(
        str(source), name, weights, head, labels, max_length, config.values, folder
    )


def _head(config: Config, family: str) -> str:
    """The name of an architecture is the family's and then the head's."""
    known: dict[str, str] = FAMILIES[family].HEADS
    listed = config.get("architectures") or [family + next(iter(known))]
    name = str(listed[0] if isinstance(listed, list) else listed)
    if not name.lower().startswith(family) or name[len(family) :] not in known:
        raise InputError(
            f"the architecture {excerpt(name)} is not implemented; for {family}, refbn has those "
            f"that end in {listing(known)}"
        )
    return known[name[len(family) :]]
