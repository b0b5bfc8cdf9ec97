"""What `scalify train` shows in the terminal. Progress goes to stderr and results to stdout."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import jax
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Table

import jax_scalify as jsa
from jax_scalify.nn._commands import printable
from jax_scalify.nn._train.corpus import Corpus
from jax_scalify.nn._train.loop import Run
from jax_scalify.nn._train.settings import Settings

_RECENT_STEPS = 20


def show_setup(source: str, corpus: Corpus, runs: Sequence[Run], settings: Settings) -> None:
    characters = len(corpus.training) + len(corpus.held_out)
    parameters = sum(leaf.size for leaf in jsa.tree.leaves(runs[0].state[0]))
    _print(f"Text: {source}, {characters:,} characters, {len(corpus.alphabet):,} distinct")
    _print(
        f"Model: {parameters:,} parameters (layers {settings.layers}, width {settings.width}, "
        f"heads {settings.heads}, context {settings.context}) on {jax.default_backend().upper()}"
    )
    if any(run.name == "FP8" for run in runs):
        _print(f"Recipe of the FP8 run: {settings.recipe}")


def show_progress(updates: Iterator[Run], runs: Sequence[Run], steps: int) -> None:
    """Consume `updates` under one bar for each run.

    A log, which cannot redraw, also gets a line at each tenth.
    """
    console = Console(stderr=True)
    columns = (
        "{task.description}",
        BarColumn(),
        MofNCompleteColumn(),
        "{task.fields[status]}",
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=console, refresh_per_second=4) as progress:
        tasks = {}
        for run in runs:
            status = "diverged" if run.diverged else "compiling"
            tasks[run] = progress.add_task(
                run.name, total=steps, completed=len(run.losses), status=status
            )
        for run in updates:
            done = len(run.losses)
            progress.update(tasks[run], completed=done, status=_status(run))
            is_milestone = done == 1 or done % max(1, steps // 10) == 0
            if is_milestone and not console.is_interactive:
                console.print(f"{run.name:4} step {done}/{steps}: {_status(run)}", highlight=False)


def show_results(losses: Mapping[Run, float]) -> None:
    """Print a table of the runs, given the held-out loss of each."""
    reference = {run.name: loss for run, loss in losses.items()}.get("FP32")
    table = Table("Precision", box=box.SIMPLE_HEAD)
    table.add_column("Held-out loss", justify="right")
    if reference:
        table.add_column("vs FP32", justify="right")
    table.add_column("Step time", justify="right")
    table.add_column("State bytes", justify="right")
    for run, loss in losses.items():
        cells = [run.name, f"{loss:.4f}"]
        if reference:
            cells.append("" if run.name == "FP32" else f"{loss / reference - 1:+.2%}")
        table.add_row(*cells, _step_time(run), f"{run.state_bytes:,}")
    # A fixed width, because a narrow terminal would have digits cut off.
    Console(width=80).print(table)


def show_sample(run: Run, sample: str) -> None:
    _print(f"Sample from the {run.name} run:\n\n{sample}")


def show_file(what: str, path: Path) -> None:
    _print(f"\n{what}: {path}")


def _step_time(run: Run) -> str:
    if run.step_seconds is None:
        return "-"
    return f"{run.step_seconds * 1e3:.1f} ms"


def _status(run: Run) -> str:
    if run.diverged:
        return "diverged"
    return f"loss {statistics.fmean(run.losses[-_RECENT_STEPS:]):.3f}"


def _print(text: str) -> None:
    print(printable(text), flush=True)
