"""Corpus BLEU (Papineni et al.), in lower case, with the WMT tokenisation known as 13a."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from refbn.applications.translation.corpus import as_pairs

ORDER = 4
_MARKUP = {"<skipped>": "", "&quot;": '"', "&amp;": "&", "&lt;": "<", "&gt;": ">"}
_APART = (
    (r"([!-&(-+/:-@\[-`{-~])", r" \1 "),  # all ASCII punctuation but ' , - .
    (r"([^0-9])([.,])", r"\1 \2 "),  # a point or a comma, unless it is between digits
    (r"([.,])([^0-9])", r" \1 \2"),
    (r"([0-9])-", r"\1 - "),
)


def tokenise(line: str) -> list[str]:
    line = f" {line.lower()} "
    for markup, text in _MARKUP.items():
        line = line.replace(markup, text)
    for pattern, spaced in _APART:
        line = re.sub(pattern, spaced, line)
    return line.split()


def bleu(translations: Sequence[str], references: Sequence[str]) -> float:
    """Score translations against reference translations by corpus BLEU, from 0 to 100.

        BLEU = 100 min(1, exp(1 - r / t)) (p_1 p_2 p_3 p_4)^(1/4)

    The translations have t words, and the references have r. p_n is the share of the translations'
    n-grams that their references have, each counted no more often than the reference has it. As in
    sacreBLEU, the k-th order with no match at all counts as 2^-k matches. Case is ignored.

    Args:
        translations: The sentences to score.
        references: One right translation for each.

    >>> bleu(["A dog runs on the beach."], ["a dog runs on the beach ."])
    100.0
    """
    translations, references = as_pairs("translations", translations, "references", references)
    matched, made, wanted = [0.0] * ORDER, [0] * ORDER, 0
    for ours, theirs in zip(map(tokenise, translations), map(tokenise, references), strict=True):
        wanted += len(theirs)
        for n in range(ORDER):
            own, other = (
                Counter(zip(*(w[i:] for i in range(n + 1)), strict=False)) for w in (ours, theirs)
            )
            matched[n] += (own & other).total()
            made[n] += own.total()
    if not (any(matched) and all(made)):
        return 0.0
    smoothed = [m or 0.5 ** matched[: n + 1].count(0) for n, m in enumerate(matched)]
    precision = math.prod(m / total for m, total in zip(smoothed, made, strict=True)) ** (1 / ORDER)
    return 100 * min(1, math.exp(1 - wanted / made[0])) * precision
