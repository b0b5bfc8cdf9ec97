"""`export`: a model's folder as serving engines read it."""

import json
import numbers
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_scalify import ScaledArray
from jax_scalify.nn._checkpoint.paths import dotted, plain_path
from jax_scalify.nn._engines import layouts
from jax_scalify.nn._engines.layouts import Model
from jax_scalify.nn._engines.schemes import refusal
from jax_scalify.nn._engines.settings import QUANTIZATION_KEYS, quantization_section
from jax_scalify.nn._files.atomic import new_folder
from jax_scalify.nn._files.container import (
    DTYPES,
    METADATA,
    RECIPROCAL_KEY,
    Writable,
    byte_count,
    write_file,
)
from jax_scalify.nn._files.shards import INDEX, read_json
from jax_scalify.typing import Leaf, PyTree

_LAYOUTS = {
    "compressed-tensors": layouts.compressed_tensors,
    "fp8": layouts.fine_grained,
    "finegrained-fp8": layouts.fine_grained,
    "fine-grained-fp8": layouts.fine_grained,
}


def export(
    folder: str | os.PathLike[str],
    tensors: PyTree,
    config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    layout: str = "compressed-tensors",
    *,
    activations: str | None = None,
    max_shard_bytes: int = 5_000_000_000,
    strict: bool = True,
) -> None:
    """Write a model's folder for Transformers and other serving engines.

    The folder holds sharded safetensors, their index and a config.json, and appears only once it is
    whole. Codes and scales are written as they are, with checksums.

    Args:
        folder: A folder that is empty or does not exist.
        tensors: Arrays by their names in PyTorch. The paths of a nested tree are joined by dots.
            Each ScaledArray is the `LAYER.weight` of a linear layer, as `(outputs, inputs)`. A
            tensor `LAYER.input_scale` has the engine quantize that layer's inputs under this static
            scale.
        config: The model's config as a dict, or the path of its config.json. Its
            `quantization_config` is written anew, and keeps only its `kv_cache_scheme`.
        layout: "compressed-tensors", whose schemes are read off the ScaledArrays, or "fp8" for
            Transformers' fine-grained FP8.
        activations: "dynamic" has the engine quantize the inputs of 8-bit and MX layers too, as
            "fp8" always does.
        max_shard_bytes: The size at which a new shard begins. A weight and its scales share a
            shard.
        strict: Whether to refuse what an engine would change or has no kernel for, such as layers
            that vLLM fuses and that differ in their schemes. Pass False for a model that only
            Transformers or `load` is to read.

    Raises:
        ValueError: If a tensor does not fit the layout or the engines, or the folder is not empty.
            Nothing has been written then.

    Examples:
        >>> weight = jsa.quantize(jnp.ones((4, 8)), "e4m3", block_shape=(1, -1))
        >>> jsa.nn.export("model", {"proj.weight": weight})
        >>> sorted(jsa.nn.load("model", raw=True))
        ['proj.weight', 'proj.weight_scale']
    """
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(
            "The first argument of export(folder, tensors) must be a path, got a "
            f"{type(folder).__name__}."
        )
    convert = _layout_named(layout)
    if activations not in (None, "dynamic"):
        raise ValueError(
            f'activations must be None or "dynamic", got {activations!r}. For static ones give '
            "input_scale."
        )
    if not isinstance(max_shard_bytes, numbers.Real) or not max_shard_bytes > 0:
        raise ValueError(
            f"max_shard_bytes must be a positive number of bytes, got {max_shard_bytes!r}."
        )

    named = _named(tensors)
    weights = {name: x for name, x in named.items() if isinstance(x, ScaledArray)}
    plain = {name: x for name, x in named.items() if not isinstance(x, ScaledArray)}
    given = _read_config(config)
    earlier = quantization_section(given, "the config") or {}
    model = Model(weights, plain, _own_config(given), activations == "dynamic", earlier)
    if "lm_head.weight" in weights and model.config.get("tie_word_embeddings"):
        cause = "the config ties it to the embedding, which an engine uses instead"
        remedy = "Leave it out, or set tie_word_embeddings to False in the config"
        raise refusal("lm_head.weight", cause, remedy)
    new_config = dict(model.config)
    if weights or model.cache_scheme():
        new_config["quantization_config"] = convert(model)
    files = _shards(model, list(named), max_shard_bytes)
    texts = {"config.json": _json(new_config), INDEX: _json(_index(files))}
    if strict and model.objections:
        name, cause, remedy = model.objections[0]
        raise refusal(name, cause, f"{remedy}. To write it as it is, pass strict=False")

    with new_folder(Path(folder).expanduser()) as draft:
        for name, text in texts.items():
            (draft / name).write_text(text, "utf-8")
        for name, shard in files.items():
            with (draft / name).open("xb") as file:
                write_file(file, shard, _shard_metadata(model, shard))


def _layout_named(layout: object) -> Callable[[Model], dict[str, Any]]:
    if isinstance(layout, str):
        name = layout.lower().replace("_", "-")
        if name in _LAYOUTS:
            return _LAYOUTS[name]
    raise ValueError(
        f'Unknown layout {layout!r}. Use "compressed-tensors", which takes FP8, INT8, INT4, NVFP4 '
        'and MX weights and reads the scheme off the ScaledArrays, or "fp8" (also '
        '"finegrained-fp8") for FP8 in blocks.'
    )


def _named(tensors: PyTree) -> dict[str, ScaledArray | Writable]:
    """The leaves of `tensors` by their dotted paths."""
    named: dict[str, ScaledArray | Writable] = {}
    for path, x in jax.tree.leaves_with_path(tensors, is_leaf=lambda x: isinstance(x, ScaledArray)):
        name = dotted(plain_path(path))
        if type(x) is float:
            x = np.asarray(x, np.float32)
        _check_is_array(name, x)
        if name in named or name == METADATA:
            raise refusal(name, "that name is taken", "Give each tensor a name of its own")
        if _lacks_scale(x) or x.dtype not in DTYPES.values():
            remedy = (
                "Give a ScaledArray from jsa.quantize, or an array of float32, bfloat16 or float16"
            )
            raise refusal(name, f"it is a plain array of {x.dtype}", remedy)
        named[name] = x
    if not named:
        raise ValueError(
            "There is nothing to export: tensors holds no array. Give a dict of arrays by name."
        )
    return named


def _check_is_array(name: str, x: Leaf) -> None:
    if not name or not isinstance(x, ScaledArray | jax.Array | np.ndarray | np.generic):
        raise TypeError(
            f"tensors must be a dict of arrays by name, but {name or 'it'} is a {type(x).__name__}."
        )
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x)):
        raise TypeError(
            f"Cannot export the traced array {name!r}. Call export outside jit, grad and scalify."
        )


def _lacks_scale(x: ScaledArray | Writable) -> bool:
    """Whether `x` is a plain array of floats of 8 bits or fewer, which engines take for codes."""
    if isinstance(x, ScaledArray):
        return False
    return jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 2


def _read_config(config: object) -> Mapping[str, Any]:
    if config is None:
        return {}
    if isinstance(config, str | os.PathLike):
        path = Path(config).expanduser()
        if path.is_dir():
            path = path / "config.json"
        config = read_json(path)
    elif hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise TypeError(
            f"config must be a dict or the path of a config.json, got a {type(config).__name__}."
        )
    return config


def _own_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config without what it said of an earlier quantization."""
    own = {key: value for key, value in config.items() if key not in QUANTIZATION_KEYS}
    if isinstance(own.get("text_config"), Mapping):
        own["text_config"] = _own_config(own["text_config"])
    return own


def _json(content: dict[str, Any]) -> str:
    def plain(x: object) -> object:
        if isinstance(x, np.generic):
            return x.item()
        raise TypeError(
            f"The config holds {x!r}, which JSON cannot. Give it as a string or a number."
        )

    return json.dumps(content, indent=2, default=plain) + "\n"


def _size(tensors: Mapping[str, Writable]) -> int:
    return sum(byte_count(x.dtype, x.shape) for x in tensors.values())


def _shards(model: Model, order: list[str], limit: float) -> dict[str, dict[str, Writable]]:
    """The tensors of each file."""
    shards: list[dict[str, Writable]] = [{}]
    size = 0
    for name in order:
        parts = _stored_parts(model, name)
        if shards[-1] and parts and size + _size(parts) > limit:
            shards.append({})
            size = 0
        shards[-1] |= parts
        size += _size(parts)
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {
        f"model-{i:05}-of-{len(shards):05}.safetensors": shard for i, shard in enumerate(shards, 1)
    }


def _stored_parts(model: Model, name: str) -> dict[str, Writable]:
    """The tensors that are written for the given tensor `name`."""
    if name in model.plain:
        return {name: model.plain[name]}
    if name not in model.parts:
        return {}  # The layout has made it a part of a weight, as it does with an input's scale.
    for other in model.plain:
        if other.startswith(f"{name}_"):
            cause = f"an engine would take it for a part of the ScaledArray {name!r}"
            raise refusal(other, cause, "Leave it out")
    return model.parts[name]


def _index(files: dict[str, dict[str, Writable]]) -> dict[str, Any]:
    size = sum(_size(shard) for shard in files.values())
    places = {name: file for file, shard in files.items() for name in shard}
    return {"metadata": {"total_size": size}, "weight_map": places}


def _shard_metadata(model: Model, shard: dict[str, Writable]) -> dict[str, str]:
    metadata = {"format": "pt"}
    for key, text in model.metadata.items():
        if key.removeprefix(RECIPROCAL_KEY) in shard:
            metadata[key] = text
    return metadata
