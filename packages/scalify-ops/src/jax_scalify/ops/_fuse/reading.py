"""Reading what lies between attention's two products as one formula."""

from typing import NamedTuple

import jax
import numpy as np

from jax_scalify.internal import FLOAT32, dataflow

from .._attention.formula import ARRAY, CAST, OPERATIONS, Term, X
from .._program.edits import Node
from .axes import (
    LAYOUTS,
    Factor,
    NeedsCutError,
    View,
    arranged,
    broadcast_view,
    factors_of,
    length,
    regrouped,
    view_of_operand,
)
from .constants import Constants
from .softmax import MAX, SUM
from .surroundings import Surroundings, known_array

ELEMENTWISE = frozenset(OPERATIONS) | {CAST, "integer_pow"}
# The limits on a formula. A mask or a bias beyond them is taken as an array.
_DEEPEST = 100
_LARGEST_EXTRA = 200
_LARGEST = 20_000


class NotFusedError(Exception):
    """Attention stays as written, for the reason in the message."""


class Source(NamedTuple):
    """An array of the program, and what its axes hold."""

    node: Node
    view: View


class Frame(NamedTuple):
    """The factors of the scores, by what they stand for.

    The keys and values have the `batch` and the `heads`, and each serves a `group` of queries.
    """

    batch: tuple[Factor, ...]
    heads: tuple[Factor, ...]
    group: tuple[Factor, ...]
    rows: tuple[Factor, ...]
    columns: tuple[Factor, ...]

    @property
    def shared(self) -> list[tuple[Factor, ...]]:
        """The leading axes of the keys and values."""
        return [*((factor,) for factor in self.batch), self.heads]

    @property
    def axes(self) -> list[tuple[Factor, ...]]:
        """The axes of the scores."""
        return [*self.shared, self.group, self.rows, self.columns]


class Reader:
    """Turns nodes into terms, in which the product of queries and keys is the variable.

    Masks and biases are followed back to vectors, so that no matrix of them need exist.

    Attributes:
        read: The nodes whose operations are now in terms.
    """

    def __init__(
        self, around: Surroundings, frame: Frame, scores: Source, after_scores: set[Node]
    ) -> None:
        self._around = around
        self._frame = frame
        self._scores = scores
        self._after_scores = after_scores
        self._constants = Constants(length(frame.rows), length(frame.columns))
        self._terms: dict[Source, Term] = {}
        self._ramps: dict[tuple[int, np.dtype], Node] = {}
        self.read: set[Node] = set()

    def term(self, node: Node, view: View, depth: int = 0) -> Term:
        source = Source(node, view)
        if source not in self._terms:
            if node is self._scores.node or node in self._after_scores:
                self._terms[source] = self._of_scores(source, depth + 1)
            else:
                self._terms[source] = self._extra(source, depth + 1)
        return self._terms[source]

    def _of_scores(self, source: Source, depth: int) -> Term:
        """The term of a value that depends on the scores."""
        node, view = source
        self.read.add(node)
        around = self._around
        if node in around.sealed or node in around.handed_over:
            raise NotFusedError("a function with its own derivative lies between its products")
        if source == self._scores:
            return X
        term = None
        if depth < _DEEPEST and node is not self._scores.node:
            term = self._operation_on_scores(node, view, depth)
        if term is None or term.size > _LARGEST:
            raise NotFusedError(
                f"the {node.op.strip('<>')} between its products is not elementwise"
            )
        return term

    def _operation_on_scores(self, node: Node, view: View, depth: int) -> Term | None:
        operand = node.operands[0]
        if node.op in LAYOUTS:
            inner = view_of_operand(node, view)
            return None if inner is None else self.term(operand, inner, depth)
        if node.op in (SUM, MAX):
            inner = self._view_before_reduction(node, view)
            if inner is None:
                raise NotFusedError("its softmax does not run over the keys")
            return Term(node.op, FLOAT32, (self.term(operand, inner, depth),))
        if node.op == CAST and node.is_float and operand.is_float:
            if node.dtype.itemsize < 2:
                raise NotFusedError("it rounds its scores or its weights to 8 bits")
            return self.term(operand, view, depth)
        if not _is_elementwise(node) or node.op == CAST:
            return None
        # The scores are evaluated in one dtype, whatever the program casts them to.
        term = self._elementwise(node, view, depth)
        return Term(term.op, FLOAT32 if node.is_float else node.dtype, term.args, term.param)

    def _view_before_reduction(self, node: Node, view: View) -> View | None:
        """The view of a reduction's operand, if it reduces all the columns and nothing else."""
        shape, columns = node.operands[0].shape, self._frame.columns
        reduced = sorted(node.eqn.params["axes"])
        sizes = [shape[axis] for axis in reduced]
        if np.prod(sizes) != length(columns) or not set(columns).isdisjoint(factors_of(view)):
            return None
        own = regrouped(columns, sizes)
        if own is None:
            return None
        axes = list(view)
        for position, axis in zip(reduced, own, strict=True):
            axes.insert(position, axis)
        return tuple(axes)

    def _elementwise(self, node: Node, view: View, depth: int) -> Term:
        args = tuple(self.term(x, broadcast_view(view, x.shape), depth) for x in node.operands)
        return Term(node.op, node.dtype, args, node.eqn.params.get("y"))

    def _extra(self, source: Source, depth: int) -> Term:
        """The term of a mask, a bias or a number."""
        node, view = source
        if node.op == dataflow.CONSTANT:
            return self._array(source)
        around = self._around
        is_closed = node in around.sealed or node in around.handed_over or depth >= _DEEPEST
        term = None if is_closed else self._opened(node, view, depth)
        if term is None or term.size > _LARGEST_EXTRA:
            return self._array(source)
        # A boolean mask is smaller than the random bits that it comes from.
        if node.op not in LAYOUTS and self._matrix_bytes(term) > node.size * node.dtype.itemsize:
            return self._array(source)
        self.read.add(node)
        return term

    def _opened(self, node: Node, view: View, depth: int) -> Term | None:
        if node.op == "iota":
            axis = node.eqn.params["dimension"]
            return self.term(self._ramp(node, node.shape[axis]), (view[axis],), depth)
        if node.op in LAYOUTS:
            inner = self._view_of_extra(node, view)
            return None if inner is None else self.term(node.operands[0], inner, depth)
        if node.op == dataflow.SHARD and node.operands[0].op == dataflow.CONSTANT:
            whole = node.operands[0]
            if whole.shape == node.shape and known_array(whole) is not None:
                return self.term(whole, view, depth)
        is_worth_it = self._is_matrix(view) or node in self._around.constant
        if _is_elementwise(node) and is_worth_it:
            return self._constants.operation(self._elementwise(node, view, depth))
        return None

    def _view_of_extra(self, node: Node, view: View) -> View | None:
        try:
            return view_of_operand(node, view)
        except NeedsCutError as error:
            if error.factor in (*self._frame.rows, *self._frame.columns):
                return None
            raise

    def _ramp(self, iota: Node, size: int) -> Node:
        """A constant vector that counts, as `iota` does along its axis."""
        key = size, iota.dtype
        if key not in self._ramps:
            aval = jax.core.ShapedArray((size,), iota.dtype)
            values = np.arange(size).astype(iota.dtype)
            self._ramps[key] = Node(dataflow.CONSTANT, aval, [], iota.place, -1, value=values)
        return self._ramps[key]

    def _array(self, source: Source) -> Term:
        node, view = source
        term = Term(ARRAY, node.dtype, param=source)
        value = known_array(node) if node.op == dataflow.CONSTANT else None
        if value is None:
            return term
        known = np.asarray(value).astype(node.dtype, copy=False)
        return self._constants.array(term, arranged(known, view, self._frame.axes))

    def _is_matrix(self, view: View) -> bool:
        """Whether a view has both rows and columns."""
        own = set(factors_of(view))
        return not own.isdisjoint(self._frame.rows) and not own.isdisjoint(self._frame.columns)

    def _matrix_bytes(self, term: Term) -> int:
        matrices = [x for x in sources_of(term) if self._is_matrix(x.view)]
        return sum(length(factors_of(x.view)) * x.node.dtype.itemsize for x in matrices)


def sources_of(*terms: Term) -> list[Source]:
    """The arrays that the terms read, each once."""
    parts = (part for term in terms for part in term.parts())
    return list(dict.fromkeys(part.param for part in parts if part.op == ARRAY))


def _is_elementwise(node: Node) -> bool:
    """Whether a formula can hold the operation, with the same result."""
    if node.op not in ELEMENTWISE:
        return False
    dtypes = [x.dtype for x in (node, *node.operands)]
    if not all(isinstance(dtype, np.dtype) and dtype.kind != "c" for dtype in dtypes):
        return False
    return node.eqn.params.get("out_dtype") is None
