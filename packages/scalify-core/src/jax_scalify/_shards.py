"""The rule for `shard_map`."""

from typing import Any

import jax
from jax.sharding import PartitionSpec

from . import _compat
from ._array import ScaledArray, with_leaves
from ._calls import Results
from ._op import Op, Rule
from ._value import Cell, Value, wide


def _shard_map(op: Op, *operands: Any) -> list[Any]:
    """Narrow data goes in under a scale that every shard shares. Results come out unrounded."""
    options, results = _compat.shard_map_options(op.params), Results(op, scales=False)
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


RULES = {"shard_map": Rule(_shard_map, "body interpreted on each shard")}
