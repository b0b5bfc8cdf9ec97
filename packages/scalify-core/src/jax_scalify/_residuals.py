"""Residuals: forward values that the backward pass reads. Large ones are kept in 16 bits."""

from collections.abc import Collection
from typing import Any

from jax.extend.core import JaxprEqn

from ._dtypes import BFLOAT16
from ._uses import Use, elementwise_use
from ._value import Value
from ._walk import current_site

_SMALL = 4096  # entries; a smaller residual is not worth its rounding


def is_worth_narrowing(x: Any) -> bool:
    return isinstance(x, Value) and x.is_narrow and not x.masked and x.size >= _SMALL


def saved(x: Value, uses: Collection[Use]) -> Value:
    """`x` as it is kept for the backward pass, which `uses` it.

    A matmul's result is no more exact than its narrow operands, and has a limit: FP16 loses nothing
    and costs no measurement. Any other value may span more than FP16's range, as a softmax does, and
    a later division can make its smallest entries count. It is kept in bfloat16, which needs no
    scale, unless only matmuls read it.
    """
    from_matmul = x.limit is not None and (x.limit.contraction or x.limit.biased)
    return x.stored(None if set(uses) == {"matmul"} or (from_matmul and "divisor" not in uses) else BFLOAT16)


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
        return saved(x, [elementwise_use(name, position)])

    return [read(position, x) for position, x in enumerate(operands)]
