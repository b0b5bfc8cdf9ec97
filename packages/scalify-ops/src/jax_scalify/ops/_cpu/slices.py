"""Parts of a narrow array, in float32.

They are cut as bytes, because XLA would widen the whole array to slice it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_scalify import ScaledArray, internal
from jax_scalify.extend import Kernel
from jax_scalify.internal import (
    BFLOAT16,
    FLOAT32,
    assemble,
    move_scale,
    scale_factors,
    unscaled_data,
)
from jax_scalify.typing import AnyArray

from .casts import E4M3, E5M2, decode_bits
from .unfused import apart, written

Start = jax.Array | int
Levels = tuple[float, ...] | None

cut = partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
put = partial(lax.dynamic_update_slice_in_dim, allow_negative_indices=False)
_FOUR_BITS = (np.dtype(jnp.float4_e2m1fn), np.dtype(jnp.int4), np.dtype(jnp.uint4))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InStack:
    """A stand-in for the data `stack[index]`.

    It spares the copy, which in 4 bits XLA writes an entry at a time.
    """

    stack: jax.Array
    index: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.shape[1:]

    @property
    def ndim(self) -> int:
        return self.stack.ndim - 1

    @property
    def dtype(self) -> np.dtype:
        return self.stack.dtype


Data = jax.Array | InStack


def data_of(x: AnyArray) -> Data:
    """A plain array itself, or the data of a ScaledArray."""
    return jax.tree.leaves(x, is_leaf=lambda x: isinstance(x, InStack))[0]


def has_pairs(data: Data) -> bool:
    """Whether `data` has 4 bits, in rows that fill whole bytes.

    XLA reads single entries 50 times more slowly.
    """
    return data.dtype in _FOUR_BITS and data.ndim > 0 and data.shape[-1] % 2 == 0


def as_bytes(data: jax.Array) -> jax.Array:
    """One integer for each entry of 8-bit floats, of bfloat16 or of 4-bit data."""
    if data.dtype == BFLOAT16:
        return lax.bitcast_convert_type(data, np.uint16)
    if data.dtype in _FOUR_BITS:
        return lax.bitcast_convert_type(data, jnp.uint4).astype(np.uint8)
    if data.dtype.name.startswith("float8_"):
        return lax.bitcast_convert_type(data, np.int8)
    return data


def from_bytes(part: jax.Array, dtype: np.dtype) -> jax.Array:
    """Undo `as_bytes`."""
    if dtype in _FOUR_BITS:
        part = part.astype(jnp.uint4)
    return lax.bitcast_convert_type(part, dtype)


def pairs(data: Data, start: Start, length: int, axis: int = 0) -> jax.Array:
    """A part of 4-bit data, as the bytes that it lies in.

    LLVM sees that this takes each byte apart and puts it together again, but only if the part is
    cut afterwards.
    """

    def joined(data: jax.Array) -> jax.Array:
        even, odd = (lax.slice_in_dim(as_bytes(data), first, None, 2, -1) for first in (0, 1))
        return even | odd << 4

    step = 2 if axis == data.ndim - 1 else 1  # entries in a byte, along `axis`
    # By itself this is a plain copy. Fused with its readers, it can stop those from vectorizing.
    return written(cut(_read(data, joined), start // step, length // step, axis))


def _read(data: Data, view: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """`view(data)`. Of a stack, the view is taken before the layer is cut out."""
    if isinstance(data, InStack):
        return cut(view(data.stack), data.index, 1)[0]
    return view(data)


def nibbles(codes: jax.Array, dtype: np.dtype, levels: Levels) -> jax.Array:
    """The values of the low four bits of each byte.

    Every step has 32 bits, so that they vectorize together.
    """
    bits = codes.astype(np.int32)
    if dtype == jnp.float4_e2m1fn:
        # From 1 on, the exponent and the mantissa only move to their places. Below that lie 0 and
        # 0.5.
        size = bits & 7
        size = jnp.where(size < 2, size * (126 << 23), (size + (126 << 1)) << 22)
        return lax.bitcast_convert_type(size | (bits & 8) << 28, FLOAT32)
    if dtype == jnp.int4:
        return ((bits << 28) >> 28).astype(FLOAT32)
    if levels is None:
        return (bits & 15).astype(FLOAT32)
    padded_levels = (*levels, *[0.0] * 16)[:16]
    table = jnp.asarray(padded_levels, FLOAT32)
    return table.at[bits & 15].get(mode="promise_in_bounds", wrap_negative_indices=False)


def widened(
    data: Data, start: Start, length: int, axis: int = 0, levels: Levels = None
) -> jax.Array:
    """`length` entries of `data` along `axis`, in float32.

    Along the last axis of 4-bit data, `start` and `length` must be even.
    """
    if has_pairs(data):
        codes = pairs(data, start, length, axis)
        return lax.collapse(_unpacked(codes, dtype=data.dtype, levels=levels), -2)
    part = cut(_read(data, as_bytes), start, length, axis)
    if data.dtype in (E4M3, E5M2):
        return decode_bits(part, data.dtype)
    if data.dtype == BFLOAT16:
        return lax.bitcast_convert_type(part.astype(np.uint32) << 16, FLOAT32)
    unread_scale = cast(jax.Array, np.float32(1))
    return unscaled_data(
        assemble(from_bytes(part, data.dtype), unread_scale, FLOAT32, levels=levels)
    )


@apart
def _unpacked(codes: jax.Array, *, dtype: np.dtype, levels: Levels) -> jax.Array:
    """Apart, the loop keeps its axis of pairs, which LLVM unrolls."""
    return nibbles(codes[..., None] >> np.array([0, 4], np.uint8), dtype, levels)


def unit(x: AnyArray, axis: int) -> int:
    """The length along `axis` of which every part but the last is a multiple."""
    block = 1
    if isinstance(x, ScaledArray) and x.block_shape:
        block = max(x.block_shape[axis], 1)
    if has_pairs(jax.tree.leaves(x)[0]) and axis == x.ndim - 1:
        return int(np.lcm(block, 2))
    return block


def values(x: AnyArray, start: Start, length: int, axis: int = 0) -> jax.Array:
    """The values of `length` entries along `axis`, which begin where a block does."""
    if not isinstance(x, ScaledArray):
        return widened(x, start, length, axis)
    part = widened(data_of(x), start, length, axis, x.levels)
    blocks = internal.blocks.normalize(x.block_shape, part.shape)
    for factor in factors(x, start, length, axis):
        part = part * internal.blocks.spread(factor, blocks, part.shape)
    return part


def factors(x: ScaledArray, start: Start, length: int, axis: int = 0) -> list[jax.Array]:
    """The scales of those entries, as float32 factors."""
    blocks = x.block_shape
    scale: AnyArray = x.scale
    if blocks is not None and blocks[axis] > 0:
        first = start // blocks[axis]
        count = -(-length // blocks[axis])

        def cut_scales(scales: jax.Array) -> jax.Array:
            return from_bytes(cut(as_bytes(scales), first, count, axis), scales.dtype)

        scale = move_scale(x, cut_scales)
    return _factors(scale, shape=(*x.shape[:axis], length, *x.shape[axis + 1 :]), blocks=blocks)


@apart
def _factors(
    scale: AnyArray, *, shape: tuple[int, ...], blocks: internal.blocks.Blocks
) -> list[jax.Array]:
    """Widen the scales apart, or XLA would widen each again for every entry of its block."""
    if isinstance(scale, ScaledArray):
        codes = jax.tree.leaves(scale)[0]
        if codes.dtype == E4M3:
            decoded = decode_bits(as_bytes(codes), E4M3)
            scale = assemble(decoded, scale.scale, FLOAT32, scale.block_shape)
    unread_data = cast(jax.Array, jax.ShapeDtypeStruct(shape, FLOAT32))
    found = scale_factors(assemble(unread_data, scale, FLOAT32, blocks))
    return [factor.astype(FLOAT32) for factor in found]


def _row(stack: jax.Array, index: jax.Array) -> jax.Array:
    """`stack[index]`, in a loop.

    XLA would widen the whole stack before the loop, only to slice it.
    """
    # Without the barrier, the cast to bytes leaves the loop, as a copy of the stack.
    stack, index = lax.optimization_barrier((stack, index))
    return from_bytes(cut(as_bytes(stack), index, 1)[0], stack.dtype)


def _is_widened_to_be_cut(stack: jax.Array, index: jax.Array) -> bool:
    return stack.dtype.itemsize <= 2 and stack.dtype not in (np.int8, np.uint8, np.float16)


KERNELS = {"slice": Kernel(_is_widened_to_be_cut, _row)}
