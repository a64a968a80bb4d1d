"""Noise in PyTorch: a dispatch mode, which sees each operation of both passes."""

import copy
import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from refbn.oracle.engine.arrays import stored
from refbn.oracle.formulas.measuring import Ran, Results
from refbn.oracle.formulas.noise import Noise, not_understood
from refbn.oracle.formulas.trees import gradient_leaves, leaves, mapped
from refbn.oracle.user_code.adapters import as_tensor

# Operations by their names in ATen. Views are exact too, and other pointwise ones are compound.
EXACT = """clone copy contiguous _unsafe_view lift_fresh lift_fresh_copy cat stack unbind_copy
    repeat repeat_interleave flip roll tril triu diag_embed diagonal_backward constant_pad_nd
    reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d im2col pixel_shuffle
    index index_select index_copy index_fill gather embedding take masked_select masked_fill
    masked_scatter masked_scatter_backward scatter select_scatter slice_scatter select_backward
    slice_backward as_strided_scatter where neg abs amax amin aminmax maximum minimum fmax fmin
    clamp clamp_min clamp_max relu hardtanh nan_to_num copysign empty empty_like empty_strided
    new_empty new_empty_strided zeros zeros_like new_zeros ones ones_like new_ones full full_like
    new_full fill zero scalar_tensor eye arange _local_scalar_dense unsafe_split unsafe_chunk
    eq ne isnan isinf isfinite logical_and logical_or logical_not"""
STEPS = """lt le gt ge max min topk sort argsort argmax argmin kthvalue median cummax cummin floor
    ceil round trunc sign sgn searchsorted bucketize threshold threshold_backward hardtanh_backward
    max_pool2d_with_indices max_pool2d_with_indices_backward"""
ELEMENTARY = "add sub rsub mul div reciprocal sqrt rsqrt linspace _to_copy"
COMPOUND = """sum nansum mean prod var std var_mean std_mean cumsum cumprod logsumexp logcumsumexp
    linalg_vector_norm trace mm bmm mv dot addmm addmv addr baddbmm addbmm _softmax _safe_softmax
    _log_softmax native_layer_norm native_group_norm native_batch_norm _fused_rms_norm convolution
    nll_loss_forward nll_loss2d_forward mse_loss smooth_l1_loss huber_loss binary_cross_entropy
    binary_cross_entropy_with_logits gelu glu silu mish elu softplus leaky_relu hardswish
    hardsigmoid log_sigmoid_forward avg_pool2d _adaptive_avg_pool2d upsample_nearest2d
    upsample_bilinear2d col2im unfold_backward embedding_dense_backward _cdist_forward"""
# These add their last operand into their first, which is otherwise left as it is.
ACCUMULATING = "index_add index_put _index_put_impl _unsafe_index_put scatter_add scatter_reduce"
SORTS = {
    name: sort
    for sort, names in {
        "exact": EXACT,
        "step": STEPS,
        "elementary": ELEMENTARY,
        "compound": COMPOUND,
        "accumulating": ACCUMULATING,
    }.items()
    for name in names.split()
}


def is_array(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def run(
    function: Callable[..., Any], inputs: Sequence[Any], names: Sequence[str], noise: Noise | None
) -> Ran:
    """With `noise`, in float64. It works on copies, which for the kernel keep their strides."""
    torch = sys.modules["torch"]
    rounder = None if noise is None else _Rounder(noise)

    def given(x: Any) -> Any:
        if not is_array(x):
            return x
        own = copy.deepcopy(x.detach()) if rounder is None else rounder.as_input(x.detach())
        return own.requires_grad_(x.requires_grad)

    arguments = mapped(given, tuple(inputs))
    wanted = gradient_leaves(names, arguments)
    wanted = {name: x for name, x in wanted.items() if is_array(x) and x.requires_grad}
    with torch.enable_grad(), rounder.watching() if rounder else nullcontext():
        outputs = leaves(function(*arguments))
    if not wanted:
        return Ran(outputs)

    def backward(upstream: Results, layout: str) -> dict[str, Any]:
        ys = [outputs[name] for name in upstream]
        pairs = zip(upstream.values(), ys, strict=True)
        dys = [as_tensor(stored(dy, layout), y.dtype, y.device) for dy, y in pairs]
        dys = list(map(rounder.as_input, dys)) if rounder else dys
        with rounder.watching() if rounder else nullcontext():
            found = torch.autograd.grad(ys, list(wanted.values()), dys, materialize_grads=True)
        return dict(zip(wanted, found, strict=True))

    attached = [name for name, y in outputs.items() if is_array(y) and y.requires_grad]
    return Ran(outputs, backward, tuple(attached))


class _Rounder:
    """Runs operations in float64 with noise, and remembers the roundoff of each tensor's memory."""

    def __init__(self, noise: Noise) -> None:
        self.noise, self.torch = noise, sys.modules["torch"]
        self.roundoffs: dict[int, float] = {}

    def as_input(self, x: Any) -> Any:
        x = x.cpu() if x.device.type == "mps" else x  # which has no float64
        if not x.is_floating_point():
            return x.clone()
        wide = x.to(self.torch.float64, copy=True)
        self.roundoffs[wide.untyped_storage().data_ptr()] = self.noise.precision.u
        return wide

    @contextmanager
    def watching(self) -> Iterator[None]:
        attention = importlib.import_module("torch.nn.attention")
        usual = self.torch.get_default_dtype()
        self.torch.set_default_dtype(self.torch.float64)
        try:
            with attention.sdpa_kernel(attention.SDPBackend.MATH), _mode()(self):
                yield
        finally:
            self.torch.set_default_dtype(usual)

    def __call__(self, operation: Any, args: Any, keywords: dict[str, Any]) -> Any:
        name, sort, in_place = _classified(operation)
        if sort == "view":
            return operation(*args, **keywords)
        floats, u = [], self.noise.precision.w

        def widened(x: Any) -> Any:
            """A module's own weights come in their own dtype, and so does what a cast asks for."""
            nonlocal u
            dtype = x if isinstance(x, self.torch.dtype) else x.dtype if is_array(x) else None
            if dtype is None or not dtype.is_floating_point:
                return x
            if dtype.itemsize < 2:
                raise not_understood(f"the format {dtype}")
            u = max(u, self.torch.finfo(dtype).eps / 2)
            if x is dtype:
                return self.torch.float64
            u = max(u, self.roundoffs.get(x.untyped_storage().data_ptr(), 0))
            floats.append(x)
            return x if dtype is self.torch.float64 else x.double()

        target, (args, keywords) = args[0] if in_place else None, mapped(widened, (args, keywords))
        self.noise.steps += sort == "step" and bool(floats)
        result = self._with_noise(operation, name, sort, args, keywords, floats, u)
        if target is not None and target is not result:
            result = target.copy_(result)
        for each in result if isinstance(result, tuple | list) else [result]:
            if _is_float(each):
                self.roundoffs[each.untyped_storage().data_ptr()] = u
        return result

    def _with_noise(
        self,
        operation: Any,
        name: str,
        sort: str,
        args: Any,
        keywords: dict[str, Any],
        floats: list[Any],
        u: float,
    ) -> Any:
        terms = _terms(name, floats) if sort in ("compound", "accumulating") else 0

        def disturbed(x: Any) -> Any:
            if not _is_float(x):
                return x
            return self.noise.disturbed(
                x, u, terms, lambda r: self.torch.from_numpy(r).to(x.device)
            )

        if sort == "accumulating":
            return operation(args[0], *mapped(disturbed, args[1:]), **keywords)
        if sort in ("compound", "pointwise"):
            result = operation(*mapped(disturbed, args), **keywords)
            return tuple(map(disturbed, result)) if isinstance(result, tuple) else disturbed(result)
        # To add zero is exact, and a backward pass adds up many arrays that are nearly all zeros.
        is_sum = name in ("add", "sub") and len(floats) == 2 and self.noise.gain
        rounds = self.torch.logical_and(*floats) if is_sum else None
        result = operation(*args, **keywords)
        if sort == "unknown" and any(map(_is_inexact, leaves(result).values())):
            raise not_understood(str(operation))
        if sort != "elementary" or not _is_float(result) or not (floats or name == "linspace"):
            self.noise.steps += name == "_to_copy" and bool(floats)  # a cast to whole numbers
            return result
        return disturbed(result) if rounds is None else disturbed(result).where(rounds, result)


@functools.cache
def _classified(operation: Any) -> tuple[str, str, bool]:
    """(its name, its sort, whether it writes to its first operand)"""
    tags, name = sys.modules["torch"].Tag, operation.overloadpacket.__name__
    in_place, name = name.endswith("_") and not name.endswith("__"), name.removesuffix("_")
    if tags.nondeterministic_seeded in operation.tags:
        raise not_understood(str(operation), is_random=True)
    if operation.is_view or tags.inplace_view in operation.tags:
        return name, "view", in_place
    if operation.namespace != "aten" or str(operation).endswith("out"):
        return name, "unknown", in_place
    forward = name.removesuffix("_data").removesuffix("_backward")
    is_backward = "compound" in (SORTS.get(forward), SORTS.get(f"{forward}_forward"))
    is_pointwise = tags.pointwise in operation.tags or forward in ("sigmoid", "tanh")
    other = "pointwise" if is_pointwise else "compound" if is_backward else "unknown"
    return name, "pointwise" if is_pointwise and is_backward else SORTS.get(name, other), in_place


@functools.cache
def _mode() -> Any:
    base: Any = importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode

    class Mode(base):  # type: ignore[misc]
        def __init__(self, rounder: _Rounder) -> None:
            super().__init__()
            self.rounder = rounder

        def __torch_dispatch__(
            self, operation: Any, types: Any, args: Any, kwargs: Any = None
        ) -> Any:
            return self.rounder(operation, args, kwargs or {})

    return Mode


def _terms(name: str, operands: Sequence[Any]) -> int:
    """At least as many as any result adds up. Only in float32 is this more than the rounding."""
    if name.endswith(("mm", "mv", "dot")):
        return int(operands[-2].shape[-1])
    largest = max(operands, key=lambda x: x.numel(), default=None)
    if largest is None or not largest.numel():
        return 0
    longest = max(largest.shape, default=1)
    return int(
        longest if "softmax" in name or "cum" in name else max(longest, largest.numel() // 16)
    )


def _is_float(x: Any) -> bool:
    return is_array(x) and bool(x.is_floating_point())


def _is_inexact(x: Any) -> bool:
    return _is_float(x) or (is_array(x) and bool(x.is_complex()))
