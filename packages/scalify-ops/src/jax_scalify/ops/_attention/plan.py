"""Whether cuDNN can compute a formula, and how.

cuDNN computes `softmax(scale * q @ k.T + bias) @ v`, where the scale is a number, and can leave out
what lies above the diagonal or beyond a window. It has no select, so a mask becomes a bias.
"""

import enum
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from .definition import Attention
from .formula import BAND, BOOL, Band, Term, X, as_mask, negation, number

# A constant mask this far down, such as BERT's -1e4, counts as -inf. Scores that outweigh it would
# have an error of 32 in bfloat16.
_DEEP = -9000.0


class Kind(enum.Enum):
    """What cuDNN needs beside the scale."""

    FLAGS = enum.auto()
    """Nothing but its causal mask and its window."""
    MASK = enum.auto()
    """One boolean mask. Its rows that are masked whole are set afterwards."""
    BIAS = enum.auto()
    """A bias, which the run must check before cuDNN may have it."""


@dataclass(frozen=True)
class Plan:
    """How to call cuDNN.

    Attributes:
        kind: What it needs beside the scale.
        scale: What multiplies the scores that count.
        band: The diagonals outside which all is masked.
        visible: Where the scores count.
        filling: For a `MASK`, the score of what is masked.
        zeroes_masked: Whether the program sets the masked weights to zero after the softmax.
    """

    kind: Kind
    scale: float
    band: Band
    visible: Term
    filling: float = -math.inf
    zeroes_masked: bool = False

    @property
    def is_causal(self) -> bool:
        return self.band.high is not None and self.band.high <= 0

    @property
    def window(self) -> tuple[int, int] | None:
        """The argument `local_window_size` of JAX's function."""
        if self.kind is not Kind.FLAGS or self.band.low is None:
            return None
        return -self.band.low, 0


@dataclass(frozen=True)
class _Mask:
    """A condition, and the score that replaces the others or is added to them, if that is known."""

    visible: Term
    filling: float | None
    is_added: bool

    @property
    def is_deep(self) -> bool:
        return self.filling is not None and self.filling <= _DEEP


def plan_for(attention: Attention, lengths: tuple[int, int]) -> Plan | str:
    """The plan for an attention with so many rows and columns, or what cuDNN lacks for it."""
    if attention.is_precise:
        return "the precision that it asks for"
    parts = _affine_parts(attention.scores)
    if isinstance(parts, str):
        return parts
    scale, masks, has_bias = parts
    if not 0 < scale < math.inf:
        return "a scale that is not positive"
    if any(mask.filling is not None and not mask.is_deep for mask in masks):
        return "a mask whose entries still count"

    conditions = [each for mask in masks for each in _conjuncts(mask.visible)]
    bands = [each.param for each in conditions if each.op == BAND]
    band = functools.reduce(Band.within, bands, Band())
    visible = functools.reduce(_both, conditions, number(True, BOOL))
    zeroed = _where_weights_are_kept(attention.weights)
    if zeroed is None or not set(zeroed) <= set(conditions):
        return "what is done to its weights, such as dropout"

    is_masked_only = not has_bias and all(mask.is_deep for mask in masks)
    if is_masked_only and len(bands) == len(conditions) and _suits_flags(band, lengths):
        return Plan(Kind.FLAGS, scale, band, visible)
    is_one_select = is_masked_only and len(masks) == 1 and not masks[0].is_added
    if is_one_select and (not zeroed or set(zeroed) == set(conditions)):
        filling = masks[0].filling if attention.is_shifted else None
        return Plan(Kind.MASK, scale, band, visible, filling or -math.inf, bool(zeroed))
    return Plan(Kind.BIAS, scale, band, visible)


def _affine_parts(scores: Term) -> tuple[float, list[_Mask], bool] | str:
    """The scale, the masks and whether there is a bias, or else the operation that is none."""
    scale = 1.0  # of the term that is looked at, in the whole
    masks = []
    has_bias = False
    term = scores
    while term != X:
        mask = as_mask(term)
        if mask is not None:
            visible, term, filling = mask
            masks.append(_Mask(visible, _scaled(filling, scale), is_added=False))
            continue
        inner = [x for x in term.args if x.has_variable]
        others = [x for x in term.args if not x.has_variable]
        is_first = term.args[0].has_variable
        factor = others[0].number if others else None
        if len(inner) != 1:
            return f"the {term.op} of its scores"
        if term.op == "mul" and factor is not None:
            scale *= factor
        elif term.op == "div" and is_first and factor:
            scale /= factor
        elif term.op == "add" or (term.op == "sub" and is_first):
            sign = 1 if term.op == "add" else -1
            added = _added_mask(others[0], sign * scale)
            if added is not None:
                masks.append(added)
            elif factor != 0:
                has_bias = True
        else:
            return f"the {term.op} of its scores"
        term = inner[0]
    return scale, masks, has_bias


def _scaled(term: Term, scale: float) -> float | None:
    if term.number is None:
        return None
    return term.number * scale


def _added_mask(bias: Term, scale: float) -> _Mask | None:
    """A bias as a mask, if it is 0 under a condition and far down otherwise."""
    if bias.op != "select_n" or bias.args[0].dtype != BOOL:
        return None
    condition, otherwise, chosen = bias.args
    for visible, zero, filling in (
        (condition, chosen, otherwise),
        (negation(condition), otherwise, chosen),
    ):
        mask = _Mask(visible, _scaled(filling, scale), is_added=True)
        if zero.number == 0 and mask.is_deep:
            return mask
    return None


def _where_weights_are_kept(weights: Term) -> list[Term] | None:
    """The conditions under which the softmax is not set to zero, or None if more is done to it."""
    conditions: list[Term] = []
    while weights != X:
        mask = as_mask(weights)
        if mask is None:
            return None
        visible, weights, _ = mask
        conditions += _conjuncts(visible)
    return conditions


def _conjuncts(condition: Term) -> Iterator[Term]:
    if condition.op == "and":
        for x in condition.args:
            yield from _conjuncts(x)
    elif condition.number is not True:
        yield condition


def _both(a: Term, b: Term) -> Term:
    return Term("and", BOOL, (a, b))


def _suits_flags(band: Band, lengths: tuple[int, int]) -> bool:
    """Whether cuDNN has this band, and every row sees a key in it."""
    if band == Band():
        return True
    if band.high != 0:
        return False
    return band.low is None or (band.low <= 0 and lengths[0] == lengths[1])
