"""Finding experts in a graph. Each ragged dot gets the primitive of `_experts` for its own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from jax_scalify.internal import compat, dataflow
from jax_scalify.typing import Operand

from .._experts.primitive import own_rows_p
from .._products.ragged import Ragged
from .._program.edits import CUSTOM_DERIVATIVES, Edit, Edits, Node, Step, enclosing_equations
from .fusion import Fusion

_FUSED = "each expert multiplies its own rows, unless XLA's form is faster on the devices"
# An edit cannot reach into the first, and would take from the second its form for each device.
_SHUT = "call_hi_primitive", "scalify_by_platform"


def expert_fusions(graph: dataflow.Graph) -> list[Fusion]:
    """What becomes of each ragged dot.

    A fusion goes around the edit that the table already has for its product, such as a recipe's.
    """
    fusions = []
    for node in graph.nodes:
        if node.op != Ragged.name:
            continue
        obstacle = _obstacle(node)
        if obstacle is None:
            fusions.append(Fusion((node,), _FUSED, partial(_add, node)))
        else:
            fusions.append(Fusion((node,), obstacle))
    return fusions


def _obstacle(node: Node) -> str | None:
    """Why a ragged dot stays as written on every device, if it does."""
    if node.eqn.primitive is own_rows_p:
        return None
    params = node.eqn.params
    avals = compat.avals((*node.eqn.invars, *node.eqn.outvars))
    shapes = [aval.shape for aval in avals]
    if not Ragged.of(params, shapes).has_padding:
        return "its ragged axis is a batch axis, so no work is wasted"
    if not all(isinstance(length, int) for shape in shapes for length in shape):
        return "it has a symbolic shape"
    if shapes[2][-1] < 2:
        return "it has only one expert"
    if any(aval.sharding.mesh.explicit_axes for aval in avals):
        return "XLA shares it out over an Explicit mesh; inside shard_map it would be fused"
    for option in ("group_offset", "reduction_order"):
        if params.get(option) is not None:
            return f"it has a {option}"
    for _, eqn in enclosing_equations(node):
        if eqn.primitive.name in _SHUT:
            return f"a part of {eqn.primitive.name}"
    return None


def _add(node: Node, edits: Edits) -> None:
    if node.eqn.primitive is own_rows_p:
        return
    address = node.place.address
    edits.at[address] = partial(_with_own_rows, edits.at.get(address, Step.as_written))
    for outer, eqn in enclosing_equations(node):
        rule = edits.rules.get(outer)
        if eqn.primitive.name in CUSTOM_DERIVATIVES and not isinstance(rule, _FusedRule):
            edits.rules[outer] = _FusedRule(rule)


def _with_own_rows(edit: Edit, step: Step) -> Sequence[Operand]:
    return edit(replace(step, eqn=step.eqn.replace(primitive=own_rows_p)))


class _FusedRule:
    """Makes the table for the rule of a custom derivative, around what an `earlier` one makes."""

    def __init__(self, earlier: Callable[[dataflow.Graph], Edits] | None) -> None:
        self._earlier = earlier

    def __call__(self, rule: dataflow.Graph) -> Edits:
        edits = Edits()
        if self._earlier is not None:
            edits = self._earlier(rule)
        for fusion in expert_fusions(rule):
            if fusion.add_to is not None:
                fusion.add_to(edits)
        return edits
