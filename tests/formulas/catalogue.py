"""Every formula, in a fixed order."""

from tests.formulas import activations, losses, mixtures, norms, products, scans
from tests.formulas.formula import Formula

FORMULAS: list[Formula] = [
    norms.LAYER_NORM,
    norms.RMS_NORM,
    norms.GROUP_NORM,
    norms.RESIDUAL_RMS_NORM,
    activations.SOFTMAX,
    activations.SWIGLU,
    activations.BIAS_GELU,
    activations.ROTARY,
    losses.CROSS_ENTROPY,
    losses.LINEAR_CROSS_ENTROPY,
    losses.KL_DIVERGENCE,
    products.LONG_PRODUCT,
    products.GROUPED_PRODUCT,
    scans.GATED_SCAN,
    scans.CUMULATIVE_SUM,
    products.CAUSAL_CONVOLUTION,
    products.IMAGE_CONVOLUTION,
    mixtures.MIXTURE,
]
