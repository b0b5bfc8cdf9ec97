"""Running a rule that is written on ScaledArrays: `rule(*operands, **params)`."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ._array import ScaledArray, assemble, is_scaled
from ._dtypes import is_array, is_float, wide_dtype
from ._lazy import Lazy
from ._narrowing import decode, float_scale
from ._op import Op
from ._pow2 import pow2_round
from ._value import Value, wide
from ._walk import current_site


def near_unit(x: Any) -> Any:
    """An operand as a ScaledArray with one scale and float32 data near 1, which a rule cannot overflow."""
    if not isinstance(x, Value) or not is_float(x.dtype):
        return wide(x)
    packed = x.packed
    if packed is not None and packed._dtype is None and packed.block_shape is None:
        return assemble(packed._data.astype(wide_dtype(x.dtype)), float_scale(packed))
    largest = x.peak()
    scale = jnp.where(largest > 0, pow2_round(largest), 1)
    if x.expected is not None:
        reach = largest / x.expected()
        scale = jnp.where((reach >= 2.0**-7) & (reach <= 2.0**7), x.expected(), scale)
    return assemble(x.wide() / scale, scale)


def named_params(rule: Callable[..., Any], operands: int, params: dict[str, Any]) -> dict[str, Any]:
    """Those of `params` that `rule` names, so that a primitive can gain one without breaking its rule."""
    try:
        parameters = inspect.signature(rule).parameters
    except ValueError:  # a builtin without a signature
        return {}
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    taken = [p.name for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD][:operands]
    return {key: value for key, value in params.items() if (takes_all or key in parameters) and key not in taken}


def adopt(op: Op, results: Any, author: str) -> list[Any]:
    """Check the plain or scaled results that `author` computed for `op`, and track them as unmeasured."""
    results = list(results) if isinstance(results, tuple | list) else [results]
    avals = [var.aval for var in op.eqn.outvars]
    if len(results) != len(avals):
        raise TypeError(f"{author} returned {len(results)} results, not {len(avals)}, at {current_site().source}.")
    tracked = []
    for i, (y, aval) in enumerate(zip(results, avals, strict=True)):
        is_result = is_scaled(y) or is_array(y)
        if not is_result or y.shape != aval.shape or y.dtype not in (aval.dtype, wide_dtype(aval.dtype)):
            got = f"shape {y.shape} and dtype {y.dtype}" if is_result else repr(y)
            raise TypeError(
                f"{author} returned {got}, but the program expects shape {aval.shape} and dtype {aval.dtype}, "
                f"at {current_site().source}."
            )
        tracked.append(_track(op, y, i) if is_scaled(y) else op.result(wide(y), i))
    return tracked


def _track(op: Op, y: ScaledArray, index: int) -> Any:
    if y.block_shape is not None:
        return op.result(decode(y), index, blocks=y.block_shape)
    scale: Lazy[jax.Array] = Lazy(lambda: float_scale(y))
    return op.result(decode(y), index, expected=scale)


def run_plugin_rule(op: Op, rule: Callable[..., Any], plugin: str) -> list[Any]:
    results = rule(*map(near_unit, op.operands), **named_params(rule, len(op.operands), op.params))
    return adopt(op, results, f"The rule for {op.name} from the plugin {plugin!r}")
