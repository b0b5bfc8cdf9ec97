"""The interpreter, which gives each equation with a tracked operand to its rule."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Var

from .._array import ScaledArray, with_parts
from .._compat import is_partial_sum, open_jaxpr
from .._config import current_config
from .._dtypes import BFLOAT16, FLOAT16, FLOAT32
from .._jaxpr.dataflow import CALLS, Body, Graph, Node
from .._jaxpr.walk import current_site, reaches, rebind, walk
from .._kinds import CASTS, EXCHANGES, FUSED_ATTENTION, MOVES, PRODUCTS, kind_of
from .._plugins.registry import Ambiguous, Contribution, contributions
from .._plugins.tables import RULES
from .._probes import observing, unobserved
from .._spare_bits import may_outgrow, uses_spare_bits
from .._thresholds import SMALL_ARRAY
from ..typing import AnyJaxpr, Atom, Operand
from . import activations, outgrown
from .activations import Lineage
from .analysis import Analysis
from .cache_analysis import is_change
from .constants import Constants, hides_large_array
from .op import Op, fallback
from .plugin_rules import run_rule
from .probing import Prober
from .scatters import as_select, is_one_per_row
from .value import Addends, Cell, Value, is_stored

# These give a tracked result from plain operands.
SOURCES = frozenset({"from_parts", "set_scaling"})
_SOURCES_AND_REFS = SOURCES | {"new_ref", "empty_ref"}
# These hand their operands to a body as they are, and these others give stored data again.
_CLOSE_OVER = CALLS | {"cond", "while", "scan"}
_KEEP_DATA = MOVES | EXCHANGES | CASTS | {"shard_map", "pad", "neg", "abs", "scale_of", "rebalance"}

_warned: set[tuple[str, str]] = set()


class MissingRuleWarning(UserWarning):
    """A primitive has no scale rule, and took the fallback."""


class Interpreter:
    """One run of `scalify` over a traced function.

    `Interpreting` describes what rules use of it.
    """

    def __init__(self, analysis: Analysis) -> None:
        self.config = current_config()
        self.constants = Constants()
        self._rules = contributions(RULES)
        self._reported: set[str] = set()
        self._analysis = analysis
        self._body = analysis.graph.body
        self._prober: Prober | None = None
        if observing.value:
            self._prober = Prober(self.apply, self.needs_rule)
        self.is_exact = False

    @contextlib.contextmanager
    def exactly(self, is_exact: bool) -> Iterator[None]:
        before = self.is_exact
        self.is_exact = before or is_exact
        try:
            yield
        finally:
            self.is_exact = before

    def run(
        self, jaxpr: AnyJaxpr, args: Sequence[Operand], consts: Sequence[Operand] | None = None
    ) -> list[Operand]:
        outer = self._analysis, self._body
        body = self._known_body(jaxpr)
        if body is None:  # a rule runs a jaxpr of its own
            self._analysis = Analysis(Graph(jaxpr, consts))
        self._body = body or self._analysis.graph.body
        try:
            return walk(jaxpr, args, self._prober or self.apply, consts)
        finally:
            self._analysis, self._body = outer

    def _known_body(self, jaxpr: AnyJaxpr) -> Body | None:
        """`jaxpr` in the graph, if it is the running one or a body of the running equation."""
        wanted, _ = open_jaxpr(jaxpr)
        inner = self._body.inner.get(id(current_site().eqn), ())
        for body in (self._body, *inner):
            if open_jaxpr(body.jaxpr)[0] is wanted:
                return body
        return None

    def node(self, atom: Atom) -> Node:
        if isinstance(atom, Literal):
            raise TypeError(f"Only a variable has a node in the graph, got the literal {atom}.")
        return self._body.variables[atom]

    def bodies(self, eqn: JaxprEqn) -> list[Body]:
        return self._body.inner[id(eqn)]

    def bears_rounding(self, node: Node) -> bool:
        if node.size < SMALL_ARRAY or self.is_exact:
            return False
        return self._analysis.precision.bears_rounding(node)

    def is_gelu_gate(self, node: Node) -> bool:
        return not self.is_exact and self._analysis.precision.is_gelu_gate(node)

    def has_backward_pass(self) -> bool:
        return self._analysis.activations.has_backward_pass

    def is_stored_later(self, var: Var) -> bool:
        return self.node(var) in self._analysis.stored_later

    def overwrites(self, op: Op, update: int) -> bool:
        x = op.operands[0]
        if not is_stored(x) or op.is_mask(op.operands[update]):
            return False
        if self.is_exact or current_site().backward:
            return False
        result = self.node(op.eqn.outvars[0])
        # FP16 may lose the range of what is written, so it takes updates only where it is a state.
        if x.held.dtype == FLOAT16:
            kept = self._analysis.stored_as_state
        else:
            kept = self._analysis.stored_later
        return result in kept and not is_change(result.operands[0], result.operands[update])

    def needs_rule(self, eqn: JaxprEqn, operands: list[Operand]) -> bool:
        """Whether `eqn` reads or makes a tracked value. Any other is left as it is."""
        return any(isinstance(x, Value | Cell) for x in operands) or reaches(eqn, _SOURCES_AND_REFS)

    def apply(self, eqn: JaxprEqn, operands: list[Operand]) -> list[Operand]:
        if not self.needs_rule(eqn, operands):
            return self._apply_to_plain(eqn, operands)
        if any(is_partial_sum(var.aval) for var in (*eqn.invars, *eqn.outvars)):
            # JAX can neither measure nor scale these.
            return fallback.apply(Op(self, eqn, operands))
        found = self._rules.get(eqn.primitive.name)
        op = Op(self, eqn, self._fit_for_rule(eqn, operands, found))
        if op.name in PRODUCTS and op.keeps_plain:
            op = self._with_tracked_activations(op)
        if found is None:
            self._report_missing(op.name)
            found = Contribution(fallback, "core")
        elif isinstance(found.value, Ambiguous):
            raise ValueError(f"{found.value.problem} It is used at {current_site().source}.")
        with self.exactly(self._is_float32_product(op)):
            results = run_rule(op, found.value, found.plugin)
        pairs = zip(eqn.outvars, results, strict=True)
        return [self._settled(op, self.node(var), y) for var, y in pairs]

    def _with_tracked_activations(self, op: Op) -> Op:
        """A product of narrow weights and plain activations, with those tracked if that pays."""
        side = 1 if isinstance(op.operands[0], Value) else 0
        x = op.operands[side]
        node = self.node(op.eqn.outvars[0])
        if self.is_exact or x.dtype != FLOAT32 or not self._analysis.activations.begin_at(node):
            return op
        operands = list(op.operands)
        operands[side] = Value(FLOAT32, BFLOAT16, unrounded=jnp.asarray(x), masked=op.is_mask(x))
        return Op(self, op.eqn, operands)

    def _apply_to_plain(self, eqn: JaxprEqn, operands: list[Operand]) -> list[Operand]:
        if hides_large_array(eqn):
            return self.run(eqn.params["jaxpr"], operands)
        if is_one_per_row(eqn):
            results = [as_select(eqn, *operands)]
        else:
            results = rebind(eqn, operands)
        self.constants.note(eqn, operands, results)
        return results

    def _fit_for_rule(
        self, eqn: JaxprEqn, operands: list[Operand], found: Contribution | None
    ) -> list[Operand]:
        """The operands, with any data decoded that the rule would misread."""
        if found is None or not getattr(found.value, "takes_levels", False):
            operands = [_without_levels(x) for x in operands]
        if eqn.primitive.name in _CLOSE_OVER:
            return operands
        return [self._readable(eqn, atom, x) for atom, x in zip(eqn.invars, operands, strict=True)]

    @unobserved()
    def entering(self, node: Node, x: ScaledArray) -> Value:
        """The value of a ScaledArray that comes from outside the program."""
        if not may_outgrow(x):
            if uses_spare_bits(x):
                x = with_parts(x, x._data, x.scale)
            return Value.of(x)
        value = replace(Value.of(x), may_outgrow=True)
        if self._analysis.reads_as_stored(node):
            return outgrown.as_stored(value)
        return value

    def _readable(self, eqn: JaxprEqn, atom: Atom, x: Operand) -> Operand:
        if not (isinstance(x, Value) and x.may_outgrow):
            return x
        if kind_of(eqn) in _KEEP_DATA and not self._analysis.state.needs_range(self.node(atom)):
            return outgrown.in_fp16(x)
        return outgrown.in_float32(x)

    def _is_float32_product(self, op: Op) -> bool:
        """Whether a 16-bit program asked for float32 here.

        Data of 8 bits or fewer has no bits to lose.
        """
        if op.name not in (*PRODUCTS, FUSED_ATTENTION) or op.storage.itemsize != 2:
            return False
        return self._analysis.widths.multiplies_widened(self.node(op.eqn.outvars[0]))

    def _settled(self, op: Op, node: Node, y: Operand) -> Operand:
        """The result `y` with its lineage.

        It is rounded if XLA would write it to memory, and its readers bear that.
        """
        if not isinstance(y, Value):
            return y
        if op.name == "add" and node in self._analysis.outputs:
            y.facts[Addends] = Addends(*op.operands)
        if Lineage not in y.facts:
            bears_rounding = activations.is_large(y) and self.bears_rounding(node)
            y = activations.traced(kind_of(op.eqn), op.tracked, y, bears_rounding)
        elif activations.is_activation(y) and self._must_stay_exact(node):
            return activations.exact(y)
        if op.name == "tanh" and self.is_gelu_gate(node):
            return activations.shared_gate(y, node)
        return activations.shared(y, node)

    def _must_stay_exact(self, node: Node) -> bool:
        return self.is_exact or self._analysis.widths.is_widened(node)

    def _report_missing(self, name: str) -> None:
        if self.config.on_missing_rule == "ignore":
            return
        source = current_site().source
        problem = f"No scale rule for the primitive '{name}', used at {source}."
        remedy = (
            "Install scalify-ops for JAX's own primitives, or add a rule through the "
            "scalify_rules hook."
        )
        if self.config.on_missing_rule == "raise":
            raise NotImplementedError(
                f"{problem} {remedy} With on_missing_rule='warn' it runs in float32."
            )
        first = name not in self._reported and (name, source) not in _warned
        self._reported.add(name)
        _warned.add((name, source))
        if first:
            warnings.warn(
                f"{problem} It runs in float32. {remedy}", MissingRuleWarning, stacklevel=2
            )


def _without_levels(x: Operand) -> Operand:
    """A rule that takes data for `values / scale` would misread codes."""
    if isinstance(x, Value) and x.levels is not None:
        return replace(x, packed=None, unrounded=x.wide())
    return x
