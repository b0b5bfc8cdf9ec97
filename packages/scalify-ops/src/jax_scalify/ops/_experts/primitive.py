"""The primitive that stands in for JAX's `ragged_dot_general`.

It has that name and the same parameters, so every rule and every analysis takes it for the same
product. Only its lowering differs, which is the first place that knows the device and whether the
program is shared out among several. Its derivatives are this primitive again, so each pass makes
its own choice. Padding exists only inside a kernel, where no function of the user's can see it.
"""

import os
import re
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_scalify.internal import compat
from jax_scalify.typing import Aval, Operand, Params

from .._products.ragged import Ragged
from .groups import Extent, Flattening, Kernel
from .loops import Loops
from .tiles import best_tiles

own_rows_p = Primitive(Ragged.name)

_NUMBERS = "ragged_dot_dimension_numbers"
_DEFAULT = lax.Precision.DEFAULT  # for None, which JAX would replace by the present setting
# With this flag, XLA gives cuDNN the 16-bit ragged dots that do not sum over the rows.
_CUDNN_FLAG = re.compile(r"--xla_gpu_experimental_use_ragged_dot_fusion(=(true|1))?(\s|$)", re.I)
_AMPERE = 8  # the compute capability that it needs


def _as_written(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, **params: Any) -> jax.Array:
    numbers = params.pop(_NUMBERS)
    params["precision"] = params["precision"] or _DEFAULT
    params.pop("reduction_order", None)
    return lax.ragged_dot_general(lhs, rhs, sizes, numbers, **params)


def _result_type(*avals: Aval, **params: Any) -> Aval:
    return jax.make_jaxpr(partial(_as_written, **params))(*avals).out_avals[0]


@partial(jax.jit, static_argnums=0)
def _compiled(params: tuple[tuple[str, Any], ...], *operands: jax.Array) -> jax.Array:
    return own_rows_p.bind(*operands, **dict(params))


def _run_eagerly(*operands: jax.Array, **params: Any) -> jax.Array:
    with jax.disable_jit(False):
        return _compiled(tuple(params.items()), *operands)


# The choice of a kernel.


def _lower(platform: str, ctx: mlir.LoweringRuleContext, *operands: object, **params: Any) -> Any:
    avals, result = _types(ctx)
    flattening = Flattening(params[_NUMBERS], [aval.shape for aval in avals])
    kernel = _kernel(platform, ctx, flattening.extent, params["precision"] or _DEFAULT)
    is_fp8 = avals[1].dtype.itemsize == 1
    pins_layout = platform == "cuda" and is_fp8 and not compat.lowering_of(ctx).is_export

    def multiply(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
        if kernel is None:
            return _as_written(lhs, rhs, sizes, **params)
        if pins_layout and not flattening.extent.sums_rows:
            rhs = _row_major(rhs)
        return flattening.multiply(kernel, lhs, rhs, sizes).reshape(result.shape)

    return mlir.lower_fun(multiply, multiple_results=False)(ctx, *operands)


def _types(ctx: mlir.LoweringRuleContext) -> tuple[list[Aval], Aval]:
    """The types of the operands, and that of the result."""
    return list(ctx.avals_in), ctx.avals_out[0]


def _row_major(weights: jax.Array) -> jax.Array:
    """cuBLASLt wants FP8 weights transposed, and XLA would transpose them while they are wide."""
    return with_layout_constraint(weights, Layout(tuple(range(weights.ndim))))


def _kernel(
    platform: str, ctx: mlir.LoweringRuleContext, extent: Extent, precision: lax.PrecisionLike
) -> Kernel | None:
    """The kernel for a CPU or an NVIDIA GPU, or None if the product is best left to XLA."""
    avals, result = _types(ctx)
    is_static = all(isinstance(length, int) for length in extent)
    if not is_static or not all(aval.size for aval in avals) or _is_partitioned(ctx):
        return None
    if platform == "cpu":
        return Loops(extent, result.dtype, precision)
    itemsize = max(aval.dtype.itemsize for aval in avals[:2])
    if itemsize == 2 and not extent.sums_rows and _has_grouped_gemm(ctx):
        return None
    return best_tiles(extent, result.dtype, precision, itemsize)


def _is_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether XLA may split the operands among devices.

    It splits its own form along any axis, but would gather whole operands for a kernel's slices.
    """
    devices = compat.lowering_of(ctx).devices
    if devices is not None:
        return devices > 1
    mesh = jax.sharding.get_abstract_mesh()
    return any(size > 1 for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)


def _has_grouped_gemm(ctx: mlir.LoweringRuleContext) -> bool:
    if not _CUDNN_FLAG.search(os.environ.get("XLA_FLAGS", "")):
        return False
    backend = compat.lowering_of(ctx).backend
    if backend is None:
        return True
    return all(
        float(getattr(x, "compute_capability", _AMPERE)) >= _AMPERE for x in backend.devices()
    )


# Derivatives and batches.


def _tangent(side: int, tangent: jax.Array, *operands: jax.Array, **params: Any) -> jax.Array:
    factors = list(operands)
    factors[side] = tangent
    return own_rows_p.bind(*factors, **params)


def _transpose(cotangent: Operand, *operands: Operand, **params: Any) -> list[jax.Array | None]:
    gradients: list[jax.Array | None] = [None] * len(operands)
    if isinstance(cotangent, ad.Zero):
        return gradients
    side = int(ad.is_undefined_primal(operands[1]))
    like = operands[side].aval
    other, sizes = operands[1 - side], operands[2]
    shapes = [jnp.shape(other), jnp.shape(sizes), jnp.shape(cotangent)]
    shapes.insert(side, like.shape)
    product = Ragged.of(params, shapes, own_rows_p).gradient(side, like)
    gradient = product.multiply(cotangent, other, sizes, cotangent.dtype, params["precision"])
    gradients[side] = gradient.astype(like.dtype)
    return gradients


def _batch(
    axis: Any, operands: list[jax.Array], axes: list[int | None], **params: Any
) -> tuple[jax.Array, int | None]:
    """The axis of a `vmap` becomes the first batch axis of all three operands."""
    if all(at is None for at in axes):
        return own_rows_p.bind(*operands, **params), None
    lhs, rhs, sizes = (
        batching.bdim_at_front(x, at, axis.size, mesh_axis=axis.explicit_mesh_axis)
        for x, at in zip(operands, axes, strict=True)
    )
    numbers = _with_batch_axis(params)
    (summed, _), (batch, _) = numbers.dot_dimension_numbers
    (ragged,) = numbers.lhs_ragged_dimensions
    sums_rows = ragged in summed
    if sizes.ndim == 2:  # JAX takes sizes for each index of all axes before the ragged one
        row_axes = [i for i in range(lhs.ndim) if i not in (*batch, *summed)]
        if sums_rows:
            row_axes = list(summed)
        leading = [lhs.shape[i] for i in (*batch, *row_axes[: row_axes.index(ragged)])]
        sizes = lax.broadcast_in_dim(sizes, (*leading, sizes.shape[1]), (0, len(leading)))
    y = own_rows_p.bind(lhs, rhs, sizes, **{**params, _NUMBERS: numbers})
    return y, int(sums_rows)  # the experts come before the batch


def _with_batch_axis(params: Params) -> lax.RaggedDotDimensionNumbers:
    def moved(axes: tuple[int, ...]) -> list[int]:
        return [axis + 1 for axis in axes]

    numbers = params[_NUMBERS]
    summed, batch = numbers.dot_dimension_numbers
    dimensions = (
        (moved(summed[0]), moved(summed[1])),
        ([0, *moved(batch[0])], [0, *moved(batch[1])]),
    )
    ragged, grouped = numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    return lax.RaggedDotDimensionNumbers(dimensions, moved(ragged), moved(grouped))


own_rows_p.def_impl(_run_eagerly)
own_rows_p.def_abstract_eval(_result_type)
# TPUs and AMD's GPUs have grouped GEMMs of their own.
mlir.register_lowering(own_rows_p, mlir.lower_fun(_as_written, multiple_results=False))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(own_rows_p, partial(_lower, _platform), platform=_platform)
ad.defjvp(own_rows_p, partial(_tangent, 0), partial(_tangent, 1), None)
ad.primitive_transposes[own_rows_p] = _transpose
batching.fancy_primitive_batchers[own_rows_p] = _batch
