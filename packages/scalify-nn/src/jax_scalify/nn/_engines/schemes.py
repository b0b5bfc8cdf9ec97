"""Which of the engines' schemes holds a ScaledArray exactly, and its tensors in that scheme."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_scalify import ScaledArray
from jax_scalify.internal import blocks as geometry
from jax_scalify.nn._engines.scales import (
    E4M3,
    E8M0,
    FLOAT32,
    MX_GROUP,
    NVFP4_GROUP,
    USUAL_BLOCK,
)
from jax_scalify.nn._engines.weights import E2M1, INT4, INT8
from jax_scalify.nn._files import packing
from jax_scalify.nn._files.container import Writable
from jax_scalify.nn._files.pending import Pending, on_host

_KINDS = {E4M3: "fp8", INT8: "int8", INT4: "int4"}
_FORMATS = {
    "fp8": "float",
    "int8": "int",
    "nvfp4": "nvfp4-pack",
    "mxfp4": "mxfp4-pack",
}
_EMBEDDING = re.compile(
    r"(^|\.)(embed(_tokens|_positions|_in)?|(\w+_)?embeddings?|wte|wpe)\.weight$"
)
_TINY = np.finfo(np.float32).tiny
_USUAL_INT4_GROUP = 128
_E4M3_NAN = 0x7F  # All bits but the sign's are set.


@dataclass(frozen=True)
class Scheme:
    """A way of quantizing a weight that engines know.

    Attributes:
        kind: "fp8", "int8", "int4", "nvfp4", "mxfp8" or "mxfp4".
        strategy: compressed-tensors' name for what shares a scale.
        block: The rows and columns of a group or a block.
        inputs: Whether the layer's inputs are quantized too, under "static" or "dynamic" scales.
    """

    kind: str
    strategy: str
    block: tuple[int, int] | None = None
    inputs: str | None = None

    @property
    def bits(self) -> int:
        return int(self.kind[-1])

    @property
    def is_in_words(self) -> bool:
        """Whether its integers are packed. Engines take plain INT8 to mean INT8 inputs too."""
        return self.kind == "int4" or (self.kind == "int8" and self.inputs is None)

    @property
    def format(self) -> str:
        if self.is_in_words:
            return "pack-quantized"
        return f"{_FORMATS.get(self.kind, self.kind)}-quantized"

    def arguments(self) -> dict[str, Any]:
        """The scheme as compressed-tensors describes weights."""
        fields: dict[str, Any] = {
            "num_bits": self.bits,
            "type": "int" if "int" in self.kind else "float",
            "strategy": self.strategy,
            "symmetric": True,
            "dynamic": False,
        }
        if self.block and self.strategy == "block":
            fields["block_structure"] = self.block
        elif self.block:
            fields["group_size"] = self.block[1]
        if self.kind.startswith("mx"):
            fields["scale_dtype"] = "torch.uint8"
        return fields


def refusal(name: str, cause: str, remedy: str) -> ValueError:
    return ValueError(f"Cannot export {name!r}: {cause}. {remedy}.")


def find_schemes(weights: dict[str, ScaledArray], tiles_only: bool) -> dict[str, Scheme]:
    """The scheme of each weight.

    A weight that is no larger than one block does not tell the size of its blocks, so that is taken
    from the other weights. With `tiles_only`, the layout has no scheme but two-dimensional blocks.
    """
    for name, x in weights.items():
        _check_linear(name, x)
    sizes = [x.block_shape for x in weights.values() if x.block_shape]
    groups = {columns for rows, columns in sizes if rows == 1 and columns > 1}
    tiles = [size for size in sizes if 1 not in size]
    tile = (_tile_length(tiles, axis=0), _tile_length(tiles, axis=1))
    small_is_tile = tiles_only or any(max(size) > 1 for size in tiles)
    return {name: _scheme(name, x, groups, tile, small_is_tile) for name, x in weights.items()}


def _tile_length(tiles: list[tuple[int, ...]], axis: int) -> int:
    lengths = [tile[axis] for tile in tiles if tile[axis] > 1]
    return max(lengths, default=USUAL_BLOCK[axis])


def _check_linear(name: str, x: ScaledArray) -> None:
    keep = "Leave it out when you quantize, with exclude=, or give its to_array()"
    if x.ndim > 2:
        raise refusal(
            name,
            f"it has the shape {x.shape}",
            "Give each matrix of a stack under its own name, as x[i]",
        )
    if x.ndim < 2 or not x.size or _EMBEDDING.search(name):
        raise refusal(name, "engines take only the matrices of linear layers quantized", keep)
    if not name.endswith(".weight"):
        raise refusal(
            name,
            "engines look for a quantized matrix under LAYER.weight",
            "Give it its name in PyTorch",
        )


def _scheme(
    name: str, x: ScaledArray, groups: Collection[int], tile: tuple[int, int], small_is_tile: bool
) -> Scheme:
    """The scheme of one weight, in a model that has these lengths of `groups` and this `tile`."""
    dtype = _checked_data_dtype(name, x)
    outputs, inputs = x.shape
    rows, columns = x.block_shape or (-1, -1)
    if outputs == 1 and x.block_shape:
        rows = 1
    if columns == 1:
        raise refusal(
            name,
            f"its blocks {x.block_shape} run along the first axis, and engines take (outputs, "
            "inputs)",
            "Give the transpose of a JAX kernel, as x.T, or quantize in blocks along the inputs",
        )
    group = None
    if rows == 1:
        group = inputs if columns < 0 else columns
        _check_whole_groups(name, inputs, group, dtype)
    if dtype == E2M1:
        return _fp4_scheme(name, x, group)

    kind = _KINDS[dtype]
    if kind == "fp8" and group == MX_GROUP and x.scale.dtype == E8M0:
        return Scheme("mxfp8", "group", (1, MX_GROUP))
    if group:
        row_is_one_group = kind == "int4" and group in {*groups, _USUAL_INT4_GROUP}
        if columns > 0 or row_is_one_group:
            return Scheme(kind, "group", (1, group))
        return Scheme(kind, "channel")
    is_one_tile = kind == "fp8" and small_is_tile and outputs <= tile[0] and inputs <= tile[1]
    if (rows, columns) == (-1, -1) and not is_one_tile:
        return Scheme(kind, "tensor")
    if kind != "fp8":
        cause = f"engines take {kind} by rows or in groups, not in blocks of {x.block_shape}"
        remedy = "Quantize the original weight with block_shape=(1, -1) or (1, 128)"
        raise refusal(name, cause, remedy)
    if rows <= 0:
        rows = max(tile[0], outputs)
    if columns <= 0:
        columns = max(tile[1], inputs)
    return Scheme(kind, "block", (rows, columns))


def _checked_data_dtype(name: str, x: ScaledArray) -> np.dtype:
    dtype = jax.tree.leaves(x)[0].dtype
    if x.levels is None and (dtype in _KINDS or dtype == E2M1):
        return dtype
    stored = "a table of levels, such as NF4's" if x.levels else f"{dtype} data"
    remedy = (
        'Quantize the original weight to "e4m3", "int8", "int4" or "nvfp4", or give its to_array()'
    )
    raise refusal(name, f"no layout holds {stored}", remedy)


def _check_whole_groups(name: str, inputs: int, group: int, dtype: np.dtype) -> None:
    if inputs % group == 0:
        return
    if dtype == E2M1:
        fitting = "another format"
    else:
        fitting = f"block_shape=(1, {np.gcd(inputs, group)})"
    cause = f"its {inputs} inputs are no multiple of its groups of {group}"
    remedy = f"Quantize the original weight with {fitting}, or leave it unquantized"
    raise refusal(name, cause, remedy)


def _fp4_scheme(name: str, x: ScaledArray, group: int | None) -> Scheme:
    scale = x.scale
    if group == MX_GROUP and scale.dtype == E8M0:
        return Scheme("mxfp4", "group", (1, MX_GROUP))
    if (
        group == NVFP4_GROUP
        and isinstance(scale, ScaledArray)
        and scale.data.dtype == E4M3
        and scale.scale.size == 1
    ):
        return Scheme("nvfp4", "tensor_group", (1, NVFP4_GROUP))
    raise refusal(
        name,
        f"it has blocks of {x.block_shape}, and engines take FP4 as NVFP4 in (1, 16) under one "
        "outer scale, or as MXFP4 in (1, 32)",
        'Quantize the original weight, as (outputs, inputs), to "nvfp4" or "mxfp4" with its '
        "default blocks",
    )


def outer_scale(x: ScaledArray) -> np.float32:
    """The one scale over the scales of an NVFP4 weight."""
    outer = jax.tree.leaves(x)[2]
    return np.float32(on_host(outer).item())


def encode(name: str, x: ScaledArray, scheme: Scheme) -> dict[str, Writable]:
    """The tensors of `x` by the suffix of their names.

    The codes reach the host when they are written.
    """
    data = jax.tree.leaves(x)[0]
    outputs, inputs = x.shape
    if scheme.strategy == "tensor":
        grid: tuple[int, ...] = (1,)
    else:
        grid = geometry.grid(x.block_shape or (-1, -1), x.shape)
    factors = _factors(name, x, scheme).reshape(grid)
    if data.dtype == E4M3 and ((on_host(data).view(np.uint8) & _E4M3_NAN) == _E4M3_NAN).any():
        raise _not_finite(name)
    if scheme.is_in_words:
        shape = (outputs, packing.ceil_div(inputs * scheme.bits, 32))
        words = Pending(
            lambda: packing.pack_words(on_host(data), scheme.bits), np.dtype(np.int32), shape
        )
        return {"_packed": words, "_scale": factors, "_shape": np.array(x.shape, np.int64)}
    if data.dtype != E2M1:
        return {"": data, "_scale": factors}
    shape = (outputs, inputs // 2)
    pairs = Pending(lambda: packing.pack_nibbles(on_host(data)), np.dtype(np.uint8), shape)
    if scheme.kind == "mxfp4":
        return {"_packed": pairs, "_scale": factors}
    outer = outer_scale(x)
    if not _TINY <= outer <= 1 / _TINY:
        raise _not_finite(name)
    divisor = np.reshape(np.float32(1) / outer, 1)
    return {"_packed": pairs, "_scale": factors, "_global_scale": divisor}


def _factors(name: str, x: ScaledArray, scheme: Scheme) -> np.ndarray:
    """The scales as the scheme stores them, or in float32 where it leaves the dtype open."""
    _, *levels = jax.tree.leaves(x)
    stored = on_host(levels[0])
    if not np.isfinite(stored.astype(np.float32)).all():
        raise _not_finite(name)
    if scheme.kind.startswith("mx"):
        return stored.view(np.uint8)
    if scheme.kind == "nvfp4":
        return stored
    if len(levels) > 1 or not np.array_equal(stored.astype(FLOAT32).astype(stored.dtype), stored):
        raise refusal(
            name,
            "one float32 tensor cannot hold its scales",
            "Quantize the original weight in float32",
        )
    factors = stored.astype(FLOAT32)
    low = factors < _TINY
    if low.any():
        # E8M0 gives a block of zeros 2^-127, which is subnormal in float32. Any other scale means
        # the same there.
        used = np.asarray(geometry.block_max(jnp.asarray(on_host(x.data) != 0), x.block_shape))
        if (low & used.reshape(low.shape)).any():
            raise refusal(
                name, "a scale lies below float32's normal range", "Quantize it with float32 scales"
            )
    return np.maximum(factors, _TINY)


def _not_finite(name: str) -> ValueError:
    return refusal(
        name, "it holds NaN or an infinity", "Find where the original weight stopped being finite"
    )
