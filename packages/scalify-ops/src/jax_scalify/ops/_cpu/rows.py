"""Measuring and casting a matrix whose rows have scales of their own.

XLA would copy the general forms into every kernel that reads their results, and compile each of
those anew. Here a measurement and a cast are calls, whose kernels all arrays of one shape share.
"""

import math

import jax
import numpy as np
from jax import lax

from jax_scalify.internal import peak_along, pow2_reciprocal, scale_for

from .casts import narrowed
from .peak import SHORT, short_axes
from .unfused import apart

_UPPER_HALF = np.uint32(0xFFFF0000)


def fill_rows(x: jax.Array, row_axes: int, storage: np.dtype) -> tuple[jax.Array, jax.Array]:
    """The data of float32 `x`, and a scale for each index of its first `row_axes` axes."""
    rows = _as_rows(x, row_axes)
    data, scale = _fill_rows(rows, _row_peaks(rows), storage=storage)
    scale_shape = x.shape[:row_axes] + (1,) * (x.ndim - row_axes)
    return lax.reshape(data, x.shape), lax.reshape(scale, scale_shape)


def fill_terms(
    x: jax.Array, factors: jax.Array, row_axes: int, storage: np.dtype
) -> tuple[jax.Array, jax.Array]:
    """The data and the one scale of float32 `x`, each of whose rows is multiplied by a factor."""
    rows = _as_rows(x, row_axes)
    factors = lax.reshape(factors, (factors.size,))
    data, scale = _fill_terms(rows, _row_peaks(rows), factors, storage=storage)
    return lax.reshape(data, x.shape), scale


def _as_rows(x: jax.Array, row_axes: int) -> jax.Array:
    return lax.reshape(x, (math.prod(x.shape[:row_axes]), math.prod(x.shape[row_axes:])))


@apart
def _row_peaks(x: jax.Array) -> jax.Array:
    """The peaks, cut off to 8 bits as in the general form. Both casts of a gradient share them."""
    rows, length = x.shape
    shape = short_axes(length)
    if shape[0] <= SHORT:
        # Without the barrier, XLA undoes the reshape.
        x = lax.optimization_barrier(lax.reshape(x, (rows, *shape)))
    bits = lax.bitcast_convert_type(peak_along(x, range(1, x.ndim)), np.uint32)
    return lax.bitcast_convert_type(lax.bitwise_and(bits, _UPPER_HALF), np.float32)


@apart
def _fill_rows(x: jax.Array, peaks: jax.Array, *, storage: np.dtype) -> tuple[jax.Array, jax.Array]:
    scale = lax.optimization_barrier(scale_for(peaks, storage))
    return narrowed(_times_rows(x, pow2_reciprocal(scale)), storage), scale


@apart
def _fill_terms(
    x: jax.Array, peaks: jax.Array, factors: jax.Array, *, storage: np.dtype
) -> tuple[jax.Array, jax.Array]:
    scale = scale_for(lax.reduce_max(lax.mul(peaks, factors), (0,)), storage)
    scale = lax.optimization_barrier(scale)
    return narrowed(lax.mul(_times_rows(x, factors), pow2_reciprocal(scale)), storage), scale


def _times_rows(x: jax.Array, factors: jax.Array) -> jax.Array:
    return lax.mul(x, lax.broadcast_in_dim(factors, x.shape, (0,)))
