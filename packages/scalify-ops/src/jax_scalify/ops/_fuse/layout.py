"""Which axes of two matmuls are the batch, the heads, the rows and the columns of attention."""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from .._attention.formula import CAST
from .._program.edits import Node
from .axes import (
    LAYOUTS,
    Axis,
    Cut,
    Factor,
    NeedsCutError,
    View,
    broadcast_view,
    factors_of,
    is_whole,
    length,
    view_of_operand,
    whole_axis,
)
from .reading import Frame, NotFusedError, Source
from .surroundings import Surroundings

_NOT_ATTENTION = "the axes of its products are not those of attention"


class Layout(NamedTuple):
    """The arrays of one attention, each with what its axes hold.

    Attributes:
        frame: The factors of the scores.
        depth: The factors that the first product sums over.
        value_depth: The factors that the values have, and the weights have not.
    """

    frame: Frame
    q: Source
    k: Source
    v: Source
    scores: Source
    weights: Source
    result: Source
    depth: tuple[Factor, ...]
    value_depth: tuple[Factor, ...]


def find_layout(
    around: Surroundings, path: Sequence[Node], mixer: Node, cuts: Collection[Cut]
) -> Layout:
    """The layout of attention whose `path` leads from the weights back to the first product."""
    side = mixer.operands.index(path[0])
    view = tuple(whole_axis(axis, size, cuts) for axis, size in enumerate(path[0].shape))
    weights = Source(path[0], view)
    v, result, columns, value_depth = _around_second_product(mixer, side, view)
    scores = _followed(path, view)
    q, k, depth = _around_first_product(scores, columns)

    in_keys = {*factors_of(k.view), *factors_of(v.view)}
    rows = _rows([factor for factor in factors_of(q.view) if factor not in in_keys], columns)
    varying = {*_varying(around, k, columns), *_varying(around, v, columns)}
    own = factors_of(view)
    ordered = dict.fromkeys([*factors_of(q.view), *own])
    leading = [x for x in ordered if x in own and x not in rows and x not in columns]
    shared = tuple(factor for factor in leading if factor in varying)
    group = tuple(factor for factor in leading if factor not in varying)
    frame = Frame(shared[:-1], shared[-1:], group, rows, columns)
    return Layout(frame, q, k, v, scores, weights, result, depth, value_depth)


def _free_axes(node: Node, side: int) -> list[int]:
    summed, batch = node.eqn.params["dimension_numbers"]
    rank = len(node.operands[side].shape)
    return [axis for axis in range(rank) if axis not in (*summed[side], *batch[side])]


def _around_second_product(
    mixer: Node, side: int, weights: View
) -> tuple[Source, Source, tuple[Factor, ...], tuple[Factor, ...]]:
    """The values, the result, the columns, and the depth of the values."""
    summed, batch = mixer.eqn.params["dimension_numbers"]
    other = 1 - side
    values = mixer.operands[other]
    axes = {axis: whole_axis(f"value {axis}", size) for axis, size in enumerate(values.shape)}
    for own, theirs in zip(
        (*summed[other], *batch[other]), (*summed[side], *batch[side]), strict=True
    ):
        axes[own] = weights[theirs]
    views = {side: weights, other: tuple(axes.values())}
    result = [weights[axis] for axis in batch[side]]
    for each in (0, 1):
        result += [views[each][axis] for axis in _free_axes(mixer, each)]
    columns = factors_of([weights[axis] for axis in sorted(summed[side])])
    depth = factors_of([axes[axis] for axis in _free_axes(mixer, other)])
    return Source(values, views[other]), Source(mixer, tuple(result)), columns, depth


def _followed(path: Sequence[Node], view: View) -> Source:
    """The last node of `path` with its view, given that of the first."""
    for node, operand in itertools.pairwise(path):
        if node.op in LAYOUTS:
            inner = view_of_operand(node, view)
        else:
            inner = broadcast_view(view, operand.shape)
        if inner is None:
            raise NotFusedError(_NOT_ATTENTION)
        view = inner
    if not is_whole(view, path[-1].shape):
        raise NotFusedError("it reads only a part of its scores")
    return Source(path[-1], view)


def _around_first_product(
    scores: Source, columns: tuple[Factor, ...]
) -> tuple[Source, Source, tuple[Factor, ...]]:
    """The queries, the keys, and their depth."""
    node, view = scores
    summed, batch = node.eqn.params["dimension_numbers"]
    sizes = [node.operands[0].shape[axis] for axis in summed[0]]
    depth = [whole_axis(f"depth {i}", size) for i, size in enumerate(sizes)]
    free = iter(view[len(batch[0]) :])
    sources = []
    for side, operand in enumerate(node.operands):
        axes: dict[int, Axis] = dict(zip(batch[side], view, strict=False))
        axes.update(zip(summed[side], depth, strict=True))
        axes.update({axis: next(free) for axis in _free_axes(node, side)})
        sources.append(Source(operand, tuple(axes[axis] for axis in sorted(axes))))
    for q, k in (sources, sources[::-1]):
        if set(columns) <= set(factors_of(k.view)) - set(factors_of(q.view)):
            return q, k, factors_of(depth)
    raise NotFusedError(_NOT_ATTENTION)


def _rows(candidates: list[Factor], columns: tuple[Factor, ...]) -> tuple[Factor, ...]:
    """Which of the factors that only the queries have are their positions, and not their heads.

    Any choice gives the right result. A wrong one hides a causal mask, and makes tiles larger.
    """
    for count in range(1, len(candidates) + 1):
        for first in range(len(candidates) - count + 1):
            run = candidates[first : first + count]
            if length(run) == length(columns):
                return tuple(run)
    if not candidates:
        return ()
    return (max(candidates, key=lambda factor: factor.size),)


def _varying(
    around: Surroundings, source: Source, columns: tuple[Factor, ...]
) -> tuple[Factor, ...]:
    """The factors of the keys or the values, but for those along which they are only repeated."""
    node, view = source
    while (node.op in LAYOUTS or node.op == CAST) and node not in around.sealed:
        if node in around.ambiguous:
            break
        try:
            inner = view if node.op == CAST else view_of_operand(node, view)
        except NeedsCutError as error:
            is_leading = isinstance(error.factor.axis, int) and error.factor not in columns
            if is_leading and _repeats(node):
                raise
            break
        if inner is None:
            break
        node, view = node.operands[0], inner
    return factors_of(view)


def _repeats(node: Node) -> bool:
    """Whether `node` is a smaller array in another layout."""
    source = node
    while source.op in LAYOUTS and source.op != "slice":
        source = source.operands[0]
    return source.size < node.size
