"""Running a jaxpr one equation at a time, with calls, branches and loops followed in Python.

Each step is compiled once for its shapes, so layers that repeat cost nothing more, and only live
arrays are held.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var
from jax.sharding import AbstractMesh
from jax.typing import ArrayLike

from jax_scalify.internal import (
    FLOAT32,
    Widener,
    compat,
    control,
    is_float,
    is_narrow,
    kinds,
    probes,
    rebind,
    walk,
    widen,
)
from jax_scalify.typing import AnyJaxpr, Function, Mesh, Operand

from .observation import Notes
from .tape import Step

ListFunction = Callable[..., list[Operand]]

_CALLS = frozenset({"jit", "remat2", "custom_jvp_call", "custom_vjp_call", *compat.PLAIN_CALLS})
# Each step runs in a shard_map that does not track which values vary, and these primitives would
# insist on it.
_UNTYPED: dict[str, ListFunction] = {
    "pvary": lambda _, *xs: list(xs),
    "psum_invariant": lambda params, *xs: list(lax.psum(xs, params["axes"])),
}
_TAKE_ANY_DTYPE = kinds.MOVES | {"convert_element_type"}


@dataclass(eq=False)
class Slot:
    """An array of the running program."""

    value: Operand
    reference: Operand = None
    """Its value if nothing had been rounded below float32, or None where that is the same."""
    notes: Notes = frozenset()
    """What the observer said of it, or of the arrays that it was copied from."""
    step: Step | None = None
    """How its reference was computed, if a tape is kept."""

    def taped(self) -> Step:
        """Its step on the tape. An array that has none yet counts as given."""
        if self.step is None:
            self.step = Step.given(self.best())
        return self.step

    def best(self) -> Operand:
        """Its reference if it has one, and else its value in its own dtype."""
        if self.reference is None:
            return self.value
        return self.reference

    def exact(self) -> jax.Array:
        """Its value in the float32 run."""
        if self.reference is None:
            return widen(self.value)
        return self.reference


@dataclass(frozen=True)
class _Shards:
    """The `shard_map` that the running equations stand in."""

    mesh: Mesh
    axis_names: frozenset[str]
    outer_mesh: AbstractMesh

    def map(
        self, fn: Function, in_specs: jax.P | None = None, out_specs: jax.P | None = None
    ) -> Function:
        """`fn` on each shard. Without specs, the shards are stacked along a leading axis."""
        stacked = jax.P(tuple(name for name in self.mesh.axis_names if name in self.axis_names))
        if in_specs is None:
            in_specs = stacked
        if out_specs is None:
            out_specs = stacked
        mapped = jax.shard_map(
            fn,
            mesh=self.mesh,
            axis_names=self.axis_names,
            in_specs=in_specs,
            out_specs=out_specs,
            check_vma=False,
        )
        return jax.jit(mapped)


def notes_of(operands: Sequence[Operand]) -> Notes:
    """The notes of all the operands that are Slots."""
    return frozenset(note for x in operands if isinstance(x, Slot) for note in x.notes)


def _has_reference(x: Operand) -> bool:
    return isinstance(x, Slot) and x.reference is not None


def _without_reference(x: Operand) -> Operand:
    if isinstance(x, Slot):
        return Slot(x.value, None, x.notes)
    return x


def _as_integers(x: Operand) -> Operand:
    """Drop the reference of quantized integers: it is a float, which their arithmetic refuses."""
    if _has_reference(x) and is_float(x.reference.dtype) and not is_float(x.value.dtype):
        return _without_reference(x)
    return x


class Unrounded(Widener):
    """Evaluates in float32 what was traced narrower, and skips the casts."""

    def apply(self, eqn: JaxprEqn, operands: list[Operand], **changes: object) -> list[Operand]:
        name = eqn.primitive.name
        # `stop_gradient` is skipped because an error passes through it, unlike a gradient.
        if name in ("reduce_precision", "stop_gradient"):
            return [widen(operands[0])]
        if name == "convert_element_type" and is_narrow(eqn.params["new_dtype"]):
            return [lax.convert_element_type(operands[0], FLOAT32)]
        return super().apply(eqn, operands, **changes)


def unrounded(eqn: JaxprEqn) -> ListFunction:
    """`eqn` as a function of its operands that rounds nothing below float32."""
    return lambda *operands: Unrounded().apply(eqn, list(operands))


def rounds(eqn: JaxprEqn) -> bool:
    """Whether `eqn` gives a result of less precision than float32."""
    narrow = any(is_narrow(getattr(var.aval, "dtype", FLOAT32)) for var in eqn.outvars)
    return narrow or eqn.primitive.name == "reduce_precision"


def _has_effect(eqn: JaxprEqn) -> bool:
    """Whether running `eqn` twice could be noticed.

    A collective's effect only records the axis that it uses.
    """
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def _are_arrays(variables: Sequence[Var | Literal]) -> bool:
    """Whether none of the variables is a Ref, a token or the like."""
    return all(isinstance(var.aval, jax.core.ShapedArray) for var in variables)


class Stepper:
    """Runs a jaxpr on Slots, and reports each equation that has no body to follow.

    Branches and loops follow the values, not the references. Under `shard_map` a Slot holds all
    the shards, stacked.

    Attributes:
      compare: whether every Slot also gets its reference, and its step on the tape.
      iteration: the pass through each enclosing loop, outermost first.
    """

    def __init__(
        self,
        on_step: Callable[["Stepper", JaxprEqn, list[Operand], list[Slot]], None],
        compare: bool,
    ) -> None:
        self.compare = compare
        self.iteration: tuple[int, ...] = ()
        self._on_step = on_step
        self._expansions: dict[int, AnyJaxpr] = {}
        self._shards: _Shards | None = None

    def run(
        self, jaxpr: AnyJaxpr, args: Sequence[Operand], consts: Sequence[Operand] | None = None
    ) -> list[Operand]:
        """The results of `jaxpr`. They and its arguments are Slots or constants."""
        return walk(jaxpr, args, self._apply, consts)

    def on_values(self, fn: ListFunction, operands: Sequence[Operand]) -> list[Operand]:
        """`fn` of the operands as the program itself computed them."""
        arrays = [x.value if isinstance(x, Slot) else x for x in operands]
        return self._placed(fn, operands)(*arrays)

    def on_references(self, fn: ListFunction, operands: Sequence[Operand]) -> list[Operand]:
        """`fn` of the operands as they are in the float32 run."""
        arrays = [x.exact() if isinstance(x, Slot) else widen(x) for x in operands]
        return self._placed(fn, operands)(*arrays)

    def derive(
        self,
        fn: ListFunction,
        operands: Sequence[Operand],
        exact: ListFunction | None = None,
        *,
        is_part: bool = False,
        repeatable: bool = True,
    ) -> list[Slot]:
        """New Slots for the results of `fn`, whose references `exact` gives (by default `fn` too).

        For the tape, `is_part` says that `fn` only moves entries, and `repeatable` that it may run
        again.
        """
        notes = self._inherited_notes(operands)
        results = [Slot(y, notes=notes) for y in self.on_values(fn, operands)]
        if not self.compare:
            return results
        if exact is not None or any(_has_reference(x) for x in operands):
            fn = exact or fn
            for y, reference in zip(results, self.on_references(fn, operands), strict=True):
                y.reference = reference
        if repeatable:
            self._tape(fn, operands, results, is_part)
        return results

    def set_reference(self, y: Slot, fn: ListFunction, operands: Sequence[Operand]) -> None:
        """Make `y` the one result of `fn` in the float32 run, and leave its value alone."""
        (y.reference,) = self.on_references(fn, operands)
        self._tape(fn, operands, [y], is_part=False)

    def shape(self, x: Slot) -> tuple[int, ...]:
        """The shape that the running equation sees: under `shard_map`, that of one shard."""
        shape = getattr(x.value, "shape", ())
        if self._shards is None:
            return shape
        return shape[1:]

    def slot(self, x: Operand) -> Slot:
        """`x` as a Slot, if it is a constant."""
        if isinstance(x, Slot):
            return x
        return self.derive(lambda x: [jnp.asarray(x)], [x])[0]

    def _inherited_notes(self, operands: Sequence[Operand]) -> Notes:
        # A scalar beside an array is its scale, whose notes do not concern the result.
        arrays = [x for x in operands if isinstance(x, Slot) and self.shape(x)]
        return notes_of(arrays or operands)

    def _placed(self, fn: ListFunction, operands: Sequence[Operand]) -> ListFunction:
        """`fn` as a function of the operands' arrays. Under `shard_map` it runs on each shard."""
        shards = self._shards
        if shards is None:
            return fn
        stacked = [i for i, x in enumerate(operands) if isinstance(x, Slot)]

        def on_shards(*given: Operand) -> list[Operand]:
            def on_shard(arrays: dict[int, jax.Array]) -> list[jax.Array]:
                own = list(given)
                for i, array in arrays.items():
                    own[i] = array[0]
                return [jnp.asarray(y)[None] for y in fn(*own)]

            return shards.map(on_shard)({i: given[i] for i in stacked})

        return on_shards

    def _tape(
        self, fn: ListFunction, operands: Sequence[Operand], results: list[Slot], is_part: bool
    ) -> None:
        """Record that `fn` gives the results in the float32 run."""
        steps = [x.taped() if isinstance(x, Slot) else Step.given(x) for x in operands]
        placed = self._placed(fn, operands)
        mesh = jax.sharding.get_abstract_mesh()
        is_widened = any(_has_reference(y) for y in results)

        def again(*arrays: Operand) -> list[Operand]:
            with jax.sharding.use_abstract_mesh(mesh):
                if is_widened:
                    arrays = tuple(widen(x) for x in arrays)
                return placed(*arrays)

        for index, y in enumerate(results):
            y.step = Step.of(jnp.asarray(y.best()), again, steps, index, is_part)

    def _apply(self, eqn: JaxprEqn, operands: list[Operand]) -> list[Operand]:
        if self._shards is None:
            return self._follow(eqn, operands)
        # The equation's context says that it stands inside shard_map, but each step enters one of
        # its own.
        with jax.sharding.use_abstract_mesh(self._shards.outer_mesh):
            return self._follow(eqn, operands)

    def _follow(self, eqn: JaxprEqn, operands: list[Operand]) -> list[Operand]:
        """Run the body of `eqn` if it has one that can be followed, and else `eqn` as one step."""
        name = eqn.primitive.name
        if name in _CALLS:
            return self.run(control.called_jaxpr(eqn), operands)
        if name == "call_hi_primitive":
            if id(eqn) not in self._expansions:
                self._expansions[id(eqn)] = compat.expansion(eqn)
            return self.run(self._expansions[id(eqn)], operands)
        if name == "scan" and eqn.params["length"] and _are_arrays(eqn.outvars):
            return self._scan(eqn, operands)
        if name == "while":
            return self._while(eqn, operands)
        if name == "cond":
            return self._cond(eqn, operands)
        if name == "shard_map" and self._shards is None:
            return self._shard_map(eqn, operands)
        return self._step(eqn, operands)

    def _step(self, eqn: JaxprEqn, operands: list[Operand]) -> list[Operand]:
        name = eqn.primitive.name
        if eqn.primitive is probes.probe_p:
            results = []
        elif self._shards is not None and name in _UNTYPED:
            results = self.derive(partial(_UNTYPED[name], eqn.params), operands)
        elif _has_effect(eqn) or not _are_arrays([*eqn.invars, *eqn.outvars]):
            results = self._run_once(eqn, operands)
        else:
            if name not in _TAKE_ANY_DTYPE:
                operands = [_as_integers(x) for x in operands]
            exact = None
            if rounds(eqn) or any(_has_reference(x) for x in operands):
                exact = unrounded(eqn)
            is_part = name in kinds.MOVES
            results = self.derive(lambda *xs: rebind(eqn, xs), operands, exact, is_part=is_part)
        self._on_step(self, eqn, operands, results)
        return results

    def _run_once(self, eqn: JaxprEqn, operands: list[Operand]) -> list[Slot]:
        """An effect must happen once, so the float32 run starts afresh from its results."""
        once = [_without_reference(x) for x in operands]
        results = self.derive(lambda *xs: rebind(eqn, xs), once, repeatable=False)
        notes = notes_of(operands)
        for x in operands:
            if isinstance(x, Slot) and isinstance(x.value, jax.Ref):
                x.notes = notes
        return results

    def _choice(self, x: Operand) -> np.ndarray | None:
        """A predicate or an index, or None if the shards disagree on it."""
        value = np.asarray(self.slot(x).value)
        if self._shards is None:
            return value
        if (value == value[0]).all():
            return value[0]
        return None

    def _pass(self, count: int, jaxpr: AnyJaxpr, args: Sequence[Operand]) -> list[Operand]:
        """Run pass number `count` through a loop."""
        self.iteration += (count,)
        results = self.run(jaxpr, args)
        self.iteration = self.iteration[:-1]
        return results

    def _cond(self, eqn: JaxprEqn, operands: list[Operand]) -> list[Operand]:
        index = self._choice(operands[0])
        if index is None:
            return self._step(eqn, operands)
        return self.run(eqn.params["branches"][int(index)], operands[1:])

    def _scan(self, eqn: JaxprEqn, operands: list[Operand]) -> list[Operand]:
        consts, carry, xs = control.scan_parts(eqn, operands)
        order = range(eqn.params["length"])
        if eqn.params["reverse"]:
            order = order[::-1]
        rows = {}
        for i in order:
            sliced = [self.derive(partial(_row, i), [x], is_part=True)[0] for x in xs]
            results = self._pass(i, eqn.params["jaxpr"], [*consts, *carry, *sliced])
            carry, rows[i] = control.split(results, len(carry))
        columns = zip(*(rows[i] for i in sorted(rows)), strict=True)
        stacked = [self.derive(lambda *ys: [jnp.stack(ys)], column)[0] for column in columns]
        return [*carry, *stacked]

    def _while(self, eqn: JaxprEqn, operands: list[Operand]) -> list[Operand]:
        cond_consts, body_consts, carry = control.split(
            operands, eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
        )
        count = 0
        while True:
            (predicate,) = self._pass(count, eqn.params["cond_jaxpr"], [*cond_consts, *carry])
            running = self._choice(predicate)
            if running is None:
                return self._step(eqn, [*cond_consts, *body_consts, *carry])
            if not running.any():
                return carry
            new = self._pass(count, eqn.params["body_jaxpr"], [*body_consts, *carry])
            if not running.all():  # Under `vmap`, some elements have finished.
                pairs = zip(new, carry, strict=True)
                new = [self.derive(partial(_keep, running), pair)[0] for pair in pairs]
            carry = new
            count += 1

    def _shard_map(self, eqn: JaxprEqn, operands: list[Operand]) -> list[Operand]:
        options = compat.shard_map_options(eqn.params)
        shards = _Shards(options["mesh"], options["axis_names"], jax.sharding.get_abstract_mesh())
        enter = [shards.map(lambda x: [x[None]], in_specs=spec) for spec in options["in_specs"]]
        leave = [shards.map(lambda y: [y[0]], out_specs=spec) for spec in options["out_specs"]]

        args = [self.derive(fn, [x])[0] for fn, x in zip(enter, operands, strict=True)]
        self._shards = shards
        results = [self.slot(y) for y in self.run(eqn.params["jaxpr"], args)]
        self._shards = None
        return [self.derive(fn, [y])[0] for fn, y in zip(leave, results, strict=True)]


def _row(index: int, x: jax.Array) -> list[jax.Array]:
    # A dynamic index lets all rows share one compilation.
    row = lax.dynamic_index_in_dim(x, np.int32(index), keepdims=False, allow_negative_indices=False)
    return [row]


def _keep(running: np.ndarray, new: ArrayLike, old: ArrayLike) -> list[jax.Array]:
    return [control.keep_running(jnp.asarray(running), jnp.asarray(new), jnp.asarray(old))]
