"""Known ways to get attention wrong, each as the numbers that it would give.

Most are the right computation on the wrong case. Where two fit equally well, the earlier is named.
"""

from refbn.oracle.kind import Mistake
from refbn.oracle.precision import Precision
from refbn.oracle.sdpa.conventions import Settings
from refbn.oracle.sdpa.mistakes.backward import backward_mistakes
from refbn.oracle.sdpa.mistakes.lse import lse_mistakes
from refbn.oracle.sdpa.mistakes.memory import misreadings
from refbn.oracle.sdpa.mistakes.numerics import numeric_mistakes
from refbn.oracle.sdpa.mistakes.options import option_mistakes

__all__ = ["CAUSES", "backward_mistakes", "forward_mistakes", "misreadings"]

LEAK = "NaN leaks from keys or values that are hidden (if it need not cope, set hidden_nan=False)"
CAUSES = {
    "earlier call": "it uses what an earlier call of the same shapes left behind",
    "later call": "the backward pass reads what a later forward call left behind",
    "hidden keys": LEAK,
    "unused slots": "rubbish in unused slots leaks (if only NaN does, see hidden_nan=False)",
}


def forward_mistakes(precision: Precision, settings: Settings) -> dict[str, Mistake]:
    return option_mistakes() | numeric_mistakes(precision) | lse_mistakes(settings.lse_unit)
