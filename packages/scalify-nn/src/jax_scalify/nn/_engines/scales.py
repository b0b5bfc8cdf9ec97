"""Another tool's scales: which blocks of a weight they belong to, and whether they are sound."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jax_scalify import ScaledArray, internal
from jax_scalify.internal import blocks as geometry
from jax_scalify.nn._engines.settings import Settings
from jax_scalify.nn._files.container import DTYPES, Tensor
from jax_scalify.nn._files.packing import ceil_div
from jax_scalify.nn._files.pending import Pending, as_part

Blocks = tuple[int, ...] | None

FLOAT32 = DTYPES["F32"]
E4M3 = DTYPES["F8_E4M3"]
E8M0 = DTYPES["F8_E8M0"]
USUAL_BLOCK = (128, 128)
MX_GROUP = 32
NVFP4_GROUP = 16
_USUAL_GROUPS = (16, 32, 64, 128, 256)
_E8M0_NAN = 255
_TINY = np.finfo(np.float32).tiny


def scaled(data: Pending, scale: Tensor, settings: Settings) -> ScaledArray:
    """`data` under one level of scales."""
    if len(scale.shape) == len(data.shape) + 2 and scale.shape[-3] == scale.shape[-1] == 1:
        # ModelOpt puts an axis of length 1 after each axis of its blocks.
        scale = replace(scale, shape=(*scale.shape[:-3], scale.shape[-2]))
    if scale.dtype == np.uint8 and (settings.exponents or has_groups(data.shape, scale, MX_GROUP)):
        scale = replace(scale, dtype=E8M0)
    if not jnp.issubdtype(scale.dtype, jnp.floating):
        raise ValueError(
            f"The scale {scale.name!r} in {scale.file.name} is {scale.dtype}. Store it as a float."
        )
    blocks = geometry.normalize(layout(data.shape, scale, settings.blocks), data.shape)
    grid = geometry.grid(blocks, data.shape)
    if scale.dtype == E8M0:
        factors = Pending(lambda: _exponents(scale).reshape(grid), E8M0, grid)
    else:
        factors = Pending(lambda: _factors(data, scale, blocks, grid), FLOAT32, grid)
    # Not `filled`: the tool may have left headroom, or shared one scale among several weights.
    return internal.assemble(as_part(data), as_part(factors), FLOAT32, blocks)


def doubly_scaled(
    data: Pending,
    inner: Tensor,
    outer: Tensor,
    tiles: tuple[tuple[int, ...], ...],
    divides: bool,
    hint: str | None,
) -> ScaledArray:
    """`data` under NVFP4's two levels of scales, the inner of which are for one of these `tiles`.

    If `divides`, the file holds the reciprocal of the outer scale. `hint` is then the scale itself,
    if `export` wrote the file.
    """
    blocks = geometry.normalize(layout(data.shape, inner, tiles), data.shape)
    grid = geometry.grid(blocks, data.shape)
    outer_blocks = geometry.normalize(layout(grid, outer, ()), grid)
    outer_grid = geometry.grid(outer_blocks, grid)

    def read_data() -> np.ndarray:
        # A scale of ours is positive, so where the tool's has underflowed the zero moves to the
        # data.
        codes = data.read()
        is_live = inner.read().reshape(grid) != 0
        if is_live.all():
            return codes
        is_kept = np.asarray(geometry.spread(jnp.asarray(is_live), blocks, data.shape))
        return (codes.view(np.uint8) * is_kept).view(data.dtype)

    def read_inner() -> np.ndarray:
        factors = inner.read().astype(np.float32).reshape(grid)
        factors = np.where(factors == 0, jnp.finfo(E4M3).smallest_subnormal, factors)
        return _checked(factors, inner).astype(E4M3)

    def read_outer() -> np.ndarray:
        factors = _checked(outer.read().astype(np.float32).reshape(outer_grid), outer)
        if not divides:
            return factors
        # Two float32 numbers can have one reciprocal, so the file's alone does not tell which it
        # was.
        if hint is not None and factors.size == 1 and np.float32(1) / np.float32(hint) == factors:
            return np.full(outer_grid, np.float32(hint))
        return _checked(np.asarray(np.float32(1) / factors), outer)

    scale = internal.assemble(
        as_part(Pending(read_inner, E4M3, grid)),
        as_part(Pending(read_outer, FLOAT32, outer_grid)),
        FLOAT32,
        outer_blocks,
    )
    return internal.assemble(as_part(replace(data, read=read_data)), scale, FLOAT32, blocks)


def has_groups(shape: tuple[int, ...], scale: Tensor, length: int) -> bool:
    """Whether `scale` has one entry for each `length` entries along the last axis of `shape`."""
    return bool(shape) and scale.shape == (*shape[:-1], ceil_div(shape[-1], length))


def layout(shape: tuple[int, ...], scale: Tensor, sizes: tuple[tuple[int, ...], ...]) -> Blocks:
    """The block shape under which `scale` fits a weight of `shape`.

    `sizes` are the block sizes that the checkpoint names.
    """
    if scale.shape in ((), (1,)):
        return None
    tiles = sizes or (USUAL_BLOCK,)
    fitting = _fitting_tiles(shape, scale, tiles)
    if len(fitting) == 1:
        return fitting.pop()
    if not fitting:
        # Channels run along the leading axes, as PyTorch stores a weight as (outputs, inputs).
        counts = scale.shape + (1,) * (len(shape) - len(scale.shape))
        must_be_tiles = scale.name.endswith("_inv") and bool(sizes)
        if _is_by_channel(counts, shape) and not must_be_tiles:
            if max(counts) <= 1:
                return None
            return tuple(-1 if count == 1 else 1 for count in counts)
        for length in _possible_groups(scale, sizes):
            if has_groups(shape, scale, length) and shape[-1] % length == 0:
                return (1,) * (len(shape) - 1) + (length,)
    raise ValueError(
        f"The scale {scale.name!r} of shape {scale.shape} in {scale.file.name} does not fit its "
        f"weight of shape {shape} in exactly one way, with blocks of "
        f"{' or '.join(map(str, tiles))}. Give the block size as "
        "quantization_config.weight_block_size in config.json, beside the file."
    )


def _fitting_tiles(
    shape: tuple[int, ...], scale: Tensor, tiles: tuple[tuple[int, ...], ...]
) -> set[Blocks]:
    """The block shapes, of those `tiles` over the last two axes, that give `scale` its shape."""
    if len(shape) < 2:
        return set()
    fitting = set()
    for tile in tiles:
        blocks = (1,) * (len(shape) - 2) + tile
        if geometry.grid(blocks, shape) == scale.shape:
            fitting.add(geometry.normalize(blocks, shape))
    return fitting


def _is_by_channel(counts: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether each axis has one scale for all its entries, or one for each."""
    if len(counts) != len(shape):
        return False
    return all(count in (1, length) for count, length in zip(counts, shape, strict=True))


def _possible_groups(scale: Tensor, sizes: tuple[tuple[int, ...], ...]) -> list[int]:
    lengths = []
    if scale.dtype == E8M0:
        lengths.append(MX_GROUP)
    if not sizes:
        # With no size named, a group is taken to be a power of two, of which only one can fill the
        # rows.
        lengths.extend(_USUAL_GROUPS)
    return lengths


def _exponents(scale: Tensor) -> np.ndarray:
    codes = scale.read()
    if (codes.view(np.uint8) == _E8M0_NAN).any():
        raise _unsound(scale, np.nan)
    return codes


def _factors(data: Pending, scale: Tensor, blocks: Blocks, grid: tuple[int, ...]) -> np.ndarray:
    with np.errstate(over="ignore"):
        factors = scale.read().astype(np.float32).reshape(grid)
    if (factors == 0).any():
        # Some tools give a block of zeros the scale 0, where any positive scale means the same.
        used = geometry.block_max(jnp.asarray(data.read() != 0), blocks)
        factors = np.where((factors == 0) & ~np.asarray(used), _TINY, factors)
    return _checked(factors, scale)


def _checked(factors: np.ndarray, scale: Tensor) -> np.ndarray:
    valid = np.isfinite(factors) & (factors >= _TINY)
    if not valid.all():
        raise _unsound(scale, factors[~valid][0])
    return factors


def _unsound(scale: Tensor, value: float) -> ValueError:
    return ValueError(
        f"The scale {scale.name!r} in {scale.file.name} holds {value}, but a scale must be finite "
        "and positive, in the normal range of float32. Copy or quantize the model again."
    )
