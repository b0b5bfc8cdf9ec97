"""Rules for calls and branches. Their bodies close over the tracked operands."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from . import _blocks, _compat, _control
from ._array import ScaledArray, with_leaves
from ._dtypes import FLOAT32
from ._lazy import Lazy
from ._op import Op, Rule
from ._value import Cell, Value, common_storage, wide


def _call(op: Op, *operands: Any) -> list[Any]:
    return op.interpreter.run(_control.called_jaxpr(op.eqn), operands)


def _jit(op: Op, *operands: Any) -> list[Any]:
    return _control.inline_jit(op.eqn, operands, op.interpreter.run, _constrain)


def _constrain(x: Any, sharding: Any) -> Any:
    if not isinstance(x, Value):
        return lax.with_sharding_constraint(x, sharding)
    return x.holding(lax.with_sharding_constraint(x.held, sharding))


class _Results:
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


def _results(op: Op) -> _Results:
    # Inside shard_map, the scales of different branches would not vary over the same mesh axes.
    return _Results(op, scales=not jax.sharding.get_abstract_mesh().manual_axes)


def _checkpoint(op: Op, *operands: Any) -> list[Any]:
    results = _results(op)
    body: Callable[[], Any] = lambda: results.export(op.interpreter.run(op.params["jaxpr"], operands))  # noqa: E731
    return results.track(*_control.checkpoint(op.eqn, body))


def _cond(op: Op, index: Any, *operands: Any) -> list[Any]:
    results = _results(op)
    exported = _control.switch(op.eqn, index, lambda jaxpr: results.export(op.interpreter.run(jaxpr, operands)))
    return results.track(*exported)


def _shard_map(op: Op, *operands: Any) -> list[Any]:
    """Narrow data goes in under a scale that every shard shares. Results come out unrounded."""
    options, results = _compat.shard_map_options(op.params), _Results(op, scales=False)
    entering = [_enter_shards(x, spec) for x, spec in zip(operands, options["in_specs"], strict=True)]

    def body(*shards: Any) -> tuple[Any, ...]:
        args = [_shard_of(x, shard) for x, shard in zip(operands, shards, strict=True)]
        return results.export(op.interpreter.run(op.params["jaxpr"], args))[0]

    mapped = jax.shard_map(body, **(options | {"in_specs": tuple(spec for _, spec in entering)}))
    return results.track(mapped(*(x for x, _ in entering)))


def _enter_shards(x: Any, spec: PartitionSpec) -> tuple[Any, Any]:
    if isinstance(x, Value) and x.packed is not None and x.packed.block_shape is None:
        return x.packed, with_leaves(x.packed, spec, PartitionSpec())
    return wide(x) if isinstance(x, Value | Cell) else x, spec


def _shard_of(x: Any, shard: Any) -> Any:
    if isinstance(x, Cell):
        return Cell(shard, x.storage)
    if not isinstance(x, Value):
        return shard
    if isinstance(shard, ScaledArray):
        return Value.of(shard, x.storage).but(dtype=x.dtype, masked=x.masked)
    return Value(x.dtype, x.storage, None, shard, x.blocks, masked=x.masked)


_INLINE = "interpreted in place"

RULES = {
    "jit": Rule(_jit, _INLINE),
    **dict.fromkeys((*_compat.PLAIN_CALLS, "call_hi_primitive"), Rule(_call, _INLINE)),
    # A derivative taken inside scalify has used the custom rule already; one taken outside reads the original.
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), Rule(_call, _INLINE)),
    "remat2": Rule(_checkpoint, "body interpreted; policy and barrier kept"),
    "cond": Rule(_cond, "branches interpreted"),
    "shard_map": Rule(_shard_map, "body interpreted on each shard"),
}
