"""Finding a checkpoint's files from a path, and reading the JSON files beside them."""

import json
import re
from contextlib import ExitStack
from pathlib import Path, PureWindowsPath
from typing import Any

from jax_scalify.nn._files.container import RECIPROCAL_KEY, Source, open_file, with_checksums
from jax_scalify.nn._files.limit import read_within_limit

INDEX = "model.safetensors.index.json"
# These patterns skip hidden names, which macOS leaves beside each file in an archive.
_INDEXES = "[!.]*.safetensors.index.json"
_WEIGHTS = "[!.]*.safetensors"
_SHARD = re.compile(r"(.+)-\d+-of-(\d+)\.safetensors")


def open_checkpoint(path: Path, files: ExitStack) -> Source:
    """The tensors of a file, an index or a folder."""
    if path.is_dir():
        return _open_folder(path, files)
    if path.name.endswith(".index.json") or _is_json(path):
        return _open_index(path, files)
    return open_file(path, files)


def _is_json(path: Path) -> bool:
    """Whether a file that is named `.json` holds JSON, given that `save` takes any name.

    A safetensors file starts with its header's length in 8 bytes, of which the last four are zero.
    """
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(8)[4:] != bytes(4)


def _open_folder(folder: Path, files: ExitStack) -> Source:
    indexes = sorted(folder.glob(_INDEXES))
    weights = sorted(folder.glob(_WEIGHTS))
    standard = [path for path in indexes + weights if path.name in (INDEX, "model.safetensors")]
    expected = _stated_shard_count(weights)
    if not standard and not indexes and expected is not None:
        if len(weights) != expected:
            raise ValueError(
                f"{folder} has {len(weights)} of its {expected} shards. Copy it again."
            )
        return _merge(folder / INDEX, [open_file(path, files) for path in weights], homes={})
    if len(standard) == 2 and set(_weight_map(standard[0]).values()) == {standard[1].name}:
        standard.pop()  # The two are one checkpoint: a single shard, and its index.
    candidates = standard or indexes or weights
    if not candidates:
        raise ValueError(
            f"{folder} has no safetensors file and no index. Give a model's folder, or a file."
        )
    if len(candidates) > 1:
        raise ValueError(
            f"{folder} has several checkpoints: {[path.name for path in candidates]}. Give one's "
            "path."
        )
    return open_checkpoint(candidates[0], files)


def _stated_shard_count(paths: list[Path]) -> int | None:
    """The N in the names, if all files are named `STEM-i-of-N.safetensors` with one stem and N."""
    sets = set()
    for path in paths:
        match = _SHARD.fullmatch(path.name)
        if match is None:
            return None
        sets.add(match.groups())
    if len(sets) != 1:
        return None
    _, count = sets.pop()
    return int(count)


def _open_index(index: Path, files: ExitStack) -> Source:
    places = _weight_map(index)
    shards = {}
    for name in sorted(set(places.values())):
        # Judged by the name alone: the files of a model hub's cache are links that lead out of
        # their folder.
        if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            raise ValueError(
                f"{index} lists the shard {name!r}, which is outside its folder. Keep shards "
                "beside it."
            )
        if not (index.parent / name).is_file():
            raise ValueError(
                f"{index} lists the shard {name!r}, which is missing. Copy the whole folder again."
            )
        shards[name] = open_file(index.parent / name, files)
    for tensor, name in places.items():
        if tensor not in shards[name].tensors:
            raise ValueError(
                f"{index} puts {tensor!r} in {name!r}, which lacks it. Copy the whole folder again."
            )
    homes = {tensor: shards[name] for tensor, name in places.items()}
    return _merge(index, list(shards.values()), homes)


def _merge(index: Path, shards: list[Source], homes: dict[str, Source]) -> Source:
    """All shards as one source. A tensor that is in `homes` is taken only from that shard."""
    tensors = {}
    for shard in shards:
        for name, tensor in with_checksums(shard).tensors.items():
            if homes.get(name, shard) is not shard:
                continue
            if name in tensors:
                raise ValueError(
                    f"Two shards in {index.parent} hold {name!r}. Remove the one that does not "
                    "belong."
                )
            tensors[name] = tensor
    notes = {}
    for shard in shards:
        for key, text in shard.metadata.items():
            if key.startswith(RECIPROCAL_KEY):
                notes[key] = text
    return Source(index, tensors, notes)


def _weight_map(index: Path) -> dict[str, str]:
    places = read_json(index).get("weight_map")
    if not (
        isinstance(places, dict)
        and places
        and all(isinstance(name, str) for name in places.values())
    ):
        raise ValueError(
            f"{index} has no 'weight_map' from tensor names to file names. "
            "Give model.safetensors.index.json, or the model's folder."
        )
    return places


def held_by_other_shards(source: Source) -> set[str]:
    """The names of the tensors that `source` lacks, if it is one shard of a larger checkpoint."""
    names: set[str] = set()
    for index in source.path.parent.glob(_INDEXES):
        places = _weight_map(index)
        if source.path.name in places.values():
            names.update(places)
    return names - source.tensors.keys()


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file. A key that has two different values is an error."""

    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, value in pairs:
            if members.setdefault(key, value) is not value and members[key] != value:
                raise ValueError(f"{key!r} has two values")
        return members

    raw = read_within_limit(path, "Check that it is the model's JSON file, and copy it again.")
    try:
        # Given bytes, `json` detects UTF-16, UTF-32 and byte order marks.
        content = json.loads(raw, object_pairs_hook=unambiguous)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{path} is not valid JSON: {error}. Correct it, or copy it again."
        ) from None
    if not isinstance(content, dict):
        raise ValueError(
            f"{path} must hold a JSON object, not a {type(content).__name__}. Copy it again."
        )
    return content
