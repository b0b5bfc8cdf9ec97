"""A model's files, in a folder or on the Hugging Face hub.

Weights are fetched last, and only on request.
"""

import contextlib
import importlib
import json
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from jax_scalify.nn._files.shards import INDEX, read_json
from jax_scalify.nn._llama.architecture import Architecture
from jax_scalify.nn._llama.weights import Weights, open_weights

# What an engine needs beside the weights, and the terms under which they may be passed on.
_COMPANIONS = (
    "tokenizer*.json",
    "tokenizer.model*",
    "tekken.json",
    "vocab.*",
    "merges.txt",
    "*_tokens*.json",
    "chat_template.*",
    "additional_chat_templates/*",
    "generation_config.json",
    "LICEN[CS]E*",
    "NOTICE*",
    "USE_POLICY*",
)
# These say which files hold the weights, and how.
_LISTS = (INDEX, "hf_quant_config.json")


@dataclass
class ModelFiles:
    """The files of one model.

    Attributes:
        folder: The user's own folder, or one in the hub's cache.
        name: The model's name on the hub, or None if the folder is the user's own.
    """

    folder: Path
    name: str | None
    _has_companions: bool = False

    @classmethod
    def find(cls, model: str) -> Self:
        """Find a model by its folder or its name. From the hub this fetches config.json alone."""
        path = Path(model).expanduser()
        if path.is_dir():
            if not (path / "config.json").is_file():
                raise ValueError(
                    "it has no config.json. Give the folder of a model in Transformers' layout."
                )
            return cls(path, None)
        if path.exists():
            raise ValueError("it is a file. Give the model's folder.")
        if model.startswith((".", "/", "~")) or model.count("/") > 1:
            raise ValueError(
                "there is no such folder. Give a model's folder, or its name on the hub."
            )
        hub = library("huggingface_hub")
        with _from_hub():
            return cls(Path(hub.hf_hub_download(model, "config.json")).parent, model)

    def config(self) -> dict[str, Any]:
        """The model's config.json."""
        return read_json(self.folder / "config.json")

    def optional_json(self, name: str) -> dict[str, Any]:
        """The content of one of the files that come with the tokenizer, or nothing."""
        path = self.folder / name
        return read_json(path) if path.is_file() else {}

    def tokenizer(self) -> Any:
        """A tokenizer of the optional library `tokenizers`. This fetches all but the weights."""
        tokenizers = library("tokenizers")
        self._fetch_companions(required=["tokenizer.json"])
        path = self.folder / "tokenizer.json"
        if not path.is_file():
            raise ValueError(
                "it has no tokenizer.json. Transformers writes one: "
                "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)."
            )
        content = json.dumps(read_json(path) | {"truncation": None, "padding": None})
        try:
            tokenizer = tokenizers.Tokenizer.from_str(content)
            # From version 1 on, a tokenizer must be compiled before it encodes.
            return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # The library has no class of its own.
            raise ValueError(f"{path} is not a tokenizer: {error}. Copy it again.") from None

    def weights(self, model: Architecture) -> AbstractContextManager[Weights]:
        """Fetch and open the weights."""
        self._fetch_companions(required=[])
        names = self._weight_files()
        self._fetch(names, required=names)
        return open_weights(self.folder, model)

    def copy_companions(self, target: Path) -> None:
        for pattern in _COMPANIONS:
            for file in filter(Path.is_file, self.folder.glob(pattern)):
                copy = target / file.relative_to(self.folder)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(file, copy)

    def _weight_files(self) -> list[str]:
        if (self.folder / INDEX).is_file():
            places = read_json(self.folder / INDEX).get("weight_map")
            if isinstance(places, dict):
                return sorted({str(file) for file in places.values()})
        return ["model.safetensors"]

    def _fetch_companions(self, required: list[str]) -> None:
        if not self._has_companions:
            self._fetch(["config.json", *_COMPANIONS, *_LISTS], required)
            self._has_companions = True

    def _fetch(self, patterns: list[str], required: list[str]) -> None:
        """Fetch the files that match. Offline, the cache need only have the `required` ones."""
        if self.name is None:
            return
        hub = library("huggingface_hub")
        with _from_hub():
            try:
                # The cache names a folder by its commit, so all files come from that of the config.
                hub.snapshot_download(self.name, revision=self.folder.name, allow_patterns=patterns)
            except (hub.errors.LocalEntryNotFoundError, hub.errors.OfflineModeIsEnabled):
                if not all((self.folder / name).is_file() for name in required):
                    raise


def library(name: str) -> Any:
    """A library of the extra "hub"."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ImportError(
            f'this needs {name}. Install the extra "hub": pip install gguf huggingface-hub jinja2 '
            "tokenizers"
        ) from None


@contextlib.contextmanager
def _from_hub() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its HTTP client's errors share no base with its own.
        lines = [line for line in str(error).splitlines() if line.strip()]
        cause = lines[0] if lines else type(error).__name__
        raise ValueError(
            f"it is no folder, and the hub did not give it: {cause.rstrip('.')}. "
            "Check the name and the connection. A gated model needs `hf auth login`."
        ) from None
