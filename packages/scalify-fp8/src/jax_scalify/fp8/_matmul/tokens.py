"""A scale for each token, in a product that sums over the tokens.

A weight's gradient is `sum_i x[i]^T g[i]`, and `x` was saved as `data[i] * scale[i]`. An FP8 kernel
cannot apply a scale inside its sum, so the scale moves to the other operand: the sum is
`sum_i data[i]^T (scale[i] * g[i])`. Each row of that operand is as large as its term of the sum.
One scale then serves all rows, because a row is lost only where its term is negligible, and `x`
needs no second cast.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jax_scalify import internal
from jax_scalify.fp8._matmul import experts
from jax_scalify.fp8._matmul.current import (
    Quantized,
    Stored,
    leading_row_axes,
    quantize_under,
    row_peaks,
)
from jax_scalify.fp8._matmul.derivatives import once_differentiable
from jax_scalify.fp8._matmul.experts import PerExpert
from jax_scalify.fp8._matmul.operand_format import Place, term_blocks
from jax_scalify.fp8._matmul.operands import Narrow
from jax_scalify.ops.internal import Dot, Ragged, fill_terms


def narrow_with_scales_of(
    other: Narrow, x: jax.Array, dtype: np.dtype, place: Place, by_rows: bool
) -> tuple[Quantized | PerExpert, Narrow]:
    """Move the scales that `other` has for the terms of the sum to `x`, and narrow that.

    With `by_rows`, each row of the result of `x` gets a scale of its own, which takes another
    measurement.

    Returns:
        `x` in `dtype`, and `other` without those scales.
    """
    product, side, _ = place
    scale = jnp.ones((), np.float32)  # a stored operand keeps its own
    if isinstance(other, Quantized) and not isinstance(other, Stored):
        # The data reaches about this far, so the rows of `x` leave float32's range only where the
        # terms do.
        reach = np.float32(2.0 ** (math.floor(math.log2(internal.ceiling(other.data.dtype))) - 1))
        with internal.unobserved():
            scale = _across(other.scale, place, x.ndim) * reach
        other = Quantized(other.data, jnp.asarray(1 / reach))

    def run(
        x: jax.Array, factors: jax.Array, sizes: tuple[jax.Array, ...]
    ) -> Quantized | PerExpert:
        values = internal.unscaled(x, for_product=True)
        if isinstance(product, Ragged):
            values = experts.without_padding(values, product, side, *sizes)
        blocks = term_blocks(product, side, x.ndim)
        is_batched = isinstance(product, Dot) and bool(product.batch[side])
        if not (by_rows or is_batched or isinstance(product, Ragged)):
            return _under_one_scale(values, factors, blocks, dtype)
        terms = _terms(values, factors)
        if by_rows:
            blocks = tuple(-1 if axis in product.summed[side] else 1 for axis in range(x.ndim))
            return quantize_under(terms, internal.peak(terms, blocks), dtype, saturate=False)
        rows = _peaks_of_terms(values, factors, blocks)
        if isinstance(product, Ragged):
            peaks = experts.expert_peaks(rows, product, side, *sizes)
            own_place = Place(product, side, sizes)
            return experts.quantize_by_expert(terms, peaks, dtype, own_place, saturate=False)
        with internal.unobserved():
            peak = jnp.max(rows, product.summed[side], keepdims=True, initial=0)
        return quantize_under(terms, peak, dtype, saturate=False)

    return once_differentiable(run, x, scale, place.sizes), other


@internal.unobserved()
def _terms(x: jax.Array, factors: jax.Array) -> jax.Array:
    return x * factors.astype(x.dtype)


def _peaks_of_terms(x: jax.Array, factors: jax.Array, blocks: tuple[int, ...]) -> jax.Array:
    """The gradient of the activation measures the same rows of `x`, and XLA does that once."""
    rows = row_peaks(x, blocks)
    with internal.unobserved():
        return rows * factors


@partial(jax.jit, static_argnums=(2, 3), inline=True)
def _under_one_scale(
    x: jax.Array, factors: jax.Array, blocks: tuple[int, ...], dtype: np.dtype
) -> Quantized:
    """The terms `x * factors`, narrowed."""

    def general(x: jax.Array, factors: jax.Array) -> Quantized:
        terms = _terms(x, factors)
        rows = _peaks_of_terms(x, factors, blocks)
        with internal.unobserved():
            peak = rows.max(initial=0)
        return quantize_under(terms, peak, dtype, saturate=False)

    row_axes = leading_row_axes(x, blocks)
    if row_axes is None or factors.size != math.prod(x.shape[:row_axes]):
        return general(x, factors)
    kernel = partial(fill_terms, row_axes=row_axes, storage=dtype)
    return internal.on_one_cpu(general, kernel, x, factors)


def _across(scale: jax.Array, place: Place, rank: int) -> jax.Array:
    """The scales of the other operand, laid out to broadcast against the operand at `place`."""
    if not scale.ndim:
        return scale
    own = place.product.paired(place.side)
    theirs = place.product.paired(1 - place.side)
    order = [axis for _, axis in sorted(zip(own, theirs, strict=True))]
    rest = [axis for axis in range(scale.ndim) if axis not in theirs]
    scale = scale.transpose([*order, *rest]).squeeze(range(len(order), scale.ndim))
    return jnp.expand_dims(scale, [axis for axis in range(rank) if axis not in own])
