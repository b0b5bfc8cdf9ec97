"""Storing results under a measured scale.

Small ones of one type go in batches, which a kernel may store at once.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._array import ScaledArray, assemble, raw_scale
from .._blocks import Blocks, count
from ..typing import AnyArray, AxisName
from .dither import (
    Parts,
    Past,
    dithered,
    dithered_in_full_range,
    mirrored_magnitudes,
    scale_in_full_range,
)
from .narrowing import fill, scale_for
from .peak import peak, peaks_together
from .platforms import by_device, tuned

_BATCH = 64  # arrays
_SMALL = 2**14  # entries; a larger array is not worth its copy in the stack


class Layout(NamedTuple):
    """How a result is stored. Called on values, it gives their data and scale."""

    storage: np.dtype
    blocks: Blocks
    scale_dtype: np.dtype
    may_outgrow: bool = False
    """Whether FP16 gives way to bfloat16 where it would lose an entry."""
    axes: tuple[AxisName, ...] = ()
    """The mesh axes whose shards must then decide alike."""
    outgrows_from: float = 0.0
    """The least magnitude that an entry must have for that to happen."""

    def __call__(self, x: jax.Array, past: Past | None) -> Parts:
        if past is None:
            y = fill(x, self.storage, x.dtype, self.blocks, self.scale_dtype)
            return y._data, raw_scale(y)
        return self.rounded(x, past, self.measure)

    def measure(self, x: jax.Array) -> jax.Array:
        """The scale of a state."""
        return self.scale_from([peak(y, self.blocks) for y in self.to_measure(x)])

    def to_measure(self, x: jax.Array) -> list[jax.Array]:
        """The arrays whose peaks decide the scale of the state `x`."""
        if self.may_outgrow:
            return [x, mirrored_magnitudes(x)]
        return [x]

    def scale_from(self, peaks: list[jax.Array]) -> jax.Array:
        if self.may_outgrow:
            return scale_in_full_range(peaks[0], peaks[1], self.axes, self.outgrows_from)
        return scale_for(peaks[0], self.storage, self.scale_dtype)

    def rounded(self, x: jax.Array, past: Past, measure: Callable[[jax.Array], jax.Array]) -> Parts:
        if self.may_outgrow:
            scale = measure(x)
            return dithered_in_full_range(x, past, self.blocks, scale), scale
        data, scale = dithered(x, past, self.storage, self.blocks, measure)
        return data, scale.astype(self.scale_dtype)


class Unfilled(NamedTuple):
    """A result that waits for its scale, and then for `finish`.

    One with a `past` is rounded without bias.
    """

    x: jax.Array
    dtype: np.dtype
    layout: Layout
    past: Past | None = None
    finish: Callable[[ScaledArray], ScaledArray] = lambda y: y
    change: "Change | None" = None


class Change(NamedTuple):
    """How new weights came about: as the `old` ones plus an `update`.

    `moments` are the positions of the results that the update was made from.
    """

    old: jax.Array
    update: jax.Array
    moments: tuple[int, ...]


def filled(results: list[AnyArray | Unfilled]) -> list[AnyArray]:
    """`results`, with a ScaledArray for each that is `Unfilled`."""
    waiting = {i: y for i, y in enumerate(results) if isinstance(y, Unfilled)}
    done: dict[int, Parts] = {}
    for places in _batches(waiting):
        batch = [(waiting[i].x, waiting[i].past) for i in places]
        done.update(zip(places, _fill_batch(batch, waiting[places[0]].layout), strict=True))

    large = {i for i, y in waiting.items() if _is_large_state(y)}
    for i, y in waiting.items():
        if y.change is None:
            continue
        places = [j for j in (i, *y.change.moments) if j in large and j not in done]
        if len(places) > 1 and places[0] == i:
            parts = _fill_with_moments([waiting[j] for j in places], y.change)
            done.update(zip(places, parts, strict=True))

    def finished(i: int, y: AnyArray | Unfilled) -> AnyArray:
        if not isinstance(y, Unfilled):
            return y
        if i in done:
            data, scale = done[i]
        else:
            data, scale = _fill_batch([(y.x, y.past)], y.layout)[0]
        return y.finish(assemble(data, scale, y.dtype, y.layout.blocks, filled=True))

    return [finished(i, y) for i, y in enumerate(results)]


def _batches(waiting: dict[int, Unfilled]) -> Iterator[list[int]]:
    """The positions of each full batch of small results that have one type and one layout."""
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for i, y in waiting.items():
        is_small = isinstance(y.x.size, int) and 0 < y.x.size <= _SMALL
        if is_small and y.layout.blocks is None:
            types = [jax.typeof(leaf) for leaf in jax.tree.leaves((y.x, y.past))]
            alike[y.layout, jax.tree.structure(y.past), *types].append(i)
    for places in alike.values():
        for end in range(_BATCH, len(places) + 1, _BATCH):
            yield places[end - _BATCH : end]


def _is_large_state(y: Unfilled) -> bool:
    if y.past is None or y.past.steps is None or y.layout.blocks is not None:
        return False
    return count(y.x.size) > _SMALL and not jax.sharding.get_abstract_mesh().manual_axes


def _fill_with_moments(states: list[Unfilled], change: Change) -> list[Parts]:
    """Store new weights and their moments together.

    A GPU is to read what they are made of twice: to measure them, and to write them. Left to
    itself, XLA writes the weights out in float32 between the two, and reads the moments a third
    time.
    """
    layouts = [y.layout for y in states]
    values = [(y.x, y.past) for y in states]
    arrays, structure = jax.tree.flatten((values, change.old, change.update))

    def in_two_passes(*arrays: jax.Array) -> list[Parts]:
        pairs, old, update = jax.tree.unflatten(structure, arrays)
        # XLA does not take this sum for the new weights. The second term covers what the two may
        # differ by.
        twin = jnp.maximum(abs(old + lax.reduce_precision(update, 8, 23)), abs(old) * 2.0**-20)
        measured = [twin, *(x for x, _ in pairs[1:])]
        scales = lax.optimization_barrier(_scales_together(layouts, measured))
        triples = zip(layouts, pairs, jnp.unstack(scales), strict=True)
        return [layout.rounded(x, past, _always(scale)) for layout, (x, past), scale in triples]

    def one_by_one(*arrays: jax.Array) -> list[Parts]:
        pairs, _, _ = jax.tree.unflatten(structure, arrays)
        return [_fill_batch([pair], layout)[0] for pair, layout in zip(pairs, layouts, strict=True)]

    return by_device(in_two_passes, one_by_one, *arrays)


def _scales_together(layouts: list[Layout], states: list[jax.Array]) -> jax.Array:
    """The scales of states of one shape, as a vector. Each scalar would take kernels of its own."""
    arrays = [layout.to_measure(x) for layout, x in zip(layouts, states, strict=True)]
    peaks = iter(jnp.unstack(peaks_together([y for own in arrays for y in own])))
    pairs = zip(layouts, arrays, strict=True)
    return jnp.stack([layout.scale_from([next(peaks) for _ in own]) for layout, own in pairs])


def _always(scale: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """A measurement that has been made already."""
    return lambda _: scale


_Batch = list[tuple[jax.Array, Past | None]]


@partial(jax.jit, static_argnums=1, inline=True)
def _fill_batch(batch: _Batch, layout: Layout) -> list[Parts]:
    x, past = batch[0]
    if len(batch) == 1 and past is None:  # `fill` has a kernel of its own
        return [layout(x, past)]
    return tuned("map", _one_by_one, batch, fn=layout)


def _one_by_one(batch: _Batch, fn: Layout) -> list[Parts]:
    return [_traced_once(fn, x, past) for x, past in batch]


@partial(jax.jit, static_argnums=0, inline=True)
def _traced_once(layout: Layout, x: jax.Array, past: Past | None) -> Parts:
    return layout(x, past)
