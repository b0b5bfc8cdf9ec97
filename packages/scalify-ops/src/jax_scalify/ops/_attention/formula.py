"""Elementwise expressions over a matrix of scores, which can be evaluated on any tile of it.

What a program does between attention's two products is kept as such a formula. A causal mask and a
scale, for example, are

    select_n(band(None, 0), -1e9, mul(variable, 0.125))
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_scalify.internal import FLOAT32, is_float

VARIABLE = "<variable>"
"""What the formula is applied to: the scores, or the softmax of them."""
NUMBER = "<number>"
"""The number in `Term.param`."""
ARRAY = "<array>"
"""A further array, such as a mask or a bias. `Term.param` says which."""
BAND = "<band>"
"""Whether the column minus the row lies in the `Band` in `Term.param`."""

CAST = "convert_element_type"
OPERATIONS: dict[str, Callable[..., jax.Array]] = {
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "not": lax.bitwise_not,
    "select_n": lambda *args: lax.select_n(*jnp.broadcast_arrays(*args)),
    "clamp": lambda *args: lax.clamp(*jnp.broadcast_arrays(*args)),
}
"""The primitives that a formula can hold, besides a cast and `integer_pow`."""
for _names in (
    ("add", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "floor", "ceil"),
    ("pow", "square", "sqrt", "rsqrt", "exp", "exp2", "log", "log1p"),
    ("tanh", "logistic", "erf", "sin", "cos", "stop_gradient"),
    ("lt", "le", "gt", "ge", "eq", "ne", "is_finite"),
):
    OPERATIONS.update({name: getattr(lax, name) for name in _names})

# With their other operands held, these only rise or only fall in each operand. A divisor does not.
_MONOTONE = frozenset(
    {"add", "sub", "mul", "div", "neg", "max", "min", "clamp"}
    | {"exp", "tanh", "logistic", "erf", "stop_gradient"}
)


class Band(NamedTuple):
    """The diagonals from `low` to `high`, both included. None stands for no limit."""

    low: int | None = None
    high: int | None = None

    def within(self, other: Band) -> Band:
        """The diagonals that lie in both."""
        lows = [x.low for x in (self, other) if x.low is not None]
        highs = [x.high for x in (self, other) if x.high is not None]
        return Band(max(lows, default=None), min(highs, default=None))


@dataclass(frozen=True)
class Term:
    """An expression. Two that compute the same in the same way are equal.

    Attributes:
        op: The name of a primitive, or one of this module's constants.
        dtype: The dtype that the program gave it. Narrow floats are evaluated in float32.
        args: Its operands.
        param: The exponent of `integer_pow`, or what a leaf holds.
    """

    op: str
    dtype: np.dtype
    args: tuple[Term, ...] = ()
    param: Any = None

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.op, self.dtype, self.args, self.param))

    @functools.cached_property
    def size(self) -> int:
        """The number of its terms, where a shared one counts at each use."""
        return 1 + sum(x.size for x in self.args)

    @functools.cached_property
    def has_variable(self) -> bool:
        return self.op == VARIABLE or any(x.has_variable for x in self.args)

    @property
    def number(self) -> Any:
        """Its value if it is a number, and otherwise None."""
        return self.param if self.op == NUMBER else None

    def parts(self) -> Iterator[Term]:
        """Itself and every term inside it."""
        yield self
        for x in self.args:
            yield from x.parts()

    def with_args(self, args: Sequence[Term]) -> Term:
        return Term(self.op, self.dtype, tuple(args), self.param)

    def replacing(self, changes: dict[Term, Term]) -> Term:
        """The same expression, with other terms in place of some."""
        if self in changes:
            return changes[self]
        return self.with_args([x.replacing(changes) for x in self.args])


BOOL = np.dtype(bool)
X = Term(VARIABLE, FLOAT32)


def number(value: Hashable, dtype: np.dtype = FLOAT32) -> Term:
    return Term(NUMBER, dtype, param=value)


def where(condition: Term, chosen: Term, otherwise: Term) -> Term:
    return Term("select_n", chosen.dtype, (condition, otherwise, chosen))


def negation(condition: Term) -> Term:
    """`not condition`, with the negation pushed inward so that conjunctions and bands show."""
    if condition.op == "not":
        return condition.args[0]
    if condition.op == "or":
        return Term("and", BOOL, tuple(map(negation, condition.args)))
    if condition.op == BAND:
        low, high = condition.param
        if low is None and high is not None:
            return Term(BAND, BOOL, param=Band(high + 1, None))
        if high is None and low is not None:
            return Term(BAND, BOOL, param=Band(None, low - 1))
    return Term("not", BOOL, (condition,))


def as_mask(term: Term) -> tuple[Term, Term, Term] | None:
    """A select of the variable, as where it is taken, what is taken there, and the filling."""
    if term.op != "select_n" or term.args[0].dtype != BOOL or len(term.args) != 3:
        return None
    condition, otherwise, chosen = term.args
    if condition.has_variable or otherwise.has_variable == chosen.has_variable:
        return None
    if chosen.has_variable:
        return condition, chosen, otherwise
    return negation(condition), otherwise, chosen


def widened(dtype: np.dtype) -> np.dtype:
    """The dtype in which a term of `dtype` is evaluated."""
    if is_float(dtype) and dtype.itemsize < FLOAT32.itemsize:
        return FLOAT32
    return dtype


class Tile:
    """A part of the matrix of scores, on which formulas are evaluated.

    Args:
        arrays: The parts of the further arrays that belong to it.
        rows: The numbers of its rows, laid out to broadcast against the scores.
        columns: The numbers of its columns, likewise.
    """

    def __init__(self, arrays: Sequence[jax.Array], rows: jax.Array, columns: jax.Array) -> None:
        self._arrays = arrays
        self.rows = rows
        self.columns = columns

    @staticmethod
    def at(
        arrays: Sequence[jax.Array], rank: int, shape: tuple[int, int], start: Any = (0, 0)
    ) -> Tile:
        """The tile of `shape` from the row and column `start` on, for scores with `rank` axes."""
        ones = (1,) * (rank - 2)
        rows = lax.broadcasted_iota(np.int32, (*ones, shape[0], 1), rank - 2)
        columns = lax.broadcasted_iota(np.int32, (*ones, 1, shape[1]), rank - 1)
        return Tile(arrays, rows + start[0], columns + start[1])

    def evaluate(self, term: Term, variable: jax.Array | None = None) -> jax.Array:
        """The value of `term`. It has only the axes along which it varies, or is a scalar."""

        @functools.cache
        def value(term: Term) -> jax.Array:
            if term.op == VARIABLE and variable is not None:
                return variable
            return self._apply(term, [value(x) for x in term.args])

        return value(term)

    def bounds(self, term: Term, reach: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The least and the most that `term` can be, if the variable is within `reach` of zero."""
        if term.op == VARIABLE:
            return -reach, reach
        if not term.has_variable:
            value = self.evaluate(term)
            return value, value
        places = [i for i, x in enumerate(term.args) if x.has_variable]
        is_select = term.op == "select_n" and 0 not in places
        is_divisor = term.op == "div" and places != [0]
        is_monotone = term.op in _MONOTONE and len(places) == 1 and not is_divisor
        if not (is_select or is_monotone):
            infinity = jnp.full((), np.inf, reach.dtype)
            return -infinity, infinity
        lows, highs = zip(*(self.bounds(x, reach) for x in term.args), strict=True)
        ends = self._apply(term, lows), self._apply(term, highs)
        return jnp.minimum(*ends), jnp.maximum(*ends)

    def _apply(self, term: Term, args: Sequence[jax.Array]) -> jax.Array:
        if term.op == NUMBER:
            return jnp.asarray(term.param, widened(term.dtype))
        if term.op == ARRAY:
            array = self._arrays[term.param]
            return array.astype(widened(array.dtype))
        if term.op == BAND:
            return self._in_band(term.param)
        if term.op == CAST:
            return args[0].astype(term.dtype).astype(widened(term.dtype))
        if term.op == "integer_pow":
            return lax.integer_pow(args[0], term.param)
        return OPERATIONS[term.op](*_in_one_float_dtype(args))

    def _in_band(self, band: Band) -> jax.Array:
        diagonal = self.columns - self.rows
        inside = jnp.ones(diagonal.shape, bool)
        if band.low is not None:
            inside &= diagonal >= band.low
        if band.high is not None:
            inside &= diagonal <= band.high
        return inside


def _in_one_float_dtype(args: Sequence[jax.Array]) -> list[jax.Array]:
    """The casts of the scores are left out of a formula, so float32 may meet float64."""
    floats = [x.dtype for x in args if is_float(x.dtype)]
    widest = max(floats, key=lambda dtype: dtype.itemsize, default=None)
    return [x.astype(widest) if is_float(x.dtype) else x for x in args]
