"""Weights that are stored in 8 bits or fewer are multiplied as they are, and never rounded again.

While `scalify` traces a function, nobody knows how a weight is stored. So the product is traced
with a rounded weight, and a primitive after it lets the interpreter take the stored one instead.
The unused form is dead code.
"""

from collections.abc import Callable
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_scalify import ScaledArray, extend, internal
from jax_scalify.fp8._formats.names import is_fp8
from jax_scalify.fp8._formats.rounding import E8M0
from jax_scalify.fp8._formats.storage import data_of
from jax_scalify.fp8._matmul.current import Stored, is_constant_along_sum
from jax_scalify.fp8._matmul.derivatives import BatchAxis, batch_in_front
from jax_scalify.fp8._matmul.experts import PerExpert
from jax_scalify.fp8._matmul.operand_format import Place
from jax_scalify.internal import blocks as geometry
from jax_scalify.ops.internal import Dot, Ragged, decoded_after
from jax_scalify.typing import Function, Operand, PyTree


def is_compact(x: object) -> TypeGuard[ScaledArray]:
    """Whether `x` is a ScaledArray whose data has 8 bits or fewer."""
    return isinstance(x, ScaledArray) and data_of(x).dtype.itemsize == 1


def as_operand(x: ScaledArray, place: Place) -> Stored | PerExpert | ScaledArray:
    """A stored weight in the form for the fastest kernel.

    That is FP8 data whose scales come after the sum, if the weight has such.
    """
    product, side, sizes = place
    data = data_of(x)
    # An E8M0 scale may be 2^-127, which is no float32 factor.
    if not is_fp8(data.dtype) or x.scale.dtype == E8M0:
        return x
    scale = geometry.spread(internal.float_scale(x).astype(jnp.float32), x.block_shape, x.shape)
    if scale.size == 1:
        return Stored(data, scale.reshape(()))
    if isinstance(product, Dot) and is_constant_along_sum(scale, product, side):
        return Stored(data, scale)
    if isinstance(product, Ragged):
        is_by_expert = scale.shape == product.experts(side, *sizes).shape
        if is_by_expert and product.has_padding:
            return PerExpert(data, jnp.append(scale, np.float32(1)))
    return x


def unless_stored(
    y: jax.Array,
    weight: jax.Array,
    exact_in: np.dtype | None,
    multiply: Callable[..., jax.Array],
    others: PyTree,
) -> jax.Array:
    """`y`, or `multiply(stored, others)` if `scalify` holds the `weight` in 8 bits or fewer.

    Args:
        y: The product with the weight as the recipe rounds it.
        weight: The weight as the traced function sees it.
        exact_in: The FP8 dtype that the recipe casts the weight to, if it does. That cast changes
            nothing in a weight that `quantize` stored in this dtype under one scale.
        multiply: Gives the product from a ScaledArray or an array, and `others`.
        others: The arrays that it needs beside the weight.
    """
    leaves, structure = jax.tree.flatten(others)

    def again(stored: ScaledArray | jax.Array, *leaves: jax.Array) -> jax.Array:
        return multiply(stored, jax.tree.unflatten(structure, leaves))

    return _unless_stored_p.bind(y, weight, *leaves, again=again, exact_in=exact_in)


def _rule(op: extend.Op, y: Operand, weight: Operand, *others: Operand) -> Operand:
    if not isinstance(weight, extend.Value):
        return y
    stored = weight.packed
    if not is_compact(stored):
        return y
    has_recipes_format = weight.held.dtype == op.params["exact_in"] and stored.block_shape is None
    if has_recipes_format and internal.fills_range(stored):
        return y
    data, *rest = map(_plain, others)
    if op.interpreter.has_backward_pass():
        stored, data = decoded_after(stored, data)
    return op.params["again"](stored, data, *rest).astype(op.dtype())


def _plain(x: Operand) -> jax.Array:
    """A part of the other operand. It can be tracked only if the recipe leaves it wide."""
    if isinstance(x, extend.Value):
        return x.wide()
    return jnp.asarray(x)


def _batch(
    axis: BatchAxis,
    operands: list[jax.Array],
    axes: list[int | None],
    *,
    again: Function,
    exact_in: np.dtype | None,
) -> tuple[jax.Array, int | None]:
    if all(at is None for at in axes):
        return _unless_stored_p.bind(*operands, again=again, exact_in=exact_in), None
    y, weight, *others = operands
    y_axis, weight_axis, *other_axes = axes
    y = batch_in_front(axis, y, y_axis)
    if weight_axis is not None:
        weight = jnp.moveaxis(weight, weight_axis, 0)

    def mapped(stored: ScaledArray, *others: jax.Array) -> jax.Array:
        if weight_axis is None:
            return jax.vmap(again, (None, *other_axes), axis_size=axis.size)(stored, *others)
        return jax.vmap(again, (0, *other_axes))(_with_a_scale_for_each(stored), *others)

    return _unless_stored_p.bind(y, weight, *others, again=mapped, exact_in=exact_in), 0


def _with_a_scale_for_each(x: ScaledArray) -> ScaledArray:
    """`x` with scales that `vmap` can map over, as it does over the first axis of the data."""
    blocks = x.block_shape or (-1,) * x.ndim
    scale = internal.float_scale(x).reshape(geometry.grid(blocks, x.shape))
    rows_per_block = x.shape[0] if blocks[0] < 0 else blocks[0]
    scale = jnp.repeat(scale, rows_per_block, 0)[: x.shape[0]]
    return internal.assemble(data_of(x), scale, x.dtype, (1, *blocks[1:]), levels=x.levels)


def _jvp(
    primals: list[jax.Array], tangents: list[Operand], **params: Any
) -> tuple[jax.Array, Operand]:
    return _unless_stored_p.bind(*primals, **params), tangents[0]


_unless_stored_p = Primitive("fp8_unless_stored")
_unless_stored_p.def_impl(lambda y, *_, **__: y)
_unless_stored_p.def_abstract_eval(lambda y, *_, **__: y)
mlir.register_lowering(_unless_stored_p, lambda _, y, *__, **___: [y])
batching.fancy_primitive_batchers[_unless_stored_p] = _batch
ad.primitive_jvps[_unless_stored_p] = _jvp

RULES = {
    _unless_stored_p: extend.Rule(
        _rule, "multiplies by a narrow weight as it is stored", takes_levels=True, role="product"
    )
}
