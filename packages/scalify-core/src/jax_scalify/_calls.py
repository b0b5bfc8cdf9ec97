"""Rules for calls and branches. Their bodies close over the tracked operands."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from . import _blocks, _compat, _control
from ._dtypes import FLOAT32, is_narrow
from ._lazy import Lazy
from ._op import Op, Rule
from ._value import Value, common_storage, wide
from ._walk import calls_jax_function

# These take a float apart, which only a dtype that holds the value can do.
_READ_BITS: dict[str, Callable[..., Any]] = {"frexp": jnp.frexp, "ldexp": jnp.ldexp}


def _call(op: Op, *operands: Any) -> list[Any]:
    return op.interpreter.run(_control.called_jaxpr(op.eqn), operands)


def _jit(op: Op, *operands: Any) -> list[Any]:
    name = op.params["name"]
    if name in _READ_BITS and calls_jax_function(op.eqn) and is_narrow(op.dtype()):
        return op.results(jax.tree.leaves(_READ_BITS[name](*map(wide, operands))))
    return _control.inline_jit(op.eqn, operands, op.interpreter.run, _constrain)


def _constrain(x: Any, sharding: Any) -> Any:
    if not isinstance(x, Value):
        return lax.with_sharding_constraint(x, sharding)
    return x.holding(lax.with_sharding_constraint(x.held, sharding))


class Results:
    """Takes tracked results out of one or more bodies, unrounded, and tracks them again outside."""

    def __init__(self, op: Op, scales: bool = True) -> None:
        self._op, self._scales = op, scales
        self._seen: list[list[Any]] = []

    def export(self, results: list[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        self._seen.append([(y.storage, y.blocks, y.masked) if isinstance(y, Value) else None for y in results])
        return tuple(map(wide, results)), tuple(map(self._scale, results)) if self._scales else ()

    def _scale(self, y: Any) -> jax.Array:
        # The base rules decide a scale only where the function sees the storage dtype. Zero is no scale.
        known = isinstance(y, Value) and y.expected is not None and y.dtype == y.storage
        return y.expected() if known else jnp.zeros((), FLOAT32)

    def track(self, arrays: tuple[Any, ...], scales: tuple[Any, ...] = ()) -> list[Any]:
        def one(i: int, y: Any) -> Any:
            dtype, facts = self._op.dtype(i), [seen[i] for seen in self._seen if seen[i] is not None]
            if not facts:
                return y if y.dtype == dtype else y.astype(dtype)
            storages, blocks, masked = zip(*facts, strict=True)
            expected = Lazy(lambda: scales[i]) if scales else None
            return Value(dtype, common_storage(storages), None, y, _blocks.common(blocks), expected, None, any(masked))

        return [one(i, y) for i, y in enumerate(arrays)]


def _results(op: Op) -> Results:
    # Inside shard_map, the scales of different branches would not vary over the same mesh axes.
    return Results(op, scales=not jax.sharding.get_abstract_mesh().manual_axes)


def _checkpoint(op: Op, *operands: Any) -> list[Any]:
    results = _results(op)
    body: Callable[[], Any] = lambda: results.export(op.interpreter.run(op.params["jaxpr"], operands))  # noqa: E731
    return results.track(*_control.checkpoint(op.eqn, body))


def _cond(op: Op, index: Any, *operands: Any) -> list[Any]:
    results = _results(op)
    exported = _control.switch(op.eqn, index, lambda jaxpr: results.export(op.interpreter.run(jaxpr, operands)))
    return results.track(*exported)


_INLINE = "interpreted in place"

RULES = {
    "jit": Rule(_jit, _INLINE),
    **dict.fromkeys((*_compat.PLAIN_CALLS, "call_hi_primitive"), Rule(_call, _INLINE)),
    # A derivative taken inside scalify has used the custom rule already; one taken outside reads the original.
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), Rule(_call, _INLINE)),
    "remat2": Rule(_checkpoint, "body interpreted; policy and barrier kept"),
    "cond": Rule(_cond, "branches interpreted"),
}
