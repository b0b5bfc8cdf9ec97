"""Which parameters are compressed, and what their products ask of them. This needs no data."""

import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np

from jax_scalify import internal
from jax_scalify.fp8._autocast.choice import by_layer, describe
from jax_scalify.fp8._compress.convolutions import ConvolutionOperands
from jax_scalify.fp8._compress.matmuls import MatmulOperands
from jax_scalify.fp8._compress.matrices import Matrix, Operands
from jax_scalify.fp8._compress.model import Model, Trace
from jax_scalify.fp8._compress.run import CONVOLUTION, Findings, Run, Use
from jax_scalify.fp8._operation import Operation, Selector, chooses_layers, matches
from jax_scalify.fp8._program.batches import is_array
from jax_scalify.fp8._program.layers import find_layers
from jax_scalify.fp8._program.roles import Roles
from jax_scalify.ops.internal import Node, Ragged, product_of, views
from jax_scalify.typing import PyTree

_EMBEDDING = "an embedding"
NAMES_IN_A_MESSAGE = 8


@dataclass
class Plan:
    """What is known of a parameter that products read.

    Attributes:
        summed: Its axes that the first of them sums over.
        free: Its axes that run across the matrices of that product. The rest count layers and
            experts.
        operations: Its products, one for each layer of a stack.
        inputs: The activations that it meets.
        spared: What it is, if that is left alone by default.
        is_shared: Whether a matrix meets inputs at more than one point of a run, or at points that
            the data decides.
        has_other_readers: Whether it is also looked up, or summed along other axes.
        is_kernel: Whether its first product is a convolution.
    """

    summed: tuple[int, ...]
    free: tuple[int, ...]
    operations: list[Operation] = field(default_factory=list)
    inputs: set[Node] = field(default_factory=set)
    spared: str | None = None
    is_shared: bool = False
    has_other_readers: bool = False
    is_kernel: bool = False


def survey(
    model: Model,
    batches: Sequence[PyTree],
    include: Sequence[Selector] | None,
    exclude: Sequence[Selector],
) -> tuple[dict[int, Plan], dict[int, str]]:
    """The plan of each leaf that is to be compressed, and why each other float array is not."""
    plans: dict[int, Plan] = {}
    findings = Findings()
    floats = [
        leaf
        for leaf, x in enumerate(model.leaves)
        if jnp.issubdtype(x.dtype, jnp.floating) and x.size > 1
    ]
    batch_by_trace = {model.trace(batch): batch for batch in batches}
    for trace, batch in batch_by_trace.items():
        constants = [x for x in jax.tree.leaves(batch) if not is_array(x)]
        knows_tokens = not all(isinstance(x, bool | float) for x in constants)
        run = Run(None, trace.sides, findings, knows_tokens)
        _add_uses(plans, model, trace, model.steps(run, batch, floats))
    for leaf, plan in plans.items():
        if leaf in findings.looked_up:
            plan.spared = _EMBEDDING
        plan.has_other_readers |= leaf in findings.read_otherwise

    hidden = sorted(findings.hidden - plans.keys() - findings.looked_up)
    hidden_matrices = [model.name(leaf) for leaf in hidden if model.leaves[leaf].ndim > 1]
    _warn_of_hidden(hidden_matrices, include, exclude)
    chosen = _chosen(model, plans, include, exclude)
    if not chosen:
        raise ValueError(_nothing_to_compress(model, plans))
    left = [leaf for leaf in floats if leaf not in chosen]
    return chosen, {leaf: _reason(model, leaf, plans.get(leaf), findings) for leaf in left}


def _reason(model: Model, leaf: int, plan: Plan | None, findings: Findings) -> str:
    """Why an array is left alone."""
    if plan is not None:
        return plan.spared or "left out by include or exclude"
    if model.leaves[leaf].ndim < 2:
        return "a vector, such as a bias or a norm"
    if leaf in findings.looked_up:
        return _EMBEDDING
    if leaf in findings.hidden:
        return "behind arithmetic, a branch or a shard_map"
    return "not the weight of a matmul or a convolution"


def operands_of(use: Use) -> Operands:
    if use.eqn.primitive.name == CONVOLUTION:
        return ConvolutionOperands(use)
    return MatmulOperands(use)


def _add_uses(plans: dict[int, Plan], model: Model, trace: Trace, uses: Iterable[Use]) -> None:
    program, roles = trace.program, trace.roles
    nodes = {node.place.address: node for node in roles.products}
    stacks = find_layers(program, roles, list(nodes.values()))
    met: set[Hashable] = set()
    described: set[tuple[int, Node]] = set()
    for use in filter(is_weighted, uses):
        node = nodes[use.address]
        matrices = list(operands_of(use).matrices())
        for leaf, keys in _matrices_met(use, matrices).items():
            example = next((matrix for matrix in matrices if matrix.leaf == leaf), matrices[0])
            summed, free = _axes(example, model.leaves[leaf].shape)
            plan = plans.setdefault(leaf, Plan(summed, free, is_kernel=node.op == CONVOLUTION))
            plan.has_other_readers |= plan.summed != summed
            plan.is_shared |= use.uncertain or not met.isdisjoint(keys)
            met |= keys
            if (leaf, node) in described:
                continue
            described.add((leaf, node))
            data = node.operands[1 - use.side]
            operation = describe(program, node, next(iter(stacks[node]), None))
            plan.operations += by_layer(replace(operation, paths=tuple(model.paths[leaf])))
            plan.inputs.add(views(data)[-1])
            plan.spared = plan.spared or _spared(roles, node, data)


def _matrices_met(use: Use, matrices: list[Matrix]) -> dict[int, set[Hashable]]:
    """For each parameter in a use, keys for the matrices of it that the use may read."""
    source = use.weight.source
    if source is not None:  # the data picks among matrices, so any of them may be met here
        corner = sum(int(term.flat[0]) for term in source.terms)
        return {leaf: {(leaf, corner)} for leaf in use.weight.leaves}
    leaves = {matrix.leaf for matrix in matrices}
    return {leaf: {matrix.key for matrix in matrices if matrix.leaf == leaf} for leaf in leaves}


def is_weighted(use: Use) -> bool:
    """Whether a product sums over the rows of a weight matrix, and has an input to learn from."""
    product = product_of(use.eqn)
    if isinstance(product, Ragged) and (use.side == 0 or product.sums_rows):
        return False
    has_entries = all(aval.size for aval in internal.compat.avals(use.eqn.invars[:2]))
    return use.weight.owner.ndim > 1 and product.sizes[2] > 1 and has_entries


def _axes(matrix: Matrix, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The axes of a parameter along which a matrix's columns run, and those of its rows."""

    def varying_axes(positions: np.ndarray) -> list[int]:
        indices = np.unravel_index(positions, shape)
        return [axis for axis, along_axis in enumerate(indices) if np.ptp(along_axis)]

    first_column, first_row = matrix.first
    summed = varying_axes(first_column) or [len(shape) - 1]
    return tuple(summed), tuple(axis for axis in varying_axes(first_row) if axis not in summed)


def _spared(roles: Roles, product: Node, data: Node) -> str | None:
    """What the weight of a product is, if it is left alone by default."""
    if roles.is_pick(product):
        return _EMBEDDING
    if roles.is_router(product, data):
        return "a router"
    return None


def _chosen(
    model: Model,
    plans: dict[int, Plan],
    include: Sequence[Selector] | None,
    exclude: Sequence[Selector],
) -> dict[int, Plan]:
    # A selector that matches only what is spared can mean nothing else.
    ordinary = [op for plan in plans.values() if not plan.spared for op in plan.operations]
    insisting = [x for x in include or () if not any(matches([x], op) for op in ordinary)]
    chosen = {}
    for leaf, plan in plans.items():
        name = model.name(leaf)
        if plan.spared:
            is_included = _is_selected(insisting, plan, name)
        else:
            is_included = include is None or _is_selected(include, plan, name)
        if is_included and not _is_selected(exclude, plan, name):
            chosen[leaf] = plan
    return chosen


def _is_selected(selectors: Sequence[Selector], plan: Plan, name: str) -> bool:
    """Whether `selectors` pick a product of a parameter. They may not pick only some layers."""
    verdicts = {matches(selectors, operation) for operation in plan.operations}
    of_layers = [x for x in selectors if chooses_layers(x)]
    of_arrays = [x for x in selectors if not chooses_layers(x)]
    if len(verdicts) > 1 and len({matches(of_arrays, op) for op in plan.operations}) == 1:
        raise ValueError(
            f"{', '.join(map(repr, of_layers))} chooses some layers of {name}, but an array is "
            "stored in one format. Choose the whole array, or split the stack first."
        )
    return any(verdicts)


def _nothing_to_compress(model: Model, plans: dict[int, Plan]) -> str:
    if not plans:
        return (
            "compress found no array of params that is the weight of a matmul or a convolution. "
            "forward must take its weights from its first argument, and not close over them. For "
            "other arrays, use jsa.quantize."
        )
    names = []
    for leaf, plan in list(plans.items())[:NAMES_IN_A_MESSAGE]:
        names.append(model.name(leaf))
        if plan.spared:
            names[-1] += f" ({plan.spared})"
    return (
        f"compress has nothing to compress. The weights of products are {', '.join(names)}. Name "
        "some of them in include, and not in exclude."
    )


def _warn_of_hidden(
    names: list[str], include: Sequence[Selector] | None, exclude: Sequence[Selector]
) -> None:
    def is_named(selectors: Sequence[Selector], name: str) -> bool:
        return any(isinstance(x, str) and internal.path_matches(x, name) for x in selectors)

    if include is not None:
        names = [name for name in names if is_named(include, name)]
    names = [name for name in names if not is_named(exclude, name)]
    if names:
        warnings.warn(
            f"compress leaves {', '.join(names[:NAMES_IN_A_MESSAGE])} as they are: they reach "
            "their products only through arithmetic, a branch or a shard_map. Pass the weights as "
            "they are multiplied, use jsa.quantize, or name them in exclude.",
            stacklevel=4,
        )


def siblings(plans: dict[int, Plan]) -> dict[int, set[int]]:
    """For each leaf, all that are linked to it by activations which they both read."""
    readers = defaultdict(set)
    for leaf, plan in plans.items():
        for node in plan.inputs:
            readers[node].add(leaf)
    groups = {leaf: {leaf} for leaf in plans}
    for leaves in readers.values():
        joined = set().union(*(groups[leaf] for leaf in leaves))
        groups |= dict.fromkeys(joined, joined)
    return groups
