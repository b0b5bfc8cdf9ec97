"""A storage format: anything with a `quantize` method."""

import jax
import jax.numpy as jnp

import jax_scalify as jsa


class E3M4:
    """Eight bits with one more of mantissa than E4M3. Its range is short, so each row gets a scale by default."""

    def quantize(self, x: jax.Array, block_shape: tuple[int, ...] | None) -> jsa.ScaledArray:
        if block_shape is None and x.ndim > 1:
            block_shape = (1,) * (x.ndim - 1) + (-1,)
        return jsa.extend.fill(x, jnp.float8_e3m4, x.dtype, block_shape)
