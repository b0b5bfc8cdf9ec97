"""The checkpoints of `scalify finetune`.

Batches depend on the seed and the step alone, so the state and the losses are all that a resumed
run needs.
"""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import numpy as np

from jax_scalify.nn._checkpoint import manifest
from jax_scalify.nn._checkpoint.api import load, save
from jax_scalify.nn._files import shards
from jax_scalify.nn._finetune.settings import Settings
from jax_scalify.typing import PyTree


@dataclasses.dataclass(frozen=True)
class Saved:
    """A run, apart from its arrays.

    Attributes:
        path: The checkpoint.
        settings: The settings, with no default left open.
        digests: Those of the "DATA" and of the "MODEL".
        step: How many steps it has taken.
    """

    path: Path
    settings: Settings
    digests: Mapping[str, str]
    step: int = 0

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read what the checkpoint says of its run, and none of its arrays."""
        try:
            with contextlib.ExitStack() as files:
                source = shards.open_checkpoint(path.expanduser(), files)
                tree = manifest.parse(source) if manifest.VERSION_KEY in source.metadata else {}
        except OSError as error:
            raise ValueError(
                f"cannot resume from {path}: {error.strerror}. Give a file that --save wrote."
            ) from None
        try:
            record = tree["finetune"]
            return cls(path, Settings(**record["settings"]), record["digests"], record["step"])
        except (LookupError, TypeError):
            raise ValueError(
                f"{path} is not a checkpoint of scalify finetune. Give a file that --save wrote."
            ) from None

    def check_same(self, settings: Settings, digests: Mapping[str, str]) -> None:
        """Raise unless a command with these continues this run."""
        for name, digest in digests.items():
            if digest != self.digests.get(name):
                raise ValueError(f"{self.path} was trained with another {name}. Give the same one.")
        ours, theirs = dataclasses.asdict(settings), dataclasses.asdict(self.settings)
        changed = [
            f"--{name.replace('_', '-')} {theirs[name]}, not {value}"
            for name, value in ours.items()
            if value != theirs[name]
        ]
        if changed:
            raise ValueError(
                f"{self.path} was trained with {'; '.join(changed)}. Leave those flags out to keep "
                "its settings."
            )

    def write(self, state: PyTree, losses: list[float]) -> None:
        save(self.path, self._tree(state, np.array(losses, np.float64)))

    def restore(self, like: PyTree) -> tuple[PyTree, list[float]]:
        """The state, with the shardings of `like`, and the loss of each step so far."""
        tree = load(self.path, like=self._tree(like, np.zeros(self.step)))
        return tree["state"], tree["losses"].tolist()

    def _tree(self, state: PyTree, losses: np.ndarray) -> PyTree:
        settings = dataclasses.asdict(self.settings)
        record = {"settings": settings, "digests": dict(self.digests), "step": len(losses)}
        return {"finetune": record, "state": state, "losses": losses}
