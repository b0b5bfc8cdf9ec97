"""`calibrate`: the magnitudes of a model's activations on some data, as a recipe."""

import dataclasses
import math
import threading
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_scalify import asarray
from jax_scalify.fp8._autocast.choice import choose
from jax_scalify.fp8._autocast.static import Slot, find_slots, measured
from jax_scalify.fp8._program.batches import checked_batches, is_array
from jax_scalify.fp8._program.layers import scans_over
from jax_scalify.fp8._recipe import Recipe, find_recipe
from jax_scalify.internal import dataflow
from jax_scalify.ops.internal import (
    Convolution,
    Dot,
    Edits,
    Product,
    Program,
    Ragged,
    Step,
    call_as_program,
    expert_fusions,
    product_of,
)
from jax_scalify.typing import Function, Leaf, Operand, PyTree, TreeDef

# Rows that differ by less than this share of their peak differ by rounding alone.
_ALIKE = 2.0**-12
# The peak of a layer or an expert that the program holds, until a batch reaches it.
_NOT_REACHED = -1


def calibrate(
    forward: Function, params: PyTree, batches: Iterable[PyTree], recipe: Recipe | str = "current"
) -> Recipe:
    """Find a fixed scale for each activation, so that `autocast` need not measure any.

    It runs `forward(params, batch)` as written, and keeps the largest magnitude of each converted
    product's input, for each layer of a stack and each expert. What later exceeds that by more than
    the recipe's `margin` saturates. An input that the batches told nothing about is measured in
    each call instead. That is one whose rows were all alike, as they are for padding and for an
    expert that got no token.

    Args:
        forward: Any function that JAX can trace.
        params: Its first argument, which may hold ScaledArrays. A product is known by the path of
            its weight in it.
        batches: A list or an iterator of second arguments. Their shapes may differ.
        recipe: The formats and the choice of products, which the result keeps. Activations must be
            FP8 with one scale.

    Returns:
        A recipe with static scaling, for `autocast(forward, recipe)`.

    Raises:
        ValueError: If there is no data, if an input of a product is not finite, or if the recipe
            converts no product.

    Examples:
        >>> def forward(params, x):
        ...     return x @ params["w"]
        >>> batches = [jnp.array([[1.0, -3.0], [2.0, 0.5]])]
        >>> recipe = jsa.fp8.calibrate(forward, {"w": jnp.eye(2)}, batches)
        >>> recipe.scaling, recipe.peaks
        ('static', (('w', 3.0),))
    """
    recipe = dataclasses.replace(find_recipe(recipe), scaling="static", peaks=(), unseen=())
    recorder = _Recorder(forward, recipe)
    for number, batch in enumerate(checked_batches("calibrate", forward, params, batches)):
        params = asarray(params)
        recorder.run(params, batch)
        if recorder.not_finite:
            raise ValueError(
                f"The input of {recorder.not_finite[0]} holds NaN or an infinity on batch "
                f"{number}. Check that forward(params, batch) is finite on every batch, and leave "
                "out those on which it is not."
            )
    if not recorder.entries:
        raise ValueError(
            "calibrate reached no product that the recipe converts. "
            "jsa.fp8.explain(forward, recipe) lists what it skips."
        )
    peaks = {name: entry.filled_peaks() for name, entry in recorder.entries.items()}
    unseen = [(name, index) for name, entry in recorder.entries.items() for index in entry.unseen()]
    return dataclasses.replace(recipe, peaks=peaks, unseen=unseen)


class _Sighting(NamedTuple):
    """What one run of a product shows of an operand.

    Attributes:
        peaks: Its largest magnitude, for each expert.
        lowest: The least of its rows' fingerprints, for each expert.
        highest: The greatest of them.
        is_finite: Whether all its entries are finite.
    """

    peaks: ArrayLike
    lowest: ArrayLike
    highest: ArrayLike
    is_finite: ArrayLike


class _Entry:
    """All sightings of one operand so far, by layer and expert.

    A peak is NaN where the program has no product.
    """

    def __init__(self, stacks: tuple[int, ...], experts: tuple[int, ...]) -> None:
        self.peaks = np.full(stacks + experts, np.nan)
        self._lowest = np.full(stacks + experts, np.inf)
        self._highest = np.full(stacks + experts, -np.inf)
        self._expert_axes = tuple(range(len(stacks), self.peaks.ndim))

    def expect(self, layers: tuple[slice, ...]) -> None:
        self.peaks[layers] = np.fmax(self.peaks[layers], _NOT_REACHED)

    def add(self, layer: tuple[int, ...], seen: _Sighting) -> None:
        self.peaks[layer] = np.fmax(self.peaks[layer], np.asarray(seen.peaks))
        self._lowest[layer] = np.fmin(self._lowest[layer], np.asarray(seen.lowest))
        self._highest[layer] = np.fmax(self._highest[layer], np.asarray(seen.highest))

    def unseen(self) -> list[tuple[int, ...]]:
        """The layers and experts that saw no data, and so will be measured."""
        is_unseen = ~self._saw_data() & ~np.isnan(self.peaks)
        return [tuple(index) for index in np.argwhere(is_unseen).tolist()]

    def filled_peaks(self) -> np.ndarray:
        """The peaks for a recipe.

        For a reader that cannot measure, an unseen expert holds its layer's peak, and an unseen
        layer its stack's.
        """
        peaks = self._magnitudes()
        of_layer = peaks.max(self._expert_axes, keepdims=True)
        stand_in = np.where(of_layer > 0, of_layer, peaks.max())
        return np.where(np.isnan(self.peaks), 0, np.where(self._saw_data(), peaks, stand_in))

    def _magnitudes(self) -> np.ndarray:
        return np.maximum(np.nan_to_num(self.peaks), 0)

    def _saw_data(self) -> np.ndarray:
        return self._highest - self._lowest > _ALIKE * self._magnitudes()


class _Recorder:
    """Runs batches through a model, and collects the entries of its products' inputs.

    Callbacks report the peaks, since they work inside any loop, branch or custom derivative.
    """

    def __init__(self, forward: Function, recipe: Recipe) -> None:
        self.entries: dict[str, _Entry] = {}
        self.not_finite: list[str] = []
        self._forward = forward
        self._recipe = recipe
        self._lock = threading.Lock()  # each device calls back from its own thread
        # A list, since the leaves that are not arrays need not be hashable.
        self._compiled: list[tuple[tuple[TreeDef, list[Leaf]], Function]] = []

    def run(self, params: PyTree, batch: PyTree) -> None:
        leaves, structure = jax.tree.flatten((params, batch))
        arrays = {i: x for i, x in enumerate(leaves) if is_array(x)}
        others = [None if i in arrays else x for i, x in enumerate(leaves)]
        self._compiled_for(structure, others)(arrays)
        jax.effects_barrier()

    def _compiled_for(self, structure: TreeDef, others: list[Leaf]) -> Function:
        for key, compiled in self._compiled:
            if key == (structure, others):
                return compiled

        @jax.jit
        def record(arrays: dict[int, jax.Array]) -> None:
            params, batch = structure.unflatten([arrays.get(i, x) for i, x in enumerate(others)])
            call_as_program(partial(self._record, batch), self._forward, (params, batch), {})

        self._compiled.append(((structure, others), record))
        return record

    def _record(self, batch: PyTree, program: Program) -> PyTree:
        chosen = choose(program, self._recipe)
        inputs = chosen.program.inputs_among(jax.tree.leaves(batch))
        from_batch = {*inputs, *dataflow.reach(inputs, lambda node: node.users)}
        edits = Edits()
        for slot in find_slots(chosen):
            varies = [x in from_batch for x in slot.node.operands[:2]]
            edits.at[slot.node.place.address] = partial(self._watch, slot, varies)
            edits.counted |= scans_over(slot.layers, slot.node)
        for fusion in expert_fusions(chosen.program.graph):
            if fusion.add_to is not None:
                fusion.add_to(edits)
        return chosen.program.run(edits)

    def _watch(self, slot: Slot, varies: list[bool], step: Step) -> list[Operand]:
        """Report the inputs of a product. `varies` says which operands depend on the batch."""
        operands = step.arrays
        for side, name in enumerate(slot.names):
            if slot.choice.kinds[side] != "activation" and not varies[side]:
                continue
            # What stands in a weight's place may be computed from the batch, and then its axes
            # count no experts.
            peaks = measured(slot, side, operands, by_expert=not all(varies))
            self._expect(name, slot, peaks.shape)
            seen = _sighting(product_of(step.eqn), side, operands, peaks)
            jax.debug.callback(partial(self._add, name), slot.running(step), seen)
        return step.as_written()

    def _expect(self, name: str, slot: Slot, experts: tuple[int, ...]) -> None:
        entry = self.entries.setdefault(name, _Entry(slot.stacks, experts))
        if entry.peaks.shape != slot.stacks + experts:
            raise ValueError(
                f"The layers or experts of {name} differ between batches. Calibrate each kind by "
                "itself."
            )
        entry.expect(slot.covered)

    def _add(self, name: str, layer: tuple[jax.Array, ...], seen: _Sighting) -> None:
        with self._lock:
            self.entries[name].add(tuple(int(index) for index in layer), seen)
            if not np.asarray(seen.is_finite):
                self.not_finite.append(name)


def _sighting(
    product: Product, side: int, operands: Sequence[jax.Array], peaks: jax.Array
) -> _Sighting:
    x = operands[side].astype(jnp.float32)
    prints = _fingerprints(x, product, side)
    if isinstance(product, Ragged):
        owners = product.experts(side, operands[2])
        is_own = owners[..., None] == jnp.arange(len(peaks))
        prints, is_own = jnp.broadcast_arrays(prints[..., None], is_own)
        rows = tuple(range(x.ndim))
        x = jnp.where(owners < len(peaks), x, 0)
    else:
        if isinstance(product, Dot) and peaks.ndim:
            prints = jnp.moveaxis(prints, product.batch[side], range(peaks.ndim))
        is_own = jnp.ones(prints.shape, bool)
        rows = tuple(range(peaks.ndim, x.ndim))
    lowest = prints.min(rows, where=is_own, initial=np.inf)
    highest = prints.max(rows, where=is_own, initial=-np.inf)
    return _Sighting(peaks, lowest, highest, jnp.isfinite(x).all())


def _fingerprints(x: jax.Array, product: Product, side: int) -> jax.Array:
    """Each row's projection on an irregular vector of about unit length, which tells rows apart."""
    along = product.summed[side]
    if isinstance(product, Convolution):
        along = (product.block_axis(side),)
    shape = [n if axis in along else 1 for axis, n in enumerate(x.shape)]
    length = math.prod(shape)
    probe = jnp.cos(jnp.arange(length, dtype=jnp.float32)).reshape(shape)
    return jnp.sum(x * (probe / math.sqrt(max(length, 1))), along, keepdims=True)
