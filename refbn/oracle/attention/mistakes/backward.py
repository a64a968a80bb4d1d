"""Mistakes that show only in the gradients."""

from functools import partial

import numpy as np

from refbn.nn.arrays import unbroadcast
from refbn.nn.attention import score_scale
from refbn.oracle.attention.meaning import empty_rows, evaluate, per_head, restricted
from refbn.oracle.attention.mistakes.parts import scores, weights
from refbn.oracle.attention.reference import per_query_head
from refbn.oracle.engine.kind import UNPREDICTABLE, Case, Mistake, Results

FORGOTTEN = ("mask", "causal", "window", "bias", "sinks")


def _backward(c: Case, slip: str, fused: bool = False) -> Results:
    """The backward pass, with one line wrong."""
    q, k, v, dy = c["q"], per_head(c, "k"), per_head(c, "v"), np.asarray(c.d_out)
    scale, s = score_scale(q, c["scale"]), scores(c)
    forgotten = {slip: None} if slip in FORGOTTEN else {}
    p, g = weights(c.but(**forgotten), restricted(c.but(**forgotten), s)), dy @ v.mT
    if fused:  # it rebuilds p from the saved lse, and takes delta from the saved output
        saved = evaluate(c)
        lse = np.nan_to_num(saved["lse"], neginf=np.inf)[..., None]
        p = np.exp(restricted(c.but(**forgotten), s) - lse)
    delta = np.vecdot(dy, saved["out"]) if fused else np.vecdot(p, g)
    ds = {"delta": p * g, "diagonal": p * (1 - p) * g}.get(slip, p * (g - delta[..., None]))
    if c.d_lse is not None and slip != "d_lse":
        ds = ds + p * c.d_lse[..., None] * (-1 if slip == "d_lse sign" else 1)
    s = s + (np.nan_to_num(c["bias"], neginf=0) if slip == "late" and c["bias"] is not None else 0)
    raw = ds if c["softcap"] is None or slip == "softcap" else ds * (1 - (s / c["softcap"]) ** 2)
    factor = {"no scale": 1, "scale twice": scale**2, "default scale": q.shape[3] ** -0.5}.get(
        slip, scale
    )
    results = {"dq": factor * raw @ k, "dk": factor * raw.mT @ q, "dv": p.mT @ dy}
    group, (_, sum_groups) = q.shape[1] // c["k"].shape[1], per_query_head(c["k"], q)
    for name in ("dk", "dv"):
        chosen = {
            "first head": results[name][:, ::group],
            "last head": results[name][:, group - 1 :: group],
        }
        results[name] = chosen.get(
            slip, sum_groups(results[name]) / (group if slip == "mean head" else 1)
        )
    if (bias := c["bias"]) is not None:
        first = ds[(0,) * (4 - bias.ndim)][tuple(slice(n) for n in bias.shape)]
        total = unbroadcast(ds, bias.shape)
        wrong = {
            "bias whole": ds,
            "bias first": first,
            "bias mean": total * bias.size / ds.size,
            "bias scaled": total * scale,
            "bias capped": unbroadcast(raw, bias.shape),
        }
        results["dbias"] = wrong.get(slip, total)
    return results


def backward_mistakes() -> dict[str, Mistake]:
    slips = {
        "no scale": "the backward pass leaves out the scale",
        "scale twice": "the backward pass applies the scale twice",
        "default scale": "the backward pass uses the default scale, not the given one",
        "delta": "softmax's backward pass leaves out the term sum(p * dp)",
        "diagonal": "softmax's backward pass keeps only the diagonal, p (1 - p)",
        "softcap": "the backward pass leaves out the softcap's derivative",
        "late": "the softcap's derivative is taken after the bias is added",
        "bias capped": "the gradient of the bias is multiplied by the softcap's derivative",
        **{name: f"the backward pass ignores {name}" for name in FORGOTTEN},
        "d_lse": "the backward pass ignores d_lse (if that is meant, set lse_gradient=False)",
        "d_lse sign": "the backward pass takes d_lse with the wrong sign",
        "first head": "grouped heads' gradients are not summed: only the first is kept",
        "last head": "grouped heads' gradients are not summed: only the last is kept",
        "mean head": "grouped heads' gradients are averaged, not summed",
        "bias whole": "the gradient of a broadcast bias is not summed",
        "bias first": "the gradient of a broadcast bias is not summed: one slice is kept",
        "bias mean": "the gradient of a broadcast bias is averaged, not summed",
        "bias scaled": "the gradient of the bias is multiplied by the scale",
    }

    def zero(c: Case) -> Results:
        return {name: 0 * value for name, value in _backward(c, "").items()}

    def poisoned(c: Case) -> Results | None:
        return (
            {name: UNPREDICTABLE + 0 * x for name, x in _backward(c, "").items()}
            if empty_rows(c).any()
            else None
        )

    return {
        **{label: partial(_backward, slip=slip) for slip, label in slips.items()},
        **{
            f"the backward pass rebuilds the weights without {name}": partial(
                _backward, slip=name, fused=True
            )
            for name in FORGOTTEN
        },
        "a gradient is missing: it is zero, as if the input were detached": zero,
        "a fully masked row spoils the backward pass": poisoned,
    }
