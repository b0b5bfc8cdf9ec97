"""A few vectors times large narrow weights or a cache, as in decoding.

Left to itself, XLA's CPU backend widens the whole array first. Here it is read a tile at a time.
"""

import math
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
from jax import lax

from jax_scalify import ScaledArray
from jax_scalify.extend import Kernel
from jax_scalify.internal import FLOAT32, assemble, peak_along
from jax_scalify.typing import AnyArray, Dimensions

from .._products.few_vectors import HEADROOM, HUGE, lies_as_matrix, streamed_side
from . import four_bits
from .matrices import TERMS, as_matrix, dot, free_shape, summed_in_one_kernel
from .slices import InStack, Start, cut, has_pairs, put, unit, values

# This many entries are widened at a time, and still lie in the CPU's cache when they are used.
_TILE = 2**19
# In this many parts, a float32 tile and its transpose take half the bytes of an 8-bit cache.
_PARTS = 16


def by_tiles(a: AnyArray, b: AnyArray, dimensions: Dimensions, side: int) -> jax.Array:
    """The float32 product, where `side` is the `streamed_side`."""
    weights, few = _large_and_few(a, b, side)
    summed, (batch, _) = dimensions
    has_many_axes = isinstance(weights, ScaledArray) and weights.ndim > 2
    if batch or has_many_axes or not lies_as_matrix(weights.ndim, summed[side]):
        return _along_one_axis(a, b, dimensions, side)
    summed_pairs = sorted(zip(summed[side], summed[1 - side], strict=True))
    weights_axes, few_axes = zip(*summed_pairs, strict=True)
    vectors, vectors_axis = as_matrix(few.astype(FLOAT32), few_axes)
    if isinstance(weights, ScaledArray):
        axis = weights_axes[0]
    else:
        weights, axis = as_matrix(weights, weights_axes)
    if vectors_axis == 0:
        vectors = vectors.T
    y = _multiply(vectors, weights, axis)
    if side == 0:
        y = y.T
    return lax.reshape(y, free_shape(a, b, summed))


def _large_and_few(a: AnyArray, b: AnyArray, side: int) -> tuple[AnyArray, jax.Array]:
    """The operand at `side`, and the vectors that it meets, which are always a plain array."""
    if side == 0:
        return a, cast(jax.Array, b)
    return b, cast(jax.Array, a)


def _over_tiles(
    add: Callable[[jax.Array, AnyArray, Start, int], jax.Array],
    total: jax.Array,
    x: AnyArray,
    length: int,
    step: int,
) -> jax.Array:
    """`total = add(total, x, start, count)` for each tile of `step` out of `length`."""

    def add_tile(total: jax.Array, start: Start, count: int) -> jax.Array:
        # Without the barrier, XLA takes the cast to bytes out of the loop, as a copy of the array.
        held, start = lax.optimization_barrier((x, start))
        return add(total, held, start, count)

    if step >= length:
        return add(total, x, 0, length)
    end = length - length % step

    def add_next(state: tuple[Start, jax.Array]) -> tuple[Start, jax.Array]:
        start, total = state
        return start + step, add_tile(total, start, step)

    first: Start = 0
    _, total = lax.while_loop(lambda state: state[0] < end, add_next, (first, total))
    if end < length:
        return add_tile(total, end, length - end)
    return total


def _multiply(vectors: jax.Array, matrix: AnyArray, axis: int) -> jax.Array:
    """Each row of `vectors` times `matrix`, summed along its `axis`."""
    length, width = matrix.shape
    in_pairs = four_bits.suits(matrix)
    is_one_vector = len(vectors) == 1
    is_scaled = isinstance(matrix, ScaledArray)
    has_tiles = isinstance(matrix, ScaledArray) and _varies_along(matrix, axis)
    splits_into_terms = not has_tiles and matrix.shape[axis] % TERMS == 0
    is_fused = is_one_vector and (in_pairs or splits_into_terms)

    row_unit = unit(matrix, 0)
    if is_fused and axis == 0:
        row_unit = math.lcm(row_unit, TERMS)
    tile_entries = _TILE * TERMS if is_fused else _TILE
    if in_pairs:
        # A tile's bytes, scales and sums then take no more memory than the sums of 8-bit weights.
        tile_entries = max(min(tile_entries, matrix.size) // 4, _TILE // 4)

    shift = None
    if in_pairs and is_one_vector and is_scaled:
        # The scales then come after a part of the sum, in which a mask of -2e38 must not overflow.
        shift = jnp.where(peak_along(vectors, (0, 1)) > HUGE, HEADROOM, 1).astype(FLOAT32)
        vectors = vectors / shift

    def add(total: jax.Array, matrix: AnyArray, start: Start, rows: int) -> jax.Array:
        terms = vectors
        if axis == 0:
            terms = cut(vectors, start, rows, 1)
        if in_pairs:
            y = four_bits.product(terms, matrix, start, rows, axis)
        elif is_fused:
            y = _fused(terms, matrix, start, rows, axis)
        else:
            y = dot(terms, 1, values(matrix, start, rows), axis)
        if axis == 0:
            return total + y
        return put(total, y, start, 1)

    total = jnp.zeros((len(vectors), matrix.shape[1 - axis]), FLOAT32)
    y = _over_tiles(
        add, total, matrix, length, _tile_length(length, tile_entries // width, row_unit)
    )
    if shift is None:
        return y
    return y * shift


def _varies_along(x: ScaledArray, axis: int) -> bool:
    return x.block_shape is not None and x.block_shape[axis] > 0


def _tile_length(length: int, most: int, row_unit: int) -> int:
    """About `most` rows, in multiples of `row_unit`, and if possible with none left over."""
    if most >= length:
        return length
    most_units = max(most // row_unit, 1)
    for units in range(most_units, most_units // 2, -1):
        if length % (units * row_unit) == 0:
            return units * row_unit
    return most_units * row_unit


def _fused(vector: jax.Array, matrix: AnyArray, start: Start, rows: int, axis: int) -> jax.Array:
    """One vector times some rows.

    One kernel decodes, multiplies and adds `TERMS` terms, so no tile is written.
    """
    tile = values(matrix, start, rows)
    if axis == 0:
        terms = tile.reshape(rows // TERMS, TERMS, -1) * vector.reshape(-1, TERMS, 1)
    else:
        terms = tile.reshape(rows, TERMS, -1) * vector.reshape(1, TERMS, -1)
    return summed_in_one_kernel(terms, 1).sum(axis)[None]


def _along_one_axis(a: AnyArray, b: AnyArray, dimensions: Dimensions, side: int) -> jax.Array:
    """Any product.

    The tiles run along the first axis that is long enough, which for a cache is often its
    positions.
    """
    large, few = _large_and_few(a, b, side)
    summed, batch = dimensions
    paired = [(*batch[each], *summed[each]) for each in (0, 1)]
    axis_in_few = dict(zip(paired[side], paired[1 - side], strict=True))
    # Each axis of the result is given as an operand's side and an axis of that operand.
    result_axes = [(side, axis) for axis in batch[side]]
    for each, x in enumerate((a, b)):
        result_axes += [(each, axis) for axis in range(x.ndim) if axis not in paired[each]]

    wanted_tiles = max(_PARTS, large.size // _TILE)
    tile_counts = [min(n // unit(large, axis), wanted_tiles) for axis, n in enumerate(large.shape)]
    axis = tile_counts.index(max(tile_counts))

    def add(total: jax.Array, large: AnyArray, start: Start, count: int) -> jax.Array:
        tile = values(large, start, count, axis)
        vectors = few.astype(FLOAT32)
        if axis in axis_in_few:
            vectors = cut(vectors, start, count, axis_in_few[axis])
        if side == 0:
            y = lax.dot_general(tile, vectors, dimensions)
        else:
            y = lax.dot_general(vectors, tile, dimensions)
        if axis in summed[side]:
            return total + y
        return put(total, y, start, result_axes.index((side, axis)))

    shapes = a.shape, b.shape
    total = jnp.zeros([shapes[each][i] for each, i in result_axes], FLOAT32)
    length = large.shape[axis]
    step = _tile_length(length, length // wanted_tiles, unit(large, axis))
    return _over_tiles(add, total, large, length, step)


def _block_dot(
    a: AnyArray, b: AnyArray, *, dimensions: Dimensions, precision: lax.PrecisionLike
) -> jax.Array:
    return by_tiles(a, b, dimensions, _side_to_stream(a, b, dimensions))


def _side_to_stream(a: AnyArray, b: AnyArray, dimensions: Dimensions) -> int:
    side = streamed_side(a, b, dimensions)
    return 0 if side is None else side


def _has_four_bits(x: jax.Array) -> bool:
    return jax.dtypes.itemsize_bits(x.dtype) == 4


def _layer_dot(
    a: AnyArray,
    b: AnyArray,
    stack: jax.Array,
    index: jax.Array,
    *,
    dimensions: Dimensions,
    precision: lax.PrecisionLike,
) -> jax.Array:
    """`_block_dot`, where the data of the ScaledArray is `stack[index]` and is read there."""
    operands = [a, b]
    side = _side_to_stream(a, b, dimensions)
    x = operands[side]
    if isinstance(x, ScaledArray) and (has_pairs(stack) or not _has_four_bits(stack)):
        # Without the barrier, the cast of the stack to bytes leaves the scan.
        data = cast(jax.Array, lax.optimization_barrier(InStack(stack, index)))
        operands[side] = assemble(data, x.scale, x.dtype, x.block_shape, levels=x.levels)
    return by_tiles(operands[0], operands[1], dimensions, side)


def _layer_vector(
    general: jax.Array,
    weights: ScaledArray,
    vector: jax.Array,
    stack: jax.Array,
    index: jax.Array,
    *,
    axis: int,
) -> jax.Array:
    """One vector times the `weights`, summed along their `axis`. They are read in their stack."""
    data = cast(jax.Array, lax.optimization_barrier(InStack(stack, index)))
    matrix = assemble(
        data, weights.scale, weights.dtype, weights.block_shape, levels=weights.levels
    )
    return _multiply(vector.reshape(1, -1), matrix, axis).reshape(general.shape)


KERNELS = {
    "layer_vector": Kernel(lambda *_, **__: True, _layer_vector),
    "block_dot": Kernel(lambda *_, **__: True, _block_dot),
    "layer_dot": Kernel(lambda *_, **__: True, _layer_dot),
}
