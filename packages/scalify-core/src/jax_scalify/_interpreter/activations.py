"""Where values are rounded to bfloat16.

`precision` says which may be, and this module says where that saves memory.

XLA fuses a chain of elementwise operations into the kernel that reads it. It writes a value to
memory only where several operations read it, and computing it again would cost more. Those values
are rounded, for all their readers.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeGuard

from .. import _blocks
from .._dtypes import FLOAT32
from .._jaxpr import dataflow
from .._jaxpr.dataflow import CROSSINGS, Node
from .._kinds import MOVES
from .._storage.bfloat16 import rounded
from .._thresholds import COSTLY_READS, SMALL_ARRAY, STATISTIC
from ..typing import Operand
from .value import Value

_MOST_READS = 16  # more make no difference, and a long chain would take quadratic time
_KEEP_BITS = MOVES | {"reduce_precision"}
# XLA would rather write the results of these to memory than compute them twice. Each counts as one
# more array to read.
_SLOW = frozenset(
    {"erf", "erfc", "erf_inv", "log", "log1p", "expm1", "pow", "cbrt", "lgamma", "digamma"}
    | {"sin", "cos", "tan", "asin", "acos", "atan", "atan2"}
    | {"sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "concatenate"}
)


@dataclass(frozen=True)
class Lineage:
    """How a value would be computed, and whether it may lie in memory as bfloat16."""

    reads: Mapping[object, int] = field(default_factory=dict)
    """The arrays in memory that a kernel would compute it from, and how many entries it reads."""
    activation: bool = False
    """Whether it may be rounded: its readers bear that, or it has been already."""
    rounded: bool = False
    """Whether it is the result of a 16-bit kernel, or was rounded like one."""


class Gate(NamedTuple):
    """The fact that a value is a GELU's `tanh`. What lies in memory is its distance from -1."""

    distance: Value


def activation(y: Operand, operands: Sequence[Operand] = ()) -> Operand:
    """Mark `y` as an activation, which a kernel with a 16-bit result computed from `operands`.

    It then lies in memory as bfloat16, also where it enters a loop, a branch or a shard.
    """
    if not isinstance(y, Value):
        return y
    return y.knowing(Lineage({object(): _size(y)}, activation=True, rounded=True))


def exact(x: Operand) -> Operand:
    """Mark `x` as a value whose precision the program needs, so that it stays in float32."""
    if isinstance(x, Value):
        return x.knowing(Lineage())
    return x


def is_large(x: Operand) -> TypeGuard[Value]:
    """Whether `x` is a value that is stored narrow, and is worth its rounding."""
    if not isinstance(x, Value):
        return False
    return x.is_narrow and x.dtype.itemsize <= 4 and _size(x) >= SMALL_ARRAY


def is_activation(x: Operand) -> TypeGuard[Value]:
    """Whether `x` may lie in memory as bfloat16, and is large enough to gain by that."""
    return is_large(x) and lineage(x).activation


def needs_float32(x: Value) -> bool:
    """Whether `x` must not be rounded, because its readers are not known to bear that."""
    return not lineage(x).activation


def bearing(x: Operand, bears_rounding: bool) -> Operand:
    """`x`, which may be rounded if its readers bear that or if it has been already."""
    if not isinstance(x, Value):
        return x
    return x.knowing(replace(lineage(x), activation=bears_rounding or lineage(x).rounded))


def traced(name: str, operands: Sequence[Value], y: Value, bears_rounding: bool) -> Value:
    """The result `y` of the primitive `name`, with its lineage."""
    size = _size(y)
    sources = [lineage(x) for x in operands if size >= STATISTIC * _size(x)]
    reads = _reads(sources, size)
    if name in _SLOW:
        reads[object()] = size
    is_rounded = name in _KEEP_BITS and lineage(operands[0]).rounded
    # A statistic is too small to gain by its rounding.
    is_statistic = not sources and name.startswith("reduce_")
    may_round = (bears_rounding and not is_statistic) or is_rounded
    y.facts[Lineage] = Lineage(reads, activation=may_round, rounded=is_rounded)
    ends_kernel = name.startswith(("reduce_", "select_and_")) and name != "reduce_precision"
    if ends_kernel and is_activation(y):
        return in_memory(y)
    return y


def _reads(sources: Sequence[Lineage], size: int) -> dict[object, int]:
    """What a kernel would read for a result of `size` entries. Without sources, it reads that."""
    if not sources:
        return {object(): size}
    reads = {}
    for source in sources:
        for key, count in source.reads.items():
            if count >= STATISTIC * size:
                reads[key] = min(count, size)
    return dict(itertools.islice(reads.items(), _MOST_READS))


def shared(x: Operand, node: Node) -> Operand:
    """`x`, the value of `node`, as all its readers get it."""
    if not (is_activation(x) and x.held.dtype == FLOAT32 and not lineage(x).rounded and x.is_local):
        return x
    # What leaves for plain code is measured and cast there, and so is read twice.
    readers = {reader.place.address for reader in node.users}
    if len(readers) < 2 and all(reader.op != "stop_scaling" for reader in node.users):
        return x
    # A border rounds what crosses it, and the readers on this side must see the same values.
    if _is_costly(x) or _reaches_border(node) or _is_gradient_of_table(node):
        return in_memory(x)
    return x


def shared_gate(x: Operand, node: Node) -> Operand:
    """`x`, a GELU's `tanh`, as all its readers get it, with its distance from -1 in memory."""
    if not (is_large(x) and x.held.dtype == FLOAT32 and x.is_local and len(node.users) > 1):
        return x
    return gate_at(in_memory(from_minus_one(x)))


def from_minus_one(tanh: Value) -> Value:
    """The distance of `tanh` from -1."""
    distance = distance_of(tanh)
    if distance is not None:
        return distance
    return Value(tanh.dtype, tanh.storage, unrounded=tanh.wide() + 1, blocks=tanh.blocks)


def gate_at(distance: Value) -> Value:
    """The `tanh` that lies at that `distance` from -1."""
    values = distance.wide() - 1
    tanh = Value(distance.dtype, distance.storage, unrounded=values, blocks=distance.blocks)
    return tanh.knowing(Gate(distance))


def distance_of(x: Operand) -> Value | None:
    """What `x` lies in memory as, if it is the `tanh` of a GELU."""
    if isinstance(x, Value) and Gate in x.facts:
        return x.facts[Gate].distance
    return None


def _is_costly(x: Value) -> bool:
    """Whether `x` costs more to compute again than to read from memory."""
    return sum(lineage(x).reads.values()) > COSTLY_READS * _size(x)


def _is_gradient_of_table(node: Node) -> bool:
    """Whether `node` is summed up in float32, and then read several times by an optimizer."""
    return node.op == "scatter-add" and node.phase == "backward"


def _reaches_border(node: Node) -> bool:
    """Whether entries of `node`, as they are, enter a loop, a branch, a checkpoint or a shard."""
    moved = dataflow.reach([node], lambda x: [y for y in x.users if y.op in MOVES])
    for value in (node, *moved):
        for reader in value.users:
            if reader.op in CROSSINGS or reader.place.borders > value.place.borders:
                return True
    return False


def in_memory(x: Value) -> Value:
    """The activation `x`, rounded where the device gains by that."""
    return activation(replace(x, packed=None, unrounded=rounded(x.wide())))


def lineage(x: Value) -> Lineage:
    if Lineage not in x.facts:
        x.facts[Lineage] = Lineage({object(): _size(x)})
    return x.facts[Lineage]


def _size(x: Value) -> int:
    return _blocks.count(x.size)
