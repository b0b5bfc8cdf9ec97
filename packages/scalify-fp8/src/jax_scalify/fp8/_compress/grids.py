"""What the solver knows of a format: the values that it holds, and the scales worth trying."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_scalify import ScaledArray, internal, quantize
from jax_scalify.fp8._formats.ggml import BLOCK, FLOAT16, Ggml
from jax_scalify.fp8._formats.names import FORMATS, FP8_FORMATS, find_format
from jax_scalify.fp8._formats.rounding import E4M3, round_to_format
from jax_scalify.fp8._formats.storage import Float8, Microscaling
from jax_scalify.internal import FLOAT32

# Multiples of the scale under which a block's peak just fits. That one comes first, so that it wins
# a tie.
_CLIPPING = tuple(1 - step / 25 for step in (0, -1, *range(1, 11)))
# E2M1 has nothing between 4 and 6, so many blocks are better off with their peak at 4.
_E2M1_STEPS = 1.0, 0.84, 0.92, 1.09, 1.19, 1.3, 1.41, 1.54
_POWER_STEPS = 1.0, 0.5, 2.0
# A format whose largest value exceeds this has 8 bits.
_TOP_OF_FEW_BITS = 100


def format_name(format: DTypeLike) -> str:
    """The name of a format that `compress` can round to."""
    if isinstance(format, str) and format in FORMATS:
        return format
    dtype = find_format(format, FP8_FORMATS, [name for name in FORMATS if name not in FP8_FORMATS])
    return next(name for name, each in FP8_FORMATS.items() if each == dtype)


def plain_layout(
    name: str, shape: tuple[int, ...], dtype: np.dtype, blocks: tuple[int, ...] | None
) -> ScaledArray:
    """What `quantize` makes of such an array, with types for its leaves."""
    return jax.eval_shape(
        lambda x: quantize(x, name, block_shape=blocks), jax.ShapeDtypeStruct(shape, dtype)
    )


@dataclass(frozen=True)
class Grid:
    """The values of a format's entries, and the kind of its scales.

    Attributes:
        element: The dtype of its entries.
        levels: The values that its entries are indices into, if they are.
        scales: Whether a scale is any "float", a "power" of two, or "e4m3" under an outer scale.
        scale_dtype: The dtype in which scales are stored.
        block: The length of the format's own blocks, if it has any.
    """

    element: np.dtype
    levels: tuple[float, ...] | None
    scales: Literal["float", "power", "e4m3"]
    scale_dtype: np.dtype
    block: int | None

    @staticmethod
    def of(name: str) -> "Grid":
        storage = FORMATS[name]
        if isinstance(storage, Ggml):
            return _SignedGrid(np.dtype(np.int8), None, "float", FLOAT16, BLOCK, storage)
        sample = plain_layout(name, (2, 1024), FLOAT32, None)
        data, scale, *outer = jax.tree.leaves(sample)
        scales: Literal["float", "power", "e4m3"] = "float"
        if outer:
            scales = "e4m3"
        elif isinstance(storage, Float8 | Microscaling) or scale.dtype != FLOAT32:
            scales = "power"
        element = np.dtype(getattr(storage, "element", data.dtype))
        block = None if sample.block_shape is None else sample.block_shape[-1]
        return Grid(element, sample.levels, scales, scale.dtype, block)

    @property
    def top(self) -> float:
        """The largest value of an entry."""
        if self.levels is not None:
            return max(self.levels)
        return internal.ceiling(self.element)

    @property
    def ratios(self) -> tuple[float, ...]:
        """The scales to try, as multiples of the one under which a block's peak just fits."""
        if self.top > _TOP_OF_FEW_BITS:  # with 8 bits, clipping costs more than a finer step saves
            return (1.0,)
        return {"float": _CLIPPING, "power": _POWER_STEPS, "e4m3": _E2M1_STEPS}[self.scales]

    def outer_scale(self, peak: float) -> np.float32:
        """The scale of E4M3 scales, which leaves room for the largest that is tried, or else 1."""
        if self.scales != "e4m3":
            return np.float32(1)
        info = jnp.finfo(E4M3)
        wanted = peak / self.top / float(info.max) * max(self.ratios)
        return np.float32(max(wanted, internal.SMALLEST_SCALE / float(info.smallest_subnormal)))

    def candidates(self, peaks: jax.Array, outer: jax.Array) -> jax.Array:
        """The scales to try for blocks with these `peaks`, along a new first axis."""
        peaks = jnp.expand_dims(np.array(self.ratios, np.float32), range(1, peaks.ndim + 1)) * peaks
        if self.scales == "power":
            return internal.scale_for(peaks, self.element, self.scale_dtype)
        if self.scales == "float":
            return jnp.maximum(peaks / self.top, internal.SMALLEST_SCALE)
        inner = jnp.maximum(peaks / self.top / outer, float(jnp.finfo(E4M3).smallest_subnormal))
        return round_to_format(inner, E4M3, saturate=True, key=None) * outer

    def nearest(self, x: jax.Array) -> jax.Array:
        """The closest value that an entry can have under a scale of 1."""
        if self.levels is not None:
            y = jnp.full_like(x, self.levels[0])
            for below, level in zip(self.levels, self.levels[1:], strict=False):
                y = jnp.where(x > (below + level) / 2, level, y)
            return y
        if jnp.issubdtype(self.element, jnp.integer):
            # Kernels for INT8 expect a symmetric range. INT4 cannot spare its sixteenth value.
            lowest = -self.top if self.top > _TOP_OF_FEW_BITS else -self.top - 1
            return jnp.clip(jnp.round(x), lowest, self.top)
        return round_to_format(x, self.element, saturate=True, key=None)

    def codes(self, values: np.ndarray) -> np.ndarray:
        """What is stored for results of `nearest`."""
        if self.levels is None:
            return values
        return np.searchsorted(np.array(self.levels, np.float32), values)


@dataclass(frozen=True)
class _SignedGrid(Grid):
    """A grid of llama.cpp. Its scales have signs, which move into the entries at the end."""

    storage: Ggml

    @property
    def ratios(self) -> tuple[float, ...]:
        return self.storage.ratios

    def candidates(self, peaks: jax.Array, outer: jax.Array) -> jax.Array:
        return self.storage.candidates(peaks)

    def nearest(self, x: jax.Array) -> jax.Array:
        return self.storage.nearest(x)
