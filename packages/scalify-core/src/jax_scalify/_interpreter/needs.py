"""What the readers of each value ask of its precision.

This is the half of `precision` that runs backward, from the results of a program to its inputs.
"""

import enum
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from .. import _blocks
from .._jaxpr import dataflow
from .._jaxpr.dataflow import CARRY, CROSSINGS, FINAL, Graph, Node
from .._jaxpr.identities import uniform_number
from .._kinds import CASTS, COMPARISONS, EXCHANGES, JOINS, MOVES, SUMS, is_square
from .._thresholds import MOST_FACTORS, MOST_TERMS, SHORT_LOOP
from .widths import Widths

PASSING = MOVES | EXCHANGES | CROSSINGS | JOINS | CASTS | {"optimization_barrier"}
"""They hand entries on as they are."""
RELATIVE = frozenset({"neg", "abs", "sqrt", "rsqrt", "cbrt"})
"""The relative error of their result is at most that of their operand."""

_SUMMING = frozenset(
    {"reduce_sum", "reduce_window_sum", "psum", "psum_invariant", "reduce_scatter", "scatter-add"}
)
_SMOOTH = frozenset(
    {"exp", "exp2", "expm1", "log", "log1p", "tanh", "logistic", "erf", "erfc"}
    | {"max", "min", "clamp", "reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min"}
)
_BLIND = frozenset({"is_finite", "sign", "scale_of", "is_tracked", "scalify_probe"})
_TAKE_HINTS = frozenset({"scaled_like", "set_scaling", "rebalance"})


class Bears(enum.IntEnum):
    """What error the readers of a value bear."""

    ANY_ROUNDING = 0
    ITS_OWN_NOISE = 1
    NOTHING = 2


class Need(NamedTuple):
    """What the readers of a value ask of it."""

    bears: Bears = Bears.ANY_ROUNDING
    factors: int = 0
    """How many multiplications by arrays it goes through, in a row."""
    terms: int = 0
    """How many additions of arrays it goes through, in a row."""
    is_kept: bool = False
    """Whether it is, or is a term of, a result of the program or the carry of a long loop."""
    is_multiplied: bool = False
    """Whether a product reads it as it is."""
    is_normalized: bool = False
    """Whether the sum of its squares is taken."""
    is_saved_for_sum: bool = False
    """Whether the backward pass multiplies by it, and adds the result to others."""

    def join(self, other: "Need") -> "Need":
        """The stricter of the two, in each field."""
        return Need._make(map(max, self, other))


_EXACT = Need(Bears.NOTHING)
_OPERAND = Need(is_multiplied=True)


def needs_of(graph: Graph, states: Collection[Node], widths: Widths) -> dict[Node, Need]:
    """The need of each value that is read. The results among `states` bear no rounding at all."""
    given = dict.fromkeys(graph.outputs, Need(Bears.ITS_OWN_NOISE, is_kept=True))
    given |= dict.fromkeys(states, _EXACT)
    return dataflow.backward(graph.nodes, partial(_need_of_operand, widths), Need.join, given)


def _need_of_operand(widths: Widths, reader: Node, need: Need | None, position: int) -> Need | None:
    if need is None and not _has_effect(reader):
        return None  # nothing reads the reader
    found = _through(widths, reader, need or _EXACT, position)
    if found is None:
        return None
    operand = reader.operands[position]
    if not operand.is_float:  # an index or a condition, which a rounding could change
        return _EXACT
    if reader.phase == "backward" and operand.phase != "backward":
        # What is saved is a factor of a gradient, which has the noise of its own products.
        if found.bears is Bears.NOTHING:
            return found
        return Need(is_saved_for_sum=found.bears is Bears.ITS_OWN_NOISE)
    if reader.phase == "forward" and operand.phase == "backward":
        # A gradient leaves its pass as a result does, whatever the optimizer then needs of its own
        # values.
        return Need(Bears.ITS_OWN_NOISE, is_kept=found.is_kept)
    return found


def _has_effect(node: Node) -> bool:
    """Whether `node` counts even if nothing reads it, as a print does."""
    if node.aval is None:
        return True
    return node.op not in CROSSINGS and bool(node.eqn.effects)


def _through(widths: Widths, reader: Node, need: Need, position: int) -> Need | None:
    """What `reader`, of which `need` is asked, asks of its operand at `position`."""
    name = reader.op
    if name in _BLIND or widths.role(name) == "measurement" or _compares_with_zero(reader):
        return None
    if name in _TAKE_HINTS:
        is_hint = position > 0
        return None if is_hint else need
    if widths.rounds_operand(reader, position):
        return _OPERAND
    if name == CARRY and not _is_short(reader):
        return need._replace(is_kept=True)
    if name == FINAL:  # what reads the last value does not make a stream of those before it
        return need._replace(is_multiplied=False, is_normalized=False)
    if name in PASSING:
        return need
    if name in SUMS:
        return _through_sum(reader, need)
    if name in _SUMMING:
        return _through_reduction(reader, need, position)
    if name == "neg" and need.terms and reader.phase != "backward":
        return _EXACT
    if name in RELATIVE or is_relu(reader):
        return Need(need.bears, need.factors)
    if name in ("mul", "div", "square", "integer_pow"):
        return _through_multiplication(reader, need)
    if name in _SMOOTH:
        return Need(max(need.bears, Bears.ITS_OWN_NOISE), need.factors)
    return _EXACT


def _through_sum(reader: Node, need: Need) -> Need:
    of_arrays = all(is_whole(x, reader) for x in reader.operands)
    if of_arrays and reader.op == "sub" and reader.phase != "backward":
        # The two may share their noise, which then cancels, and would not share a rounding.
        return _EXACT
    bears = max(need.bears, Bears.ITS_OWN_NOISE)
    if not of_arrays:  # a bias, or the mean that a normalization takes away
        return need._replace(bears=bears, is_multiplied=False)
    terms = min(need.terms + 1, MOST_TERMS + 1)
    return Need(bears, need.factors, terms, is_kept=need.is_kept)


def _through_reduction(reader: Node, need: Need, position: int) -> Need:
    """Independent errors average out in a sum, and terms of one sign cannot cancel."""
    is_normalized = reader.op == "reduce_sum"
    if need.bears is Bears.ANY_ROUNDING and _is_positive(reader.operands[position]):
        return Need(Bears.ANY_ROUNDING, is_normalized=is_normalized)
    return Need(Bears.ITS_OWN_NOISE, is_normalized=is_normalized)


def _through_multiplication(reader: Node, need: Need) -> Need:
    if reader.op == "integer_pow":
        count = abs(reader.eqn.params["y"]) - 1
    else:
        count = int(all(x.size > 1 for x in reader.operands))
    if need.factors + count > MOST_FACTORS:
        return _EXACT
    if count == 0:  # a number changes nothing in what is done with the value
        return need._replace(is_kept=need.is_kept and need.terms > 0, is_normalized=False)
    is_normalized = need.is_normalized and is_square(reader.eqn)
    return Need(need.bears, need.factors + count, is_normalized=is_normalized)


def _is_short(carry: Node) -> bool:
    if carry.eqn.primitive.name != "scan":
        return False
    return _blocks.count(carry.eqn.params["length"]) <= SHORT_LOOP


def _compares_with_zero(node: Node) -> bool:
    return node.op in COMPARISONS and any(uniform_number(x) == 0 for x in node.operands)


def _is_positive(node: Node) -> bool:
    return node.op in ("exp", "exp2", "abs") or (node.eqn is not None and is_square(node.eqn))


def is_relu(node: Node) -> bool:
    return node.op == "max" and any(uniform_number(x) == 0 for x in node.operands)


def is_whole(x: Node, reader: Node) -> bool:
    """Whether the operand `x` has an entry of its own for each entry of `reader`."""
    is_repeated = x.op == "broadcast_in_dim" and x.operands[0].size < x.size
    return x.size == reader.size and not is_repeated
