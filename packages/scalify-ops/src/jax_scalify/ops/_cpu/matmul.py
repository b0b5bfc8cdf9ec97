"""A matmul of narrow operands.

The CPU multiplies only float32. This gives XLA plain float32 matrices, scaled as they are widened,
because XLA transposes other operands in slow fused loops.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_scalify.extend import Kernel
from jax_scalify.internal import FLOAT32, ceiling
from jax_scalify.typing import Dimensions

from .._products.few_vectors import have_entries, streamed_side
from .._products.float32 import scaled_product
from .casts import E4M3, E5M2
from .matrices import as_matrix, dot, free_shape
from .tiles import by_tiles

_SMALL = 2**15  # entries; a product of fewer gains nothing from its scales coming first


def _suits(
    a: jax.Array,
    b: jax.Array,
    *scales: jax.Array,
    dimensions: Dimensions,
    precision: lax.PrecisionLike,
) -> bool:
    if not have_entries(a, b):
        return False
    _, (batch, _) = dimensions
    is_fp8_matrix = not batch and any(x.dtype in (E4M3, E5M2) for x in (a, b))
    gains_by_scaling = bool(scales) and a.size + b.size >= _SMALL
    return is_fp8_matrix or gains_by_scaling or streamed_side(a, b, dimensions) is not None


def _dot(
    a: jax.Array,
    b: jax.Array,
    *scales: jax.Array,
    dimensions: Dimensions,
    precision: lax.PrecisionLike,
) -> jax.Array:
    side = streamed_side(a, b, dimensions)
    if side is not None:
        y = by_tiles(a, b, dimensions, side)
        if scales:
            return scaled_product(y, *scales)
        return y
    summed, (batch, _) = dimensions
    if batch:
        return lax.dot_general(_values(a, *scales[:1]), _values(b, *scales[1:]), dimensions)
    return matrix_product(a, b, *scales, summed=summed)


def gains_by_scaling_first(a: jax.Array, b: jax.Array, dimensions: Dimensions) -> bool:
    """Whether `matrix_product` is the best form for a product of these operands."""
    _, (batch, _) = dimensions
    if batch or not have_entries(a, b):
        return False
    return a.size + b.size >= _SMALL and streamed_side(a, b, dimensions) is None


def matrix_product(
    a: jax.Array, b: jax.Array, *scales: jax.Array, summed: Sequence[Sequence[int]]
) -> jax.Array:
    """The float32 product of data without batch axes.

    A scale is a scalar, or has one entry for each index of its operand's free axes.
    """
    left = _scaled_matrix(a, summed[0], *scales[:1])
    right = _scaled_matrix(b, summed[1], *scales[1:])
    return lax.reshape(dot(*left, *right), free_shape(a, b, summed))


def _scaled_matrix(
    data: jax.Array, summed: Sequence[int], scale: jax.Array | None = None
) -> tuple[jax.Array, int]:
    """The values as a matrix, and which of its axes is summed."""
    matrix, axis = as_matrix(data, summed)
    if scale is not None and scale.ndim:
        shape = [1 if i in summed else n for i, n in enumerate(data.shape)]
        scale, _ = as_matrix(jnp.broadcast_to(scale, shape), summed)
    return _values(matrix, scale), axis


def _values(data: jax.Array, scale: jax.Array | None = None) -> jax.Array:
    """`data * scale` in float32.

    Scaled here, the operand costs no more, and the result needs no pass of its own.
    """
    x = data
    if data.dtype == E5M2:
        x = lax.convert_element_type(x, np.float16)  # This way is the faster one.
    x = lax.convert_element_type(x, FLOAT32)
    if scale is None:
        return x
    # Under the largest scale, a value can have been rounded up to 2^128. One step down keeps it
    # finite.
    largest = np.float32(2.0 ** (128 - math.floor(math.log2(ceiling(data.dtype)))))
    just_below = np.nextafter(largest, np.float32(0))
    return lax.mul(x, lax.select(lax.eq(scale, largest), lax.full_like(scale, just_below), scale))


KERNELS = {"dot": Kernel(_suits, _dot)}
