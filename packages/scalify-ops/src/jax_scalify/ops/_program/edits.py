"""Evaluating a graph in one walk, with a table of changes by each equation's address.

A transform that edits a program decides first, on the graph, and writes its decisions into `Edits`.
This doubles the result of each matmul:

    edits = Edits()
    for node in program.nodes:
        if node.op == "dot_general":
            edits.at[node.place.address] = lambda step: [2 * step.as_written()[0]]
    result = program.run(edits)

To replace a whole subgraph, put the edit at its last equation, add the subgraph's inputs to
`Edits.kept`, and read them with `Step.value`. With `Edits.replaced` and `Edits.spared`, the walk
leaves the rest of the subgraph out.

The walk rebuilds only the calls and loops that hold an edit. It binds all others as they are.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import ad

from jax_scalify import internal
from jax_scalify.internal import compat, dataflow
from jax_scalify.typing import AnyJaxpr, Operand

Node: TypeAlias = dataflow.Node
Address: TypeAlias = dataflow.Address

CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})
INLINED_CALLS = frozenset({"jit", *compat.PLAIN_CALLS})
"""The calls whose bodies the walk evaluates in place, with no trace of their own."""

# Fused attention holds its plain form, and runs that once a product in it has changed.
_FURTHER_CALLS = (internal.kinds.FUSED_ATTENTION,)
# The graph shows an expansion of this primitive, which is not among the equation's parameters.
_NEVER_OPENED = "call_hi_primitive"

Edit = Callable[["Step"], Sequence[Operand]]
"""Gives the results of an equation, in place of the equation itself."""


def graph_of(jaxpr: AnyJaxpr, consts: Sequence[Operand] | None = None) -> dataflow.Graph:
    """The graph whose addresses `Edits` go by."""
    return dataflow.Graph(jaxpr, consts, _FURTHER_CALLS)


def enclosing_equations(node: Node) -> Iterator[tuple[Address, JaxprEqn]]:
    """The calls, loops and branches around `node`, innermost first, each with its address."""
    site = node.place.site.parent
    address = node.place.address[:-2]
    while site is not None and site.eqn is not None:
        yield address, site.eqn
        site = site.parent
        address = address[:-2]


@dataclass
class Edits:
    """A table of decisions about one graph.

    Attributes:
        at: The edit that takes the place of the equation at each address.
        kept: The values that edits read with `Step.value`.
        replaced: The values whose edits read none of their operands, but only `kept` values.
        spared: The values that need not be computed, if only `replaced` or spared ones read them.
        counted: The scans whose passes edits tell apart with `Step.passes`.
        rules: For a call with a custom derivative, what makes the table of its derivative's rule.
            JAX traces that rule only when it needs it, so the rule is a graph of its own. JAX also
            keeps this function, which therefore must not close over a graph or a traced value.
    """

    at: dict[Address, Edit] = field(default_factory=dict)
    kept: set[Node] = field(default_factory=set)
    replaced: set[Node] = field(default_factory=set)
    spared: set[Node] = field(default_factory=set)
    counted: set[Address] = field(default_factory=set)
    rules: dict[Address, Callable[[dataflow.Graph], Edits]] = field(default_factory=dict)


def apply_edits(
    graph: dataflow.Graph,
    edits: Edits,
    args: Sequence[Operand],
    consts: Sequence[Operand] | None = None,
) -> list[Operand]:
    """The outputs of the jaxpr of `graph` with `edits`, given its arguments and open constants."""
    walk = _Walk(
        edits,
        around_edits=_prefixes(edits.at),
        around_kept=_prefixes(node.place.address for node in edits.kept),
        needless=_needless(graph, edits),
    )
    return walk.run(graph.body, (), _Scope({}, {}, {}), args, consts)


def _needless(graph: dataflow.Graph, edits: Edits) -> set[Node]:
    """The spared values that nothing reads after all."""
    found: set[Node] = set()
    candidates = edits.spared - edits.kept - edits.replaced - set(graph.outputs)
    for node in sorted(candidates, key=lambda node: -node.order):
        if all(user in found or user in edits.replaced for user in node.users):
            found.add(node)
    return found


def _prefixes(addresses: Iterable[Address]) -> set[Address]:
    """The addresses of all equations that enclose one of `addresses`."""
    return {address[:length] for address in addresses for length in range(1, len(address), 2)}


@dataclass(frozen=True)
class _Scope:
    """What the edits of one trace can see. Nothing in it reaches an enclosing trace."""

    values: dict[Node, Operand]
    passes: Mapping[Address, jax.Array]
    cache: dict[Hashable, Any]

    def nested(self, passes: Mapping[Address, jax.Array]) -> _Scope:
        return _Scope(dict(self.values), passes, {})


@dataclass(frozen=True)
class Step:
    """One equation as the walk reaches it, which is what an edit gets."""

    eqn: JaxprEqn
    operands: list[Operand]
    address: Address
    _walk: _Walk
    _body: dataflow.Body
    _scope: _Scope

    @property
    def arrays(self) -> list[jax.Array]:
        """The operands, with literals and NumPy arrays as JAX arrays."""
        return [as_array(x) for x in self.operands]

    @property
    def passes(self) -> Mapping[Address, jax.Array]:
        """The number of the running pass of each enclosing scan in `Edits.counted`."""
        return self._scope.passes

    @property
    def cache(self) -> dict[Hashable, Any]:
        """Where an edit can leave a traced value for later edits in the same trace."""
        return self._scope.cache

    def value(self, node: Node) -> jax.Array:
        """The value of a node in `Edits.kept`, which comes before this equation or around it."""
        if node.op == dataflow.CONSTANT and node not in self._scope.values:
            return as_array(node.value)
        return as_array(self._scope.values[node])

    def as_written(self) -> list[Operand]:
        """The results of the equation itself, with no edit inside it."""
        return internal.rebind(self.eqn, self.operands)

    def run_body(
        self,
        jaxpr: AnyJaxpr,
        args: Sequence[Operand],
        passes: Mapping[Address, jax.Array] | None = None,
    ) -> list[Operand]:
        """Evaluate one of the equation's own jaxprs with its edits, and maybe other `passes`."""
        bodies = self._body.inner.get(id(self.eqn), [])
        body = next((body for body in bodies if body.jaxpr is jaxpr), None)
        if body is None:
            return internal.walk(jaxpr, args, internal.rebind)
        number = [id(own) for own in compat.sub_jaxprs(self.eqn)].index(id(jaxpr))
        scope = self._scope
        if self.eqn.primitive.name not in INLINED_CALLS:
            scope = scope.nested(self.passes if passes is None else passes)
        return self._walk.run(body, (*self.address, number), scope, args)

    def run_scan(self, operands: Sequence[Operand], part: range | None = None) -> list[Operand]:
        """Make all passes of a scan, or a `part` of them, and count them from 0 in `passes`."""
        params = self.eqn.params
        consts, init, xs = internal.scan_parts(self.eqn, operands)
        length = params["length"]
        if part is not None:
            xs = [lax.slice_in_dim(x, part.start, part.stop) for x in xs]
            length = len(part)

        def one_pass(
            carry: list[Operand], numbered: tuple[jax.Array, list[Operand]]
        ) -> tuple[list[Operand], list[Operand]]:
            number, slices = numbered
            passes = {**self.passes, self.address: number}
            results = self.run_body(params["jaxpr"], [*consts, *carry, *slices], passes)
            return results[: len(carry)], results[len(carry) :]

        options = {"reverse": params["reverse"], "unroll": params["unroll"]}
        carry, ys = lax.scan(one_pass, init, (jnp.arange(length), xs), **options)
        return [*carry, *ys]


def as_array(x: Operand) -> jax.Array:
    """An operand as a JAX array, which it is not if it is a literal or a NumPy constant."""
    if isinstance(x, int | float | complex | np.ndarray | np.generic):
        return jnp.asarray(x)
    return x


def _filled(values: Sequence[Operand]) -> list[Operand]:
    """`values` with zeros for those that were left out, which a call may take and not read."""
    return [ad.instantiate_zeros(x) for x in values]


@dataclass(frozen=True)
class _Walk:
    """A table of edits, and the addresses of the equations that must be opened for it."""

    edits: Edits
    around_edits: set[Address]
    around_kept: set[Address]
    needless: set[Node]

    def run(
        self,
        body: dataflow.Body,
        prefix: Address,
        scope: _Scope,
        args: Sequence[Operand],
        consts: Sequence[Operand] | None = None,
    ) -> list[Operand]:
        indices = itertools.count()

        def keep(variables: Sequence[Var], values: Sequence[Operand]) -> None:
            for var, value in zip(variables, values, strict=True):
                if body.variables[var] in self.edits.kept:
                    scope.values[body.variables[var]] = value

        def apply(eqn: JaxprEqn, operands: list[Operand]) -> Sequence[Operand]:
            address = (*prefix, next(indices))
            nodes = [body.variables[var] for var in eqn.outvars]
            if self._is_left_out(eqn, address, nodes):
                return [ad.Zero(var.aval) for var in eqn.outvars]
            if self.edits.replaced.isdisjoint(nodes) or address not in self.edits.at:
                operands = _filled(operands)
            results = self._evaluate(Step(eqn, operands, address, self, body, scope))
            keep(eqn.outvars, results)
            return results

        keep(compat.open_jaxpr(body.jaxpr)[0].invars, args)
        return _filled(internal.walk(body.jaxpr, args, apply, consts))

    def _is_left_out(self, eqn: JaxprEqn, address: Address, results: list[Node]) -> bool:
        if not results or eqn.effects or not self.needless.issuperset(results):
            return False
        return address not in self.around_edits and address not in self.around_kept

    def _evaluate(self, step: Step) -> Sequence[Operand]:
        if step.address in self.edits.at:
            return self.edits.at[step.address](step)
        if step.address in self.edits.counted:
            return step.run_scan(step.operands)
        if not self._must_open(step):
            return step.as_written()
        opener = _Opener(step, self.edits.rules.get(step.address))
        try:
            return opener.apply(step.eqn, step.operands)
        finally:
            opener.step = None

    def _must_open(self, step: Step) -> bool:
        name = step.eqn.primitive.name
        if name in INLINED_CALLS and step.address in self.around_kept:
            return True
        return name != _NEVER_OPENED and step.address in self.around_edits


class _Opener(internal.Rewriter):
    """Rebuilds one call, loop or branch around its edited bodies.

    JAX keeps this object in a custom derivative's rule. So it lets go of its `step`, which holds
    traced values, once the equation has been applied.
    """

    def __init__(self, step: Step, edit_rule: Callable[[dataflow.Graph], Edits] | None) -> None:
        self.step: Step | None = step
        self._edit_rule = edit_rule

    def run(self, jaxpr: AnyJaxpr, args: Sequence[Operand]) -> list[Operand]:
        if self.step is not None and any(own is jaxpr for own in compat.sub_jaxprs(self.step.eqn)):
            return self.step.run_body(jaxpr, args)
        if self._edit_rule is None:
            return internal.walk(jaxpr, args, internal.rebind)
        graph = graph_of(jaxpr)
        return apply_edits(graph, self._edit_rule(graph), args)
