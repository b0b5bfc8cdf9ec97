"""The widths that a program chooses itself: where it rounds anyway, and where it widens."""

from collections.abc import Callable
from functools import cached_property

from .. import _blocks
from .._dtypes import FLOAT32, is_narrow
from .._jaxpr import dataflow
from .._jaxpr.dataflow import INPUT, Graph, Node
from .._kinds import FUSED_ATTENTION, MOVES, PRODUCTS, asks_for_precision, is_for_product
from .._plugins.hooks import Role

_SOURCES = frozenset({INPUT, "from_parts", "scaled_like", "set_scaling"})


class Widths:
    """Which operations of a program round their operands, and which values it widened.

    Args:
      graph: the program.
      role: gives the role that its rule claims for the primitive of that name.
    """

    def __init__(self, graph: Graph, role: Callable[[str], Role | None]) -> None:
        self._graph = graph
        self.role = role

    @cached_property
    def tracked(self) -> set[Node]:
        """The floats that depend on a ScaledArray."""

        def tracked_readers(node: Node) -> list[Node]:
            return [y for y in node.users if y.is_float and y.op != "stop_scaling"]

        sources = [node for node in self._graph.nodes if node.op in _SOURCES]
        return dataflow.reach(sources, tracked_readers).union(sources)

    def rounds(self, reader: Node) -> bool:
        """Whether `reader` rounds its operands to 16 bits or fewer anyway."""
        if reader.op in PRODUCTS:
            return self._is_narrow_product(reader)
        if reader.op == "stop_scaling":
            return is_for_product(reader.eqn)
        if reader.op == "convert_element_type":
            return reader.is_float and reader.dtype.itemsize == 1
        if _is_fused(reader):
            return bool(reader.eqn.params["rounded"]) and not self.multiplies_widened(reader)
        return self.role(reader.op) in ("product", "attention")

    def rounds_operand(self, reader: Node, position: int) -> bool:
        """The same for one operand. Fused attention reads its masks and statistics as they are."""
        if _is_fused(reader) and position not in reader.eqn.params["rounded"]:
            return False
        return self.rounds(reader)

    def _is_narrow_product(self, node: Node) -> bool:
        if not node.is_float or self.multiplies_widened(node):
            return False
        has_wide_operands = all(x.dtype.itemsize >= 4 for x in node.operands[:2])
        if has_wide_operands and asks_for_precision(node.eqn.params):
            return False
        if node.op != "dot_general":
            return True
        (summed, _), _ = node.eqn.params["dimension_numbers"]
        return any(_blocks.count(node.operands[0].shape[axis]) > 1 for axis in summed)

    def multiplies_widened(self, node: Node) -> bool:
        """Whether `node` is a product that a 16-bit program runs in float32."""
        has_float32 = any(x.dtype == FLOAT32 for x in node.operands[:2])
        if _is_fused(node):  # whose statistics are float32 whatever it multiplies
            return has_float32 and any(map(self.is_widened, node.operands[:2]))
        return node.op in PRODUCTS and has_float32 and self.is_widened(node)

    def is_widened(self, node: Node) -> bool:
        """Whether a 16-bit program asked for `node` in float32, by a cast or by promotion."""
        return node in self._widened

    @cached_property
    def _widened(self) -> set[Node]:
        casts = []
        for node in self.tracked:
            if self._has_16_bits(node):
                casts += _wide_readers(node)
        return dataflow.reach(casts, _wide_readers).union(casts)

    def _has_16_bits(self, node: Node) -> bool:
        if not (node.is_float and node.dtype.itemsize == 2):
            return False
        # cuDNN's attention takes no float32, so the casts around it say nothing of the program.
        source = dataflow.trace_back(node, lambda x: x.op in MOVES)
        return self.role(source.op) != "attention"


def _is_fused(node: Node) -> bool:
    """Whether `node` is a result of the attention of `fuse`, which lists the operands it rounds."""
    return node.op == FUSED_ATTENTION


def _wide_readers(node: Node) -> list[Node]:
    floats = [y for y in node.users if y.is_float and not is_narrow(y.dtype)]
    return [y for y in floats if y.op not in ("stop_scaling", "scaled_like")]
