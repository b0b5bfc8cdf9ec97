"""The length of each row of an array, from sums along its last axis that the program has taken anyway."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_scalify.extend import Op, Value, wide

_UNDERFLOW = 2.0**-126  # the most that one square loses
_CANCELLATION = 2.0**-20  # the error of `mean(x**2) - mean(x)**2`, as a share of the first
_SAMPLE = 4  # entries of a row
_SAMPLE_MARGIN = 2.0**3


@dataclass
class _Sums:
    """Sums along the rows of one array."""

    total: jax.Array | None = None
    squares: jax.Array | None = None
    """Of the entries less `centre`, if that is given."""
    centre: Any = None


_sums: weakref.WeakKeyDictionary[Value, _Sums] = weakref.WeakKeyDictionary()
# An array is another, less one number for each row: that one's sums, and the numbers.
_shifts: weakref.WeakKeyDictionary[Value, tuple[_Sums, Any]] = weakref.WeakKeyDictionary()
# An array is the square of another, which is in turn that shift of an array.
_squares: weakref.WeakKeyDictionary[Value, tuple[_Sums, Any]] = weakref.WeakKeyDictionary()


def is_per_row(x: Any, shape: tuple[int, ...]) -> bool:
    return getattr(x, "shape", None) == (*shape[:-1], 1)


def note(op: Op, y: Value) -> None:
    """Learn from an operation whose first operand is tracked."""
    x = op.operands[0]
    if not x.is_local:  # it would keep the sums beyond the trace that took them
        return
    if op.name == "reduce_sum" and tuple(op.params["axes"]) == (len(x.shape) - 1,):
        _origin(x, shifted=False)[0].total = y.wide()
        if x in _squares:
            sums, centre = _squares[x]
            sums.squares, sums.centre = y.wide(), centre
    elif op.name == "sub" and is_per_row(op.operands[1], x.shape):
        _shifts[y] = _origin(x, shifted=False)[0], None if op.constant(op.operands[1]) == 0 else wide(op.operands[1])
    elif op.name == "square" or op.params.get("y") == 2 or (op.name == "mul" and op.operands[1] is x):
        _squares[y] = _origin(x)


def _origin(x: Value, shifted: bool = True) -> tuple[_Sums, Any]:
    if shifted and x in _shifts:
        return _shifts[x]
    return _sums.setdefault(x, _Sums()), None


def length_of(x: Value) -> Callable[[], jax.Array] | None:
    """A function for the Euclidean length of each row of `x`, or a little more, in an array of its rank; or None."""
    if x not in _shifts and x not in _sums:
        return None
    sums, shift = _origin(x)
    needs_total = sums.centre is None and shift is not None
    if sums.squares is None or (needs_total and sums.total is None):
        return None
    return partial(_length, x.wide(), sums.squares, sums.total if needs_total else None, sums.centre, shift)


@partial(jax.jit, inline=True)
def _length(x: jax.Array, squares: jax.Array, total: jax.Array | None, centre: Any, shift: Any) -> jax.Array:
    """`x` is an array less `shift`. `squares` are those of that array less `centre`, and `total` is its own."""
    count, known = x.shape[-1], squares[..., None]
    error: Any = count * _UNDERFLOW
    if total is not None:
        error += known * _CANCELLATION
        known = jnp.maximum(known - shift * (2 * total[..., None] - count * shift), 0)
    most = jnp.sqrt(known + error)
    if centre is not None:
        most += math.sqrt(count) * jnp.abs(centre if shift is None else centre - shift)
    # A sum that is out of range, or that has cancelled, may leave `most` far too large, and the data no bits.
    # A few entries tell more. If they mislead, the result overflows, and does not pass for right.
    sampled = jnp.abs(x[..., :_SAMPLE]).sum(-1, keepdims=True) * (math.sqrt(count) * _SAMPLE_MARGIN)
    return jnp.where((known >= error) & (most < jnp.inf), most, jnp.fmin(most, sampled))
