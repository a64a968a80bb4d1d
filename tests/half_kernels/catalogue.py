"""Attention kernels in half precision, honest and broken, for measuring a checker."""

import numpy as np

from tests.half_kernels import bugs_backward, bugs_forward, bugs_layout
from tests.half_kernels.kernels import MAKERS

BUGS = bugs_forward.BUGS | bugs_backward.BUGS | bugs_layout.BUGS

# One call to a fresh kernel does not show these.
STATEFUL = frozenset(
    {
        "scale_cached_by_shape",
        "output_buffer_reused",
        "dk_workspace_not_cleared",
        "statistics_shared_between_calls",
        "boundaries_cached_by_shape",
    }
)


def build(interface, dtype, bug=None):
    """A kernel that shares no state with any other."""
    if interface not in MAKERS:
        raise ValueError(f"unknown interface {interface!r}")
    if dtype not in ("bfloat16", "float16", "float32", "float64"):
        raise ValueError(f"unknown dtype {dtype!r}")
    if bug is not None and (bug not in BUGS or BUGS[bug].interface != interface):
        raise ValueError(f"{bug!r} is not a bug of the {interface!r} interface")
    return MAKERS[interface](dtype, bug)


def _other_call(kernel, args, upstream):
    """The same shapes with other values, the default options and reversed boundaries."""
    q, k, v, *bounds = args
    _, backward = kernel(-q, k, v, *(cu[-1] - cu[::-1] for cu in bounds))
    if upstream is not None:
        backward(*upstream)


def _results(name, kernel, args, options, upstream):
    if name in STATEFUL:
        _other_call(kernel, args, upstream)
    returned = kernel(*args, **options)
    if BUGS[name].interface in ("split", "paged"):
        return [returned]
    if name in STATEFUL:
        _other_call(kernel, args, upstream)
    forward, backward = returned
    results = list(forward) if BUGS[name].interface == "lse" else [forward]
    return results if upstream is None else [*results, *backward(*upstream)]


def _rms_error(x, truth):
    # Equal infinities, as in the lse of an empty row, are no error.
    error = np.subtract(x, truth, out=np.zeros_like(truth), where=x != truth)
    return float(np.sqrt(np.mean(error**2))) if np.isfinite(error).all() else np.inf


def error_ratio(name, dtype):
    """The broken kernel's RMS error over the honest one's, in the result where that is largest."""
    bug = BUGS[name]
    inputs = bug.witness(dtype)
    runs = [
        _results(name, build(bug.interface, *variant), *inputs)
        for variant in ((dtype, name), (dtype,), ("float64",))
    ]
    ratios = []
    for broken, honest, truth in zip(*runs, strict=True):
        error, usual = _rms_error(broken, truth), _rms_error(honest, truth)
        if usual == np.inf:
            raise ValueError(f"the honest kernel is not finite on the witness of {name!r}")
        ratios.append(error / usual if usual else np.inf if error else 1.0)
    return max(ratios)
