"""`--tensorboard`: a run's losses and numerics, written through tensorboardX."""

import argparse
import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

# Reading the numerics makes the host wait for the device, and a large model has thousands.
_NUMERICS_EVERY = 10


def add_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tensorboard",
        type=Path,
        metavar="DIR",
        help=f"log the loss, and every {_NUMERICS_EVERY} steps the numerics, for TensorBoard",
    )


class Board:
    """The log of one run."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer

    def note_step(self, step: int, loss: float, numerics: Mapping[str, jax.Array]) -> None:
        """Log step number `step`, counting from 1."""
        self._writer.add_scalar("loss/training", loss, step)
        if step == 1 or step % _NUMERICS_EVERY == 0:
            for name, value in jax.device_get(numerics).items():
                self._writer.add_scalar(name, float(value), step)

    def note_held_out(self, step: int, loss: float) -> None:
        self._writer.add_scalar("loss/held_out", loss, step)


@contextlib.contextmanager
def open_board(folder: Path, first_step: int = 0) -> Iterator[Board]:
    """A log in `folder`. What an earlier run logged there from `first_step` on is hidden.

    Raises:
        ValueError: If the folder cannot be written, or tensorboardX is not installed.
    """
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise ValueError(
            "--tensorboard needs tensorboardX, which is missing. Run: pip install tensorboardX"
        ) from None
    try:
        folder.expanduser().mkdir(parents=True, exist_ok=True)
        # An absolute path is never taken for the address of a bucket.
        writer = SummaryWriter(
            str(folder.expanduser().resolve()), purge_step=first_step, flush_secs=10
        )
    except OSError as error:
        raise ValueError(
            f"cannot log to {folder}: {error.strerror}. Give --tensorboard a writable folder."
        ) from None
    with writer:
        yield Board(writer)
