"""What the JSON files beside another tool's checkpoint say about its quantization."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jax_scalify.nn._engines.vocabulary import FP8_ONLY, unknown_settings
from jax_scalify.nn._files.shards import read_json

QUANTIZATION_KEYS = ("quantization_config", "compression_config")


@dataclass(frozen=True)
class Settings:
    """What a checkpoint says about its own quantization.

    Attributes:
        given: Whether the checkpoint says that it is quantized.
        blocks: Each block size of weights that it names.
        exponents: Whether it says that scales of one byte are E8M0.
        groups: Each length of groups that it names.
        bits: Each width of integer weights that it names.
        asymmetric: Whether it says that all integer weights have zero points.
        unknown: A setting that we do not understand, if any.
        fp8_only: Its method, if we read only the FP8 weights of that one.
    """

    given: bool = False
    blocks: tuple[tuple[int, ...], ...] = ()
    exponents: bool = False
    groups: tuple[int, ...] = ()
    bits: tuple[int, ...] = ()
    asymmetric: bool = False
    unknown: str | None = None
    fp8_only: str | None = None


def read_settings(folder: Path) -> Settings:
    config = quantization_config(folder)
    groups = _members(config.get("config_groups"))
    weights = [group["weights"] for group in groups if isinstance(group.get("weights"), dict)]
    integers = [each for each in weights if each.get("type", "int") == "int"]
    layers = [config, *weights, *_members(config.get("quantized_layers"))]
    lengths = {int(each["group_size"]) for each in layers if _is_count(each.get("group_size"))}
    method = config.get("quant_method")
    return Settings(
        given=bool(config),
        blocks=tuple(_block_sizes(config, weights, folder)),
        exponents=config.get("scale_fmt") == "ue8m0",
        groups=tuple(sorted(lengths)),
        bits=tuple(each.get("num_bits", 8) for each in integers),
        asymmetric=bool(integers) and all(each.get("symmetric") is False for each in integers),
        unknown=next(unknown_settings(config), None),
        fp8_only=method if method in FP8_ONLY else None,
    )


def _members(section: object) -> list[dict[str, Any]]:
    """The objects in a JSON object."""
    if not isinstance(section, dict):
        return []
    return [member for member in section.values() if isinstance(member, dict)]


def quantization_section(config: Mapping[str, Any], where: object) -> dict[str, Any] | None:
    """The section on quantization in a model's config, which an error names as `where`."""
    for model in (config, config.get("text_config")):
        for key in QUANTIZATION_KEYS:
            if isinstance(model, Mapping) and model.get(key) is not None:
                return _object(model[key], key, where)
    return None


def quantization_config(folder: Path) -> dict[str, Any]:
    """The section on quantization from config.json, or else from ModelOpt's own file.

    It is empty if the model is not quantized.
    """
    path = folder / "config.json"
    if path.is_file():
        found = quantization_section(read_json(path), path)
        if found is not None:
            return found
    path = folder / "hf_quant_config.json"
    if path.is_file():
        content = read_json(path)
        section = _object(content.get("quantization", content), "quantization", path)
        if section.get("quant_algo"):
            return {"quant_method": "modelopt", **section}
    return {}


def _object(value: Any, key: str, where: object) -> dict[str, Any]:
    if hasattr(value, "to_dict"):  # as in a config of Transformers
        value = value.to_dict()
    if not isinstance(value, Mapping):
        raise ValueError(f"{key} in {where} must be an object, got {value!r}.")
    return dict(value)


def _block_sizes(
    config: dict[str, Any], weights: list[dict[str, Any]], folder: Path
) -> Iterator[tuple[int, ...]]:
    """The model's block size, or those of compressed-tensors' groups."""
    named = [config.get("weight_block_size")]
    for each in weights:
        if each.get("strategy") in ("group", "tensor_group"):
            named.append([1, each.get("group_size")])
        else:
            named.append(each.get("block_structure"))
    for size in named:
        if size is None:
            continue
        if not (isinstance(size, list) and len(size) == 2 and all(map(_is_count, size))):
            raise ValueError(
                f"The block size in {folder / 'config.json'} must be two positive integers, "
                f"such as [128, 128], got {size!r}."
            )
        yield tuple(int(n) for n in size)


def _is_count(n: object) -> bool:
    """Whether a JSON value is a whole number from 1 on, such as 128 or 128.0."""
    if isinstance(n, bool) or not isinstance(n, int | float):
        return False
    return n >= 1 and n % 1 == 0
