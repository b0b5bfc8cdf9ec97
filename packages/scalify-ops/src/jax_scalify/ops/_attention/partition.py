"""Attention in a program that the compiler shares out among devices.

Each device gets whole sequences of some examples and heads, and runs its form on those alone. JAX's
own rule for cuDNN raises unless the operands arrive like that, and a loop over blocks would
exchange data for each of them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    SdyShardingRule,
    custom_partitioning,
)

from jax_scalify.typing import AnyJaxpr, AxisName, Mesh

Form = Callable[..., list[jax.Array]]
_Shapes = Sequence[Any]
_MATRIX = 2  # The last two axes of each array stay whole.


@functools.cache
def device_request() -> AnyJaxpr:
    """A jaxpr for a primitive to hold, so that `partitioned` can be used in its lowering.

    JAX tells a lowering of the devices and the mesh only if the program asks for them as this does.
    """
    identity = custom_partitioning(lambda x: x)
    identity.def_partition(lambda *_: None, sharding_rule="... -> ...")
    return jax.make_jaxpr(identity)(False)


def partitioned(form: Form, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """`form(*operands)`, where the first is the queries and all arrays have its leading axes.

    A result that lacks one of those axes, as the gradient of a bias may, is a sum along it.
    """
    leading = operands[0].shape[:-_MATRIX]
    results = jax.eval_shape(form, *operands)

    def partition(mesh: Mesh, given: _Shapes, _: _Shapes) -> tuple:
        axes = _mesh_axes(mesh, given[0])

        def sharding(x: Any) -> jax.NamedSharding:
            own = [axes[i] or None if _has_axis(x, i, leading) else None for i in range(x.ndim)]
            return jax.NamedSharding(mesh, jax.P(*own))

        def on_shards(*shards: jax.Array) -> list[jax.Array]:
            sums = []
            for part, whole in zip(form(*shards), results, strict=True):
                lacking = [i for i in range(len(leading)) if not _has_axis(whole, i, leading)]
                names = tuple(name for i in lacking for name in axes[i])
                sums.append(lax.psum(part, names))
            return sums

        return mesh, on_shards, [sharding(y) for y in results], tuple(map(sharding, operands))

    call = custom_partitioning(lambda *arrays: form(*arrays))
    call.def_partition(partition, sharding_rule=_rule(operands, results, leading))
    return call(*operands)


def _has_axis(x: Any, axis: int, leading: tuple[int, ...]) -> bool:
    """Whether an array varies along that leading axis of the queries. Keys lack the last."""
    return axis < x.ndim - _MATRIX and x.shape[axis] == leading[axis]


def _rule(operands: _Shapes, results: _Shapes, leading: tuple[int, ...]) -> SdyShardingRule:
    """The rule by which shardings spread: the arrays share their leading axes, and no others."""

    def mapping(x: Any, name: str) -> ArrayMapping:
        factors = []
        for axis in range(x.ndim):
            is_shared = _has_axis(x, axis, leading)
            factors.append(f"axis{axis}" if is_shared else f"{name}_{axis}")
        return ArrayMapping(*factors)

    return SdyShardingRule(
        tuple(mapping(x, f"operand{i}") for i, x in enumerate(operands)),
        tuple(mapping(y, f"result{i}") for i, y in enumerate(results)),
    )


def _mesh_axes(mesh: Mesh, queries: Any) -> list[tuple[AxisName, ...]]:
    """The mesh axes that split each leading axis.

    Those of the queries stay. One that splits their length or their depth, or an axis that it does
    not divide, moves to a leading axis that it divides, so that the devices still share the work.
    """
    leading = queries.shape[:-_MATRIX]
    chosen: list[tuple[AxisName, ...]] = [() for _ in leading]

    def place(name: AxisName, candidates: Sequence[int]) -> bool:
        for axis in candidates:
            if leading[axis] % math.prod(mesh.shape[x] for x in (*chosen[axis], name)) == 0:
                chosen[axis] += (name,)
                return True
        return False

    homeless = []
    spec = () if queries.sharding is None else queries.sharding.spec
    for axis, names in enumerate(spec):
        for name in jax.tree.leaves(names):
            if axis >= len(leading) or not place(name, [axis]):
                homeless.append(name)
    for name in homeless:
        place(name, range(len(leading)))
    return chosen
