"""Which products of a program a recipe converts, and what their operands are."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from jax_scalify import internal
from jax_scalify.fp8._operation import Operation, chooses_layers, matches
from jax_scalify.fp8._program import marks
from jax_scalify.fp8._program.layers import Layers, find_layers
from jax_scalify.fp8._program.roles import DENSE, Kinds, Role, Roles, Weight
from jax_scalify.fp8._program.scans import cut_scans
from jax_scalify.fp8._recipe import Recipe, selectors_of
from jax_scalify.internal import blocks, dataflow
from jax_scalify.ops.internal import PRIMITIVES, Address, Node, Program, product_of

# Kernels that multiply inside, and why they stay as they are.
_KERNELS = {
    "scaled_dot": Role.FP8.value,
    "scaled_matmul_wrapper": Role.FP8.value,
    "dot_product_attention_fwd_wrapper": "cuDNN's attention",
    "dot_product_attention_bwd_wrapper": "cuDNN's attention",
}


class Choice(NamedTuple):
    """What becomes of a product.

    Attributes:
        operation: The product as the user sees it, with the reason if it is skipped.
        kinds: What its operands are.
        weight: What is known of the weight of the forward product that it stems from.
        weight_path: The path of that weight, or "".
        layers: The layers that it stands for in its outermost stack.
    """

    operation: Operation
    kinds: Kinds = DENSE
    weight: Weight | None = None
    weight_path: str = ""
    layers: Layers | None = None

    def weight_operand(self, product: Node) -> Node | None:
        """The operand of the product itself that is a weight, if one is."""
        if "weight" not in self.kinds:
            return None
        return product.operands[self.kinds.index("weight")]


class Chosen(NamedTuple):
    """A program, its roles, and the choice for each of its products, in the program's order."""

    program: Program
    roles: Roles
    choices: dict[Node, Choice]


def choose(program: Program, recipe: Recipe) -> Chosen:
    """Decide about every product of `program`.

    If the recipe treats the layers of one scan in different ways, the result holds another program,
    in which that scan is cut into parts.
    """
    chosen = _choose(program, recipe)
    cuts = _cuts(chosen, recipe)
    if cuts:
        return _choose(cut_scans(program, cuts), recipe)
    return chosen


def _choose(program: Program, recipe: Recipe) -> Chosen:
    roles = Roles(program)
    origins = list(dict.fromkeys(roles.origin(node) for node in roles.products))
    stacks = find_layers(program, roles, origins)
    choices = {}
    for node in program.nodes:
        if node.op in PRIMITIVES:
            choices[node] = _choice(program, roles, recipe, node, stacks[roles.origin(node)])
            continue
        held = _held_product(program, node)
        if held is not None:
            choices[node] = Choice(held)
    return Chosen(program, roles, choices)


def _choice(
    program: Program, roles: Roles, recipe: Recipe, node: Node, stacks: tuple[Layers, ...]
) -> Choice:
    """The choice for one product. In a backward pass, it follows that of the forward product."""
    origin = roles.origin(node)
    layers = stacks[0].at(node) if stacks else None
    if marks.is_converted(node.place.site):
        skipped: str | None = Role.FP8.value
    else:
        skipped = _reason(recipe, roles.role(node), describe(program, origin, layers))
    operation = replace(describe(program, node, layers), skipped=skipped)
    weight = roles.weight(node)
    path = "" if weight is None else program.path(origin.operands[weight.side])
    return Choice(operation, roles.operand_kinds(node), weight, path, layers)


def _cuts(chosen: Chosen, recipe: Recipe) -> dict[Address, set[int]]:
    """The passes of each scan at which a product starts or stops being converted."""
    program, roles, choices = chosen
    cuts: dict[Address, set[int]] = defaultdict(set)
    selectors = (*selectors_of(recipe.include), *selectors_of(recipe.exclude))
    if not any(chooses_layers(selector) for selector in selectors):
        return cuts
    for node, choice in choices.items():
        layers = choice.layers
        if layers is None or layers.depth is None:
            continue
        role = roles.role(node)
        forward = describe(program, roles.origin(node), layers)
        is_converted = [_reason(recipe, role, each) is None for each in by_layer(forward)]
        for number in range(1, len(is_converted)):
            if is_converted[number] != is_converted[number - 1]:
                cuts[node.place.loops[layers.depth].address].add(number)
    return cuts


def by_layer(operation: Operation) -> list[Operation]:
    """An operation for each layer that `operation` stands for, or else that operation alone."""
    if not operation.layers:
        return [operation]
    return [replace(operation, layers=range(layer, layer + 1)) for layer in operation.layers]


def _held_product(program: Program, node: Node) -> Operation | None:
    """The product inside a kernel, or the first inside a primitive that the graph keeps shut."""
    is_first_result = node.eqn is not None and node.op not in dataflow.CROSSINGS and not node.index
    if not is_first_result:
        return None
    if node.op in _KERNELS:
        return replace(describe(program, node), skipped=_KERNELS[node.op])
    if node.aval is None or not internal.reaches(node.eqn, PRIMITIVES):
        return None
    reason = f"a part of {node.op}"
    if marks.is_converted(node.place.site):
        reason = Role.FP8.value
    for body in internal.compat.sub_jaxprs(node.eqn):
        for inner in dataflow.Graph(body).nodes:
            if inner.op in PRIMITIVES:
                return replace(describe(program, replace(inner, place=node.place)), skipped=reason)
    return None


def describe(program: Program, node: Node, layers: Layers | None = None) -> Operation:
    """A product as the user sees it."""
    lhs, rhs = node.operands[:2]
    if node.op in _KERNELS:
        sizes = math.prod(lhs.shape[:-1]), math.prod(rhs.shape[:-1]), lhs.shape[-1]
    else:
        sizes = product_of(node.eqn).sizes
    m, n, k = (blocks.count(size) for size in sizes)
    operation = Operation(
        primitive=node.op,
        scope="/".join(marks.users_scopes(node.place.site.scope)),
        paths=tuple(filter(None, (program.name(lhs), program.name(rhs)))),
        _positions=tuple(filter(None, (program.path(lhs), program.path(rhs)))),
        lhs_shape=tuple(lhs.shape),
        rhs_shape=tuple(rhs.shape),
        m=m,
        n=n,
        k=k,
        source=node.place.site.source,
        backward=node.phase == "backward",
    )
    if layers is None:
        return operation
    return replace(operation, layers=layers.covered, stack_size=layers.total)


def _reason(recipe: Recipe, role: Role, operation: Operation) -> str | None:
    """Why `operation` is not converted, if it is not."""
    is_wanted = {
        Role.LAYER: True,
        Role.ATTENTION: recipe.attention,
        Role.VOCABULARY: recipe.vocabulary,
        Role.ROUTER: recipe.router,
        Role.SHORTCUT: recipe.shortcuts,
    }
    sizes = operation.m, operation.n, operation.k
    if not is_wanted.get(role):
        return role.value
    if recipe.include is not None and not matches(selectors_of(recipe.include), operation):
        return "not included"
    if matches(selectors_of(recipe.exclude), operation):
        return "excluded"
    if min(sizes) < recipe.min_size:
        return f"a dimension below {recipe.min_size}"
    if any(size % recipe.multiple_of for size in sizes):
        return f"a dimension that is no multiple of {recipe.multiple_of}"
    return None
