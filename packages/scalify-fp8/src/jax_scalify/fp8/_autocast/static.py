"""Static scaling: which entry of a recipe's `peaks` each operand reads, for which layer."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_scalify import internal
from jax_scalify.fp8._autocast.choice import Choice, Chosen
from jax_scalify.fp8._matmul.experts import expert_peaks, without_padding
from jax_scalify.fp8._program.layers import Layers, find_layers, indexed_layers
from jax_scalify.fp8._recipe import Recipe
from jax_scalify.ops.internal import PRIMITIVES, Dot, Node, Program, Ragged, Step, product_of, views

_NAMES_IN_A_MESSAGE = 4


class Slot(NamedTuple):
    """A converted product of the forward pass, and its entries in a recipe's `peaks`.

    Attributes:
        node: The product.
        choice: What was decided about it.
        names: The entry of each operand.
        layers: The stacks that it stands in. Each is an axis of those entries.
        experts: The lengths of the further axes of an activation's entry.
    """

    node: Node
    choice: Choice
    names: tuple[str, str]
    layers: tuple[Layers, ...]
    experts: tuple[int, ...]

    @property
    def stacks(self) -> tuple[int, ...]:
        """The number of layers in each stack."""
        return tuple(each.total for each in self.layers)

    @property
    def covered(self) -> tuple[slice, ...]:
        """The index of all the layers that it stands for."""
        return tuple(slice(each.covered.start, each.covered.stop) for each in self.layers)

    def running(self, step: Step) -> tuple[jax.Array | int, ...]:
        """The index of the layer that it computes now."""
        return tuple(each.running(self.node, step.passes) for each in self.layers)


def find_slots(chosen: Chosen) -> Iterator[Slot]:
    """The slots of a program.

    A slot is named after its weight's path, or else after its scope and its number there.
    """
    program, roles, choices = chosen
    products = [node for node in choices if node.op in PRIMITIVES and node.phase == "forward"]
    stacks = find_layers(program, roles, products)
    unnamed = Counter[str]()
    shapes_by_name: dict[str, list[tuple]] = defaultdict(list)
    for node in products:
        choice = choices[node]
        name = choice.weight_path
        if not name:
            scope = choice.operation.scope
            name = f"{scope}#{unnamed[scope]}"
            unnamed[scope] += 1
        if not choice.operation.converted:
            continue
        weight = choice.weight_operand(node)
        layers = [each for each in stacks[node] if each.depth is not None]
        if weight is not None:
            layers += indexed_layers(program, weight)
        experts = _experts(program, node, weight)

        # The uses of a weight share their entry, as micro-batches must, unless they cut it up in
        # different ways.
        shapes = shapes_by_name[name]
        shape = [each.total for each in layers], experts
        if shape not in shapes:
            shapes.append(shape)
        if shape != shapes[0]:
            name += f"#{shapes.index(shape)}"
        yield Slot(node, choice, _operand_names(name, choice), tuple(layers), experts)


def _operand_names(name: str, choice: Choice) -> tuple[str, str]:
    """The input of a layer has the product's own name, and any other operand has its side too."""
    if choice.kinds == ("activation", "weight"):
        return name, f"{name}:rhs"
    if choice.kinds == ("weight", "activation"):
        return f"{name}:lhs", name
    return f"{name}:lhs", f"{name}:rhs"


def _experts(program: Program, node: Node, weight: Node | None) -> tuple[int, ...]:
    """The lengths of the axes that count a product's experts."""
    product = product_of(node.eqn)
    if isinstance(product, Ragged):
        return (node.operands[2].shape[-1],)
    if isinstance(product, Dot) and weight is not None and _is_stored_whole(program, weight):
        return tuple(product.shapes[0][axis] for axis in product.batch[0])
    return ()


def _is_stored_whole(program: Program, weight: Node) -> bool:
    """Whether a weight's batch axes are axes of an argument, and so count experts, not examples."""
    is_repeated = any(view.op == "broadcast_in_dim" for view in views(weight))
    return program.input_behind(weight) is not None and not is_repeated


class CalibratedPeaks:
    """The `peaks` of a static recipe, and which of them calibration saw no data for."""

    def __init__(self, recipe: Recipe) -> None:
        self._headroom = 2.0**recipe.margin
        entries = dict(recipe.peaks or ())
        self._peaks = {name: np.asarray(peaks, np.float32) for name, peaks in entries.items()}
        self._unseen = {name: np.zeros(peaks.shape, bool) for name, peaks in self._peaks.items()}
        for name, index in recipe.unseen:
            unseen = self._unseen.get(name)
            if unseen is not None and _lies_within(index, unseen.shape):
                unseen[index] = True

    def read(self, slot: Slot, side: int, step: Step) -> jax.Array | None:
        """The magnitude under which an operand is cast now, or None for a weight without one."""
        name = slot.names[side]
        if name not in self._peaks and slot.choice.kinds[side] == "weight":
            return None
        if not self._covers(slot, name):
            raise ValueError(self._not_calibrated(slot, name))
        unseen = self._unseen[name]
        limits = self._peaks[name].astype(np.float64) * self._headroom
        limits = np.minimum(limits, np.finfo(np.float32).max)
        limits = np.where(unseen, 0, limits).astype(np.float32)
        if all(each.depth is None for each in slot.layers):
            found = jnp.asarray(limits[slot.running(step)])
        else:
            found = jnp.asarray(limits)[slot.running(step)]
        if unseen[slot.covered].any():
            present = measured(slot, side, step.arrays, by_expert=found.ndim > 0)
            found = jnp.where(found > 0, found, present)
        return _laid_out(found, slot, side)

    def _covers(self, slot: Slot, name: str) -> bool:
        """Whether the entry `name` has something for each layer and expert of a slot."""
        peaks = self._peaks.get(name)
        if peaks is None or peaks.shape not in (slot.stacks, slot.stacks + slot.experts):
            return False
        is_reached = (peaks > 0) | self._unseen[name]
        return bool(is_reached[slot.covered].all())

    def _not_calibrated(self, slot: Slot, name: str) -> str:
        if name in self._peaks:
            shape = self._peaks[name].shape
            cause = f"The recipe's entry, of shape {shape}, lacks some of its layers or experts."
        else:
            known = list(self._peaks)
            if len(known) > _NAMES_IN_A_MESSAGE:
                known[_NAMES_IN_A_MESSAGE:] = ["..."]
            cause = f"The recipe has {', '.join(known)}."
        return (
            f"The product {name} at {slot.choice.operation.source} was not calibrated. {cause} "
            "Call jsa.fp8.calibrate on this function, with the weights as its first argument and "
            "batches that reach this product, or exclude it."
        )


def _lies_within(index: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return len(index) == len(shape) and all(i < n for i, n in zip(index, shape, strict=True))


def measured(slot: Slot, side: int, operands: Sequence[jax.Array], by_expert: bool) -> jax.Array:
    """The largest magnitude in an operand, or in each expert's part of it."""
    product = product_of(slot.node.eqn)
    x = internal.unscaled(operands[side], for_product=True)
    if isinstance(product, Ragged):
        x = without_padding(x, product, side, operands[2])
        return expert_peaks(x, product, side, operands[2])[:-1]
    if not (isinstance(product, Dot) and slot.experts and by_expert):
        return internal.peak(x)
    rank = len(slot.experts)
    x = jnp.moveaxis(x, product.batch[side], range(rank))
    blocks = (1,) * rank + (-1,) * (x.ndim - rank)
    return internal.peak(x, blocks).reshape(slot.experts)


def _laid_out(peaks: jax.Array, slot: Slot, side: int) -> jax.Array:
    """A layer's peaks as its product wants them.

    A ragged product takes one more, for the rows past all experts. A matmul takes them along its
    batch axes.
    """
    product = product_of(slot.node.eqn)
    if isinstance(product, Ragged):
        return jnp.append(jnp.broadcast_to(peaks, slot.experts), np.float32(1))
    if not isinstance(product, Dot) or not peaks.ndim:
        return peaks
    batch = product.batch[side]
    others = [axis for axis in range(len(product.shapes[side])) if axis not in batch]
    return jnp.expand_dims(peaks.transpose(np.argsort(batch).tolist()), others)
