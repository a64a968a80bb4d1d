"""Noise in JAX: an interpreter of the jaxpr of both passes."""

import functools
import importlib
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from refbn.oracle.formulas.measuring import Ran, Results
from refbn.oracle.formulas.noise import Noise, not_understood
from refbn.oracle.formulas.trees import gradient_leaves, leaves, mapped
from refbn.oracle.user_code.adapters import dtype_name

# Primitives by their names. Any other with a floating result is refused.
EXACT = """reshape transpose broadcast_in_dim squeeze expand_dims concatenate stack unstack split
    tile pad rev slice dynamic_slice dynamic_update_slice gather scatter select_n neg abs max min
    reduce_max reduce_min cummax cummin clamp copy copy_p stop_gradient iota device_put name"""
STEPS = "lt le gt ge top_k sort argmax argmin floor ceil round sign"
ELEMENTARY = "add add_any sub mul div sqrt rsqrt square integer_pow convert_element_type"
COMPOUND = """exp exp2 expm1 log log1p logistic tanh sin cos tan sinh cosh asin acos atan atan2
    asinh erf erfc erf_inv lgamma digamma pow cbrt reduce_sum reduce_prod cumsum cumprod
    cumlogsumexp dot_general conv_general_dilated reduce_window_sum scatter-add"""
SORTS = {
    name: sort
    for sort, names in {"exact": EXACT, "step": STEPS, "once": ELEMENTARY, "many": COMPOUND}.items()
    for name in names.split()
}
CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")


class Value(NamedTuple):
    array: Any  # NumPy's, with floats in float64
    u: float  # the roundoff of what is computed from it


def is_array(value: object) -> bool:
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array)


def run(
    function: Callable[..., Any], inputs: Sequence[Any], names: Sequence[str], noise: Noise | None
) -> Ran:
    """With `noise`, in float64. Each floating input has a gradient."""
    jax = sys.modules["jax"]
    wanted = {k: x for k, x in gradient_leaves(names, inputs).items() if _is_float_array(x)}

    def of_floats(*floats: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """(the floating results, the others)"""
        given = iter(floats)
        arguments = mapped(lambda x: next(given) if _is_float_array(x) else x, tuple(inputs))
        found = {k: jax.numpy.asarray(y) for k, y in leaves(function(*arguments)).items()}
        order.update(dict.fromkeys(found))  # JAX sorts the keys of a dict
        others = {k: y for k, y in found.items() if not _is_float_array(y)}
        return {k: y for k, y in found.items() if k not in others}, others

    def pulled_back(floats: Any, upstream: Any) -> Any:
        outputs, pull_back, _ = jax.vjp(of_floats, *floats, has_aux=True)
        return pull_back({k: jax.numpy.asarray(upstream[k], y.dtype) for k, y in outputs.items()})

    def evaluated(f: Callable[..., Any], *arguments: Any) -> Any:
        if noise is None:
            return f(*arguments)
        with jax.enable_x64(True):
            arguments = jax.tree.map(lambda x: np.asarray(x).astype(np.float64), arguments)
            closed, shapes = jax.make_jaxpr(f, return_shape=True)(*arguments)
            given = [Value(x, noise.precision.u) for x in jax.tree.leaves(arguments)]
            found = [value.array for value in _interpret(closed, given, noise)]
        return jax.tree.unflatten(jax.tree.structure(shapes), found)

    def backward(upstream: Results, layout: str) -> dict[str, Any]:
        found = evaluated(pulled_back, list(wanted.values()), dict(upstream))
        return dict(zip(wanted, found, strict=True))

    order: dict[str, None] = {}
    floats, others = evaluated(of_floats, *wanted.values())
    outputs = {name: (floats | others)[name] for name in order}
    return Ran(
        outputs, backward if wanted else None, tuple(name for name in order if name in floats)
    )


def _interpret(closed: Any, arguments: Sequence[Value], noise: Noise) -> list[Value]:
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    known |= {v: _constant(c, noise) for v, c in zip(jaxpr.constvars, constants, strict=True)}

    def read(variable: Any) -> Value:
        return _constant(variable.val, noise) if hasattr(variable, "val") else known[variable]

    for equation in jaxpr.eqns:
        results = _apply(equation, list(map(read, equation.invars)), noise)
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(equation: Any, operands: list[Value], noise: Noise) -> list[Value]:
    name, settings = equation.primitive.name, dict(equation.params)
    if name in CALLS:
        return _interpret(settings.get("jaxpr") or settings["call_jaxpr"], operands, noise)
    if name == "cond":
        return _interpret(settings["branches"][int(operands[0].array)], operands[1:], noise)
    if name == "scan":
        return _scan(operands, settings, noise)
    sort, arrays = SORTS.get(name), [each.array for each in operands]
    kinds = {np.dtype(each.aval.dtype).kind for each in equation.outvars if "random" not in name}
    if "random" in name or (sort is None and not kinds <= set("biu")):
        raise not_understood(name, is_random="random" in name)
    u = max([noise.precision.w, *(each.u for each in operands)])
    has_floats = any(map(_is_float_array, arrays))
    noise.steps += has_floats and (sort == "step" or ("new_dtype" in settings and "i" in kinds))
    for key in settings.keys() & {"new_dtype", "dtype", "preferred_element_type"}:
        if settings[key] is not None and "float" in (asked := np.dtype(settings[key])).name:
            if asked.itemsize < 2:
                raise not_understood(f"the format {asked}")
            u = max(u, float(sys.modules["jax"].numpy.finfo(asked).eps) / 2)
            settings[key] = np.dtype(np.float64)
    terms = _terms(equation, arrays) if sort == "many" else 0

    def disturbed(x: Any) -> Any:
        return noise.disturbed(np.asarray(x), u, terms) if _is_float_array(x) else np.asarray(x)

    if sort == "once" and len(arrays) == 2:
        arrays = [
            np.float64(noise.constant(float(x), u)) if not own and _is_number(x) else x
            for x, own in operands
        ]
    if name == "scatter-add":  # it carries its own addition, which was traced in another dtype
        layout = {key: settings[key] for key in ("dimension_numbers", "mode")}
        lax = importlib.import_module("jax.lax")
        return [Value(np.asarray(lax.scatter_add(*arrays[:2], disturbed(arrays[2]), **layout)), u)]
    found = equation.primitive.bind(
        *map(disturbed if sort == "many" else np.asarray, arrays), **settings
    )
    results = list(map(np.asarray, found if equation.primitive.multiple_results else [found]))
    if sort == "many" or (sort == "once" and has_floats):
        rounds = np.logical_and(*arrays) if name in ("add", "add_any", "sub") else True
        results = [np.where(rounds, disturbed(each), each) for each in results]  # zero adds exactly
    return [Value(each, u) for each in results]


def _scan(operands: list[Value], settings: dict[str, Any], noise: Noise) -> list[Value]:
    n_constants, n_carried = settings["num_consts"], settings["num_carry"]
    ends = itertools.pairwise([0, n_constants, n_constants + n_carried, None])
    constants, carried, sequences = (operands[start:end] for start, end in ends)
    times, found = range(settings["length"]), {}
    for t in reversed(times) if settings["reverse"] else times:
        now = [Value(each.array[t], each.u) for each in sequences]
        results = _interpret(settings["jaxpr"], [*constants, *carried, *now], noise)
        carried, found[t] = results[:n_carried], results[n_carried:]
    stacked = zip(*(found[t] for t in times), strict=True)
    return carried + [Value(np.stack([v.array for v in own]), own[-1].u) for own in stacked]


def _constant(value: Any, noise: Noise) -> Value:
    """Weights that the function closes over may be in half precision."""
    if not _is_float_array(array := np.asarray(value)):
        return Value(array, 0.0)
    is_half = array.ndim and array.itemsize == 2
    return Value(array.astype(np.float64), noise.precision.u if is_half else 0.0)


def _terms(equation: Any, arrays: Sequence[Any]) -> int:
    """How many terms each result adds up."""
    name, settings, shape = equation.primitive.name, equation.params, np.shape(arrays[0])
    if name == "dot_general":
        return math.prod(shape[axis] for axis in settings["dimension_numbers"][0][0])
    if name == "conv_general_dilated":
        return int(arrays[1].size // arrays[1].shape[settings["dimension_numbers"].rhs_spec[0]])
    if name == "scatter-add":
        return len(arrays[1])
    axes = settings.get("axes", [settings["axis"]] if "axis" in settings else [])
    return functools.reduce(lambda n, axis: n * shape[axis], axes, int(bool(axes)))


def _is_number(x: Any) -> bool:
    return _is_float_array(x) and x.ndim == 0


def _is_float_array(x: Any) -> bool:
    return hasattr(x, "dtype") and "float" in dtype_name(x)
