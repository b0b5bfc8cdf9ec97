"""One array of an optimizer's state, stored narrow."""

import functools
import math
from dataclasses import dataclass, field, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_scalify import internal
from jax_scalify.nn._optimizer.rounding import Blocks, scaled_parts

_FP8_BLOCK = 32  # entries that share a one-byte scale
_MANTISSA_BITS = 23
_SMALLEST_NORMAL = 2.0**-126  # of float32, below which the CPU flushes to zero


@internal.pickled_in("jax_scalify.nn")
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Moment:
    """The bits of narrow floats, and the exponents of their power-of-two scales.

    Both are integers, so that `scalify`, `quantize`, loops and other optimizers pass them on as
    they are. Each of those would store a ScaledArray anew, in 16 bits.

    Attributes:
        codes: The data, of the array's own shape.
        exponents: One for each block, biased by 127 as in E8M0.
        storage: The format of the data.
        dtype: What the optimizer sees.
        blocks: The block shape, or None for one scale.
        root: Whether the square root is stored, which halves the range of exponents that the data
          must span.
    """

    codes: jax.Array
    exponents: jax.Array
    storage: str = field(metadata={"static": True})
    dtype: str = field(metadata={"static": True})
    blocks: Blocks = field(metadata={"static": True})
    root: bool = field(metadata={"static": True})

    @classmethod
    def of(cls, x: jax.Array, storage: np.dtype, root: bool, seed: jax.Array) -> Self:
        """`x` in `storage`: under one scale for 16 bits, and in blocks for 8."""
        blocks = None
        if storage.itemsize == 1:
            blocks = internal.blocks.normalize(_block_shape(x.shape), x.shape)
        codes, exponents = _encode(x, seed, storage.name, blocks, root)
        return cls(codes, exponents, storage.name, x.dtype.name, blocks, root)

    def holding(self, x: jax.Array, seed: jax.Array) -> Self:
        """`x`, stored in the same way as this moment."""
        codes, exponents = _encode(x, seed, self.storage, self.blocks, self.root)
        if internal.gauges.monitoring.value and x.size > 1:
            # A step in the root is twice as large a share of its square.
            epsilon = float(jnp.finfo(self.storage).eps) * (2 if self.root else 1)
            reading = internal.gauges.update_reading(self.to_array(), internal.unscaled(x), epsilon)
            codes = internal.gauges.gauge(codes, "update", reading, self.codes)
        return replace(self, codes=codes, exponents=exponents)

    @jax.jit
    def to_array(self) -> jax.Array:
        """The values, as the optimizer sees them."""
        data = lax.bitcast_convert_type(self.codes, jnp.dtype(self.storage)).astype(jnp.float32)
        scale_bits = self.exponents.astype(jnp.uint32) << _MANTISSA_BITS
        scale = lax.bitcast_convert_type(scale_bits, jnp.float32)
        x = data * internal.blocks.spread(scale, self.blocks, data.shape)
        if self.root:
            x = x * jnp.abs(x)
        return x.astype(self.dtype)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _encode(
    x: jax.Array, seed: jax.Array, storage_name: str, blocks: Blocks, root: bool
) -> tuple[jax.Array, jax.Array]:
    """The codes and the exponents of `x`.

    Rounding is always stochastic. At a decay of 0.999 a moment mostly moves by less than half a
    step of these formats, so rounding to nearest would freeze it.
    """
    storage = jnp.dtype(storage_name)
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    if root:
        x = jnp.copysign(jnp.sqrt(jnp.abs(x)), x)
    data, scale = scaled_parts(x, storage, blocks, seed)
    if root:
        # The update is divided by this, so what underflows must become the smallest value and not
        # zero.
        smallest = max(float(jnp.finfo(storage).smallest_subnormal), _SMALLEST_NORMAL)
        data = jnp.where((data == 0) & (x != 0), jnp.copysign(smallest, data), data)
    unsigned = jnp.dtype(f"uint{8 * storage.itemsize}")
    codes = lax.bitcast_convert_type(data.astype(storage), unsigned)
    exponents = lax.bitcast_convert_type(scale, jnp.uint32) >> _MANTISSA_BITS
    return codes, exponents.astype(jnp.uint8)


def _block_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Blocks along the last axis, which spread over earlier axes where that is short."""
    blocks = []
    missing = _FP8_BLOCK
    for length in reversed(shape):
        blocks.append(missing)
        missing = math.ceil(missing / length)
    return tuple(reversed(blocks))
