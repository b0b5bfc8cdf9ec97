"""Residuals: forward values that the backward pass reads. Large ones are kept in 16 bits."""

import weakref
from typing import Any

from jax.extend.core import JaxprEqn, Var

from . import _compat
from ._dtypes import BFLOAT16, result_storage
from ._value import Value
from ._walk import Site, current_site

_SMALL = 4096  # entries; a smaller residual is not worth its rounding


def is_worth_narrowing(x: Any) -> bool:
    return isinstance(x, Value) and x.is_narrow and not x.masked and x.size >= _SMALL


def saved(x: Value, reader: str | None = None) -> Value:
    """`x` as it is kept for the backward pass, to be read as a "factor", as a "divisor", or in unknown ways.

    A matmul's result is no more exact than its narrow operands, and has a limit: FP16 loses nothing
    and costs no measurement. Any other value may span more than FP16's range, as a softmax does, and
    a later division can make its smallest entries count. It is kept in bfloat16, which needs no
    scale, unless its reader may be the backward pass of a matmul that has narrowed it already.
    """
    from_matmul = x.limit is not None and (x.limit.contraction or x.limit.biased)
    for_matmul = reader is None and x.has_copy(result_storage(x.storage))
    return x.stored(None if for_matmul or (from_matmul and reader != "divisor") else BFLOAT16)


def read_residuals(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    """The operands of `eqn`, with each residual among them replaced by its saved form.

    Only coefficients are rounded. A residual that is compared, as in max pooling, could change the outcome.
    """
    name = eqn.primitive.name
    if name not in ("mul", "div", "remat2") or not current_site().backward:
        return operands

    def read(position: int, x: Any) -> Any:
        if not is_worth_narrowing(x) or x.backward:
            return x
        # A checkpoint computes everything again from its inputs, which therefore need FP16's precision.
        if name == "remat2":
            return x.stored()
        return saved(x, "divisor" if (name, position) == ("div", 1) else "factor")

    return [read(position, x) for position, x in enumerate(operands)]


_read_forward: weakref.WeakKeyDictionary[Any, frozenset[Var]] = weakref.WeakKeyDictionary()


def only_backward_reads(jaxpr: Any, var: Var) -> bool:
    """Whether `var` is neither an output of `jaxpr` nor an operand of its forward equations."""
    jaxpr, _ = _compat.open_jaxpr(jaxpr)
    if jaxpr not in _read_forward:
        atoms = [atom for eqn in jaxpr.eqns if not Site().enter(eqn).backward for atom in eqn.invars]
        _read_forward[jaxpr] = frozenset(atom for atom in (*atoms, *jaxpr.outvars) if isinstance(atom, Var))
    return not current_site().backward and var not in _read_forward[jaxpr]
