"""Taking the scales of a product's operands out of its sum.

`sum((a * s) * (b * t))` is `sum(a * b) * s * t` if the scales `s` and `t` vary only along the kept
axes, which are those that the result has too. A kernel can then read the data as it is stored.
"""

import math
from collections.abc import Container
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_scalify import ScaledArray, internal
from jax_scalify.extend import Op, Value
from jax_scalify.internal import BFLOAT16, FLOAT32, blocks
from jax_scalify.typing import Operand

from .._products.few_vectors import HEADROOM, HUGE
from .._products.float32 import scaled_product
from .._products.geometry import Product

# Under a smaller scale nothing can overflow any more, and shrunk data could underflow.
_SMALLEST_SHIFT = 2.0**-64


class Factor(NamedTuple):
    """An operand, split into what enters the sum and what multiplies the result.

    Attributes:
      data: what enters the sum.
      scale: what the result is multiplied by, laid out to broadcast against it.
      rest: the part of the scale that float32 cannot hold, such as a half for an E8M0 scale of
        2^-127.
    """

    data: jax.Array
    scale: jax.Array | None = None
    rest: jax.Array | None = None


def can_factor(x: Value, kept: Container[int]) -> bool:
    """Whether the scales of `x` vary along the `kept` axes alone, and so can leave the sum."""
    if x.levels is not None:
        return False
    held_blocks = x.blocks if x.packed is None else x.packed.block_shape
    return all(b < 0 or axis in kept for axis, b in enumerate(held_blocks or ()))


@internal.unobserved()
def as_stored(op: Op, x: Value, kept: dict[int, int], shrunk: bool = False) -> Factor:
    """Split a stored operand into its data, and scales that come after the sum.

    If `shrunk`, the exponents of the scales are applied to the data instead, which is exact.
    """
    packed = x.require_packed()
    # An E8M0 scale of 2^-127 takes two factors, the larger first.
    *rest, scale = [
        blocks.spread(factor, packed.block_shape, x.shape)
        for factor in internal.scale_factors(packed)
    ]
    data = x.held
    if shrunk:
        shift = _shift(scale)
        data = data.astype(FLOAT32) * shift
        scale = scale * internal.pow2_reciprocal(shift)
    rank = len(op.shape())
    return Factor(data, *(_on_result(factor, kept, rank) for factor in (scale, *rest)))


@internal.unobserved()
def shrunk_data(x: Value) -> ScaledArray:
    """What `as_stored` gives as the data if `shrunk`, but not yet decoded."""
    packed = x.require_packed()
    shift = _shift(internal.scale_factors(packed)[-1])
    return internal.assemble(x.held, shift, FLOAT32, packed.block_shape)


def _shift(scale: jax.Array) -> jax.Array:
    return internal.pow2_round(jnp.clip(scale, _SMALLEST_SHIFT, 1))


def _on_result(factor: jax.Array, kept: dict[int, int], rank: int) -> jax.Array:
    """Lay out a factor that varies along the `kept` axes alone, to broadcast against the result."""
    if not factor.ndim:
        return factor
    order = sorted(kept, key=lambda axis: kept[axis])
    others = [axis for axis in range(factor.ndim) if axis not in kept]
    factor = factor.transpose(order + others)
    lengths = dict(zip(sorted(kept.values()), factor.shape, strict=False))
    return factor.reshape([lengths.get(axis, 1) for axis in range(rank)])


def as_stored_beside(
    op: Op, x: Value, kept: dict[int, int], other: Factor
) -> tuple[Factor, Factor]:
    """Split `x` and adjust `other`, so that their sum overflows only if that of their values does.

    The smaller of the two is changed, so that large weights are still read as they lie.
    """
    if not can_overflow(x, other.data):
        return as_stored(op, x, kept), other
    if entries(x) <= entries(other.data):
        return as_stored(op, x, kept, shrunk=True), other
    vectors, factor = with_headroom(other.data)
    if other.scale is None:
        other = Factor(vectors, factor)
    elif other.rest is None:
        other = Factor(vectors, other.scale, factor)
    else:
        other = Factor(vectors, other.scale, other.rest * factor)
    return as_stored(op, x, kept), other


def can_overflow(x: Value, other: jax.Array) -> bool:
    """Whether the data of `x` may exceed its values, while `other` may hold a mask of -2e38."""
    is_spread_out = not has_full_range(x.held.dtype) or internal.is_filled(x.require_packed())
    return is_spread_out and has_full_range(other.dtype)


def has_full_range(dtype: np.dtype) -> bool:
    return dtype in (BFLOAT16, FLOAT32)


@internal.unobserved()
def with_headroom(vectors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Make a few vectors small enough for any data, and give the factor that undoes this."""
    headroom = np.float32(HEADROOM)
    is_huge = internal.peak(vectors) > np.float32(HUGE)
    shrunk = vectors * jnp.where(is_huge, 1 / headroom, 1).astype(vectors.dtype)
    return shrunk, jnp.where(is_huge, headroom, np.float32(1))


def apply_scales(y: jax.Array, left: Factor, right: Factor) -> jax.Array:
    """Multiply a sum of data by the scales that were taken out of it."""
    scales = [x.scale for x in (left, right) if x.scale is not None]
    are_two_float32 = len(scales) == 2 and all(x.dtype == FLOAT32 for x in (y, *scales))
    # A product of row scales and column scales would be as large as the result.
    if are_two_float32 and any(scale.ndim == 0 for scale in scales):
        y = scaled_product(y, *scales)
    else:
        y = math.prod(scales, start=y)
    rests = [x.rest for x in (left, right) if x.rest is not None]
    return math.prod(rests, start=y)


def result_blocks(op: Op, product: Product) -> blocks.Blocks:
    """The blocks of the result, which follow those of the operands along the kept axes."""
    rank = len(op.shape())
    layouts = []
    for side, x in enumerate(op.operands[:2]):
        kept = product.kept(side)
        if isinstance(x, Value) and x.blocks and any(x.blocks[axis] > 0 for axis in kept):
            placed = {place: x.blocks[axis] for axis, place in kept.items()}
            layouts.append(tuple(placed.get(axis, -1) for axis in range(rank)))
    return blocks.common(layouts)


def entries(*arrays: Operand) -> int:
    """The number of entries in all `arrays` together."""
    return sum(blocks.count(x.size) for x in arrays)
