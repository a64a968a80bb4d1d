"""Names for the parts of a vector.

>>> x = Layout("x", a=2, b=3)
>>> x.width, x.slices["b"], x.b.positions, x.b[[0, 0, 2]].positions
(5, slice(2, 5, None), array([2, 3, 4]), array([2, 2, 4]))
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refbn.errors import InputError, excerpt, listing


class Layout:
    """Consecutive slices of these widths. Each is an attribute; iterating gives them in turn."""

    def __init__(self, name: str, /, **widths: int) -> None:
        ends = itertools.pairwise(itertools.accumulate(widths.values(), initial=0))
        self.slices = {part: slice(*pair) for part, pair in zip(widths, ends, strict=True)}
        self.name = name
        self.width = sum(widths.values())

    def __getattr__(self, name: str) -> "Slice":
        if name not in (slices := vars(self).get("slices", {})):
            raise AttributeError(f"there is no slice {name!r}, only {listing(slices)}")
        return Slice(self, name, np.arange(slices[name].start, slices[name].stop))

    def __iter__(self) -> Iterator["Slice"]:
        return (getattr(self, name) for name in self.slices)

    @property
    def whole(self) -> "Slice":
        return Slice(self, "whole", np.arange(self.width))

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Slice:
    """Some entries of a named slice. It knows its layout, so that a wire can be checked."""

    layout: Layout
    name: str
    positions: NDArray[np.int64]

    def __getitem__(self, entries: Any) -> "Slice":
        """These of its entries, in this order. One may be named many times."""
        if not isinstance(entries, slice):
            entries = np.ravel(entries)
            if entries.dtype.kind == "b" or ((entries < 0) | (entries >= len(self))).any():
                raise InputError(f"{self} has no entries {excerpt(entries.tolist())}")
        return Slice(self.layout, self.name, self.positions[entries])

    def repeat(self, times: int) -> "Slice":
        """The whole slice again and again, which is how one entry is wired to many."""
        return Slice(self.layout, self.name, np.tile(self.positions, times))

    def __len__(self) -> int:
        return len(self.positions)

    def __repr__(self) -> str:
        return f"{self.layout}.{self.name} (width {len(self):,})"
