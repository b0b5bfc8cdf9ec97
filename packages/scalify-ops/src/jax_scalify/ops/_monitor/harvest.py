"""Running a program so that the readings of its gauges come out of its loops, calls and shards."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, NoReturn

import jax
from jax import lax
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from jax_scalify import internal
from jax_scalify.internal import compat, control, gauges, kinds, probes
from jax_scalify.typing import AnyJaxpr, Operand

from .._program.edits import CUSTOM_DERIVATIVES


class Argument(NamedTuple):
    """An array that the step was given. Two may have the same path, each in its own argument."""

    position: int
    path: str


class Gauge(NamedTuple):
    """Where a gauge stands, and what it measures."""

    kind: str
    labels: tuple[tuple[str, str | int | None], ...]
    scope: tuple[str, ...]
    source: str
    replaces: Argument | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Reading:
    """The values of one gauge, with a leading axis for each loop around it, outermost first."""

    values: jax.Array
    gauge: Gauge = field(metadata={"static": True})


Gathered = tuple[list[Operand], list[Reading]]


class Harvest:
    """Evaluates jaxprs, and rebuilds the calls and loops that hold a gauge.

    Args:
        arguments: The arrays that the program reads, each with its path.
    """

    def __init__(self, arguments: Iterable[tuple[Operand, str]]) -> None:
        # The arrays are kept, so that no other gets one of their ids.
        self._arguments = {
            id(x): (x, Argument(position, path)) for position, (x, path) in enumerate(arguments)
        }

    def gather(
        self,
        jaxpr: AnyJaxpr,
        args: Sequence[Operand],
        outer: Sequence[Operand] = (),
        consts: Sequence[Operand] | None = None,
    ) -> Gathered:
        """The results of `jaxpr` and its readings. Its `args` stand for the arrays in `outer`."""
        for x, original in zip(args, outer, strict=False):
            self._stands_for(x, original)
        found: list[Reading] = []

        def apply(eqn: JaxprEqn, operands: list[Operand]) -> list[Operand]:
            results, readings = self._apply(eqn, operands)
            found.extend(readings)
            return results

        return internal.walk(jaxpr, args, apply, consts), found

    def _stands_for(self, x: Operand, original: Operand) -> None:
        if id(original) in self._arguments:
            self._arguments[id(x)] = x, self._arguments[id(original)][1]

    def _apply(self, eqn: JaxprEqn, operands: list[Operand]) -> Gathered:
        name = eqn.primitive.name
        if eqn.primitive is gauges.gauge_p:
            return self._gauge(eqn, *operands)
        if internal.reaches(eqn, {gauges.gauge_p.name}):
            if name in compat.PLAIN_CALLS:
                return self.gather(control.called_jaxpr(eqn), operands)
            if name in CUSTOM_DERIVATIVES:
                # The derivative has done its work by now.
                args = [_without_derivative(x) for x in operands]
                return self.gather(eqn.params["call_jaxpr"], args, operands)
            if name in _BORDERS:
                return _BORDERS[name](self, eqn, operands)
        results = internal.rebind(eqn, operands)
        if name in kinds.COPIES:
            self._stands_for(results[0], operands[0])
        return results, []

    def _gauge(self, eqn: JaxprEqn, data: Operand, values: jax.Array, *old: Operand) -> Gathered:
        site = internal.current_site()
        replaces = None
        if old and id(old[0]) in self._arguments:
            _, replaces = self._arguments[id(old[0])]
            self._stands_for(data, old[0])
        labels = tuple(probes.labels_in(site.scope).items())
        scope = tuple(name for name in site.scope if probes.is_users_scope(name))
        gauge = Gauge(eqn.params["kind"], labels, scope, site.source, replaces)
        return [data], [Reading(values, gauge)]

    def _jit(self, eqn: JaxprEqn, operands: list[Operand]) -> Gathered:
        found: list[Reading] = []

        def run(jaxpr: AnyJaxpr, args: Sequence[Operand]) -> list[Operand]:
            results, readings = self.gather(jaxpr, args, operands)
            found.extend(readings)
            return results

        return control.inline_jit(eqn, operands, run, lax.with_sharding_constraint), found

    def _checkpoint(self, eqn: JaxprEqn, operands: list[Operand]) -> Gathered:
        return control.checkpoint(eqn, lambda: self.gather(eqn.params["jaxpr"], operands))

    def _scan(self, eqn: JaxprEqn, operands: list[Operand]) -> Gathered:
        consts, init, xs = control.scan_parts(eqn, operands)

        def one_pass(carry: list[Operand], x: list[Operand]) -> tuple[list[Operand], Gathered]:
            results, readings = self.gather(eqn.params["jaxpr"], [*consts, *carry, *x], operands)
            carry, y = control.split(results, len(init))
            return carry, (y, readings)

        carry, (ys, readings) = control.scan(eqn, one_pass, init, xs)
        return [*carry, *ys], readings

    def _while(self, eqn: JaxprEqn, operands: list[Operand]) -> Gathered:
        """The passes are combined as they come, and count as one."""
        cond_consts, consts, init = control.while_parts(eqn, operands)

        def is_running(carry: list[Operand]) -> jax.Array:
            return internal.walk(eqn.params["cond_jaxpr"], [*cond_consts, *carry], internal.rebind)[
                0
            ]

        def body(carry: list[Operand]) -> Gathered:
            return self.gather(eqn.params["body_jaxpr"], [*consts, *carry], [*consts, *init])

        def one_pass(state: Gathered) -> Gathered:
            carry, totals = state
            results, readings = body(carry)
            if control.is_batched_loop(eqn):
                results = jax.tree.map(
                    partial(control.keep_running, is_running(carry)), results, carry
                )
            return results, jax.tree.map(_together, totals, readings)

        start = init, _blank(lambda: body(init))
        results, totals = lax.while_loop(lambda state: is_running(state[0]).any(), one_pass, start)
        return results, jax.tree.map(lambda x: x[None], totals)

    def _cond(self, eqn: JaxprEqn, operands: list[Operand]) -> Gathered:
        """The gauges of a branch that is not taken read zero."""
        index, *args = operands
        branches = eqn.params["branches"]

        def branch(taken: AnyJaxpr) -> Gathered:
            results, own = self.gather(taken, args)
            readings = []
            for jaxpr in branches:
                readings += own if jaxpr is taken else _blank(partial(self.gather, jaxpr, args))
            return results, readings

        return control.switch(eqn, index, branch)

    def _shard_map(self, eqn: JaxprEqn, operands: list[Operand]) -> Gathered:
        options = compat.shard_map_options(eqn.params)
        axes = tuple(name for name in options["mesh"].axis_names if name in options["axis_names"])
        options["out_specs"] = options["out_specs"], jax.P(axes)

        def body(*shards: jax.Array) -> tuple[tuple[Operand, ...], list[Reading]]:
            results, readings = self.gather(eqn.params["jaxpr"], shards, operands)
            return tuple(results), jax.tree.map(lambda x: x[None], readings)

        results, readings = jax.shard_map(body, **options)(*operands)
        together = [replace(each, values=gauges.combined(each.values, [0])) for each in readings]
        return list(results), together


_BORDERS = {
    "jit": Harvest._jit,
    "remat2": Harvest._checkpoint,
    "scan": Harvest._scan,
    "while": Harvest._while,
    "cond": Harvest._cond,
    "shard_map": Harvest._shard_map,
}


def _blank(body: Callable[[], Gathered]) -> list[Reading]:
    """The readings of `body`, as they are before anything has been measured."""
    jaxpr, shapes = jax.make_jaxpr(lambda: body()[1], return_shape=True)()
    zeros = [ad.zeros_like_aval(aval) for aval in jaxpr.out_avals]
    return jax.tree.unflatten(jax.tree.structure(shapes), zeros)


def _together(a: jax.Array, b: jax.Array) -> jax.Array:
    return gauges.combined(jax.numpy.stack([a, b]), [0])


@jax.custom_jvp
def _without_derivative(x: jax.Array) -> jax.Array:
    return x


@_without_derivative.defjvp
def _refuse_derivative(*_: object) -> NoReturn:
    raise TypeError(
        "monitor cannot watch a backward pass from inside it. Put it around the derivative, as in "
        "monitor(jax.grad(loss))."
    )
