"""Casts with a choice of rounding and of what happens on overflow."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_scalify import ScaledArray, extend
from jax_scalify.fp8._formats import find_format
from jax_scalify.fp8._rounding import round_to_format


def cast(x: Any, dtype: DTypeLike, *, saturate: bool = True, key: jax.Array | None = None) -> Any:
    """Round every float array in a pytree to `dtype`. NaN stays NaN, and derivatives pass straight through.

    Args:
        x: An array, a ScaledArray or a pytree of them. A ScaledArray has its data cast and keeps its scale,
            as with `astype`. Leaves that are not floats are returned as they are.
        dtype: E4M3, E5M2, their `fnuz` forms, bfloat16, float16 or float32, as a dtype or by name.
        saturate: Whether what is too large, infinities included, becomes the largest finite value.
            Otherwise it becomes infinite, or NaN in a format that has no infinity.
        key: A PRNG key, to round stochastically and without bias. The default rounds to nearest even.
    """
    target = find_format(dtype)
    leaves, structure = jax.tree.flatten(x, is_leaf=lambda leaf: isinstance(leaf, ScaledArray))
    keys = [None] * len(leaves) if key is None else jax.random.split(key, len(leaves))
    return jax.tree.unflatten(
        structure, [_cast_leaf(leaf, target, bool(saturate), key) for leaf, key in zip(leaves, keys, strict=True)]
    )


def _cast_leaf(x: Any, dtype: np.dtype, saturate: bool, key: jax.Array | None) -> Any:
    if isinstance(x, ScaledArray):
        data, scale = _parts_for(x, dtype)
        return extend.assemble(_cast_leaf(data, dtype, saturate, key), scale, block_shape=x.block_shape)
    if not isinstance(x, jax.Array | np.ndarray | np.generic | float):
        return x
    if not jnp.issubdtype(float if isinstance(x, float) else x.dtype, jnp.floating):
        return x
    x = jnp.asarray(x)
    return extend.scaled_like(_round(extend.unscaled(x), key, dtype, saturate), x, dtype=dtype)


def _parts_for(x: ScaledArray, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """The data and scale of `x`. Data that `quantize` spread over a larger range than `dtype`'s is moved down."""
    excess = float(jnp.finfo(x.data.dtype).max) / float(jnp.finfo(dtype).max)
    if x.dtype == x.data.dtype or excess <= 1:
        return x.data, x.scale
    scale = extend.float_scale(x.astype(dtype))
    return extend.unscaled(x.data) / jnp.max(scale / extend.float_scale(x), initial=1), scale


@partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _round(x: jax.Array, key: jax.Array | None, dtype: np.dtype, saturate: bool) -> jax.Array:
    return round_to_format(x, dtype, saturate=saturate, key=key)


@_round.defjvp
def _straight_through(dtype: np.dtype, saturate: bool, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _round(primals[0], primals[1], dtype, saturate), tangents[0]
