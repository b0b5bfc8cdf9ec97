"""Propagated scaling: cast under a bound that is already known, and measure only where none is close enough.

A bound rules out overflow, but values can lie far below it: behind dead units, or beside one huge weight. A few rows
show that at run time, and the bound is then lowered. Measuring after all would need a branch, which stops a GPU.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_scalify import extend
from jax_scalify.extend import Op, Rule, Value
from jax_scalify.fp8._query import peak_query

_SAMPLED_ROWS = 16
_SPARE = 2  # a bound is not tried unless it is expected to stand as it is, with this many bits to spare
_ROUNDING = 1 + 2.0**-4  # what the roundings to 16 bits on the way from a bound's source can add


class Bound(NamedTuple):
    """A bound on an array's magnitude, which `value` computes. It is expected to be `slack` bits too large."""

    value: Callable[[], jax.Array]
    slack: float
    lengths: Callable[[], jax.Array] | None = None
    """The length of each row of the normalised array that it comes from."""

    def evaluated(self, x: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """Its value, and the row of `x` that is likely to be the largest."""
        lengths = self.lengths and self.lengths()
        has_rows = lengths is not None and x.size and lengths.size * x.shape[-1] == x.size
        return self.value(), jnp.argmax(lengths) if has_rows and not _is_sharded(x) else None  # type: ignore[arg-type]


def _reach(dtype: np.dtype) -> float:
    """By how many bits a row's peak may lie below the top of the format, and leave enough range for the rest."""
    info = jnp.finfo(dtype)
    binades = math.log2(float(info.max) / float(info.smallest_normal))
    return binades - (4 if binades < 16 else 10)


def is_usable(slack: float, dtype: Any) -> bool:
    return slack <= _reach(dtype) - _SPARE


def propagated_peak(x: jax.Array, dtype: np.dtype, bound: tuple[jax.Array, jax.Array | None] | None) -> jax.Array:
    """The magnitude under which `x` is cast to `dtype`, given an `evaluated` bound or None."""
    if bound is None or x.ndim < 2 or not x.size or _is_sharded(x):
        return known_peak(x)
    with extend.unobserved():
        rows = extend.unscaled(x).reshape(-1, x.shape[-1])
        sample = rows[:: -(-len(rows) // _SAMPLED_ROWS)]
        sample = sample if bound[1] is None else jnp.concatenate([sample, rows[bound[1]][None]])
        typical = jnp.mean(jnp.max(jnp.where(jnp.isfinite(sample), jnp.abs(sample), 0), axis=1))
        lowered = jnp.where(typical > 0, typical * 2.0 ** _reach(dtype), jnp.inf)
        return jnp.fmin(extend.unscaled(bound[0]) * _ROUNDING, lowered).astype(jnp.float32)


def _is_sharded(x: jax.Array) -> bool:
    return any(axis is not None for axis in jax.typeof(x).sharding.spec)


def known_peak(x: jax.Array) -> jax.Array:
    """The magnitude of `x`, or at most twice that: from its scale if it is quantized, and else measured."""
    return _known_peak_p.bind(x) if extend.inside_scalify() else extend.peak(x)


def _fills(x: Value) -> bool:
    """Whether `x` is held at the top of a narrow format, so that its scale tells its magnitude."""
    packed = x.packed
    if packed is None or not extend.is_filled(packed) or not jnp.issubdtype(x.held.dtype, jnp.floating):
        return False
    return x.limit is not None and x.limit.slack <= 2 and packed.block_shape is None


def _known_peak(op: Op, x: Value) -> jax.Array:
    if not _fills(x):
        return x.peak()
    top = min(float(jnp.finfo(x.held.dtype).max), 2.0**15 if x.held.dtype.itemsize > 1 else math.inf)
    return extend.float_scale(x.packed).astype(jnp.float32) * top  # type: ignore[arg-type]


_known_peak_p = peak_query("fp8_known_peak", lambda x: extend.peak(x))

RULES = {_known_peak_p: Rule(_known_peak, "reads the scale of a stored array, or measures")}
