"""What a normalisation knows of its own range, told to `scalify` so that it need not measure the result.

Among N features whose mean square is v, none exceeds sqrt(N v). That bound needs one number for each row, which the
layer has already, and it follows an input that is small against epsilon all the way down.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_scalify import extend

_LOST_SQUARES = 2.0**-124  # the most that underflow can take from a mean square in float32

normalised_p = extend.annotation("normalised")


def mark_normalised(y: jax.Array, x: jax.Array, mean_square: jax.Array, epsilon: float, *affine: Any) -> jax.Array:
    """`y`, which is `x`, centred or not, over `sqrt(mean_square + epsilon)`, times a weight, plus a bias or None."""
    if not extend.inside_scalify():
        return y
    mean_square = extend.unscaled(jax.lax.stop_gradient(mean_square))
    root_mean_square = jnp.fmin(jnp.sqrt(mean_square + _LOST_SQUARES) * jax.lax.rsqrt(mean_square + epsilon), 1)
    # Magnitudes, because `vmap` replaces a hint by its maximum over the batch.
    magnitudes = [jnp.abs(jax.lax.stop_gradient(w)) for w in affine if w is not None]
    return normalised_p.bind(y, x, root_mean_square, *magnitudes, dtype=y.dtype, epsilon=float(epsilon))


def _normalised(op: extend.Op, y: Any, x: Any, root_mean_square: jax.Array, *affine: Any) -> Any:
    if not isinstance(y, extend.Value) or y.blocks is not None or y.masked or not y.size:
        return y
    features, epsilon = y.shape[-1], op.params["epsilon"]
    largest: Any = extend.Lazy(lambda: jnp.max(root_mean_square).astype(jnp.float32) * math.sqrt(features))
    if epsilon and isinstance(x, extend.Value) and x.limit:
        # This holds even where every square underflows.
        largest = extend.derive(lambda a, b: jnp.minimum(a, b * (2 * epsilon**-0.5)), largest, x.limit.bound)
    limits = [_limit(w) for w in affine]
    bound = extend.derive(lambda a, weight, bias=0: a * weight + bias, largest, *(each.bound for each in limits))
    # The largest entry is at least the root mean square, and about four times that.
    slack = max(math.log2(features) / 2 - 2, 0) + max(each.slack for each in limits)
    return y.but(limit=extend.Limit.of(bound, slack))


def _limit(w: Any) -> extend.Limit:
    return w.bound() if isinstance(w, extend.Value) else extend.Limit(extend.Lazy(lambda: extend.peak(w)), 0.0)


RULES = {normalised_p: extend.Rule(_normalised, "unchanged; bounded without a measurement")}
