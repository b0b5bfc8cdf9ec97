"""Which layers of a stack the weight of a product stands for."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_scalify.fp8._program import marks
from jax_scalify.fp8._program.roles import Roles
from jax_scalify.internal import dataflow
from jax_scalify.ops.internal import Address, Node, Program, views

# A stack of matrices has at least this many axes.
_STACK_RANK = 3


class Layers(NamedTuple):
    """Some of the layers of a stack.

    Attributes:
        covered: Which layers they are.
        total: How many layers the stack has.
        depth: Which of the loops around the product runs over them, counted from the innermost. It
            is None for a layer that a Python loop took.
    """

    covered: range
    total: int
    depth: int | None = None

    @staticmethod
    def of(loops: Sequence[dataflow.Loop], depth: int) -> "Layers":
        """The layers that one of the `loops` runs over."""
        eqn = loops[depth].eqn
        length = eqn.params.get("length", 0)
        scopes = (entry.name for entry in eqn.source_info.name_stack.stack)
        first, total = marks.part_of_stack(scopes) or (0, length)
        return Layers(range(first, first + length), total, depth)

    @staticmethod
    def single(layer: int, total: int) -> "Layers":
        return Layers(range(layer, layer + 1), total)

    def at(self, node: Node) -> "Layers | None":
        """The same for `node`, which a derivative made from this one's product.

        It is None if the loops around `node` are others.
        """
        if self.depth is None:
            return self
        if self.depth >= len(node.place.loops):
            return None
        own = Layers.of(node.place.loops, self.depth)
        if own.total != self.total:
            return None
        return own

    def running(self, node: Node, passes: Mapping[Address, jax.Array]) -> jax.Array | int:
        """The index of the layer that `node` computes now, given the passes of its scans."""
        if self.depth is None:
            return self.covered.start
        return self.covered.start + passes[node.place.loops[self.depth].address]


def scans_over(stacks: Sequence[Layers | None], node: Node) -> set[Address]:
    """The scans whose passes `Layers.running` needs for these stacks of `node`."""
    depths = [layers.depth for layers in stacks if layers is not None]
    return {node.place.loops[depth].address for depth in depths if depth is not None}


class _Varying(NamedTuple):
    """The scans in whose passes a value differs.

    Attributes:
        sliced: Those where it follows what they slice or count.
        carried: Those where it follows the floats that they carry.
    """

    sliced: frozenset[Address] = frozenset()
    carried: frozenset[Address] = frozenset()


def find_layers(
    program: Program, roles: Roles, products: Sequence[Node]
) -> dict[Node, tuple[Layers, ...]]:
    """For each product, the stacks that it belongs to, outermost first.

    A scan runs over layers if an activation meets another weight in each pass. One over
    micro-batches or time steps has the same weights in all.
    """
    varying = dataflow.forward(program.nodes, _varies)
    over_layers: set[Address] = set()
    for node in products:
        lhs, rhs = node.operands[:2]
        for weight, data in ((lhs, rhs), (rhs, lhs)):
            if weight in varying and not roles.is_activation(weight) and roles.is_activation(data):
                over_layers |= varying[weight].sliced - varying[weight].carried

    def stacks_of(node: Node) -> tuple[Layers, ...]:
        loops = node.place.loops
        scanned = []
        for depth in reversed(range(len(loops))):
            if loops[depth].address in over_layers and _has_fixed_length(loops[depth]):
                scanned.append(Layers.of(loops, depth))
        if scanned:
            return tuple(scanned)
        return _sliced_layer(program, node.operands[roles.side(*node.operands[:2])])

    return {node: stacks_of(node) for node in products}


def _varies(node: Node, facts: list[_Varying | None]) -> _Varying | None:
    if node.op == dataflow.CARRY:
        facts = facts[:1]
    known = [fact for fact in facts if fact is not None]
    sliced = frozenset[Address]().union(*(fact.sliced for fact in known))
    carried = frozenset[Address]().union(*(fact.carried for fact in known))
    loop = {node.place.address}
    if node.op in (dataflow.FINAL, dataflow.STACK):
        sliced -= loop
        carried -= loop
    elif node.op in (dataflow.SLICE, dataflow.CARRY) and node.eqn.primitive.name == "scan":
        is_counter = node.dtype is not None and jnp.issubdtype(node.dtype, jnp.signedinteger)
        if node.op == dataflow.SLICE or is_counter:
            sliced |= loop
        else:
            carried |= loop
    if not sliced and not carried:
        return None
    return _Varying(sliced, carried)


def _has_fixed_length(loop: dataflow.Loop) -> bool:
    """A scan of symbolic length runs over the data, and not over layers."""
    return not jax.export.is_symbolic_dim(loop.eqn.params.get("length", 0))


def _sliced_layer(program: Program, weight: Node) -> tuple[Layers, ...]:
    """The layer of a weight that a Python loop took from a stack, as `w[3]`."""
    *chain, stack = views(weight)
    if not chain or program.input_behind(stack) is None or len(stack.shape) < _STACK_RANK:
        return ()
    taken = chain[-1]
    if taken.op != "slice" or taken.shape != (1, *stack.shape[1:]):
        return ()
    return (Layers.single(taken.eqn.params["start_indices"][0], stack.shape[0]),)


def indexed_layers(program: Program, weight: Node) -> list[Layers]:
    """All layers and experts that Python loops took from stacks on the way to `weight`.

    They do so by `w[i]` or by iterating. The outermost stack comes first.
    """
    if program.input_behind(weight) is None:
        return []
    found = []
    for view in reversed(views(weight)[:-1]):
        index = _index_taken(view)
        if index is not None:
            found.append(Layers.single(index, view.operands[0].shape[0]))
    return found


def _index_taken(view: Node) -> int | None:
    """Which matrix of a stack `view` is, if it is one."""
    stack = view.operands[0].shape
    if len(stack) < _STACK_RANK or view.shape not in (stack[1:], (1, *stack[1:])):
        return None
    if view.op == "slice":
        is_cut_scan = marks.part_of_stack(view.place.site.scope[-1:]) is not None
        if not is_cut_scan:
            return view.eqn.params["start_indices"][0]
    elif view.op in ("split", "unstack"):
        takes_all_apart = len(view.eqn.outvars) == stack[0] and view.eqn.params["axis"] == 0
        if takes_all_apart:
            return view.index
    return None
