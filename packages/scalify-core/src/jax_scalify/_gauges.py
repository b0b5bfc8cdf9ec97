"""Gauges: readings that Scalify leaves in a program only while `monitor` traces it.

A gauge passes its first operand on unchanged. So it is dead code wherever that array is, and a cast
that nothing reads is not reported.
"""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ._aliases import Operand
from ._dtypes import FLOAT32, bits_of, floats_of

# Part of jit's cache key, so that a trace with gauges never serves an ordinary call.
monitoring = jax.make_user_context(False)

# An update is measured on whole rows that hold at least this many entries. Reading all of the state
# again would take a GPU several percent of a step.
_SAMPLE = 2**14
# The rows that remain are a multiple of this, so that they stay sharded as they were.
_SHARDS = 8
_EXPONENT = np.uint32(0x7F800000)

gauge_p = Primitive("scalify_gauge")


def gauge(
    data: jax.Array,
    kind: Literal["operand", "update"],
    reading: Sequence[Operand],
    *old: jax.Array,
) -> jax.Array:
    """`data`, with a reading for the monitor.

    Args:
      data: the narrow array that was measured.
      kind: what it is.
      reading: a maximum, and then some sums. Several readings make one by `combined`.
      old: for an update, the array that `data` replaces, by which it gets its name.
    """
    values = jnp.stack([jnp.asarray(x, FLOAT32) for x in reading])
    return gauge_p.bind(data, values, *old, kind=kind)


def combined(readings: jax.Array, axes: Sequence[int]) -> jax.Array:
    """The readings along some of the leading `axes`, as one."""
    if not axes:
        return readings
    largest = jnp.max(readings[..., :1], axes, initial=0)
    return jnp.concatenate([largest, jnp.sum(readings[..., 1:], axes)], -1)


def totals(terms: Sequence[jax.Array]) -> list[Operand]:
    """The reading that arrays of one shape add up to: the maximum of the first, and the sums.

    It is one reduction, because each would cost a GPU a kernel or two.
    """

    def together(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> list[jax.Array]:
        return [lax.max(a[0], b[0]), *map(lax.add, a[1:], b[1:])]

    return lax.reduce(list(terms), [np.float32(0)] * len(terms), together, range(terms[0].ndim))


def update_reading(old: jax.Array, new: jax.Array, epsilon: Operand) -> list[Operand]:
    """The reading of a state: the sum of its changes, and the sum of its rounding steps.

    `epsilon` is the step of its format at 1.
    """
    old, new = (lax.stop_gradient(x).astype(FLOAT32) for x in (old, new))
    change = abs(new - old)
    binade = floats_of(bits_of(jnp.maximum(abs(old), abs(new))) & _EXPONENT)
    terms = [jnp.where(jnp.isfinite(change), x, 0) for x in (change, binade * epsilon)]
    return totals([jnp.zeros_like(change), *terms])


def sampling_stride(x: jax.Array) -> int:
    """Of how many rows of `x` one is enough to measure an update. With 1, all are read."""
    if x.ndim < 2 or not isinstance(x.size, int) or any(jax.typeof(x).sharding.spec):
        return 1
    stride = 1
    while x.shape[-2] % (2 * stride * _SHARDS) == 0 and x.size >= 2 * stride * _SAMPLE:
        stride *= 2
    return stride


def some_rows(x: jax.Array, stride: int) -> jax.Array:
    """Every `stride`-th row of `x`, from each matrix that it stacks."""
    return lax.slice_in_dim(x, 0, None, stride, axis=x.ndim - 2)


def _batch(
    operands: list[jax.Array], axes: list[int | None], **params: Any
) -> tuple[jax.Array, int | None]:
    data, values, *old = operands
    if axes[1] is not None:
        values = combined(jnp.moveaxis(values, axes[1], 0), [0])
    return gauge_p.bind(data, values, *old, **params), axes[0]


gauge_p.def_impl(lambda data, *_, kind: data)
gauge_p.def_abstract_eval(lambda data, *_, kind: data)
mlir.register_lowering(gauge_p, lambda _, data, *__, kind: [data])
batching.primitive_batchers[gauge_p] = _batch
ad.primitive_jvps[gauge_p] = lambda xs, tangents, kind: (gauge_p.bind(*xs, kind=kind), tangents[0])
