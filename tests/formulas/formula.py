"""What a formula is, and the parts from which its imitation kernels are built."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.autograd.function import once_differentiable

TOO_LARGE = "a gradient 3% too large"
STRIDES = "upstream strides ignored"  # This shows only under a gradient that is not contiguous.
UNSCALED = "upstream gradient taken as one"  # This shows only when the loss is scaled.


@dataclass(frozen=True)
class Formula:
    """A reference, its inputs, and kernels that compute it rightly and wrongly.

    A broken kernel whose name ends in " (half only)" is right in float32.
    """

    name: str
    inputs: Callable[[int, torch.dtype], tuple]
    reference: Callable
    honest: dict[str, Callable]
    broken: dict[str, Callable]


class Draw:
    """Seeded tensors, drawn in float32 so that every dtype rounds the same numbers."""

    def __init__(self, seed, dtype):
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype = dtype

    def raw(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float32)

    def leaf(self, tensor):
        return tensor.to(self.dtype).requires_grad_()

    def normal(self, *shape, std=1.0, mean=0.0):
        return self.leaf(self.raw(*shape) * std + mean)

    def gain(self, size):
        return self.normal(size, std=0.1, mean=1.0)


def fuse(body, *, inflate=None, strides=True, loss=False, low=False, **options):
    """Make a kernel that loads its arguments as float32 and stores in their dtype.

    `body(*arguments, **options)` returns its output and a function from the upstream gradients
    to the gradients of the leading arguments. Keeping each bug as an option of the honest body
    means that a broken kernel differs from the honest one by that bug alone.

    `inflate` is the position of an argument whose gradient is made 3% too large, `strides=False`
    misreads the upstream gradient, `loss` keeps the output in float32, and `low` passes the
    inputs' dtype to the body as `acc`, the dtype of its accumulator.
    """

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *arguments):
            ctx.dtype, ctx.count = arguments[0].dtype, len(arguments)
            extra = {"acc": ctx.dtype} if low else {}
            output, ctx.pull = body(*map(_load, arguments), **options, **extra)
            dtype = torch.float32 if loss else ctx.dtype
            if isinstance(output, tuple):
                return tuple(_store(part, dtype) for part in output)
            return _store(output, dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, *upstream):
            if not strides:
                upstream = map(_as_if_contiguous, upstream)
            gradients = list(ctx.pull(*map(_load, upstream)))
            if inflate is not None:
                gradients[inflate] = gradients[inflate] * 1.03
            stored = [_store(gradient, ctx.dtype) for gradient in gradients]
            return (*stored, *[None] * (ctx.count - len(stored)))

    def kernel(*arguments):
        return Kernel.apply(*arguments)

    return kernel


def _load(value):
    if torch.is_tensor(value) and value.is_floating_point():
        return value.detach().float().contiguous()
    return value


def _store(tensor, dtype):
    # The copy keeps a caller's writes away from what the backward pass has saved.
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _as_if_contiguous(tensor):
    """Read memory in order from the first element, with zeros for what lies past its end."""
    held = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    count = min(held, tensor.numel())
    flat = tensor.new_zeros(tensor.numel())
    flat[:count] = tensor.as_strided((count,), (1,))
    return flat.view(tensor.shape)


def tiles(length, size, *, partial=True):
    """Slices that cover a length; `partial=False` counts them by floor division."""
    stop = length if partial else length // size * size
    return [slice(start, min(start + size, length)) for start in range(0, stop, size)]


def accumulate(parts, acc=torch.float32):
    """Add in order, rounding the running total to `acc` after each part."""
    total = 0.0
    for part in parts:
        total = (total + part).to(acc).float()
    return total


def sum_rows(matrix, block=16, *, partial=True, acc=torch.float32):
    """Sum over rows as a kernel does, with one partial sum for each block of rows."""
    blocks = tiles(len(matrix), block, partial=partial)
    return accumulate((matrix[rows].sum(0) for rows in blocks), acc)


def online_logsumexp(x, tile, *, partial=True, rescale=True):
    """Reduce the last axis in one pass, with a running maximum and a running sum."""
    peak = torch.full_like(x[..., :1], -torch.inf)
    total = torch.zeros_like(peak)
    for columns in tiles(x.shape[-1], tile, partial=partial):
        new_peak = torch.maximum(peak, x[..., columns].amax(-1, keepdim=True))
        if rescale:
            total = total * (peak - new_peak).exp()
        total = total + (x[..., columns] - new_peak).exp().sum(-1, keepdim=True)
        peak = new_peak
    return peak + total.log()


def silu_slope(x, *, whole=True):
    """The derivative of SiLU; `whole=False` treats its sigmoid as a constant."""
    s = x.sigmoid()
    return s * (1 + x * (1 - s)) if whole else s
