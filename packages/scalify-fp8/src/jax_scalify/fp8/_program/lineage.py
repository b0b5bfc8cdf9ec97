"""Where each value of a program comes from.

`roles` reads from this what the operands of a product are.

Sets of the program's inputs are the bits of an integer, so that joining two takes one operation.
"""

import functools
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jax_scalify.internal import dataflow, kinds
from jax_scalify.ops.internal import Node

_SUMS = frozenset({"add", "sub", "add_any"})
# Their result has other entries than their operand, or fewer, but each is still an entry of that
# operand.
_PARTS = (kinds.MOVES - {"broadcast_in_dim", "tile"}) | kinds.JOINS | dataflow.CROSSINGS
_SAME_VALUES = kinds.MOVES | dataflow.CROSSINGS | {"convert_element_type"}
_GENERATED = 1  # the source of data that the program makes up, such as a grid of coordinates


class Lineage(NamedTuple):
    """What a value is made of.

    `w + a @ b` follows `w`, and mixes `a` and `b`. `x + x @ w` follows and mixes `x`.

    Attributes:
        sources: The inputs that it depends on in the first pass of each loop. A single number
          depends on none, since a learning rate or a norm carries no data.
        followed: The inputs that it follows entry by entry.
        mixed: The inputs that went into the products which it follows entry by entry.
        depth: The number of products and lookups on the longest path to it, in the first pass of
          each loop.
        is_computed: Whether its entries come from a product or a lookup. An index that picks them
          does not count.
        is_looked_up: Whether it follows rows of a table.
        is_gradient: Whether it comes from a backward pass. That adds no sources, so an updated
          weight stays a weight.
        is_indicator: Whether it follows a test of integers or of equality, as a one-hot vector
          does.
        is_position: Whether it counts positions along an axis.
        is_stream: Whether it is a residual stream: a value plus a layer that was applied to that
          value.
    """

    sources: int = 0
    followed: int = 0
    mixed: int = 0
    depth: int = 0
    is_computed: bool = False
    is_looked_up: bool = False
    is_gradient: bool = False
    is_indicator: bool = False
    is_position: bool = False
    is_stream: bool = False

    @property
    def is_data(self) -> bool:
        """Whether its entries are an input's or a product's, and not constant or repeated ones."""
        return bool(self.followed or self.mixed)


class Lineages:
    """The lineage of every node, as `lineages[node]`.

    Args:
        nodes: A graph's nodes.
        inputs: The arguments of the program, and the arrays that it closes over.
        products: The nodes that count as products.
    """

    def __init__(
        self, nodes: Sequence[Node], inputs: Iterable[Node], products: Collection[Node]
    ) -> None:
        # A ScaledArray enters a program under `scalify` as its parts, and is one input all the
        # same.
        assembled = [node for node in nodes if node.op == "from_parts"]
        arrays = [x for x in (*inputs, *assembled) if entries(x) != 1]
        bits = {node: _GENERATED << (number + 1) for number, node in enumerate(arrays)}
        self._products = products
        self.floats = _union(bit for node, bit in bits.items() if node.is_float)
        """The inputs that are floats."""
        self.narrow = _union(bit for node, bit in bits.items() if _is_narrow(node))
        """The inputs that hold numbers of 8 bits or fewer."""
        given = {node: Lineage(sources=bit, followed=bit) for node, bit in bits.items()}
        self._found = dataflow.forward(nodes, self._transfer, given=given)

    def __getitem__(self, node: Node) -> Lineage:
        return self._found[node]

    def is_skip_connection(self, node: Node) -> bool:
        """Whether `node` adds a layer's result to a residual stream, or to the layer's input."""
        return node.op in _SUMS and self[node].is_stream

    def _transfer(self, node: Node, facts: list[Lineage | None]) -> Lineage:
        if node.phase == "backward":
            return Lineage(is_gradient=True)
        known = [
            (x, fact) for x, fact in zip(node.operands, facts, strict=True) if fact is not None
        ]
        earlier = [fact for _, fact in known]
        if node.op == dataflow.CARRY:
            earlier = earlier[:1]
        sources = 0
        if entries(node) != 1:
            sources = _union(fact.sources for fact in earlier)
        depth = max((fact.depth for fact in earlier), default=0)

        if node in self._products:
            if any(_is_generated(fact) for fact in earlier[:2]):
                sources |= _GENERATED
            mixed = sources | _union(fact.mixed for _, fact in known)
            return Lineage(sources, mixed=mixed, depth=depth + 1, is_computed=True)
        if node.op in kinds.COMPARISONS:
            compares_data = node.op in kinds.ORDERINGS and node.operands[0].is_float
            return Lineage(sources, depth=depth, is_indicator=not compares_data)
        if _is_lookup(node):
            _, table = known[0]
            return table._replace(
                sources=sources, depth=depth + 1, is_computed=True, is_looked_up=True
            )
        return self._inherited(node, known)._replace(sources=sources, depth=depth)

    def _inherited(self, node: Node, known: list[tuple[Node, Lineage]]) -> Lineage:
        """What an operation that is no product, comparison or lookup takes from its operands."""
        values = [fact for x, fact in known if not is_index(node, x)]
        followed = [fact for x, fact in known if _keeps_entries(node, x)]
        if node.op in _SAME_VALUES:
            markers = values
            is_position = any(fact.is_position for fact in values)
            is_stream = any(fact.is_stream for fact in followed)
        else:
            markers = followed
            is_position = node.op == "iota"
            is_stream = node.op in _SUMS and _skips(followed)
        if node.op == "select_n" and any(fact.sources & self.floats for fact in values[1:]):
            markers = values[1:]  # masked data is still data
        return Lineage(
            followed=_union(fact.followed for fact in followed),
            mixed=_union(fact.mixed for fact in followed),
            is_computed=any(fact.is_computed for fact in values),
            is_looked_up=any(fact.is_looked_up for fact in followed),
            is_gradient=any(fact.is_gradient for fact in followed),
            is_indicator=_sets_constants(node, values) or any(x.is_indicator for x in markers),
            is_position=is_position,
            is_stream=is_stream,
        )


def is_index(node: Node, operand: Node) -> bool:
    """Whether `operand` says which entries `node` reads or writes."""
    if node.op in ("gather", "dynamic_slice"):
        return operand is not node.operands[0]
    if node.op.startswith("scatter"):
        return operand is node.operands[1]
    if node.op in ("dynamic_update_slice", "ragged_dot_general"):
        return operand in node.operands[2:]
    if node.op in (dataflow.CHOICE, "select_n"):
        return operand is node.operands[0] and is_integer(operand)
    return False


def entries(node: Node) -> int:
    """The number of entries of `node`, which may be symbolic."""
    return getattr(node.aval, "size", 1)


def is_integer(node: Node) -> bool:
    return node.dtype is not None and bool(jnp.issubdtype(node.dtype, jnp.integer))


def _keeps_entries(node: Node, operand: Node) -> bool:
    """Whether `node` follows `operand` entry by entry. A broadcast and a reduction do not."""
    if is_index(node, operand) or entries(operand) == 1:
        return False
    return entries(operand) == entries(node) or (node.op in _PARTS and node.op != "select_n")


def _is_generated(operand: Lineage) -> bool:
    """Whether the program itself makes up an operand of a product, as it does a grid of points."""
    return not (operand.sources or operand.is_indicator or operand.is_gradient)


def _is_lookup(node: Node) -> bool:
    return node.op == "gather" and len(node.operands[0].shape) == 2 and node.is_float


def _is_narrow(node: Node) -> bool:
    return (node.is_float or is_integer(node)) and node.dtype.itemsize == 1


def _sets_constants(node: Node, values: list[Lineage]) -> bool:
    """Whether `node` is like `zeros.at[labels].set(1)`."""
    return node.op.startswith("scatter") and not any(fact.sources for fact in values)


def _skips(terms: list[Lineage]) -> bool:
    """Whether a sum of these terms is a residual stream."""
    if len(terms) != 2:
        return False
    skip, branch = sorted(terms, key=lambda term: term.depth)
    is_ancestor = skip.is_data and skip.depth < branch.depth and not skip.sources & ~branch.sources
    return skip.is_stream or branch.is_stream or is_ancestor


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)
