"""A scale for each expert, for the rows that it was sent as well as for its weights."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_scalify import ScaledArray, internal
from jax_scalify.fp8._matmul.current import Quantized, is_constant_along_sum, quantize_under
from jax_scalify.fp8._matmul.operand_format import Place
from jax_scalify.internal import BFLOAT16, FLOAT32
from jax_scalify.ops.internal import RESULT, Ragged, bfloat16_product


class PerExpert(NamedTuple):
    """A narrow operand, each of whose entries is still to be multiplied by its expert's `scale`.

    `inner` is bare FP8 data, or an array in blocks. A block may reach over two experts, which have
    one magnitude there.
    """

    inner: jax.Array | ScaledArray
    scale: jax.Array


@partial(jax.jit, static_argnums=(1, 2), inline=True)
@internal.unobserved()
def without_padding(x: jax.Array, product: Ragged, side: int, sizes: jax.Array) -> jax.Array:
    """`x` with zeros in the rows that no expert reads, which may hold anything."""
    if not product.has_padding or not product.has_rows(side):
        return x
    return jnp.where(product.experts(side, sizes) < sizes.shape[-1], x, 0)


@partial(jax.jit, static_argnums=(1, 2), inline=True)
@internal.unobserved()
def expert_peaks(x: jax.Array, product: Ragged, side: int, sizes: jax.Array) -> jax.Array:
    """The largest finite magnitude of each expert's entries, and then of the rows past them."""
    experts = product.experts(side, sizes)
    rows = internal.peak(x, tuple(-1 if n == 1 else 1 for n in experts.shape))
    own = jnp.where(experts[..., None] == jnp.arange(sizes.shape[-1] + 1), rows[..., None], 0)
    return own.max(range(x.ndim), initial=0)


@partial(jax.jit, static_argnums=(1, 2), inline=True)
@internal.unobserved()
def spread(values: jax.Array, product: Ragged, side: int, sizes: jax.Array) -> jax.Array:
    """One value for each expert, laid out to broadcast against an operand or the result."""
    chosen = product.experts(side, sizes)[..., None] == jnp.arange(len(values))
    return jnp.where(chosen, values, 0).sum(-1)


def quantize_by_expert(
    x: jax.Array, peaks: jax.Array, dtype: np.dtype, place: Place, saturate: bool
) -> PerExpert:
    """`x` as bare FP8 data, with each expert's entries under the scale for its peak."""
    product, side, sizes = place
    cast = quantize_under(x, spread(peaks, product, side, *sizes), dtype, saturate)
    return PerExpert(cast.data, internal.scale_for(peaks, dtype))


def ragged_fp8_product(
    product: Ragged, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, precision: lax.Precision
) -> jax.Array:
    """The float32 product of FP8 data."""

    def in_fp8(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
        return product.multiply(lhs, rhs, sizes, BFLOAT16, precision).astype(FLOAT32)

    in_bfloat16 = partial(bfloat16_product, product.multiply)
    mixes_families = lhs.dtype.name.endswith("fnuz") != rhs.dtype.name.endswith("fnuz")
    with internal.unobserved():
        if mixes_families:  # which no kernel multiplies
            return in_bfloat16(lhs, rhs, sizes)
        return internal.by_device(in_fp8, in_bfloat16, lhs, rhs, sizes)


def factored(
    x: Quantized | ScaledArray | PerExpert | jax.Array, product: Ragged, side: int, sizes: jax.Array
) -> tuple[Quantized | ScaledArray | jax.Array, jax.Array]:
    """A narrow operand as what enters the sum, and the scales that are applied to the result."""
    if isinstance(x, PerExpert):
        return x.inner, spread(x.scale, product, RESULT, sizes)
    if isinstance(x, Quantized) and is_constant_along_sum(x.scale, product, side):
        return x.data, product.on_result(x.scale, side)
    return x, np.float32(1)  # type: ignore[return-value]
