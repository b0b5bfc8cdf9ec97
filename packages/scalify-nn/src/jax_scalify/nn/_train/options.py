"""The flags of `scalify train`."""

import argparse
from pathlib import Path

from jax_scalify.fp8 import Recipe
from jax_scalify.nn._commands import integer, positive_number
from jax_scalify.nn._train import board
from jax_scalify.nn._train.settings import PRECISIONS, Settings

SAVE_EVERY = 100


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scalify train", description=description, allow_abbrev=False
    )
    parser.add_argument(
        "text_file",
        nargs="?",
        type=Path,
        metavar="TEXT_FILE",
        help="text to learn, of at most 1 GiB (default: Python's documentation)",
    )
    parser.add_argument(
        "--encoding", metavar="NAME", help="of TEXT_FILE (default: detect UTF-8, UTF-16 or UTF-32)"
    )
    parser.add_argument(
        "--precision",
        type=_precisions,
        action="extend",
        metavar="LIST",
        help=f"any of {', '.join(PRECISIONS)}, with commas between (default: all)",
    )
    parser.add_argument(
        "--recipe",
        type=str.lower,
        choices=Recipe.names(),
        default=Settings.recipe,
        metavar="NAME",
        help=f"of the fp8 run: one of {', '.join(Recipe.names())} (default: %(default)s)",
    )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the loss curves to a PNG, SVG or PDF file"
    )
    parser.add_argument(
        "--report",
        type=Path,
        metavar="FILE",
        help="write the numerics of one step as text, HTML or PNG",
    )

    board.add_flag(parser)
    add_checkpoints(parser)
    _add_settings(parser)
    return parser


def add_checkpoints(parser: argparse.ArgumentParser) -> None:
    """Add the flags for saving and resuming, which `scalify finetune` has too."""
    saving = parser.add_argument_group("checkpoints")
    saving.add_argument(
        "--save",
        type=Path,
        metavar="FILE",
        help="save to a new file: regularly, at the end and on Ctrl-C",
    )
    saving.add_argument(
        "--resume",
        type=Path,
        metavar="FILE",
        help="continue with the file's settings, and save to it",
    )
    saving.add_argument(
        "--save-every",
        type=integer(1),
        metavar="N",
        help=f"steps between saves (default: {SAVE_EVERY})",
    )
    saving.add_argument(
        "--stop-after", type=integer(1), metavar="N", help="stop after step N of --steps"
    )


def _add_settings(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each number in `Settings`."""
    training = parser.add_argument_group("training")
    model = parser.add_argument_group("model size")
    for group, name, convert, meaning in [
        (training, "steps", integer(1), "optimizer steps"),
        (training, "seed", integer(0), "of the weights, the batches and the sample"),
        (training, "batch_size", integer(1), "sequences in a step"),
        (training, "learning_rate", positive_number, "at the peak of the schedule"),
        (model, "layers", integer(1), "transformer blocks"),
        (model, "width", integer(1), "features for each character"),
        (model, "heads", integer(1), "attention heads"),
        (model, "context", integer(1), "characters in a sequence"),
    ]:
        group.add_argument(
            "--" + name.replace("_", "-"),
            type=convert,
            default=getattr(Settings, name),
            metavar="N",
            help=f"{meaning} (default: %(default)s)",
        )


def _precisions(value: str) -> list[str]:
    if value.lower() == "all":
        return list(PRECISIONS)
    names = [name.strip() for name in value.lower().split(",")]
    for name in names:
        if name not in PRECISIONS:
            raise argparse.ArgumentTypeError(
                f"{name!r} is not a precision; choose from {', '.join(PRECISIONS)}"
            )
    return names
