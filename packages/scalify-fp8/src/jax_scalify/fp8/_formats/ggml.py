"""The formats of llama.cpp that have one FP16 scale for each 32 entries.

There a scale has a sign, so that a block's peak can take the longer end of a lopsided grid. A
ScaledArray's scale is positive. So the entries are held in int8, with the sign multiplied in.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jax_scalify import ScaledArray, internal
from jax_scalify.fp8._formats.rounding import round_to_format, round_to_integers
from jax_scalify.fp8._formats.storage import Blocks, own_blocks, reported
from jax_scalify.internal import FLOAT32
from jax_scalify.internal import blocks as geometry

BLOCK = 32
FLOAT16 = np.dtype(np.float16)
# Multiples of the scale that puts a block's peak at the end of the grid.
_RATIOS = 1.0, 1.04, 1.09, 0.96, 0.92, 0.88, 0.84, 0.79


@internal.pickled_in("jax_scalify.fp8")
@dataclass(frozen=True)
class Ggml:
    """Integers in blocks of 32. Each block holds some of the `values`, or their negatives.

    Attributes:
        values: The grid, in rising order.
    """

    values: tuple[int, ...]

    @property
    def top(self) -> int:
        return -self.values[0]

    @property
    def ratios(self) -> tuple[float, ...]:
        """The scales worth trying, as multiples of `peak / top`."""
        if self.values[-1] == self.top:  # Q8_0, for which clipping does not pay
            return (1.0,)
        return (*_RATIOS, *(-ratio for ratio in _RATIOS))

    def candidates(self, peaks: jax.Array) -> jax.Array:
        """The signed scales to try for blocks with these `peaks`, along a new first axis."""
        ratios = np.array(self.ratios, np.float32).reshape(-1, *[1] * peaks.ndim)
        least = float(jnp.finfo(FLOAT16).smallest_subnormal)
        wanted = jnp.maximum(np.abs(ratios) * (peaks[None] / self.top), least)
        return np.sign(ratios) * round_to_format(wanted, FLOAT16, saturate=False, key=None)

    def nearest(self, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """The closest of the values or, with a `key`, one of the two closest at random."""
        lowest, highest = self.values[0], self.values[-1]
        if len(self.values) == highest - lowest + 1:
            return round_to_integers(jnp.clip(x, lowest, highest), key)
        if key is not None:
            values = jnp.asarray(self.values, FLOAT32)
            place = jnp.interp(x, values, jnp.arange(len(values), dtype=FLOAT32))
            return values[round_to_integers(place, key).astype(np.int32)]
        y = jnp.full_like(x, lowest)
        for below, value in zip(self.values, self.values[1:], strict=False):
            y = jnp.where(x > (below + value) / 2, value, y)
        return y

    @partial(jax.jit, static_argnames=("self", "block_shape"), inline=True)
    @reported
    def quantize(
        self, x: jax.Array, block_shape: Blocks = None, *, key: jax.Array | None = None
    ) -> ScaledArray:
        blocks = own_blocks(block_shape, x.shape, BLOCK)
        values = x.astype(FLOAT32)
        peaks = internal.peak(values, blocks)
        if key is None:
            scale = self._best_scales(values, self.candidates(peaks), blocks)
        else:  # Clipping would bias the rounding, so the peak must fit the shorter end.
            scale = self.candidates(peaks * (self.top / self.values[-1] * (1 + 2.0**-10)))[0]
        spread = geometry.spread(scale, blocks, x.shape)
        is_finite = jnp.isfinite(values) & jnp.isfinite(spread)
        data = self.nearest(jnp.where(is_finite, values / spread, 0), key) * jnp.sign(spread)
        scale = jnp.where(geometry.block_max(~is_finite, blocks), jnp.nan, jnp.abs(scale))
        return internal.assemble(data.astype(np.int8), scale.astype(FLOAT16), x.dtype, blocks)

    def _best_scales(self, x: jax.Array, tried: jax.Array, blocks: Blocks) -> jax.Array:
        """For each block, the scale among those `tried` that gives the least squared error."""

        def loss(scale: jax.Array) -> jax.Array:
            spread = geometry.spread(scale, blocks, x.shape)
            return _block_sums(jnp.square(x - self.nearest(x / spread) * spread), blocks)

        if len(tried) == 1:
            return tried[0]
        return jnp.take_along_axis(tried, jax.lax.map(loss, tried).argmin(0)[None], 0)[0]


def _block_sums(x: jax.Array, blocks: Blocks) -> jax.Array:
    if blocks is None:
        return x.sum()
    counts = geometry.grid(blocks, x.shape)
    lengths = [size if block < 0 else block for block, size in zip(blocks, x.shape, strict=True)]
    pairs = list(zip(counts, lengths, strict=True))
    padding = [(0, count * length - n) for (count, length), n in zip(pairs, x.shape, strict=True)]
    tiles = jnp.pad(x, padding).reshape([size for pair in pairs for size in pair])
    return tiles.sum(axis=range(1, tiles.ndim, 2))


GGML_FORMATS = {
    "q8_0": Ggml(tuple(range(-127, 128))),
    "q4_0": Ggml(tuple(range(-8, 8))),
    "iq4_nl": Ggml((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)),
}
