"""Storing the results of a call: state as its argument was, and any other as its true values."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .._array import (
    ScaledArray,
    assemble,
    is_scaled,
    is_unscaled,
    layout_of,
    raw_scale,
    unscaled_array,
    with_leaves,
)
from .._compat import is_partial_sum
from .._config import current_config
from .._dtypes import (
    FLOAT16,
    FLOAT32,
    has_full_range,
    is_float,
    is_float_array,
    result_storage,
)
from .._gauges import monitoring
from .._interpreter.analysis import Analysis
from .._interpreter.cache_analysis import in_format, overwritten
from .._interpreter.state import Following, Storage
from .._interpreter.value import Addends, Value, is_compact, wide
from .._jaxpr import dataflow
from .._jaxpr.dataflow import Node
from .._jaxpr.identities import unchanged_inputs
from .._jaxpr.tracing import Traced
from .._probes import note_storage
from .._spare_bits import has_room, last_steps, next_count, with_count
from .._storage.batches import Change, Layout, Unfilled, filled
from .._storage.cache_writes import can_overwrite, masks_as_infinities
from .._storage.dither import Past, dithered, exactly, salt_for
from .._storage.narrowing import fit
from .._storage.shards import agreed, axes_to_agree
from .._storage.updates import watched_state
from .._thresholds import MASK
from ..typing import AnyArray, Operand

_SET_BY_HAND = frozenset({"set_scaling", "rebalance", "dynamic_rescale", "custom_scale"})


class Place(NamedTuple):
    """Where a result stands among those that the function returns."""

    is_built: bool
    """Whether the function returned it as a ScaledArray of its own making."""
    replaces_plain: bool
    """Whether it takes the place of a plain array in a container."""
    replaces: Node | None
    """The stored argument whose place it takes in a container."""


class Outcome(NamedTuple):
    """A result as the caller gets it, and how that came about."""

    array: Operand
    """It may be `Unfilled` until `Outputs.store` is done."""
    reason: str
    follows: Node | None = None
    rounding: str = "none"
    steps: jax.Array | None = None
    """The number of steps that its scale is to record."""
    is_agreed: bool = False
    """Whether the shards of a `shard_map` have agreed on its scale already."""


class Outputs:
    """Stores the results of one call.

    Args:
      analysis: of the call's program.
      arguments: the array behind each node that is an argument.
    """

    def __init__(self, analysis: Analysis, arguments: Mapping[Node, AnyArray]) -> None:
        self._analysis = analysis
        self._graph = analysis.graph
        self._arguments = arguments
        self._stored = {node: x for node, x in arguments.items() if is_scaled(x)}

    def store(self, results: Sequence[Operand], places: Sequence[Place]) -> list[Outcome]:
        pairs = enumerate(zip(results, places, strict=True))
        outcomes = [self._outcome(index, y, place) for index, (y, place) in pairs]
        arrays = filled([outcome.array for outcome in outcomes])
        return [self._finished(outcome, y) for outcome, y in zip(outcomes, arrays, strict=True)]

    def _finished(self, outcome: Outcome, y: AnyArray) -> Outcome:
        """`outcome` with its array `y`, whose scale all shards share, and counts the steps."""
        if not outcome.is_agreed:
            like = None if outcome.follows is None else self._arguments[outcome.follows]
            y = agreed(y, like)
        if outcome.steps is not None:
            y = with_count(y, outcome.steps)
        return outcome._replace(array=y)

    def _outcome(self, index: int, y: Operand, place: Place) -> Outcome:
        if isinstance(y, Value) and is_partial_sum(jax.typeof(y.held)):
            return Outcome(y.wide(), "It is a partial sum, which has no magnitude of its own.")
        if place.is_built:
            return self._other(index, y, None, place)
        if self._graph.outputs[index] in self._analysis.activations.plain_outside:
            y = _plain(y)
        position = self._unchanged[index]
        if position is not None:
            node = self._graph.inputs[position]
            reason = "It is the argument, unchanged."
            return Outcome(self._arguments[node], reason, follows=node, is_agreed=True)
        following = self._analysis.followings[index]
        if following is not None and following.storage is Storage.PLAIN:
            if place.replaces_plain or not self._has_chosen_scale(index, y):
                return Outcome(_plain(y), following.reason, following.arguments[0])
            return self._other(index, y, None, place)
        cache = self._cache_of(index, y)
        if cache is not None:
            reason = "It is the argument with some entries replaced."
            stored = in_format(y, self._stored[cache])
            return Outcome(stored, reason, follows=cache, rounding="nearest")
        if following is not None and following.storage is not Storage.FLOAT32 and not _is_masked(y):
            return self._state(index, y, following)
        if place.replaces is not None and self._replaces_scalar(index, place.replaces):
            reason = "It takes the place of a stored scalar, whose scale holds all its bits."
            return self._state(index, y, Following((place.replaces,), Storage.SAME, reason))
        return self._other(index, y, following, place)

    def _other(self, index: int, y: Operand, following: Following | None, place: Place) -> Outcome:
        if not isinstance(y, Value):
            return Outcome(y, "It depends on no ScaledArray, or left scaling.")
        if not is_float(y.dtype):
            return Outcome(y.wide(), "It is complex.")
        scale_dtype = current_config().scale_dtype
        needs_scale = self._has_chosen_scale(index, y) or not has_full_range(y.dtype)
        is_part = self._graph.outputs[index].phase != "backward" and y.size != 1
        if (place.is_built or needs_scale or is_part) and _can_return(y, scale_dtype):
            reason = "It is stored data that was only moved, or that the function stored itself."
            return Outcome(_own_data(y), reason)
        if place.replaces_plain and y.dtype.itemsize >= 4:
            return Outcome(y.wide(), "It takes the place of a plain array.")
        if needs_scale:
            layout = Layout(result_storage(y.storage), y.blocks, np.dtype(scale_dtype or FLOAT32))
            reason = "The function sees it in the dtype that it is stored in."
            rounding = "nearest" if layout.storage.itemsize < 4 else "none"
            return Outcome(_round(y, layout), reason, rounding=rounding)
        if following is None:
            return Outcome(unscaled_array(_plain(y), y.dtype), "It follows no argument.")
        if following.storage is Storage.FLOAT32:
            reason = following.reason
        else:
            reason = "The function writes a mask into it."
        return Outcome(unscaled_array(y.wide(), y.dtype), reason, following.arguments[0])

    def _has_chosen_scale(self, index: int, y: Operand) -> bool:
        """Whether the program set the scale of `y`, or one that the base rules derive it from."""
        if not isinstance(y, Value):
            return False
        if y.pinned:
            return True
        return y.storage == y.dtype and self._graph.outputs[index] in self._scaled_by_hand

    def _replaces_scalar(self, index: int, argument: Node) -> bool:
        x = self._stored[argument]
        if x.size not in (0, 1) or is_unscaled(x) or self._graph.outputs[index].phase != "forward":
            return False
        gets_float32_scale = current_config().scale_dtype in (None, FLOAT32)
        return x._filled and x._scale.dtype == FLOAT32 and gets_float32_scale

    def _state(self, index: int, y: Operand, following: Following) -> Outcome:
        """The result `y`, stored as the arguments that it follows are."""
        source = following.arguments[0]
        arrays = [self._stored[x] for x in following.arguments]
        like = arrays[0]
        if not isinstance(y, Value):
            y = Value(like.dtype, like._data.dtype, unrounded=jnp.asarray(wide(y)))
        count = None
        if all(map(has_room, arrays)):
            count = next_count(arrays)
        kept = _as_it_is_held(y, like)
        if kept is not None:
            reason = "It is stored data that was only moved or overwritten."
            return Outcome(kept, reason, follows=source, steps=count)

        storage = result_storage(like._data.dtype)
        layout = _layout_of_state(y, like, storage, following)
        is_computed_array = y.packed is None and y.size not in (0, 1)
        if following.may_hold_mask and storage == FLOAT16 and is_computed_array:
            values = masks_as_infinities(
                y.wide(), blocks=layout.blocks, may_outgrow=layout.may_outgrow
            )
            y = y.holding(values)
        past = None
        if storage.itemsize == 2 and y.size != 0:
            past = _past(index, arrays, storage)
        stored = _round(y, layout, past)
        is_plain_update = following.storage is Storage.SAME and not following.may_hold_mask
        if isinstance(stored, Unfilled) and is_plain_update:
            stored = stored._replace(change=self._change(index, y))
        if storage == like._data.dtype:
            stored = _then(stored, lambda x: with_leaves(like, x._data, x._scale))
        if monitoring.value and past is not None and y.size != 1:
            stored = _then(stored, partial(watched_state, like, y.wide()))
        is_exact = past is None or (y.size == 1 and y.dtype != storage)
        return Outcome(
            stored,
            following.reason,
            follows=source,
            rounding="none" if is_exact else "stochastic",
            steps=count,
            is_agreed=layout.may_outgrow,
        )

    def _change(self, index: int, y: Value) -> Change | None:
        """The two terms of the result `y`, and the results that they are made of entry by entry."""
        node, outputs = self._graph.outputs[index], self._analysis.outputs
        if Addends not in y.facts or any(x.shape != node.shape for x in node.operands):
            return None

        def is_elementwise(x: Node) -> bool:
            return x.shape == node.shape and x.phase == "forward"

        sources = dataflow.reach([node], lambda x: x.operands, through=is_elementwise)
        moments = sorted(outputs[x] for x in sources if x in outputs and x.shape == node.shape)
        old, update = (jnp.asarray(wide(x), FLOAT32) for x in y.facts[Addends])
        return Change(old, update, tuple(moments))

    @cached_property
    def _unchanged(self) -> list[int | None]:
        return unchanged_inputs(self._graph)

    @cached_property
    def _caches(self) -> list[frozenset[Node]]:
        compact = [node for node, x in self._stored.items() if _can_be_cache(x)]
        return overwritten(self._graph.nodes, compact, self._graph.outputs)

    def _cache_of(self, index: int, y: Operand) -> Node | None:
        """The argument of 8 bits or fewer that the result `y` is, but for some entries."""
        result = self._graph.outputs[index]
        for node in sorted(self._caches[index], key=lambda node: node.order):
            is_alike = (node.shape, node.dtype) == (result.shape, result.dtype)
            if not is_alike or result.phase != "forward" or _is_masked(y):
                continue
            if not (is_compact(y) and _has_other_blocks(y, self._stored[node])):
                return node
        return None

    @cached_property
    def _scaled_by_hand(self) -> set[Node]:
        """What depends on a scale that the program chose, and so gets its own by the base rules."""
        sources = [node for node, x in self._stored.items() if _is_seen_as_stored(x)]
        sources += [node for node in self._graph.nodes if _sets_scale(node)]
        return dataflow.reach(sources, lambda node: node.users).union(sources)


def note_outcomes(traced: Traced, outcomes: list[Outcome], names: dict[Node, str | None]) -> None:
    """Tell a report how each float result is stored, and why. `names` are those of arguments."""
    numbered = traced.structure.unflatten(range(len(traced.leaves)))
    paths = [path for path, _ in jax.tree.leaves_with_path(numbered)]
    for position, outcome in zip(traced.positions, outcomes, strict=True):
        if not (is_scaled(outcome.array) or is_float_array(outcome.array)):
            continue
        name = "result" + jax.tree_util.keystr(paths[position])
        follows = None if outcome.follows is None else names[outcome.follows]
        storage = _storage_in_words(outcome.array)
        note_storage(name, follows, storage, outcome.rounding, outcome.reason)


def _storage_in_words(y: AnyArray) -> str:
    if is_scaled(y) and not is_unscaled(y):
        return f"{y._data.dtype} under a scale"
    return str(jax.tree.leaves(y)[0].dtype)


def _past(index: int, arrays: list[ScaledArray], storage: np.dtype) -> Past:
    """What seeds the rounding of the result at `index`, which follows `arrays`."""
    salt = salt_for(index)
    if all(map(has_room, arrays)):
        return Past(salt, steps=last_steps(arrays))
    like = arrays[0]
    if storage == like._data.dtype:
        return Past(salt, old=(like._data, raw_scale(like)))
    return Past(salt)


def _layout_of_state(
    y: Value, like: ScaledArray, storage: np.dtype, following: Following
) -> Layout:
    if storage == like._data.dtype:
        usual_scale_dtype = like._scale.dtype
    else:
        usual_scale_dtype = FLOAT32
    scale_dtype = np.dtype(current_config().scale_dtype or usual_scale_dtype)
    if following.storage is Storage.FULL_RANGE:
        outgrows_from = 0.0
    elif following.may_bury_terms and scale_dtype == FLOAT32:
        outgrows_from = MASK
    else:
        return Layout(storage, like.block_shape, scale_dtype)
    return Layout(
        storage,
        like.block_shape,
        scale_dtype=FLOAT32,
        may_outgrow=True,
        axes=axes_to_agree(y.wide(), like.block_shape, like),
        outgrows_from=outgrows_from,
    )


def _sets_scale(node: Node) -> bool:
    if node.op == "from_parts":
        return node.dtype == node.operands[0].dtype
    return node.op in _SET_BY_HAND


def _is_seen_as_stored(x: ScaledArray) -> bool:
    return not is_unscaled(x) and x.dtype == x._data.dtype


def _can_be_cache(x: ScaledArray) -> bool:
    return x._data.dtype.itemsize == 1 and can_overwrite(x)


def _is_masked(y: Operand) -> bool:
    return isinstance(y, Value) and y.masked


def _plain(y: Operand) -> jax.Array:
    if isinstance(y, Value):
        return y.wide().astype(y.dtype)
    return y


def _has_other_blocks(y: Value, x: ScaledArray) -> bool:
    """Whether the blocks of `y` lie across those of `x`, as after a transpose.

    Its data would then be rounded if it took the blocks of `x`.
    """
    own, wanted = (blocks or (-1,) * x.ndim for blocks in (y.blocks, x.block_shape))
    return any(b > 0 and a != b and not (0 < a < b) for a, b in zip(own, wanted, strict=True))


def _can_return(y: Value, scale_dtype: DTypeLike | None) -> bool:
    """Whether the data and scale that `y` is held as can be returned without a pass over them."""
    packed = y.packed
    if packed is None or not y.settled or packed.block_shape != y.blocks:
        return False
    if scale_dtype and scale_dtype != packed._scale.dtype:
        return False
    held = packed._data.dtype
    if held == y.storage:
        return True
    return y.dtype == y.storage and not packed._levels and held.itemsize < y.storage.itemsize


def _own_data(y: Value) -> ScaledArray:
    packed = y.require_packed()
    if y.may_outgrow:
        return packed
    data = packed._data.astype(y.storage)
    return assemble(data, packed._scale, y.dtype, y.blocks, packed._filled, packed._levels)


def _as_it_is_held(y: Value, like: ScaledArray) -> ScaledArray | None:
    """The state `y`, if it needs no new scale."""
    packed = y.packed
    if packed is None or not y.settled:
        return None
    if layout_of(packed) != layout_of(like):
        if _can_return(y, None) and _has_other_blocks(y, like):
            return _own_data(y)
        return None
    if packed._filled or not like._filled:
        return with_leaves(like, packed._data, packed._scale)
    if y.pinned:
        return assemble(packed._data, packed._scale, like.dtype)
    return None


def _round(y: Value, layout: Layout, past: Past | None = None) -> ScaledArray | Unfilled:
    """`y` under a scale. With a `past`, it is rounded without bias."""
    # An FP8 dtype could not show a result such as the sum of 512 ones.
    dtype = layout.storage if y.dtype.itemsize == 1 else y.dtype
    x = y.wide()
    if past is not None:
        x = x.astype(FLOAT32)
    if layout.storage == dtype and layout.blocks is None and y.expected is not None:
        return _by_base_rules(x, y.expected(), layout, past)

    def with_all_bits(stored: ScaledArray) -> ScaledArray:
        return with_leaves(stored, *exactly(x, stored._data, raw_scale(stored)))

    if past is not None and y.size == 1 and layout.scale_dtype == FLOAT32:
        return Unfilled(x, dtype, layout, finish=with_all_bits)
    return Unfilled(x, dtype, layout, past)


def _by_base_rules(
    x: jax.Array, wanted: jax.Array, layout: Layout, past: Past | None
) -> ScaledArray:
    """`x` under the scale `wanted` if that suits it, for a function that sees its storage dtype."""
    storage = layout.storage

    def fitted(values: jax.Array) -> ScaledArray:
        return fit(values, wanted, storage, storage, layout.scale_dtype)

    def scale_of(values: jax.Array) -> jax.Array:
        return raw_scale(fitted(values)).astype(FLOAT32)

    if past is None:
        return fitted(x)
    data, scale = dithered(x, past, storage, None, scale_of)
    return assemble(data, scale.astype(layout.scale_dtype), storage)


def _then(
    stored: ScaledArray | Unfilled, finish: Callable[[ScaledArray], ScaledArray]
) -> ScaledArray | Unfilled:
    """`finish(stored)`, now or when `stored` has its scale."""
    if not isinstance(stored, Unfilled):
        return finish(stored)
    first = stored.finish
    return stored._replace(finish=lambda x: finish(first(x)))
