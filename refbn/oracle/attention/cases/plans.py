"""What each form of case is sure to include, so that coverage is by design and not by luck.

A plan is a list of recipes, which the cases of a form take in turns. An empty one leaves all open.
"""

import itertools
from collections.abc import Collection, Sequence

from refbn.oracle.attention.cases.sizes import LARGE_FORMS, forms
from refbn.oracle.attention.conventions import OPTIONS, Settings
from refbn.oracle.engine.choices import Recipe

# Inputs on which rounding hides the least.
GAUSSIAN = {"numbers": "normal", "scores": "unit", "values": "plain", "upstream": "plain"}
GAUSSIAN |= {"mask pattern": "random", "bias values": "plain", "sink values": "heavy"}
GAUSSIAN_SCALE = {"scale value": 0.3}  # never 0, where all weights are equal

LARGE_REGIMES = {"tiles": "several tiles on both sides", "long cache": "8,192 keys or more"}
PADDING = {"mask": True, "mask pattern": "padding", "mask shares axis 2": True}
SPECIAL: dict[str, list[Recipe]] = {
    "any": [],
    "tiles": [
        {"scores": "mild"},
        {"scores": "mild", "values": "offset"},
        {"scores": "rising"},
        {"scores": "needles"},
        {"scores": "shifted"},
        {"upstream": "tiny"},
        {"upstream": "huge"},
        {"softcap": True, "softcap value": 30.0, "scores": "near the cap", "reach": 0.25},
        {"softcap": True, "softcap value": 50.0, "scores": "near the cap", "reach": 1},
        {"window": True, "open side": "left"},
        {"window": True, "open side": "right"},
        {"mask": True, "mask pattern": "prefix"},
        {"mask": True, "mask pattern": "empty rows"},
        {**PADDING, "hidden keys": "NaN"},
    ],
    "long cache": [
        {"scores": "mild", "values": "offset"},  # a sum of one sign outgrows float16
        {"scores": "zero", "values": "offset"},
        {"scores": "needles"},
        {"scores": "rising"},
        {"upstream": "tiny"},
        {"mask": True, "mask pattern": "prefix"},  # whole splits of the keys are empty
        {**PADDING, "hidden keys": "NaN"},
    ],
}
# A size that the settings do not allow is left to chance.
_SIZES = ("form", "batch", "heads", "lengths", "queries", "keys", "width")
FIRST_SHAPES = tuple(
    dict(zip(_SIZES, sizes, strict=True))
    for sizes in [
        ("any", 2, (4, 2), "unequal", 19, 33, 5),
        ("tiles", 1, (2, 2), "equal", 193, 193, 64),
        ("long cache", 1, (2, 1), "unequal", 1, 32_769, 8),
        ("any", 3, (3, 3), "unequal", 9, 7, 17),
    ]
)
ROUNDS = 18  # a default check goes through the list of forms at least so many times


def plan(form: str, offered: Sequence[str], settings: Settings) -> list[Recipe]:
    """No option, each alone, each pair and all together; then the form's special regimes."""
    if form not in SPECIAL:
        return [{}]
    pairs = [] if form == "long cache" else _pairs(offered, settings)  # too dear, one by one
    together = [(), *((option,) for option in offered), *pairs, offered]
    plain = GAUSSIAN | GAUSSIAN_SCALE | dict.fromkeys(offered, False)
    # Narrow heads, so that each option can afford a backward pass on a long cache too.
    narrow = {"width": 8, "widths": "equal"} if form == "long cache" else {}
    recipes: list[Recipe] = [{**plain, **narrow, **dict.fromkeys(on, True)} for on in together]
    recipes += [{**plain, **special} for special in SPECIAL[form] if _fits(special, offered)]
    spare = max(0, ROUNDS * forms(settings, len(offered)).count(form) - len(recipes))
    gaussian = spare // (2 if form in LARGE_FORMS else 4)
    return recipes + [GAUSSIAN] * gaussian + [{}] * (spare - gaussian)


def planned_pairs(offered: Sequence[str], settings: Settings) -> tuple[tuple[str, str], ...]:
    possible = set(forms(settings, len(offered))) - ({"tiles"} if settings.query_lengths else set())
    large = [regime for form, regime in LARGE_REGIMES.items() if form in possible]
    alone = [option for option in offered if not _clash({option, *settings.fixed}, settings)]
    return *_pairs(offered, settings), *itertools.product(alone, large)


def _pairs(offered: Sequence[str], settings: Settings) -> list[tuple[str, str]]:
    pairs = itertools.combinations(offered, 2)
    return [pair for pair in pairs if not _clash({*pair, *settings.fixed}, settings)]


def _clash(on: set[str], settings: Settings) -> bool:
    return any(set(pair) <= on for pair in settings.exclusive)


def _fits(recipe: Recipe, offered: Collection[str]) -> bool:
    return all(option in offered for option in OPTIONS if option in recipe)
