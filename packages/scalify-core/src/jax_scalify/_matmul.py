"""A matmul of narrow operands, with float32 accumulation.

The CPU multiplies only float32. Its form here gives XLA plain float32 matrices, scaled as they are
widened, because XLA transposes other operands in slow fused loops.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ._codes import E4M3, E5M2
from ._dtypes import FLOAT32, times
from ._matrices import as_matrix, dot, free_shape
from ._narrowing import ceiling
from ._tiles import by_tiles, large_side
from ._tuned import tuned

_SMALL = 2**15  # entries; a product of fewer gains nothing from its scales coming first


def narrow_dot(
    a: jax.Array,
    b: jax.Array,
    dimensions: Any,
    precision: Any = None,
    out_sharding: Any = None,
    *,
    scales: Sequence[jax.Array] = (),
) -> jax.Array:
    """`lax.dot_general` with a float32 result. If only one operand is 8-bit, it is cast to the other's dtype.

    With `scales`, the float32 scalars of `a` and of `b`, it is the product of their values. Those must have been
    rounded from float32 values, because the CPU applies the scales first.
    """
    if out_sharding is None and _is_worth_tuning(a, b, dimensions, bool(scales)):
        return _tuned_dot(dimensions, precision, a, b, *scales)
    return _general(dimensions, precision, out_sharding, a, b, *scales)


def can_multiply(a: jax.Array, b: jax.Array) -> bool:
    """Whether a dot takes the two as they are: in one dtype, or in two FP8 formats."""
    return a.dtype == b.dtype or all(x.dtype.name.startswith("float8_") for x in (a, b))


def _is_worth_tuning(a: jax.Array, b: jax.Array, dimensions: Any, has_scales: bool) -> bool:
    if not all(isinstance(x.size, int) and x.size for x in (a, b)):
        return False
    is_fp8 = not dimensions[1][0] and not {a.dtype, b.dtype}.isdisjoint((E4M3, E5M2))
    return is_fp8 or (has_scales and a.size + b.size >= _SMALL) or large_side(a, b, dimensions) is not None


def scaled_product(product: jax.Array, first: Any, second: Any) -> jax.Array:
    """`product * first * second` for two scales, right also where `first * second` is outside float32's range."""
    first, second = safe_factors(first, second)
    return times(times(product, first), second)


@partial(jax.jit, inline=True)
def safe_factors(first: jax.Array, second: jax.Array) -> tuple[jax.Array, jax.Array]:
    both = first * second
    fits = (both >= 2.0**-126) & jnp.isfinite(both)
    # Where it does not fit, the two scales lie on the same side of 1, so one after the other is safe.
    return jnp.where(fits, both, first), jnp.where(fits, 1, second)


@partial(jax.jit, static_argnums=(0, 1), inline=True)
def _tuned_dot(dimensions: Any, precision: Any, *arrays: jax.Array) -> jax.Array:
    return tuned(partial(_general, dimensions, precision, None), partial(_on_cpu, dimensions), *arrays)


def _general(
    dimensions: Any, precision: Any, out_sharding: Any, a: jax.Array, b: jax.Array, *scales: jax.Array
) -> jax.Array:
    if not can_multiply(a, b):
        dtype = max(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
        a, b = a.astype(dtype), b.astype(dtype)
    y = lax.dot_general(a, b, dimensions, precision, FLOAT32, out_sharding=out_sharding)
    return scaled_product(y, *scales) if scales else y


def _on_cpu(dimensions: Any, a: jax.Array, b: jax.Array, *scales: jax.Array) -> jax.Array:
    if (side := large_side(a, b, dimensions)) is not None:
        y = by_tiles(a, b, dimensions[0], side)
        return scaled_product(y, *scales) if scales else y
    summed, (batch, _) = dimensions
    if batch:
        return lax.dot_general(_values(a, *scales[:1]), _values(b, *scales[1:]), dimensions)
    (left, sum_left), (right, sum_right) = as_matrix(a, summed[0]), as_matrix(b, summed[1])
    y = dot(_values(left, *scales[:1]), sum_left, _values(right, *scales[1:]), sum_right)
    return lax.reshape(y, free_shape(a, b, summed))


def _values(data: jax.Array, scale: jax.Array | None = None) -> jax.Array:
    """`data * scale` in float32. Scaled here, the operand costs no more, and the result needs no pass of its own."""
    half = lax.convert_element_type(data, np.float16) if data.dtype == E5M2 else data  # the faster way
    x = lax.convert_element_type(half, FLOAT32)
    if scale is None:
        return x
    # Under the largest scale, a value can have been rounded up to 2^128. One step down keeps it finite.
    largest = np.float32(2.0 ** (128 - math.floor(math.log2(ceiling(data.dtype)))))
    return lax.mul(x, lax.select(lax.eq(scale, largest), np.nextafter(largest, np.float32(0)), scale))
