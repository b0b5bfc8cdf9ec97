"""Products whose scales vary along the sum.

A B200 has a block-scaled GEMM for them. Elsewhere the operands are decoded for a bfloat16 one.
Data of 8 bits or fewer under a power of two is exact in bfloat16. So is NVFP4's, if its outer scale
comes afterwards.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jax_scalify import ScaledArray, internal
from jax_scalify.fp8._formats.rounding import E2M1, E4M3, E5M2, E8M0
from jax_scalify.fp8._formats.storage import data_of
from jax_scalify.fp8._matmul.current import Quantized
from jax_scalify.fp8._matmul.gathering import gathered_narrow
from jax_scalify.internal import BFLOAT16, FLOAT32
from jax_scalify.ops.internal import (
    Dot,
    Product,
    bfloat16_product,
    has_few_rows,
    scaled_product,
    unless_read_once,
)

_NATIVE_PAIRS = {(E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3), (E2M1, E2M1)}
# The dtype of the scales that the native kernel takes, by the length of their blocks.
_MX_BLOCK, _NVFP4_BLOCK = 32, 16
_NATIVE_SCALES = {_MX_BLOCK: E8M0, _NVFP4_BLOCK: E4M3}
_BLACKWELL = 10  # the major compute capability
_TILE = 128  # the native kernel's unit of M, N and K
# The least part of an outer scale that moves into the inner ones.
_SMALLEST_SHIFT = 2.0**-64

_Factor = Quantized | ScaledArray | jax.Array


def block_product(
    product: Product,
    powers_of_two: bool,
    weight: int | None,
    lhs: _Factor,
    rhs: _Factor,
    *sizes: jax.Array,
) -> jax.Array:
    """The product in float32.

    Args:
        product: Its geometry.
        powers_of_two: Whether all scales are powers of two, whatever their dtype.
        weight: The side of the weight, if there is one.
        lhs: The left operand.
        rhs: The right operand.
        sizes: The group sizes of a ragged product.
    """
    a, lhs_outer = _without_outer(lhs)
    b, rhs_outer = _without_outer(rhs)
    if lhs_outer is not None and rhs_outer is None:
        a, lhs_outer = _no_larger_than_its_values(a, lhs_outer)
    elif rhs_outer is not None and lhs_outer is None:
        b, rhs_outer = _no_larger_than_its_values(b, rhs_outer)

    if _may_exceed_bfloat16(lhs) or _may_exceed_bfloat16(rhs):
        in_float32 = partial(product.multiply, dtype=FLOAT32)
        y = in_float32(internal.decode(a), internal.decode(b), *sizes)
    else:
        with internal.unobserved():
            y = _product(product, a, b, powers_of_two, weight, sizes)
        y = internal.note_result(product.name, y, data_of(a), data_of(b))
    if lhs_outer is None and rhs_outer is None:
        return y
    with internal.unobserved():
        return scaled_product(y, _or_one(lhs_outer), _or_one(rhs_outer))


def _may_exceed_bfloat16(x: _Factor) -> bool:
    """Whether `x` is in a third party's format with more than 8 bits."""
    return isinstance(x, ScaledArray) and data_of(x).dtype.itemsize > 1


def _without_outer(x: _Factor) -> tuple[ScaledArray, jax.Array | None]:
    """`x` over the scale that all its entries share, and that scale if it has one."""
    one = jnp.ones((), FLOAT32)
    if isinstance(x, Quantized):
        if not x.scale.ndim:
            return internal.assemble(x.data, one, FLOAT32), x.scale
        rows = tuple(-1 if n == 1 else 1 for n in x.scale.shape)
        return internal.assemble(x.data, x.scale, FLOAT32, rows), None
    if not isinstance(x, ScaledArray):
        if x.dtype.itemsize > 1:
            x = internal.unscaled(x, for_product=True)
        return internal.assemble(x, one, FLOAT32), None
    if x.levels is not None or x.scale.dtype == E8M0:
        return x, None
    if x.block_shape is None:
        outer = internal.float_scale(x)
        return internal.assemble(data_of(x), one, FLOAT32), outer
    if isinstance(x.scale, ScaledArray) and x.scale.block_shape is None:
        inner = internal.assemble(data_of(x), data_of(x.scale), FLOAT32, x.block_shape)
        return inner, internal.float_scale(x.scale)
    return x, None


def _no_larger_than_its_values(x: ScaledArray, outer: jax.Array) -> tuple[ScaledArray, jax.Array]:
    """`x` with the exponent of a small outer scale, and the rest of that scale.

    Its data alone could overflow beside a mask.
    """
    with internal.unobserved():
        shift = internal.pow2_round(jnp.clip(outer, _SMALLEST_SHIFT, 1))
        inner = internal.float_scale(x) * shift
        shifted = internal.assemble(data_of(x), inner, FLOAT32, x.block_shape)
        return shifted, outer * internal.pow2_reciprocal(shift)


def _or_one(scale: jax.Array | None) -> jax.Array:
    if scale is None:
        return jnp.ones((), FLOAT32)
    return scale


@partial(jax.jit, static_argnums=(0, 3, 4), inline=True)
def _product(
    product: Product,
    a: ScaledArray,
    b: ScaledArray,
    powers_of_two: bool,
    weight: int | None,
    sizes: tuple[jax.Array, ...],
) -> jax.Array:
    leaves, structure = jax.tree.flatten((a, b, *sizes))
    length = _native_block(product, a, b, powers_of_two)
    decoded_side = weight if length is None else None
    if (
        isinstance(product, Dot)
        and decoded_side is not None
        and has_few_rows(product, decoded_side)
    ):
        return _with_few_rows(product, decoded_side, (a, b))

    def multiplied(a: ScaledArray, b: ScaledArray, *sizes: jax.Array) -> jax.Array:
        values = internal.decode(a), internal.decode(b), *sizes
        return bfloat16_product(product.multiply, *values, wide_result=product.wide_result)

    def decoded(*leaves: jax.Array) -> jax.Array:
        return multiplied(*jax.tree.unflatten(structure, leaves))

    def on_cuda(capability: float, *leaves: jax.Array) -> jax.Array:
        if isinstance(product, Dot) and length is not None and int(capability) == _BLACKWELL:
            return _native(product, length, *jax.tree.unflatten(structure, leaves))
        return decoded(*leaves)

    def on_many(*leaves: jax.Array) -> jax.Array:
        # XLA cannot partition the native GEMM.
        if weight is None or jax.typeof(leaves[0]).sharding.mesh.explicit_axes:
            return decoded(*leaves)
        return gathered_narrow(multiplied, list(jax.tree.unflatten(structure, leaves)), weight)

    return internal.by_device(decoded, decoded, *leaves, on_cuda=on_cuda, on_many=on_many)


def _with_few_rows(dot: Dot, weight: int, pair: tuple[ScaledArray, ScaledArray]) -> jax.Array:
    """The product, for which a GPU writes no decoded copy of the operand at `weight`."""

    def general(weights: ScaledArray, x: jax.Array) -> jax.Array:
        values = [x]
        values.insert(weight, internal.decode(weights))
        return bfloat16_product(dot.multiply, *values, wide_result=dot.wide_result)

    rows = internal.decode(pair[1 - weight])
    return unless_read_once(general, general, dot, weight, pair[weight], rows)


def _native_block(
    product: Product, a: ScaledArray, b: ScaledArray, powers_of_two: bool
) -> int | None:
    """The length of the blocks in which the native GEMM can take the operands, if it can."""
    if (
        not internal.compat.HAS_SCALED_DOT
        or not isinstance(product, Dot)
        or not _fills_tiles(product)
    ):
        return None
    if (data_of(a).dtype, data_of(b).dtype) not in _NATIVE_PAIRS:
        return None
    # XLA's partitioner does not know the native GEMM, and fails on it even inside `shard_map`.
    mesh = jax.typeof(data_of(a)).sharding.mesh
    if mesh.explicit_axes or mesh.manual_axes:
        return None
    if isinstance(a.scale, ScaledArray) or isinstance(b.scale, ScaledArray):
        return None
    scale_dtypes = {a.scale.dtype, b.scale.dtype}
    if powers_of_two or scale_dtypes == {E8M0}:
        length = _MX_BLOCK
    elif scale_dtypes == {E4M3} and data_of(a).dtype == E2M1:
        length = _NVFP4_BLOCK
    else:
        return None
    if _has_whole_blocks(a, product, 0, length) and _has_whole_blocks(b, product, 1, length):
        return length
    return None


def _fills_tiles(dot: Dot) -> bool:
    """Whether a matmul is a single one whose M, N and K are whole tiles of the native kernel."""
    are_whole = all(isinstance(n, int) and n > 0 and n % _TILE == 0 for n in dot.sizes)
    return are_whole and not dot.batch[0]


def _has_whole_blocks(x: ScaledArray, dot: Dot, side: int, length: int) -> bool:
    """Whether the blocks of an operand fill its summed axis, and are multiples of `length`."""
    axis = dot.block_axis(side)
    if x.block_shape is None or axis is None:
        return False
    own = x.block_shape[axis]
    if own < 0:
        own = x.shape[axis]
    return own % length == 0 and x.shape[axis] % own == 0


def _native(dot: Dot, length: int, a: ScaledArray, b: ScaledArray) -> jax.Array:
    lhs, lhs_scale = _as_matrices(a, dot, 0, length)
    rhs, rhs_scale = _as_matrices(b, dot, 1, length)
    y = lax.scaled_dot(
        lhs,
        rhs,
        lhs_scale=lhs_scale,
        rhs_scale=rhs_scale,
        dimension_numbers=(((1,), (1,)), ((), ())),
        preferred_element_type=FLOAT32 if dot.wide_result else BFLOAT16,
    )
    shape = [a.shape[axis] for axis in dot.free(0)] + [b.shape[axis] for axis in dot.free(1)]
    return y.astype(FLOAT32).reshape(shape)


def _as_matrices(x: ScaledArray, dot: Dot, side: int, length: int) -> tuple[jax.Array, jax.Array]:
    """An operand's data and scales as XLA takes them.

    That is with one summed axis, which comes last, and one scale for every `length` entries of it.
    """
    along = dot.block_axis(side)
    summed = sorted(dot.summed[side], key=lambda axis: axis == along)
    order = [*dot.free(side), *summed]
    grid = internal.blocks.grid(x.block_shape, x.shape)
    scale = data_of(x.scale).reshape(grid).astype(_NATIVE_SCALES[length])
    for axis, wanted in enumerate(x.shape):
        if axis == along:
            wanted //= length
        scale = jnp.repeat(scale, wanted // grid[axis], axis)
    rows = dot.sizes[side]
    return data_of(x).transpose(order).reshape(rows, -1), scale.transpose(order).reshape(rows, -1)
