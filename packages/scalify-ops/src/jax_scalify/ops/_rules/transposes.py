"""A matmul reads stored weights as they lie, so that `x @ w.T` makes no transposed copy of them."""

import weakref
from typing import Any

from jax_scalify.extend import Op, Value

_sources: weakref.WeakKeyDictionary[Value, tuple[Value, Any]] = weakref.WeakKeyDictionary()


def note(op: Op, result: Any) -> None:
    """Remember the operand of a `transpose`, if it is stored narrow."""
    (x,) = op.operands
    if x.settled and x.held.dtype.itemsize < 4 and isinstance(result, Value):
        _sources[result] = x, op.eqn


def undone(op: Op) -> Op:
    """The same `dot_general` on the operands before their transposes, where its result's axes keep their order."""
    for side, x in enumerate(op.operands):
        if not isinstance(x, Value) or x not in _sources:
            continue
        source, transpose = _sources[x]
        order, numbers = transpose.params["permutation"], op.params["dimension_numbers"]
        free = [old for axis, old in enumerate(order) if all(axis not in pair[side] for pair in numbers)]
        if free == sorted(free):
            numbers = tuple(_replaced(pair, side, tuple(order[axis] for axis in pair[side])) for pair in numbers)
            invars = list(_replaced(op.eqn.invars, side, transpose.invars[0]))
            eqn = op.eqn.replace(invars=invars, params=op.params | {"dimension_numbers": numbers})
            op = Op(op.interpreter, eqn, _replaced(op.operands, side, source))
    return op


def _replaced(pair: Any, side: int, item: Any) -> tuple[Any, Any]:
    return (pair[0], item) if side else (item, pair[1])
