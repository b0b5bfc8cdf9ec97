"""Finding the softmax in the formula of attention's weights.

The formula still holds the sums and the maxima of rows. It must come to

    linear(exp(scores - shift) / sum(exp(scores - shift)))

in any order of the linear steps and the division, or to `linear(exp(scores - logsumexp(scores)))`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from .._attention.formula import BAND, BOOL, CAST, Term, X, as_mask, number, where

SUM = "reduce_sum"
MAX = "reduce_max"
_NO_SCORE = number(-math.inf)


class Softmax(NamedTuple):
    """The fields of these names in `Attention`."""

    scores: Term
    weights: Term
    is_shifted: bool


def find_softmax(weights: Term) -> Softmax | None:
    """What comes before and after the softmax, or None if the weights are not provably such."""
    steps: list[Callable[[Term], Term]] = []
    summand = None
    term = weights
    while True:
        found = _as_exponentials(term, summand)
        if found is not None:
            break
        division = _as_division(term) if summand is None else None
        if division is not None:
            term, summand = division
            continue
        step = _as_linear(term)
        if step is None:
            return None
        term, apply = step
        steps.append(apply)
    scores, is_shifted = found
    after = X
    for apply in reversed(steps):
        after = apply(after)
    if any(part.op in (SUM, MAX) for formula in (scores, after) for part in formula.parts()):
        return None
    return Softmax(scores, after, is_shifted)


def _as_division(term: Term) -> tuple[Term, Term] | None:
    """What is divided by the sum of each row, and what is summed."""
    if term.op == "div" and term.args[1].op == SUM:
        return term.args[0], term.args[1].args[0]
    if term.op != "mul":
        return None
    for dividend, factor in (term.args, term.args[::-1]):
        is_quotient = factor.op == "div" and factor.args[0].number == 1
        is_power = factor.op == "integer_pow" and factor.param == -1
        if (is_quotient or is_power) and factor.args[-1].op == SUM:
            return dividend, factor.args[-1].args[0]
    return None


def _as_linear(term: Term) -> tuple[Term, Callable[[Term], Term]] | None:
    """The operand in which `term` is linear, and `term` as a function of that."""
    inner = {x for x in term.args if x.has_variable}
    if term.op == "select_n" and term.args[0].has_variable:
        return _as_cleaning(term)
    if len(inner) != 1:
        return None
    (operand,) = inner
    mask = as_mask(term)
    is_zeroing = mask is not None and mask[2].number == 0
    is_factor = term.op == "mul" and term.args[0] != term.args[1]
    is_divisor = term.op == "div" and not term.args[1].has_variable
    if not (is_zeroing or is_factor or is_divisor):
        return None
    return operand, lambda x: term.replacing({operand: x})


def _as_cleaning(term: Term) -> tuple[Term, Callable[[Term], Term]] | None:
    """The same for a step of `nan_to_num`, which commutes with a factor too."""
    if len(term.args) != 3 or len(term.args[0].args) != 2:
        return None
    test, operand, filling = term.args
    if test.op == "ne" and test.args == (operand, operand) and filling.number == 0:
        return operand, lambda x: term.replacing({operand: x})
    finds_infinity = test.op == "eq" and test.args[1].number in (math.inf, -math.inf)
    if finds_infinity and _is_bounded(test.args[0]):
        return operand, lambda x: x
    return None


def _is_bounded(term: Term) -> bool:
    """Whether `term` is a softmax, perhaps with some zeros put in, and so is never infinite."""
    softmax = find_softmax(term)
    if softmax is None:
        return False
    return not any(x.op in ("mul", "div") and x.has_variable for x in softmax.weights.parts())


def _as_exponentials(term: Term, summand: Term | None) -> tuple[Term, bool] | None:
    """The scores and whether they are shifted, if `term / sum(summand)` is their softmax.

    Without a summand, `term` itself must be that.
    """
    if summand is None:
        return _as_exponential_of_logarithm(term)
    visible, exponential = _without_gate(summand)
    if exponential.op != "exp" or term not in (summand, exponential):
        return None
    scores, is_shifted = _without_shift(exponential.args[0], visible)
    if visible is None:
        return scores, is_shifted
    if _is_masked_by(scores, visible):  # as in `jax.nn.softmax(where=...)`
        return scores, is_shifted
    if term != summand:
        return None
    return where(visible, scores, _NO_SCORE), is_shifted


def _as_exponential_of_logarithm(term: Term) -> tuple[Term, bool] | None:
    if term.op != "exp" or term.args[0].op != "sub":
        return None
    scores, logarithm = term.args[0].args
    candidates = [(logarithm, scores)]
    if logarithm.op == "add":  # `logsumexp` takes a shift off, and adds it again
        for own, shift in (logarithm.args, logarithm.args[::-1]):
            candidates.append((own, Term("sub", scores.dtype, (scores, shift))))
    for own, shifted in candidates:
        total = own.args[0] if own.op == "log" else own
        total = total.args[0] if total.op == "abs" else total
        is_sum = own.op == "log" and total.op == SUM and total.args[0].op == "exp"
        if is_sum and total.args[0].args[0] == shifted:
            return _without_shift(shifted, None)
    return None


def _without_gate(summand: Term) -> tuple[Term | None, Term]:
    """Where the exponentials count, if a mask is applied after them, and what is masked."""
    mask = as_mask(summand)
    if mask is not None and mask[2].number == 0:
        return mask[0], mask[1]
    if summand.op == "mul":
        for inner, gate in (summand.args, summand.args[::-1]):
            if gate.has_variable:
                continue
            if gate.op == CAST and gate.args[0].dtype == BOOL:
                return gate.args[0], inner
            values = [x.number for x in gate.args[1:]]
            if gate.op == "select_n" and gate.args[0].op == BAND and values == [0, 1]:
                return gate.args[0], inner
    return None, summand


def _is_masked_by(scores: Term, visible: Term) -> bool:
    mask = as_mask(scores)
    return mask is not None and mask[0] == visible and mask[2].number == -math.inf


def _without_shift(scores: Term, visible: Term | None) -> tuple[Term, bool]:
    """The scores before each row's maximum was taken off, and whether it was."""
    is_shifted = False
    while scores.op == "sub":
        inner, shift = scores.args
        peaked = _peaked(shift)
        is_of_visible = False
        if peaked is not None and visible is not None and _is_masked_by(peaked, visible):
            is_of_visible = inner in peaked.args[1:]
        if peaked != inner and not is_of_visible:
            break
        scores, is_shifted = inner, True
    return scores, is_shifted


def _peaked(shift: Term) -> Term | None:
    """What `shift` is the maximum of in each row, wherever that is finite."""
    while shift.op != MAX:
        operands = [x for x in shift.args if x.has_variable]
        is_idle_max = shift.op == "max" and -math.inf in [x.number for x in shift.args]
        is_made_finite = shift.op == "select_n" and shift.args[0] == Term(
            "is_finite", BOOL, shift.args[-1:]
        )
        if not operands or not (shift.op == "stop_gradient" or is_idle_max or is_made_finite):
            return None
        shift = operands[-1]
    return shift.args[0]
