"""Matmuls and convolutions: narrow operands, float32 accumulation, and mostly a bfloat16 result.

This file chooses a kernel for each product. `factoring` takes the operands' scales out of its sum.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from jax_scalify import ScaledArray, internal
from jax_scalify.extend import Op, Rule, Value
from jax_scalify.internal import (
    BFLOAT16,
    FLOAT32,
    activation,
    assemble,
    exact,
    fills_range,
    kinds,
    rebind,
    result_storage,
    thresholds,
    wide,
)
from jax_scalify.typing import AnyArray, Operand

from .._products.bfloat16 import bfloat16_product, fp8_dot, two_term_dot, weights_dot
from .._products.few_vectors import few_vectors_dot, streamed_side, unless_in_stack
from .._products.float32 import narrow_dot
from .._products.geometry import Dot, Product, product_of
from .._products.stored import decoded_after, in_order, stored_dot, unless_read_once
from . import transposes
from .adapters import OfWeights
from .factoring import (
    Factor,
    apply_scales,
    as_stored,
    as_stored_beside,
    can_factor,
    can_overflow,
    entries,
    has_full_range,
    result_blocks,
    shrunk_data,
    with_headroom,
)

_GEMM_FP8 = {np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)}


def _dot(op: Op, *_: object) -> Operand:
    return _contract(transposes.undone(op))


def _contract(op: Op, *_: object) -> Operand:
    """A sum of K products has the scale `a * b * sqrt(K)`."""
    product = product_of(op.eqn)
    pair = op.operands[:2]
    scales = [internal.scales.factor_scale(op, x) for x in pair]
    expected = op.scale(lambda a, b: a * b * internal.scales.root(_terms(product)), *scales)
    values, is_16_bits = _product(op, product)
    values = _from_stack(op, product, values)
    y = op.result(values, expected=expected, blocks=result_blocks(op, product))
    if _asks_for_precision(op):
        return exact(y)
    if not is_16_bits:
        return y
    if isinstance(y, Value) and _side_of_weights(op, product) is not None:
        y = y.knowing(OfWeights())
    return activation(y, pair)


def _product(op: Op, product: Product) -> tuple[jax.Array, bool]:
    """The values by the cheapest kernel that is exact enough, and whether that is a 16-bit one."""
    pair = op.operands[:2]
    is_held_narrow = all(isinstance(x, Value) and x.held.dtype.itemsize < 4 for x in pair)
    is_float = jnp.issubdtype(op.dtype(), jnp.floating)
    is_narrow = is_float and (op.storage.itemsize < 4 or is_held_narrow)
    has_sum = _terms(product) != 1

    if is_narrow and has_sum and not op.interpreter.is_exact:
        y = _decoding(op, product)
        if y is not None:
            return y, False

    may_round = is_narrow and not _asks_for_precision(op) and has_sum and op.dtype().itemsize <= 4
    if not may_round:
        if is_narrow and is_held_narrow and _are_stored(pair, product):
            return _of_stored(op, product, *pair), False  # This rounds nothing either.
        return op.compute()[0], False

    side = _side_of_weights(op, product)
    if side is not None:
        return _with_weights(op, product, side)
    if op.keeps_plain:
        return _with_plain_activations(op, product), False

    storage = op.storage
    if storage.itemsize >= 4:  # Both operands are then held narrow.
        storage = pair[0].held.dtype
    a, b = (_tracked(x, result_storage(storage)) for x in pair)
    dominant_sides = [side for side, x in enumerate((a, b)) if _dominates(op, product, side, x)]
    has_small_result = entries(op.out_avals[0]) < thresholds.SMALL_ARRAY
    if _are_stored((a, b), product) and (dominant_sides or has_small_result):
        return _of_stored(op, product, a, b), False
    if dominant_sides and op.name == "dot_general":
        return _with_few_vectors(op, product, (a, b), dominant_sides[0]), False
    return _in_16_bits(op, product, a, b), True


def _from_stack(op: Op, product: Product, y: jax.Array) -> jax.Array:
    """The product `y`, which a CPU may compute again from weights of 8 or 16 bits in a stack."""
    if not isinstance(product, Dot) or product.batch[0] or len(product.summed[0]) != 1:
        return y
    for side, weights in enumerate(op.operands):
        if isinstance(weights, Value) and weights.packed is not None:
            is_by_rows = can_factor(weights, product.kept(side))
            layer = weights.facts.get(internal.Layer)
            if layer and is_by_rows and jax.dtypes.itemsize_bits(weights.held.dtype) > 4:
                x = jnp.asarray(wide(op.operands[1 - side]), FLOAT32)
                return unless_in_stack(y, weights.packed, x, product.summed[side][0], layer)
    return y


def _terms(product: Product) -> int:
    """How many products add up in each entry of the result."""
    return product.sizes[2]


def _tracked(x: Operand, storage: np.dtype) -> Value:
    """Any operand as a tracked one. A plain FP16 array is stored data under a scale of 1."""
    if isinstance(x, Value):
        return x
    if jnp.result_type(x) == storage == np.float16:
        return Value.of(assemble(jnp.asarray(x), jnp.ones((), FLOAT32), storage))
    return Value(FLOAT32, storage, unrounded=jnp.asarray(x, FLOAT32))


def _asks_for_precision(op: Op) -> bool:
    is_wide = all(aval.dtype.itemsize >= 4 for aval in op.in_avals[:2])
    return op.interpreter.is_exact or (is_wide and kinds.asks_for_precision(op.params))


def _precision(op: Op) -> lax.PrecisionLike:
    """The precision to hand on. A named algorithm is dropped, since it would fix the dtypes."""
    precision = op.params["precision"]
    if isinstance(precision, tuple):
        return precision
    return None


def _can_factor_both(pair: Sequence[Value], product: Product) -> bool:
    return all(can_factor(x, product.kept(side)) for side, x in enumerate(pair))


def _are_stored(pair: Sequence[Value], product: Product) -> bool:
    """Whether the narrow data of both operands can be multiplied as it is."""
    wider_dtypes = {x.held.dtype for x in pair if x.held.dtype.itemsize > 1}
    dtypes_agree = len(wider_dtypes) <= 1 and all(dtype.itemsize == 2 for dtype in wider_dtypes)
    return dtypes_agree and _can_factor_both(pair, product)


def _dominates(op: Op, product: Product, side: int, x: Value) -> bool:
    """Whether reading the stored operand `x` is the whole cost, so that a cast would not pay."""
    rest = entries(op.in_avals[1 - side], op.out_avals[0])
    return (
        x.held.dtype.itemsize < 4
        and can_factor(x, product.kept(side))
        and entries(x) >= thresholds.DOMINANT * rest > thresholds.SMALL_ARRAY
    )


def _is_fp8_dot(op: Op, a: Value, b: Value) -> bool:
    return op.name == "dot_general" and {a.held.dtype, b.held.dtype} <= _GEMM_FP8


def _decoding(op: Op, product: Product) -> jax.Array | None:
    """Multiply a few vectors by a stored operand without a wide copy of it, or return None.

    That operand is a cache, 4-bit weights, or large weights whose scales vary along the sum.
    """
    is_sharded = op.params.get("out_sharding") is not None
    if op.name != "dot_general" or op.dtype().itemsize > 4 or is_sharded:
        return None
    precision = None
    if _asks_for_precision(op):
        precision = (lax.Precision.HIGHEST, lax.Precision.HIGHEST)
    dimensions = op.params["dimension_numbers"]
    _, (batch, _) = dimensions
    for side, x in enumerate(op.operands):
        if not isinstance(x, Value) or x.packed is None:
            continue
        is_cache = x.held.dtype.itemsize == 1 and bool(batch)
        has_four_bits = jax.dtypes.itemsize_bits(x.held.dtype) == 4
        if is_cache or has_four_bits or not can_factor(x, product.kept(side)):
            vectors = jnp.asarray(wide(op.operands[1 - side]))
            pair: tuple[AnyArray, AnyArray] = in_order(side, x.packed, vectors)
            layer, is_read_twice = x.facts.get(internal.Layer), op.interpreter.has_backward_pass()
            y = few_vectors_dot(*pair, dimensions, precision, layer, is_read_twice)
            if y is not None:
                return y
    return None


def _side_of_weights(op: Op, product: Product) -> int | None:
    """The side of a large operand of 8 bits or fewer, if a 16-bit kernel is to multiply by it."""
    pair = op.operands[:2]
    sides = [side for side, x in enumerate(pair) if _is_large_and_compact(x)]
    if not sides:
        return None
    side = max(sides, key=lambda side: entries(pair[side]))
    other = pair[1 - side]
    if not can_factor(pair[side], product.kept(side)):
        return side
    # Beside other narrow data, there are kernels that keep all the bits of both.
    if isinstance(other, Value):
        is_narrow = other.held.dtype.itemsize < 4
    else:
        is_narrow = other.dtype == np.float16
    if is_narrow:
        return None
    return side


def _is_large_and_compact(x: Operand) -> bool:
    is_compact = isinstance(x, Value) and x.held.dtype.itemsize == 1
    return is_compact and entries(x) >= thresholds.SMALL_ARRAY


def _with_weights(op: Op, product: Product, side: int) -> tuple[jax.Array, bool]:
    """The product with the weights at `side`, and whether a 16-bit kernel wrote it."""
    weights, other = op.operands[side], op.operands[1 - side]
    kept = product.kept(side)
    x = jnp.asarray(wide(other), FLOAT32)
    is_factored = can_factor(weights, kept)
    has_few_rows = is_factored and _meets_few_rows(op, product, side)
    is_plain_float32 = not isinstance(other, Value) and other.dtype == FLOAT32
    is_read_twice = op.interpreter.has_backward_pass() and _ReadAsStored not in weights.facts
    if (is_plain_float32 or op.is_mask(other)) and (is_read_twice or not has_few_rows):
        x = internal.in_16_bits(lambda x: x, x)  # which keeps `finfo(float32).min` finite
    if is_read_twice:
        held, x = decoded_after(weights.require_packed(), x)
        weights = weights.but(packed=held)
    if isinstance(product, Dot) and has_few_rows:
        return _with_few_rows(op, product, side, weights, x), False

    packed, scales = weights.require_packed(), Factor(x)
    if is_factored:
        packed, scales = shrunk_data(weights), as_stored(op, weights, kept, shrunk=True)
    is_wide = _needs_wide_result(op) or op.dtype() == np.float16
    if isinstance(product, Dot):
        y = stored_dot(replace(product, wide_result=is_wide), side, packed, x)
    else:
        operands = [*in_order(side, internal.decode(packed), x), *op.operands[2:]]
        y = bfloat16_product(_Multiply.of(op), *operands, wide_result=is_wide)
    return apply_scales(y, scales, Factor(x)), True


def _meets_few_rows(op: Op, product: Product, side: int) -> bool:
    """Whether reading the stored operand at `side` is most of the cost of a matmul."""
    if not isinstance(product, Dot):
        return False
    weights = op.operands[side]
    rows: Any = jax.ShapeDtypeStruct(product.shapes[1 - side], FLOAT32)
    pair = in_order(side, weights.held, rows)
    is_streamed = streamed_side(*pair, op.params["dimension_numbers"]) == side
    return is_streamed or _dominates(op, product, side, weights)


def _with_few_rows(op: Op, dot: Dot, side: int, weights: Value, x: jax.Array) -> jax.Array:
    """The product of a few rows and weights whose scales can leave the sum."""
    dimensions, precision = op.params["dimension_numbers"], _precision(op)

    def general(_: ScaledArray, x: jax.Array, weights: Factor) -> jax.Array:
        a, b = in_order(side, weights, Factor(*with_headroom(x)))
        y = weights_dot(a.data, b.data, dimensions, precision, dot.out_sharding)
        return apply_scales(y, a, b)

    operands = weights.require_packed(), x, as_stored(op, weights, dot.kept(side))
    return unless_read_once(general, general, replace(dot, wide_result=True), side, *operands)


class _ReadAsStored:
    """The fact that an FP8 kernel read a value, so that the forward pass made no copy of it."""


def _of_stored(op: Op, product: Product, a: Value, b: Value) -> jax.Array:
    """The product of data as it is stored.

    It writes float32, because a sum of FP16 data that fills its range would overflow FP16.
    """
    if can_overflow(a, b.held):
        right = as_stored(op, b, product.kept(1))
        left, right = as_stored_beside(op, a, product.kept(0), right)
    else:
        left = as_stored(op, a, product.kept(0))
        right, left = as_stored_beside(op, b, product.kept(1), left)
    dtype = None
    if not _is_fp8_dot(op, a, b):
        dtype = result_storage(max(a.held.dtype, b.held.dtype, key=lambda dtype: dtype.itemsize))
    are_rounded = _is_rounded(a) and _is_rounded(b) and left.rest is None and right.rest is None
    y = _accumulate(op, left, right, dtype, are_rounded)
    if op.dtype().itemsize > 4:
        return y.astype(op.dtype())
    return y.astype(FLOAT32)


def _is_rounded(x: Value) -> bool:
    """Whether `x` was rounded from float32 under one scale.

    Data and a scale that a user chose may stand for any magnitude.
    """
    packed = x.require_packed()
    has_one_scale = packed.block_shape is None
    is_narrowed = x.dtype.itemsize <= 4 and x.held.dtype.itemsize < 4
    return has_one_scale and is_narrowed and (not x.settled or fills_range(packed))


def _accumulate(
    op: Op, left: Factor, right: Factor, dtype: np.dtype | None, are_rounded: bool = False
) -> jax.Array:
    """The product of two factors in at least float32, with operands of `dtype` if that is given."""
    a, b = left.data, right.data
    precision = _precision(op)
    sum_dtype = FLOAT32
    if dtype is not None and dtype.itemsize > 4:
        sum_dtype = dtype
    if op.name != "dot_general" or sum_dtype != FLOAT32:
        operands = [a.astype(dtype), b.astype(dtype), *op.operands[2:]]
        y = rebind(op.eqn, operands, precision=precision, preferred_element_type=sum_dtype)[0]
        return apply_scales(y, left, right)

    if dtype is not None:
        a, b = _cast_for_dot(a, b, dtype)
    dimensions = op.params["dimension_numbers"]
    out_sharding = op.params.get("out_sharding")
    if are_rounded:
        scales = [x.scale for x in (left, right) if x.scale is not None]
        return narrow_dot(a, b, dimensions, precision, out_sharding, scales=scales)
    return apply_scales(narrow_dot(a, b, dimensions, precision, out_sharding), left, right)


def _cast_for_dot(a: jax.Array, b: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """Cast to `dtype`, except a larger operand of 8 bits, which the kernel widens in pieces."""
    larger = a if entries(a) >= entries(b) else b

    def cast(x: jax.Array) -> jax.Array:
        if x is larger and x.dtype.itemsize == 1 and a is not b:
            return x
        return x.astype(dtype)

    return cast(a), cast(b)


def _with_few_vectors(op: Op, product: Product, pair: tuple[Value, Value], side: int) -> jax.Array:
    """The product of stored weights at `side`, read as they lie, and a few vectors."""
    weights = as_stored(op, pair[side], product.kept(side))
    vectors = Factor(*with_headroom(pair[1 - side].wide()))
    a, b = in_order(side, weights, vectors)
    dimensions = op.params["dimension_numbers"]
    y = weights_dot(a.data, b.data, dimensions, _precision(op), op.params.get("out_sharding"))
    return apply_scales(y, a, b)


def _with_plain_activations(op: Op, product: Product) -> jax.Array:
    """The product of tracked weights and plain activations, in the dtype that the program gives."""
    side = 0 if isinstance(op.operands[0], Value) else 1
    weights = op.operands[side]
    activations = op.operands[1 - side]
    kept = product.kept(side)
    if weights.packed is None and entries(weights) >= thresholds.SMALL_ARRAY:
        operands = [jnp.asarray(wide(x)) for x in op.operands]
        y = bfloat16_product(_Multiply.of(op), *operands, wide_result=_needs_wide_result(op))
        return y.astype(op.dtype())
    if weights.packed is None or not can_factor(weights, kept):
        return op.compute()[0].astype(op.dtype())
    plain = Factor(jnp.asarray(activations))
    are_dominant = entries(weights) >= thresholds.DOMINANT * entries(activations, op.out_avals[0])
    in_16_bits = activations.dtype == BFLOAT16 and not are_dominant
    if in_16_bits:
        stored = as_stored(op, weights, kept, shrunk=can_overflow(weights, plain.data))
    else:
        stored, plain = as_stored_beside(op, weights, kept, plain)
    a, b = in_order(side, stored, plain)
    if in_16_bits:
        y = bfloat16_product(_Multiply.of(op), a.data, b.data, *op.operands[2:])
        return apply_scales(y, a, b).astype(op.dtype())
    return _accumulate(op, a, b, activations.dtype).astype(op.dtype())


def _in_16_bits(op: Op, product: Product, a: Value, b: Value) -> jax.Array:
    """The product by a kernel that writes bfloat16.

    A scale that is taken out of the sum is applied by the reader of the result.
    """
    left, right = _factors_for_16_bits(op, product, (a, b))
    if _is_fp8_dot(op, a, b) and _can_factor_both((a, b), product):
        dimensions = op.params["dimension_numbers"]
        out_sharding = op.params.get("out_sharding")
        a.facts[_ReadAsStored] = b.facts[_ReadAsStored] = _ReadAsStored()
        y = fp8_dot(left.data, right.data, dimensions, _precision(op), out_sharding)
    elif _is_small_dot(op, product):
        y = two_term_dot(left.data, right.data, op.params["dimension_numbers"])
    else:
        operands = [left.data, right.data, *op.operands[2:]]
        y = bfloat16_product(_Multiply.of(op), *operands, wide_result=_needs_wide_result(op))
    return apply_scales(y, left, right)


def _factors_for_16_bits(op: Op, product: Product, pair: tuple[Value, Value]) -> list[Factor]:
    """Give each operand as its stored data where a 16-bit kernel can read that, else as values."""
    reads_data = [_keeps_scale_out(x, product.kept(side)) for side, x in enumerate(pair)]
    are_bounded = all(reads_data) and not any(has_full_range(x.held.dtype) for x in pair)
    factors = []
    for side, x in enumerate(pair):
        if reads_data[side]:
            shrunk = not are_bounded and not has_full_range(x.held.dtype)
            factors.append(as_stored(op, x, product.kept(side), shrunk))
        elif op.is_mask(op.operands[side]) and x.packed is None:
            factors.append(Factor(x.narrow(BFLOAT16).data))
        else:
            factors.append(Factor(x.wide()))
    return factors


def _keeps_scale_out(x: Value, kept: dict[int, int]) -> bool:
    """Whether a 16-bit kernel reads the data of `x`.

    Quantized FP16 weights need a cast, which applies their scale on the way.
    """
    if x.packed is None:
        return False
    is_quantized = x.held.dtype.itemsize > 1 and x.packed.dtype != x.held.dtype
    return can_factor(x, kept) and not is_quantized


def _is_small_dot(op: Op, product: Product) -> bool:
    """Whether a matmul costs no more than its kernel's launch, so that more bits are free."""
    avals = [*op.in_avals, *op.out_avals]
    is_small = all(entries(aval) < thresholds.SMALL_ARRAY for aval in avals)
    is_sharded = any(aval.sharding.mesh.explicit_axes for aval in avals)
    return (
        op.name == "dot_general" and _terms(product) not in (0, 1) and is_small and not is_sharded
    )


def _needs_wide_result(op: Op) -> bool:
    """Whether the program asks for a result wider than its operands, or the result is tiny."""
    operand_bytes = max(aval.dtype.itemsize for aval in op.in_avals[:2])
    asks_for_more = op.dtype().itemsize > max(2, operand_bytes)
    return asks_for_more or entries(op.out_avals[0]) < thresholds.TINY_RESULT


@dataclass(frozen=True)
class _Multiply:
    """The primitive of an operation, for operands of any dtype."""

    primitive: Primitive
    params: tuple[tuple[str, Any], ...]

    @staticmethod
    def of(op: Op) -> "_Multiply":
        params = op.params | {"precision": _precision(op)}
        return _Multiply(op.eqn.primitive, tuple(params.items()))

    def __call__(self, *operands: jax.Array, dtype: np.dtype) -> jax.Array:
        return self.primitive.bind(*operands, **dict(self.params, preferred_element_type=dtype))


_DESCRIPTION = "`a * b * sqrt(K)`; narrow operands, and a bfloat16 result on a GPU"
RULES = {
    "dot_general": Rule(_dot, _DESCRIPTION, takes_levels=True),
    "conv_general_dilated": Rule(_contract, _DESCRIPTION),
    "ragged_dot_general": Rule(_contract, _DESCRIPTION),
}
