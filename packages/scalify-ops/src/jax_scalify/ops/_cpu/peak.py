"""Measuring an array and storing it under that measurement, in as few kernels as XLA allows."""

import math

import jax
import numpy as np
from jax import lax

from jax_scalify.extend import Kernel
from jax_scalify.internal import peak_along, pow2_reciprocal, scale_for

from .casts import narrowed
from .unfused import apart

SHORT = 32  # XLA splits a reduction along a longer axis into several kernels
_LANES = 256
_ONE_KERNEL = 2**17  # entries; more are worth a second kernel, which lets the first run in parallel


def _suits(x: jax.Array, **_: np.dtype) -> bool:
    return isinstance(x.size, int) and x.size > 1  # a symbolic size cannot be factored


def _peak(x: jax.Array) -> jax.Array:
    """The peak, in one pass that writes no masked copy."""
    shape = short_axes(x.size)
    if x.size <= _ONE_KERNEL and shape[0] <= SHORT:
        # Without the barrier, XLA undoes the reshape.
        return peak_along(lax.optimization_barrier(lax.reshape(x, shape)), range(len(shape)))
    if len(shape) == 1 or x.size <= _ONE_KERNEL:
        return peak_along(x, range(x.ndim))
    lanes = math.gcd(x.size // shape[-1], _LANES)
    stacked = lax.reshape(x, (x.size // shape[-1] // lanes, shape[-1], lanes))
    return lax.reduce_max(peak_along(stacked, [1]), (0, 1))


def short_axes(size: int) -> tuple[int, ...]:
    """A shape of `size` entries, in which only the first axis can be longer than `SHORT`."""
    last = next(length for length in range(SHORT, 0, -1) if size % length == 0)
    if last in (1, size):
        return (size,)
    return (*short_axes(size // last), last)


def _fill(x: jax.Array, *, storage: np.dtype, scale_dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    entries = lax.reshape(x, (x.size,))  # so that arrays of one size share their kernels
    data, scale = _fill_entries(entries, storage=storage, scale_dtype=scale_dtype)
    return lax.reshape(data, x.shape), scale


@apart
def _fill_entries(
    x: jax.Array, *, storage: np.dtype, scale_dtype: np.dtype
) -> tuple[jax.Array, jax.Array]:
    scale = lax.optimization_barrier(scale_for(_peak(x), storage, scale_dtype))
    if x.dtype.itemsize >= 4:
        values = x
    else:
        values = x.astype(np.float32)
    return narrowed(values * pow2_reciprocal(scale), storage), scale


KERNELS = {"peak": Kernel(_suits, apart(_peak)), "fill": Kernel(_suits, _fill)}
