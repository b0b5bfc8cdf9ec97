"""Plain float32 activations that are tracked all the same, as in a LoRA step on plain adapters.

Where weights of 8 bits or fewer meet plain activations, the result is usually plain. A training
step would then save all its activations in float32, which outweighs what the weights spare. So
there the result is tracked, and what it leads to is made plain again when it leaves the program.
"""

from collections.abc import Mapping
from functools import cached_property

from .._array import is_scaled
from .._dtypes import FLOAT32
from .._jaxpr import dataflow
from .._jaxpr.dataflow import CROSSINGS, Graph, Node
from .._plugins.registry import contributions
from .._plugins.tables import RULES
from .._thresholds import LARGE_ACTIVATION
from ..typing import AnyArray
from .widths import Widths

# With these, a program could tell that a value is tracked.
_READ_SCALES = frozenset({"is_tracked", "scale_of", "rebalance"})


class TrackedActivations:
    """The products whose plain activations are tracked.

    Args:
      graph: the program.
      arguments: the array behind each node that is an argument.
      widths: what the program rounds and widens itself.
    """

    def __init__(self, graph: Graph, arguments: Mapping[Node, AnyArray], widths: Widths) -> None:
        self._graph = graph
        self._arguments = arguments
        self._widths = widths
        self._products: list[Node] = []

    def begin_at(self, product: Node) -> bool:
        """Track the activations from this `product` with narrow weights on, if that pays."""
        is_large = product.dtype == FLOAT32 and product.size >= LARGE_ACTIVATION
        if not (is_large and self._suits_program and self._widths.rounds(product)):
            return False
        self._products.append(product)
        return True

    @cached_property
    def has_backward_pass(self) -> bool:
        return any(node.phase == "backward" for node in self._graph.nodes)

    @cached_property
    def _suits_program(self) -> bool:
        """Whether it takes a gradient, and could do with tracked values whatever it does."""
        if not self._arguments or not self.has_backward_pass:
            return False
        known = (contributions(RULES).keys() - _READ_SCALES) | CROSSINGS
        tracked = self._widths.tracked
        return all(reader.op in known for node in tracked for reader in node.users)

    @cached_property
    def plain_outside(self) -> set[Node]:
        """Once the program has run: the values that are tracked for no other reason."""
        if not self._products:
            return set()
        wider = [node for node in self._graph.nodes if self._is_wider_source(node)]
        return _dependents(self._products) - _dependents(wider)

    def _is_wider_source(self, node: Node) -> bool:
        """Whether `node` is stored in more than 8 bits, so that all it leads to is tracked."""
        if node.op == "from_parts":
            return node.operands[0].dtype.itemsize > 1
        x = self._arguments.get(node)
        return node.op == "set_scaling" or (is_scaled(x) and x._data.dtype.itemsize > 1)


def _dependents(sources: list[Node]) -> set[Node]:
    def float_readers(node: Node) -> list[Node]:
        return [reader for reader in node.users if reader.is_float]

    return dataflow.reach(sources, float_readers).union(sources)
