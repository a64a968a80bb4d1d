"""check_model: call a port, and judge the hidden states that it returns."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refbn.errors import InputError, excerpt, require_count, require_type
from refbn.nn.layer import Array
from refbn.oracle.engine.kind import Case
from refbn.oracle.engine.outcome import CheckFailed, Report
from refbn.oracle.engine.precision import precision_of
from refbn.oracle.ports.judging import judge
from refbn.oracle.ports.stages import Run, count_states
from refbn.oracle.user_code.adapters import Adapter, is_jax_array, prepared, to_numpy
from refbn.oracle.user_code.calling import OtherLibrary, raised
from refbn.oracle.user_code.libraries import in_its_library
from refbn.pretrained import LanguageModel
from refbn.progress import Progress

LENGTHS = (7, 70)
SHORT = 32  # a batch of up to this length has two rows


def check_model(
    fn: Callable[..., Any],
    lm: LanguageModel,
    *,
    dtype: Any = "float32",
    lengths: Sequence[int] | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> Report:
    """fn(ids) gives a port's hidden states, as lm.hidden_states(ids) does. A failure has .block."""
    precision, batches = precision_of(dtype), draw_batches(lm, lengths, seed)
    if not callable(fn):
        raise InputError(f"expected a function of ids, not {excerpt(fn)}")

    def call(function: Any, tentative: bool) -> list[Run]:
        if isinstance(function, Adapter):
            function = prepared(function, precision.storage, gradients=False)
        runs = []
        for ids in batches:
            try:
                returned = function(ids.copy())
                states = getattr(returned, "hidden_states", returned)
                if tentative and is_jax_array(states):
                    raise OtherLibrary(None, "jax")
                runs.append(as_run(lm, ids, states))
            except OtherLibrary:
                raise
            except Exception as error:
                fault = str(error) if isinstance(error, Unfit) else f"it {raised(error)}"
                if tentative and not runs and not isinstance(error, Unfit):
                    raise OtherLibrary(fault) from None
                case = Case({"ids": ids}, {})
                raise CheckFailed("model", precision.name, fault, "", None, "", "", case) from None
        return runs

    return judge(lm, in_its_library(fn, call), precision, progress)


class Unfit(InputError):
    """These are not a model's hidden states."""


def draw_batches(lm: LanguageModel, lengths: Sequence[int] | None, seed: int) -> list[Array]:
    """Random ordinary tokens. BART's end with its end token, which its classifiers look for."""
    require_type(lm, LanguageModel)
    require_count("seed", seed)
    if lengths is None:  # it leaves room for a port whose positions start too late
        lengths = [max(1, min(length, lm.max_length - 2)) for length in LENGTHS]
    if not (listed := np.ravel(np.asarray(lengths, dtype=object)).tolist()):
        raise InputError("lengths must hold a length")
    for length in listed:
        require_count("each of lengths", length, least=1, most=lm.max_length)
    special = [each for name in ("bos", "eos", "pad") for each in lm.special(name)]
    ordinary, rng = (
        np.setdiff1d(np.arange(len(lm.weights.embedding)), special),
        np.random.default_rng(seed),
    )
    batches = [rng.choice(ordinary, (1 + (length <= SHORT), length)) for length in listed]
    for ids in batches if lm.has_both_stacks else ():
        ids[:, -1] = lm.special("eos")[0]
    return batches


def as_run(lm: LanguageModel, ids: Array, states: Any) -> Run:
    wanted = (count_states(lm), *ids.shape, lm.weights.embedding.shape[1])
    try:
        arrays = np.array([to_numpy(state) for state in states], np.float64)
    except (TypeError, ValueError):
        raise Unfit(f"it gave {excerpt(states)}, not a list of arrays of one shape") from None
    if arrays.shape != wanted:
        sides = ", the encoder's and then the decoder's" * lm.has_both_stacks
        raise Unfit(
            f"its hidden states have shape {arrays.shape}, not {wanted}: the embeddings and the "
            f"result of each block{sides}"
        )
    return Run(ids, list(arrays))
