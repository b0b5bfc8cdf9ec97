"""Measuring: the largest finite magnitude in an array."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _blocks
from .._blocks import Blocks
from .._dtypes import FLOAT32
from .._probes import note_measurement, unobserved
from .platforms import tuned

FLOAT32_MAX = np.finfo(np.float32).max
_LONG_ROW = 1024
_ONE_BINADE = np.int32(1 << 23)


@partial(jax.jit, static_argnums=1, inline=True)
@unobserved()
def peak(x: jax.Array, block_shape: Blocks = None) -> jax.Array:
    """The largest finite magnitude in `x`, or in each of its blocks, as float32.

    This is one measurement.
    """
    x = lax.stop_gradient(x)
    blocks = _blocks.normalize(block_shape, x.shape)
    if blocks is None:
        return tuned("peak", general_peak, x)
    return general_peak(x, blocks)


def general_peak(x: jax.Array, blocks: Blocks = None) -> jax.Array:
    note_measurement(x)
    # XLA would write a float's magnitude and its mask to memory, since two operations read them.
    return _magnitude(lax.max(_blocks.block_max(_keys(x), blocks), _ONE_BINADE))


def peak_along(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """The largest finite magnitude along `axes`, as one reduction.

    This is for a kernel, which cannot call `peak`.
    """
    return _magnitude(lax.reduce(_keys(x), _ONE_BINADE, lax.max, axes))


def peaks_together(arrays: Sequence[jax.Array]) -> jax.Array:
    """The peak of each of some arrays of one shape, as a vector.

    XLA takes a large maximum in two kernels. Here all arrays share the second one.
    """
    shape = arrays[0].shape
    rows = [lax.reduce(_keys(x), _ONE_BINADE, lax.max, _axes_of_rows(shape)) for x in arrays]
    stacked = jnp.stack(rows)
    return _magnitude(lax.reduce(stacked, _ONE_BINADE, lax.max, range(1, stacked.ndim)))


def _axes_of_rows(shape: tuple[int, ...]) -> range:
    """The last axes, as many as make a row long."""
    first = len(shape)
    while first > 0 and _blocks.count(math.prod(shape[first:])) < _LONG_ROW:
        first -= 1
    return range(first, len(shape))


def _keys(x: jax.Array) -> jax.Array:
    """Integers that have the order of the magnitudes in `x`, as their bits do.

    One more in the exponent makes those of infinity and NaN negative.
    """
    magnitudes = lax.abs(lax.convert_element_type(x, FLOAT32))
    return lax.add(lax.bitcast_convert_type(magnitudes, np.int32), _ONE_BINADE)


def _magnitude(key: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(lax.sub(key, _ONE_BINADE), FLOAT32)
