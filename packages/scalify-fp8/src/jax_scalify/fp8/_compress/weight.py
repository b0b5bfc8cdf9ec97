"""One parameter while it is compressed, a matrix at a time."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jax_scalify import ScaledArray, internal
from jax_scalify.fp8._compress import solver
from jax_scalify.fp8._compress.grids import Grid
from jax_scalify.fp8._compress.matrices import Matrix
from jax_scalify.fp8._compress.statistics import Statistics
from jax_scalify.internal import blocks as geometry

# A block of up to so many rows gets its scale while it is rounded, and a longer one beforehand.
_LONGEST_GROUP = 256
# How many rows the solver takes at a time if their scales are given.
_GROUP = 128
# The blocks of so many rows are found at a time, which bounds the memory for their indices.
_ROWS_AT_A_TIME = 256
# Columns do not affect each other, so the solver takes about so many entries at a time.
_PANEL = 2**21


class Weight:
    """A parameter whose matrices are rounded one after another.

    Args:
        values: The parameter.
        layout: The result, with types for its leaves.
        grid: Its format.
        outer: The scale of its scales.
        damping: As for `compress`.

    Attributes:
        values: A copy of the parameter, which takes each matrix's rounded values.
    """

    def __init__(
        self, values: np.ndarray, layout: ScaledArray, grid: Grid, outer: np.float32, damping: float
    ) -> None:
        self.values = np.array(values, order="C")
        self._layout = layout
        self._grid = grid
        self._outer = outer
        self._damping = damping
        self._blocks = layout.block_shape or (-1,) * values.ndim
        self._codes = np.zeros(values.shape, jax.tree.leaves(layout)[0].dtype)
        self._scales = np.array(_plain_scales(values, outer, grid, self._blocks))
        self._done = np.zeros(values.size, bool)
        self._missing = values.size

    @property
    def is_done(self) -> bool:
        return self._missing == 0

    def round(self, matrix: Matrix, statistics: Statistics) -> None:
        """Round a matrix, unless another that overlaps it came first."""
        positions = matrix.positions(np.min_scalar_type(self.values.size))
        if self._done[positions].any():
            return
        w = np.asarray(self.values.ravel()[positions], np.float32)
        blocks, sizes = self._blocks_at(positions)
        importance = statistics.importance()
        groups = _groups(blocks, sizes, importance)
        if groups is None:
            order, size = _padded(np.argsort(-importance, kind="stable")[None], _GROUP)
            self._search(w, importance, blocks, sizes)
        else:
            order, size = _padded(groups, groups.shape[1])
        internal.trim_heap(w.size)
        lower, start = statistics.factor(w, order, self._damping)

        is_real = order >= 0
        width = max(_PANEL // len(order), _GROUP)
        for first in range(0, w.shape[1], width):
            panel = np.s_[:, first : first + width]
            values, own_blocks, places = w[panel], blocks[panel], positions[panel]
            given = None
            if groups is None:
                given = self._scales.ravel()[own_blocks[order]]
                given[~is_real] = 1
            factored = solver.Factor(lower, None if start is None else np.asarray(start)[panel])
            arranged = values[order] * is_real[:, None]
            found, scales = solver.solve(
                arranged, factored, given, self._outer, grid=self._grid, group=size
            )
            if groups is not None:
                self._scales.ravel()[own_blocks[groups[:, 0]]] = scales
            values[order[is_real]] = np.asarray(found)[is_real]
            self._codes.ravel()[places] = self._grid.codes(values).astype(self._codes.dtype)
            self.values.ravel()[places] = values * self._scales.ravel()[own_blocks]
        self._done[positions] = True
        self._missing -= positions.size

    def _blocks_at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The number of the block that holds each position, and the size of every block."""
        numbers = np.zeros(positions.shape, np.int32)
        sizes = np.ones((), np.int64)
        stride = self.values.size
        for axis, length in enumerate(self.values.shape):
            block = length if self._blocks[axis] < 0 else self._blocks[axis]
            count = self._scales.shape[axis]
            stride //= length
            sizes = np.multiply.outer(sizes, np.minimum(block, length - block * np.arange(count)))
            if count == 1:
                continue
            for first in range(0, len(positions), _ROWS_AT_A_TIME):
                rows = slice(first, first + _ROWS_AT_A_TIME)
                numbers[rows] = numbers[rows] * count + positions[rows] // stride % length // block
        return numbers, sizes.ravel()

    def _search(
        self, w: np.ndarray, importance: np.ndarray, blocks: np.ndarray, sizes: np.ndarray
    ) -> None:
        """Choose the scales of a matrix before it is rounded.

        A block that reaches into another matrix keeps the scale that clips nothing.
        """
        if len(self._grid.ratios) == 1:
            return
        counts = np.bincount(blocks.ravel())
        numbers = np.flatnonzero(counts)
        own = (np.cumsum(counts > 0, dtype=np.int32) - 1)[blocks]
        if importance.any():
            weights = importance / importance.mean() + self._damping
        else:
            weights = np.ones_like(importance)
        found = solver.search(w, weights, own, self._outer, grid=self._grid, count=len(numbers))
        is_whole = counts[numbers] == sizes[numbers]
        self._scales.ravel()[numbers[is_whole]] = np.asarray(found)[is_whole]

    def result(self) -> ScaledArray:
        """The stored array. Entries that no product read are rounded to nearest."""
        if not self._done.all():
            nearest = _nearest(self.values, self._scales, self._grid, self._blocks)
            codes = self._grid.codes(np.asarray(nearest)).astype(self._codes.dtype)
            np.copyto(self._codes, codes, where=~self._done.reshape(codes.shape))
        (_, scale, *outer), structure = jax.tree.flatten(self._layout)
        if (self._scales < 0).any():
            signs = np.sign(self._scales).astype(np.int8)
            self._codes *= np.asarray(geometry.spread(signs, self._blocks, self._codes.shape))
            self._scales = np.abs(self._scales)
        scales = (self._scales / self._outer).astype(scale.dtype).reshape(scale.shape)
        leaves = [self._codes, scales]
        if outer:
            leaves.append(self._outer)
        return jax.tree.unflatten(structure, [jnp.asarray(leaf) for leaf in leaves])


@partial(jax.jit, static_argnums=(2, 3))
def _plain_scales(x: jax.Array, outer: jax.Array, grid: Grid, blocks: tuple[int, ...]) -> jax.Array:
    return grid.candidates(internal.peak(x.astype(jnp.float32), blocks), outer)[0]


@partial(jax.jit, static_argnums=(2, 3))
def _nearest(x: jax.Array, scales: jax.Array, grid: Grid, blocks: tuple[int, ...]) -> jax.Array:
    return grid.nearest(x.astype(jnp.float32) / geometry.spread(scales, blocks, x.shape))


def _groups(blocks: np.ndarray, sizes: np.ndarray, importance: np.ndarray) -> np.ndarray | None:
    """The rows of each block, padded with -1, if blocks are short runs that all columns have alike.

    The rows that matter most come first, within a block and among the blocks, while many are left
    to make up for them.
    """
    ranked = np.argsort(-importance, kind="stable")
    _, firsts, numbers, counts = np.unique(
        blocks[ranked, 0], return_index=True, return_inverse=True, return_counts=True
    )
    leaders = blocks[ranked[firsts]]
    if counts.max() > _LONGEST_GROUP or (sizes[leaders] != counts[:, None]).any():
        return None
    if (blocks[ranked] != leaders[numbers]).any():
        return None
    groups = np.full((len(counts), counts.max()), -1)
    groups[np.arange(counts.max()) < counts[:, None]] = ranked[np.argsort(numbers, kind="stable")]
    return groups[np.argsort(firsts)]


def _padded(groups: np.ndarray, size: int) -> tuple[np.ndarray, int]:
    """`groups` end to end, each padded with -1 to a multiple of about `size`, and that size.

    The size is a whole number of the solver's chunks, or less than one.
    """
    size = min(size, groups.shape[1])
    if size > solver.CHUNK:
        size += -size % solver.CHUNK
    padding = -groups.shape[1] % size
    return np.pad(groups, ((0, 0), (0, padding)), constant_values=-1).ravel(), size
