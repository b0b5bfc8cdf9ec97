"""`observe`: run a function, and show each array that it computes to an observer."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jax_scalify import ScaledArray
from jax_scalify.internal import (
    Site,
    blocks,
    current_site,
    decode,
    float_scale,
    is_float,
    is_inexact,
    is_numeric,
    is_scaled,
    kinds,
    probes,
    trace,
    unscaled_data,
    widen,
)
from jax_scalify.typing import Function, Operand, Params, PyTree

from .observation import Notes, Observation, Observer
from .stepping import Slot, Stepper, notes_of, rounds, unrounded
from .tape import Step, difference, effects


def observe(
    fun: Function,
    args: Sequence[PyTree],
    kwargs: Mapping[str, PyTree],
    observer: Observer,
    *,
    compare: bool,
) -> tuple[PyTree, Notes]:
    """Run `fun(*args, **kwargs)` one operation at a time, and show each float array to `observer`.

    It follows calls, branches, loops and backward passes, inside `scalify` or outside. With
    `compare`, a float32 run keeps step, and at the end the observer gets each rounding's effect.

    Returns:
      What `fun` returns, and the notes of the arrays in it.
    """
    leaves, structure = jax.tree.flatten((args, kwargs))
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array) or is_numeric(x)}

    def call(*tracers: jax.Array) -> PyTree:
        replaced = dict(zip(arrays, tracers, strict=True))
        new_leaves = [replaced.get(i, x) for i, x in enumerate(leaves)]
        new_args, new_kwargs = jax.tree.unflatten(structure, new_leaves)
        return fun(*new_args, **new_kwargs)

    with probes.observing(True):
        traced = trace(call, list(arrays.values()))
    _require_concrete([*leaves, *traced.consts])

    slots = {i: Slot(_as_array(x)) for i, x in arrays.items()}
    _show_arguments(args, kwargs, slots, observer)
    stepper = Stepper(_Relay(observer), compare)
    results = stepper.run(traced.jaxpr, list(slots.values()), traced.consts)
    if compare:
        for cause, effect in effects(_compared(stepper, traced.results(results), results)):
            observer.on_effect(cause, effect)
    return traced.results([_as_array(y) for y in results]), notes_of(results)


def _require_concrete(arrays: Sequence[Operand]) -> None:
    # Under `jit` even a sum of constants is traced, so this finds it when there are no arguments.
    witness = jnp.zeros(()) + 0
    if any(isinstance(x, jax.core.Tracer) for x in (*arrays, witness)):
        raise TypeError(
            "A report needs the values themselves, so it cannot run under jit, grad, vmap or "
            "scalify. Put those inside it, as in report(jax.jit(fun))(*args)."
        )


def _as_array(x: Operand) -> jax.Array:
    if isinstance(x, Slot):
        return x.value
    if isinstance(x, jax.Array):
        return x
    return jnp.asarray(x)


def _compared(
    stepper: Stepper, tree: PyTree, results: list[Operand]
) -> list[tuple[jax.Array, jax.Array, Step]]:
    """The values of each float result, with its reference and its step.

    A ScaledArray counts by its values, in the place of its data and scale.
    """
    slots = list(dict.fromkeys(y for y in results if isinstance(y, Slot)))
    for x in jax.tree.leaves(tree, is_leaf=is_scaled):
        if is_scaled(x):
            parts, structure = jax.tree.flatten(x)
            slots = [y for y in slots if all(y is not part for part in parts)]
            slots += stepper.derive(partial(_decoded, structure), parts)
    return [(y.value, y.exact(), y.taped()) for y in slots if is_float(y.value.dtype)]


def _decoded(structure: jax.tree_util.PyTreeDef, *parts: jax.Array) -> list[jax.Array]:
    return [decode(structure.unflatten(parts))]


def _show_arguments(
    args: Sequence[PyTree], kwargs: Mapping[str, PyTree], slots: dict[int, Slot], observer: Observer
) -> None:
    """Show each float argument. `slots` has the arrays by their position among the leaves."""
    position = 0
    for path, x in jax.tree.leaves_with_path((args, kwargs), is_leaf=is_scaled):
        slot = slots.get(position)
        position += len(jax.tree.leaves(x))
        if slot is None or not (is_scaled(x) or is_inexact(x)):
            continue
        group = "kwargs" if path[0].idx else "args"
        name = group + jax.tree_util.keystr(path[1:])
        seen = Observation("argument", position, name, data=slot.value)
        if is_scaled(x):
            seen = _with_scale(seen, x)
        _show(observer, seen, slot)
        inner_path = jax.tree_util.keystr(path[2:], simple=True, separator="/")
        slot.step = Step.given(slot.value, inner_path or name)


def _with_scale(seen: Observation, x: ScaledArray) -> Observation:
    scale = blocks.spread(float_scale(x), x.block_shape, x.shape)
    if x.levels is None:
        return replace(seen, data=x.data, scale=scale)
    return replace(seen, data=unscaled_data(x), scale=scale, dtype=seen.data.dtype)


def _show(observer: Observer, seen: Observation, slot: Slot) -> None:
    """Show an array to the observer, and keep the answer as the note of its Slot."""
    note = observer.on_array(seen)
    if note is None:
        slot.notes = frozenset()
    else:
        slot.notes = frozenset({note})


class _Relay:
    """Turns the steps of a program into observations."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._places: dict[Hashable, tuple[Observation, bool]] = {}

    def __call__(
        self, stepper: Stepper, eqn: JaxprEqn, operands: list[Operand], results: list[Slot]
    ) -> None:
        is_probe = eqn.primitive is probes.probe_p
        if not is_probe and not any(is_inexact(y.value) for y in results):
            return
        place, is_hidden = self._place(eqn)
        place = replace(place, iteration=stepper.iteration)
        if is_probe:
            self._probe(stepper, place, eqn.params, operands)
            return

        is_shown = not is_hidden and not _is_trivial(place.name, results)
        exacts: list[Operand] = [None] * len(results)
        if (is_shown or stepper.compare) and _loses_precision(eqn):
            exacts = stepper.on_values(unrounded(eqn), operands)
            if stepper.compare:
                _tape_roundings(place, results, exacts)
        if is_shown:
            self._operation(replace(place, operands=_floats(operands)), results, exacts)

    def _place(self, eqn: JaxprEqn) -> tuple[Observation, bool]:
        """What is the same each time that `eqn` runs, and whether it is Scalify's bookkeeping."""
        sites = _enclosing_sites()
        key = tuple(id(site.eqn) for site in sites)
        if key not in self._places:
            site = sites[0]
            place = Observation(
                "operation",
                key,
                eqn.primitive.name,
                source=site.source,
                scope=tuple(name for name in site.scope if probes.is_users_scope(name)),
                backward=site.backward,
                labels=probes.labels_in(site.scope),
            )
            self._places[key] = place, _is_hidden(site)
        return self._places[key]

    def _operation(self, place: Observation, results: list[Slot], exacts: list[Operand]) -> None:
        for i, (y, exact) in enumerate(zip(results, exacts, strict=True)):
            if is_inexact(y.value):
                key = (place.key, i)
                seen = replace(place, key=key, data=y.value, exact=exact, reference=y.reference)
                _show(self._observer, seen, y)

    def _probe(
        self, stepper: Stepper, place: Observation, params: Params, operands: list[Operand]
    ) -> None:
        """Relay what `scalify` says of its own work."""
        kind = params["kind"]
        if kind == "result":
            labels = dict(params["labels"])
            self._observer.on_result(replace(place, kind=kind, name=params["name"], labels=labels))
            return

        data, scale, *inputs = operands
        data = stepper.slot(data)
        seen = replace(place, kind=kind, data=data.value, operands=_floats(inputs))
        if kind == "measurement":
            measured = ((data.value, data.notes),)
            self._observer.on_array(replace(seen, name="measurement", operands=measured))
            return

        if kind == "rounding":
            (exact,) = stepper.on_values(partial(_widened_to, stepper.shape(data)), inputs[:1])
            seen = replace(seen, name="cast", exact=exact, dtype=params["dtype"])
            if stepper.compare:
                cast = replace(place, name="cast", dtype=seen.dtype or data.value.dtype)
                _unround(stepper, cast, data, scale, inputs[0])
        else:
            details = {key: params[key] for key in ("name", "fallback", "unrounded")}
            seen = replace(seen, **details)

        seen = replace(seen, scale=_scale_of(stepper, data, scale))
        if data.reference is not None:
            (reference,) = stepper.on_references(lambda d, s: [d * s], [data, scale])
            seen = replace(seen, reference=reference)
        _show(self._observer, seen, data)


def _loses_precision(eqn: JaxprEqn) -> bool:
    """Whether `eqn` computes narrow results, and can run again in float32 to show what it lost."""
    only_moves = eqn.primitive.name in kinds.MOVES | kinds.JOINS
    return rounds(eqn) and not eqn.effects and not only_moves


def _is_trivial(name: str, results: list[Slot]) -> bool:
    """Whether an operation only passes its operand on, or spreads a constant."""
    if name == "broadcast_in_dim":
        return not results[0].notes
    return name in ("stop_gradient", "freeze")


def _widened_to(shape: tuple[int, ...], x: Operand) -> list[jax.Array]:
    return [jnp.broadcast_to(widen(x), shape)]


def _unround(stepper: Stepper, place: Observation, data: Slot, scale: Operand, x: Operand) -> None:
    """Give `data`, which was rounded from `x`, the reference that it has without that rounding."""
    (x,) = stepper.derive(partial(_widened_to, stepper.shape(data)), [x], is_part=True)
    (change,) = stepper.on_values(
        lambda d, s, x: [difference(d, jnp.asarray(s), x)], [data, scale, x]
    )
    _tape_change(x, place, change)
    stepper.set_reference(data, lambda x, s: [x / s], [x, scale])


def _tape_roundings(place: Observation, results: list[Slot], exacts: list[Operand]) -> None:
    for y, exact in zip(results, exacts, strict=True):
        if is_float(y.value.dtype):
            change = difference(y.value, jnp.ones(()), exact)
            _tape_change(y, replace(place, dtype=y.value.dtype), change)


def _tape_change(y: Slot, place: Observation, change: jax.Array) -> None:
    step = y.taped()
    cause = replace(place, labels={"argument": step.name, **place.labels})
    y.step = step.rounded(cause, change)


def _scale_of(stepper: Stepper, data: Slot, scale: Operand) -> Operand:
    """The value of `scale`, in a shape that broadcasts against the value of `data`."""
    if not isinstance(scale, Slot):
        return scale

    def with_rank_of(scale: jax.Array, data: jax.Array) -> list[jax.Array]:
        # Only the stacked scales of shards need this, and those are traced.
        if isinstance(scale, jax.core.Tracer):
            return [jax.lax.broadcast_to_rank(scale, data.ndim)]
        return [scale]

    return stepper.on_values(with_rank_of, [scale, data])[0]


def _floats(operands: list[Operand]) -> tuple[tuple[Operand, Notes], ...]:
    """The operands that are floats or were quantized from floats, each with its notes."""
    found = []
    for x in operands:
        notes = notes_of([x])
        value = x.value if isinstance(x, Slot) else x
        if isinstance(value, jax.Ref):
            value = value[...]
        if is_inexact(value) or (notes and is_numeric(value)):
            found.append((value, notes))
    return tuple(found)


def _enclosing_sites() -> list[Site]:
    """The running equation and the calls around it, innermost first."""
    sites = []
    site: Site | None = current_site()
    while site is not None and site.eqn is not None:
        sites.append(site)
        site = site.parent
    return sites


def _is_hidden(site: Site) -> bool:
    """Whether the innermost scope that hides or shows operations hides them."""
    for name in reversed(site.scope):
        if name in (probes.HIDDEN, probes.SHOWN):
            return name == probes.HIDDEN
    return False
