"""What the dataflow of the unrounded step says about the arrays that it returns."""

from collections.abc import Mapping

import jax

import jax_scalify as jsa
from jax_scalify.internal import dataflow, kinds
from jax_scalify.typing import Leaf, PyTree

from .._program.edits import Node
from .arrays import in_float32
from .runs import Key, keyed
from .steps import Step


class Outline:
    """The graph of one step, from the float arrays of its state to those that it returns.

    Attributes:
        inputs: The node of each array of the state, by its path.
        outputs: The node of each array that the step returns.
        compared: Those outputs that can be compared, in the order in which they are computed. An
            accuracy is not among them, since the smallest change can decide a near tie otherwise.
        gradients: The outputs that come from a backward pass.
    """

    def __init__(self, step: Step, state: PyTree, values: Mapping[str, jax.Array], batch: PyTree):
        leaves, structure = jax.tree.flatten(batch)
        arrays = {i: x for i, x in enumerate(leaves) if hasattr(x, "dtype")}

        def of_arrays(values: Mapping[str, jax.Array], arrays: dict) -> dict[Key, jax.Array]:
            batch = jax.tree.unflatten(structure, [arrays.get(i, x) for i, x in enumerate(leaves)])
            results = step(in_float32(state, values), batch)
            # The scales are 1, and applying them would hide where an output was computed.
            return keyed(*jsa.tree.map(_data, results))

        jaxpr, shapes = jax.make_jaxpr(of_arrays, return_shape=True)(dict(values), arrays)
        self.graph = dataflow.Graph(jaxpr)
        self.inputs = dict(zip(sorted(values), self.graph.inputs, strict=False))
        self.outputs = dict(zip(sorted(shapes), map(_origin, self.graph.outputs), strict=True))

        nodes = self.graph.nodes
        self._values = _downstream([x for x in nodes if _is_given_float(x)])
        self._decided = _downstream([x for x in nodes if self._is_decision(x)])
        sources = [x for x in self.inputs.values() if x.size > 1]
        self._computed = _downstream(sources + [x for x in nodes if x.op in kinds.PRODUCTS])
        keys = [key for key, node in self.outputs.items() if self._is_comparable(node)]
        self.compared = sorted(keys, key=lambda key: self.outputs[key].order)
        backward = _downstream([x for x in nodes if x.phase == "backward"])
        self.gradients = {key for key, node in self.outputs.items() if node in backward}

    def _is_decision(self, node: Node) -> bool:
        """Whether `node` is an index or a truth value that floats decide."""
        is_discrete = node.aval is not None and not node.is_float
        return is_discrete and any(x in self._values for x in node.operands)

    def _is_comparable(self, node: Node) -> bool:
        """Whether the model's arrays reach an output as numbers, or no decision does."""
        if not node.size or node not in self._values:
            return False
        return node in self._computed or node not in self._decided

    def feeding(self, key: Key) -> list[Key]:
        """The outputs that one is computed from entry by entry, as weights are from moments."""
        node = self.outputs[key]

        def is_elementwise(x: Node) -> bool:
            return x.shape == node.shape and x.phase == "forward"

        sources = dataflow.reach([node], _float_operands, through=is_elementwise)
        return [
            other
            for other, y in self.outputs.items()
            if other != key and y.shape == node.shape and y in sources
        ]


def _data(x: Leaf) -> Leaf:
    if isinstance(x, jsa.ScaledArray):
        return jax.tree.leaves(x)[0]
    return x


def _is_given_float(node: Node) -> bool:
    is_array = node.op == dataflow.CONSTANT and node.size > 1
    return node.is_float and (node.op == dataflow.INPUT or is_array)


def _downstream(starts: list[Node]) -> set[Node]:
    """`starts`, and what they reach without a float becoming an index or a truth value."""

    def readers(node: Node) -> list[Node]:
        return [user for user in node.users if user.is_float or not node.is_float]

    return dataflow.reach(starts, readers).union(starts)


def _float_operands(node: Node) -> list[Node]:
    return [x for x in node.operands if x.is_float]


def _origin(node: Node) -> Node:
    """Where an output was computed, before it was handed on and cast."""
    hands_on = kinds.COPIES | kinds.CASTS | {dataflow.SHARD}
    return dataflow.trace_back(node, lambda x: x.op in hands_on and x.operands[0].is_float)
