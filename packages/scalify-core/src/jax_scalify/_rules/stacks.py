"""The arrays that a scan slices and stacks. Narrow ones stay narrow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _blocks
from .._array import ScaledArray, assemble, is_scaled, with_leaves
from .._blocks import Blocks
from .._dtypes import FLOAT32, is_float
from .._interpreter.activations import (
    activation,
    bearing,
    distance_of,
    exact,
    from_minus_one,
    gate_at,
    is_activation,
    is_large,
)
from .._interpreter.borders import Twins, in_bfloat16, needs_twins
from .._interpreter.op import Interpreting
from .._interpreter.outgrown import in_float32
from .._interpreter.precision import is_saved_for_backward
from .._interpreter.value import Value, is_compact
from .._jaxpr.dataflow import Node
from .._probes import observing
from .._storage.layers import Layer
from .._storage.narrowing import float_scale
from ..typing import AnyArray, Operand, PyTree

_LARGE_STACK = 2**16  # entries
Slicing = tuple[PyTree, Callable[[PyTree], PyTree]]
"""What to scan over, and how to read one step's slice of that."""


def sliced(x: Operand) -> Slicing:
    """How a scan is to run over the first axis of `x`."""
    if not isinstance(x, Value):
        return x, lambda row: row
    if x.may_outgrow:
        return sliced(in_float32(x))
    distance = distance_of(x)
    if distance is not None:
        scanned, read_distance = sliced(distance)
        return scanned, lambda row: gate_at(read_distance(row))
    if is_activation(x):
        scanned, read_row = sliced(exact(x))
        if x.packed is not None:
            return scanned, lambda row: activation(read_row(row))
        return Twins.of(x), lambda row: activation(read_row(row.read()))
    blocks = None
    if x.blocks and x.blocks[1:]:
        blocks = x.blocks[1:]

    def read_unrounded(row: jax.Array) -> Value:
        return Value(
            x.dtype, x.storage, unrounded=row, blocks=blocks, expected=x.expected, masked=x.masked
        )

    if x.packed is None:
        return x.unrounded, read_unrounded
    scanned, read_packed = _sliced_packed(x.packed)

    def read(row: PyTree) -> Value:
        one = read_packed(row)
        own = one.block_shape if is_compact(x) else blocks
        value = Value.of(one, x.storage)
        value = value.but(dtype=x.dtype, blocks=own, masked=x.masked, settled=x.settled)
        if _is_indexed(x.held):
            return value.knowing(Layer(one._data, x.held, row[0]))
        return value

    return scanned, read


def _sliced_packed(x: ScaledArray) -> Slicing:
    blocks = x.block_shape
    scale: AnyArray = x.scale
    inner = None
    if blocks and any(b > 0 for b in blocks[1:]):
        inner = blocks[1:]
    data, read_data = _sliced_array(x._data)
    scales, read_scale = _sliced_scale(x, scale, inner)

    def read(row: PyTree) -> ScaledArray:
        return assemble(read_data(row[0]), read_scale(row[1]), x.dtype, inner, levels=x._levels)

    return (data, scales), read


def _sliced_scale(x: ScaledArray, scale: AnyArray, inner: Blocks) -> Slicing:
    """The `scale` of `x`, for rows that have the blocks `inner`."""
    blocks = x.block_shape
    if blocks is None:
        return None, lambda _: scale
    if is_scaled(scale) and blocks[0] == 1 and inner and scale.ndim == x.ndim:
        return _sliced_packed(scale)
    scales = float_scale(x) if is_scaled(scale) else scale
    scales = scales.reshape(scales.shape[:1] + _blocks.grid(inner, x.shape[1:]))
    if blocks[0] == 1:
        return _sliced_array(scales)
    rows_per_block = blocks[0] if blocks[0] > 0 else x.shape[0]
    return _sliced_array(scales[jnp.arange(x.shape[0]) // rows_per_block])


def _sliced_array(x: jax.Array) -> Slicing:
    """A large narrow stack is read by index, so that a CPU need not widen it whole or copy it."""
    if not _is_indexed(x):
        return x, lambda row: row
    return jnp.arange(x.shape[0]), lambda at: Layer.of(x, at).data


def _is_indexed(x: jax.Array) -> bool:
    return x.dtype.itemsize <= 2 and _blocks.count(x.size) >= _LARGE_STACK


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Bytes:
    """FP8 data as integers. To write one row into a stack of FP8, a CPU would convert it all."""

    bits: jax.Array
    dtype: np.dtype = field(metadata={"static": True})


def _is_cache(y: Operand) -> bool:
    return is_compact(y) and y.dtype.itemsize > 1


def step_output(interpreter: Interpreting, y: Operand, stack: Node) -> Operand:
    """A step's output as it goes into `stack`.

    What only the backward pass reads takes 16 bits on a CPU too.
    """
    if is_large(y) and y.held.dtype == FLOAT32 and interpreter.is_gelu_gate(stack):
        return gate_at(in_bfloat16(bearing(from_minus_one(y), True)))
    if isinstance(y, Value) and y.may_outgrow:
        y = in_float32(y)
    bears_rounding = interpreter.bears_rounding(stack)
    y = bearing(y, bears_rounding)
    if is_saved_for_backward(stack) and bears_rounding and is_activation(y):
        return in_bfloat16(y)
    return y


def held(y: Operand) -> PyTree:
    """The arrays that a scan stacks for a step's output `y`."""
    if not isinstance(y, Value):
        return y
    distance = distance_of(y)
    if distance is not None:
        return held(distance)
    if needs_twins(y):
        return Twins.of(y)
    if y.packed is None:
        return y.wide()
    dtype = y.held.dtype
    is_fp8 = is_float(dtype) and jnp.finfo(dtype).bits == 8
    if _is_cache(y) and is_fp8 and not observing.value:
        data = _Bytes(lax.bitcast_convert_type(y.held, np.uint8), dtype)
        return data, with_leaves(y.packed, None, y.packed._scale)
    return y.packed


def forwarded(
    y: Operand, rows: Sequence[Operand], stacks: Sequence[Operand]
) -> Callable[[None], Value] | None:
    """How to get the stack of a step's output `y` without a copy, if that is possible.

    It is if `y` is one of the `rows` of narrow `stacks` in another dtype, as when a backward pass
    saves weights that the model has cast to bfloat16.
    """
    if not is_compact(y):
        return None
    for row, stack in zip(rows, stacks, strict=True):
        if is_compact(row) and is_compact(stack) and _have_same_leaves(row, y):
            old = stack.require_packed()
            packed = assemble(old._data, old.scale, y.dtype, old.block_shape, levels=old._levels)
            return partial(_as_stack, packed, y.storage)
    return None


def _have_same_leaves(x: Value, y: Value) -> bool:
    own, other = ([id(leaf) for leaf in jax.tree.leaves(each.packed)] for each in (x, y))
    return own == other


def _as_stack(packed: ScaledArray, storage: np.dtype, _: None) -> Value:
    return exact(Value.of(packed, storage))


def stacker(row: Operand) -> Callable[[PyTree], PyTree]:
    """How to read a stack of outputs like `row`.

    It must not keep `row`, which belongs to the body's trace.
    """
    if not isinstance(row, Value):
        return lambda stack: stack
    distance = distance_of(row)
    if distance is not None:
        read_distances = stacker(distance)
        return lambda stack: gate_at(read_distances(stack))
    dtype, storage, masked = row.dtype, row.storage, row.masked
    may_round = is_activation(row)
    is_cache = _is_cache(row)
    blocks = (1, *row.blocks) if row.blocks else None

    def read(stack: PyTree) -> Value:
        if is_cache and isinstance(stack, tuple):
            data, rest = stack
            stack = with_leaves(rest, lax.bitcast_convert_type(data.bits, data.dtype), rest._scale)
        if isinstance(stack, Twins):
            stack = stack.read()
        if not is_scaled(stack):
            value = Value(dtype, storage, unrounded=stack, blocks=blocks, masked=masked)
        elif is_cache:
            value = Value.of(_at_full_rank(stack)).but(dtype=dtype)
        else:
            value = Value(dtype, storage, packed=stack, blocks=blocks, masked=masked)
        if may_round:
            return activation(value)
        return exact(value)

    return read


def _at_full_rank(x: ScaledArray) -> ScaledArray:
    """`x` with a scale that has an axis for each of the data's, at each level."""
    if is_scaled(x._scale):
        return with_leaves(x, x._data, _at_full_rank(x._scale))
    return with_leaves(x, x._data, x._scale.reshape(_blocks.grid(x.block_shape, x.shape)))
