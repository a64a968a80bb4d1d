"""check_attention: the pieces of this package, handed to the runner."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from refbn.nn.layer import Array
from refbn.oracle.arrays import LAYOUTS, as_if_contiguous
from refbn.oracle.choices import Picker
from refbn.oracle.kind import Case, Kind
from refbn.oracle.outcome import Report
from refbn.oracle.precision import Precision, precision_of
from refbn.oracle.runner import Run, run_check
from refbn.oracle.sdpa import bounds, cases
from refbn.oracle.sdpa.conventions import Settings, settings_for
from refbn.oracle.sdpa.mistakes.backward import backward_mistakes
from refbn.oracle.sdpa.mistakes.numerics import numeric_mistakes
from refbn.oracle.sdpa.mistakes.options import option_mistakes
from refbn.oracle.sdpa.reference import evaluate
from refbn.oracle.sdpa.signature import Signature, as_called, read_signature


def check_attention(
    fn: Callable[..., Any],
    *,
    dtype: Any = "float32",
    preset: str | None = None,
    accumulator: Any = None,
    **settings: Any,
) -> Report:
    """Check fn(q, k, v, **options), and raise AssertionError with a diagnosis if it is wrong.

    It exercises the options that the signature names: mask, bias, causal, scale, window, softcap.
    Gradients are checked too if fn returns (out, backward), or if backward= is given.
    docs/oracle.md lists the presets and settings.
    """
    run: Any = {key: settings.pop(key) for key in Run.__annotations__ if key in settings}
    chosen, precision = settings_for(preset, settings), precision_of(dtype, accumulator)
    signature = read_signature(fn, chosen, preset)
    if signature.gqa_flag and "grouped" not in settings:
        chosen = replace(chosen, grouped=True)
    given = {"dtype": precision.name, "preset": preset, "accumulator": accumulator, **settings}
    return run_check(attention_kind(precision, chosen, signature), fn, run, **given)


def attention_kind(precision: Precision, settings: Settings, signature: Signature) -> Kind:
    names = signature.names
    if "mask" in names and names["mask"] == names.get("bias"):  # one parameter holds one of them
        settings = replace(settings, exclusive=[*settings.exclusive, ("mask", "bias")])
    offered = [option for option in names if option not in settings.fixed]

    def build(pick: Picker) -> Case | None:
        case = cases.build(pick, precision, settings, offered, signature.always)
        if case is None:
            return None
        layouts = {}
        if (
            not settings.contiguous
            and pick("memory", ("contiguous", "contiguous", "strided")) == "strided"
        ):
            arrays = [
                "q",
                "k",
                "v",
                "d_out",
                *(name for name in ("mask", "bias") if name in case.options),
            ]
            layouts = {name: pick(f"{name} memory", LAYOUTS[2:]) for name in arrays}
        called = as_called(case, settings, signature, layouts)
        strided = any(not array.flags.c_contiguous for array in called.inputs.values())
        return replace(called, regimes=case.regimes + ("non-contiguous arrays",) * strided)

    def misread(call: Case) -> Array | None:
        """Each input's memory is read as if it were contiguous."""
        changes = {}
        for name, array in call.inputs.items():
            changes[name] = np.empty(call.exact()[name].shape)
            settings.arrange(name, changes[name])[...] = as_if_contiguous(array)
        return evaluate(call.exact().but(**changes))["out"]

    notes = signature.notes
    if not settings.grouped and "H" in settings.layout:
        notes += ("Grouped key heads are exercised only with grouped=True.",)
    return Kind(
        "attention",
        precision,
        build,
        partial(bounds.expect, precision=precision),
        option_mistakes() | numeric_mistakes(precision) | backward_mistakes(),
        arrange=settings.arrange,
        notes=notes,
        cases=400,
        misreadings={"strides are ignored (to declare that, set contiguous=True)": misread},
    )


def default_kind(precision: Precision, changes: Mapping[str, Any]) -> Kind:
    """The check of a function that takes every option under refbn's own name for it."""

    def every_option(q: Array, k: Array, v: Array, **options: Any) -> None: ...

    settings = settings_for(None, changes)
    return attention_kind(precision, settings, read_signature(every_option, settings, None))
