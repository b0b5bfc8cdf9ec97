"""Measuring: the largest finite magnitude in an array."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
from jax import lax

from . import _blocks
from ._blocks import Blocks
from ._dtypes import FLOAT32
from ._probes import note_measurement, unobserved
from ._tuned import apart, tuned

FLOAT32_MAX = np.finfo(np.float32).max
_SHORT = 32  # XLA splits a reduction along a longer axis into several kernels
_LANES = 256
_ONE_KERNEL = 2**17  # entries; more are worth a second kernel, which lets the first run in parallel
_ONE_BINADE = np.int32(1 << 23)


@partial(jax.jit, static_argnums=1, inline=True)
@unobserved()
def peak(x: jax.Array, block_shape: Blocks = None) -> jax.Array:
    """The largest finite magnitude in `x`, or in each of its blocks, as float32. This is one measurement."""
    x, blocks = lax.stop_gradient(x), _blocks.normalize(block_shape, x.shape)
    if blocks is not None or not has_cpu_form(x):
        return general_peak(x, blocks)
    return tuned(general_peak, _peak_apart, x)


def general_peak(x: jax.Array, blocks: Blocks = None) -> jax.Array:
    note_measurement(x)
    # XLA would write a float's magnitude and its mask to memory, since two operations read them.
    return _magnitude(lax.max(_blocks.block_max(_keys(x), blocks), _ONE_BINADE))


def has_cpu_form(x: jax.Array) -> bool:
    return isinstance(x.size, int) and x.size > 1  # a symbolic size cannot be factored


def peak_on_cpu(x: jax.Array) -> jax.Array:
    """The peak, in one pass that writes no masked copy."""
    shape = _short_axes(x.size)
    if x.size <= _ONE_KERNEL and shape[0] <= _SHORT:
        # Without the barrier, XLA undoes the reshape.
        return _largest(lax.optimization_barrier(lax.reshape(x, shape)), range(len(shape)))
    if len(shape) == 1 or x.size <= _ONE_KERNEL:
        return general_peak(x)
    lanes = math.gcd(x.size // shape[-1], _LANES)
    return lax.reduce_max(_largest(lax.reshape(x, (x.size // shape[-1] // lanes, shape[-1], lanes)), [1]), (0, 1))


_peak_apart = apart(peak_on_cpu)


def _short_axes(size: int) -> tuple[int, ...]:
    """A shape of `size` entries, in which only the first axis can be longer than `_SHORT`."""
    last = next(length for length in range(_SHORT, 0, -1) if size % length == 0)
    return (size,) if last in (1, size) else (*_short_axes(size // last), last)


def _largest(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    return _magnitude(lax.reduce(_keys(x), _ONE_BINADE, lax.max, axes))


def _keys(x: jax.Array) -> jax.Array:
    """Magnitudes have the order of their bits. One more in the exponent makes those of infinity and NaN negative."""
    return lax.add(lax.bitcast_convert_type(lax.abs(lax.convert_element_type(x, FLOAT32)), np.int32), _ONE_BINADE)


def _magnitude(key: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(lax.sub(key, _ONE_BINADE), FLOAT32)
