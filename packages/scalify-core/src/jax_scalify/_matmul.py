"""A matmul of narrow operands, with float32 accumulation.

The CPU multiplies only float32. Left to itself, XLA widens a whole matrix to multiply it by one
vector, and transposes operands in slow fused loops.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ._codes import E4M3, E5M2, decode_bits
from ._dtypes import FLOAT32
from ._tuned import tuned

_TILE = 2**19  # entries that are widened at a time, and still lie in the cache when they are multiplied
_FEW_ROWS = 16


def narrow_dot(
    a: jax.Array, b: jax.Array, dimensions: Any, precision: Any = None, out_sharding: Any = None
) -> jax.Array:
    """`lax.dot_general` with a float32 result. If only one operand is 8-bit, it is cast to the other's dtype."""
    summed, (batch, _) = dimensions
    helps = E4M3 in (a.dtype, b.dtype) or E5M2 in (a.dtype, b.dtype) or _tiled_side(a, b, summed) is not None
    if helps and not batch and out_sharding is None and a.size and b.size:
        return _tuned_dot(a, b, dimensions, precision)
    return _general(a, b, dimensions, precision, out_sharding)


@partial(jax.jit, static_argnums=(2, 3), inline=True)
def _tuned_dot(a: jax.Array, b: jax.Array, dimensions: Any, precision: Any) -> jax.Array:
    return tuned(lambda a, b: _general(a, b, dimensions, precision), partial(_on_cpu, summed=dimensions[0]), a, b)


def _general(a: jax.Array, b: jax.Array, dimensions: Any, precision: Any, out_sharding: Any = None) -> jax.Array:
    if a.dtype != b.dtype and not {a.dtype, b.dtype} <= {E4M3, E5M2}:
        dtype = max(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
        a, b = a.astype(dtype), b.astype(dtype)
    return lax.dot_general(a, b, dimensions, precision, FLOAT32, out_sharding=out_sharding)


def _tiled_side(a: jax.Array, b: jax.Array, summed: Any) -> int | None:
    """Which operand, if either, is a large narrow matrix that meets only a few vectors."""
    for side, (matrix, few) in enumerate([(a, b), (b, a)]):
        large = matrix.ndim == 2 and len(summed[side]) == 1 and matrix.size > _TILE and matrix.dtype != FLOAT32
        if large and few.size <= _FEW_ROWS * matrix.shape[summed[side][0]]:
            return side
    return None


def _on_cpu(a: jax.Array, b: jax.Array, summed: Any) -> jax.Array:
    free = [n for x, axes in zip((a, b), summed, strict=True) for axis, n in enumerate(x.shape) if axis not in axes]
    side = _tiled_side(a, b, summed)
    if side == 0:
        return _by_tiles(*_matrix(_widened(b), summed[1]), a, summed[0][0]).T.reshape(free)
    if side == 1:
        return _by_tiles(*_matrix(_widened(a), summed[0]), b, summed[1][0]).reshape(free)
    return _dot(*_matrix(_widened(a), summed[0]), *_matrix(_widened(b), summed[1])).reshape(free)


def _widened(x: jax.Array, part: Callable[[jax.Array], jax.Array] = lambda x: x) -> jax.Array:
    """`part(x)` in float32. FP8 is cut as bytes, because XLA would widen the whole array just to slice it."""
    if x.dtype in (E4M3, E5M2):
        return decode_bits(part(lax.bitcast_convert_type(x, jnp.int8)), x.dtype)
    return part(x).astype(FLOAT32)


def _matrix(x: jax.Array, summed: tuple[int, ...]) -> tuple[jax.Array, int]:
    """`x` with one summed axis and one free axis, and which is summed. Nothing moves if the former are together."""
    free, terms = [axis for axis in range(x.ndim) if axis not in summed], math.prod(x.shape[axis] for axis in summed)
    if summed == tuple(range(len(summed))):
        return x.reshape(terms, -1), 0
    return x.transpose([*free, *summed]).reshape(-1, terms), 1


def _dot(a: jax.Array, sum_a: int, b: jax.Array, sum_b: int) -> jax.Array:
    return lax.dot_general(a, b, (((sum_a,), (sum_b,)), ((), ())))


def _by_tiles(few: jax.Array, sum_few: int, matrix: jax.Array, sum_matrix: int) -> jax.Array:
    """A few vectors times a large narrow `matrix`, which is widened some rows at a time."""
    few, length = few if sum_few else few.T, len(matrix)
    most = max(_TILE // matrix.shape[1], 1)
    rows = next((n for n in range(most, most // 2, -1) if length % n == 0), most)

    def add_tile(total: jax.Array, start: Any, rows: int) -> jax.Array:
        # Without the barrier, XLA takes the cast to bytes out of the loop, as a copy of the matrix.
        held, start = lax.optimization_barrier((matrix, start))
        tile = _widened(held, lambda x: lax.dynamic_slice_in_dim(x, start, rows))
        if sum_matrix == 0:
            return total + _dot(lax.dynamic_slice_in_dim(few, start, rows, 1), 1, tile, 0)
        return lax.dynamic_update_slice_in_dim(total, _dot(few, 1, tile, 1), start, 1)

    total = jnp.zeros((len(few), matrix.shape[1 - sum_matrix]), FLOAT32)
    total = lax.fori_loop(0, length // rows, lambda i, total: add_tile(total, i * rows, rows), total)
    return add_tile(total, length - length % rows, length % rows) if length % rows else total
