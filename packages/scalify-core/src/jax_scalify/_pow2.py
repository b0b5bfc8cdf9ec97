"""Exact rounding to powers of two. `exp2` and `log2` are inexact on them, so this works on bits."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from ._config import Pow2RoundMode

_MANTISSA = np.uint32(0x007FFFFF)
_EXPONENT = np.uint32(0x7F800000)


def pow2_round(x: ArrayLike, mode: Pow2RoundMode = Pow2RoundMode.DOWN) -> jax.Array:
    """Round non-negative, finite `x` to a float32 power of two. Zero stays zero."""
    x = jnp.asarray(x, jnp.float32)
    if mode is Pow2RoundMode.NONE:
        return x
    bits = lax.bitcast_convert_type(x, np.uint32)
    if mode is Pow2RoundMode.UP:
        bits = lax.add(bits, _MANTISSA)
    return lax.bitcast_convert_type(lax.bitwise_and(bits, _EXPONENT), np.float32)
