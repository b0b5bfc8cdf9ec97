"""Per-tensor current scaling: measure a tensor, and bring its largest value to the top of a format's range."""

from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jax_scalify import Pow2RoundMode, extend

_SMALLEST_SCALE = float(np.finfo(np.float32).smallest_normal)


class Quantized(NamedTuple):
    """FP8 `data` times a float32 `scale`. Unlike a ScaledArray, it is two plain arrays to `scalify`."""

    data: jax.Array
    scale: jax.Array


@partial(jax.custom_jvp, nondiff_argnums=(1,))
@partial(jax.jit, static_argnums=1, inline=True)
def quantize_current(x: jax.Array, dtype: np.dtype) -> Quantized:
    """Quantize a plain array with the smallest power-of-two scale under which its finite values fit."""
    info = jnp.finfo(dtype)
    peak = extend.peak(x)
    # Exact, where rounding up `peak / info.max` is not: that quotient is itself rounded.
    scale = extend.pow2_round(jnp.where(peak > 0, peak, 1), Pow2RoundMode.DOWN) * 2.0 ** (1 - info.maxexp)
    scale = jnp.maximum(scale, _SMALLEST_SCALE)
    scale = jnp.where(peak > scale * float(info.max), 2 * scale, scale)
    # No saturation: finite values fit, and an infinity must not come out as a finite number.
    return Quantized((x / scale).astype(dtype), scale)


@quantize_current.defjvp
def _refuse_derivative(dtype: np.dtype, primals: Any, tangents: Any) -> NoReturn:
    # Only a second derivative gets here. It would pass through the FP8 residuals unscaled, and flush to zero.
    raise TypeError(
        "Cannot differentiate an FP8 matmul twice: its residuals are kept in FP8. "
        "Put the inner derivative inside autocast, as in jax.grad(jsa.fp8.autocast(jax.grad(f)))."
    )


def apply_scales(product: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    """`product * first * second`, right also where `first * second` is outside float32's range."""
    both = first * second
    fits = (both >= _SMALLEST_SCALE) & jnp.isfinite(both)
    # Where it does not fit, the two scales lie on the same side of 1, so one after the other is safe.
    return product * jnp.where(fits, both, first) * jnp.where(fits, 1, second)
