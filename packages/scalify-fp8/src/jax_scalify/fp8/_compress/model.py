"""The user's function and parameters, traced once for each shape of batch."""

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jax_scalify import ScaledArray, internal
from jax_scalify.fp8._compress.run import Run, Steps
from jax_scalify.fp8._compress.views import Unknown, View
from jax_scalify.fp8._program.batches import is_array
from jax_scalify.fp8._program.roles import Roles
from jax_scalify.internal import is_scaled
from jax_scalify.ops.internal import Address, Program, path_name
from jax_scalify.typing import Function, Leaf, Operand, PyTree, TreeDef


@dataclass(frozen=True, eq=False)
class Trace:
    """The call for one shape of batch. `sides` says which operand of each product is its weight."""

    program: Program
    roles: Roles
    sides: dict[Address, int]


class Model:
    """A function and its parameters, whose arrays are known by their numbers.

    Attributes:
        leaves: The values of those arrays. One that stands in several places counts once.
        paths: The places of each.
    """

    def __init__(self, forward: Function, params: PyTree) -> None:
        self._forward = forward
        self._params = params
        # Holding the original leaves keeps their ids from being used again.
        self._originals = jax.tree.leaves_with_path(params, is_leaf=is_scaled)
        self._numbers_by_id: dict[int, int] = {}
        # A list, since the leaves of a batch that are not arrays need not be hashable.
        self._traces: list[tuple[tuple[TreeDef, list[Leaf]], Trace]] = []
        self.leaves: list[jax.Array] = []
        self.paths: list[list[str]] = []
        for path, x in self._originals:
            if not is_array(x):
                continue
            if id(x) not in self._numbers_by_id:
                self._numbers_by_id[id(x)] = len(self.leaves)
                self.leaves.append(x.to_array() if is_scaled(x) else jnp.asarray(x))
                self.paths.append([])
            self.paths[self._numbers_by_id[id(x)]].append(path_name(path))

    def name(self, leaf: int) -> str:
        return self.paths[leaf][0] or "params"

    def with_leaves(self, new: Mapping[int, jax.Array | ScaledArray]) -> PyTree:
        """The parameters with some arrays replaced.

        NNX variables and modules that are shared stay shared.
        """
        nnx = sys.modules.get("flax.nnx")
        copies: dict[int, PyTree] = {}
        leaves = (new.get(self._numbers_by_id.get(id(x), -1), x) for _, x in self._originals)

        def build(node: PyTree) -> PyTree:
            children, structure = jax.tree.flatten(
                node, is_leaf=lambda x: x is not node or is_scaled(x)
            )
            if len(children) == 1 and children[0] is node:
                return next(leaves)
            copy = jax.tree.unflatten(structure, [build(child) for child in children])
            if nnx is not None and isinstance(node, nnx.Variable | nnx.Module):
                return copies.setdefault(id(node), copy)
            return copy

        return build(self._params)

    def trace(self, batch: PyTree) -> Trace:
        """The trace for batches with the structure and the types of `batch`."""
        parts, structure = jax.tree.flatten(batch)
        key = structure, [jax.typeof(x) if is_array(x) else x for x in parts]
        for known, trace in self._traces:
            if known == key:
                return trace
        trace = self._new_trace(parts, structure)
        self._traces.append((key, trace))
        return trace

    def _new_trace(self, parts: list[Leaf], structure: TreeDef) -> Trace:
        data = {i: x for i, x in enumerate(parts) if is_array(x)}

        def call(*arrays: jax.Array) -> list[Leaf]:
            weights, traced_data = internal.control.split(arrays, len(self.leaves))
            replaced = dict(zip(data, traced_data, strict=True))
            batch = jax.tree.unflatten(structure, [replaced.get(i, x) for i, x in enumerate(parts)])
            return jax.tree.leaves(self._forward(self.with_leaves(dict(enumerate(weights))), batch))

        arguments = [*self.leaves, *data.values()]
        paths = [places[0] for places in self.paths]
        program = Program(internal.trace(call, arguments), arguments, paths, {}, {})
        roles = Roles(program)
        sides = {node.place.address: roles.likelier_side(node) for node in roles.products}
        return Trace(program, roles, sides)

    def steps(self, run: Run, batch: PyTree, followed: Collection[int]) -> Steps:
        """The run of one batch, which pauses at the products of the `followed` leaves."""
        traced = self.trace(batch).program.traced
        has_data = run.leaves is not None

        def unfollowed(x: jax.Array) -> Operand:
            if not has_data and jnp.issubdtype(x.dtype, jnp.floating):
                return Unknown(frozenset())
            return x

        consts = [unfollowed(x) if np.ndim(x) else x for x in traced.consts]
        weights = []
        for leaf, x in enumerate(self.leaves):
            weights.append(View.of(leaf, x.shape) if leaf in followed else unfollowed(x))
        data = [x for x in jax.tree.leaves(batch) if is_array(x)]
        if not has_data:
            data = [Unknown(None)] * len(data)
        return run.steps(traced.jaxpr, [*weights, *data], consts=consts)
