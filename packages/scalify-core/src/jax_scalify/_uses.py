"""What a program goes on to do with a value, looking into the calls and loops that it enters and out of them."""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from jax.extend.core import JaxprEqn, Var

from . import _compat
from ._walk import Site

Use = Literal["forward", "matmul", "factor", "divisor"]
"""In the forward pass or as a result; or in the backward pass, as an operand of one of three kinds."""

Frame = tuple[Any, JaxprEqn | None]
"""A jaxpr that is running, and the equation that runs it."""

_MATMULS = frozenset({"dot_general", "conv_general_dilated", "ragged_dot_general"})
_MOVES = frozenset({"transpose", "reshape", "squeeze", "broadcast_in_dim", "rev", "copy"})

_readers: weakref.WeakKeyDictionary[Any, dict[Var, list[tuple[JaxprEqn, int]]]] = weakref.WeakKeyDictionary()


def uses(frames: Sequence[Frame], var: Any) -> set[Use]:
    """The uses of `var`, a variable of the last of the `frames`."""
    jaxpr, caller = frames[-1]
    jaxpr, _ = _compat.open_jaxpr(jaxpr)
    found: set[Use] = set()
    for eqn, position in _read_by(jaxpr, var):
        found.update(_in_backward(eqn, position) if Site().enter(eqn).backward else ["forward"])
    for i in (i for i, atom in enumerate(jaxpr.outvars) if atom is var):
        if caller is None or len(frames) == 1 or not _hands_on(caller, jaxpr, i):
            return {"forward"}
        found |= uses(frames[:-1], caller.outvars[i])
    return found


def elementwise_use(name: str, position: int) -> Use:
    """How a primitive of the backward pass that is no matmul reads its operand at `position`."""
    return "divisor" if (name, position) == ("div", 1) else "factor"


def _hands_on(caller: JaxprEqn, jaxpr: Any, index: int) -> bool:
    """Whether an output of `jaxpr` becomes the result of `caller` at the same index, and nothing else."""
    name = caller.primitive.name
    carries = _compat.scan_counts(caller.params)[1] if name == "scan" else 0
    return name != "while" and index >= carries and len(caller.outvars) == len(jaxpr.outvars)


def _read_by(jaxpr: Any, var: Any) -> list[tuple[JaxprEqn, int]]:
    if jaxpr not in _readers:
        _readers[jaxpr] = defaultdict(list)
        for eqn in jaxpr.eqns:
            for position, atom in enumerate(eqn.invars):
                if isinstance(atom, Var):
                    _readers[jaxpr][atom].append((eqn, position))
    return _readers[jaxpr].get(var, [])


def _in_backward(eqn: JaxprEqn, position: int) -> Iterator[Use]:
    name, bodies = eqn.primitive.name, [_compat.open_jaxpr(body)[0] for body in _compat.sub_jaxprs(eqn)]
    if name in _MATMULS:
        yield "matmul"
    elif len(bodies) == 1 and len(bodies[0].invars) == len(eqn.invars):
        yield from _within(bodies[0], bodies[0].invars[position])
    else:
        yield elementwise_use(name, position)


def _within(jaxpr: Any, var: Var) -> Iterator[Use]:
    if any(atom is var for atom in jaxpr.outvars):
        yield "factor"
    for eqn, position in _read_by(jaxpr, var):
        yield from _within(jaxpr, eqn.outvars[0]) if eqn.primitive.name in _MOVES else _in_backward(eqn, position)
