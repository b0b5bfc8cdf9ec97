"""Any ragged dot as a product of matrices whose rows lie in groups.

Two forms are left, and each group has one of the E matrices:

    apply:     rows [R, K] and matrices [E, K, N] give rows [R, N]
    sum_rows:  rows [R, K] and rows [R, N] give matrices [E, K, N]

The second is the gradient of the first one's matrices. Batch axes become further rows and further
matrices. Leading axes with group sizes of their own become further groups for the same matrices.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Groups(NamedTuple):
    """Runs of rows that do not overlap. A row in none of them gives zeros, whatever it holds.

    Attributes:
        starts: The first row of each group.
        ends: The row after its last.
        matrices: The number of its matrix.
    """

    starts: jax.Array
    ends: jax.Array
    matrices: jax.Array


class Extent(NamedTuple):
    """The sizes of a ragged dot in either form."""

    rows: int
    experts: int
    groups: int
    matrices: int
    k: int
    n: int
    sums_rows: bool


class Kernel(Protocol):
    """A way to compute both forms."""

    def apply(self, x: jax.Array, w: jax.Array, groups: Groups, summed: int) -> jax.Array:
        """Each row of `x` times its matrix in `w`. That is [E, N, K] if `summed` is 2, not 1."""

    def sum_rows(self, x: jax.Array, y: jax.Array, groups: Groups) -> jax.Array:
        """For each matrix, `x.T @ y` over the rows of its groups."""


class Flattening:
    """How the axes of one ragged dot are merged. Its ragged axis must be no batch axis."""

    def __init__(
        self, numbers: lax.RaggedDotDimensionNumbers, shapes: Sequence[tuple[int, ...]]
    ) -> None:
        lhs, rhs, sizes = shapes
        (summed, rhs_summed), (batch, rhs_batch) = numbers.dot_dimension_numbers
        (ragged,) = numbers.lhs_ragged_dimensions
        grouped = numbers.rhs_group_dimensions
        free = [axis for axis in range(len(lhs)) if axis not in (*batch, *summed)]
        rhs_paired = (*rhs_batch, *grouped, *rhs_summed)
        rhs_free = [axis for axis in range(len(rhs)) if axis not in rhs_paired]

        sums_rows = ragged in summed
        self._summed = 1
        if sums_rows:
            row_axes, columns = list(summed), free
            self._rhs_axes = [[*rhs_batch, *rhs_summed], rhs_free]
        else:
            row_axes, columns = free, list(summed)
            self._rhs_axes = [[*rhs_batch, *grouped], list(rhs_summed), rhs_free]
            if rhs_free < list(rhs_summed):  # as in a backward pass, which needs no copy of them
                self._rhs_axes = [[*rhs_batch, *grouped], rhs_free, list(rhs_summed)]
                self._summed = 2
        self._lhs_axes = [[*batch, *row_axes], columns]

        place = row_axes.index(ragged)
        self._batch = _count(lhs, batch)
        self._leading = _count(lhs, row_axes[:place])
        self._length = lhs[ragged]
        self._trailing = _count(lhs, row_axes[place + 1 :])
        self._experts = sizes[-1]
        self.extent = Extent(
            rows=self._batch * _count(lhs, row_axes),
            experts=self._experts,
            groups=self._batch * self._leading * self._experts,
            matrices=self._batch * self._experts,
            k=_count(lhs, columns),
            n=_count(rhs, rhs_free),
            sums_rows=sums_rows,
        )

    def multiply(
        self, kernel: Kernel, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array
    ) -> jax.Array:
        """The entries of the result in their order, with some axes still merged."""
        lhs = _merged(lhs, self._lhs_axes)
        rhs = _merged(rhs, self._rhs_axes)
        groups = self._groups(sizes)
        if not self.extent.sums_rows:
            return kernel.apply(lhs, rhs, groups, self._summed)
        sums = kernel.sum_rows(lhs, rhs, groups)
        return sums.reshape(self._batch, self._experts, *sums.shape[1:]).swapaxes(0, 1)

    def _groups(self, sizes: jax.Array) -> Groups:
        runs = self._batch * self._leading
        sizes = jnp.clip(sizes.astype(np.int32), 0, self._length).reshape(-1, self._experts)
        totals = jnp.cumsum(sizes, axis=1, dtype=np.int32)
        offsets = lax.iota(np.int32, runs)[:, None] * self._length

        def row_of(position: jax.Array) -> jax.Array:
            """Sizes may add up to more rows than there are."""
            return ((offsets + jnp.minimum(position, self._length)) * self._trailing).ravel()

        by_batch = np.arange(self.extent.matrices, dtype=np.int32).reshape(self._batch, -1)
        matrices = np.repeat(by_batch, self._leading, axis=0).ravel()
        return Groups(row_of(totals - sizes), row_of(totals), jnp.asarray(matrices))


def _count(shape: Sequence[int], axes: Sequence[int]) -> int:
    return math.prod(shape[axis] for axis in axes)


def _merged(x: jax.Array, parts: Sequence[Sequence[int]]) -> jax.Array:
    """`x` with one axis for each list of axes in `parts`."""
    shape = [_count(x.shape, axes) for axes in parts]
    return x.transpose([axis for axes in parts for axis in axes]).reshape(shape)
