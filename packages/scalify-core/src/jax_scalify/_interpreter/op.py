"""An operation as a rule sees it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from .. import _blocks, _compat
from .._array import ScaledArray
from .._blocks import Blocks
from .._config import ScalifyConfig
from .._dtypes import is_float, is_narrow
from .._jaxpr.dataflow import Body, Node
from .._jaxpr.widener import Widener
from .._plugins.hooks import Rule
from .._pow2 import pow2_round
from ..typing import AnyJaxpr, Atom, Function, Operand, Params
from .constants import CLEAR_MASK, Constants, fills_with_mask
from .lazy import Lazy, derive
from .scatters import as_select, is_one_per_row
from .value import Limit, Value, common_storage, wide

_WIDENER = Widener()
_LIKE_OPERANDS: Any = object()


class Interpreting(Protocol):
    """What a rule may ask of the interpreter."""

    config: ScalifyConfig
    constants: Constants
    is_exact: bool
    """Whether nothing is rounded below float32 here, as in a loop that stops on a tolerance."""

    def run(
        self, jaxpr: AnyJaxpr, args: Sequence[Operand], consts: Sequence[Operand] | None = None
    ) -> list[Operand]:
        """Evaluate `jaxpr` on tracked and plain values."""

    def apply(self, eqn: JaxprEqn, operands: list[Operand]) -> list[Operand]:
        """Evaluate one equation."""

    def exactly(self, is_exact: bool) -> AbstractContextManager[None]:
        """A block in which `is_exact` holds, if it is asked for here or held before."""

    def has_backward_pass(self) -> bool:
        """Whether the program takes a gradient."""

    def is_stored_later(self, var: Var) -> bool:
        """Whether the entries of `var` end up in a result of the program, or in a loop's carry."""

    def overwrites(self, op: Op, update: int) -> bool:
        """Whether the operand at `update` is to be written into the first, in that one's format."""

    def entering(self, node: Node, x: ScaledArray) -> Value:
        """The value of a ScaledArray that comes from outside the program."""

    def node(self, atom: Atom) -> Node:
        """The value of a variable of the running jaxpr, in the graph of the whole program."""

    def bodies(self, eqn: JaxprEqn) -> list[Body]:
        """The bodies of an equation of the running jaxpr, in that graph."""

    def bears_rounding(self, node: Node) -> bool:
        """Whether `node` is large, and its readers are known to bear its rounding to bfloat16."""

    def is_gelu_gate(self, node: Node) -> bool:
        """Whether `node` is a `tanh` that may lie in memory as a bfloat16 distance from -1."""


class Op:
    """One equation with at least one tracked operand, as a `Rule` gets it.

    Attributes:
      name: the name of the primitive.
      params: its parameters.
      operands: its operands. Tracked ones are `Value`s.
      tracked: the `Value`s among them.
      storage: the storage that its results follow.
      in_avals: the types of the operands, as the traced function sees them.
      out_avals: the types of the results.
      eqn: the equation itself.

    Examples:
      >>> def sqrt(op, x):
      ...     return op.results(op.compute(), expected=op.scale(jnp.sqrt, x.expected))
      >>> rule = jsa.extend.Rule(sqrt, "the root of the scale")
      >>> with jsa.extend.using_rules({"sqrt": jsa.extend.override(rule)}):
      ...     jsa.scalify(jnp.sqrt)(jsa.scaled_array([1.0, 4.0], 16.0, jnp.float16))
      ScaledArray(data=[1. 2.], scale=4.0, dtype=float16)
    """

    def __init__(
        self, interpreter: Interpreting, eqn: JaxprEqn, operands: Sequence[Operand]
    ) -> None:
        self.interpreter = interpreter
        self.eqn = eqn
        self.operands = operands
        self.name: str = eqn.primitive.name
        self.params: Params = eqn.params
        self.in_avals = _compat.avals(eqn.invars)
        self.out_avals = _compat.avals(eqn.outvars)
        self.tracked = [x for x in operands if isinstance(x, Value)]
        self.storage = common_storage(x.storage for x in self.tracked)

    def shape(self, index: int = 0) -> tuple[int, ...]:
        """Return the shape of a result.

        Args:
          index: which result.
        """
        return self.out_avals[index].shape

    def dtype(self, index: int = 0) -> np.dtype:
        """Return the dtype of a result, as the traced function sees it.

        Args:
          index: which result.
        """
        return self.out_avals[index].dtype

    def constant(self, x: Operand) -> float | None:
        """Find the number that every entry of an operand equals.

        Args:
          x: one of the operands.

        Returns:
          The number, or None unless it is known at trace time.
        """
        if isinstance(x, Value):
            return None
        return self.interpreter.constants.uniform(x)

    def is_mask(self, x: Operand) -> bool:
        """Tell whether an operand may hold a mask constant, such as -1e9.

        Args:
          x: one of the operands.
        """
        if isinstance(x, Value):
            return x.masked
        return self.interpreter.constants.masked(x)

    @cached_property
    def keeps_plain(self) -> bool:
        """Whether 8-bit weights meet plain activations here, which then keep their dtype."""
        return self.storage.itemsize == 1 and any(map(self._is_plain_activation, self.operands))

    def _is_plain_activation(self, x: Operand) -> bool:
        if not (isinstance(x, jax.Array | np.ndarray) and is_float(x.dtype)):
            return False
        return x.dtype.itemsize > 1 and _blocks.count(x.size) > 1 and self.constant(x) is None

    def compute(self, *operands: Operand, **changes: Any) -> list[jax.Array]:
        """Apply the primitive to true values, in at least float32.

        Args:
          operands: tracked or plain operands, by default its own.
          changes: parameters to use in place of its own.

        Returns:
          A list of plain arrays, which `results` can track.
        """
        arrays = [wide(x) for x in operands or self.operands]
        if not changes and is_one_per_row(self.eqn):
            return [as_select(self.eqn, *arrays)]
        return _WIDENER.apply(self.eqn, arrays, **changes)

    def scale(self, formula: Function, *inputs: Lazy | None) -> Lazy | None:
        """Derive a scale from other scales. It is staged only if a result needs it.

        Args:
          formula: a function of scalar arrays.
          inputs: the scales that it gets, such as the `expected` of operands.

        Returns:
          A lazy scale, rounded as `ScalifyConfig.rounding_mode` says, or None if an input is None.
        """
        mode = self.interpreter.config.rounding_mode
        return derive(lambda *scales: pow2_round(formula(*scales), mode), *inputs)

    def result(
        self,
        y: Operand,
        index: int = 0,
        *,
        expected: Lazy | None = None,
        limit: Limit | None = None,
        blocks: Blocks = _LIKE_OPERANDS,
        masked: bool = False,
    ) -> Operand:
        """Track a result.

        Args:
          y: its true values, in at least float32.
          index: which result it is.
          expected: its scale by the base rules. Without one, it is measured if it is stored.
          limit: a bound on its magnitude, which saves that measurement.
          blocks: what shares a scale when it is stored. By default the operands decide.
          masked: whether the operation writes a mask constant into it.

        Returns:
          A `Value`. Integers and booleans stay plain, and so does all where `keeps_plain` holds.
        """
        aval = self.out_avals[index]
        is_array = isinstance(aval, jax.core.ShapedArray)
        if not is_array or not jnp.issubdtype(aval.dtype, jnp.inexact):
            return y
        if self.keeps_plain:
            return y.astype(aval.dtype)
        if blocks is _LIKE_OPERANDS:
            of_same_rank = [x for x in self.tracked if len(x.shape) == len(aval.shape)]
            blocks = _blocks.common(x.blocks for x in of_same_rank)
        keeps_mask = self.name not in CLEAR_MASK and any(x.masked for x in self.tracked)
        masked = masked or keeps_mask or fills_with_mask(self.eqn)
        # A function that asks for a narrow dtype gets it, whatever it was computed from.
        if is_narrow(aval.dtype) and self.storage.itemsize >= 4:
            storage = aval.dtype
        else:
            storage = self.storage
        if blocks is not None or not math.prod(aval.shape):
            limit = None
        if not isinstance(y, jax.Array):
            y = jnp.asarray(y)
        return Value(
            aval.dtype,
            storage,
            unrounded=y,
            blocks=blocks,
            expected=expected,
            limit=limit,
            masked=masked,
        )

    def results(self, ys: Sequence[jax.Array], **facts: Any) -> list[Operand]:
        """Track all the results.

        Args:
          ys: their true values, as `compute` gives them.
          facts: keywords of `result`, which hold for each.

        Returns:
          A list with what `result` gives for each.
        """
        return [self.result(y, i, **facts) for i, y in enumerate(ys)]


fallback = Rule(lambda op, *_: op.results(op.compute()), "fallback: widen, apply, measure")
"""The rule for a primitive that takes the fallback on purpose, and so never warns."""
