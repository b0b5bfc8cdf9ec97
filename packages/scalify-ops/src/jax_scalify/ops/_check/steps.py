"""The user's step, compiled in two ways: with a GPU's roundings, and with none."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jax_scalify import internal
from jax_scalify.internal import Rewriter, compat, is_narrow, widen
from jax_scalify.typing import Function, Leaf, Operand, PyTree

from .._observe.stepping import Unrounded
from .._program.switches import Switches, switchboard
from .arrays import Widened, float_arrays, is_widened

Step = Callable[[PyTree, PyTree], tuple[PyTree, tuple[PyTree, ...]]]
"""From a state and a batch to the next state and the other results."""

_ROUND_THROUGH = "round_through"  # of `cast_on_backward` and its like
_ROUNDINGS = internal.kinds.CASTS | {_ROUND_THROUGH}


def narrow_step(step: Function, switches: Switches | None = None) -> Step:
    """`step` as a GPU would run it. With `switches`, they choose which products are narrow."""

    def run(state: PyTree, batch: PyTree) -> PyTree:
        with internal.rounding_as_gpu(True), switchboard(switches):
            return _parts(step(state, batch), state)

    return compiled(run)


def unrounded_step(step: Function) -> Step:
    """`step` in float32 throughout, for a state from `in_float32`."""

    def run(state: PyTree, batch: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten((state, batch), is_leaf=is_widened)
        arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array | Widened)}

        def call(*tracers: jax.Array) -> PyTree:
            replaced = dict(zip(arrays, tracers, strict=True))
            given = [replaced.get(i, x) for i, x in enumerate(leaves)]
            state, batch = jax.tree.unflatten(structure, given)
            return _parts(step(state, batch), state)

        with internal.unrounded(True), jax.default_matmul_precision("highest"):
            traced = internal.trace(call, [_type_seen(x) for x in arrays.values()])
        values = [x.values if isinstance(x, Widened) else x for x in arrays.values()]
        results = internal.walk(traced.jaxpr, values, _Unrounded().apply, traced.consts)
        pairs = zip(results, compat.avals(traced.jaxpr.outvars), strict=True)
        return traced.results([_as_seen(y, aval.dtype) for y, aval in pairs])

    return compiled(run)


def _type_seen(x: Any) -> Any:
    if is_widened(x):
        return jax.typeof(x.values).update(dtype=x.dtype)
    return jax.typeof(x)


def _as_seen(y: Operand, dtype: np.dtype) -> Any:
    if is_narrow(dtype):
        return Widened(jnp.asarray(widen(y)), np.dtype(dtype))
    return y


class _Unrounded(Unrounded):
    """Also enters the calls and loops that round inside, and take and give only float32."""

    def apply(self, eqn: JaxprEqn, operands: list[Operand], **changes: object) -> list[Operand]:
        if eqn.primitive.name == _ROUND_THROUGH:
            return [widen(operands[0])]
        if eqn.primitive.name in self._METHODS and internal.reaches(eqn, _ROUNDINGS):
            return Rewriter.apply(self, eqn, [widen(x) for x in operands])
        return super().apply(eqn, operands, **changes)


def _parts(result: PyTree, state: PyTree) -> tuple[PyTree, tuple[PyTree, ...]]:
    """What the step returned, as its next state and the rest."""
    shapes = {name: x.shape for name, x in float_arrays(state).items()}

    def is_next_state(tree: PyTree) -> bool:
        arrays = float_arrays(tree)
        return all(name in arrays and arrays[name].shape == shapes[name] for name in shapes)

    if isinstance(result, tuple | list) and result and is_next_state(result[0]):
        return result[0], tuple(result[1:])
    if shapes and is_next_state(result):
        return result, ()
    raise TypeError(
        "check takes a step(state, batch) that returns (state, ...), with the next state first and "
        "in the structure of the last. For a model without a state that changes, write "
        "lambda params, x: (params, model(params, x))."
    )


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    """A leaf that is no array, such as a function in an Equinox module."""

    value: Any


def _wrapped(tree: PyTree) -> PyTree:
    def leaf(x: Leaf) -> Leaf:
        if isinstance(x, jax.Array | np.ndarray | np.generic):
            return x
        return _Static(x)

    return jax.tree.map(leaf, tree)


def _unwrapped(tree: PyTree) -> PyTree:
    def is_static(x: Leaf) -> bool:
        return isinstance(x, _Static)

    return jax.tree.map(lambda x: x.value if is_static(x) else x, tree, is_leaf=is_static)


def compiled(fun: Function) -> Function:
    """`fun` under a `jit` that takes any leaves. A `jit` inside it can donate nothing."""
    jitted = jax.jit(lambda args: _wrapped(fun(*_unwrapped(args))))
    return lambda *args: _unwrapped(jitted(_wrapped(args)))
