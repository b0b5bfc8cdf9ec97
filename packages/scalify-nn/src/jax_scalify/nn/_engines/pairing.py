"""Finds the tensors that make up each quantized weight of another tool's checkpoint."""

import contextlib
import functools
import re
from collections import defaultdict

from jax_scalify import ScaledArray
from jax_scalify.nn._engines.settings import Settings, read_settings
from jax_scalify.nn._engines.weights import (
    E2M1,
    FUSED_SCALE,
    PARTS,
    Weight,
    check_understood,
    incomplete,
    is_fp8,
    unreadable,
)
from jax_scalify.nn._files import shards
from jax_scalify.nn._files.container import Source, Tensor, with_checksums
from jax_scalify.nn._files.pending import Pending

# All multiply the weight: `_scale_inv` is the inverse of the factor that quantizing applied.
_SUFFIXES = ("_scale", "_scale_inv", FUSED_SCALE)
_BLOCKS = re.compile(r"(.+)([._])blocks")
_LIKE_A_SCALE = re.compile(r"scale|absmax|SCB|codebook")
_OF_ACTIVATIONS = re.compile(r"input|output|act|^[qkv]+_scale|prob")
_LIKE_A_WEIGHT = re.compile(r"weight|kernel|W_q|codes|data|^w$", re.IGNORECASE)


def as_stored(source: Source) -> dict[str, Pending]:
    tensors = with_checksums(source).tensors
    return {name: tensor.pending() for name, tensor in sorted(tensors.items())}


def pair_scales(source: Source, plain: set[str]) -> dict[str, Pending | ScaledArray]:
    """The tensors by name, with each quantized weight as one ScaledArray.

    A weight whose codes and scale are both named in `plain` is left as it is stored.
    """
    source = with_checksums(source)
    tensors = source.tensors
    tree: dict[str, Pending | ScaledArray] = dict(as_stored(source))
    candidates = [x for x in tensors.values() if _may_be_codes(x)]
    settings = _settings(source, has_codes=bool(candidates))
    wants_codes = bool(candidates) and all(x.name in plain for x in candidates)
    # A config speaks of the model beside it, and not of an adapter or an optimizer's state.
    if source.path.name.startswith("model") and not wants_codes:
        check_understood(source, settings)
    elsewhere = functools.cache(lambda: shards.held_by_other_shards(source))
    unpaired = []
    for codes in candidates:
        name, spellings = _names(codes.name)
        scales = [each for each in spellings if each in tensors]
        if not scales:
            _check_not_split(source, codes, elsewhere().intersection(spellings))
            unpaired.append(codes)
            continue
        if {codes.name, scales[0]} <= plain:
            continue
        _check_one_scale(source, scales)
        parts = [stem + part for stem in (name, f"{name}_weight") for part in PARTS]
        _check_not_split(source, codes, elsewhere().intersection(parts))
        if name != codes.name and name in tensors:
            raise _both(source, name, codes.name)
        weight = Weight(name, codes, tensors[scales[0]], source, settings)
        x = weight.read()
        for part in weight.used:
            tree.pop(part, None)
        tree[name] = x
    _check_unpaired([x for x in unpaired if x.name in tree], source, settings, plain)
    for name in tree:
        _check_has_weight(source, name)
    return dict(sorted(tree.items()))


def _settings(source: Source, has_codes: bool) -> Settings:
    """The settings beside a checkpoint. One without codes loads even if they cannot be read."""
    if has_codes:
        return read_settings(source.path.parent)
    with contextlib.suppress(ValueError, OSError):
        return read_settings(source.path.parent)
    return Settings()


def _may_be_codes(x: Tensor) -> bool:
    if x.name.endswith(_SUFFIXES + PARTS):
        return False
    is_integer_matrix = x.dtype.kind in "iu" and x.dtype.itemsize <= 4 and len(x.shape) >= 2
    return is_fp8(x.dtype) or x.dtype == E2M1 or is_integer_matrix


def _names(codes: str) -> tuple[str, list[str]]:
    """The name of the weight whose codes have this name, and the names that its scale may have."""
    match = _BLOCKS.fullmatch(codes)
    if match:
        name, separator = match.groups()
        return name, [f"{name}{separator}scales"]
    name = codes.removesuffix("_packed")
    spellings = [name + suffix for suffix in (*_SUFFIXES, ".scale")]
    if name.rpartition(".")[2] == "weight":
        spellings.append(name.removesuffix("weight") + "scale")
    return name, spellings


def _check_one_scale(source: Source, scales: list[str]) -> None:
    """Refuse two tensors that could each be the scale.

    A name such as `weight_scale` wins over a bare `scale` beside it, which may be anything.
    """
    if len(scales) < 2:
        return
    first, second = scales[:2]
    first_wins = first.endswith(_SUFFIXES) and not second.endswith(_SUFFIXES)
    if not first_wins:
        raise _both(source, first, second)


def _both(source: Source, first: str, second: str) -> ValueError:
    return ValueError(f"{source.path} has both {first!r} and {second!r}. Remove one of them.")


def _check_not_split(source: Source, codes: Tensor, in_other_shards: set[str]) -> None:
    if in_other_shards:
        part = min(in_other_shards)
        what = f"the weight {codes.name!r} without its scale or other part {part!r}"
        raise incomplete(source, what)


def _check_has_weight(source: Source, name: str) -> None:
    """Refuse a tensor that is named as the scale of a weight that is not there."""
    owner = name.removesuffix("_inv").removesuffix("_scale")
    is_scale = owner != name and owner.endswith(".weight")
    if is_scale and not {owner, f"{owner}_packed"} & source.tensors.keys():
        raise incomplete(source, f"the scale {name!r} without its weight")


def _check_unpaired(
    unpaired: list[Tensor], source: Source, settings: Settings, plain: set[str]
) -> None:
    """Narrow tensors are plain arrays only if nothing suggests that they stand for other values."""
    beside = defaultdict(list)
    for name in source.tensors:
        module, _, leaf = name.rpartition(".")
        if _LIKE_A_SCALE.search(leaf) and not _OF_ACTIVATIONS.search(leaf):
            beside[module].append(name)
    for x in unpaired:
        module, _, leaf = x.name.rpartition(".")
        floats = x.dtype.kind not in "iu"
        packed = leaf.endswith(("_packed", "blocks"))
        suspects = [name for name in beside[x.name] + beside[module] if name != x.name]
        has_own_scale = any(name.startswith(f"{x.name}_") for name in suspects)
        is_quantized_matrix = floats and settings.given and len(x.shape) > 1
        if not (packed or has_own_scale or is_quantized_matrix or _LIKE_A_WEIGHT.search(leaf)):
            continue
        if x.name in plain and (not floats or suspects):
            continue
        if not floats:
            check_understood(source, settings, is_fp8=False)
        # At the top level, an unrelated tensor may well be called a scale.
        if suspects and (module or leaf == "weight" or has_own_scale):
            raise unreadable(
                source, f"{x.name!r} as {x.dtype} beside {suspects[0]!r}, a layout of scales"
            )
        is_weight = packed or leaf.endswith("weight") or is_quantized_matrix
        if leaf == "weight_packed" or (settings.given and is_weight):
            raise incomplete(source, f"the quantized weight {x.name!r} without its scale")
