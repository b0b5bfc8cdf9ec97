"""Limits for normalisations, however a program writes them, so that their results need no measurement.

No entry exceeds the length of its row. That follows from the program's own sum of squares, and on through a factor
for each row, a gain and a bias. It stays close even where epsilon outweighs the variance.
"""

import math
import operator
import weakref
from dataclasses import replace
from typing import Any

import jax

from jax_scalify.extend import Lazy, Limit, Op, Rule, Value, derive, peak, wide

from . import row_sums

WATCHED = ("add", "sub", "mul", "div", "square", "integer_pow", "reduce_sum", "reshape")
_SMALL = 4096  # entries; fewer are cheaper to measure
_SHORT_ROW = 16

# Values whose limit also bounds the length of each row.
_normalised: weakref.WeakSet[Value] = weakref.WeakSet()
# Values that are a factor for each row times a gain for each column.
_factors: weakref.WeakKeyDictionary[Value, tuple[Any, Any]] = weakref.WeakKeyDictionary()


def bounds_rows(x: Any) -> bool:
    """Whether the limit of `x` bounds its Euclidean length along the last axis."""
    return isinstance(x, Value) and x in _normalised


def watching(rule: Rule) -> Rule:
    """`rule`, for one of the `WATCHED` primitives, with a limit on its result if that is normalised."""

    def apply(op: Op, *operands: Any) -> Any:
        result = rule.apply(op, *operands)
        y = result[0] if isinstance(result, list) else result
        if not isinstance(y, Value):
            return result
        if _is_large(operands[0]):
            row_sums.note(op, y)
        if _is_large(y) and (limit := _limit(op, y)) is not None:
            y.limit = limit
            _normalised.add(y)
        return result

    return replace(rule, apply=apply)


def _is_large(x: Any) -> bool:
    if not isinstance(x, Value) or x.masked or x.blocks is not None or not x.is_narrow or x.dtype.itemsize > 4:
        return False
    is_large = isinstance(x.size, int) and x.size >= _SMALL and x.shape[-1] >= _SHORT_ROW
    return is_large and jax.typeof(x.held).sharding.spec[-1] is None


def _limit(op: Op, y: Value) -> Limit | None:
    if op.name == "reshape":
        x = op.operands[0]
        keeps_rows = bounds_rows(x) and x.shape[-1] == y.shape[-1] and op.params["dimensions"] is None
        return x.limit if keeps_rows else None
    if op.name not in ("add", "mul", "div"):
        return None
    for x, other in [op.operands] if op.name == "div" else [op.operands, op.operands[::-1]]:
        if op.name == "mul" and row_sums.is_per_row(x, y.shape) and _is_per_column(other, y.shape):
            _factors[y] = x, other
        elif isinstance(x, Value) and x.shape == y.shape and (limit := _combined(op.name, x, other)) is not None:
            return limit
    return None


def _is_per_column(x: Any, shape: tuple[int, ...]) -> bool:
    """Whether `x` can be a gain or a bias. A plain array may be a mask, which can leave a limit far off."""
    return isinstance(x, Value) and x.shape == (*(1 for _ in shape[:-1]), shape[-1])


def _combined(name: str, x: Value, other: Any) -> Limit | None:
    """The limit of `x` times, over or plus `other`."""
    if bounds_rows(x) and name != "div" and _is_per_column(other, x.shape):
        return _gained(x.limit, other) if name == "mul" else _biased(x.limit, other)
    factor, gain = _factors.get(other, (other, None)) if name == "mul" and isinstance(other, Value) else (other, None)
    if name == "add" or not row_sums.is_per_row(factor, x.shape) or (length := row_sums.length_of(x)) is None:
        return None
    apply = operator.mul if name == "mul" else operator.truediv
    # A row of unit-variance entries is sqrt(N) long, and the largest of them is about 4.
    limit = Limit(Lazy(lambda: peak(apply(length(), wide(factor)))), math.log2(x.shape[-1]) / 2 - 2)
    return limit if gain is None else _gained(limit, gain)


def _gained(limit: Any, gain: Value) -> Limit | None:
    other = gain.bound()
    return Limit.of(derive(operator.mul, limit.bound, other.bound), limit.slack + other.slack)


def _biased(limit: Any, bias: Value) -> Limit | None:
    other, root = bias.bound(), math.sqrt(bias.shape[-1])
    bound = derive(lambda length, shift: length + shift * root, limit.bound, other.bound)
    return Limit.of(bound, max(limit.slack, math.log2(root) + other.slack - 1))
