"""The interpreter: it walks a jaxpr and gives each equation with a tracked operand to its rule."""

import warnings
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var

from ._compat import is_partial_sum
from ._config import current_config
from ._constants import Constants
from ._op import Op, fallback
from ._plugin_rules import run_rule
from ._probes import observing
from ._probing import Prober
from ._registry import contributions
from ._residuals import read_residuals
from ._uses import Frame, Use, uses
from ._value import Cell, Value
from ._walk import current_site, producers, reaches, rebind, walk

# These give a tracked result from plain operands.
SOURCES = frozenset({"from_parts", "set_scaling"})
_SOURCES_AND_REFS = SOURCES | {"new_ref", "empty_ref"}

_warned: set[tuple[str, str]] = set()


class MissingRuleWarning(UserWarning):
    """A primitive has no scale rule, and took the fallback."""


class Interpreter:
    """One run of `scalify` over a traced function."""

    def __init__(self) -> None:
        self.config = current_config()
        self.constants = Constants()
        self._rules = contributions("scalify_rules")
        self._reported: set[str] = set()
        self._frames: list[Frame] = []
        self._prober = Prober(self) if observing.value else None

    def run(self, jaxpr: Any, args: Sequence[Any], consts: Sequence[Any] | None = None) -> list[Any]:
        """Evaluate `jaxpr` on tracked and plain values."""
        self._frames.append((jaxpr, current_site().eqn))
        try:
            return walk(jaxpr, args, self._prober or self.apply, consts)
        finally:
            self._frames.pop()

    def producer(self, atom: Any) -> JaxprEqn | None:
        """The equation that computes `atom` in the jaxpr that is running, if one does."""
        return producers(self._frames[-1][0]).get(atom) if isinstance(atom, Var) else None

    def residual_uses(self, var: Any) -> set[Use] | None:
        """The uses of `var`, of the jaxpr that is running, if the backward pass alone reads it."""
        found = uses(self._frames, var)
        return None if current_site().backward or "forward" in found else found

    def needs_rule(self, eqn: JaxprEqn, operands: list[Any]) -> bool:
        """Whether `eqn` reads or makes a tracked value. Any other is left as it is."""
        return any(isinstance(x, Value | Cell) for x in operands) or reaches(eqn, _SOURCES_AND_REFS)

    def apply(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        if not self.needs_rule(eqn, operands):
            results = rebind(eqn, operands)
            self.constants.note(eqn, operands, results)
            return results
        if any(is_partial_sum(var.aval) for var in (*eqn.invars, *eqn.outvars)):
            # JAX can neither measure nor scale these.
            return fallback.apply(Op(self, eqn, operands))
        op = Op(self, eqn, read_residuals(eqn, operands))
        found = self._rules.get(op.name)
        if found is None:
            self._report_missing(op.name)
            return run_rule(op, fallback, "core")
        return run_rule(op, found.value, found.plugin)

    def _report_missing(self, name: str) -> None:
        if self.config.on_missing_rule == "ignore":
            return
        source = current_site().source
        problem = f"No scale rule for the primitive '{name}', used at {source}."
        remedy = "Install scalify-ops for JAX's own primitives, or add a rule through the scalify_rules hook."
        if self.config.on_missing_rule == "raise":
            raise NotImplementedError(f"{problem} {remedy} With on_missing_rule='warn' it runs in float32.")
        first = name not in self._reported and (name, source) not in _warned
        self._reported.add(name)
        _warned.add((name, source))
        if first:
            warnings.warn(f"{problem} It runs in float32. {remedy}", MissingRuleWarning, stacklevel=2)
