"""Rules for loops.

A carry is bfloat16 if its readers bear that, and else float32, so it keeps any range.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _blocks
from .._array import is_scaled
from .._blocks import Blocks
from .._dtypes import FLOAT32, wide_dtype
from .._interpreter.activations import activation, exact
from .._interpreter.borders import Closure, Twins
from .._interpreter.cache_analysis import crossing, in_format, overwritten
from .._interpreter.op import Op
from .._interpreter.value import Value, common_storage, is_compact, wide
from .._jaxpr import control
from .._jaxpr.control import split
from .._jaxpr.dataflow import CARRY
from .._jaxpr.walk import current_site, rebind, walk
from .._plugins.hooks import Rule
from ..typing import Aval, Function, Operand, PyTree
from .stacks import forwarded, held, sliced, stacker, step_output
from .tolerances import stops_on_tolerance


@dataclass(frozen=True)
class _Layout:
    """What is known of a tracked carry at every step."""

    storage: np.dtype
    blocks: Blocks
    masked: bool

    def tracking(self, values: jax.Array, dtype: np.dtype) -> Value:
        return Value(dtype, self.storage, unrounded=values, blocks=self.blocks, masked=self.masked)


def _layout(x: Operand, before: _Layout | None = None) -> _Layout | None:
    """A layout for `x` that also suits what `before` was made for."""
    if not isinstance(x, Value):
        return before
    if before is None:
        return _Layout(x.storage, x.blocks, x.masked)
    storage = common_storage([x.storage, before.storage])
    blocks = _blocks.common([x.blocks, before.blocks])
    return _Layout(storage, blocks, x.masked or before.masked)


class _Carry:
    """Stores and reads the carries of one loop."""

    def __init__(self, op: Op, init: Sequence[Operand]) -> None:
        interpreter = self._interpreter = op.interpreter
        self._init = init
        self._avals = op.out_avals[: len(init)]
        self._layouts = [_layout(x) for x in init]
        self._reading = self._layouts  # those of the trace under way
        self._is_exact = stops_on_tolerance(op)

        body = interpreter.bodies(op.eqn)[-1]
        carries = [node for node in body.inputs if node.op == CARRY and node.eqn is op.eqn]
        finals = [interpreter.node(var) for var in op.eqn.outvars[: len(carries)]]
        with interpreter.exactly(self._is_exact):
            self._narrow = [
                interpreter.bears_rounding(carry) and interpreter.bears_rounding(final)
                for carry, final in zip(carries, finals, strict=True)
            ]
            keeps_formats = not (interpreter.is_exact or current_site().backward)

        # A cache goes round in its own format.
        compact = []
        if keeps_formats:
            compact = [node for node, x in zip(carries, init, strict=True) if is_compact(x)]
        copied = overwritten(body.nodes, compact, body.outputs)
        self._caches = {i for i, node in enumerate(carries) if node in copied[i]}

    def settle(self, loop: Callable[[list[PyTree]], PyTree]) -> PyTree:
        """Run `loop` on the stored initial carry.

        It is traced again as long as its body finds other layouts.
        """
        while True:
            layouts = self._reading = self._layouts
            start = self._store_all(self._init, [getattr(x, "packed", None) for x in self._init])
            with self._interpreter.exactly(self._is_exact):
                jaxpr, shapes = jax.make_jaxpr(partial(loop, start), return_shape=True)()
            if self._layouts == layouts:
                return jax.tree.unflatten(jax.tree.structure(shapes), walk(jaxpr, [], rebind))

    def store(self, values: Sequence[Operand], before: list[PyTree]) -> list[PyTree]:
        """The carry after a step.

        If the step needs other layouts, this is `before`, and the trace is thrown away.
        """
        layouts = [_layout(x, old) for x, old in zip(values, self._layouts, strict=True)]
        is_settled = layouts == self._layouts
        self._layouts = layouts
        if is_settled:
            return self._store_all(values, before)
        return before

    def _store_all(self, values: Sequence[Operand], before: Sequence[PyTree]) -> list[PyTree]:
        return [self._store_one(i, x, before[i]) for i, x in enumerate(values)]

    def _store_one(self, index: int, x: Operand, before: PyTree) -> PyTree:
        layout = self._layouts[index]
        if layout is None:
            return x
        if index in self._caches and not layout.masked:
            return crossing(in_format(x, before))
        is_narrow = self._narrow[index] and layout.storage.itemsize < 4
        if is_narrow and wide_dtype(self._avals[index].dtype) == FLOAT32:
            return Twins.of(x)
        return jnp.asarray(wide(x))

    def read(self, carry: Sequence[PyTree]) -> list[Operand]:
        return list(map(_read, carry, self._reading, self._avals))


def _read(stored: PyTree, layout: _Layout | None, aval: Aval) -> Operand:
    if layout is None:
        return stored
    if is_scaled(stored):
        return Value.of(stored).but(dtype=aval.dtype)
    if isinstance(stored, Twins):
        return activation(layout.tracking(stored.read(), aval.dtype))
    return exact(layout.tracking(stored, aval.dtype))


def _fresh(fn: Function) -> Function:
    """`fn` under a new identity.

    JAX caches a body's trace by its identity and its types, and layouts can differ where types do
    not.
    """
    return lambda *args: fn(*args)


def _scan(op: Op, *operands: Operand) -> list[Operand]:
    consts, init, xs = control.scan_parts(op.eqn, operands)
    closed = Closure(op, consts)
    carry = _Carry(op, init)
    slices = [sliced(x) for x in xs]
    outputs = [op.interpreter.node(var) for var in op.eqn.outvars[len(init) :]]
    readers: list[Callable[[PyTree], PyTree]] = []

    def step(stored: list[PyTree], scanned: list[PyTree]) -> tuple[list[PyTree], list[PyTree]]:
        x = [read(row) for (_, read), row in zip(slices, scanned, strict=True)]
        results = op.interpreter.run(op.params["jaxpr"], [*closed(), *carry.read(stored), *x])
        new, ys = split(results, len(init))
        stored = carry.store(new, stored)
        rows = [step_output(op.interpreter, y, stack) for y, stack in zip(ys, outputs, strict=True)]
        known = [forwarded(row, x, xs) for row in rows]
        readers[:] = [reader or stacker(row) for reader, row in zip(known, rows, strict=True)]
        return stored, [None if reader else held(y) for reader, y in zip(known, rows, strict=True)]

    def loop(start: list[PyTree]) -> tuple[PyTree, PyTree]:
        return control.scan(op.eqn, _fresh(step), start, [x for x, _ in slices])

    final, stacks = carry.settle(loop)
    return [*carry.read(final), *(read(stack) for read, stack in zip(readers, stacks, strict=True))]


def _while(op: Op, *operands: Operand) -> list[Operand]:
    cond_consts, body_consts, init = control.while_parts(op.eqn, operands)
    in_cond, in_body = Closure(op, cond_consts), Closure(op, body_consts)
    carry = _Carry(op, init)
    is_batched = control.is_batched_loop(op.eqn)

    def running(stored: list[PyTree]) -> jax.Array:
        return op.interpreter.run(op.params["cond_jaxpr"], [*in_cond(), *carry.read(stored)])[0]

    def goes_on(stored: list[PyTree]) -> jax.Array:
        if is_batched:
            return running(stored).any()
        return running(stored)

    def step(stored: list[PyTree]) -> list[PyTree]:
        old = carry.read(stored)
        new = op.interpreter.run(op.params["body_jaxpr"], [*in_body(), *old])
        if is_batched:
            new = [_keep_running(running(stored), a, b) for a, b in zip(new, old, strict=True)]
        return carry.store(new, stored)

    def loop(start: list[PyTree]) -> list[PyTree]:
        return lax.while_loop(_fresh(goes_on), _fresh(step), start)

    return carry.read(carry.settle(loop))


def _keep_running(running: jax.Array, new: Operand, old: Operand) -> Operand:
    layout = _layout(new, _layout(old))
    if layout is None:
        return control.keep_running(running, jnp.asarray(new), old)
    chosen = control.keep_running(running, jnp.asarray(wide(new)), wide(old))
    return layout.tracking(chosen, old.dtype)


_DESCRIPTION = "stays a loop; a carry is bfloat16 if its readers bear that, and else float32"
RULES = {
    "scan": Rule(_scan, _DESCRIPTION, takes_levels=True),
    "while": Rule(_while, _DESCRIPTION, takes_levels=True),
}
