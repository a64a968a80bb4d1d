"""The `attend` function that each block of a stack is given."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from refbn.errors import InputError, require_type
from refbn.nn.attention import Attend
from refbn.nn.layer import Mask
from refbn.nn.recorder import Recorder


def for_each_block(
    attend: Attend | Sequence[Attend],
    n_blocks: int,
    mask: Mask | None = None,
    recorder: Recorder | None = None,
) -> list[Attend]:
    if not n_blocks:
        raise InputError("a stack needs at least one block")
    attends = [attend] * n_blocks if callable(attend) else attend
    if len(attends) != n_blocks:
        raise InputError(f"{len(attends)} attention functions do not fit {n_blocks} blocks")
    if recorder is not None:
        require_type(recorder, Recorder)
        mask = None if mask is None else np.array(mask)  # it is read again, maybe much later
    masked = [with_mask(each, mask) for each in attends]
    return [recorder.watch(each) for each in masked] if recorder else masked


def with_mask(attend: Callable[..., Any], mask: Mask | None) -> Attend:
    if mask is None:
        return attend
    if isinstance(attend, partial) and attend.keywords.get("mask") is not None:
        raise InputError(
            "attend has a mask already, which this one would replace; join them with &"
        )
    try:
        inspect.signature(attend).bind_partial(mask=mask)
    except TypeError:
        raise InputError("attend must take a keyword mask, if the stack is given one") from None
    return partial(attend, mask=mask)
