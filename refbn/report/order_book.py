"""The reports of `refbn order-book`."""

from typing import Any

import numpy as np

from refbn.applications.order_book import BookBacktest
from refbn.applications.validation import CONVINCING, convincing, mean_and_error
from refbn.report.forecast import DISCLAIMER
from refbn.report.text import columns, paragraph

NAMES = {"transformer": "transformer", "imbalance": "queue imbalance", "majority": "majority class"}


def as_json(found: BookBacktest) -> dict[str, Any]:
    right = {name: mean_and_error((p > 0.5) == found.up) for name, p in found.probabilities.items()}
    loss = {
        name: -np.log(np.where(found.up, p, 1 - p).clip(1e-15))
        for name, p in found.probabilities.items()
    }
    return {
        "snapshots": found.n_snapshots,
        "test_snapshots": len(found.up),
        "test_moves": found.n_moves,
        "accuracy": {name: mean for name, (mean, _) in right.items()},
        "accuracy_error": {name: error for name, (_, error) in right.items()},
        "log_loss": {name: float(each.mean()) for name, each in loss.items()},
        "beats": {name: convincing(loss[name] - loss["transformer"]) for name in list(loss)[1:]},
    }


def describe(found: BookBacktest, origin: str) -> str:
    d = as_json(found)
    opening = (
        f"{d['snapshots']:,} snapshots {origin}. Is the mid-price's next move up or down? Tested "
        f"on the last {d['test_snapshots']:,}, which wait for {d['test_moves']:,} moves."
    )
    lines = [
        [
            name,
            f"{d['accuracy'][m]:.1%}",
            f"{d['accuracy_error'][m]:.1%}",
            f"{d['log_loss'][m]:.4f}",
        ]
        for m, name in NAMES.items()
    ]
    beaten = " and ".join(NAMES[m] for m, yes in d["beats"].items() if yes) or "neither baseline"
    closing = f"By over {CONVINCING} standard errors of log-loss, the transformer beats {beaten}."
    table = columns(["model", "accuracy", "standard error", "log-loss"], lines)
    return "\n\n".join([paragraph(opening), table, f"{paragraph(closing)}\n{DISCLAIMER}"])
