"""Storing a state's new values without bias, so that changes too small for its format add up.

A step stays a pure function of its arguments, so the noise is a hash of each entry's position, of
its new value, and of a seed. The seed differs between the results of a call, and moves on with the
count of steps in the array's own scale.

A scale that the program chose has no spare bits. There the seed is a digest of the array. If no
entry moves, the next digest would be the same for ever, so such steps, and only those, are counted
by a change of under 2^-11 to the scale.
"""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from .. import _blocks
from .._blocks import Blocks
from .._dtypes import BFLOAT16, FLOAT16, FLOAT32, SMALLEST_SCALE, bits_of, floats_of, times
from .._pow2 import pow2_reciprocal, pow2_round
from .._probes import note_rounding, unobserved
from .._spare_bits import PERIOD, count_in, has_outgrown, marked_as_outgrown
from ..typing import AxisName
from .narrowing import ceiling, scale_for
from .rounding import Grid, grid_of, round_stochastically
from .shards import differing_axes

Parts = tuple[jax.Array, jax.Array]


class Past(NamedTuple):
    """What the noise of one result is drawn from."""

    salt: ArrayLike
    """It differs between the results of a call."""
    steps: jax.Array | None = None
    """A number that moves on with the count of steps, if the scale keeps one."""
    old: Parts | None = None
    """Otherwise the old data and scale, if the data has 16 bits."""

    @property
    def seed(self) -> jax.Array:
        # So little work is done by each kernel that reads it, and takes none of its own.
        if self.steps is None:
            return jnp.asarray(self.salt)
        return self.steps * _STRIDE + self.salt


Choose = Callable[[jax.Array], jax.Array]

_EIGHT_BITS = np.float32(2.0**-17)  # a smaller FP16 number has fewer bits than bfloat16
_GOLDEN, _STRIDE = np.uint32(0x9E3779B9), np.uint32(0x632BE5AB)
_INFINITY = np.uint32(0x7F800000)


def mix(seed: ArrayLike, index: ArrayLike) -> jax.Array:
    """32 random bits for each `index`: MurmurHash3's finaliser on a Weyl sequence."""
    bits = jnp.asarray(index, jnp.uint32) * _GOLDEN + seed
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def positions(shape: tuple[int, ...]) -> jax.Array:
    """The position of each entry in an array of `shape`.

    Unlike a reshaped range, it can be sharded along any axis.
    """
    position = jnp.uint32(0)
    for axis, length in enumerate(shape):
        position = position * jnp.uint32(length) + lax.broadcasted_iota(np.uint32, shape, axis)
    return position


def salt_for(index: int) -> np.uint32:
    """A seed for the result at `index`, which has nothing in common with its neighbours'."""
    return np.uint32(zlib.crc32(str(index).encode()))


@unobserved()
def dithered(x: jax.Array, past: Past, storage: np.dtype, blocks: Blocks, choose: Choose) -> Parts:
    """The 16-bit data and the scale of float32 `x`. `choose` gives values their scale."""
    if past.old is not None:
        data, scale = _from_own_bits(x, past.salt, past.old, blocks, choose)
    else:
        scale = choose(x)
        data = _round(_over(x, scale, blocks), grid_of(storage), past.seed).astype(storage)
    return note_rounding(x, data, _blocks.spread(scale, blocks, x.shape)), scale


@unobserved()
def mirrored_magnitudes(x: jax.Array) -> jax.Array:
    """An array whose peak stands for the smallest magnitude in `x` that is not zero.

    Magnitudes have the order of their bits. Mirrored, the smallest is the peak, and zero is no
    finite number.
    """
    return _mirrored(abs(x))


@unobserved()
def scale_in_full_range(
    largest: jax.Array, mirrored: jax.Array, axes: tuple[AxisName, ...], least_peak: float
) -> jax.Array:
    """An FP16 scale, marked for each block in which bfloat16 would hold an entry better.

    Args:
      largest: the peak of the values.
      mirrored: the peak of their `mirrored_magnitudes`.
      axes: the mesh axes whose shards must decide alike.
      least_peak: a block whose scale is too small for an entry of this size is never marked.
    """

    def agreed(value: jax.Array) -> jax.Array:
        differing = differing_axes(value, axes)
        if differing:
            return lax.pmax(value, differing)
        return value

    scale = agreed(scale_for(largest, FLOAT16))
    loses_entries = _mirrored(mirrored) < scale * _EIGHT_BITS
    if least_peak:
        loses_entries &= scale >= least_peak / ceiling(FLOAT16)
    return marked_as_outgrown(scale, agreed(loses_entries.astype(np.int32)) > 0)


@unobserved()
def dithered_in_full_range(
    x: jax.Array, past: Past, blocks: Blocks, marked: jax.Array
) -> jax.Array:
    """The FP16 data of `x` under a scale from `scale_in_full_range`."""
    scale = pow2_round(marked)
    by_entry = _blocks.spread_flags(has_outgrown(marked), blocks, x)
    coarse, fine = grid_of(BFLOAT16), grid_of(FLOAT16)
    grid = Grid(
        dropped=jnp.where(by_entry, coarse.dropped, fine.dropped),
        smallest_normal=jnp.where(by_entry, coarse.smallest_normal, fine.smallest_normal),
    )
    data = times(x, _blocks.spread(pow2_reciprocal(scale), blocks, x.shape))
    rounded = _round(data, grid, past.seed)
    note_rounding(x, rounded, _blocks.spread(scale, blocks, x.shape), dtype=FLOAT16)
    as_bfloat16 = lax.bitcast_convert_type((bits_of(rounded) >> 16).astype(np.uint16), FLOAT16)
    return jnp.where(by_entry, as_bfloat16, rounded.astype(FLOAT16))


def _mirrored(size: jax.Array) -> jax.Array:
    return floats_of(_INFINITY - bits_of(size))


def _from_own_bits(
    x: jax.Array, salt: ArrayLike, old: Parts, blocks: Blocks, choose: Choose
) -> Parts:
    """The data and scale of `x` for a scale without spare bits, seeded by a digest of the array."""
    old_data, old_scale = old
    can_count = old_scale.dtype == FLOAT32
    if can_count:
        count = count_in(old_scale)
    else:
        count = np.uint32(0)
    values = times(x, 1 - count.astype(FLOAT32) * 2.0**-23)
    scale = choose(values)
    exact = _over(values, scale, blocks)
    rounded = _round(exact, grid_of(old_data.dtype), mix(salt + _digest(values), count))
    data = rounded.astype(old_data.dtype)
    if not can_count:
        return data, scale
    new_bits = lax.bitcast_convert_type(data, np.uint16)
    moved = new_bits != lax.bitcast_convert_type(old_data, np.uint16)
    inexact = abs(rounded - exact) > 0
    # One reduction asks both whether no entry moved, and whether any should have.
    is_stuck = jnp.max(jnp.where(moved, np.int8(2), inexact.astype(np.int8))) == 1
    return data, floats_of(bits_of(scale) + jnp.where(is_stuck, (count + 1) % PERIOD, 0))


def _over(x: jax.Array, scale: jax.Array, blocks: Blocks) -> jax.Array:
    return times(x, _blocks.spread(1 / scale, blocks, x.shape))


@unobserved()
def exactly(x: jax.Array, data: jax.Array, scale: jax.Array) -> Parts:
    """The data and scale of one number `x`, given those whose product is nearest to it.

    If that product is not `x` itself, the scale takes all the bits of `x`.
    """
    top = ceiling(data.dtype)
    own = (abs(x) / top).reshape(scale.shape)
    is_rounded = data.astype(FLOAT32) * scale != x
    suits = (is_rounded & (abs(x) >= top * SMALLEST_SCALE) & jnp.isfinite(x)).reshape(())
    data = jnp.where(suits, jnp.copysign(top, x).astype(data.dtype), data)
    return data, jnp.where(suits, own, scale)


def _digest(x: jax.Array) -> jax.Array:
    """A sum of integers, and so the same in any order and on any sharding."""
    bits = bits_of(x) * _GOLDEN
    return jnp.sum(bits ^ (bits >> 15), dtype=np.uint32)


def _round(x: jax.Array, grid: Grid, seed: jax.Array) -> jax.Array:
    """`x` on the `grid`, by noise that hashes the `seed` and each entry's position and value."""
    return round_stochastically(x, grid, lambda bits: mix(seed + bits, positions(x.shape)))
