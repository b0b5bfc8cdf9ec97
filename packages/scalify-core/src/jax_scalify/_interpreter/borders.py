"""Activations that cross the border of a branch, a loop, a checkpoint or a shard.

XLA writes them to memory there.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
from jax import lax

from .._array import assemble
from .._compat import varying_axes
from .._dtypes import BFLOAT16, FLOAT32
from .._storage.bfloat16 import as_on_gpu, to_bfloat16
from .._storage.platforms import by_device
from ..typing import Operand
from .activations import activation, is_activation, lineage
from .op import Op
from .value import Value, held_by


class Twins(NamedTuple):
    """One array in two dtypes.

    A device reads only one of them, and XLA removes the other from the program.
    """

    wide: jax.Array
    narrow: jax.Array

    @staticmethod
    def of(x: Operand) -> "Twins":
        if not isinstance(x, Value):
            x = lax.convert_element_type(x, FLOAT32)
            return Twins(x, to_bfloat16(x))
        values = x.wide()
        return Twins(values, _narrowed(values, lineage(x).rounded))

    def read(self) -> jax.Array:
        return _read(*self)


@partial(jax.jit, inline=True)
def _read(wide: jax.Array, narrow: jax.Array) -> jax.Array:
    def general(_: jax.Array, narrow: jax.Array) -> jax.Array:
        return narrow.astype(FLOAT32)

    def on_cpu(wide: jax.Array, _: jax.Array) -> jax.Array:
        return as_on_gpu(wide)

    return by_device(general, on_cpu, wide, narrow)


def _narrowed(values: jax.Array, is_rounded: bool) -> jax.Array:
    # A plain cast of what is bfloat16 in memory already costs no kernel.
    if is_rounded:
        return values.astype(BFLOAT16)
    return to_bfloat16(values)


def needs_twins(x: Operand) -> bool:
    return is_activation(x) and x.held.dtype == FLOAT32


def holding(x: Value, twins: Twins) -> Value:
    """`x` on the far side of a border, which it crossed as `twins`."""
    return activation(replace(x, packed=None, unrounded=twins.read()))


class Closure:
    """The operands that a body closes over. Make it outside the body, and call it inside."""

    def __init__(self, op: Op, operands: Sequence[Operand]) -> None:
        self._interpreter = op.interpreter
        self._operands = [(x, Twins.of(x) if needs_twins(x) else None) for x in operands]

    def __call__(self) -> list[Operand]:
        return [
            self._inside(x) if twins is None else holding(x, twins) for x, twins in self._operands
        ]

    def _inside(self, x: Operand) -> Operand:
        """A broadcast is made again, for XLA would write it to memory whole.

        JAX moves those out of a loop's body.
        """
        found = self._interpreter.constants.broadcast(x)
        if found is None:
            return x
        eqn, operand = found
        return self._interpreter.apply(eqn, [self._inside(operand)])[0]


def in_bfloat16(x: Value) -> Value:
    """`x` held in 16 bits on every device."""
    if x.held.dtype.itemsize < 4:
        return x
    packed = assemble(_narrowed(x.wide(), lineage(x).rounded), lax.full((), 1, FLOAT32), x.dtype)
    return replace(x, packed=packed, unrounded=None, settled=False).knowing(lineage(x))


def fenced(operands: Sequence[Operand]) -> list[Operand]:
    """Arrays and tracked values behind one barrier, as a checkpoint keeps them."""
    if not operands:
        return []
    # Whether each activation is rounded already, by its position.
    activations = {i: lineage(x).rounded for i, x in enumerate(operands) if needs_twins(x)}

    def in_16_bits(*arrays: jax.Array) -> list[jax.Array]:
        kept = list(arrays)
        for i, is_rounded in activations.items():
            kept[i] = _narrowed(kept[i], is_rounded)
        results = barrier(kept)
        for i in activations:
            results[i] = results[i].astype(FLOAT32)
        return results

    def on_cpu(*arrays: jax.Array) -> list[jax.Array]:
        kept = list(arrays)
        for i in activations:
            kept[i] = as_on_gpu(kept[i])
        return barrier(kept)

    arrays = by_device(in_16_bits, on_cpu, *map(held_by, operands))
    return [_behind_barrier(x, array) for x, array in zip(operands, arrays, strict=True)]


def _behind_barrier(x: Operand, array: jax.Array) -> Operand:
    if not isinstance(x, Value):
        return array
    if needs_twins(x):
        return activation(x.holding(array))
    return x.holding(array).knowing(lineage(x))


def barrier(arrays: list[jax.Array]) -> list[jax.Array]:
    """One barrier for each set of mesh axes that arrays vary over.

    Inside `shard_map`, JAX would mark every operand of one barrier as varying over the axes of all.
    """
    results = list(arrays)
    for axes in dict.fromkeys(map(varying_axes, arrays)):
        places = [i for i, x in enumerate(arrays) if varying_axes(x) == axes]
        for i, y in zip(places, lax.optimization_barrier([arrays[i] for i in places]), strict=True):
            results[i] = y
    return results
