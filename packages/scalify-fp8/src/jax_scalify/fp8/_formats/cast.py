"""Casts with a choice of rounding and of what happens on overflow."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jax_scalify import Pow2RoundMode, ScaledArray, extend, internal, quantize
from jax_scalify.fp8._formats.ggml import Ggml
from jax_scalify.fp8._formats.names import ELEMENTS, FORMATS, find_format
from jax_scalify.fp8._formats.rounding import (
    E4M3,
    E8M0,
    E8M0_NAN,
    EXPONENT_BIAS,
    MANTISSA_BITS,
    has_nan,
    round_to_format,
)
from jax_scalify.fp8._formats.storage import NVFP4, Microscaling
from jax_scalify.typing import Leaf, PyTree


def cast(
    x: PyTree, dtype: DTypeLike, *, saturate: bool = True, key: jax.Array | None = None
) -> PyTree:
    """Round every float array in a pytree to a narrow format.

    NaN stays NaN, and derivatives pass straight through.

    Args:
        x: An array, a ScaledArray or a pytree of them. A ScaledArray has its data cast and keeps
            its scale, as with `astype`. Leaves that are not floats are returned as they are.
        dtype: An FP8, FP6 or FP4 format, bfloat16, float16 or float32, as a dtype or by name. FP6
            and FP4 have no NaN, so their values come back in E4M3, which holds them exactly. A
            format that exists only with scales, such as "mxfp4" or "int8", gives the ScaledArrays
            that `quantize` gives.
        saturate: Whether what is too large, infinities included, becomes the largest finite value.
            Otherwise it becomes infinite, or NaN in a format that has no infinity.
        key: A PRNG key, to round stochastically and without bias. The default rounds to nearest
            even.

    Returns:
        A pytree with the structure of `x`.

    Raises:
        ValueError: If the format is unknown.

    Examples:
        >>> jsa.fp8.cast(jnp.array([1.1, 1000.0]), "e4m3")
        Array([1.125, 448], dtype=float8_e4m3fn)
    """
    scaled = _scaled_formats()
    if isinstance(dtype, str) and dtype in scaled:
        storage = scaled[dtype]
        if not saturate:
            storage = _without_saturation(dtype, storage)
        return quantize(x, storage, key=key)
    target = find_format(dtype, others=scaled)
    leaves, structure = jax.tree.flatten(x, is_leaf=internal.is_scaled)
    keys = [None] * len(leaves) if key is None else jax.random.split(key, len(leaves))
    pairs = zip(leaves, keys, strict=True)
    results = [_cast_leaf(leaf, target, bool(saturate), own_key) for leaf, own_key in pairs]
    return jax.tree.unflatten(structure, results)


def _scaled_formats() -> dict[str, extend.Format]:
    """The formats that exist only with scales, those of plugins included."""
    contributed = {
        name: entry.value for name, entry in extend.contributions("scalify_formats").items()
    }
    return {name: each for name, each in {**FORMATS, **contributed}.items() if name not in ELEMENTS}


def _without_saturation(name: str, chosen: extend.Format) -> extend.Format:
    if isinstance(chosen, Microscaling | NVFP4):
        return replace(chosen, saturate=False)
    if name not in FORMATS or isinstance(chosen, Ggml):
        raise ValueError(
            f"The format {name!r} decides for itself what happens on overflow. Leave out "
            "saturate=False."
        )
    return chosen  # the others never clip


def _cast_leaf(x: Leaf, dtype: np.dtype, saturate: bool, key: jax.Array | None) -> Leaf:
    if isinstance(x, ScaledArray):
        data, scale = _parts_for(x, dtype)
        data = _cast_leaf(data, dtype, saturate, key)
        return internal.assemble(data, scale, block_shape=x.block_shape)
    if not _is_float(x):
        return x
    x = jnp.asarray(x)
    rounded = _round(internal.unscaled(x), key, dtype, saturate)
    return internal.scaled_like(rounded, x, dtype=dtype if has_nan(dtype) else E4M3)


def _is_float(x: Leaf) -> bool:
    if isinstance(x, jax.Array | np.ndarray | np.generic):
        return bool(jnp.issubdtype(x.dtype, jnp.floating))
    return isinstance(x, float)


def _parts_for(x: ScaledArray, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """The data and scale of `x`.

    Data that `quantize` spread over a larger range than `dtype`'s is moved down.
    """
    if internal.is_filled(x) and x.data.dtype in (jnp.bfloat16, jnp.float32) and dtype.itemsize < 4:
        x = extend.fill(internal.decode(x), internal.FLOAT32, internal.BFLOAT16, x.block_shape)
    if x.levels is not None:
        return internal.unscaled_data(x), x.scale
    data = x.data
    excess: float | jax.Array = internal.ceiling(data.dtype) / internal.ceiling(dtype)
    if x.dtype == data.dtype or excess <= 1:
        if not jnp.issubdtype(data.dtype, jnp.floating):
            data = data.astype(np.float32)
        return data, x.scale
    data = internal.unscaled(data.astype(np.float32))
    if x.data.dtype == E4M3 and not has_nan(dtype):
        # It may be FP6 that is held in E4M3, and lies low in that range already.
        excess = jnp.maximum(internal.peak(data) / internal.ceiling(dtype), 1)
    shift = internal.pow2_round(excess, Pow2RoundMode.UP)
    if x.scale.dtype == E8M0:
        return data / shift, _e8m0_times(x.scale, shift)
    return data / shift, internal.float_scale(x) * shift


def _e8m0_times(scale: jax.Array, power_of_two: jax.Array) -> jax.Array:
    """A product that adds exponents, since a CPU would flush the smallest E8M0 scale to zero."""
    exponent = (lax.bitcast_convert_type(power_of_two, np.int32) >> MANTISSA_BITS) - EXPONENT_BIAS
    code = lax.bitcast_convert_type(scale, np.uint8) + exponent
    return lax.bitcast_convert_type(jnp.minimum(code, E8M0_NAN).astype(np.uint8), E8M0)


@partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _round(x: jax.Array, key: jax.Array | None, dtype: np.dtype, saturate: bool) -> jax.Array:
    if internal.unrounded.value:
        return x
    with internal.unobserved():
        rounded = round_to_format(x, dtype, saturate=saturate, key=key)
    return internal.note_rounding(x, rounded, dtype=dtype)


@_round.defjvp
def _straight_through(
    dtype: np.dtype, saturate: bool, primals: tuple, tangents: tuple
) -> tuple[jax.Array, jax.Array]:
    x, key = primals
    return _round(x, key, dtype, saturate), tangents[0]
