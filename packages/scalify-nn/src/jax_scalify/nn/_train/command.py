"""The command `scalify train`. Optax and Rich are imported only once the arguments have passed."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import jax_scalify as jsa
from jax_scalify.nn._commands import BAD_INPUT, FAILED, INTERRUPTED, fail
from jax_scalify.nn._train import options, plot, resume, text
from jax_scalify.nn._train.board import Board, open_board
from jax_scalify.nn._train.corpus import Corpus
from jax_scalify.nn._train.resume import Experiment, Saved, Saver
from jax_scalify.nn._train.settings import PRECISIONS, Settings

if TYPE_CHECKING:
    from jax_scalify.nn._train.loop import Run


def main(argv: list[str]) -> int:
    """Train a small GPT on text, in FP32, FP16 and FP8 side by side."""
    try:
        return _run(argv)
    except KeyboardInterrupt:
        return _fail("interrupted.", INTERRUPTED)


def _run(argv: list[str]) -> int:
    parser = options.make_parser(main.__doc__)
    args = parser.parse_args(argv)
    try:
        saved = None
        if args.resume:
            saved = Saved.read(args.resume)
            args = _resumed_flags(parser, argv, saved)
        _check_flags(parser, args)
        if args.text_file:
            source = str(args.text_file)
            content = text.read_text(args.text_file, args.encoding)
        else:
            source = "Python's documentation"
            content = text.python_documentation()
        experiment = _experiment(args, content)
        if saved:
            experiment.check_same(saved.experiment, saved.path, source)
        corpus = Corpus.from_text(content, experiment.settings.context, source)
        _check_outputs(args)
    except (ValueError, ImportError) as error:
        return _fail(str(error), BAD_INPUT)
    with contextlib.ExitStack() as logs:
        boards = {}
        try:
            for precision in experiment.precisions if args.tensorboard else ():
                first_step = max(saved.lengths) + 1 if saved else 0
                log = open_board(args.tensorboard / precision, first_step)
                boards[precision.upper()] = logs.enter_context(log)
        except ValueError as error:
            return _fail(str(error), BAD_INPUT)
        return _train(args, experiment, saved, source, corpus, boards)


def _resumed_flags(
    parser: argparse.ArgumentParser, argv: list[str], saved: Saved
) -> argparse.Namespace:
    """The flags, with the checkpoint's settings for those that are left out."""
    defaults = argparse.Namespace(**dataclasses.asdict(saved.experiment.settings))
    args = parser.parse_args(argv, defaults)
    args.precision = args.precision or saved.experiment.precisions
    args.save = args.save or args.resume
    return args


def _experiment(args: argparse.Namespace, content: str) -> Experiment:
    values = {field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)}
    chosen = args.precision or PRECISIONS
    precisions = [precision for precision in PRECISIONS if precision in chosen]
    return Experiment.of(Settings(**values), precisions, content)


def _check_flags(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if args.width % args.heads:
        parser.error(f"--width {args.width} must be a multiple of --heads {args.heads}")
    if args.precision and str(args.text_file).lower() in PRECISIONS and not args.text_file.exists():
        parser.error("give several precisions with commas between, as in --precision fp32,fp16")
    if args.recipe != Settings.recipe and "fp8" not in (args.precision or PRECISIONS):
        parser.error(f"--recipe {args.recipe} applies to the fp8 run; add fp8 to --precision")
    if args.save_every and not args.save:
        parser.error("--save-every needs a file; add --save FILE")


def _check_outputs(args: argparse.Namespace) -> None:
    """Find now what would fail, or destroy another file, after training."""
    if args.plot:
        plot.check_plot_path(args.plot)
    if args.report:
        jsa.ops.Report.check_path(args.report)
    if args.save:
        resume.check_save_path(args.save, args.resume)
    files = {
        "TEXT_FILE": args.text_file,
        "--resume": args.resume,
        "--save": args.save,
        "--plot": args.plot,
        "--report": args.report,
        "--tensorboard": args.tensorboard,
    }
    places = {flag: os.path.realpath(path) for flag, path in files.items() if path}
    for first, second in itertools.combinations(places, 2):
        if places[first] == places[second] and (first, second) != ("--resume", "--save"):
            raise ValueError(
                f"{first} and {second} are both {files[second]}. Give {second} another name."
            )


def _train(
    args: argparse.Namespace,
    experiment: Experiment,
    saved: Saved | None,
    source: str,
    corpus: Corpus,
    boards: dict[str, Board],
) -> int:
    from jax_scalify.nn._train import display, loop

    settings = experiment.settings
    runs = loop.start(experiment.precisions, corpus, settings)
    for run in runs:
        run.board = boards.get(run.name)
    display.show_setup(source, corpus, runs, settings)
    if saved:
        try:
            saved.restore(runs)
        except ValueError as error:
            return _fail(f"cannot resume: {error}", BAD_INPUT)
        display.show_file(f"Resumed after step {max(saved.lengths)}", saved.path)
    stop = min(args.stop_after or settings.steps, settings.steps)

    def train(finish_step: Callable[[], None]) -> None:
        updates = loop.train(runs, corpus, settings, stop, finish_step)
        display.show_progress(updates, runs, settings.steps)

    if not args.save:
        train(finish_step=lambda: None)
        return _conclude(args, runs, corpus, settings)

    saver = Saver(args.save, experiment, runs, args.save_every or options.SAVE_EVERY)
    try:
        try:
            train(saver.finish_step)
            saver.save()
        except KeyboardInterrupt:
            saver.save()
            message = f"interrupted after step {saver.step}. Continue with --resume {saver.path}"
            return _fail(message, INTERRUPTED)
    except OSError as error:
        cause = error.strerror or error
        return _fail(f"cannot save to {saver.path}: {cause}. An earlier save is kept.", FAILED)
    display.show_file(f"Saved after step {saver.step}", saver.path)
    return _conclude(args, runs, corpus, settings)


def _conclude(args: argparse.Namespace, runs: list[Run], corpus: Corpus, settings: Settings) -> int:
    """Show the results, write the plot and the report, and return the exit status."""
    from jax_scalify.nn._train import display

    losses = {run: run.held_out_loss(corpus, settings) for run in runs}
    display.show_results(losses)
    for run in runs:
        if run.board is not None:
            run.board.note_held_out(len(run.losses), losses[run])
    sound = [run for run in runs if math.isfinite(losses[run])]
    diverged = [run for run in runs if run not in sound]
    if sound:
        display.show_sample(sound[-1], sound[-1].sample(corpus, settings))

    def write(what: str, path: Path, save: Callable[[Path], None]) -> int:
        try:
            save(path)
        except OSError as error:
            return _fail(f"cannot write {path}: {error.strerror}.", FAILED)
        display.show_file(what, path)
        return 0

    status = 0
    if args.plot:
        curves = {run.name: run.losses for run in runs}
        held_out = {run.name: losses[run] for run in runs}
        status |= write(
            "Loss curves", args.plot, lambda path: plot.save_plot(path, curves, held_out)
        )
    if args.report:
        subject = diverged[-1] if diverged else runs[-1]
        report = subject.report(corpus, settings)
        status |= write(f"Report on a step of the {subject.name} run", args.report, report.save)
    if diverged:
        names = ", ".join(run.name for run in diverged)
        return _fail(f"training diverged in {names}. Try a lower --learning-rate.", FAILED)
    return status


def _fail(message: str, status: int) -> int:
    return fail("train", message, status)
