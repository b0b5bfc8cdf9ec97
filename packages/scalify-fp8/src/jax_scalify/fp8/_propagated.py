"""Propagated scaling: cast under a bound that is already known, and measure only where none is close enough.

A bound rules out overflow, but values can lie far below it: behind dead units, or beside one huge weight.
So a few rows are compared with it at run time, and the tensor is measured after all if one falls short.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import get_opaque_trace_state

from jax_scalify import extend
from jax_scalify.extend import Lazy, Limit, Op, Rule, Value
from jax_scalify.fp8._query import peak_query

_SAMPLED_ROWS = 4
# A bound is not tried unless it is expected to pass the check by this many bits.
_SPARE = 2

_answers: weakref.WeakKeyDictionary[Value, tuple[Any, jax.Array]] = weakref.WeakKeyDictionary()


class Bound(NamedTuple):
    """A bound on an array's magnitude, which `value` computes. It is expected to be `slack` bits too large."""

    value: Callable[[], jax.Array]
    slack: float


def _reach(dtype: np.dtype) -> float:
    """By how many bits a row's peak may lie below the top of the format, and leave enough range for the rest."""
    info = jnp.finfo(dtype)
    binades = math.log2(float(info.max) / float(info.smallest_normal))
    return binades - (4 if binades < 16 else 10)  # E5M2 holds gradients, whose entries spread further


def is_usable(slack: float, dtype: Any) -> bool:
    return slack <= _reach(dtype) - _SPARE


def propagated_peak(x: jax.Array, dtype: np.dtype, bound: jax.Array | None) -> jax.Array:
    """A magnitude that `x` does not exceed, and that is close enough for a cast to `dtype`."""
    hints = () if bound is None else (bound,)
    return _known_peak_p.bind(x, *hints, dtype=dtype) if extend.inside_scalify() else _on_plain(x, *hints, dtype=dtype)


def known_peak(x: jax.Array) -> jax.Array:
    """The magnitude of `x`, or at most twice that: from its scale if it is quantized, and else measured."""
    return _known_peak_p.bind(x, dtype=None) if extend.inside_scalify() else extend.peak(x)


def _on_plain(x: jax.Array, bound: jax.Array | None = None, *, dtype: Any) -> jax.Array:
    return extend.peak(x) if bound is None else _checked(x, bound.max() if bound.ndim else bound, dtype)


def _checked(x: jax.Array, bound: jax.Array, dtype: np.dtype) -> jax.Array:
    """`bound`, if sampled rows of `x` all come near it, and otherwise a measurement."""
    if x.ndim < 2 or not x.size or any(axis is not None for axis in jax.typeof(x).sharding.spec):
        return extend.peak(x)
    with extend.unobserved():
        rows = x.reshape(-1, x.shape[-1])
        sample = jnp.abs(lax.slice_in_dim(rows, 0, None, -(-len(rows) // _SAMPLED_ROWS)).astype(jnp.float32))
        near = jnp.all(jnp.any(sample >= bound * 2.0 ** -_reach(dtype), axis=1))
        near &= jnp.all(sample <= bound) & jnp.isfinite(bound)
        known = jnp.where(near, bound, 0).astype(jnp.float32)
        return lax.cond(near, lambda: known, lambda: known + extend.peak(x))


def _fills(x: Value) -> bool:
    """Whether `x` is held at the top of a narrow format, so that its scale tells its magnitude."""
    packed = x.packed
    if packed is None or not extend.is_filled(packed) or not jnp.issubdtype(x.held.dtype, jnp.floating):
        return False
    return x.limit is not None and x.limit.slack <= 2 and packed.block_shape is None


def _usable_limit(x: Any, dtype: Any) -> Limit | None:
    known = isinstance(x, Value) and x.limit is not None and not x.peak.done and dtype is not None
    return x.limit if known and is_usable(x.limit.slack, dtype) else None


def _known_peak(op: Op, x: Any, bound: Any = None) -> jax.Array:
    dtype, bound = op.params["dtype"], None if bound is None else extend.wide(bound)
    if not isinstance(x, Value):
        return _on_plain(x, bound, dtype=dtype)
    if _fills(x):
        top = min(float(jnp.finfo(x.held.dtype).max), 2.0**15 if x.held.dtype.itemsize > 1 else math.inf)
        return extend.float_scale(x.packed).astype(jnp.float32) * top  # type: ignore[arg-type]
    limit = _usable_limit(x, dtype)
    if x.peak.done or (bound is None and limit is None):
        return x.peak()
    # A value is checked once, as it is measured once, however many products it enters.
    key = dtype, get_opaque_trace_state()
    if x not in _answers or _answers[x][0] != key:
        _answers[x] = key, _on_plain(x.wide(), limit.bound() if limit and bound is None else bound, dtype=dtype)
    return _answers[x][1]


def with_limit(y: jax.Array, pair: Sequence[Any], operands: Sequence[Any], terms: int, slack: float) -> jax.Array:
    """Tell `scalify` how large `y` can be, the product over `terms` of a `pair` that was cast from `operands`."""
    if not extend.inside_scalify():
        return y
    first, second = (x.scale * float(jnp.finfo(x.data.dtype).max) for x in pair)
    formats = tuple(x.data.dtype for x in pair)
    return _limit_p.bind(y, first * second, *operands, dtype=y.dtype, terms=terms, slack=slack, formats=formats)


def _limit(op: Op, y: Any, largest_term: Any, *operands: Any) -> Any:
    if not isinstance(y, Value) or not y.size:
        return y
    terms, formats = max(op.params["terms"], 1), op.params["formats"]
    used = [_usable_limit(x, dtype) for x, dtype in zip(operands, formats, strict=False)]
    # Each scale is rounded up by as much as a bit, and terms of random sign add up as in `scalify`'s own matmuls.
    slack = op.params["slack"] + sum(limit.slack for limit in used if limit) + 2 + math.log2(terms) / 2 + 4
    bound = Lazy(lambda: largest_term * float(terms))
    expected = op.scale(lambda b: b * 2.0 ** -(slack + 2), bound)
    return y.but(limit=Limit.of(bound, slack, contraction=True), expected=expected)


_known_peak_p = peak_query("fp8_known_peak", _on_plain)
_limit_p = extend.annotation("fp8_limit")

RULES = {
    _known_peak_p: Rule(_known_peak, "reads a bound, or measures"),
    _limit_p: Rule(_limit, "`a * b * sqrt(K)`, from the scales of the FP8 operands"),
}
