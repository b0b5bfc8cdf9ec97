"""Bounds on activations, from how they were computed.

`scalify` sees one operation at a time, and so cannot know that `x * rsqrt(mean(x**2))` is small
whatever `x` is. Here the graph shows normalisations, softmaxes, matmuls and bounded functions. A
bound is a small computation on weights and on statistics that the program has anyway, so it takes
no pass over an activation.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jax_scalify import internal
from jax_scalify.fp8._program.peaks import known_peak
from jax_scalify.internal import blocks, dataflow, kinds
from jax_scalify.ops.internal import (
    INLINED_CALLS,
    PRIMITIVES,
    Address,
    Node,
    Step,
    enclosing_equations,
    product_of,
)

_ANNOTATIONS = frozenset({"fp8_result", "rebalance", "scaled_like", "set_scaling", "stop_scaling"})
_SAME_VALUES = kinds.COPIES | _ANNOTATIONS | {"broadcast_in_dim", "convert_element_type"}
# An index may pick a fill value.
_MOVES = (kinds.MOVES - {"gather", "dynamic_slice"}) | _SAME_VALUES | {"neg", "abs"}
_CHOICES = frozenset({"max", "min", "concatenate", "select_n"})
_LARGEST_RESULTS = {"tanh": 1, "logistic": 1, "erf": 1, "sin": 1, "cos": 1, "erfc": 2}
_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "exp", "reduce_sum"})
_POWERS = frozenset({"square", "integer_pow", "rsqrt", "sqrt"})
_UNDERSTOOD = _MOVES.union(_CHOICES, _LARGEST_RESULTS, _ARITHMETIC, _POWERS, PRIMITIVES)
_OPAQUE = ""
"""Stands for the operation of a value that is taken as it is, as an input is."""

# The bodies of these close over the values around them.
_CLOSURES = kinds.BORDERS - {"shard_map"}
# A function with a custom JVP is looked into unless it holds one of these.
_COSTLY = kinds.BORDERS.union(PRIMITIVES, {"custom_vjp_call"})

# How many operations back the search goes: for a bound, for a gain or a bias, for the biases and
# the factors of a normalisation, for its sum of squares, and to compare two values.
_MAX_DEPTH = 24
_PARAMETER_DEPTH = 3
_MOST_BIASES = 2
_FACTOR_DEPTH = 3
_STATISTIC_DEPTH = 12
_COMPARISON_DEPTH = 4

# By how many bits the peak of a row typically exceeds its root mean square.
_PEAK_OVER_RMS = 2
# What rounding to FP8 can add to the magnitude of an operand.
_ROUNDING = 1.125

_Compute = Callable[[Step], jax.Array]


class Bound(NamedTuple):
    """A bound on the magnitudes in an array.

    Attributes:
        compute: Gives its value when the walk reaches the product.
        slack: By how many bits it is expected to lie above the array's peak.
    """

    compute: _Compute
    slack: float


class _Normalised(NamedTuple):
    """The Euclidean length of an array along `axes` is at most what `length` gives."""

    length: _Compute
    axes: frozenset[int]
    slack: float


class Bounds:
    """Finds bounds for the operands of one product, from the values that this product can see.

    Attributes:
        reads: The values that those bounds read, which the walk must keep.
    """

    def __init__(self, product: Node) -> None:
        self.reads: set[Node] = set()
        self._around: dict[Address, str] = {
            address: eqn.primitive.name for address, eqn in enclosing_equations(product)
        }
        self._ops: dict[Node, str] = {}

    def of(self, x: Node, depth: int = 0) -> Bound | None:
        """A bound on `x`, which lies `depth` operations before the product."""
        x = self._source(x)
        if not x.is_float or depth > _MAX_DEPTH:
            return None
        if depth and not _is_matrix(x):
            return Bound(self._magnitude(x), 0)
        op = self._op(x)
        if op in _LARGEST_RESULTS:
            return Bound(lambda _: jnp.float32(_LARGEST_RESULTS[op]), 0)
        normalised = self._normalised(x)
        if normalised is not None:
            width = blocks.count(_width(x, normalised.axes))
            length_over_peak = max(math.log2(width) / 2 - _PEAK_OVER_RMS, 0)
            return Bound(normalised.length, normalised.slack + length_over_peak)
        if op == "dot_general":
            return self._of_dot(x, depth)
        if op == "div":
            return self._of_quotient(x, depth)
        if op in _MOVES | _CHOICES | {"add", "sub", "mul"}:
            return self._of_combination(x, depth)
        return None

    def _of_parameter(self, x: Node) -> Bound | None:
        """A bound on a gain or a bias, which is a few operations from an input at most."""
        return self.of(x, _MAX_DEPTH - _PARAMETER_DEPTH)

    def _of_quotient(self, x: Node, depth: int) -> Bound | None:
        divisor = self._source(x.operands[1])
        if divisor.size != 1:
            return None
        dividend = self.of(x.operands[0], depth + 1)
        if dividend is None:
            return None
        magnitude = self._magnitude(divisor)
        return Bound(lambda step: dividend.compute(step) / magnitude(step), dividend.slack)

    def _of_combination(self, x: Node, depth: int) -> Bound | None:
        """A bound on a sum or a product, or on what takes its entries from its operands."""
        op = self._op(x)
        operands = x.operands[1:] if op == "select_n" else x.operands
        parts = []
        for operand in operands:
            part = self.of(operand, depth + 1)
            if part is None:
                return None
            parts.append(part)
        slacks = [part.slack for part in parts]
        if op == "mul":
            return Bound(functools.partial(_combined, operator.mul, parts), sum(slacks))
        if op in ("add", "sub"):
            return Bound(functools.partial(_combined, operator.add, parts), max(slacks))
        return Bound(functools.partial(_combined, jnp.maximum, parts), max(slacks))

    def _of_dot(self, y: Node, depth: int) -> Bound | None:
        dot = product_of(y.eqn)
        for side, x in enumerate(y.operands):
            other = y.operands[1 - side]
            axes = frozenset(dot.summed[side])
            if self._softmax_axes(x) == axes:  # a weighted mean
                return self.of(other, depth + 1)
            normalised = self._normalised(x)
            if normalised is not None and normalised.axes == axes and self._is_input(other):
                return self._projected(normalised, other, dot.sizes[2])
        return None

    def _projected(self, x: _Normalised, weight: Node, terms: int) -> Bound:
        """By Cauchy and Schwarz, a sum is at most the product of its operands' lengths."""
        magnitude = self._magnitude(weight)

        def compute(step: Step) -> jax.Array:
            return x.length(step) * magnitude(step) * (internal.scales.root(terms) * _ROUNDING**2)

        return Bound(compute, x.slack + math.log2(max(blocks.count(terms), 1)) / 2 + 1)

    # Softmaxes and normalisations.

    def _softmax_axes(self, x: Node) -> frozenset[int] | None:
        """The axes along which `x` sums to one, if it is a softmax."""
        source = self._source(x)
        op = self._op(source)
        if op == "reshape":  # as for groups of heads
            before = source.operands[0]
            keeps_rows = bool(x.shape) and before.shape[-1:] == x.shape[-1:]
            if keeps_rows and self._softmax_axes(before) == {len(before.shape) - 1}:
                return frozenset({len(x.shape) - 1})
        if op != "div":
            return None
        exponentials, total = source.operands
        summed = self._summed(total)
        if summed is None or exponentials.shape != x.shape:
            return None
        terms, axes = summed
        terms = self._source(terms)
        sums_own_terms = terms is self._source(exponentials) and self._op(terms) == "exp"
        if sums_own_terms and total.shape == _kept(x.shape, axes):
            return axes
        return None

    def _normalised(self, x: Node, biases: int = 0) -> _Normalised | None:
        """Recognise `c * r * gain + bias`, where `r` comes from each row's sum of `c**2`."""
        source = self._source(x)
        op = self._op(source)
        if source.shape != x.shape or biases > _MOST_BIASES:
            return None
        if op == "add":
            return self._with_bias(source, biases)
        if op in ("mul", "div"):
            return self._with_gains(source)
        return None

    def _with_bias(self, x: Node, biases: int) -> _Normalised | None:
        y, bias = sorted(x.operands, key=lambda term: self._source(term).size, reverse=True)
        if y.shape != x.shape:
            return None
        inner = self._normalised(y, biases + 1)
        if inner is None:
            return None
        shift = self._of_parameter(bias)
        if shift is None:
            return None
        width = _width(x, inner.axes)

        def length(step: Step) -> jax.Array:
            return inner.length(step) + internal.scales.root(width) * shift.compute(step)

        return inner._replace(length=length)

    def _with_gains(self, x: Node) -> _Normalised | None:
        """Try each factor of `x` as `r`, and each other one as `c`. The rest are then gains."""
        factors = list(self._factors(x, 1, _FACTOR_DEPTH))
        for i, (r, power) in enumerate(factors):
            others = factors[:i] + factors[i + 1 :]
            is_root = self._op(self._source(r)) in ("rsqrt", "sqrt")
            if not is_root or any(other_power != 1 for _, other_power in others):
                continue
            for j, (c, _) in enumerate(others):
                if c.shape != x.shape:
                    continue
                gains = [self._of_parameter(gain) for gain, _ in others[:j] + others[j + 1 :]]
                if None in gains:
                    continue
                found = self._rescaled_rows(c, r, power, list(filter(None, gains)))
                if found is not None:
                    return found
        return None

    def _factors(self, x: Node, power: int, depth: int) -> Iterator[tuple[Node, int]]:
        """The factors of `x`, each with its power, which is -1 for a divisor."""
        source = self._source(x)
        op = self._op(source)
        if op not in ("mul", "div") or not depth or not _is_matrix(x) or source.shape != x.shape:
            yield x, power
            return
        yield from self._factors(source.operands[0], power, depth - 1)
        if op == "div":
            power = -power
        yield from self._factors(source.operands[1], power, depth - 1)

    def _rescaled_rows(
        self, c: Node, r: Node, power: int, gains: list[Bound]
    ) -> _Normalised | None:
        for squares in self._sums_behind(r, _STATISTIC_DEPTH):
            terms = squares.operands[0]
            axes = frozenset(squares.eqn.params["axes"])
            base = self._squared(terms)
            if base is None or r.shape != _kept(c.shape, axes) or terms.shape != c.shape:
                continue
            if self._same(base, c) or self._is_centred(c, base, axes):
                longest = Bound(self._longest_row(squares, r, power), 0)
                length = functools.partial(_combined, operator.mul, [longest, *gains])
                return _Normalised(length, axes, len(gains) / 2)
        return None

    def _longest_row(self, squares: Node, r: Node, power: int) -> _Compute:
        """The length of the longest row of `c * r**power`.

        It is read from the normalisation's own statistics, so that it follows an epsilon that
        outweighs the variance.
        """
        read_squares = self._reader(squares)
        read_factors = self._reader(r)
        key = squares, r, power

        def compute(step: Step) -> jax.Array:
            if key not in step.cache:
                sums = internal.unscaled(lax.stop_gradient(read_squares(step)))
                factors = internal.unscaled(lax.stop_gradient(read_factors(step)))
                lengths = jnp.sqrt(sums) * jnp.abs(factors.reshape(sums.shape)) ** power
                # A row whose length is not finite is not finite at any scale.
                step.cache[key] = jnp.max(jnp.where(jnp.isfinite(lengths), lengths, 0), initial=0)
            return step.cache[key]

        return compute

    # Small patterns.

    def _source(self, x: Node) -> Node:
        """`x` before the broadcasts and copies that made it."""
        while self._op(x) in _SAME_VALUES and x.operands[0].is_float:
            x = x.operands[0]
        return x

    def _is_input(self, x: Node) -> bool:
        while self._op(x) in _MOVES:
            x = x.operands[0]
        return self._op(x) == _OPAQUE

    def _is_zero(self, x: Node) -> bool:
        while self._op(x) in _MOVES:
            source = x.eqn.invars[0]
            if isinstance(source, core.Literal):
                return not np.any(source.val)
            x = x.operands[0]
        return False

    def _summed(self, total: Node) -> tuple[Node, frozenset[int]] | None:
        """The terms and the axes, if `total` is a sum."""
        total = self._source(total)
        if self._op(total) != "reduce_sum":
            return None
        return total.operands[0], frozenset(total.eqn.params["axes"])

    def _squared(self, x: Node) -> Node | None:
        """What `x` is the square of, if it is one."""
        x = self._source(x)
        op = self._op(x)
        is_power = op == "square" or (op == "integer_pow" and x.eqn.params["y"] == 2)
        if is_power or (op == "mul" and self._same(x.operands[0], x.operands[1])):
            return x.operands[0]
        return None

    def _sums_behind(self, x: Node, depth: int) -> Iterator[Node]:
        op = self._op(x)
        if op == "reduce_sum":
            yield x
        elif op != _OPAQUE and depth:
            for operand in x.operands:
                yield from self._sums_behind(operand, depth - 1)

    def _is_centred(self, c: Node, x: Node, axes: frozenset[int]) -> bool:
        """Whether `c` is `x` less its mean, or less zeros as in Flax's RMSNorm.

        Neither makes a row longer.
        """
        c = self._source(c)
        if self._op(c) != "sub" or not self._same(c.operands[0], x):
            return False
        if self._is_zero(c.operands[1]):
            return True
        mean = self._source(c.operands[1])
        if self._op(mean) != "div":
            return False
        summed = self._summed(mean.operands[0])
        return summed is not None and summed[1] == axes and self._same(summed[0], x)

    def _same(self, a: Node, b: Node, depth: int = _COMPARISON_DEPTH) -> bool:
        """Whether two arrays are computed alike, as `jnp.var` finds its caller's mean again."""
        a = self._source(a)
        b = self._source(b)
        if a is b:
            return True
        op = self._op(a)
        if not depth or op != self._op(b) or op not in ("sub", "div", "reduce_sum"):
            return False
        if a.eqn.params.get("axes") != b.eqn.params.get("axes"):
            return False
        # The divisors of two means are equal, but they are not the same node.
        pairs = [(x, y) for x, y in zip(a.operands, b.operands, strict=True) if x.shape or y.shape]
        return bool(pairs) and all(self._same(x, y, depth - 1) for x, y in pairs)

    # What the product can see, and how it reads that.

    def _op(self, x: Node) -> str:
        """The operation that computes `x`, if it is understood and its operands are in sight."""
        if x not in self._ops:
            is_open = x.op in _UNDERSTOOD and self._is_in_sight(x)
            self._ops[x] = x.op if is_open else _OPAQUE
        return self._ops[x]

    def _is_in_sight(self, x: Node) -> bool:
        """Whether the product's trace can read the operands of `x`, or can compute them again."""
        around_x = dict(enclosing_equations(x))
        for address, eqn in around_x.items():
            is_open = eqn.primitive.name in INLINED_CALLS or _is_cheap_custom_jvp(eqn)
            if address not in self._around and not is_open:
                return False
        return all(
            address in around_x or name in INLINED_CALLS or name in _CLOSURES
            for address, name in self._around.items()
        )

    def _reader(self, x: Node) -> _Compute:
        """What gives the value of `x` when the walk reaches the product."""
        is_hidden = any(_is_cheap_custom_jvp(eqn) for _, eqn in enclosing_equations(x))
        if x.op == dataflow.CONSTANT or not is_hidden or not self._is_in_sight(x):
            self.reads.add(x)
            return lambda step: step.value(x)
        if x.op == dataflow.SHARD:
            return self._reader(x.operands[0])
        # A function such as `relu` stays whole for its derivative, so this is computed once more.
        operands = [self._reader(operand) for operand in x.operands]

        def compute_again(step: Step) -> jax.Array:
            if x not in step.cache:
                values = [lax.stop_gradient(read(step)) for read in operands]
                step.cache[x] = internal.rebind(x.eqn, values)[x.index]
            return step.cache[x]

        return compute_again

    def _magnitude(self, x: Node) -> _Compute:
        read = self._reader(x)

        def compute(step: Step) -> jax.Array:
            value = lax.stop_gradient(read(step))
            if value.size != 1:
                return known_peak(value)
            return jnp.abs(internal.unscaled(value)).reshape(()).astype(jnp.float32)

        return compute


def _is_cheap_custom_jvp(eqn: core.JaxprEqn) -> bool:
    is_custom_jvp = eqn.primitive.name == "custom_jvp_call"
    return is_custom_jvp and not eqn.effects and not internal.reaches(eqn, _COSTLY)


def _combined(
    combine: Callable[[jax.Array, jax.Array], jax.Array], parts: Sequence[Bound], step: Step
) -> jax.Array:
    return functools.reduce(combine, [part.compute(step) for part in parts])


def _is_matrix(x: Node) -> bool:
    """Whether `x` extends along more than one axis, which a gain or a statistic does not."""
    return sum(n != 1 for n in x.shape) > 1


def _width(x: Node, axes: frozenset[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _kept(shape: Sequence[int], axes: frozenset[int]) -> tuple[int, ...]:
    """The shape of a sum over `axes` that keeps its dimensions."""
    kept = list(shape)
    for axis in axes:
        kept[axis] = 1
    return tuple(kept)
