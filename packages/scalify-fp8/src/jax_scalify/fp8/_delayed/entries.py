"""Which entry of a history each operand means when it asks for its magnitude."""

from collections.abc import Hashable
from typing import NamedTuple

from jax_scalify.fp8._delayed.history import Shape
from jax_scalify.fp8._formats.names import is_fp8
from jax_scalify.fp8._program.layers import Layers, find_layers
from jax_scalify.fp8._program.peaks import asks_history
from jax_scalify.fp8._program.roles import Roles
from jax_scalify.internal import dataflow
from jax_scalify.ops.internal import Node, Program, uncrossed

NEVER_IDLE = frozenset({""})
"""The feeders of an input that counts in every step. No entry has this name."""
# An input with more feeders than this is a residual stream, which is never idle.
_MOST_FEEDERS = 4
# The other operands of these primitives are hints.
_FIRST_OPERAND_ONLY = "scaled_like", "fp8_unless_stored"


class Question(NamedTuple):
    """The entry that one place in a program reads.

    Attributes:
        name: The entry's name, such as "blocks/up:input".
        layers: The layers that this place stands for in each of the entry's stacks. It holds None
            for a stack in which it has no place.
        shape: The entry's numbers of layers and of experts.
        feeders: The entries of the inputs of the products that its own input comes from. While all
            those are idle, so is this one.
    """

    name: str
    layers: tuple[Layers | None, ...]
    shape: Shape
    feeders: frozenset[str]


def find_questions(program: Program) -> dict[Node, Question]:
    """The question of each `remembered_peak` in a program."""
    nodes = [node for node in program.nodes if asks_history(node.eqn)]
    roles = Roles(program, nodes)
    naming = _Naming(program, roles)
    names = {node: naming.name(node) for node in nodes}
    feeders = _feeders(program, names)
    # A question for a gradient stands beside a scale, and says nothing about weights.
    stacks = find_layers(program, roles, [node for node in nodes if naming.source(node) is node])

    first_stacks: dict[str, tuple[Layers, ...]] = {}
    shapes: dict[str, Shape] = {}
    questions = {}
    for node, name in names.items():
        own = stacks[naming.source(node)]
        owner, _, _ = name.rpartition(":")
        usual = first_stacks.setdefault(owner, own)
        shape = shapes.setdefault(name, (*_totals(usual), *node.shape))
        layers = _layers_in_entry(node, own, usual)
        questions[node] = Question(name, layers, shape, feeders.get(node, frozenset()))
    return questions


def _totals(stacks: tuple[Layers, ...]) -> list[int]:
    return [layers.total for layers in stacks]


def _layers_in_entry(
    node: Node, own: tuple[Layers, ...], usual: tuple[Layers, ...]
) -> tuple[Layers | None, ...]:
    """Where `node` stands in the `usual` stacks of its entry, given its `own`."""
    if _totals(own) == _totals(usual):
        return tuple(layers.at(node) for layers in own)
    return tuple(None if layers.depth is None else layers.at(node) for layers in usual)


class _Naming:
    """Names the questions of a program, which must come in the program's order.

    A name is that of the product, its owner, and of the operand: "blocks/up:weight". Products with
    the same weight have the same owner, as micro-batches must.
    """

    def __init__(self, program: Program, roles: Roles) -> None:
        self._program = program
        self._roles = roles
        self._labels: dict[Hashable, str] = {}
        self._taken: set[str] = set()
        self._owners: dict[Node, str] = {}
        self._sources: dict[Node, Node] = {}

    def name(self, node: Node) -> str:
        if node.eqn.params["role"] == "cotangent":
            return self._name_cotangent(node)
        return self._name_operand(node)

    def source(self, node: Node) -> Node:
        """The forward question that a cotangent's question goes with, or else `node` itself."""
        return self._sources.get(node, node)

    def _name_cotangent(self, node: Node) -> str:
        scale = node.operands[1]
        behind = dataflow.reach([scale], _earlier_operands, lambda x: x not in self._owners)
        candidates = (behind | {scale}) & self._owners.keys()
        if not candidates:
            return f"{self._label(node, '')}:gradient"
        source = min(candidates, key=lambda x: (self._owners[x], x.place.address))
        self._sources[node] = source
        return f"{self._owners[source]}:gradient"

    def _name_operand(self, node: Node) -> str:
        role = node.eqn.params["role"]
        own = uncrossed(node.operands[0])
        lhs, rhs = own, uncrossed(node.operands[1])
        if role == "rhs":
            lhs, rhs = rhs, lhs
        weight = self._roles.named_weight(lhs, rhs)
        owner = self._owners[node] = self._owner(lhs, rhs, weight)
        if weight is None or role == "gradient":
            return f"{owner}:{role}"
        weight_operand = rhs if self._program.input_behind(rhs) is weight else lhs
        if own is weight_operand:
            return f"{owner}:weight"
        return f"{owner}:input"

    def _owner(self, lhs: Node, rhs: Node, weight: Node | None) -> str:
        program = self._program
        left = program.input_behind(lhs)
        right = program.input_behind(rhs)
        if left is not None and right is not None:
            return self._label((left, right), program.path(right) or program.path(left))
        if weight is None:
            return self._label((lhs, rhs), "")
        return self._label(weight, program.path(weight))

    def _label(self, key: Hashable, path: str) -> str:
        """The owner's name for `key`: its `path`, with a number if that is empty or taken."""
        if key not in self._labels:
            label = path
            if not path or path in self._taken:
                label = f"{path}#{len(self._labels)}"
            self._labels[key] = label
            self._taken.add(label)
        return self._labels[key]


def _earlier_operands(node: Node) -> list[Node]:
    """The operands of `node`, without what a loop's pass ends with."""
    if node.op == dataflow.CARRY:
        return node.operands[:1]
    return node.operands


def _feeders(program: Program, names: dict[Node, str]) -> dict[Node, frozenset[str]]:
    """For the questions on inputs, the entries of the inputs of the last products before them.

    An idle expert gets zeros, but its next product gets a bias. That says nothing of the tokens
    that it will be sent.
    """
    inputs = {node: name for node, name in names.items() if name.endswith(":input")}

    def transfer(node: Node, facts: list[frozenset[str] | None]) -> frozenset[str] | None:
        # A product's result comes from FP8 data, which has no feeders, and from the scales that its
        # questions gave.
        if node in inputs:
            return frozenset({inputs[node]})
        if node in names or node.phase == "backward":
            return None
        if node.dtype is None or node.dtype == bool or is_fp8(node.dtype):
            return None
        if node.op in _FIRST_OPERAND_ONLY:
            facts = facts[:1]
        found = frozenset[str]().union(*filter(None, facts))
        if len(found) > _MOST_FEEDERS or found >= NEVER_IDLE:
            return NEVER_IDLE
        return found or None

    facts = dataflow.forward(program.nodes, transfer, lambda old, new: old | new)
    return {node: facts.get(node.operands[0], frozenset()) for node in inputs}
