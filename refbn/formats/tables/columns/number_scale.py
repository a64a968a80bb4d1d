"""The numbers of one column: how they are read, how precise they are, and how they are spelled."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from refbn.bayes.bins import Numbers
from refbn.errors import notify
from refbn.formats.tables.numbers import number_in

# A sign and a currency, the whole part with any separators, the decimals, and a unit.
_PARTS = re.compile(r"(\D*?)(\d(?:[\d,' \u2019\xa0\u202f]*\d)?)?(?:\.(\d*+))?(\D*+)")
_MULTIPLES = ("K", "M", "B")
_SWAPPED = str.maketrans(".,", ",.")


class NumberScale:
    """numbers[i] is the number in texts[i], or NaN. `mark` is the column's decimal mark."""

    has_dates = False

    def __init__(self, texts: Sequence[str], mark: str) -> None:
        self.texts, self.mark = texts, mark
        found = np.array([number_in(text.removesuffix("%"), mark) for text in texts])
        self.numbers: Numbers = np.where(np.isfinite(found), found, np.nan)

    def rounded(self, numbers: Numbers) -> Numbers:
        """To the column's precision, which is the largest power of ten that divides every cell."""
        return numbers if self._decimals is None else numbers.round(self._decimals)

    def spell(self, number: float, like: str) -> str:
        """With the currency or unit of the cell `like`, and the column's separators and digits."""
        if not (parts := self._parts(like)):  # it has an exponent
            return self._marked(repr(number))
        separator, least = self._style
        digits = np.format_float_positional(abs(number), min_digits=least)
        whole, _, decimals = digits.partition(".")
        digits = f"{int(whole):,}".replace(",", separator) + f".{decimals}" * bool(decimals)
        before, after = re.sub("[-+\u2212]", "", parts[1]), parts[4] * (parts[4] not in _MULTIPLES)
        return self._marked("-" * (number < 0) + before + digits + after)

    @cached_property
    def _decimals(self) -> int | None:
        known = self.numbers[~np.isnan(self.numbers)]
        return next((n for n in range(-15, 23) if (known.round(n) == known).all()), None)

    @cached_property
    def _style(self) -> tuple[str, int]:
        """(the separator of thousands, the fewest decimals that any cell shows)"""
        texts = (self.texts[at] for at in np.flatnonzero(~np.isnan(self.numbers)).tolist())
        parts = list(filter(None, map(self._parts, texts)))
        separators = "".join(re.sub(r"\d", "", each[2] or "") for each in parts)
        return separators[:1], min(
            len(each[3] or "") * (each[4] not in _MULTIPLES) for each in parts
        )

    def _parts(self, text: str) -> re.Match[str] | None:
        return _PARTS.fullmatch(self._marked(text))

    def _marked(self, text: str) -> str:
        """From a decimal point to the column's mark, or back."""
        return text.translate(_SWAPPED) if self.mark == "comma" else text


def read_number_scale(
    name: str, texts: Sequence[str], delimiter: str, is_text: Callable[[], bool]
) -> NumberScale:
    """The decimal mark is the one that reads more of the cells. Where both read as many, such as
    1.200 beside 950, a semicolon as the delimiter speaks for the comma, and a notice gives both."""
    point = NumberScale(texts, "point")
    has_commas = any("," in text for text in texts)
    has_thousands = any(re.search(r"\.\d{3}\b", text) for text in texts)
    if not (has_commas or (has_thousands and is_text())):
        return point
    comma = NumberScale(texts, "comma")
    # Without such cells the two readings differ only in their unit, by a factor of 1,000.
    is_mixed = has_commas or bool((comma.numbers == point.numbers).any())
    both = [comma, point] if delimiter == ";" and is_mixed else [point, comma]
    best, other = sorted(both, key=lambda scale: np.isnan(scale.numbers).sum())
    differ = abs(best.numbers - other.numbers) > 0
    read_alike = (np.isnan(best.numbers) == np.isnan(other.numbers)).all()
    if read_alike and differ.any() and (is_mixed or delimiter == ";"):
        at = int(differ.argmax())
        notify(
            f"in the column {name!r}, {texts[at]!r} is read as {best.numbers[at]:.12g}; if it is "
            f"{other.numbers[at]:.12g}, write the column with no separator of thousands, and with "
            "a decimal point in every cell that has decimals, such as 1200 or 1.2000"
        )
    return best
