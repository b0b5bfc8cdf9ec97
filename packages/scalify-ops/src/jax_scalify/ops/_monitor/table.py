"""From the readings of a step to its flat dict of named scalars."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_scalify.internal import gauges

from .harvest import Argument, Gauge, Reading

_FIGURES = "peak", "underflow", "saturation", "nonfinite"
_RECOMPUTED = "rematted_computation"  # JAX's scope for that


def numerics(readings: Sequence[Reading]) -> dict[str, jax.Array]:
    """The scalars of all readings. An operand that is cast twice gets the worse of each figure."""
    operands: dict[str, list[jax.Array]] = defaultdict(list)
    updates: dict[Argument | None, list[jax.Array]] = defaultdict(list)
    for reading in _without_repeats(readings):
        if reading.gauge.kind == "operand":
            for name, values in _by_layer(reading):
                operands[name].append(values)
        else:
            updates[reading.gauge.replaces].append(_whole(reading.values))

    names = []
    columns = []
    if operands:
        names += [f"{name}/{figure}" for name in operands for figure in _FIGURES]
        table = _table(list(operands.values()))
        figures = jnp.concatenate([table[..., :1], _ratio(table[..., 1:-1], table[..., -1:])], -1)
        columns.append(figures.max(1).ravel())
    if updates:
        names += _update_names(list(updates))
        table = _table(list(updates.values()))
        columns.append(_ratio(table[..., 1], table[..., 2]).max(1))
    if not names:
        return {}
    # Each scalar is then a mere copy. A GPU would run a kernel for the arithmetic of each.
    return dict(zip(names, jnp.unstack(jnp.concatenate(columns)), strict=True))


def _without_repeats(readings: Sequence[Reading]) -> list[Reading]:
    """Leave out what a checkpoint casts a second time, which XLA then need not measure."""
    first = {each.gauge.labels for each in readings if _RECOMPUTED not in each.gauge.scope}
    named = {labels for labels in first if dict(labels).get("owner")}
    return [x for x in readings if _RECOMPUTED not in x.gauge.scope or x.gauge.labels not in named]


def _table(rows: list[list[jax.Array]]) -> jax.Array:
    """Rows of readings as one array. Short rows repeat their first, which changes no maximum."""
    width = max(map(len, rows))
    padded = [values for row in rows for values in row + row[:1] * (width - len(row))]
    return jnp.stack(padded).reshape(len(rows), width, -1)


def _ratio(part: jax.Array, whole: jax.Array) -> jax.Array:
    return jnp.where(whole > 0, part / whole, 0)


def _whole(values: jax.Array) -> jax.Array:
    return gauges.combined(values, range(values.ndim - 1))


def _by_layer(reading: Reading) -> Iterator[tuple[str, jax.Array]]:
    """The name and the values of an operand in each layer that a reading covers."""
    labels: dict[str, Any] = dict(reading.gauge.labels)
    owner = labels.get("owner") or _place(reading.gauge)
    operand = labels["operand"]
    values = reading.values
    first = labels.get("first_layer")
    if first is None:
        yield f"{owner}/{operand}", _whole(values)
        return

    axis = _axis_of_layers(values.shape[:-1], labels["loop"], labels["layer_count"])
    if axis is None:
        rows = [_whole(values)] * labels["layer_count"]
    else:
        others = [other for other in range(values.ndim - 1) if other != axis]
        rows = list(jnp.unstack(gauges.combined(values, others)))
    names = owner.split("/")
    depth = labels["stack_depth"]
    for layer, row in enumerate(rows, first):
        yield "/".join([*names[:depth], str(layer), *names[depth:], operand]), row


def _axis_of_layers(lengths: tuple[int, ...], loop: int | None, layers: int) -> int | None:
    """Which of the loops around a gauge runs over the layers, if one still does.

    `loop` counts from the inside. JAX may since have moved a cast out of some inner loops, or out
    of that one too.
    """
    if loop is None:
        return None
    candidates = range(max(len(lengths) - 1 - loop, 0), len(lengths))
    return next((axis for axis in candidates if lengths[axis] == layers), None)


def _place(gauge: Gauge) -> str:
    """The name of a product whose weight has no path: its scope, or its file and line."""
    if gauge.scope:
        return "/".join(gauge.scope)
    return os.path.basename(gauge.source).replace(":", "/")


def _update_names(arguments: list[Argument | None]) -> list[str]:
    """A name for each state. Of several with one path, the later ones get a number."""
    names: dict[str, None] = {}
    for argument in arguments:
        path = "" if argument is None else argument.path
        path = f"/{path}".removesuffix("/data").removesuffix("/value").lstrip("/") or "state"
        name = f"{path}/update"
        number = 1
        while name in names:
            number += 1
            name = f"{path}_{number}/update"
        names[name] = None
    return list(names)
