"""Between values and their storage: measuring, choosing a scale, encoding and decoding."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from . import _blocks
from ._array import ScaledArray, assemble, with_leaves
from ._blocks import Blocks
from ._codes import narrowed
from ._dtypes import FLOAT32, has_full_range, is_float, wide_dtype, widen
from ._pow2 import pow2_quotient, pow2_reciprocal
from ._probes import note_measurement, note_rounding, observing, unobserved

_FLOAT32_MAX = np.finfo(np.float32).max
_SMALLEST_SCALE = 2.0**-126  # the CPU flushes what is smaller


def ceiling(dtype: Any) -> float:
    """The largest magnitude that data of `dtype` is scaled to."""
    if not is_float(dtype):
        return float(jnp.iinfo(dtype).max)
    largest = float(jnp.finfo(dtype).max)
    return largest if np.dtype(dtype).itemsize == 1 else 2.0**15


@partial(jax.jit, static_argnums=1, inline=True)
@unobserved()
def peak(x: jax.Array, block_shape: Blocks = None) -> jax.Array:
    """The largest finite magnitude in `x`, or in each of its blocks, as float32. This is one measurement."""
    note_measurement(x)
    magnitude = lax.abs(lax.stop_gradient(x).astype(FLOAT32))
    finite = lax.select(lax.le(magnitude, _FLOAT32_MAX), magnitude, lax.full_like(magnitude, 0))
    return _blocks.block_max(finite, _blocks.normalize(block_shape, x.shape))


@partial(jax.jit, static_argnums=(1, 2), inline=True)
@unobserved()
def scale_for(largest: jax.Array, dtype: Any, scale_dtype: Any = FLOAT32) -> jax.Array:
    """The smallest power of two that brings magnitudes up to `largest` under the ceiling of `dtype`.

    Zeros get the smallest scale there is, so that they never decide a scale shared with others.
    """
    info = jnp.finfo(scale_dtype)
    return pow2_quotient(largest, ceiling(dtype), max(info.minexp, -126), min(info.maxexp - 1, 126))


@unobserved()
def encode(x: jax.Array, scale: jax.Array, dtype: Any, blocks: Blocks = None) -> jax.Array:
    """The data of `x` at a power-of-two `scale`."""
    data = narrowed(widen(x) * _blocks.spread(pow2_reciprocal(scale), blocks, x.shape), np.dtype(dtype))
    return note_rounding(x, data, _blocks.spread(scale, blocks, x.shape)) if observing.value else data


@partial(jax.jit, static_argnums=(1, 2, 3, 4), inline=True)
@unobserved()
def fill(x: jax.Array, storage: Any, dtype: Any, blocks: Blocks = None, scale_dtype: Any = FLOAT32) -> ScaledArray:
    """Measure `x`, and store it at the top of the range of `storage`, where underflow is furthest away."""
    blocks = _blocks.normalize(blocks, x.shape)
    scale = scale_for(peak(x, blocks), storage, scale_dtype)
    return assemble(encode(x, scale, storage, blocks), scale.astype(scale_dtype), dtype, blocks, filled=True)


@partial(jax.jit, static_argnums=(2, 3, 4, 5), inline=True)
@unobserved()
def fit(
    x: jax.Array, wanted: jax.Array, storage: Any, dtype: Any, scale_dtype: Any = FLOAT32, insist: bool = False
) -> ScaledArray:
    """Store `x` at the scale `wanted` if its data then lies well inside the range, and else as `fill` does.

    With `insist`, the scale is given up only to prevent overflow or the loss of most of the bits.
    """
    info = jnp.finfo(storage)
    if insist:
        low, high = max(float(info.smallest_normal) / 2 ** (info.nmant // 2), _SMALLEST_SCALE), float(info.max)
    else:
        low, high = max(float(info.smallest_normal) * 2**5, 2.0**-7), ceiling(storage)
    largest = peak(x)
    wanted = wanted.astype(scale_dtype).astype(FLOAT32)
    reach = largest / wanted
    suits = (reach <= min(high, _FLOAT32_MAX)) & ((reach >= low) | (largest == 0))
    suits &= (wanted >= _SMALLEST_SCALE) & (wanted <= 1 / _SMALLEST_SCALE)
    scale = jnp.where(suits, wanted, scale_for(largest, storage, scale_dtype))
    return assemble(note_rounding(x, (widen(x) / scale).astype(storage), scale), scale.astype(scale_dtype), dtype)


@unobserved()
def float_scale(x: ScaledArray) -> jax.Array:
    """The scale of `x` as a plain array of at least float32, with the full rank if it has blocks."""
    scale = decode(x._scale) if isinstance(x._scale, ScaledArray) else jnp.asarray(widen(x._scale))
    return _blocks.replicated(scale).reshape(_blocks.grid(x.block_shape, x.shape))


def move_scale(x: ScaledArray, move: Callable[[jax.Array], jax.Array]) -> Any:
    """`move` applied to the full-rank scale of `x`. That stays in its own format, if it can."""
    scale = x._scale
    if not isinstance(scale, ScaledArray):
        return move(jnp.reshape(_blocks.replicated(scale), _blocks.grid(x.block_shape, x.shape)))
    data = _blocks.replicated(scale._data)
    return move(float_scale(x)) if scale.block_shape else with_leaves(scale, move(data), scale._scale)


@unobserved()
def decode(x: ScaledArray) -> jax.Array:
    """The values of `x`, in at least float32."""
    data, blocks = jnp.asarray(x._data).astype(wide_dtype(x.dtype)), x.block_shape
    scale = float_scale(x).astype(data.dtype)
    if x._scale.dtype == jnp.float8_e8m0fnu:
        # Code 0 is 2^-127, which the CPU flushes: apply it as 1/2 and 2^-126.
        lowest = lax.bitcast_convert_type(_blocks.replicated(x._scale), jnp.uint8).reshape(scale.shape) == 0
        data = data * _blocks.spread(jnp.where(lowest, 0.5, 1), blocks, x.shape)
        scale = jnp.where(lowest, _SMALLEST_SCALE, scale)
    return data * _blocks.spread(scale, blocks, x.shape)


def fills_range(x: ScaledArray) -> bool:
    """Whether the scale of `x` tells its magnitude, because its data was stored as `fill` stores it."""
    return x._filled and not has_full_range(x._data.dtype) and has_full_range(x._scale.dtype)
