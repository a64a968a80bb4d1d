"""The `attend` function that each block of a stack is given."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from refbn.errors import InputError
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
    masked = [with_mask(each, mask) for each in attends]
    return [recorder.watch(each) for each in masked] if recorder else masked


def with_mask(attend: Callable[..., Any], mask: Mask | None) -> Attend:
    if mask is None:
        return attend
    if isinstance(attend, partial) and attend.keywords.get("mask") is not None:
        raise InputError(
            "attend has a mask already, which this one would replace; join them with &"
        )
    return partial(attend, mask=mask)
