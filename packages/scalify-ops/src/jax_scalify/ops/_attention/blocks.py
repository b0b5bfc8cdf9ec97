"""Attention a tile of the scores at a time, in plain JAX and in memory linear in the length.

For each block of rows, the softmax is summed up over blocks of columns under a running maximum. The
derivatives compute each tile again.

A tile is skipped only if all its exponentials are zero. That is decided when the program runs, from
a bound on its scores. So any mask saves work, whatever it is made of, and a row that is masked
whole still meets every key, as it does in the plain program.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_scalify.internal import BFLOAT16

from .definition import (
    ROWS_BY_KEYS,
    SUM_OVER_KEYS,
    SUM_OVER_ROWS,
    Arrays,
    Attention,
    Saved,
    underflow,
    with_moved,
)
from .formula import ARRAY, BAND, Tile, widened

T = TypeVar("T")


@dataclass(frozen=True)
class TileSize:
    """How many scores a tile should have over all heads, and the limits on its side."""

    entries: int
    shortest: int
    longest: int


CPU_TILE = TileSize(2**19, 128, 512)  # which stays in the caches
ACCELERATOR_TILE = TileSize(2**25, 256, 2048)  # which hides the launches and the loop's tests


@dataclass(frozen=True)
class _Cut:
    """An axis in `count` blocks of one `size`. The last one overlaps the one before it."""

    length: int
    count: int
    size: int

    @staticmethod
    def of(length: int, longest: int) -> "_Cut":
        count = math.ceil(length / longest)
        return _Cut(length, count, math.ceil(length / count))

    @property
    def overlaps(self) -> bool:
        return self.count * self.size > self.length

    def start(self, block: jax.Array) -> jax.Array:
        return jnp.minimum(block * self.size, self.length - self.size)

    def take(self, x: jax.Array, block: jax.Array, axis: int = -2) -> jax.Array:
        """A block of `x`, unless `x` is the same all along the axis."""
        if x.shape[axis] == 1:
            return x
        return lax.dynamic_slice_in_dim(x, self.start(block), self.size, x.ndim + axis)

    def put(self, x: jax.Array, part: jax.Array, block: jax.Array, axis: int = -2) -> jax.Array:
        if x.shape[axis] == 1:
            return part
        return lax.dynamic_update_slice_in_dim(x, part, self.start(block), x.ndim + axis)

    def add(self, x: jax.Array, part: jax.Array, block: jax.Array) -> jax.Array:
        return self.put(x, self.take(x, block) + part, block)


class Blocks:
    """The three passes of one attention, on tiles of about the given size."""

    def __init__(self, attention: Attention, arrays: Arrays, size: TileSize) -> None:
        self._attention = attention
        self._arrays = arrays
        self._dtype = widened(arrays.q.dtype)
        heads = math.prod(arrays.q.shape[:-2])
        side = 2 ** round(math.log2(size.entries / heads) / 2)
        side = min(max(side, size.shortest), size.longest)
        self._rows, self._columns = (_Cut.of(length, side) for length in arrays.lengths)
        self._reach = None
        if any(term.op in (ARRAY, BAND) for term in attention.scores.parts()):
            self._reach = arrays.reach()

    def forward(self) -> Saved:
        attention, (q, k, v, extras) = self._attention, self._arrays

        def row_block(row: jax.Array, whole: Saved) -> Saved:
            queries = self._rows.take(q, row)

            def visit(column: jax.Array, sums: Saved) -> Saved:
                mixed, old_peak, total = sums
                tile = self._tile(self._parts(extras, row, column), row, column)
                keys, values = self._columns.take(k, column), self._columns.take(v, column)
                products = attention.multiply(0, ROWS_BY_KEYS, queries, keys)
                scores = attention.scores_on(tile, products)
                peak = jnp.maximum(old_peak, scores.max(axis=-1, keepdims=True))
                # While a row has met only -inf, these are NaN, as its plain softmax would be.
                terms = self._once(jnp.exp(scores - peak), tile, column)
                weights = attention.weights_on(tile, terms).astype(v.dtype)
                new_mixed = attention.multiply(1, SUM_OVER_KEYS, weights, values)
                new_total = terms.sum(axis=-1, keepdims=True)
                return Saved(
                    _rescaled(mixed, old_peak, peak) + new_mixed.astype(mixed.dtype),
                    peak,
                    _rescaled(total, old_peak, peak) + new_total,
                )

            zeros = self._zeros(queries.shape[:-1])
            start = zeros._replace(shift=zeros.shift - np.inf)
            mixed, peak, total = self._over_columns(row, visit, start, lambda sums: sums.shift)
            result = mixed / jnp.where(peak == -np.inf, 1, total)
            part = Saved(result.astype(attention.dtype), peak, jnp.log(total))
            return jax.tree.map(lambda x, y: self._rows.put(x, y, row), whole, part)

        zeros = self._zeros(q.shape[:-1])
        start = zeros._replace(result=zeros.result.astype(attention.dtype))
        return lax.fori_loop(0, self._rows.count, row_block, start)

    def tangent(self, saved: Saved, changes: Arrays) -> jax.Array:
        """The result is `sum(weights @ v) / sum(softmax)`, where the divisor is 1."""
        attention, (_, _, v, extras) = self._attention, self._arrays

        def row_block(row: jax.Array, whole: jax.Array) -> jax.Array:
            own = jax.tree.map(lambda x: self._rows.take(x, row), saved)

            def visit(column: jax.Array, change: jax.Array) -> jax.Array:
                parts = self._parts(extras, row, column)

                def share(moved: Arrays) -> jax.Array:
                    products = attention.multiply(0, ROWS_BY_KEYS, moved.q, moved.k)
                    tile_extras = with_moved(parts, moved.extras, attention.moving)
                    weights, softmax = self._weights(products, tile_extras, own, row, column)
                    mixed = attention.multiply(1, SUM_OVER_KEYS, weights.astype(v.dtype), moved.v)
                    mass = jnp.where(own.shift == -np.inf, 0, softmax.sum(-1, keepdims=True))
                    return (mixed - mass * own.result.astype(mass.dtype)).astype(change.dtype)

                moving = self._arrays.only(attention.moving)
                primals, tangents = (self._of_tile(x, row, column) for x in (moving, changes))
                return change + jax.jvp(share, (primals,), (tangents,))[1]

            start = jnp.zeros(own.result.shape, self._dtype)
            change = self._over_columns(row, visit, start, lambda _: own.shift)
            return self._rows.add(whole, change, row)

        start = jnp.zeros(saved.result.shape, self._dtype)
        return lax.fori_loop(0, self._rows.count, row_block, start).astype(attention.dtype)

    def backward(self, saved: Saved, cotangent: jax.Array) -> Arrays:
        """The transpose of `tangent`, written out so that every product has narrow operands."""
        attention, (q, k, v, extras) = self._attention, self._arrays

        def row_block(row: jax.Array, whole: Arrays) -> Arrays:
            own = jax.tree.map(lambda x: self._rows.take(x, row), saved)
            queries = self._rows.take(q, row)
            given = self._rows.take(cotangent, row)
            along = given.astype(self._dtype) * own.result.astype(self._dtype)
            of_mass = -along.sum(axis=-1, keepdims=True)
            given = _for_product(given, v)

            def visit(column: jax.Array, sums: Arrays) -> Arrays:
                parts = self._parts(extras, row, column)
                keys, values = self._columns.take(k, column), self._columns.take(v, column)

                def weigh(products: jax.Array, moved: list[jax.Array]) -> tuple[jax.Array, ...]:
                    tile_extras = with_moved(parts, moved, attention.moving)
                    return self._weights(products, tile_extras, own, row, column)

                products = attention.multiply(0, ROWS_BY_KEYS, queries, keys)
                moved = [_wide(parts[i]) for i in attention.moving]
                (weights, _), pull_back = jax.vjp(weigh, products, moved)
                of_weights = attention.multiply(1, ROWS_BY_KEYS, given, values)
                of_softmax = jnp.broadcast_to(of_mass, weights.shape)
                of_products, of_extras = pull_back((of_weights.astype(self._dtype), of_softmax))
                of_products = _for_product(of_products, q)
                of_q = attention.multiply(0, SUM_OVER_KEYS, of_products, keys)
                of_k = attention.multiply(0, SUM_OVER_ROWS, of_products, queries)
                of_v = attention.multiply(1, SUM_OVER_ROWS, weights.astype(v.dtype), given)
                pairs = zip(sums.extras, of_extras, strict=True)
                return Arrays(
                    sums.q + of_q,
                    self._columns.add(sums.k, of_k, column),
                    self._columns.add(sums.v, of_v.astype(sums.v.dtype), column),
                    tuple(self._add_part(x, part, row, column) for x, part in pairs),
                )

            start = whole._replace(q=self._rows.take(whole.q, row))
            sums = self._over_columns(row, visit, start, lambda _: own.shift)
            return sums._replace(q=self._rows.put(whole.q, sums.q, row))

        moving = self._arrays.only(attention.moving)
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, widened(x.dtype)), moving)
        sums = lax.fori_loop(0, self._rows.count, row_block, zeros)
        return jax.tree.map(lambda total, x: total.astype(x.dtype), sums, moving)

    def _over_columns(
        self,
        row: jax.Array,
        visit: Callable[[jax.Array, T], T],
        start: T,
        peaks: Callable[[T], jax.Array],
    ) -> T:
        """Visit the tiles of a block of rows, the highest first, until the rest is all zeros.

        `peaks` gives the largest score that each row has met so far.
        """
        count = self._columns.count
        if self._reach is None or count == 1:
            return lax.fori_loop(0, count, visit, start)
        ceilings = self._ceilings(row, self._reach)
        order = jnp.argsort(ceilings, descending=True)

        def goes_on(state: tuple[jax.Array, T]) -> jax.Array:
            done, carry = state
            ceiling = ceilings[order[jnp.minimum(done, count - 1)]]
            vanishes = ceiling - peaks(carry).min() < underflow(self._dtype)
            return (done < count) & ~vanishes

        def step(state: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
            done, carry = state
            return done + 1, visit(order[done], carry)

        return lax.while_loop(goes_on, step, (jnp.zeros((), np.int32), start))[1]

    def _ceilings(self, row: jax.Array, reach: jax.Array) -> jax.Array:
        """For each tile of a block of rows, a number that none of its scores passes."""
        columns = self._columns
        extras = [self._rows.take(x, row) for x in self._arrays.extras]
        shape = self._rows.size, columns.length
        strip = Tile.at(extras, self._arrays.q.ndim, shape, (self._rows.start(row), 0))
        _, high = strip.bounds(self._attention.scores, reach)
        high = jnp.atleast_1d(jnp.where(jnp.isnan(high), np.inf, high))
        by_column = jnp.broadcast_to(high.max(axis=range(high.ndim - 1)), (columns.length,))
        starts = columns.start(jnp.arange(columns.count))
        return by_column[starts[:, None] + jnp.arange(columns.size)[None]].max(axis=1)

    def _weights(
        self,
        products: jax.Array,
        extras: tuple[jax.Array, ...],
        saved: Saved,
        row: jax.Array,
        column: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        """The weights and the softmax of a tile, with zeros for the entries of other tiles."""
        tile = self._tile(extras, row, column)
        scores = self._attention.scores_on(tile, products)
        softmax = self._once(jnp.exp(scores - saved.shift - saved.log_sum), tile, column)
        if self._rows.overlaps:
            softmax = jnp.where(tile.rows >= row * self._rows.size, softmax, 0)
        return self._attention.weights_on(tile, softmax), softmax

    def _once(self, terms: jax.Array, tile: Tile, column: jax.Array) -> jax.Array:
        """`terms` with zeros in the columns that the block before this one has too."""
        if not self._columns.overlaps:
            return terms
        return jnp.where(tile.columns >= column * self._columns.size, terms, 0)

    def _tile(self, extras: tuple[jax.Array, ...], row: jax.Array, column: jax.Array) -> Tile:
        start = self._rows.start(row), self._columns.start(column)
        return Tile.at(extras, self._arrays.q.ndim, (self._rows.size, self._columns.size), start)

    def _corner(self, x: jax.Array, row: jax.Array, column: jax.Array) -> list[jax.Array]:
        """Where a tile's part of a further array starts. JAX clamps it on an axis of length 1."""
        start = [0] * (x.ndim - 2) + [self._rows.start(row), self._columns.start(column)]
        return [jnp.asarray(index, np.int32) for index in start]

    def _part(self, x: jax.Array, row: jax.Array, column: jax.Array) -> jax.Array:
        *heads, rows, columns = x.shape
        shape = *heads, min(rows, self._rows.size), min(columns, self._columns.size)
        return lax.dynamic_slice(x, self._corner(x, row, column), shape)

    def _parts(
        self, extras: tuple[jax.Array, ...], row: jax.Array, column: jax.Array
    ) -> tuple[jax.Array, ...]:
        return tuple(self._part(x, row, column) for x in extras)

    def _add_part(
        self, x: jax.Array, part: jax.Array, row: jax.Array, column: jax.Array
    ) -> jax.Array:
        total = self._part(x, row, column) + part
        return lax.dynamic_update_slice(x, total, self._corner(x, row, column))

    def _of_tile(self, arrays: Arrays, row: jax.Array, column: jax.Array) -> Arrays:
        return Arrays(
            self._rows.take(arrays.q, row),
            self._columns.take(arrays.k, column),
            self._columns.take(arrays.v, column),
            self._parts(arrays.extras, row, column),
        )

    def _zeros(self, rows: tuple[int, ...]) -> Saved:
        statistic = jnp.zeros((*rows, 1), self._dtype)
        result = jnp.zeros((*rows, self._arrays.v.shape[-1]), self._dtype)
        return Saved(result, statistic, statistic)


def _rescaled(sums: jax.Array, old_peak: jax.Array, peak: jax.Array) -> jax.Array:
    """Sums of `exp(scores - old_peak)` as sums of `exp(scores - peak)`."""
    factor = jnp.where(peak == old_peak, 1, jnp.exp(old_peak - peak))
    # Before its first finite score, a row's sums are NaN.
    return jnp.where((old_peak == -np.inf) & (peak > old_peak), 0, sums * factor)


def _for_product(gradient: jax.Array, operand: jax.Array) -> jax.Array:
    """A gradient in bfloat16 if it is to meet that. In float16 it could underflow."""
    if operand.dtype == BFLOAT16:
        return gradient.astype(BFLOAT16)
    return gradient


def _wide(x: jax.Array) -> jax.Array:
    return x.astype(widened(x.dtype))
