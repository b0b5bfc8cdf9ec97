"""The kinds of format that `quantize` stores arrays in.

Each chooses scales, and rounds the data under them. A format whose data has no code for NaN gives
the whole block a NaN scale, so that no NaN turns into a number.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import ClassVar, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_scalify import ScaledArray, extend, internal
from jax_scalify.fp8._formats.rounding import (
    E2M1,
    E4M3,
    E8M0,
    E8M0_NAN,
    EXPONENT_BIAS,
    MANTISSA_BITS,
    has_nan,
    round_to_format,
    round_to_integers,
)
from jax_scalify.internal import FLOAT32, SMALLEST_SCALE
from jax_scalify.internal import blocks as geometry
from jax_scalify.typing import PyTree

Blocks = tuple[int, ...] | None


_FLOAT32_MAX = float(np.finfo(np.float32).max)

_UINT4 = np.dtype(jnp.uint4)
# From Appendix E of arXiv 2305.14314.
_NF4_LEVELS = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)
_MX_BLOCK = 32
_NVFP4_BLOCK = 16
_NF4_BLOCK = 64
# The largest E8M0 code whose reciprocal is a normal float32.
_LARGEST_MX_CODE = 253
# A relative error that a few float32 roundings stay below.
_FLOAT32_SLACK = 2.0**-20

_Quantize = TypeVar("_Quantize", bound=Callable[..., ScaledArray])


def data_of(x: PyTree) -> jax.Array:
    """The data of a ScaledArray or of another narrow operand as it is held, which comes first."""
    return jax.tree.leaves(x)[0]


def reported(quantize: _Quantize) -> _Quantize:
    """Make a format's arithmetic appear in `jsa.ops.report` as one rounding."""

    @wraps(quantize)
    def as_one_rounding(
        self: object, x: jax.Array, *args: object, **options: object
    ) -> ScaledArray:
        with internal.unobserved():
            y = quantize(self, x, *args, **options)
            scale = geometry.spread(internal.float_scale(y), y.block_shape, y.shape)
            if y.levels is None:
                shown = data_of(y)
                dtype = getattr(self, "element", None)
            else:
                shown = internal.unscaled_data(y)
                dtype = data_of(y).dtype
        internal.note_rounding(x, shown, scale, dtype=dtype)
        return y

    return cast(_Quantize, as_one_rounding)


@internal.pickled_in("jax_scalify.fp8")
@dataclass(frozen=True)
class Float8:
    """FP8 data under the smallest power-of-two scales at which it fits.

    `quantize` stores an array in the same way when it is given the dtype.
    """

    element: np.dtype

    def quantize(
        self, x: jax.Array, block_shape: Blocks = None, *, key: jax.Array | None = None
    ) -> ScaledArray:
        scale_dtype = internal.current_config().scale_dtype or FLOAT32
        nearest = extend.fill(x, self.element, x.dtype, block_shape, scale_dtype)
        if key is None:
            return nearest
        return self._stochastic(x, nearest, key)

    @partial(jax.jit, static_argnums=0, inline=True)
    @reported
    def _stochastic(self, x: jax.Array, nearest: ScaledArray, key: jax.Array) -> ScaledArray:
        scale = geometry.spread(internal.float_scale(nearest), nearest.block_shape, x.shape)
        rounded = round_to_format(x / scale, self.element, saturate=True, key=key)
        noisy = rounded.astype(self.element)
        data = jnp.where(jnp.isfinite(nearest.data.astype(FLOAT32)), noisy, nearest.data)
        return internal.assemble(data, nearest.scale, x.dtype, nearest.block_shape, filled=True)


@internal.pickled_in("jax_scalify.fp8")
@dataclass(frozen=True)
class Microscaling:
    """An OCP MX format: blocks of 32 under E8M0 scales.

    Attributes:
        element: The dtype of the entries. XLA cannot hold FP6, so its values are held in E4M3.
        round_up: Whether a block gets the smallest scale at which it fits. The OCP rule, the
          default, goes by the exponent of its largest entry alone, and so may clip that entry.
        saturate: Whether what does not fit is clipped, or becomes NaN or infinite.
    """

    element: np.dtype
    round_up: bool = False
    saturate: bool = True

    @partial(jax.jit, static_argnames=("self", "block_shape"), inline=True)
    @reported
    def quantize(
        self, x: jax.Array, block_shape: Blocks = None, *, key: jax.Array | None = None
    ) -> ScaledArray:
        blocks = own_blocks(block_shape, x.shape, _MX_BLOCK)
        largest = int(np.float32(jnp.finfo(self.element).max).view(np.int32))
        peak = lax.bitcast_convert_type(internal.peak(x, blocks), np.int32)
        # A difference of float32 bit patterns is a logarithm, exact at powers of two.
        if self.round_up:
            exponent = -((largest - peak) >> MANTISSA_BITS)
        else:
            exponent = (peak >> MANTISSA_BITS) - (largest >> MANTISSA_BITS)
        code = jnp.where(peak == 0, 0, jnp.clip(exponent + EXPONENT_BIAS, 0, _LARGEST_MX_CODE))
        inverse = lax.bitcast_convert_type((2 * EXPONENT_BIAS - code) << MANTISSA_BITS, FLOAT32)
        scaled = x * geometry.spread(inverse, blocks, x.shape)
        data, lost = _encode(x, scaled, self.element, blocks, self.saturate, key)
        scale = lax.bitcast_convert_type(jnp.where(lost, E8M0_NAN, code).astype(np.uint8), E8M0)
        return internal.assemble(data, scale, x.dtype, blocks, filled=True)


@internal.pickled_in("jax_scalify.fp8")
@dataclass(frozen=True)
class NVFP4:
    """E2M1 data in blocks of 16, under E4M3 scales that share one float32 scale."""

    saturate: bool = True

    @partial(jax.jit, static_argnames=("self", "block_shape"), inline=True)
    @reported
    def quantize(
        self,
        x: jax.Array,
        block_shape: Blocks = None,
        *,
        key: jax.Array | None = None,
        whole_peak: jax.Array | None = None,
    ) -> ScaledArray:
        """With `whole_peak`, `x` is rounded as a part of an array of that largest magnitude."""
        blocks = own_blocks(block_shape, x.shape, _NVFP4_BLOCK)
        top = float(jnp.finfo(E2M1).max)
        least_inner = float(jnp.finfo(E4M3).smallest_subnormal)
        most_inner = float(jnp.finfo(E4M3).max)
        peaks = internal.peak(x, blocks)
        if whole_peak is None:
            whole_peak = jnp.max(peaks, initial=0)
        outer = jnp.maximum(whole_peak / (top * most_inner), SMALLEST_SCALE / least_inner)
        wanted = jnp.clip(peaks / top / outer, least_inner, most_inner)
        inner = round_to_format(wanted, E4M3, saturate=True, key=None)
        if key is not None:
            # Clipping would bias stochastic rounding, so a scale that was rounded down takes the
            # next code.
            was_rounded_down = inner < wanted * (1 - _FLOAT32_SLACK)
            code = lax.bitcast_convert_type(inner.astype(E4M3), np.uint8) + was_rounded_down
            inner = lax.bitcast_convert_type(code, E4M3).astype(FLOAT32)
        scaled = x / geometry.spread(inner * outer, blocks, x.shape)
        data, lost = _encode(x, scaled, E2M1, blocks, self.saturate, key)
        scale = internal.assemble(jnp.where(lost, jnp.nan, inner).astype(E4M3), outer, FLOAT32)
        return internal.assemble(data, scale, x.dtype, blocks, filled=True)


@internal.pickled_in("jax_scalify.fp8")
@dataclass(frozen=True)
class Int8:
    """Integers from -127 to 127.

    The largest magnitude becomes 127, unless `scale_dtype` asks for powers of two.
    """

    dtype: ClassVar[np.dtype] = np.dtype(np.int8)
    block_length: ClassVar[int | None] = None

    def quantize(
        self,
        x: jax.Array,
        block_shape: Blocks = None,
        *,
        key: jax.Array | None = None,
        whole_peak: jax.Array | None = None,
    ) -> ScaledArray:
        """With `whole_peak`, `x` is rounded as a part of an array of that largest magnitude."""
        if self.block_length is not None:
            block_shape = own_blocks(block_shape, x.shape, self.block_length)
        if block_shape is not None:
            whole_peak = None  # blocks have their own scales
        blocks = geometry.normalize(block_shape, x.shape)
        return self._store(x, key, whole_peak, blocks, internal.current_config().scale_dtype)

    @partial(jax.jit, static_argnums=(0, 4, 5), inline=True)
    @reported
    def _store(
        self,
        x: jax.Array,
        key: jax.Array | None,
        peak: jax.Array | None,
        blocks: Blocks,
        scale_dtype: np.dtype | None,
    ) -> ScaledArray:
        top = internal.ceiling(self.dtype)
        if peak is None:
            peak = internal.peak(x, blocks)
        if scale_dtype is None or scale_dtype == FLOAT32:
            # The upper bound keeps the largest code times the scale finite.
            largest_scale = _FLOAT32_MAX / (top * (1 + _FLOAT32_SLACK))
            scale = jnp.clip(peak / top, SMALLEST_SCALE, largest_scale)
        else:
            scale = internal.scale_for(peak, self.dtype, scale_dtype)
        scaled = x / geometry.spread(scale, blocks, x.shape)
        fits = jnp.abs(scaled) < top + 0.5
        rounded = jnp.clip(round_to_integers(scaled, key), -top, top)
        data = jnp.where(fits, rounded, 0).astype(self.dtype)
        lost = geometry.block_max(~fits, blocks)
        scale = jnp.where(lost, jnp.nan, scale).astype(scale_dtype or FLOAT32)
        return internal.assemble(data, scale, x.dtype, blocks, filled=True)


@internal.pickled_in("jax_scalify.fp8")
@dataclass(frozen=True)
class Int4(Int8):
    """Integers from -7 to 7, in groups of 128."""

    dtype: ClassVar[np.dtype] = np.dtype(jnp.int4)
    block_length: ClassVar[int | None] = 128


@internal.pickled_in("jax_scalify.fp8")
@dataclass(frozen=True)
class NF4:
    """Indices into QLoRA's 16 quantiles of a normal distribution.

    They come in blocks of 64, whose scale is their peak.
    """

    levels: ClassVar[tuple[float, ...]] = tuple(np.array(_NF4_LEVELS, np.float32).tolist())

    @partial(jax.jit, static_argnames=("self", "block_shape"), inline=True)
    @reported
    def quantize(
        self, x: jax.Array, block_shape: Blocks = None, *, key: jax.Array | None = None
    ) -> ScaledArray:
        blocks = own_blocks(block_shape, x.shape, _NF4_BLOCK)
        scale = jnp.maximum(internal.peak(x, blocks), SMALLEST_SCALE).astype(FLOAT32)
        # The reciprocal of a scale above 2^126 would be flushed to zero.
        shift = geometry.spread(jnp.where(scale > 1, 0.25, 1), blocks, x.shape)
        shifted = lax.reduce_precision(x * shift, exponent_bits=8, mantissa_bits=MANTISSA_BITS)
        scaled = shifted / (geometry.spread(scale, blocks, x.shape) * shift)
        if key is None:
            data = internal.nearest_data(scaled, _UINT4, self.levels)
        else:
            # Counted in levels, the distance to each neighbour is the chance of the other.
            place = jnp.interp(
                scaled, jnp.asarray(self.levels), jnp.arange(len(self.levels), dtype=FLOAT32)
            )
            data = round_to_integers(place, key).astype(_UINT4)
        scale = jnp.where(geometry.block_max(~jnp.isfinite(x), blocks), jnp.nan, scale)
        return internal.assemble(data, scale, x.dtype, blocks, levels=self.levels)


def own_blocks(block_shape: Blocks, shape: tuple[int, ...], length: int) -> Blocks:
    """The blocks that were asked for, or else runs of `length` along the last axis."""
    if block_shape is None and shape:
        block_shape = (1,) * (len(shape) - 1) + (length,)
    return geometry.normalize(block_shape, shape)


def _encode(
    x: jax.Array,
    scaled: jax.Array,
    element: np.dtype,
    blocks: Blocks,
    saturate: bool,
    key: jax.Array | None,
) -> tuple[jax.Array, jax.Array | bool]:
    """The data for `scaled`, which is `x` over its scales.

    The second result says which blocks hold a value that the data has no code for.
    """
    rounded = round_to_format(scaled, element, saturate=saturate, key=key)
    # What no scale was measured for must not be clipped to a finite number.
    rounded = jnp.where(jnp.abs(x) > _FLOAT32_MAX, x * jnp.inf, rounded)
    if has_nan(element):
        return rounded.astype(element), False
    # XLA would write `rounded` to memory if two kernels read it, so `x` stands in where it can.
    finite = jnp.isfinite(x if saturate else rounded)
    data = jnp.where(finite, rounded, 0).astype(E2M1 if element == E2M1 else E4M3)
    return data, geometry.block_max(~finite, blocks)
