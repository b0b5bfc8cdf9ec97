"""FP8 data under power-of-two scales that are applied after the sum, and its FP8 product.

There is one scale for a whole operand, or one for each row.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_scalify import extend, internal
from jax_scalify.ops.internal import (
    Convolution,
    Dot,
    Product,
    fill_rows,
    gains_by_scaling_first,
    matrix_product,
    scaled_product,
)

# In the upper half of a float32: the lowest bit of the exponent, and all bits but the sign.
_ONE_BINADE = np.int16(1 << 7)
_MAGNITUDE = np.int16(0x7FFF)
_HALF = np.int32(16)  # bits


class Quantized(NamedTuple):
    """FP8 `data` times a float32 `scale` that broadcasts against it.

    To `scalify` it is two plain arrays.
    """

    data: jax.Array
    scale: jax.Array


class Stored(Quantized):
    """An operand that arrived in FP8.

    Unlike one that is rounded here, it may lie outside float32's range.
    """


def quantize_whole(x: jax.Array, dtype: np.dtype) -> Quantized:
    """Quantize a plain array with one measured scale."""
    return Quantized(*jax.tree.leaves(extend.fill(x, dtype, x.dtype)))


def quantize_rows(x: jax.Array, blocks: tuple[int, ...], dtype: np.dtype) -> Quantized:
    """Quantize a plain array with a measured scale for each row."""

    def general(x: jax.Array) -> Quantized:
        return quantize_under(x, row_peaks(x, blocks), dtype, saturate=False)

    row_axes = leading_row_axes(x, blocks)
    if row_axes is None:
        return general(x)
    return internal.on_one_cpu(general, partial(fill_rows, row_axes=row_axes, storage=dtype), x)


def leading_row_axes(x: jax.Array, blocks: tuple[int, ...]) -> int | None:
    """How many axes count the rows of `x`, if it is a float32 matrix as the CPU's casts take it."""
    count = blocks.count(1)
    is_matrix = blocks == (1,) * count + (-1,) * (x.ndim - count)
    if is_matrix and x.dtype == np.float32 and isinstance(x.size, int) and x.size > 0:
        return count
    return None


def is_constant_along_sum(scale: jax.Array, product: Product, side: int) -> bool:
    """Whether the scales of an operand are the same for all terms of each sum."""
    return not scale.ndim or all(scale.shape[axis] == 1 for axis in product.summed[side])


def row_peaks(x: jax.Array, blocks: tuple[int, ...]) -> jax.Array:
    """The largest finite magnitude in each row of `x`, cut off to 8 bits.

    That is enough to choose an FP8 scale. Where `x` is a transposed array, XLA writes the terms of
    this maximum to memory, so they have only 16 bits.
    """
    if internal.observing.value:  # a report counts the measurements that go through `peak`
        return internal.peak(x, blocks)
    bits = lax.bitcast_convert_type(lax.stop_gradient(x).astype(np.float32), np.int32)
    upper_halves = lax.convert_element_type(lax.shift_right_arithmetic(bits, _HALF), np.int16)
    # One more in the exponent makes the keys of infinity and NaN negative.
    keys = lax.add(lax.bitwise_and(upper_halves, _MAGNITUDE), _ONE_BINADE)
    along_rows = [axis for axis, length in enumerate(blocks) if length < 0]
    largest = jnp.max(keys, along_rows, keepdims=True, initial=_ONE_BINADE)
    upper_halves = lax.convert_element_type(lax.sub(largest, _ONE_BINADE), np.int32)
    return lax.bitcast_convert_type(lax.shift_left(upper_halves, _HALF), np.float32)


def quantize_under(x: jax.Array, peak: jax.Array, dtype: np.dtype, saturate: bool) -> Quantized:
    """Quantize a plain array with the smallest power-of-two scale under which `peak` fits."""
    with internal.unobserved():
        data, scale = _quantize(x, peak, dtype, saturate)
    return Quantized(internal.note_rounding(x, data, scale), scale)


@partial(jax.jit, static_argnums=(2, 3), inline=True)
def _quantize(
    x: jax.Array, peak: jax.Array, dtype: np.dtype, saturate: bool
) -> tuple[jax.Array, jax.Array]:
    top = float(jnp.finfo(dtype).max)
    scale = internal.scale_for(peak.astype(jnp.float32), dtype)
    data = x * internal.pow2_reciprocal(scale).astype(x.dtype)
    if saturate:  # but an infinity must not come out as a finite number
        data = jnp.where(jnp.isfinite(x), jnp.clip(data, -top, top), x)
    return internal.narrowed(data, dtype), scale


def fp8_product(
    product: Dot | Convolution, lhs: Quantized, rhs: Quantized, precision: lax.Precision
) -> jax.Array:
    """A direct FP8 dot, then the scales: the pattern for which XLA picks the GPU's FP8 GEMM."""
    is_stored = isinstance(lhs, Stored) or isinstance(rhs, Stored)
    has_rows = bool(lhs.scale.ndim or rhs.scale.ndim)
    arrays = lhs.data, rhs.data, lhs.scale, rhs.scale
    with internal.unobserved():
        if is_stored or not isinstance(product, Dot):
            result = _scaled_afterwards(product, precision, *arrays)
        elif has_rows:
            result = _with_row_scales(product, precision, *arrays)
        else:
            result = product(lhs.data, rhs.data, precision, scales=(lhs.scale, rhs.scale))
    return internal.note_result(product.name, result, lhs.data, rhs.data)


def _scaled_afterwards(
    product: Dot | Convolution, precision: lax.Precision, *arrays: jax.Array
) -> jax.Array:
    a, b, a_scale, b_scale = arrays
    scales = product.on_result(a_scale, 0), product.on_result(b_scale, 1)
    return scaled_product(product(a, b, precision), *scales)


@partial(jax.jit, static_argnums=(0, 1), inline=True)
@internal.unobserved()
def _with_row_scales(dot: Dot, precision: lax.Precision, *arrays: jax.Array) -> jax.Array:
    """A CPU applies the scales as it widens the data, so the result's readers need not."""
    general = partial(_scaled_afterwards, dot, precision)
    suits = gains_by_scaling_first(arrays[0], arrays[1], (dot.summed, dot.batch))
    if not suits or dot.out_sharding is not None or internal.current_config().gpu_rounding:
        return general(*arrays)
    return internal.on_one_cpu(general, partial(matrix_product, summed=dot.summed), *arrays)
