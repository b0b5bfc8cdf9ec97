"""From a model's tensors to those that are exported.

Only the matrices of the blocks are quantized here, a block at a time.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

import jax_scalify as jsa
from jax_scalify import ScaledArray, internal
from jax_scalify.nn._engines.scales import NVFP4_GROUP
from jax_scalify.nn._engines.serving import MARLIN_GROUPS, int4_support
from jax_scalify.nn._gguf.blocks import BLOCK
from jax_scalify.nn._llama.architecture import FUSED, Architecture
from jax_scalify.nn._llama.blocks import arrays_of, transposed
from jax_scalify.nn._quantize import layers
from jax_scalify.nn._quantize.layers import INT8_MAX, Tensors
from jax_scalify.nn._transformer import TransformerBlock

_SMALLEST_GROUP = 8
_WHOLE_ROW = -1
_CODE_RANGES = {"int4": (-8, 7), "int8": (-INT8_MAX, INT8_MAX)}


@dataclass(frozen=True)
class Target:
    """What the matrices are rounded to.

    Attributes:
        format: Its name in `jsa.quantize`.
        group: How many inputs share a scale, or -1 for all of them.
        half: The model's dtype, if that has 16 bits. Engines hold the scales in it.
    """

    format: str
    group: int
    half: np.dtype | None

    @classmethod
    def choose(
        cls, name: str, group: int | None, model: Architecture, half: np.dtype | None
    ) -> Self:
        """The target for the flags `--format` and `--group-size`."""
        if name not in ("fp8", "int8", "int4", "nvfp4"):  # GGUF's scales have a dtype of their own.
            return cls(name, BLOCK, None)
        if name == "fp8":
            return cls("e4m3", _WHOLE_ROW, half)
        if name == "int8":
            return cls("int8", _WHOLE_ROW, half)
        if name == "nvfp4":
            group = NVFP4_GROUP
        return cls(name, _fitting_group(name, group, model), half)

    @property
    def is_by_row(self) -> bool:
        return self.group == _WHOLE_ROW

    @property
    def has_engines_group(self) -> bool:
        """False if `--group-size` has asked for groups that neither vLLM nor SGLang takes."""
        return self.format != "int4" or self.group in MARLIN_GROUPS


def _fitting_group(name: str, asked: int | None, model: Architecture) -> int:
    """The group that was asked for, or else the longest that the engines run."""
    shapes = model.fused_matrices()
    widths = sorted({inputs for _, inputs in shapes})
    served = int4_support(shapes).groups
    if asked is None and served:
        return served[0]
    if asked is not None and not any(width % asked for width in widths):
        return asked

    cause = f"groups of {asked} do not divide"
    if asked is None:
        cause = "the groups of vLLM and SGLang, of 32, 64 or 128, do not divide"
    remedy = "--format fp8 or int8"
    longest = math.gcd(max(MARLIN_GROUPS), *widths)
    if name == "int4" and served:
        remedy = f"--group-size {served[0]}"
    elif name == "int4" and longest >= _SMALLEST_GROUP:
        remedy += f", or --group-size {longest} for Transformers and Scalify alone"
    raise ValueError(f"its layers have {widths} inputs, which {cause}. Use {remedy}.")


def rounded(model: Architecture, tensors: Tensors, target: Target) -> Iterator[Tensors]:
    """The tensors of each block, with its matrices rounded to nearest."""
    for index in range(model.layers):
        own = layers.block_tensors(model, tensors, index)
        if target.format == "f16":  # which the file's writer casts to
            yield own
            continue
        for names in FUSED.values():
            # Engines fuse these layers, so they must share NVFP4's outer scale.
            matrices = {f"{name}.weight": own[f"{name}.weight"] for name in names}
            own |= _split(_nearest(np.concatenate(list(matrices.values())), target), matrices)
        yield own


def calibrated(
    model: Architecture, tensors: Tensors, target: Target, windows: np.ndarray
) -> Iterator[Tensors]:
    """The same, with the matrices rounded so that their products on `windows` change least.

    Each block gets what the rounded blocks before it give, and aims at the original model's result.
    """
    exact = layers.embedded(tensors, list(windows))
    drifted = list(exact)
    for index in range(model.layers):
        own = layers.block_tensors(model, tensors, index)
        own |= _compressed(layers.wide_block(model, own), target, drifted, exact)
        layers.advance(layers.wide_block(model, own), drifted)
        yield own


def _compressed(
    block: TransformerBlock, target: Target, drifted: list[jax.Array], exact: list[jax.Array]
) -> dict[str, ScaledArray]:
    """The rounded matrices of a block. The `exact` activations move on through the original."""
    small = jsa.fp8.compress(
        layers.through,
        block,
        drifted,
        target.format,
        block="channel" if target.is_by_row else target.group,
        original_batches=exact,
        progress=False,
    )
    layers.advance(block, exact)
    matrices = {name: x for name, x in arrays_of(small).items() if isinstance(x, ScaledArray)}
    return {name: _under_model_scales(transposed(x), None, target) for name, x in matrices.items()}


@partial(jax.jit, static_argnums=1)
def _nearest(matrix: jax.Array, target: Target) -> ScaledArray:
    values = matrix.astype(jnp.float32)
    first = jsa.quantize(values, target.format, block_shape=(1, target.group))
    return _under_model_scales(first, values, target)


@partial(jax.jit, static_argnums=2)
def _under_model_scales(x: ScaledArray, original: jax.Array | None, target: Target) -> ScaledArray:
    """`x` under scales that the model's dtype holds, so that an engine does not round them again.

    The codes are taken anew from `original`. Without it they stay, unless a scale is subnormal in
    float16.
    """
    if target.half is None or target.format == "nvfp4":
        return x
    smallest = float(jnp.finfo(target.half).smallest_subnormal)
    scale = jsa.fp8.cast(jnp.maximum(x.scale, smallest), target.half)
    scale = jnp.maximum(scale.astype(jnp.float32), internal.SMALLEST_SCALE)
    if original is None:
        original = x.to_array()
    steps = original / internal.blocks.spread(scale, x.block_shape, x.shape)
    if target.format == "e4m3":
        data = jsa.fp8.cast(steps, "e4m3")
    else:
        lowest, highest = _CODE_RANGES[target.format]
        data = jnp.clip(jnp.round(steps), lowest, highest).astype(x.data.dtype)
    return internal.assemble(data, scale, x.dtype, x.block_shape)


def _split(x: ScaledArray, like: Tensors) -> dict[str, ScaledArray]:
    """The rows of `x`, shared out as in the matrices `like`."""
    parts = {}
    start = 0
    for name, matrix in like.items():
        parts[name] = _part(x, slice(start, start + len(matrix)))
        start += len(matrix)
    return parts


def _part(x: ScaledArray, rows: slice) -> ScaledArray:
    """Rows of `x`, cut on the host, where nothing is compiled."""

    def cut(leaf: jax.Array) -> jax.Array | np.ndarray:
        if leaf.ndim == 0:
            return leaf  # NVFP4's outer scale stays with each part.
        return np.asarray(leaf)[rows]

    return jax.tree.map(cut, x)
