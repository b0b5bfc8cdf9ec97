"""A call, traced once: its graph, the names of its arrays, and a way to make it with edits."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_scalify import internal, scalify
from jax_scalify.internal import dataflow
from jax_scalify.typing import Function, Leaf, Operand, PyTree

from .edits import Edits, Node, apply_edits, graph_of
from .keras_names import keras_names

# What leaves a weight the same weight.
_VIEWS = (internal.kinds.MOVES - {"gather"}) | {"convert_element_type"}
# A carry counts as its first value.
_CROSSINGS = dataflow.CROSSINGS - {dataflow.CHOICE}


class Program:
    """A traced call.

    Args:
        traced: The trace.
        arguments: The values of its inputs.
        argument_paths: The paths of its first inputs in the pytrees that they come from.
        paths_by_id: The paths of the arrays that it may close over, by their ids.
        names_by_id: The names that a framework has for some of its arrays, by their ids.
    """

    def __init__(
        self,
        traced: internal.Traced,
        arguments: Sequence[Operand],
        argument_paths: Sequence[str],
        paths_by_id: Mapping[int, str],
        names_by_id: Mapping[int, str],
    ) -> None:
        self.traced = traced
        self.graph = graph_of(traced.jaxpr, traced.consts)
        self._arguments = arguments
        self._argument_paths = argument_paths
        self._paths_by_id = paths_by_id
        self._names_by_id = names_by_id
        self._values = {node: node.value for node in self.graph.constants}
        self._values.update(zip(self.graph.inputs, arguments, strict=True))
        self._paths = {node: paths_by_id.get(id(x), "") for node, x in self._values.items()}
        self._paths.update(zip(self.graph.inputs, argument_paths, strict=False))

    @staticmethod
    def of_call(
        fun: Function, args: tuple, kwargs: dict[str, PyTree], trace_numpy: bool = False
    ) -> Program:
        """Trace `fun(*args, **kwargs)`, which calls `fun` once.

        The trace closes over the arguments, so `fun` sees the objects that it was given. With
        `trace_numpy`, NumPy's float arrays are inputs instead, or NumPy itself would multiply them.
        """
        # The paths come first, because an Equinox state cannot be flattened once it has been used.
        own = _leaves_with_paths(fun)
        positional = _leaves_with_paths(*args)
        keywords = _leaves_with_paths(kwargs)
        # An NNX variable comes as a keyword and in its module, which has the better name for it.
        by_id = {id(x): path for path, x in [*own, *keywords, *positional]}
        paths = [path for path, _ in [*own, *positional]] + [by_id[id(x)] for _, x in keywords]

        leaves, structure = jax.tree.flatten((fun, args, kwargs))
        inputs = {i: x for i, x in enumerate(leaves) if trace_numpy and is_numpy_float(x)}

        def call(*tracers: jax.Array) -> PyTree:
            if not inputs:
                return fun(*args, **kwargs)
            replaced = dict(zip(inputs, tracers, strict=True))
            new_leaves = [replaced.get(i, x) for i, x in enumerate(leaves)]
            new_fun, new_args, new_kwargs = jax.tree.unflatten(structure, new_leaves)
            return new_fun(*new_args, **new_kwargs)

        arguments = list(inputs.values())
        names = keras_names(fun, (args, kwargs))
        traced = internal.trace(call, arguments)
        return Program(traced, arguments, [paths[i] for i in inputs], by_id, names)

    def run(self, edits: Edits) -> PyTree:
        """Make the call with `edits`, in one walk."""
        return self._run_on(edits, self._arguments)

    def edited(self, edits: Edits) -> Program:
        """The program that makes this call with `edits`. It traces the walk, not the function."""
        traced = internal.trace(lambda *args: self._run_on(edits, args), list(self._arguments))
        return Program(
            traced, self._arguments, self._argument_paths, self._paths_by_id, self._names_by_id
        )

    def _run_on(self, edits: Edits, args: Sequence[Operand]) -> PyTree:
        return self.traced.results(apply_edits(self.graph, edits, args, self.traced.consts))

    @property
    def nodes(self) -> list[Node]:
        """Every value that the call computes, in its order. A loop's body appears once."""
        return self.graph.nodes

    @property
    def inputs(self) -> list[Node]:
        """The arrays that the call reads, at any depth, since a jitted function has its own."""
        return [node for node in self.nodes if node.op in (dataflow.INPUT, dataflow.CONSTANT)]

    def inputs_among(self, arrays: Iterable[object]) -> list[Node]:
        """The nodes of those `arrays` that the call reads."""
        ids = {id(x) for x in arrays}
        return [node for node, x in self._values.items() if id(x) in ids]

    def input_behind(self, node: Node) -> Node | None:
        """The argument or constant that `node` is a view of, if there is one."""
        source = views(node)[-1]
        if source in self._values:
            return source
        return None

    def value(self, node: Node) -> Operand:
        """The array that a result of `input_behind` stands for."""
        return self._values[node]

    def path(self, node: Node) -> str:
        """Where in its argument the array lies that `node` is a view of, or else ""."""
        return self._paths.get(views(node)[-1], "")

    def name(self, node: Node) -> str:
        """What the user calls that array. Histories and calibrations are stored by `path`."""
        source = self.input_behind(node)
        if source is None:
            return ""
        return self._names_by_id.get(id(self._values[source])) or self._paths[source]


def views(node: Node) -> list[Node]:
    """`node`, the array that it is a view of, and so on."""
    chain = [uncrossed(node)]
    while chain[-1].op in _VIEWS:
        chain.append(uncrossed(chain[-1].operands[0]))
    return chain


def uncrossed(node: Node) -> Node:
    """`node` on the other side of the loops and shards that it was only handed into or out of."""
    while node.op in _CROSSINGS:
        node = node.operands[0]
    return node


def is_numpy_float(x: object) -> bool:
    return isinstance(x, np.ndarray) and bool(jnp.issubdtype(x.dtype, jnp.floating))


def path_name(path: jax.tree_util.KeyPath) -> str:
    """A pytree path as selectors spell it, such as "blocks/0/weight"."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _leaves_with_paths(*trees: PyTree) -> list[tuple[str, Leaf]]:
    return [(path_name(path), x) for tree in trees for path, x in jax.tree.leaves_with_path(tree)]


def call_as_program(
    run: Callable[[Program], PyTree],
    fun: Function,
    args: tuple,
    kwargs: dict[str, PyTree],
    trace_numpy: bool = False,
) -> PyTree:
    """Trace a call and let `run` make it. Updates to Flax modules are written back to them."""

    def transform(fun: Function) -> Function:
        return lambda *args, **kwargs: run(Program.of_call(fun, args, kwargs, trace_numpy))

    return internal.keeping_updates(transform, fun)(*args, **kwargs)


def holds_scaled_arrays(tree: PyTree) -> bool:
    leaves = jax.tree.leaves(tree, is_leaf=internal.is_scaled)
    return any(internal.is_scaled(x) for x in leaves)


def on_plain_arrays(call: Function, *parts: PyTree) -> PyTree:
    """`call(*parts)`, under `scalify` if there are ScaledArrays among them."""
    if holds_scaled_arrays(parts):
        return scalify(call)(*parts)
    return call(*parts)
