"""Recognising constant masks, however a program builds them, in time linear in the length.

A causal mask or a window is the same along each diagonal. Comparisons of a row's number with a
column's are too, and so is whatever is computed from such values alone. One entry for each diagonal
then stands for the whole matrix.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jax_scalify.internal import kinds

from .._attention.formula import BAND, BOOL, CAST, NUMBER, Band, Term, negation, number, where

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "max": np.maximum,
    "min": np.minimum,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "pow": np.power,
    "exp": np.exp,
    "log": np.log,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "stop_gradient": lambda x: x,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
}
# Of a row's number and a column's, these depend on the difference alone.
_OF_DIFFERENCE = kinds.COMPARISONS | {"sub"}


class Along(enum.Enum):
    """What a constant varies with."""

    NOTHING = enum.auto()
    ROW = enum.auto()
    COLUMN = enum.auto()
    DIAGONAL = enum.auto()


class Line(NamedTuple):
    """A constant matrix, as its one value or as a vector of them."""

    along: Along
    values: np.ndarray


class Constants:
    """The constant terms of one attention, with so many rows and columns."""

    def __init__(self, rows: int, columns: int) -> None:
        self._diagonals = np.arange(1 - rows, columns)
        self._lines: dict[Term, Line] = {}

    def array(self, term: Term, x: np.ndarray) -> Term:
        """The simplest term for the known array `x`, which has the axes of the scores."""
        line = _line_of_array(x)
        if line is None:
            return term
        return self._simplest(term, line)

    def operation(self, term: Term) -> Term:
        """The simplest term for an operation whose operands are in their simplest forms."""
        lines = [self._line(x) for x in term.args]
        known = [line for line in lines if line is not None]
        line = self._applied(term, known) if len(known) == len(lines) else None
        if line is None:
            return _without_detour(term)
        return self._simplest(term, line)

    def _line(self, term: Term) -> Line | None:
        if term.op == NUMBER:
            return Line(Along.NOTHING, np.asarray(term.param, term.dtype))
        return self._lines.get(term)

    def _applied(self, term: Term, lines: list[Line]) -> Line | None:
        directions = {line.along for line in lines} - {Along.NOTHING}
        values = [line.values for line in lines]
        if directions == {Along.ROW, Along.COLUMN}:
            if term.op not in _OF_DIFFERENCE or not _rise_alike(*values):
                return None
            # Each diagonal starts in the first row or in the first column.
            starts = {Along.ROW: -self._diagonals, Along.COLUMN: self._diagonals}
            values = [line.values[np.maximum(starts[line.along], 0)] for line in lines]
            directions = {Along.DIAGONAL}
        if len(directions) > 1:
            return None
        with np.errstate(all="ignore"):
            result = _computed(term, values)
            if result is None:
                return None
            return Line(
                next(iter(directions), Along.NOTHING), np.asarray(result).astype(term.dtype)
            )

    def _simplest(self, term: Term, line: Line) -> Term:
        values = np.unique(line.values).tolist()
        if len(values) == 1:
            return number(values[0], term.dtype)
        if line.along is Along.DIAGONAL and len(values) == 2 and not np.isnan(values).any():
            is_high = self._as_band(line.values == line.values.max())
            if is_high is not None and term.dtype == BOOL:
                term = is_high
            elif is_high is not None:
                term = where(is_high, number(values[1], term.dtype), number(values[0], term.dtype))
        self._lines[term] = line
        return term

    def _as_band(self, chosen: np.ndarray) -> Term | None:
        """The condition that holds on the `chosen` diagonals, if they or the rest are one run."""
        for run, is_inside in ((chosen, True), (~chosen, False)):
            places = np.flatnonzero(run)
            if places[-1] - places[0] + 1 == len(places):
                low = None if run[0] else int(self._diagonals[places[0]])
                high = None if run[-1] else int(self._diagonals[places[-1]])
                band = Term(BAND, BOOL, param=Band(low, high))
                return band if is_inside else negation(band)
        return None


def _line_of_array(x: np.ndarray) -> Line | None:
    first = x[(0,) * (x.ndim - 2)]
    if first.size < x.size and not (x == first).all():
        return None
    if first.size == 1:
        return Line(Along.NOTHING, first.reshape(()))
    if first.shape[1] == 1:
        return Line(Along.ROW, first[:, 0])
    if first.shape[0] == 1:
        return Line(Along.COLUMN, first[0])
    if not np.array_equal(first[1:, 1:], first[:-1, :-1]):
        return None
    return Line(Along.DIAGONAL, np.concatenate([first[:0:-1, 0], first[0]]))


def _rise_alike(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether both vectors go up by one and the same step, exactly."""
    steps = np.concatenate([np.diff(x.astype(np.float64)) for x in (a, b)])
    return bool((steps == steps[0]).all())


def _computed(term: Term, values: list[np.ndarray]) -> Any:
    """The operation by NumPy, or None if that might not give what JAX gives."""
    is_float = term.dtype.kind not in "biu"
    if term.op == CAST:
        may_saturate = not is_float and term.dtype != BOOL and values[0].dtype.kind not in "biu"
        return None if may_saturate else values[0]
    if term.op == "integer_pow" and is_float:
        return values[0].astype(np.float64) ** term.param
    if term.op == "div" and is_float:
        return values[0] / values[1]
    if term.op in _FUNCTIONS:
        return _FUNCTIONS[term.op](*values)
    return None


def _without_detour(term: Term) -> Term:
    """`term`, or the condition that it only turns into a number and back, as Flax's masks do."""
    if term.op == "and" and term.dtype == BOOL:
        rest = [x for x in term.args if x.number is not True]
        return rest[0] if len(rest) == 1 else term
    if term.op == "not" and term.dtype == BOOL:
        return negation(term.args[0])
    is_zero_test = term.op in ("ne", "gt", "eq") and term.args[1].number == 0
    if not is_zero_test and not (term.op == CAST and term.dtype == BOOL):
        return term
    inner = term.args[0]
    while inner.op == CAST and inner.dtype != BOOL:
        inner = inner.args[0]
    if inner.dtype != BOOL:
        return term
    return negation(inner) if term.op == "eq" else inner
