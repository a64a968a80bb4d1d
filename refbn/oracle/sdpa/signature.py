"""Which options a kernel takes and what it calls them, and a case put into those terms."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refbn.errors import InputError, listing
from refbn.oracle.arrays import stored
from refbn.oracle.kind import Case
from refbn.oracle.parameters import Parameter, keywords
from refbn.oracle.sdpa.conventions import OPTIONS, Settings

SPELLINGS = {
    "mask": ("mask", "attn_mask", "attention_mask"),
    "bias": ("bias", "attn_bias"),
    "causal": ("causal", "is_causal"),
    "scale": ("scale", "sm_scale", "softmax_scale"),
    "window": ("window", "window_size", "local_window_size", "left_window_size"),
    "softcap": ("softcap", "logit_softcap"),
}
# What a preset's own function takes, for a wrapper that only says **kwargs.
PRESET_KEYWORDS = {
    "torch": ("attn_mask", "is_causal", "scale", "enable_gqa"),
    "jax": ("bias", "mask", "scale", "is_causal", "local_window_size"),
    "onnx": ("attn_mask", "is_causal", "scale", "softcap", "left_window_size", "right_window_size"),
}


@dataclass(frozen=True)
class Signature:
    names: dict[str, str]  # option -> keyword, for those that are exercised
    always: frozenset[str]  # options without a neutral default, which every call must give
    gqa_flag: bool  # it takes enable_gqa
    notes: tuple[str, ...] = ()


def read_signature(function: Any, settings: Settings, preset: str | None) -> Signature:
    spellings = {**SPELLINGS, **{option: (name,) for option, name in settings.names.items()}}
    for option, listed in spellings.items():  # a name given to one option is no other's
        if option not in settings.names:
            spellings[option] = tuple(
                name for name in listed if name not in settings.names.values()
            )
    known = [name for names in spellings.values() for name in names] + ["right_window_size"]
    rest = keywords(function, "qkv", known, shown=OPTIONS)
    notes = []
    if open_ended := [name for name, p in rest.items() if p.kind is Parameter.VAR_KEYWORD]:
        del rest[open_ended[0]]
        asked = [spellings[option][0] for option in [*(settings.options or ()), *settings.names]]
        extra = [*(PRESET_KEYWORDS[preset] if preset and not rest else ()), *asked]
        for name in extra:
            if not any(name in names and set(names) & set(rest) for names in spellings.values()):
                rest[name] = Parameter(name, Parameter.KEYWORD_ONLY, default=None)
        if not extra:
            notes.append(
                "Options behind **kwargs are exercised only if options= or a preset names them."
            )
    found = {
        option: [name for name in names if name in rest] for option, names in spellings.items()
    }
    names = {option: listed[0] for option, listed in found.items() if listed}
    if settings.float_mask and "mask" in names:
        names.setdefault("bias", names["mask"])
    if missing := [o for o in [*(settings.options or ()), *settings.names] if o not in names]:
        raise InputError(f"the function has no parameter for {listing(missing)}; see names=")
    defaults = {option: rest[name].default for option, name in names.items()}
    always = {
        o for o, default in defaults.items() if not _is_off(o, default) and o not in settings.fixed
    }
    required = {option for option, default in defaults.items() if default is Parameter.empty}
    wanted = set(OPTIONS if settings.options is None else settings.options) - set(settings.fixed)
    names = {option: name for option, name in names.items() if option in wanted | always | required}
    used = {*names.values(), "enable_gqa", "right_window_size"}
    if idle := [option for option in OPTIONS if option not in {*names, *settings.fixed}]:
        notes.append(f"Not exercised: {', '.join(idle)}.")
    if others := [name for name in rest if name not in used]:
        notes.append(f"Left at their defaults: {', '.join(others)}.")
    return Signature(names, frozenset(always), "enable_gqa" in rest, tuple(notes))


def _is_off(option: str, default: Any) -> bool:
    off = {"causal": (False,), "softcap": (0,), "window": (-1, (-1, -1), (None, None))}
    return default is None or (
        not isinstance(default, np.ndarray) and default in off.get(option, ())
    )


def as_called(
    case: Case, settings: Settings, signature: Signature, layouts: dict[str, str]
) -> Case:
    """The call that means `case` to this function, each array stored as `layouts` says."""

    def given(name: str, array: Any) -> Any:
        return stored(settings.arrange(name, array), layouts.get(name, "contiguous"))

    values = {option: case[option] for option in signature.names if case[option] is not None}
    if "causal" in signature.always:
        values.setdefault("causal", False)
    if "mask" in values and "bias" in values and signature.names["mask"] == signature.names["bias"]:
        del values["mask"]  # a required parameter that this case uses for a bias
    if "mask" in values and settings.mask_true == "block":
        values["mask"] = np.asarray(~values["mask"])
    options = {
        signature.names[option]: given(option, value) if option in ("mask", "bias") else value
        for option, value in values.items()
    }
    if "left_window_size" in options:  # ONNX gives each side its own attribute
        options["left_window_size"], options["right_window_size"] = options["left_window_size"]
    if signature.gqa_flag and case["q"].shape[1] != case["k"].shape[1]:
        options["enable_gqa"] = True
    inputs = {name: given(name, array) for name, array in case.inputs.items()}
    return replace(
        case, inputs=inputs, options=options, d_out=given("d_out", case.d_out), meaning=case
    )
