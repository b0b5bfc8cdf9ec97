"""Following the axes of attention's weights back through reshapes, transposes and broadcasts.

Each axis of the weights is a row of `Factor`s, such as a batch and the heads that were merged into
it. A `View` says which factors each axis of some earlier array holds.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_scalify.internal import kinds

from .._program.edits import Node

COPIES = kinds.COPIES - {"stop_gradient"}
LAYOUTS = COPIES | {"reshape", "squeeze", "transpose", "broadcast_in_dim", "slice", "tile"}
"""The primitives that `view_of_operand` goes through."""


class Factor(NamedTuple):
    """A digit of the index along an axis: `index // stride % size`."""

    axis: int | str
    stride: int
    size: int


class Axis(NamedTuple):
    """An axis that is read from `start` on, along its factors. Without any, one entry is read."""

    factors: tuple[Factor, ...] = ()
    start: int = 0

    @property
    def extent(self) -> int:
        return length(self.factors)


View = tuple[Axis, ...]
Cut = tuple[int | str, int]
"""An axis, and a stride at which two of its factors meet."""


class NeedsCutError(Exception):
    """A factor lies across two axes of an operand, so the search must start again with two."""

    def __init__(self, factor: Factor, inner: int) -> None:
        self.factor = factor
        self.cut: Cut = factor.axis, factor.stride * inner


def length(factors: Collection[Factor]) -> int:
    return math.prod(factor.size for factor in factors)


def factors_of(axes: Sequence[Axis]) -> tuple[Factor, ...]:
    return tuple(factor for axis in axes for factor in axis.factors)


def whole_axis(name: int | str, size: int, cuts: Collection[Cut] = ()) -> Axis:
    """An axis of `size` entries, in factors between its `cuts`."""
    strides = sorted({1, size, *(stride for axis, stride in cuts if axis == name)}, reverse=True)
    pairs = itertools.pairwise(strides)
    return Axis(tuple(Factor(name, inner, outer // inner) for outer, inner in pairs))


def is_whole(view: Sequence[Axis], shape: Sequence[int]) -> bool:
    return all(axis.extent == size for axis, size in zip(view, shape, strict=True))


def broadcast_view(view: View, shape: tuple[int, ...]) -> View:
    """The view of an elementwise operation's operand, which may be a scalar or have axes of 1."""
    if not shape:
        return ()
    return tuple(Axis() if size == 1 else axis for axis, size in zip(view, shape, strict=True))


def view_of_operand(node: Node, view: View) -> View | None:
    """The view of the operand of one of the `LAYOUTS`, or None if no view describes it."""
    params, shape = node.eqn.params, node.operands[0].shape
    if node.op in COPIES:
        return view
    if node.op == "transpose":
        return tuple(view[axis] for axis in np.argsort(params["permutation"]))
    if node.op == "broadcast_in_dim":
        return broadcast_view(tuple(view[axis] for axis in params["broadcast_dimensions"]), shape)
    if node.op == "slice":
        if any(stride != 1 for stride in params["strides"] or ()):
            return None
        pairs = zip(view, params["start_indices"], strict=True)
        return tuple(Axis(axis.factors, axis.start + start) for axis, start in pairs)
    if params.get("dimensions") is not None and node.op == "reshape":
        return None
    if node.op != "tile" and [n for n in shape if n > 1] == [n for n in node.shape if n > 1]:
        long_axes = (axis for axis, size in zip(view, node.shape, strict=True) if size > 1)
        return tuple(next(long_axes) if size > 1 else Axis() for size in shape)
    if not is_whole(view, node.shape):
        return None
    if node.op != "tile":
        return regrouped(factors_of(view), shape)
    pairs_of_sizes = zip(params["reps"], shape, strict=True)
    copies = regrouped(factors_of(view), [size for pair in pairs_of_sizes for size in pair])
    return copies and copies[1::2]


def regrouped(factors: Sequence[Factor], shape: Sequence[int]) -> View | None:
    """The factors in their order, shared out among axes of `shape`."""
    pending = list(reversed(factors))
    view = []
    for size in shape:
        own: list[Factor] = []
        while length(own) < size:
            factor = pending.pop()
            room = size // length(own)
            if room % factor.size:
                if factor.size % room:
                    return None
                raise NeedsCutError(factor, factor.size // room)
            own.append(factor)
        view.append(Axis(tuple(own)))
    return tuple(view)


def arranged(x: Any, view: View, target: Sequence[Sequence[Factor]], is_full: bool = False) -> Any:
    """The array `x` with an axis for each row of factors in `target`.

    `x` must be the same along its other factors. An axis along which it does not vary gets the
    length 1, unless `is_full`. A NumPy array stays one.
    """
    if not is_whole(view, x.shape):
        x = x[tuple(slice(axis.start, axis.start + axis.extent) for axis in view)]
    own = factors_of(view)
    wanted = [factor for row in target for factor in row]
    x = x.reshape([factor.size for factor in own])
    if not set(own) <= set(wanted):
        x = x[tuple(slice(None) if factor in wanted else 0 for factor in own)]
        own = tuple(factor for factor in own if factor in wanted)
    x = x.transpose([own.index(factor) for factor in wanted if factor in own])

    rows = [row if is_full or not set(row).isdisjoint(own) else () for row in target]
    kept = [factor for row in rows for factor in row]
    if len(kept) > len(own):
        x = x.reshape([factor.size if factor in own else 1 for factor in kept])
        library = np if isinstance(x, np.ndarray) else jnp
        x = library.broadcast_to(x, [factor.size for factor in kept])
    return x.reshape([length(row) for row in rows])
