"""A matmul with FP8 operands in both passes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_scalify import ScaledArray, extend
from jax_scalify.fp8._formats import is_fp8
from jax_scalify.fp8._recipe import Recipe, find_recipe
from jax_scalify.fp8._scaling import Quantized, apply_scales, quantize_current

Operand = jax.Array | ScaledArray
AxesPair = tuple[tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True)
class _Plan:
    """All that is static about one matmul. Pairs are (lhs, rhs)."""

    contracting: AxesPair
    batch: AxesPair
    recipe: Recipe
    lhs_is_gradient: bool
    operand_dtypes: tuple[np.dtype, np.dtype]
    dtype: np.dtype
    out_sharding: Any


def dot_general(
    lhs: ArrayLike | ScaledArray,
    rhs: ArrayLike | ScaledArray,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    recipe: Recipe | str = "current",
) -> jax.Array:
    """`jax.lax.dot_general` with FP8 operands and float32 accumulation, forward and backward.

    Each operand is measured, scaled and cast, unless it is in FP8 already. The backward pass keeps only those FP8
    operands, and returns gradients in their primals' dtypes. Integer and complex matmuls are left as they are.

    Args:
        lhs: An array or a ScaledArray.
        rhs: An array or a ScaledArray.
        dimension_numbers: `((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch))`.
        precision: Applies only to a matmul that is left as it is; otherwise the recipe sets the precision.
        preferred_element_type: The result's dtype. By default it is the wider operand's, or float32 where that
            would be FP8, or the float16 of a ScaledArray, whose values need not fit it.
        out_sharding: The result's sharding, on a mesh with explicit axes.
        recipe: A `Recipe`, or the name of one.
    """
    recipe = find_recipe(recipe)
    a, b = (x if isinstance(x, ScaledArray) else jnp.asarray(x) for x in (lhs, rhs))
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (a, b)):
        return lax.dot_general(
            _values(a), _values(b), dimension_numbers, precision, preferred_element_type, out_sharding=out_sharding
        )
    return matmul(a, b, dimension_numbers, preferred_element_type, out_sharding, recipe)


def matmul(
    lhs: Operand,
    rhs: Operand,
    dimension_numbers: lax.DotDimensionNumbers,
    preferred_element_type: DTypeLike | None,
    out_sharding: Any,
    recipe: Recipe,
    *,
    lhs_is_gradient: bool = False,
) -> jax.Array:
    """`dot_general` of float operands. `lhs_is_gradient` is for a matmul of a backward pass that is already traced."""
    stored = _stored_fp8(lhs), _stored_fp8(rhs)
    a, b = _vary_together(_values(lhs), _values(rhs))
    contracting, batch = ((_axes(left), _axes(right)) for left, right in dimension_numbers)
    # JAX's own checks of the shapes, and its choice of dtype.
    dtype = jax.eval_shape(
        lambda x, y: lax.dot_general(x, y, (contracting, batch), preferred_element_type=preferred_element_type),
        *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (a, b)),
    ).dtype
    if preferred_element_type is None and is_fp8(dtype):
        dtype = np.dtype(np.float32)
    plan = _Plan(contracting, batch, recipe, lhs_is_gradient, (a.dtype, b.dtype), dtype, out_sharding)
    return _matmul(plan, (a, b), stored)


def _axes(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(int(axis) for axis in np.atleast_1d(axes))


def _values(x: Operand) -> jax.Array:
    if not isinstance(x, ScaledArray):
        return x
    values = extend.unscaled(x)
    return values.astype(x.dtype) if x.dtype == jnp.bfloat16 else values


def _stored_fp8(x: Operand) -> Quantized | None:
    """The operand as it is, if it is FP8 under one scale."""
    if extend.inside_scalify():
        return None  # It may have a scale that is not seen here. `_forward` measures it, and keeps its format.
    data, scale = (x.data, extend.float_scale(x)) if isinstance(x, ScaledArray) else (x, np.float32(1))
    if not is_fp8(data.dtype) or scale.size != 1:
        return None
    return lax.stop_gradient(Quantized(data, jnp.asarray(scale, jnp.float32).reshape(())))


def _vary_together(*operands: jax.Array) -> list[jax.Array]:
    """Under `shard_map`, mark both operands as varying, so that a replicated one has its gradient summed."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    missing = [tuple(sorted(frozenset().union(*varying) - axes, key=str)) for axes in varying]
    return [lax.pcast(x, axes, to="varying") if axes else x for x, axes in zip(operands, missing, strict=True)]


def _forward(
    plan: _Plan, operands: tuple[jax.Array, jax.Array], stored: tuple[Quantized | None, Quantized | None]
) -> tuple[jax.Array, tuple[Quantized, Quantized]]:
    formats = plan.recipe.backward if plan.lhs_is_gradient else plan.recipe.forward, plan.recipe.forward
    lhs, rhs = (
        ready or quantize_current(extend.unscaled(x), np.dtype(x.dtype if is_fp8(x.dtype) else dtype))
        for x, ready, dtype in zip(operands, stored, formats, strict=True)
    )
    result = _gemm(lhs, rhs, (plan.contracting, plan.batch), plan.out_sharding, backward=plan.lhs_is_gradient)
    return extend.scaled_like(result, *operands, dtype=plan.dtype), (lhs, rhs)


def _backward(plan: _Plan, residuals: tuple[Quantized, Quantized], cotangent: jax.Array) -> tuple[Any, None]:
    gradient = quantize_current(extend.unscaled(cotangent), np.dtype(plan.recipe.backward))
    gradients = tuple(
        extend.scaled_like(_operand_gradient(plan, residuals, gradient, side), cotangent, dtype=dtype)
        for side, dtype in enumerate(plan.operand_dtypes)
    )
    return gradients, None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(plan: _Plan, operands: Any, stored: Any) -> jax.Array:
    return _forward(plan, operands, stored)[0]


_matmul.defvjp(_forward, _backward)


def _operand_gradient(plan: _Plan, operands: tuple[Quantized, Quantized], gradient: Quantized, side: int) -> jax.Array:
    """The gradient of operand `side`: the result's gradient, contracted with the other operand's free axes."""
    other = 1 - side
    free = [
        [axis for axis in range(x.data.ndim) if axis not in contracting + batch]
        for x, contracting, batch in zip(operands, plan.contracting, plan.batch, strict=True)
    ]
    # A result's axes are the batch axes, then lhs's free axes, then rhs's.
    batch_rank = len(plan.batch[side])
    start = batch_rank + (len(free[0]) if other == 1 else 0)
    dimensions = (range(start, start + len(free[other])), free[other]), (range(batch_rank), plan.batch[other])
    contracted = [mine for _, mine in sorted(zip(plan.contracting[other], plan.contracting[side], strict=True))]
    axes = [*plan.batch[side], *free[side], *contracted]

    sharding = jax.typeof(operands[side].data).sharding
    out_sharding = None
    if sharding.mesh.explicit_axes:
        out_sharding = sharding.update(spec=jax.P(*(sharding.spec[axis] for axis in axes)))
    product = _gemm(gradient, operands[other], dimensions, out_sharding, backward=True)
    return jnp.transpose(product, np.argsort(axes).tolist())


def _gemm(lhs: Quantized, rhs: Quantized, dimensions: Any, out_sharding: Any, *, backward: bool) -> jax.Array:
    """A direct FP8 dot with a wide result, then a scalar scale: the pattern for which XLA picks the GPU's FP8 GEMM."""
    # DEFAULT lets the GPU accumulate fast, which is accurate enough only for the forward pass.
    precision = lax.Precision.HIGHEST if backward else lax.Precision.DEFAULT
    product = lax.dot_general(lhs.data, rhs.data, dimensions, precision, jnp.float32, out_sharding=out_sharding)
    return apply_scales(product, lhs.scale, rhs.scale)
