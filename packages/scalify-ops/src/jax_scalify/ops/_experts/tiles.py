"""The kernel for a GPU: each group is padded to whole tiles of rows, for batched GEMMs.

Shapes are static, so there are as many tiles as the worst group sizes need. A tile needs a copy of
its expert's matrix, except that the first tiles of all groups can read the matrices where they lie.
Short tiles make many copies and long ones much padding, so a model of the time chooses the length.

Products with the same group sizes and tiles have the same padding. XLA computes its indices once,
pads an operand that they share once, and reads a padded result inside the kernel that uses it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .groups import Extent, Groups

# An H100's figures. Only their ratios matter, and those are much the same on other GPUs.
_BYTES_PER_SECOND = 3e12
_FLOPS_BY_BYTES = {1: 1400e12, 2: 790e12}
_WIDE_FLOPS = 400e12
_EXTRA_SECONDS = 20e-6  # for the launches of the kernels that pad and gather
_SHORTEST_TILE = 16  # XLA pads the operands of an FP8 GEMM to multiples of this
# So many sums in bfloat16 add an error that is small beside that of FP8 operands.
_MOST_NARROW_SUMS = 32


class _Batch(NamedTuple):
    """The tiles of one batched GEMM.

    Attributes:
        rows: The row in each place of each tile.
        is_own: Whether that row belongs to the tile's group. The other places are padding.
        matrices: Each tile's matrix, or None if each matrix has one tile.
    """

    rows: jax.Array
    is_own: jax.Array
    matrices: jax.Array | None


@dataclass(frozen=True)
class Tiles:
    """A `Kernel` for a product of that `extent`, whose result has that `dtype`.

    Attributes:
        itemsize: The bytes in an entry of its operands.
        length: The rows of a tile.
        has_first_tiles: Whether each matrix has a tile that reads it in place. With fewer rows
            than experts, it is cheaper to copy the few matrices that have rows.
    """

    extent: Extent
    dtype: np.dtype
    precision: lax.PrecisionLike
    itemsize: int
    length: int
    has_first_tiles: bool

    def apply(self, x: jax.Array, w: jax.Array, groups: Groups, summed: int) -> jax.Array:
        y = jnp.zeros((), self.dtype)
        for batch in self._batches(groups):
            matrices = w
            if batch.matrices is not None:
                matrices = _take(w, batch.matrices)
            # The padding may hold any row, since its results are never read.
            padded = self._dot(_take(x, batch.rows), 2, matrices, summed, self.dtype)
            places = self._places(batch)
            y = jnp.where(places[:, None] < 0, y, _take(padded.reshape(-1, self.extent.n), places))
        return y

    def sum_rows(self, x: jax.Array, y: jax.Array, groups: Groups) -> jax.Array:
        sums = jnp.zeros((self.extent.matrices, self.extent.k, self.extent.n), self._sum_dtype)
        for batch in self._batches(groups):
            # Both are masked, since a zero times another group's NaN would be NaN.
            left, right = (_take_own(each, batch) for each in (x, y))
            parts = self._dot(left, 1, right, 1, self._sum_dtype)
            if batch.matrices is None:
                sums = parts
            else:
                sums = sums.at[batch.matrices].add(parts, mode="promise_in_bounds")
        return sums.astype(self.dtype)

    @property
    def _further(self) -> int:
        """The most tiles that any group sizes need beyond the first ones."""
        rows = self.extent.rows
        if self.has_first_tiles:
            return (rows - 1) // self.length
        return (rows + min(self.extent.groups, rows) * (self.length - 1)) // self.length

    @property
    def _sum_dtype(self) -> np.dtype:
        """The dtype in which the tiles of one matrix are added up."""
        is_narrow = jnp.issubdtype(self.dtype, jnp.floating) and self.dtype.itemsize < 4
        is_rough = self.itemsize == 1 and self.dtype == jnp.bfloat16
        if not is_narrow or not self._further or (is_rough and self._further <= _MOST_NARROW_SUMS):
            return self.dtype
        return np.dtype(np.float32)

    def _batches(self, groups: Groups) -> list[_Batch]:
        starts, ends, matrices = groups
        batches = []
        if self.has_first_tiles:
            batches.append(self._batch(starts, ends, None))
            starts = jnp.minimum(starts + self.length, ends)
        if self._further:
            counts = (ends - starts + self.length - 1) // self.length
            totals = jnp.cumsum(counts, dtype=np.int32)
            tiles = lax.iota(np.int32, self._further)
            # The tiles that are left over go to the last group, past its end.
            owners = jnp.sum(tiles[:, None] >= totals[:-1], axis=1, dtype=np.int32)
            origins = starts - (totals - counts) * self.length
            firsts = _take(origins, owners) + tiles * self.length
            batches.append(self._batch(firsts, _take(ends, owners), _take(matrices, owners)))
        return batches

    def _batch(self, firsts: jax.Array, ends: jax.Array, matrices: jax.Array | None) -> _Batch:
        rows = firsts[:, None] + lax.iota(np.int32, self.length)[None]
        return _Batch(rows, rows < ends[:, None], matrices)

    def _places(self, batch: _Batch) -> jax.Array:
        """Where each row lies among the places of a batch, or -1."""
        rows = jnp.where(batch.is_own, batch.rows, self.extent.rows).ravel()
        nowhere = jnp.full(self.extent.rows, -1, np.int32)
        return nowhere.at[rows].set(lax.iota(np.int32, len(rows)), mode="drop")

    def _dot(
        self, a: jax.Array, a_summed: int, b: jax.Array, b_summed: int, dtype: np.dtype
    ) -> jax.Array:
        dimensions = ((a_summed,), (b_summed,)), ((0,), (0,))
        return lax.dot_general(a, b, dimensions, self.precision, dtype)

    @property
    def seconds(self) -> float:
        """The modelled time."""
        matrices, k, n = self.extent.matrices, self.extent.k, self.extent.n
        tiles = self._further + matrices * self.has_first_tiles
        rows = tiles * self.length
        if self.extent.sums_rows:
            matrix = k * n * self._sum_dtype.itemsize
            padded = rows * (k + n) * self.itemsize
            moved = (
                2 * padded + (2 * self._further + matrices * (not self.has_first_tiles)) * matrix
            )
        else:
            matrix = k * n * self.itemsize
            padded = rows * (k * self.itemsize + n * self.dtype.itemsize)
            moved = 2 * padded + 2 * self._further * matrix
        gemm = _gemm_seconds(rows * k * n, padded + tiles * matrix, self.itemsize)
        return gemm + moved / _BYTES_PER_SECOND + _EXTRA_SECONDS


def best_tiles(
    extent: Extent, dtype: np.dtype, precision: lax.PrecisionLike, itemsize: int
) -> Tiles | None:
    """The fastest tiles, or None if one GEMM over all experts is faster still."""
    lengths = [_SHORTEST_TILE]
    while lengths[-1] < extent.rows:
        lengths.append(2 * lengths[-1])
    layouts = [False]
    if extent.groups == extent.matrices:
        layouts.append(True)
    candidates = [
        Tiles(extent, dtype, precision, itemsize, length, has_first_tiles)
        for length in lengths
        for has_first_tiles in layouts
    ]
    best = min(candidates, key=lambda tiles: tiles.seconds)
    if best.seconds < _expanded_seconds(extent, dtype, itemsize):
        return best
    return None


def _expanded_seconds(extent: Extent, dtype: np.dtype, itemsize: int) -> float:
    """The modelled time of XLA's form, which writes a masked copy of the rows for each expert."""
    rows = extent.rows * extent.experts
    matrices = extent.matrices * extent.k * extent.n
    if extent.sums_rows:
        copies = rows * (extent.k + extent.n) * itemsize
        others = matrices * dtype.itemsize
    else:
        copies = rows * extent.k * itemsize
        others = matrices * itemsize
    gemm = _gemm_seconds(rows * extent.k * extent.n, copies + others, itemsize)
    return gemm + copies / _BYTES_PER_SECOND


def _gemm_seconds(multiplies: int, moved: int, itemsize: int) -> float:
    flops = _FLOPS_BY_BYTES.get(itemsize, _WIDE_FLOPS)
    return max(2 * multiplies / flops, moved / _BYTES_PER_SECOND)


def _take(x: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take(x, indices, axis=0, mode="clip")


def _take_own(x: jax.Array, batch: _Batch) -> jax.Array:
    return jnp.where(batch.is_own[..., None], _take(x, batch.rows), jnp.zeros((), x.dtype))
