"""Taking all batches through the model together, and rounding each matrix when they reach it."""

import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_scalify import internal
from jax_scalify.fp8._compress.liveness import LiveRows
from jax_scalify.fp8._compress.matrices import Matrix
from jax_scalify.fp8._compress.model import Model
from jax_scalify.fp8._compress.run import Run, Use
from jax_scalify.fp8._compress.statistics import Statistics
from jax_scalify.fp8._compress.survey import is_weighted, operands_of
from jax_scalify.fp8._compress.views import Leaves
from jax_scalify.fp8._compress.weight import Weight
from jax_scalify.typing import PyTree


class _Stream:
    """One batch, paused at a product of the `wanted` parameters.

    Args:
        model: The model.
        batch: The batch.
        leaves: The values of the model's parameters.
        followed: The parameters whose values may change during a pause.
        wanted: Those among them at whose products the batch pauses.
        live: The rows of this batch that count.

    Attributes:
        at: The parameters that the present product reads, or None at the end of the model.
        matrices: The wanted matrices in that product, by their keys.
        live: The rows that count in that product, or None if all do.
    """

    def __init__(
        self,
        model: Model,
        batch: PyTree,
        leaves: Leaves,
        followed: Collection[int],
        wanted: set[int],
        live: LiveRows,
    ) -> None:
        self._live = live
        self._run = Run(leaves, model.trace(batch).sides)
        uses = model.steps(self._run, batch, followed)
        self._uses: Iterator[Use] = (
            use for use in uses if use.weight.leaves & wanted and is_weighted(use)
        )
        self._wanted = wanted
        self.advance()

    def advance(self) -> None:
        """Run on to the next such product."""
        self.at: frozenset[int] | None = None
        self.matrices: dict[Hashable, Matrix] = {}
        use = next(self._uses, None)
        if use is None:
            return
        self.at = use.weight.leaves
        self.live = self._live.get(use.key)
        self.operands = operands_of(use)
        self.matrices = {x.key: x for x in self.operands.matrices() if x.leaf in self._wanted}
        self.activation = jnp.asarray(self._run.value(use.operands[1 - use.side]))
        internal.trim_heap(self.activation.size)

    def inputs(self, key: Hashable) -> jax.Array:
        """The rows that count and meet one of the `matrices`."""
        return self.operands.inputs(self.activation, self.matrices[key], self.live)

    def reading(self, key: Hashable) -> Hashable:
        """Equal for two matrices whose `inputs` are the same part of an activation."""
        live = None if self.live is None else self.live.tobytes()
        return self.operands.reading(self.matrices[key]), live


class _Pair(NamedTuple):
    """One batch in the model as it is compressed so far, and in the original."""

    rounded: _Stream
    original: _Stream

    def inputs(self, key: Hashable) -> tuple[jax.Array, jax.Array | None]:
        """The rows that meet a matrix, and the same rows in the original if those are known."""
        if key not in self.original.matrices:
            return self.rounded.inputs(key), None
        if not self.rounded.operands.is_routed:
            return self.rounded.inputs(key), self.original.inputs(key)
        if self.rounded.live is not None:
            # Which rows count is known only as the original model routes them.
            return self.original.inputs(key), None
        return self.rounded.inputs(key), None


class _Gathered(NamedTuple):
    """Statistics, and which rows of which activations they come from."""

    statistics: Statistics
    activations: list[weakref.ref]
    readings: list[Hashable]

    def comes_from(self, activations: list[jax.Array], readings: list[Hashable]) -> bool:
        if self.readings != readings:
            return False
        return all(own() is x for own, x in zip(self.activations, activations, strict=True))


class Passes:
    """Rounds the `weights` of some leaves.

    The original model gets the `originals` in place of the `batches`. `live` has the rows of each
    that count. `report(leaf, entries)` is told of each matrix.
    """

    def __init__(
        self,
        model: Model,
        batches: Sequence[PyTree],
        originals: Sequence[PyTree],
        live: Sequence[LiveRows],
        weights: Mapping[int, Weight],
        report: Callable[[int, int], None],
    ) -> None:
        self._model = model
        self._batches = batches
        self._originals = originals
        self._live = live
        self._weights = weights
        self._report = report
        self._original: list[np.ndarray | jax.Array] = list(model.leaves)
        self._rounded: list[np.ndarray | jax.Array] = list(model.leaves)
        for leaf, weight in weights.items():
            self._original[leaf] = np.asarray(model.leaves[leaf])
            self._rounded[leaf] = weight.values
        self._last: _Gathered | None = None

    def all_at_once(self, leaves: set[int]) -> None:
        """Round weights with several uses, on the inputs of all those in the original model."""
        matrices: dict[Hashable, Matrix] = {}
        statistics: dict[Hashable, Statistics] = {}
        for batch, live in zip(self._batches, self._live, strict=True):
            stream = _Stream(self._model, batch, self._original, leaves, leaves, live)
            while stream.at is not None:
                for key, matrix in stream.matrices.items():
                    if key not in matrices:
                        matrices[key] = matrix
                        statistics[key] = Statistics(len(matrix.rows))
                    statistics[key].add(stream.inputs(key))
                stream.advance()
        for key in list(matrices):
            self._round(matrices.pop(key), statistics.pop(key))

    def in_order(self, leaves: set[int]) -> None:
        """Round each matrix towards the original model's result, on what the rounded ones give."""
        pairs = []
        for batch, given, live in zip(self._batches, self._originals, self._live, strict=True):
            rounded = _Stream(self._model, batch, self._rounded, self._weights, leaves, live)
            original = _Stream(self._model, given, self._original, self._weights, leaves, live)
            pairs.append(_Pair(rounded, original))
        while True:
            pairs = [pair for pair in pairs if pair.rounded.at is not None]
            if not pairs:
                return
            # Batches of different shapes may take different ways. Those that are elsewhere wait.
            arrived = [pair for pair in pairs if pair.rounded.at == pairs[0].rounded.at]
            self._round_present_matrices(arrived)
            if all(self._weights[leaf].is_done for leaf in leaves):
                return
            for pair in arrived:
                pair.rounded.advance()
                pair.original.advance()

    def _round_present_matrices(self, pairs: list[_Pair]) -> None:
        matrices: dict[Hashable, Matrix] = {}
        for pair in pairs:
            matrices |= pair.rounded.matrices
        for key, matrix in matrices.items():
            meeting = [pair for pair in pairs if key in pair.rounded.matrices]
            self._round(matrix, self._statistics(key, matrix, meeting))

    def _statistics(self, key: Hashable, matrix: Matrix, pairs: list[_Pair]) -> Statistics:
        """The statistics of a matrix.

        They are those of the last one if that read the same rows, as k does after q.
        """
        streams = [pair.rounded for pair in pairs]
        activations = [stream.activation for stream in streams]
        readings = [stream.reading(key) for stream in streams]
        if self._last is not None and self._last.comes_from(activations, readings):
            return self._last.statistics
        self._last = None  # frees them before the next are gathered
        statistics = Statistics(len(matrix.rows))
        for pair in pairs:
            statistics.add(*pair.inputs(key))
            internal.trim_heap(pair.rounded.activation.size)
        if statistics.is_reusable:
            self._last = _Gathered(statistics, [weakref.ref(x) for x in activations], readings)
        return statistics

    def _round(self, matrix: Matrix, statistics: Statistics) -> None:
        if not np.isfinite(statistics.importance()).all():
            raise ValueError(
                f"The input of {self._model.name(matrix.leaf)} holds NaN or an infinity. Check "
                "that forward(params, batch) is finite on every batch, and leave out those on "
                "which it is not."
            )
        self._weights[matrix.leaf].round(matrix, statistics)
        self._report(matrix.leaf, len(matrix.rows) * len(matrix.columns))
