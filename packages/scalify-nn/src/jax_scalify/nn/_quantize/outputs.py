"""Where a quantized model goes: a folder for serving engines, or a GGUF file for llama.cpp.

Both take the tensors a few at a time, and keep none in memory while the next are rounded.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from jax_scalify.nn._checkpoint.api import load, save
from jax_scalify.nn._checkpoint.exporting import export
from jax_scalify.nn._files.atomic import new_folder, replacing
from jax_scalify.nn._gguf.file import Layout, Reader, Writer
from jax_scalify.nn._gguf.vocabulary import Vocabulary
from jax_scalify.nn._llama.architecture import Architecture
from jax_scalify.nn._llama.chat import Chat
from jax_scalify.nn._llama.files import ModelFiles
from jax_scalify.nn._llama.weights import open_weights
from jax_scalify.nn._quantize.layers import Tensors


class Output(Protocol):
    def add(self, tensors: Tensors) -> None:
        """Take the next tensors of the model."""

    def written(self) -> contextlib.AbstractContextManager[Tensors]:
        """Finish the output, and read it back."""

    def size(self) -> int:
        """The bytes of the files that hold the weights."""


@contextlib.contextmanager
def draft_of(path: Path, is_gguf: bool) -> Iterator[Path]:
    """A hidden file or folder, which becomes `path` if the block ends well."""
    if not is_gguf:
        with new_folder(path) as folder:
            yield folder
        return
    _check_unused(path)
    with replacing(path) as file:
        yield Path(file.name)
        _check_unused(path)


def _check_unused(path: Path) -> None:
    if os.path.lexists(path):
        raise ValueError(
            f"Cannot write to {path}: it exists, and nothing is overwritten. Give a new name."
        )


class Folder:
    """A folder in the compressed-tensors layout. Its parts wait on disk until all are there."""

    def __init__(
        self,
        draft: Path,
        files: ModelFiles,
        model: Architecture,
        activations: str | None,
        strict: bool,
    ) -> None:
        self._draft = draft
        self._files = files
        self._model = model
        self._activations = activations
        self._strict = strict
        self._parts: list[Path] = []

    def add(self, tensors: Tensors) -> None:
        self._parts.append(self._draft / f"part-{len(self._parts)}")
        save(self._parts[-1], dict(tensors))

    def written(self) -> contextlib.AbstractContextManager[Tensors]:
        tensors: dict[str, object] = {}
        for part in self._parts:
            tensors |= load(part)
            part.unlink()
        config = self._files.config()
        export(self._draft, tensors, config, activations=self._activations, strict=self._strict)
        self._files.copy_companions(self._draft)
        return open_weights(self._draft, self._model)

    def size(self) -> int:
        return sum(file.stat().st_size for file in self._draft.glob("*.safetensors"))


class Gguf:
    """A GGUF file."""

    def __init__(self, draft: Path, layout: Layout, chat: Chat, title: str) -> None:
        self._draft = draft
        self._layout = layout
        self._writer = Writer(draft, layout, Vocabulary.of(chat, layout.model.vocabulary), title)

    def add(self, tensors: Tensors) -> None:
        self._writer.add(tensors)

    def written(self) -> contextlib.AbstractContextManager[Tensors]:
        self._writer.close()
        return contextlib.nullcontext(Reader(self._draft, self._layout))

    def size(self) -> int:
        return self._draft.stat().st_size
