"""The matrices in the weight of a matmul, and the rows of the activation that meet each."""

import math
from collections.abc import Hashable
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_scalify.fp8._compress.matrices import Matrix, Operands, chosen, taken
from jax_scalify.fp8._compress.run import Use
from jax_scalify.fp8._compress.views import compact
from jax_scalify.ops.internal import Product, Ragged, product_of


class MatmulOperands(Operands):
    """The operands of a dot or a ragged dot. Axes have labels, as in an einsum."""

    def __init__(self, use: Use) -> None:
        self._use = use
        self._product = product_of(use.eqn)
        labels = _labels(self._product)
        own = labels[use.side]
        self._input_labels = labels[1 - use.side]

        axes = range(len(own))
        apart = [axis for axis in axes if self._counts_matrices(axis, own[axis])]
        summed = [axis for axis in axes if axis not in apart and own[axis] in self._input_labels]
        free = [axis for axis in axes if axis not in apart + summed]
        view = use.weight.moved(lambda x: x.transpose(apart + summed + free))
        super().__init__(view, len(apart), len(summed))
        self._matrix_labels = [own[axis] for axis in apart]
        self._summed_labels = [own[axis] for axis in summed]
        free_labels = [own[axis] for axis in free]
        self._row_labels = [label for label in labels[2] if label not in free_labels]
        self._column_axes = tuple(i for i, label in enumerate(labels[2]) if label in free_labels)

        is_picked = any(compact(use.weight.picks).shape[axis] > 1 for axis in apart)
        _, firsts = self._distinct_matrices()
        self.is_routed = isinstance(self._product, Ragged) or is_picked or len(firsts) > 1

    def _counts_matrices(self, axis: int, label: int) -> bool:
        """Whether an axis of the weight leads from one matrix to the next, or repeats one."""
        view, product = self._use.weight, self._product
        if view.owner.shape[axis] > 1 and compact(view.picks).shape[axis] > 1:
            return True  # a gather made it
        if all(compact(x).shape[axis] < x.shape[axis] for x in (view.owner, *view.terms)):
            return True  # a broadcast made it
        if label in self._input_labels:
            return axis not in product.summed[self._use.side]  # a batch axis
        return isinstance(product, Ragged) and label not in _labels(product)[2]  # the experts

    def reading(self, matrix: Matrix) -> Hashable:
        if self._matrix_labels:
            return object()
        return tuple(self._input_axes(self._summed_labels)), matrix.rows.tobytes()

    def rows_of(self, marked: np.ndarray) -> np.ndarray:
        return np.asarray(marked.any(self._column_axes))

    def inputs(self, x: jax.Array, matrix: Matrix, live: np.ndarray | None) -> jax.Array:
        shared = self._input_axes(self._matrix_labels)
        summed = self._input_axes(self._summed_labels)
        others = [axis for axis in range(x.ndim) if axis not in shared + summed]
        order = (*shared, *others, *summed)
        labels = [self._input_labels[axis] for axis in shared + others]

        counts = self._matrix_counts
        is_member = np.isin(np.arange(math.prod(counts)), matrix.members).reshape(counts)
        factors: list[Any] = [is_member, self._matrix_labels]
        factors += [np.ones([x.shape[axis] for axis in shared + others], bool), labels]
        if live is not None:
            factors += [live, self._row_labels]
        # Matrices that differ along an axis which the activation lacks share their rows.
        meets = np.ravel(np.einsum(*factors, labels))
        if isinstance(self._product, Ragged) and self._product.has_padding:
            in_input = [label in self._input_labels for label in self._matrix_labels]
            experts = np.flatnonzero(is_member.any(tuple(np.flatnonzero(in_input))))
            meets = meets & np.isin(self._experts_of_rows(self._product, x.shape, order), experts)
        return _rows(x, order, matrix.shape[0], *chosen(meets, matrix))

    def _input_axes(self, labels: list[int]) -> list[int]:
        """The axes of the activation with these labels, as far as it has them."""
        return [self._input_labels.index(label) for label in labels if label in self._input_labels]

    def _experts_of_rows(
        self, product: Ragged, shape: tuple[int, ...], order: tuple[int, ...]
    ) -> np.ndarray:
        """The expert that each row of the activation goes to, with its axes in that `order`."""
        owners = np.asarray(product.experts(0, jnp.asarray(self._use.operands[2])))
        owners = np.broadcast_to(owners, shape).transpose(order)
        first_of_row = itemgetter((..., *[0] * len(self._summed_labels)))
        return first_of_row(owners).ravel()


@partial(jax.jit, static_argnums=(1, 2))
def _rows(
    x: jax.Array,
    order: tuple[int, ...],
    width: int,
    rows: jax.Array | None,
    columns: jax.Array | None,
) -> jax.Array:
    return taken(x.transpose(order).reshape(-1, width), rows, columns)


def _labels(product: Product) -> list[tuple[int, ...]]:
    """The axes of both operands and of the result, numbered from zero as for an einsum."""
    if isinstance(product, Ragged):
        known = sorted({label for labels in product.labels for label in labels})
        return [tuple(map(known.index, labels)) for labels in product.labels]
    lhs_rank, rhs_rank = (len(shape) for shape in product.shapes)
    shared = dict(zip(product.paired(1), product.paired(0), strict=True))
    lhs = tuple(range(lhs_rank))
    rhs = tuple(shared.get(axis, lhs_rank + axis) for axis in range(rhs_rank))
    places = {place: lhs[axis] for axis, place in product.kept(0).items()}
    places |= {place: rhs[axis] for axis, place in product.kept(1).items()}
    return [lhs, rhs, tuple(places[place] for place in sorted(places))]
