"""The kernel for a CPU: a loop over the groups that have rows, and in each over windows of rows.

A window has a fixed length, and may reach into other groups. Nothing is padded in memory, and an
expert without rows is never read.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .groups import Extent, Groups

# A matmul packs its matrix before it starts, which takes about as long as so many rows do.
_ROWS_PER_START = 48
_ROW_MULTIPLE = 8

_Window = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""Gives the next carry from the carry, a window's first row, and a column that marks its own."""


@dataclass(frozen=True)
class Loops:
    """A `Kernel` for a product of that `extent`, whose result has that `dtype`."""

    extent: Extent
    dtype: np.dtype
    precision: lax.PrecisionLike

    @property
    def _window(self) -> int:
        """The length that costs least, where a group of m rows takes m / length + 1/2 windows."""
        rows, groups = self.extent.rows, self.extent.groups
        best = math.sqrt(2 * _ROWS_PER_START * rows / min(groups, rows))
        return min(math.ceil(best / _ROW_MULTIPLE) * _ROW_MULTIPLE, rows)

    def apply(self, x: jax.Array, w: jax.Array, groups: Groups, summed: int) -> jax.Array:
        x, w = _widened(x), _widened(w)

        def one_group(y: jax.Array, group: Groups) -> jax.Array:
            matrix = lax.dynamic_index_in_dim(w, group.matrices, keepdims=False)

            def one_window(y: jax.Array, first: jax.Array, is_own: jax.Array) -> jax.Array:
                rows = self._dot(self._rows(x, first), 1, matrix, summed - 1)
                rows = jnp.where(is_own, rows, self._rows(y, first))
                return lax.dynamic_update_slice_in_dim(y, rows, first, 0)

            return self._over_windows(one_window, y, group)

        zeros = self._zeros(x, self.extent.rows, self.extent.n)
        return _over_groups(one_group, zeros, groups).astype(self.dtype)

    def sum_rows(self, x: jax.Array, y: jax.Array, groups: Groups) -> jax.Array:
        x, y = _widened(x), _widened(y)

        def one_window(total: jax.Array, first: jax.Array, is_own: jax.Array) -> jax.Array:
            # Both are masked, since a zero times another group's NaN would be NaN.
            left, right = (jnp.where(is_own, self._rows(each, first), 0) for each in (x, y))
            return total + self._dot(left, 0, right, 0)

        def one_group(sums: jax.Array, group: Groups) -> jax.Array:
            total = lax.dynamic_index_in_dim(sums, group.matrices, keepdims=False)
            total = self._over_windows(one_window, total, group)
            return lax.dynamic_update_index_in_dim(sums, total, group.matrices, 0)

        zeros = self._zeros(x, self.extent.matrices, self.extent.k, self.extent.n)
        return _over_groups(one_group, zeros, groups).astype(self.dtype)

    def _over_windows(self, step: _Window, carry: jax.Array, group: Groups) -> jax.Array:
        def one_step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            start, carry = state
            first = jnp.minimum(start, self.extent.rows - self._window)
            rows = first + lax.broadcasted_iota(np.int32, (self._window, 1), 0)
            return start + self._window, step(carry, first, (rows >= start) & (rows < group.ends))

        state = group.starts, carry
        return lax.while_loop(lambda state: state[0] < group.ends, one_step, state)[1]

    def _rows(self, x: jax.Array, first: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, first, self._window, allow_negative_indices=False)

    def _dot(self, a: jax.Array, a_summed: int, b: jax.Array, b_summed: int) -> jax.Array:
        dimensions = ((a_summed,), (b_summed,)), ((), ())
        return lax.dot_general(a, b, dimensions, self.precision, _wide(self.dtype))

    def _zeros(self, like: jax.Array, *shape: int) -> jax.Array:
        """Inside `shard_map`, they vary between the shards as `like` does."""
        return lax.full_like(like, 0, _wide(self.dtype), shape)


def _over_groups(
    step: Callable[[jax.Array, Groups], jax.Array], carry: jax.Array, groups: Groups
) -> jax.Array:
    """Fold `step` over the groups that have rows."""
    count = len(groups.starts)
    numbers = jnp.where(groups.starts < groups.ends, lax.iota(np.int32, count), count)

    def one_step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        number, carry = state
        group = Groups(*(lax.dynamic_index_in_dim(x, number, keepdims=False) for x in groups))
        return numbers.min(where=numbers > number, initial=count), step(carry, group)

    return lax.while_loop(lambda state: state[0] < count, one_step, (numbers.min(), carry))[1]


def _wide(dtype: np.dtype) -> np.dtype:
    """To read or write one slice of narrow floats, XLA would widen the whole array in each pass."""
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        return np.dtype(np.float32)
    return dtype


def _widened(x: jax.Array) -> jax.Array:
    return x.astype(_wide(x.dtype))
