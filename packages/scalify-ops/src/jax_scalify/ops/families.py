"""Families of scale rules, so that a typical rule is one line.

    @jsa.hookimpl
    def scalify_rules():
        return {cube_p: families.homogeneous(3), swap_halves_p: families.scale_preserving()}

The primitive is applied to float32 values where it could overflow, so a family decides the scale of
a result and never its values.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jax_scalify.extend import Op, Rule, float_scale, rebind

from ._scales import largest_scale, power_scale, sum_scale

__all__ = ["bounded", "homogeneous", "linear", "scale_preserving"]


def scale_preserving() -> Rule:
    """For a primitive that picks or moves entries of its float operands: `f(a * x) = a * f(x)`, and nothing grows.

    With one such operand it runs on the narrow data. With several, the result takes the largest scale.
    """

    def apply(op: Op, *operands: Any) -> list[Any]:
        floats = [x for x, var in zip(operands, op.eqn.invars, strict=True) if _is_float(var.aval)]
        x = op.tracked[0]
        on_data = x.packed is not None and x.packed.block_shape is None and x.held.dtype.itemsize > 1
        if len(floats) == 1 and on_data and all(var.aval.dtype == x.dtype for var in op.eqn.outvars):
            results = rebind(op.eqn, [x.held if each is x else each for each in operands])
            scale = float_scale(x.packed)  # type: ignore[arg-type]
            return [x.repacked(y, scale, None, keeps_peak=False, blocks=None, limit=None) for y in results]
        return op.results(op.compute(), expected=largest_scale(op, *floats), masked=any(map(op.is_mask, floats)))

    return Rule(apply, "scale-preserving")


def linear(terms: Callable[..., float] | None = None) -> Rule:
    """For a primitive that is linear in its float operands together.

    Args:
      terms: gives the number of independent entries that add up in one result, from the operands'
        shapes and the equation's parameters: `terms(*shapes, **params)`. The scale grows by its root.
    """

    def apply(op: Op, *operands: Any) -> list[Any]:
        count = 1 if terms is None else terms(*(var.aval.shape for var in op.eqn.invars), **op.params)
        return op.results(op.compute(), expected=sum_scale(op, *operands, terms=count))

    return Rule(apply, "linear")


def homogeneous(degree: float) -> Rule:
    """For a primitive with `f(a * x) = a**degree * f(x)` for positive `a`."""

    def apply(op: Op, *_: Any) -> list[Any]:
        return op.results(op.compute(), expected=power_scale(op, largest_scale(op, *op.tracked), degree))

    return Rule(apply, f"homogeneous of degree {degree:.3g}")


def bounded(bound: float = 1.0) -> Rule:
    """For a primitive whose results are of the order of `bound`, whatever the scale of its operands."""
    if not 0 < bound < math.inf:
        raise ValueError(f"The bound of a primitive's results must be finite and positive, got {bound}.")
    return Rule(lambda op, *_: op.results(op.compute(), expected=op.scale(lambda: bound)), "bounded")


def _is_float(aval: Any) -> bool:
    return bool(jnp.issubdtype(aval.dtype, jnp.floating))
