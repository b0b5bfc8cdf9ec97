"""`scalify`: the boundary between a Python call and the interpreter."""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .._array import ScaledArray, is_scaled
from .._compat import avals
from .._config import inside_scalify, tracing, unrounded
from .._dtypes import is_float_array, is_narrow, widen
from .._interpreter.analysis import Analysis
from .._interpreter.interpreter import SOURCES, Interpreter
from .._jaxpr.dataflow import Graph, Node
from .._jaxpr.tracing import Traced, trace
from .._jaxpr.walk import primitives_in, rebind, walk
from .._jaxpr.widener import Widener
from .._probes import observing
from .._storage.construct import holding_exactly
from .._storage.derivatives import differentiable
from .._storage.narrowing import decode
from ..typing import AnyArray, Aval, Function, Operand, PyTree
from .containers import replaced_leaves
from .modules import keeping_updates
from .outputs import Outputs, Place, note_outcomes


def scalify(fun: Function) -> Function:
    """Make `fun` take ScaledArrays, and carry their scales through everything that it computes.

    `scalify(fun)` means what `fun` means. `fun` sees each ScaledArray as an ordinary array of its
    `dtype`, and every other argument as it is. Float results that depend on a ScaledArray come back
    as ScaledArrays. One that follows an argument entry by entry is state, and is stored as that
    argument was. Any other keeps its true values in one leaf, and so acts as an array.
    `fun` is traced at every call: wrap the result in `jax.jit` to compile it once.

    Args:
      fun: any function of pytrees that JAX can trace, or a callable module.

    Returns:
      A function with the same arguments and the same structure of results.

    Raises:
      TypeError: if `fun` is not callable.

    Examples:
      >>> x = jsa.quantize(jnp.array([1e6, 2e6]), jnp.float16)
      >>> y = jsa.scalify(lambda x: x * x)(x)
      >>> y.data.dtype, f"{y[1]:.1e}"
      (dtype('float32'), '4.0e+12')
    """
    if not callable(fun):
        raise TypeError(f"scalify takes a function, got {fun!r}. Call it as scalify(fun)(*args).")
    return keeping_updates(_scalified, fun)


def _scalified(fun: Function) -> Function:
    @functools.wraps(fun, updated=())
    def scalified(*args: PyTree, **kwargs: PyTree) -> PyTree:
        parts = [fun, *args, *kwargs.values()]
        flat = [jax.tree.flatten(part, is_leaf=is_scaled) for part in parts]
        scaled = [x for leaves, _ in flat for x in leaves if is_scaled(x)]

        def call(*arrays: jax.Array) -> PyTree:
            remaining = iter(arrays)
            new_parts = []
            for part, (leaves, tree) in zip(parts, flat, strict=True):
                # An argument without a ScaledArray is passed on as the same object.
                if any(map(is_scaled, leaves)):
                    new_leaves = [next(remaining) if is_scaled(x) else x for x in leaves]
                    part = jax.tree.unflatten(tree, new_leaves)
                new_parts.append(part)
            new_fun, *rest = new_parts
            new_kwargs = dict(zip(kwargs, rest[len(args) :], strict=True))
            return new_fun(*rest[: len(args)], **new_kwargs)

        if inside_scalify():
            return call(*(x.to_array() for x in scaled))
        call.__name__ = getattr(fun, "__name__", type(fun).__name__)
        with tracing(True):
            traced = trace(call, [_aval(x) for x in scaled], open_scaled=True)
        # Built anew, because the call may have used an argument up, as it does Equinox's State.
        arguments = [jax.tree.unflatten(tree, leaves) for leaves, tree in flat]
        return traced.results(_evaluate(traced, scaled, arguments, list(kwargs)))

    return scalified


def _aval(x: ScaledArray) -> Aval:
    if not isinstance(x._data, jax.Array) and not hasattr(x._data, "__array__"):
        raise TypeError(
            f"This ScaledArray holds {x._data!r} in place of an array. Use jsa.tree.map, not "
            "jax.tree.map."
        )
    return jax.typeof(x._data).update(dtype=x.dtype, weak_type=False)


def _evaluate(
    traced: Traced, scaled: list[ScaledArray], arguments: list[PyTree], keywords: list[str]
) -> list[AnyArray]:
    """The results of the traced call. Their derivative is that of the same program in float32."""
    if not scaled and SOURCES.isdisjoint(primitives_in(traced.jaxpr)):
        return walk(traced.jaxpr, [], rebind, traced.consts)
    program = _Program(traced, len(scaled))
    call = _Call(program, scaled, arguments, keywords)
    run = call.run_unrounded if unrounded.value else call.run_stored
    return differentiable(run, program.run_wide, *scaled, *program.tracers)


class _Program:
    """A traced function of all that an outer derivative can move.

    Its inputs are `count` ScaledArrays, and then the `tracers` that the function closes over. JAX
    keeps `run_wide` for as long as its jaxpr lives, so this class must hold none of the arguments.
    """

    def __init__(self, traced: Traced, count: int) -> None:
        self.traced = traced
        self._count = count
        self._positions = [i for i, x in enumerate(traced.consts) if _is_traced_array(x)]

    @property
    def tracers(self) -> list[jax.Array]:
        return [self.traced.consts[i] for i in self._positions]

    def split(self, inputs: Sequence[Operand]) -> tuple[Sequence[Operand], list[Operand]]:
        """The arguments and the constants of the jaxpr."""
        consts = list(self.traced.consts)
        for position, x in zip(self._positions, inputs[self._count :], strict=True):
            consts[position] = x
        return inputs[: self._count], consts

    def run_wide(self, *inputs: jax.Array) -> list[jax.Array]:
        """Run it on plain values, in at least float32."""
        if any(isinstance(x, jax.Ref) for x in self.traced.consts):
            raise TypeError(
                "A function that is given a Ref cannot be differentiated outside scalify: "
                "move grad inside."
            )
        args, consts = self.split(inputs)
        return walk(self.traced.jaxpr, args, Widener(quiet=True).apply, consts)


class _Call:
    """A program with its graph, and with what the arguments of one call say about its results."""

    def __init__(
        self,
        program: _Program,
        scaled: list[ScaledArray],
        arguments: list[PyTree],
        keywords: list[str],
    ) -> None:
        traced = program.traced
        self._program = program
        self._graph = Graph(traced.jaxpr, traced.consts)
        stored = dict(zip(self._graph.inputs, scaled, strict=True))
        self._plain = _plain_arguments(self._graph, arguments)
        self._places = _places(traced, arguments, stored)
        self._names: dict[Node, str | None] = {}
        if observing.value:
            paths = _paths_by_id(arguments, keywords)
            self._names = {node: paths.get(id(x)) for node, x in (stored | self._plain).items()}

    def run_stored(self, *inputs: Operand) -> list[AnyArray]:
        """Interpret the program, and store its results."""
        traced = self._program.traced
        args, consts = self._program.split(inputs)
        stored = dict(zip(self._graph.inputs, args, strict=True))
        arrays = stored | self._plain
        analysis = Analysis(self._graph, arrays)
        interpreter = Interpreter(analysis)
        values = [interpreter.entering(node, x) for node, x in stored.items()]
        results = interpreter.run(traced.jaxpr, values, consts)
        outcomes = Outputs(analysis, arrays).store(results, self._places)
        if observing.value:
            note_outcomes(traced, outcomes, self._names)
        return [outcome.array for outcome in outcomes]

    def run_unrounded(self, *inputs: Operand) -> list[AnyArray]:
        """Run the program in float32 and by no rule. Its results have their usual structure."""
        args, consts = self._program.split(inputs)
        values = [decode(x) for x in args]
        results = walk(self._program.traced.jaxpr, values, Widener().apply, consts)
        usual = jax.eval_shape(lambda: self.run_stored(*inputs))
        return [_in_place_of(like, y) for like, y in zip(usual, results, strict=True)]


def _in_place_of(like: AnyArray, y: Operand) -> AnyArray:
    if is_scaled(like):
        return holding_exactly(like, jnp.asarray(widen(y)))
    if is_narrow(like.dtype):
        return jnp.asarray(y).astype(like.dtype)
    return y


def _is_traced_array(x: object) -> bool:
    return isinstance(x, jax.core.Tracer) and not isinstance(x, jax.Ref)


def _places(
    traced: Traced, arguments: list[PyTree], stored: Mapping[Node, ScaledArray]
) -> list[Place]:
    """Where each result of the program stands among those that the function returns."""
    results = traced.all_leaves(avals(traced.jaxpr.outvars))
    replaced = replaced_leaves(arguments, traced.structure, results)
    nodes = {id(x): node for node, x in stored.items()}
    places = []
    for is_built, position in zip(traced.was_scaled, traced.positions, strict=True):
        x = replaced[position]
        places.append(Place(is_built, replaces_plain=is_float_array(x), replaces=nodes.get(id(x))))
    return places


def _plain_arguments(graph: Graph, arguments: list[PyTree]) -> dict[Node, AnyArray]:
    """The plain arrays of 32 bits or more among the arguments, by their nodes.

    The jaxpr closes over them.
    """

    def identity(x: AnyArray) -> int:
        # JAX wraps a NumPy array anew, around the same memory.
        if isinstance(x, jax.Array):
            return id(x)
        return np.asarray(x).ctypes.data

    leaves = jax.tree.leaves(arguments, is_leaf=is_scaled)
    given = {identity(x): x for x in leaves if is_float_array(x) and x.dtype.itemsize >= 4}
    found = {node: given.get(identity(node.value)) for node in graph.constants if node.is_float}
    return {node: x for node, x in found.items() if x is not None}


def _paths_by_id(parts: list[PyTree], keywords: list[str]) -> dict[int, str]:
    """The path of each array in the function and its arguments, by the array's `id`."""
    count = len(parts) - len(keywords) - 1
    roots = [
        "fun",
        *(f"args[{i}]" for i in range(count)),
        *(f"kwargs[{name!r}]" for name in keywords),
    ]
    return {
        id(x): root + jax.tree_util.keystr(path)
        for root, part in zip(roots, parts, strict=True)
        for path, x in jax.tree.leaves_with_path(part, is_leaf=is_scaled)
    }
