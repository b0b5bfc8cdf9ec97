"""Interleaved timing. Each round runs every contender once, so that a noisy machine slows them alike."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np


@dataclass(frozen=True)
class Row:
    """One line of the table."""

    figure: str
    measured: str
    target: str = ""


def interleave(runs: dict[Any, Callable[[], Any]], rounds: int, warm_up: int = 1) -> dict[Any, np.ndarray]:
    """The seconds that each contender took in each round.

    Each round has a new order, because a run pays for the memory that the one before it frees.
    """
    names, shuffler = list(runs), random.Random(0)
    seconds: dict[Any, list[float]] = {name: [] for name in names}
    for turn in range(-warm_up, rounds):
        for name in shuffler.sample(names, len(names)):
            start = time.perf_counter()
            jax.block_until_ready(runs[name]())
            if turn >= 0:
                seconds[name].append(time.perf_counter() - start)
    return {name: np.array(times) for name, times in seconds.items()}


def ratio(times: np.ndarray, baseline: np.ndarray) -> str:
    """The median of the ratios within each round, with their quartiles."""
    low, median, high = np.percentile(times / baseline, [25, 50, 75])
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def compile_anew(fn: Callable[..., Any], *args: Any) -> Any:
    """Trace, lower and compile, with nothing cached."""
    jax.clear_caches()
    return jax.jit(fn).lower(*args).compile()


def peak_bytes(compiled: Any) -> int:
    """What a compiled program needs on its device: arguments, results and temporaries."""
    sizes = compiled.memory_analysis()
    return (
        sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes - sizes.alias_size_in_bytes
    )
