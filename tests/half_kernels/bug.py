"""The record of one broken kernel."""

from collections.abc import Callable
from typing import NamedTuple

BOTH = ("bfloat16", "float16")
BFLOAT16 = ("bfloat16",)


class Bug(NamedTuple):
    interface: str
    dtypes: tuple[str, ...]
    what: str
    # The public report that it is modelled on. The mechanism and the sizes that set it off
    # are adapted to these kernels, so it is not a reproduction.
    source: str | None
    witness: Callable  # dtype -> (args, options, upstream)
