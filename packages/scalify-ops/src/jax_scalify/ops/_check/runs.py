"""Taking the steps of a run, and keeping a sample of each array on the host.

A run holds one state at a time on its device, so it needs little more memory than an FP32 step.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from jax_scalify.typing import PyTree

from .arrays import Storage, float_arrays, in_float32, storages
from .steps import Step, compiled

# The entries of an array that are compared. A long run of many arrays gets fewer of each.
_LARGEST_SAMPLE = 4096
_SMALLEST_SAMPLE = 256
_ENTRIES_IN_A_RUN = 2**25

Key = tuple[str, str]
"""Which array is meant: "state" and its path, or "result" and its place among the results."""


def keyed(state: PyTree, results: Sequence[PyTree]) -> dict[Key, jax.Array]:
    """The float arrays of a state, and those of a step's other results."""
    arrays = {("state", name): x for name, x in float_arrays(state).items()}
    for position, result in enumerate(results, 1):
        for name, y in float_arrays(result).items():
            arrays["result", f"result[{position}]/{name}".rstrip("/")] = y
    return arrays


@dataclass
class Record:
    """Samples of a run's arrays, one after each step.

    Attributes:
        samples: For each array, the same entries at each step.
        nonfinite: For each array, how many of all its entries are NaN or infinite at each step.
    """

    samples: dict[Key, list[np.ndarray]] = field(default_factory=lambda: defaultdict(list))
    nonfinite: dict[Key, list[int]] = field(default_factory=lambda: defaultdict(list))

    def rows(self, key: Key, steps: int) -> np.ndarray:
        """The samples of the first `steps` steps, with a row for each."""
        return np.stack(self.samples[key][:steps]).astype(np.float64)


@dataclass
class Run:
    """A run from its first state.

    Attributes:
        start: That state.
        own: What its steps gave.
        exact: What the unrounded step gave from each of its states, if that was asked for.
        storages: How the arrays of its last state are held.
    """

    start: Record
    own: Record
    exact: Record
    storages: Mapping[str, Storage]
    steps: int


class Runner:
    """Makes runs on the same batches, and samples the same entries in each."""

    def __init__(self, unrounded: Step, batches: Sequence[PyTree], arrays: int) -> None:
        self.unrounded = unrounded
        self.batches = batches
        size = _ENTRIES_IN_A_RUN // (len(batches) * max(arrays, 1))
        size = min(max(size, _SMALLEST_SAMPLE), _LARGEST_SAMPLE)
        self._sample = compiled(functools.partial(_sampled, size))
        self.widen = compiled(lambda state: in_float32(state, float_arrays(state)))

    def run(self, step: Step, state: PyTree, steps: int | None = None, exact: bool = True) -> Run:
        """Take `steps` steps, or one for each batch. With `exact`, each is also taken unrounded."""
        batches = self.batches[:steps]
        run = Run(Record(), Record(), Record(), {}, len(batches))
        self._note(run.start, state, ())
        for batch in batches:
            if exact:
                self._note(run.exact, *self.unrounded(self.widen(state), batch))
            state, results = step(state, batch)
            self._note(run.own, state, results)
        run.storages = storages(state)
        return run

    def from_one_state(self, state: PyTree, steps: int | None = None) -> Record:
        """What the unrounded step gives for each batch, always from the wide `state`."""
        record = Record()
        for batch in self.batches[:steps]:
            self._note(record, *self.unrounded(state, batch))
        return record

    def _note(self, record: Record, state: PyTree, results: Sequence[PyTree]) -> None:
        for key, (sample, nonfinite) in jax.device_get(self._sample(state, results)).items():
            record.samples[key].append(sample)
            record.nonfinite[key].append(int(nonfinite))


def _sampled(size: int, state: PyTree, results: Sequence[PyTree]) -> dict[Key, tuple]:
    return {key: _sample(x, size) for key, x in keyed(state, results).items() if x.size}


@functools.partial(jax.jit, static_argnums=1)
def _sample(x: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Some entries of `x`, which depend only on its shape, and its count of non-finite ones."""
    nonfinite = jnp.sum(~jnp.isfinite(x), dtype=np.float32)
    total = math.prod(x.shape)
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec) and total <= size:
        return x.ravel(), nonfinite
    positions = np.sort(np.random.default_rng(0).choice(total, min(size, total), replace=False))
    whole = sharding.update(spec=jax.P()) if any(sharding.spec) else None
    return x.at[np.unravel_index(positions, x.shape)].get(out_sharding=whole), nonfinite
