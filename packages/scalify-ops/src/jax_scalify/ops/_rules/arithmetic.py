"""Sums, products, powers and choices, entry by entry."""

import math
import operator

import jax
import jax.numpy as jnp

from jax_scalify.extend import Op, Rule, Value, families
from jax_scalify.internal import (
    LARGEST_SCALE,
    SMALLEST_SCALE,
    Lazy,
    activation,
    blocks,
    fills_range,
    float_scale,
    rebind,
    scales,
)
from jax_scalify.typing import Operand

from .adapters import adapted_sum, is_adapted


def _add(op: Op, x: Operand, y: Operand) -> Operand:
    if is_adapted(op):
        return activation(op.result(adapted_sum(op), expected=scales.sum_scale(op, x, y)))
    masked = op.is_mask(x) or op.is_mask(y)
    return op.result(op.compute()[0], expected=scales.sum_scale(op, x, y), masked=masked)


def _mul(op: Op, x: Operand, y: Operand) -> Operand:
    expected = op.scale(operator.mul, scales.factor_scale(op, x), scales.factor_scale(op, y))
    if isinstance(x, Value):
        return _times(op, x, op.constant(y), expected)
    return _times(op, y, op.constant(x), expected)


def _div(op: Op, x: Operand, y: Operand) -> Operand:
    divisor = op.constant(y)
    expected = op.scale(operator.truediv, scales.factor_scale(op, x), scales.factor_scale(op, y))
    if divisor is None or divisor == 0:
        return _times(op, x, None, expected)
    return _times(op, x, 1 / divisor, expected)


def _times(op: Op, x: Value, factor: float | None, expected: Lazy | None) -> Operand:
    """A product. If one factor is a constant power of two, only the scale changes."""
    if factor is None or not _moves_scale(op, x, factor):
        return op.result(op.compute()[0], expected=expected)
    packed = x.require_packed()
    data = x.held
    old_scale = float_scale(packed)
    scale = old_scale * factor
    is_float = jnp.issubdtype(data.dtype, jnp.floating)
    # Filled data overflows before its scale does.
    has_room_to_grow = is_float and not fills_range(packed)
    if factor < 1 or has_room_to_grow:
        # What the scale has no room for moves the data.
        if factor < 1:
            rest = jnp.minimum(old_scale * (factor / SMALLEST_SCALE), 1)
        else:
            rest = jnp.maximum(old_scale * (factor / LARGEST_SCALE), 1)
        moved = data.astype(old_scale.dtype) * blocks.spread(rest, packed.block_shape, x.shape)
        if not is_float:
            moved = jnp.round(moved)
        data = moved.astype(data.dtype)
        scale = jnp.clip(scale, SMALLEST_SCALE, LARGEST_SCALE)
    return x.repacked(
        data, scale, packed.block_shape, keeps_peak=True, expected=expected, limit=None
    )


def _moves_scale(op: Op, x: Value, factor: float) -> bool:
    """Whether `x * factor` can be had by multiplying the scale of `x`."""
    is_power = SMALLEST_SCALE <= factor <= 2.0**127 and math.frexp(factor)[0] == 0.5
    if not is_power or x.packed is None or (op.shape(), op.dtype()) != (x.shape, x.dtype):
        return False
    # A narrow scale has no room.
    return isinstance(x.packed.scale, jax.Array) and x.packed.scale.dtype.itemsize >= 4


def _signed(op: Op, x: Value) -> Operand:
    """`neg` and `abs` keep every magnitude."""
    if x.packed is None or x.held.dtype.itemsize == 1:
        return op.result(op.compute()[0], expected=x.expected, limit=x.limit)
    (data,) = rebind(op.eqn, [x.held])
    return x.repacked(data, x.packed.scale, x.packed.block_shape, keeps_peak=True)


def _integer_pow(op: Op, x: Value) -> Operand:
    return op.result(op.compute()[0], expected=scales.power_scale(op, x.expected, op.params["y"]))


def _pow(op: Op, x: Operand, y: Operand) -> Operand:
    degree = op.constant(y)
    (values,) = op.compute()
    if isinstance(x, Value) and degree is not None and math.isfinite(degree):
        return op.result(values, expected=scales.power_scale(op, x.expected, degree or 0))
    return op.result(values)


def _multiply_add(op: Op, x: Operand, y: Operand, z: Operand) -> Operand:
    (values,) = op.compute()
    sizes = [scales.factor_scale(op, each) for each in (x, y, z)]
    return op.result(values, expected=op.scale(lambda a, b, c: jnp.hypot(a * b, c), *sizes))


def _bounded_by(op: Op, *_: object) -> Operand:
    """`min`, `max`, `clamp` and `rem` ignore constants, since the values need not reach a bound."""
    return op.result(op.compute()[0], expected=scales.largest_scale(op, *op.tracked))


RULES = {
    **dict.fromkeys(("add", "add_any", "sub"), Rule(_add, "`sqrt(a² + b²)`")),
    "mul": Rule(_mul, "`a * b`; a constant power of two changes the scale alone"),
    "div": Rule(_div, "`a / b`; a constant power of two changes the scale alone"),
    **dict.fromkeys(("fma", "fmuladd"), Rule(_multiply_add, "`sqrt((a * b)² + c²)`")),
    **dict.fromkeys(("neg", "abs"), Rule(_signed, "scale-preserving")),
    **dict.fromkeys(("max", "min", "clamp", "rem"), Rule(_bounded_by, "the largest scale")),
    "integer_pow": Rule(_integer_pow, "homogeneous of the exponent's degree"),
    "pow": Rule(_pow, "homogeneous of the exponent's degree, if that is constant"),
    "square": families.homogeneous(2),
    "sqrt": families.homogeneous(0.5),
    "rsqrt": families.homogeneous(-0.5),
    "cbrt": families.homogeneous(1 / 3),
    **dict.fromkeys(("real", "imag", "conj", "complex"), families.homogeneous(1)),
}
