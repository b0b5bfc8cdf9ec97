"""The command line of `scalify train`. Optax and Rich are imported only once the arguments have passed."""

import argparse
import dataclasses
import math
import sys
from collections.abc import Callable
from pathlib import Path

from jax_scalify.fp8 import Recipe
from jax_scalify.nn._train import plot, text
from jax_scalify.nn._train.corpus import Corpus
from jax_scalify.nn._train.settings import PRECISIONS, Settings


def main(argv: list[str]) -> int:
    """Train a small GPT on text, in FP32, FP16 and FP8 side by side."""
    parser = _parser()
    args = parser.parse_args(argv)
    settings = Settings(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)})
    if settings.width % settings.heads:
        parser.error(f"--width {settings.width} must be a multiple of --heads {settings.heads}")
    if args.precision and str(args.text_file).lower() in PRECISIONS and not args.text_file.exists():
        parser.error("give several precisions with commas between, as in --precision fp32,fp16")
    if settings.recipe != Settings.recipe and "fp8" not in (args.precision or PRECISIONS):
        parser.error(f"--recipe {settings.recipe} applies to the fp8 run; add fp8 to --precision")
    source = str(args.text_file or "Python's documentation")
    try:
        content = text.read_text(args.text_file, args.encoding) if args.text_file else text.python_documentation()
        corpus = Corpus.from_text(content, settings.context, source)
        if args.plot:
            plot.check_plot_path(args.plot)
    except ValueError as error:
        return _fail(str(error), status=2)
    precisions = [precision for precision in PRECISIONS if precision in (args.precision or PRECISIONS)]
    try:
        return _train(precisions, source, corpus, settings, args.plot)
    except KeyboardInterrupt:
        return _fail("interrupted.", status=130)


def _train(precisions: list[str], source: str, corpus: Corpus, settings: Settings, plot_path: Path | None) -> int:
    from jax_scalify.nn._train import display, loop

    runs = loop.start(precisions, corpus, settings)
    display.show_setup(source, corpus, runs, settings)
    display.show_progress(loop.train(runs, corpus, settings), runs, settings.steps)
    losses = {run: run.held_out_loss(corpus, settings) for run in runs}
    display.show_results(losses)
    sound = [run for run in runs if math.isfinite(losses[run])]
    if sound:
        display.show_sample(sound[-1], sound[-1].sample(corpus, settings))
    if plot_path:
        try:
            plot.save_plot(plot_path, {run.name: run.losses for run in runs}, {run.name: losses[run] for run in runs})
        except OSError as error:
            return _fail(f"cannot write the plot to {plot_path}: {error.strerror}.", status=1)
        display.show_plot_path(plot_path)
    if diverged := [run.name for run in runs if run not in sound]:
        return _fail(f"training diverged in {', '.join(diverged)}. Try a lower --learning-rate.", status=1)
    return 0


def _fail(message: str, status: int) -> int:
    print(f"scalify train: error: {message}", file=sys.stderr)
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scalify train", description=main.__doc__, allow_abbrev=False)
    parser.add_argument(
        "text_file", nargs="?", type=Path, metavar="TEXT_FILE", help="text to learn (default: Python's documentation)"
    )
    parser.add_argument("--encoding", metavar="NAME", help="of TEXT_FILE (default: detect UTF-8, UTF-16 or UTF-32)")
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
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the loss curves to a PNG, SVG or PDF file")

    training, model = parser.add_argument_group("training"), parser.add_argument_group("model size")
    for group, name, convert, meaning in [
        (training, "steps", _integer(1), "optimizer steps"),
        (training, "seed", _integer(0), "of the weights, the batches and the sample"),
        (training, "batch_size", _integer(1), "sequences in a step"),
        (training, "learning_rate", _positive_number, "at the peak of the schedule"),
        (model, "layers", _integer(1), "transformer blocks"),
        (model, "width", _integer(1), "features for each character"),
        (model, "heads", _integer(1), "attention heads"),
        (model, "context", _integer(1), "characters in a sequence"),
    ]:
        group.add_argument(
            "--" + name.replace("_", "-"),
            type=convert,
            default=getattr(Settings, name),
            metavar="N",
            help=f"{meaning} (default: %(default)s)",
        )
    return parser


def _precisions(value: str) -> list[str]:
    names = list(PRECISIONS) if value.lower() == "all" else [name.strip() for name in value.lower().split(",")]
    for name in names:
        if name not in PRECISIONS:
            raise argparse.ArgumentTypeError(f"{name!r} is not a precision; choose from {', '.join(PRECISIONS)}")
    return names


def _integer(lowest: int) -> Callable[[str], float]:
    highest = 2**31 - 1  # JAX holds seeds and step counts in 32 bits.

    def integer(value: str) -> int:
        if not lowest <= int(value) <= highest:
            raise argparse.ArgumentTypeError(f"must be from {lowest} to {highest}, got {value}")
        return int(value)

    return integer


def _positive_number(value: str) -> float:
    try:
        if 0 < float(value) < math.inf:
            return float(value)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a positive number, got {value}")
