"""Casts between float32 and FP8. The CPU has no instruction for them, and XLA's own code is slower than these."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ._dtypes import FLOAT32
from ._tuned import tuned

E4M3, E5M2 = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)


@partial(jax.jit, static_argnums=1, inline=True)
def narrowed(x: jax.Array, dtype: Any) -> jax.Array:
    """`x.astype(dtype)`."""
    if x.dtype != FLOAT32 or dtype not in (E4M3, E5M2):
        return x.astype(dtype)
    return tuned(lambda x: x.astype(dtype), partial(encode_bits, dtype=dtype), x)


def encode_bits(x: jax.Array, dtype: Any) -> jax.Array:
    """Round float32 `x` to E4M3 or E5M2, to nearest even."""
    info, bits = jnp.finfo(dtype), lax.bitcast_convert_type(x, jnp.uint32)
    size, dropped = bits & np.uint32(0x7FFFFFFF), 23 - info.nmant
    rebias = (126 + info.minexp) << 23
    normal = (size + np.uint32(((1 << dropped - 1) - 1 - rebias) % 2**32) + ((size >> dropped) & 1)) >> dropped
    # Adding a number whose last place is the smallest subnormal rounds to a multiple of that.
    offset = np.float32(2.0 ** (info.minexp + dropped))
    subnormal = lax.bitcast_convert_type(lax.abs(x) + offset, jnp.uint32) - offset.view(np.uint32)
    code = jnp.where(size < rebias + (1 << 23), subnormal, normal)
    # Beyond its range E4M3 has only NaN, and E5M2 has infinity.
    code = jnp.minimum(code, 0x7F) if dtype == E4M3 else jnp.where(size > 0x7F800000, 0x7E, jnp.minimum(code, 0x7C))
    return lax.bitcast_convert_type((code | ((bits >> 24) & 0x80)).astype(jnp.uint8), dtype)


def decode_bits(codes: jax.Array, dtype: Any) -> jax.Array:
    """The float32 values of E4M3 or E5M2 `codes`, given as int8. They pass through float16, which the CPU converts."""
    wide = codes.astype(jnp.int16)
    if dtype == E5M2:
        return lax.bitcast_convert_type(wide << 8, jnp.float16).astype(FLOAT32)
    # The shift leaves the sign in the two top bits. With the second cleared, this is the value over 256.
    half = jnp.where((wide & 0x7F) == 0x7F, np.int16(0x7E00), (wide << 7) & np.int16(~0x4000))
    return lax.bitcast_convert_type(half, jnp.float16).astype(FLOAT32) * 256
