"""The steps of `scalify finetune`. Progress goes to stderr and results to stdout."""

import argparse
import contextlib
import dataclasses
import hashlib
import math
import os
import signal
import statistics
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

import jax_scalify as jsa
from jax_scalify.nn._checkpoint.exporting import export
from jax_scalify.nn._commands import FAILED, INTERRUPTED, about, fail, printable
from jax_scalify.nn._engines.layouts import half_dtype
from jax_scalify.nn._files.atomic import new_folder
from jax_scalify.nn._finetune import settings as defaults
from jax_scalify.nn._finetune.data import Data
from jax_scalify.nn._finetune.methods import AllWeights, LowRank, Method
from jax_scalify.nn._finetune.resume import Saved
from jax_scalify.nn._finetune.settings import Settings
from jax_scalify.nn._finetune.trainer import Devices, Trainer, held_out_loss
from jax_scalify.nn._llama.architecture import Architecture
from jax_scalify.nn._llama.chat import Chat
from jax_scalify.nn._llama.files import ModelFiles
from jax_scalify.nn._llama.model import in_16_bits, on_host
from jax_scalify.nn._llama.weights import Weights, open_weights
from jax_scalify.nn._train import options, text
from jax_scalify.nn._train.board import Board, open_board
from jax_scalify.nn._train.loop import scheduled_adamw
from jax_scalify.nn._train.resume import check_save_path
from jax_scalify.typing import PyTree

_RECENT_STEPS = 20
_LINES_IN_A_LOG = 10


class _UnfinishedError(Exception):
    """Training has ended before its last step, and the folder is not to be written."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def run(args: argparse.Namespace, saved: Saved | None) -> int:
    """Fine-tune the model and write it. Bad input is refused before the first step."""
    content = text.read_text(args.data, args.encoding, without=None)
    _check_outputs(args)
    try:
        with new_folder(args.out.expanduser()) as draft, contextlib.ExitStack() as logs:
            job = _Job(args, content, saved)
            if args.tensorboard:
                first_step = saved.step + 1 if saved else 0
                job.board = logs.enter_context(open_board(args.tensorboard, first_step))
            job.write_to(draft)
    except _UnfinishedError as end:
        if end.status:
            return fail("finetune", str(end), end.status)
        print(printable(str(end)))
        return 0
    print(printable(f"\nWritten for Transformers: {args.out}"))
    return 0


def _check_outputs(args: argparse.Namespace) -> None:
    out = Path(os.path.realpath(args.out.expanduser()))
    for flag, path in {"--save": args.save, "--tensorboard": args.tensorboard}.items():
        if path and Path(os.path.realpath(path.expanduser())).is_relative_to(out):
            raise ValueError(f"{flag} {path} lies in OUT, which must stay empty. Save elsewhere.")
    if args.save:
        check_save_path(args.save, args.resume)


class _Job:
    """One command, from its checked inputs to the tuned model."""

    def __init__(self, args: argparse.Namespace, content: str, saved: Saved | None) -> None:
        self._args = args
        self._saved = saved
        self.board: Board | None = None
        self._subject = f"cannot fine-tune {args.model}"
        with about(self._subject):
            self._files = ModelFiles.find(args.model)
            self._model = Architecture.from_config(self._files.config())
            chat = Chat(self._files, self._model.vocabulary)
        self._data = Data.read(args.data, content, chat, min(args.context, self._model.context))
        self._settings = _settled(args, self._data)
        self._digests = {"DATA": hashlib.sha256(content.encode()).hexdigest()}
        if saved:
            saved.check_same(self._settings, self._digests)
        self._devices = Devices()
        self._rows = self._devices.rows_for(self._settings.batch_size)
        self._method: Method = AllWeights()
        if self._settings.rank is not None:
            self._method = LowRank(self._settings.rank, self._settings.seed)

    def write_to(self, draft: Path) -> None:
        with about(self._subject), self._files.weights(self._model) as weights:
            self._describe()
            before = self._measure(weights, is_original=True)
            print(f"Held-out loss before: {before:.4f}", flush=True)
            if self.board is not None and not self._saved:
                self.board.note_held_out(0, before)
            trained = self._train(weights)
            config = self._files.config()
            dtype = half_dtype(config) or np.dtype(np.float32)
            tensors = _in_dtype(self._method.tensors(trained, weights), dtype, self._settings.seed)
            del trained
            export(draft, tensors, config)
            del tensors
            self._files.copy_companions(draft)
            # What is measured is what was written.
            with open_weights(draft, self._model) as written:
                after = self._measure(written, is_original=False)
        print(f"Held-out loss after:  {after:.4f}")
        if self.board is not None:
            self.board.note_held_out(self._settings.steps or 1, after)
        if after > before:
            print("It has risen. Try fewer --steps, a lower --learning-rate, or more data.")

    def _describe(self) -> None:
        data, settings = self._data, self._settings
        parameters = sum(math.prod(shape) for shape in self._model.shapes().values())
        method = "all weights, in FP16 with FP8 products"
        if settings.lora:
            method = f"adapters of rank {settings.rank} on a 4-bit base"
        lines = [
            f"Model: {self._args.model}, {parameters:,} parameters in {self._model.layers} layers",
            f"Data: {self._args.data}, {len(data.training):,} examples of up to {data.length - 1} "
            f"tokens, and {len(data.held_out):,} held out",
            f"Training: {method}, for {settings.steps} steps of {settings.batch_size} examples on "
            f"{self._devices.count} {jax.default_backend().upper()}",
        ]
        if data.cut:
            lines.insert(2, f"{data.cut:,} of them are cut short. --context sets the limit.")
        print(printable("\n".join(lines)), flush=True)

    def _measure(self, weights: Weights, is_original: bool) -> float:
        model = on_host(self._model, weights, in_16_bits)
        if is_original:
            self._digests["MODEL"] = _digest(model)
            if self._saved:
                self._saved.check_same(self._settings, self._digests)
        loss = held_out_loss(self._devices.put(model), self._data, self._devices, self._rows)
        if not math.isfinite(loss):
            raise ValueError("its predictions are not finite. Check its weights and its config.")
        return loss

    def _train(self, weights: Weights) -> PyTree:
        """Take the steps, and give the trained arrays."""
        args, settings = self._args, self._settings
        steps, rate = settings.steps or 1, settings.learning_rate or 0.0
        base = self._method.base(self._model, weights)
        optimizer = scheduled_adamw(rate, steps)
        trainer = Trainer(self._method, base, optimizer, self._devices, self.board is not None)
        del base
        state, losses = self._saved.restore(trainer.types) if self._saved else (None, [])
        trainer.begin(state)
        del state
        if self._saved:
            print(printable(f"Resumed after step {len(losses)}: {self._saved.path}"), flush=True)

        stop = min(args.stop_after or steps, steps)
        checkpoint = Saved(args.save, settings, self._digests)
        every = args.save_every or options.SAVE_EVERY
        with _deferred_interrupt() as interrupted:
            for step in _shown(losses, stop, steps):
                batch = self._data.batch(step, settings.batch_size, settings.seed, self._rows)
                losses.append(trainer.advance(batch))
                if self.board is not None:
                    self.board.note_step(step + 1, losses[-1], trainer.numerics)
                if not math.isfinite(losses[-1]):
                    message = f"training diverged in step {step + 1}. Try a lower --learning-rate."
                    raise _UnfinishedError(message, FAILED)
                if interrupted.is_set():
                    break
                if args.save and len(losses) % every == 0 and len(losses) < stop:
                    _save(checkpoint, trainer.state, losses)
            if args.save:
                _save(checkpoint, trainer.state, losses)

        ending = f"after step {len(losses)} of {steps}. "
        ending += f"Continue with --resume {args.save}" if args.save else "Nothing was written."
        if interrupted.is_set():
            raise _UnfinishedError(f"interrupted {ending}", INTERRUPTED)
        if len(losses) < steps:
            raise _UnfinishedError(f"Stopped {ending}", 0)
        return trainer.state[0]


def _settled(args: argparse.Namespace, data: Data) -> Settings:
    """The flags, with the defaults that depend on the data or on `--lora`."""
    given = Settings(
        **{each.name: getattr(args, each.name) for each in dataclasses.fields(Settings)}
    )
    steps = math.ceil(defaults.EPOCHS * len(data.training) / given.batch_size)
    rate = defaults.ADAPTERS_LEARNING_RATE if given.lora else defaults.LEARNING_RATE
    return dataclasses.replace(
        given,
        steps=given.steps or min(steps, defaults.MOST_STEPS),
        learning_rate=given.learning_rate or rate,
        rank=(given.rank or defaults.RANK) if given.lora else None,
    )


def _digest(model: PyTree) -> str:
    checksum = 0
    for leaf in jax.tree.leaves(model):
        checksum = zlib.crc32(np.ravel(leaf, order="K").view(np.uint8).data, checksum)
    return f"{checksum:08x}"


def _save(checkpoint: Saved, state: PyTree, losses: list[float]) -> None:
    try:
        checkpoint.write(state, losses)
    except OSError as error:
        cause = error.strerror or error
        message = f"cannot save to {checkpoint.path}: {cause}. An earlier save is kept."
        raise _UnfinishedError(message, FAILED) from None


def _in_dtype(
    tensors: Iterator[tuple[str, jax.Array]], dtype: np.dtype, seed: int
) -> dict[str, np.ndarray]:
    """The tensors in the model's own dtype, on the host.

    They are rounded at random. To the nearest, bfloat16 would undo most changes of a short run.
    """
    found = {}
    for index, (name, x) in enumerate(tensors):
        key = jax.random.fold_in(jax.random.key(seed), index)
        found[name] = np.asarray(jsa.fp8.cast(x, dtype, saturate=False, key=key))
    return found


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Let a first Ctrl-C only set an event, since a step gives up the old state for the new."""
    event = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield event
        return

    def note(*_: object) -> None:
        event.set()
        signal.signal(signal.SIGINT, before)

    before = signal.signal(signal.SIGINT, note)
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, before)


def _shown(losses: list[float], stop: int, steps: int) -> Iterator[int]:
    """The steps up to `stop` under a bar. A log, which cannot redraw, gets a line at each tenth."""
    console = Console(stderr=True)
    columns = "Training", BarColumn(), MofNCompleteColumn(), "{task.description}"
    with Progress(*columns, TimeRemainingColumn(), console=console, refresh_per_second=4) as bar:
        task = bar.add_task("compiling", total=steps, completed=len(losses))
        for step in range(len(losses), stop):
            yield step
            status = f"loss {statistics.fmean(losses[-_RECENT_STEPS:]):.3f}"
            bar.update(task, completed=step + 1, description=status)
            is_milestone = step == 0 or (step + 1) % max(1, steps // _LINES_IN_A_LOG) == 0
            if is_milestone and not console.is_interactive:
                console.print(f"step {step + 1}/{steps}: {status}", highlight=False)
