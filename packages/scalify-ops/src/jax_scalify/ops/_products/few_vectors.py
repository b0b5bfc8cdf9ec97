"""A few vectors times large narrow weights or a cache, as in decoding.

Reading the large operand is the whole cost of such a product, so it must not be widened first.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import jax
import numpy as np
from jax import lax

from jax_scalify import ScaledArray
from jax_scalify.internal import Layer, current_config, kinds, tuned
from jax_scalify.typing import AnyArray, Dimensions

from .geometry import Dot
from .read_once import is_reduced
from .stored import decoded_after, in_order, stored_dot

# Data is up to 2^16 times its values. Vectors with an entry above `HUGE`, such as a mask of -2e38,
# are divided by `HEADROOM` before they meet it.
HUGE = 2.0**80
HEADROOM = 2.0**32

_FEW_VECTORS = 16
_LARGE_ENTRIES = 2**19
# From this many entries on, widening a cache or 4-bit weights costs more than their product.
_WORTH_TILES = 2**14
# A streamed operand is at least this many times as large as the vectors.
_LEAST_RATIO = 4


def few_vectors_dot(
    a: AnyArray,
    b: AnyArray,
    dimensions: Dimensions,
    precision: lax.PrecisionLike = None,
    layer: Layer | None = None,
    is_read_twice: bool = False,
) -> jax.Array | None:
    """`lax.dot_general` in float32 of a large ScaledArray and a few vectors, and otherwise None.

    It is for scales that vary along the sum, and reads each weight once. If the ScaledArray's data
    is that of `layer`, the kernel may read it in its stack. Say `is_read_twice` if a backward pass
    may read the ScaledArray too.
    """
    side = streamed_side(a, b, dimensions)
    if side is None:
        return None
    large = (a, b)[side]
    if not isinstance(large, ScaledArray):
        return None
    options: dict[str, Any] = {"dimensions": dimensions, "precision": precision}
    general = partial(_general, is_read_twice)
    if current_config().gpu_rounding and not is_reduced(_dot(a, b, dimensions), side, large):
        return general(a, b, **options)  # The CPU's kernels round nothing.
    if layer is not None and layer.data is large._data:
        return tuned("layer_dot", general, a, b, layer.stack, layer.at, **options)
    return tuned("block_dot", general, a, b, **options)


def unless_in_stack(
    y: jax.Array, weights: ScaledArray, x: jax.Array, axis: int, layer: Layer
) -> jax.Array:
    """`y`, which is `x` times a matrix of `weights`, summed along their `axis`.

    If `x` is one vector and the weights are a `layer`, a kernel may compute `y` from their stack
    instead, and so spare the copy of that layer.
    """
    if layer.data is not weights._data or weights.ndim != 2:
        return y
    if not have_entries(x, weights) or x.size != weights.shape[axis]:
        return y
    if current_config().gpu_rounding or weights.size < _WORTH_TILES or y.dtype != np.float32:
        return y
    return tuned(
        "layer_vector", lambda y, *_, axis: y, y, weights, x, layer.stack, layer.at, axis=axis
    )


def _dot(a: AnyArray, b: AnyArray, dimensions: Dimensions) -> Dot:
    return replace(Dot.of(dimensions, [a.shape, b.shape]), wide_result=True)


def _general(
    is_read_twice: bool,
    a: AnyArray,
    b: AnyArray,
    *_: object,
    dimensions: Dimensions,
    precision: lax.PrecisionLike,
) -> jax.Array:
    """The form for a platform without a kernel of its own."""
    side = 0 if isinstance(a, ScaledArray) else 1
    is_exact = kinds.asks_for_precision({"precision": precision})
    weights, vectors = cast(tuple[ScaledArray, jax.Array], in_order(side, a, b))
    if is_read_twice:
        weights, vectors = decoded_after(weights, vectors, rounds=False)
    return stored_dot(_dot(a, b, dimensions), side, weights, vectors, is_exact)


def streamed_side(a: AnyArray, b: AnyArray, dimensions: Dimensions) -> int | None:
    """Which operand, if either, is narrow and meets only a few vectors, and is best read in parts.

    That may be a large matrix, an operand of any rank, a cache of keys with its batch axes, or
    4-bit weights.
    """
    if not have_entries(a, b):
        return None
    summed, batch = dimensions
    has_batch = bool(batch[0])
    roles = [(a, b), (b, a)]
    for side, (large, few) in enumerate(roles):
        is_matrix = not has_batch and _is_large_narrow_matrix(large, summed[side])
        if is_matrix and _are_few(few, large, summed[side]):
            return side
    for side, (large, few) in enumerate(roles):
        are_few = _are_few(few, large, (*summed[side], *batch[side]))
        if are_few and _is_worth_tiles(large, has_batch) and large.size >= _LEAST_RATIO * few.size:
            return side
    return None


def have_entries(*arrays: AnyArray) -> bool:
    """Whether no array is empty or has a symbolic size."""
    return all(isinstance(x.size, int) and x.size > 0 for x in arrays)


def lies_as_matrix(rank: int, summed: Sequence[int]) -> bool:
    """Whether a reshape makes a matrix of an operand, since its summed axes come first or last."""
    axes = sorted(summed)
    leading = list(range(len(axes)))
    trailing = list(range(rank - len(axes), rank))
    return 0 < len(axes) < rank and axes in (leading, trailing)


def _is_large_narrow_matrix(x: AnyArray, summed: Sequence[int]) -> bool:
    if x.size <= _LARGE_ENTRIES or not lies_as_matrix(x.ndim, summed):
        return False
    if isinstance(x, ScaledArray):
        return x.ndim == 2
    return x.dtype.itemsize < 4


def _is_worth_tiles(x: AnyArray, has_batch: bool) -> bool:
    bits = jax.dtypes.itemsize_bits(jax.tree.leaves(x)[0].dtype)
    is_cache = bits == 8 and has_batch
    if bits < 8 or is_cache:
        return x.size >= _WORTH_TILES
    return bits < 32 and x.size > _LARGE_ENTRIES


def _are_few(vectors: AnyArray, large: AnyArray, paired: Sequence[int]) -> bool:
    """Whether `vectors` are few, where each runs along the `paired` axes of `large`."""
    return vectors.size <= _FEW_VECTORS * math.prod(large.shape[axis] for axis in paired)
