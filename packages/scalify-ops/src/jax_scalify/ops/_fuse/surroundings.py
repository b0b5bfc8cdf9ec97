"""What a graph's nodes do not show, and a replacement of some of them must respect."""

from collections.abc import Iterator
from functools import cached_property

import jax
from jax.extend.core import JaxprEqn

from jax_scalify import internal
from jax_scalify.internal import compat, dataflow, kinds

from .._program.edits import CUSTOM_DERIVATIVES, INLINED_CALLS, Address, Node, enclosing_equations

# JAX gives these the derivatives that their bodies have, in a more stable form.
_EXACT_DERIVATIVES = ("softmax", "logsumexp")
_SEALED = CUSTOM_DERIVATIVES | {"call_hi_primitive", kinds.FUSED_ATTENTION}


class Surroundings:
    """The calls of a graph, and which of its values are needed.

    Attributes:
        sealed: The values computed inside a call that has a derivative of its own.
        handed_over: The operands of such calls, which their derivatives may read.
        ambiguous: The values that such a call returns unchanged. They are one node before the call
            and after it, but have two gradients.
        fused: The bodies of fused attention that is in the graph already, with their equations.
    """

    def __init__(self, graph: dataflow.Graph) -> None:
        self._graph = graph
        self._outputs: dict[Address, list[Node]] = {}
        self.sealed: set[Node] = set()
        self.handed_over: set[Node] = set()
        self.ambiguous: set[Node] = set()
        self.fused: list[tuple[JaxprEqn, dataflow.Body]] = []
        for address, eqn, body in _bodies(graph.body, ()):
            self._outputs[address] = body.outputs
            if eqn.primitive.name == kinds.FUSED_ATTENTION:
                self.fused.append((eqn, body))
            if eqn.primitive.name in _SEALED and not _has_exact_derivative(eqn):
                self.sealed.update(body.nodes)
                self.handed_over.update(body.inputs)
                self.ambiguous.update(set(body.inputs).intersection(body.outputs))

    @cached_property
    def results(self) -> set[Node]:
        return set(self._graph.outputs)

    @cached_property
    def needed(self) -> set[Node]:
        """The values that a result, an effect or a derivative depends on."""
        roots = [*self._graph.outputs, *self.handed_over]
        for node in self._graph.nodes:
            is_operation = node.eqn is not None and node.op not in dataflow.CROSSINGS
            if node.aval is None or (is_operation and node.eqn.effects):
                roots.append(node)
        return dataflow.reach(roots, lambda node: node.operands).union(roots)

    @cached_property
    def constant(self) -> set[Node]:
        """The values that follow from arrays which are known while tracing."""
        found: set[Node] = set()
        for node in self._graph.nodes:
            if node.op == dataflow.CONSTANT:
                is_constant = known_array(node) is not None
            else:
                is_constant = node.op != dataflow.INPUT and found.issuperset(node.operands)
            if is_constant:
                found.add(node)
        return found

    def is_visible(self, node: Node, reader: Node) -> bool:
        """Whether an edit at `reader` can read `node`, which a checkpoint beside it would hide."""
        if node.op == dataflow.CONSTANT:
            return True
        for address, eqn in enclosing_equations(node):
            is_around = reader.place.address[: len(address)] == address
            is_open = is_around or eqn.primitive.name in INLINED_CALLS
            if not is_open and node not in self._outputs[address]:
                return False
        return True


def known_array(node: Node) -> object:
    """The value of a constant, or None if it is traced or lies on other hosts."""
    value = node.value
    if isinstance(value, jax.core.Tracer):
        return None
    if not getattr(value, "is_fully_addressable", True):
        return None
    return value


def _bodies(
    body: dataflow.Body, prefix: Address
) -> Iterator[tuple[Address, JaxprEqn, dataflow.Body]]:
    """Every body inside `body`, with its equation and the address of that."""
    jaxpr, _ = compat.open_jaxpr(body.jaxpr)
    for index, eqn in enumerate(jaxpr.eqns):
        own = [id(each) for each in compat.sub_jaxprs(eqn)]
        for inner in body.inner.get(id(eqn), ()):
            yield (*prefix, index), eqn, inner
            number = own.index(id(inner.jaxpr)) if id(inner.jaxpr) in own else 0
            yield from _bodies(inner, (*prefix, index, number))


def _has_exact_derivative(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "custom_jvp_call":
        return False
    name = internal.name_in_jax(eqn.params["call_jaxpr"])
    return name is not None and any(word in name for word in _EXACT_DERIVATIVES)
