"""Check a kernel of tests/half_kernels, with the settings that say what it supports."""

from refbn import oracle
from tests.half_kernels.catalogue import build

CHECKS = {"packed": oracle.check_packed_attention, "paged": oracle.check_paged_attention}
FUSED = {"unrounded": ["q", "scores", "lse", "sums"]}  # true of the honest ones


def check_half(interface, dtype, bug=None, **settings):
    supported = {"grouped": True, "open_window": -1, "hidden_nan": True, "lse": interface == "lse"}
    check = CHECKS.get(interface, oracle.check_attention)
    return check(build(interface, dtype, bug), dtype=dtype, **supported | settings)
