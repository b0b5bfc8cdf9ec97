"""The matrices in a product's weight, and the rows of the activation that meet each."""

import abc
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np

from jax_scalify.fp8._compress.views import View, compact

_FEWEST_ROWS = 16


@dataclass(frozen=True, eq=False)
class Matrix:
    """A matrix inside one parameter: a layer of a stack, an expert, or the whole.

    A product sums over its rows.

    Attributes:
        leaf: The parameter.
        terms: As in a `View`, of the matrix in the operand that holds it.
        shape: That matrix's rows and columns.
        rows: Which of its rows are this one's. Only a matrix that was joined from several
            parameters has others.
        columns: The same for its columns.
        first: The positions in the parameter of this matrix's first column, and of its first row.
        members: The indices of the operand's matrices that are this one.
    """

    leaf: int
    terms: tuple[np.ndarray, ...]
    shape: tuple[int, int]
    rows: np.ndarray
    columns: np.ndarray
    first: tuple[np.ndarray, np.ndarray]
    members: np.ndarray

    @property
    def key(self) -> Hashable:
        """Equal for the same matrix in any two uses."""
        return self.leaf, self.first[0].tobytes(), self.first[1].tobytes()

    def positions(self, dtype: np.dtype) -> np.ndarray:
        """Where each entry lies in the flattened parameter."""
        total = sum(compact(term).astype(dtype) for term in self.terms)
        whole = np.broadcast_to(total, self.terms[0].shape).reshape(self.shape)
        if (len(self.rows), len(self.columns)) == self.shape:
            return whole
        return whole[np.ix_(self.rows, self.columns)]


class Operands(abc.ABC):
    """The operands of one use, as batches of matrices.

    The weight is seen as `(matrices, summed, free)`, and the activation as
    `(matrices, rows, summed)`.

    Args:
        view: The weight, with its axes in that order.
        matrix_rank: How many of them count matrices.
        summed_rank: How many are summed.

    Attributes:
        is_routed: Whether the weight holds experts, which a small change in the input can send
            other rows.
    """

    is_routed = False

    def __init__(self, view: View, matrix_rank: int, summed_rank: int) -> None:
        self._view = view
        self._matrix_counts = view.owner.shape[:matrix_rank]
        self._summed_rank = summed_rank

    @abc.abstractmethod
    def reading(self, matrix: Matrix) -> Hashable:
        """Equal for two matrices that meet the same rows if they are given the same activation."""

    @abc.abstractmethod
    def rows_of(self, marked: np.ndarray) -> np.ndarray:
        """Which rows of the product's result hold one of its `marked` entries."""

    @abc.abstractmethod
    def inputs(self, x: jax.Array, matrix: Matrix, live: np.ndarray | None) -> jax.Array:
        """The rows of the activation `x` that meet `matrix`, which rows of zeros may follow.

        `live` is a result of `rows_of`, and leaves out the rows that it does not mark.
        """

    def _distinct_matrices(self) -> tuple[np.ndarray, np.ndarray]:
        """The number of each matrix among the distinct ones, and where each of those is first."""
        matrix_rank = self._view.owner.ndim - len(self._matrix_counts)
        corner = itemgetter((..., *[0] * matrix_rank))
        owners = corner(self._view.owner).ravel()
        positions = np.ravel(sum(corner(term) for term in self._view.terms))
        _, firsts, numbers = np.unique(
            np.stack([owners, positions]), axis=1, return_index=True, return_inverse=True
        )
        return numbers.ravel(), firsts

    def matrices(self) -> Iterator[Matrix]:
        """The distinct matrices in the weight."""
        lengths = self._view.owner.shape[len(self._matrix_counts) :]
        summed_shape = lengths[: self._summed_rank]
        free_shape = lengths[self._summed_rank :]
        shape = math.prod(summed_shape), math.prod(free_shape)
        numbers, firsts = self._distinct_matrices()
        for number, first in enumerate(firsts):
            view = self._view.moved(itemgetter((*_unravelled(first, self._matrix_counts), ...)))
            members = np.flatnonzero(numbers == number)
            for leaf, rows, columns in _parameters_in(view, shape):
                first_column = _positions(view, (..., *_unravelled(columns[0], free_shape)))[rows]
                first_row = _positions(view, (*_unravelled(rows[0], summed_shape), ...))[columns]
                first_lines = first_column, first_row
                yield Matrix(leaf, view.terms, shape, rows, columns, first_lines, members)


def chosen(meets: np.ndarray, matrix: Matrix) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The rows and the columns of an activation that `matrix` reads, with None for all."""
    rows = None if meets.all() else _padded_indices(meets)
    columns = None if len(matrix.rows) == matrix.shape[0] else matrix.rows
    return rows, columns


def taken(x: jax.Array, rows: jax.Array | None, columns: jax.Array | None) -> jax.Array:
    """The part of `x` that was `chosen`, in float32."""
    x = x.astype(jnp.float32)
    if rows is not None:
        x = jnp.take(x, rows, 0, fill_value=0)
    if columns is not None:
        x = x[:, columns]
    return x


def _padded_indices(mask: np.ndarray) -> np.ndarray:
    """Where `mask` holds, padded with an index past its end to a power of two.

    Experts with different loads then share a compiled function.
    """
    indices = np.flatnonzero(mask)
    length = 1 << (max(len(indices), _FEWEST_ROWS) - 1).bit_length()
    return np.pad(indices, (0, length - len(indices)), constant_values=len(mask))


def _parameters_in(
    view: View, shape: tuple[int, int]
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """The parameters in the view of one matrix, each with its rows and columns.

    One that does not fill them is left out.
    """
    leaves = np.unique(compact(view.owner))
    if len(leaves) == 1:
        yield int(leaves[0]), np.arange(shape[0]), np.arange(shape[1])
        return
    for leaf in leaves:
        own = view.owner.reshape(shape) == leaf
        rows = np.flatnonzero(own.any(1))
        columns = np.flatnonzero(own.any(0))
        if own.sum() == len(rows) * len(columns):
            yield int(leaf), rows, columns


def _unravelled(number: int, shape: tuple[int, ...]) -> tuple[np.intp, ...]:
    if not shape:
        return ()
    return np.unravel_index(number, shape)


def _positions(view: View, index: tuple) -> np.ndarray:
    """Where some entries of a view lie in their parameter."""
    return np.ravel(sum(term[index] for term in view.terms))
