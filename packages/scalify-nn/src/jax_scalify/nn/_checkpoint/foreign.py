"""Other tools' checkpoints, which keep each FP8 weight and its scale as two tensors."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_scalify import ScaledArray, extend
from jax_scalify.nn._checkpoint import shards
from jax_scalify.nn._checkpoint.container import Source, Tensor
from jax_scalify.nn._checkpoint.leaves import Pending

# Both multiply the weight: `_scale_inv` is the inverse of the factor that quantizing applied.
_SUFFIXES = ("_scale", "_scale_inv")
_USUAL_BLOCK = (128, 128)


def pair_scales(source: Source) -> dict[str, Any]:
    """The tensors by name, with each FP8 weight and its scale as one ScaledArray."""
    tensors = source.tensors
    tree: dict[str, Any] = {name: Pending(x.read, x.dtype, x.shape) for name, x in sorted(tensors.items())}
    weights = [name for name, x in tensors.items() if _is_fp8(x.dtype) and not name.endswith(_SUFFIXES)]
    settings = _quantization_config(source.path.parent) if weights else {}
    blocks = list(_block_sizes(settings, source.path.parent))
    elsewhere = functools.cache(lambda: shards.held_by_other_shards(source))
    for name in weights:
        scales = [name + suffix for suffix in _SUFFIXES if name + suffix in tensors]
        if len(scales) > 1:
            raise ValueError(f"{source.path} has both {scales[0]!r} and {scales[1]!r}. Remove one of them.")
        if scales:
            _check_symmetric(source, name)
            tree[name] = _scaled(tensors[name], tensors[scales[0]], blocks)
            del tree[scales[0]]
        elif (settings and name.endswith("weight")) or any(name + suffix in elsewhere() for suffix in _SUFFIXES):
            raise _incomplete(source, f"the FP8 weight {name!r} without its scale")
    for name in tree:
        weight = name.removesuffix("_inv").removesuffix("_scale")
        # A `weight_packed` is in a format of 4 bits, which is returned as it is stored.
        if weight != name and weight.endswith(".weight") and not {weight, f"{weight}_packed"} & tensors.keys():
            raise _incomplete(source, f"the scale {name!r} without its weight")
    return tree


def _is_fp8(dtype: np.dtype) -> bool:
    return dtype.name.startswith("float8") and dtype != jnp.float8_e8m0fnu


def _incomplete(source: Source, what: str) -> ValueError:
    return ValueError(f"{source.path} has {what}. If it is one shard of several, load its folder or its index.")


def _check_symmetric(source: Source, name: str) -> None:
    zero = source.tensors.get(f"{name}_zero_point")
    if zero is not None and zero.read().astype(np.float32).any():
        raise ValueError(f"{zero.name!r} in {source.path} is not zero. Only symmetric quantization can be loaded.")


def _quantization_config(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").is_file():
        return {}
    config = shards.read_json(folder / "config.json")
    for model in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            if isinstance(model, dict) and model.get(key) is not None:
                if not isinstance(model[key], dict):
                    raise ValueError(f"{key} in {folder / 'config.json'} must be an object, got {model[key]!r}.")
                return model[key]
    return {}


def _block_sizes(settings: Any, folder: Path) -> Iterator[tuple[int, ...]]:
    """Each block size of weights that the settings name: the model's, or those of compressed-tensors' groups."""
    named = [settings.get("weight_block_size")]
    groups = settings.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        if isinstance(group, dict) and isinstance(weights := group.get("weights"), dict):
            by_group = weights.get("strategy") == "group"
            named.append([1, weights.get("group_size")] if by_group else weights.get("block_structure"))
    for size in named:
        match size:
            case None:
                pass
            case [int() | float(), int() | float()] if all(n >= 1 and n % 1 == 0 and n is not True for n in size):
                yield tuple(map(int, size))
            case _:
                raise ValueError(
                    f"The block size in {folder / 'config.json'} must be two positive integers, "
                    f"such as [128, 128], got {size!r}."
                )


def _scaled(weight: Tensor, scale: Tensor, sizes: list[tuple[int, ...]]) -> ScaledArray:
    if not jnp.issubdtype(scale.dtype, jnp.floating):
        raise ValueError(f"The scale {scale.name!r} in {scale.file.name} is {scale.dtype}. Store it as a float.")
    blocks = extend.blocks.normalize(_layout(weight, scale, sizes), weight.shape)
    grid = extend.blocks.grid(blocks, weight.shape)
    if scale.dtype == jnp.float8_e8m0fnu:
        factors = Pending(lambda: scale.read().reshape(grid), scale.dtype, grid)
    else:
        factors = Pending(lambda: _factors(weight, scale, blocks, grid), np.dtype(np.float32), grid)
    # Not `filled`: the tool may have left headroom, or shared one scale among several weights.
    return extend.assemble(Pending(weight.read, weight.dtype, weight.shape), factors, jnp.float32, blocks)


def _layout(weight: Tensor, scale: Tensor, sizes: list[tuple[int, ...]]) -> tuple[int, ...] | None:
    """The block shape under which `scale` fits `weight`."""
    if scale.shape in ((), (1,)):
        return None
    rank, inverse = len(weight.shape), scale.name.endswith("_inv")
    tiles = [(1,) * (rank - 2) + size for size in sizes or [_USUAL_BLOCK] if rank >= 2]
    fitting = {
        extend.blocks.normalize(tile, weight.shape)
        for tile in tiles
        if extend.blocks.grid(tile, weight.shape) == scale.shape
    }
    if len(fitting) == 1:
        return fitting.pop()
    # Channels run along the leading axes, as PyTorch stores a weight as (outputs, inputs).
    counts = scale.shape + (1,) * (rank - len(scale.shape))
    by_channel = len(counts) == rank and all(c in (1, n) for c, n in zip(counts, weight.shape, strict=True))
    if by_channel and not fitting and not (inverse and sizes):
        return tuple(-1 if c == 1 else 1 for c in counts) if max(counts) > 1 else None
    raise ValueError(
        f"The scale {scale.name!r} of shape {scale.shape} in {scale.file.name} does not fit its weight of shape "
        f"{weight.shape} in exactly one way, with blocks of {' or '.join(map(str, sizes or [_USUAL_BLOCK]))}. "
        "Give the block size as quantization_config.weight_block_size in config.json, beside the file."
    )


def _factors(weight: Tensor, scale: Tensor, blocks: tuple[int, ...] | None, grid: tuple[int, ...]) -> np.ndarray:
    with np.errstate(over="ignore"):
        factors = scale.read().astype(np.float32).reshape(grid)
    if (factors == 0).any():
        # Some tools give a block of zeros the scale 0, where any positive scale means the same.
        used = extend.blocks.block_max(jnp.asarray(weight.read() != 0), blocks)
        factors = np.where((factors == 0) & ~np.asarray(used), np.finfo(np.float32).tiny, factors)
    valid = np.isfinite(factors) & (factors >= np.finfo(np.float32).tiny)
    if not valid.all():
        raise ValueError(
            f"The scale {scale.name!r} in {scale.file.name} holds {factors[~valid][0]}, but a scale must be finite "
            "and positive, in the normal range of float32. Copy or quantize the model again."
        )
    return factors
