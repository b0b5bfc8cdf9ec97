"""Nonlinear functions and comparisons.

They need the values, which stay in float32 until they are stored.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jax_scalify.extend import Op, Rule, families
from jax_scalify.internal import by_device, is_activation, pow2_round, wide
from jax_scalify.typing import Operand


def _near_one(op: Op, *_: object) -> Operand:
    return op.result(op.compute()[0], expected=op.scale(lambda: 1.0))


def _near_operand(op: Op, *_: object) -> Operand:
    return op.result(op.compute()[0], expected=op.tracked[0].expected)


def _logistic(op: Op, x: Operand) -> Operand:
    if is_activation(x) and op.params.get("accuracy") is None:
        y = _logistic_by_device(wide(x))
    else:
        (y,) = op.compute()
    return op.result(y, expected=op.scale(lambda: 1.0))


@partial(jax.jit, inline=True)
def _logistic_by_device(x: jax.Array) -> jax.Array:
    def without_select(x: jax.Array) -> jax.Array:
        # JAX's form for a GPU compares `x` with 0, and XLA keeps that array for the backward pass.
        small = lax.exp(-lax.abs(x))
        return lax.max(small, lax.sign(x)) / (1 + small)

    return by_device(without_select, lax.logistic, x)


def _nextafter(op: Op, x: Operand, toward: Operand) -> Operand:
    """Take one step of the dtype's precision, also where only a scale brings `x` into its range."""
    x, toward = wide(x), wide(toward)
    info = jnp.finfo(op.dtype())
    is_regular = jnp.isfinite(x) & (x != 0)
    is_too_large = abs(x) >= float(info.max)
    is_too_small = abs(x) < float(info.smallest_normal)
    is_outside = is_regular & (is_too_large | is_too_small)
    unit: Operand = 1
    if info.bits < 32:
        unit = jnp.where(is_outside, pow2_round(abs(x)), 1)
    side = jnp.where(toward > x, jnp.inf, jnp.where(toward < x, -jnp.inf, toward / unit))
    side = side.astype(x.dtype)
    return op.result(op.compute(x / unit, side)[0] * unit, expected=op.tracked[0].expected)


def _predicate(op: Op, *_: object) -> list[Operand]:
    return op.compute()


_BOUNDED = """
    sign tanh erf erfc sin cos asin acos atan atan2 sinpi cospi asinpi acospi atanpi
    atan2pi
"""
_UNBOUNDED = """
    exp exp2 expm1 exp2m1 log log2 log1p log2p1 tan tanpi sinh cosh asinh acosh atanh
    one_minus_square polynomial
"""
_PREDICATES = "eq ne lt le gt ge eq_to le_to lt_to is_finite argmax argmin"

RULES = {
    **dict.fromkeys(_BOUNDED.split(), families.bounded()),
    **dict.fromkeys(
        _UNBOUNDED.split(), Rule(_near_one, "1, or measured if the values are far from that")
    ),
    **dict.fromkeys(("floor", "ceil", "round"), Rule(_near_operand, "the operand's scale")),
    "logistic": Rule(_logistic, "bounded"),
    "nextafter": Rule(_nextafter, "the operand's scale"),
    **dict.fromkeys(_PREDICATES.split(), Rule(_predicate, "compares values; a plain result")),
}
