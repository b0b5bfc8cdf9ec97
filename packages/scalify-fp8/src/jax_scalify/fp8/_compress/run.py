"""Running a jaxpr an operation at a time, with a pause before each product that reads a parameter.

This is the one evaluation besides core's `walk`, which cannot pause. Calls and loops are opened
only where a parameter enters them. Without data, the same run surveys the program.
"""

from collections import Counter
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jax_scalify import internal
from jax_scalify.fp8._compress.views import Leaves, Unknown, View, follow
from jax_scalify.internal import compat, dataflow, kinds
from jax_scalify.ops.internal import Address
from jax_scalify.typing import AnyJaxpr, Atom, Operand

CONVOLUTION = "conv_general_dilated"
_CALLS = dataflow.CALLS - {"call_hi_primitive", "scalify_by_platform"}


class Use(NamedTuple):
    """A product that reads a parameter.

    Attributes:
        eqn: The product.
        address: Where it stands in the program.
        side: The side of the operand that is the view of a weight.
        operands: All its operands.
        uncertain: Whether the data decides how often it runs, if at all.
        key: Equal for this use in any two runs of one batch, and different in each pass of a loop.
    """

    eqn: JaxprEqn
    address: Address
    side: int
    operands: Sequence[Operand]
    uncertain: bool
    key: Hashable

    @property
    def weight(self) -> View:
        return self.operands[self.side]


Steps = Generator[Use, None, list[Operand]]


@dataclass
class Findings:
    """What a run without data learns of the parameters, beside their products.

    Attributes:
        looked_up: Those whose rows the data picks.
        read_otherwise: Those that something else than a product reads.
        hidden: Those that reach a product only through arithmetic, or inside a call that cannot be
            opened.
    """

    looked_up: set[int] = field(default_factory=set)
    read_otherwise: set[int] = field(default_factory=set)
    hidden: set[int] = field(default_factory=set)


@dataclass
class Run:
    """One evaluation of a model, as a generator of its `Use`s.

    Attributes:
        leaves: The parameters' values, which may change during a pause. With None, the run computes
            only what is constant.
        sides: For the address of each product, which operand is its weight if both could be.
        findings: What the run has learnt so far.
        knows_tokens: Whether the batch may hold tokens that are no arrays, and so are constants.
        observe: It is given each use and its result, and returns what the run goes on with.
    """

    leaves: Leaves | None
    sides: dict[Address, int]
    findings: Findings = field(default_factory=Findings)
    knows_tokens: bool = False
    observe: Callable[[Use, jax.Array], jax.Array] | None = None
    _turns: Counter[Hashable] = field(default_factory=Counter)

    def steps(
        self,
        jaxpr: AnyJaxpr,
        args: Sequence[Operand],
        at: Address = (),
        uncertain: bool = False,
        consts: Sequence[Operand] | None = None,
    ) -> Steps:
        """Evaluate a jaxpr at the address `at`. An open one needs its `consts`."""
        jaxpr, own_consts = compat.open_jaxpr(jaxpr)
        if consts is None:
            consts = own_consts
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

        def read(atom: Atom) -> Operand:
            return atom.val if isinstance(atom, Literal) else env[atom]

        last_reader = internal.last_readers(jaxpr)
        for index, eqn in enumerate(jaxpr.eqns):
            operands = [read(atom) for atom in eqn.invars]
            results = yield from self._apply(eqn, operands, (*at, index), uncertain)
            for var, result in zip(eqn.outvars, results, strict=True):
                if var in last_reader:
                    env[var] = result
            for atom in eqn.invars:
                if isinstance(atom, Var) and last_reader[atom] is eqn:
                    env.pop(atom, None)
        return [read(atom) for atom in jaxpr.outvars]

    def value(self, x: Operand) -> Operand:
        """An operand, with a view read from the parameters as they are now."""
        if not isinstance(x, View):
            return x
        if self.leaves is None:
            return Unknown(x.leaves)
        return x.values(self.leaves)

    def _apply(self, eqn: JaxprEqn, operands: list[Operand], at: Address, uncertain: bool) -> Steps:
        name = eqn.primitive.name
        if name in kinds.PRODUCTS:
            weight = operands[self.sides.get(at, 1)]
            if isinstance(weight, Unknown) and weight.leaves:
                self.findings.hidden |= weight.leaves
        if name == "stop_gradient" and self.observe is not None:
            return operands
        if not any(isinstance(x, View) for x in operands):
            return self._compute(eqn, operands)
        if name in _CALLS:
            body = internal.control.called_jaxpr(eqn)
            return (yield from self.steps(body, operands, (*at, 0), uncertain))
        if name == "scan" and eqn.params["length"]:
            return (yield from self._scan(eqn, operands, at, uncertain))
        if name == "cond":
            return (yield from self._cond(eqn, operands, at, uncertain))
        if name == "while" and not internal.control.is_batched_loop(eqn):
            return (yield from self._while(eqn, operands, at, uncertain))
        followed = follow(eqn, operands)
        if followed is not None:
            if self.knows_tokens and _picks_one_row(eqn):
                self.findings.looked_up |= followed[0].leaves
            return followed
        return (yield from self._read_views(eqn, operands, at, uncertain))

    def _read_views(
        self, eqn: JaxprEqn, operands: list[Operand], at: Address, uncertain: bool
    ) -> Steps:
        """Evaluate an equation that needs the values of views, after a pause if it is a product."""
        name = eqn.primitive.name
        views = [x for x in operands if isinstance(x, View)]
        sides = [side for side, x in enumerate(operands[:2]) if isinstance(x, View)]
        if name == CONVOLUTION and 0 in sides:
            sides.remove(0)  # an image is no weight
        use = None
        if name in kinds.PRODUCTS and sides:
            side = sides[0] if len(sides) == 1 else self.sides.get(at, 1)
            views = [x for x in views if x is not operands[side]]
            place = at, operands[side].leaves
            self._turns[place] += 1
            use = Use(eqn, at, side, operands, uncertain, (place, self._turns[place]))
            yield use
        elif name != CONVOLUTION and internal.reaches(eqn, kinds.PRODUCTS):
            self.findings.hidden.update(*(x.leaves for x in views))
        is_lookup = name == "gather" and (self.knows_tokens or isinstance(operands[1], Unknown))
        for view in views:
            self.findings.read_otherwise |= view.leaves
            if is_lookup or view.source is not None:
                self.findings.looked_up |= view.leaves
        results = self._compute(eqn, operands)
        if use is not None and self.observe is not None:
            return [self.observe(use, results[0])]
        return results

    def _compute(self, eqn: JaxprEqn, operands: Sequence[Operand]) -> list[Operand]:
        operands = [self.value(x) for x in operands]
        if self.leaves is None and (eqn.effects or _has_unknown(operands)):
            multiplies = internal.reaches(eqn, kinds.PRODUCTS)
            return [_unknown(operands, multiplies)] * len(eqn.outvars)
        with eqn.ctx.manager:
            return internal.rebind(eqn, operands)

    def _scan(self, eqn: JaxprEqn, operands: list[Operand], at: Address, uncertain: bool) -> Steps:
        consts, carry, xs = internal.scan_parts(eqn, operands)
        numbers = range(eqn.params["length"])
        rows = {}
        for number in reversed(numbers) if eqn.params["reverse"] else numbers:
            args = [*consts, *carry, *(_slice(x, number) for x in xs)]
            results = yield from self.steps(eqn.params["jaxpr"], args, (*at, 0), uncertain)
            carry, ys = internal.control.split(results, len(carry))
            rows[number] = [self.value(y) for y in ys]
        stacks = zip(*(rows[number] for number in numbers), strict=True)
        return [*carry, *(_stack(ys) for ys in stacks)]

    def _cond(self, eqn: JaxprEqn, operands: list[Operand], at: Address, uncertain: bool) -> Steps:
        index, *args = operands
        branches = eqn.params["branches"]
        if not isinstance(index, Unknown):
            return (yield from self.steps(branches[int(index)], args, (*at, int(index)), uncertain))
        results = []
        for number, branch in enumerate(branches):
            results += yield from self.steps(branch, args, (*at, number), uncertain=True)
        self.findings.hidden.update(*(x.leaves for x in results if isinstance(x, View)))
        return [Unknown(None)] * len(eqn.outvars)

    def _while(self, eqn: JaxprEqn, operands: list[Operand], at: Address, uncertain: bool) -> Steps:
        params = eqn.params
        cond_consts, body_consts, carry = internal.control.split(
            operands, params["cond_nconsts"], params["body_nconsts"]
        )
        names = [name for name in params if compat.is_jaxpr(params[name])]

        def run(name: str, args: Sequence[Operand], uncertain: bool) -> Steps:
            return self.steps(params[name], args, (*at, names.index(name)), uncertain)

        while True:
            (goes_on,) = yield from run("cond_jaxpr", [*cond_consts, *carry], uncertain)
            if isinstance(goes_on, Unknown):
                break
            if not goes_on:
                return carry
            carry = yield from run("body_jaxpr", [*body_consts, *carry], uncertain)
        # The data decides how many passes follow. One stands for all, and only a view that it
        # leaves alone is still known afterwards.
        before = [x if isinstance(x, View) else Unknown(None) for x in carry]
        after = yield from run("body_jaxpr", [*body_consts, *before], uncertain=True)
        return [x if x is y else Unknown(None) for x, y in zip(before, after, strict=True)]


def _picks_one_row(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is `table[5]`, for a table of two axes."""
    if eqn.primitive.name not in ("slice", "dynamic_slice"):
        return False
    table, row = compat.avals([eqn.invars[0], eqn.outvars[0]])
    return table.ndim == 2 and 1 in row.shape and 1 not in table.shape


def _slice(x: Operand, number: int) -> Operand:
    """What one pass of a scan gets of `x`."""
    if isinstance(x, View):
        return x.moved(lambda x: x[number, ...])
    if isinstance(x, Unknown):
        return x
    if isinstance(x, np.ndarray):
        return x[number]
    return x[jnp.int32(number)]  # as an array, so that all passes share one compiled slice


def _stack(rows: Sequence[Operand]) -> Operand:
    if _has_unknown(rows):
        return _unknown(rows)
    return jnp.stack(rows)


def _has_unknown(operands: Sequence[Operand]) -> bool:
    return any(isinstance(x, Unknown) for x in operands)


def _unknown(operands: Sequence[Operand], multiplies: bool = False) -> Unknown:
    """The result of an operation on these operands. That of a product is no parameter any more."""
    sources = [x.leaves for x in operands if isinstance(x, Unknown)]
    if None in sources:
        return Unknown(None)
    if multiplies:
        return Unknown(frozenset())
    return Unknown(frozenset().union(*filter(None, sources)))
