"""The names by which a report, a monitor and a check know the products of a program."""

import glob
import itertools
from collections import defaultdict
from collections.abc import Hashable

from jax_scalify.fp8._autocast.choice import Chosen
from jax_scalify.fp8._program.roles import USUAL_NAMES
from jax_scalify.ops.internal import Node

Labels = dict[str, str | int | None]


def product_labels(chosen: Chosen) -> dict[Node, Labels]:
    """For each product its weight and layer, and the selector that would leave it out."""
    found: dict[Node, Labels] = {}
    stacks: dict[Hashable, list[Node]] = defaultdict(list)
    for node, choice in chosen.choices.items():
        origin = chosen.roles.origin(node)
        weight = ""
        if choice.weight is not None:
            weight = chosen.program.name(origin.operands[choice.weight.side])
        found[node] = {
            "weight": weight,
            "owner": _owner(weight),
            "selector": glob.escape(weight or choice.operation.scope),
            "line": choice.operation.source,
        }
        layers = choice.layers
        if layers is None:
            continue
        found[node] |= {
            "first_layer": layers.covered.start,
            "layer_count": len(layers.covered),
            "loop": layers.depth,
        }
        if layers.depth is None:
            stacks[layers.total].append(node)
        else:
            stacks[origin.place.loops[layers.depth].address].append(node)

    for nodes in stacks.values():
        depth = _stack_depth({str(found[node]["owner"]) for node in nodes} - {""})
        for node in nodes:
            found[node]["stack_depth"] = depth
    return found


def _owner(weight: str) -> str:
    """The layer that holds a weight: "mlp/up" for both "mlp/up/kernel" and "mlp/up"."""
    weight = weight.removesuffix("/value")  # of an NNX variable
    layer, _, name = weight.rpartition("/")
    if layer and name in USUAL_NAMES:
        return layer
    return weight


def _stack_depth(owners: set[str]) -> int:
    """How many names stand before a layer's number: 1 for "layers/up" and "layers/mlp/down"."""
    parents = [owner.split("/")[:-1] or [owner] for owner in owners]
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*parents, strict=False))
    return max(len(list(shared)), 1)
