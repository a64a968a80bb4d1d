"""Let a PyTorch or JAX function, with its autograd, take NumPy arrays.

An adapted function returns (output, backward), like a layer of refbn.nn. Neither library is
imported until one is called.
"""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np

from refbn.errors import InputError
from refbn.nn.layer import Array


class ChangedInput(Exception):
    """The function wrote to the argument that this names."""


@dataclass(frozen=True)
class Adapter:
    function: Callable[..., Any]
    library: str  # "torch" or "jax"
    device: str = "cpu"
    dtype: str | None = None  # of floats; a check sets it, since float32 may stand for bfloat16
    gradients: bool = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments: dict[Any, Any] = dict(enumerate(args))
        arguments.update(kwargs)
        floats = [key for key, value in arguments.items() if _is_float_array(value)]
        run = _run_torch if self.library == "torch" else _run_jax
        return run(self, arguments, floats)

    def call(self, arguments: dict[Any, Any]) -> Any:
        positional = [value for key, value in arguments.items() if isinstance(key, int)]
        return self.function(
            *positional, **{k: v for k, v in arguments.items() if isinstance(k, str)}
        )


def from_torch(function: Callable[..., Any], *, device: str = "cpu") -> Adapter:
    """Arrays become tensors on the device, with their strides. No autograd, no gradient check."""
    return Adapter(function, "torch", str(device))


def from_jax(function: Callable[..., Any], *, device: str = "cpu") -> Adapter:
    """Arrays go to the device, such as "cpu", "gpu" or "gpu:1". Gradients come from jax.vjp."""
    return Adapter(function, "jax", str(device))


def prepared(adapter: Adapter, dtype: str, gradients: bool) -> Adapter:
    """The adapter for one check. A missing library or device is no fault of the function's."""
    try:
        library = importlib.import_module(adapter.library)
        if adapter.library == "torch":
            library.zeros(1, device=adapter.device)
        else:
            _jax_device(library, adapter.device)
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"cannot use {adapter.library} on {adapter.device!r}: {cause}") from None
    return replace(adapter, dtype=dtype, gradients=gradients)


def is_jax_array(returned: Any) -> bool:
    """Of a function's result, or the first of several."""
    first = returned[0] if isinstance(returned, tuple) and returned else returned
    return "jax" in sys.modules and isinstance(first, sys.modules["jax"].Array)


def _run_torch(adapter: Adapter, arguments: dict[Any, Any], floats: list[Any]) -> Any:
    torch = importlib.import_module("torch")

    def tensor(array: Array) -> Any:
        plain = torch.from_numpy(array.copy())
        dtype = (
            getattr(torch, adapter.dtype)
            if adapter.dtype and _is_float_array(array)
            else plain.dtype
        )
        if min(array.strides, default=1) <= 0:
            return plain.to(adapter.device, dtype)
        strides = [stride // array.itemsize for stride in array.strides]
        return torch.empty_strided(array.shape, strides, dtype=dtype, device=adapter.device).copy_(
            plain
        )

    def array(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(array, value))
        return value.detach().cpu().double().numpy() if torch.is_tensor(value) else value

    tensors = {
        key: tensor(value) for key, value in arguments.items() if isinstance(value, np.ndarray)
    }
    before = {key: value.clone() for key, value in tensors.items()}
    leaves = [tensors[key].requires_grad_(adapter.gradients) for key in floats]
    returned = adapter.call({**arguments, **tensors})
    for key, value in tensors.items():
        if not torch.equal(value, before[key]):
            raise ChangedInput(key)
    out = returned[0] if isinstance(returned, tuple | list) else returned
    if not (adapter.gradients and torch.is_tensor(out) and out.requires_grad):
        return array(returned)

    def backward(d_out: Array) -> Any:
        upstream = tensor(d_out).to(out.dtype)
        found = torch.autograd.grad(out, leaves, upstream, retain_graph=True, allow_unused=True)
        # An unused input has a gradient of zero. An unused option, such as a bias, is a constant.
        return tuple(
            np.zeros(arguments[key].shape) if grad is None and isinstance(key, int) else array(grad)
            for key, grad in zip(floats, found, strict=True)
        )

    return array(out), backward


def _run_jax(adapter: Adapter, arguments: dict[Any, Any], floats: list[Any]) -> Any:
    jax = importlib.import_module("jax")
    wide = any(np.dtype(np.float64) == arguments[key].dtype for key in floats)
    wide = adapter.dtype == "float64" if adapter.dtype else wide

    def put(value: Any) -> Any:
        if _is_float_array(value) and adapter.dtype:
            value = value.astype(getattr(jax.numpy, adapter.dtype))
        is_array = isinstance(value, np.ndarray)
        return jax.device_put(value, _jax_device(jax, adapter.device)) if is_array else value

    def array(value: Any) -> Any:
        return jax.tree.map(lambda leaf: np.asarray(leaf).astype(np.float64), value)

    with jax.enable_x64(wide):  # JAX would quietly turn float64 into float32
        placed = {key: put(value) for key, value in arguments.items()}
        if not (adapter.gradients and floats):
            return array(adapter.call(placed))

        def of_floats(*leaves: Any) -> Any:
            returned = adapter.call({**placed, **dict(zip(floats, leaves, strict=True))})
            return returned[0] if isinstance(returned, tuple | list) else returned

        out, pull_back = jax.vjp(of_floats, *(placed[key] for key in floats))

    def backward(d_out: Array) -> Any:
        with jax.enable_x64(wide):
            return array(pull_back(put(d_out).astype(out.dtype)))

    return array(out), backward


def _jax_device(jax: ModuleType, name: str) -> Any:
    platform, _, index = name.partition(":")
    return jax.devices(platform)[int(index or 0)]


def _is_float_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"
