"""Whether a narrow run follows the unrounded one.

Two healthy runs drift apart, since training magnifies any difference. So entries are compared only
after one step from the same state. Between whole runs, only sizes are.

- A result may differ from the unrounded step's by the tolerance. A few huge entries, or an offset
  that all share, do not excuse the others.
- A gradient, or the change of a state, may be as noisy as it likes. But what it holds of the true
  one must be between half and twice that, or the difference must be such as noise could make.
- A state may not move three times as far as in the unrounded run, nor a third as far.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jax_scalify import internal

from .arrays import FLOAT32_BITS
from .outline import Outline
from .runs import Key, Record, Run

_BIAS = 2.0
_FURTHER = 3.0
_SIGMAS = 3.0
# Fewer entries, over all steps, tell nothing about noise.
_FEWEST = 16
# A state has moved too far once that holds for so many steps in a row, or up to the last.
_LASTING = 3
# Beside an array's own size, a move below one step of bfloat16 is none.
_NEGLIGIBLE = 2.0**-8
# A stored array may hold bfloat16 whatever its dtype.
_STORED_BITS = 7
# If half of a result's entries are off by this share, its largest ones do not excuse that.
_MOSTLY_WRONG = 0.5
# The error of a result may be this many tolerances of the spread of its entries.
_OF_SPREAD = 5
# An entry is float32's own noise if a twin run changes its first moves by this share.
_UNSTEADY = 0.05
_FIRST_MOVES = 4


@dataclass(frozen=True)
class Departure:
    """An array that does not follow the unrounded run.

    Attributes:
        step: From which step on, counting from 1.
        how: Words that follow its name, such as "is 14% off".
    """

    key: Key
    step: int
    how: str


class _Series(NamedTuple):
    """The samples of one array, with a row for each step. A result counts as starting from zero."""

    before: np.ndarray
    own: np.ndarray
    exact: np.ndarray
    """What the unrounded step made of `before`."""
    reference_moved: np.ndarray
    """How far the unrounded run has come from its start."""
    own_moved: np.ndarray
    rounding_step: np.ndarray


class Judge:
    """Compares runs with the `reference`, which rounds nothing.

    `twin` gives another such run, whose state starts with other last bits.
    """

    def __init__(
        self, outline: Outline, reference: Run, twin: Callable[[], Run], tolerance: float
    ) -> None:
        self.outline = outline
        self.reference = reference
        self.tolerance = tolerance
        self._twin = twin

    def departures(self, run: Run) -> list[Departure]:
        """The arrays of `run` that depart, the earliest first."""
        found = []
        for key in self.outline.compared:
            if len(run.own.samples.get(key, ())) != run.steps:
                continue
            departure = self._nonfinite(run, key)
            if departure is None and any(self._signs(run, key, None)):
                is_signal = self._is_signal(key)
                departure = min(self._signs(run, key, is_signal), key=_step_of, default=None)
            if departure is not None:
                found.append(departure)
        return sorted(found, key=_step_of)

    def spoiled_reference(self) -> Departure | None:
        """The first array in which the unrounded run itself makes a NaN."""
        found = []
        for key in self.outline.compared:
            counts = np.array(self.reference.own.nonfinite[key])
            is_worse = counts > sum(self.reference.start.nonfinite.get(key, ()))
            rows = self.reference.own.rows(key, len(counts))
            is_mask = np.isneginf(rows).any(1) & (np.isfinite(rows) | np.isneginf(rows)).all(1)
            is_worse &= ~is_mask
            if is_worse.any():
                found.append(Departure(key, int(is_worse.argmax()) + 1, "is not finite"))
        return min(found, key=_step_of, default=None)

    def result_error(self, run: Run) -> float:
        """The largest relative error of a result over all steps, but for those of gradients."""
        errors = [self.error(run, key) for key in self._plain_results()]
        return max(errors, default=0.0)

    def error(self, run: Run, key: Key) -> float:
        """The relative error of a result, or of what one step changes in a state."""
        if self._nonfinite(run, key):
            return np.inf
        series = self._series(run, key, None)
        return float(_errors(series.own - series.before, series.exact - series.before)[-1])

    def between(self, narrow: Record, exact: Record, steps: int) -> list[Departure]:
        """The results in `narrow` that are off from those that the same steps gave in `exact`."""
        found = []
        for key in self._plain_results():
            own, wanted = narrow.rows(key, steps), exact.rows(key, steps)
            is_known = _is_known(own) & _is_known(wanted)
            own, wanted = np.where(is_known, own, 0), np.where(is_known, wanted, 0)
            found += list(_is_off(key, own, wanted, self.tolerance))
        return sorted(found, key=_step_of)

    def _plain_results(self) -> list[Key]:
        keys = self.outline.compared
        return [key for key in keys if key[0] == "result" and key not in self.outline.gradients]

    def _nonfinite(self, run: Run, key: Key) -> Departure | None:
        allowed = self.reference.own.nonfinite[key][: run.steps]
        is_worse = np.array(run.own.nonfinite[key]) > allowed
        if is_worse.any():
            return Departure(key, int(is_worse.argmax()) + 1, "is not finite")
        return None

    def _signs(self, run: Run, key: Key, is_signal: np.ndarray | None) -> Iterator[Departure]:
        """Each way in which an array departs, in those of its entries that are no mere noise."""
        series = self._series(run, key, is_signal)
        if key[0] == "result" and key not in self.outline.gradients:
            yield from _is_off(key, series.own, series.exact, self.tolerance)
        else:
            yield from _is_biased(key, series)
        yield from _has_other_size(key, series)

    def _series(self, run: Run, key: Key, is_signal: np.ndarray | None) -> _Series:
        own, exact = run.own.rows(key, run.steps), run.exact.rows(key, run.steps)
        reference = self.reference.own.rows(key, run.steps)
        start = reference_start = np.zeros_like(own[:1])
        before = np.zeros_like(own)
        bits = FLOAT32_BITS
        if key in run.start.samples:
            start, reference_start = run.start.rows(key, 1), self.reference.start.rows(key, 1)
            before = np.concatenate([start, own[:-1]])
            storage = run.storages[key[1]]
            bits = storage.bits
            if storage.is_narrow and storage.owner == "quantize":
                bits = min(bits, _STORED_BITS)

        is_known = _is_known(own) & _is_known(exact) & _is_known(reference) & _is_known(before)
        is_known &= _is_known(start) & _is_known(reference_start)
        if is_signal is not None:
            is_known &= is_signal
        with np.errstate(invalid="ignore"):
            arrays = before, own, exact, reference - reference_start, own - start
        before, own, exact, reference_moved, own_moved = (np.where(is_known, x, 0) for x in arrays)
        rounding_step = np.maximum(abs(before), abs(exact)) * 2.0**-bits
        return _Series(before, own, exact, reference_moved, own_moved, rounding_step)

    def _is_signal(self, key: Key) -> np.ndarray:
        """The entries that float32 itself determines.

        The gradient of a bias before a normalization is zero but for rounding, in any precision.
        Adam then moves that bias by noise alone.
        """
        is_noise = self._is_noise(key)
        for other in self.outline.feeding(key):
            is_noise = is_noise | self._is_noise(other)
        if is_noise.mean() > 0.5:  # the others agreed by chance
            return np.zeros_like(is_noise)
        return ~is_noise

    def _is_noise(self, key: Key) -> np.ndarray:
        moves = []
        for run in (self.reference, self._twin()):
            rows = run.own.rows(key, run.steps)
            start = run.start.rows(key, 1) if key in run.start.samples else 0.0
            with np.errstate(invalid="ignore"):
                moves.append(np.nan_to_num(rows - start, nan=0, posinf=0, neginf=0))
        first = int(moves[0].any(1).argmax())
        moved, twin_moved = (x[first : first + _FIRST_MOVES] for x in moves)
        last_bits = 4 * 2.0**-FLOAT32_BITS * abs(np.nan_to_num(rows[first : first + _FIRST_MOVES]))
        unsteady = np.maximum(abs(moved - twin_moved) - last_bits, 0)
        return _lengths(unsteady.T) > _UNSTEADY * _lengths(moved.T)


def _times(factor: float) -> str:
    if factor >= 10:
        return f"{factor:,.0f} times"
    return f"{factor:.2g} times"


def _step_of(departure: Departure) -> int:
    return departure.step


def _is_known(x: np.ndarray) -> np.ndarray:
    """The entries that are finite, and no mask."""
    return np.isfinite(x) & (x > -internal.thresholds.MASK)


def _lengths(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(rows).sum(1))


def _ratio(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a / b`, where 0 / 0 is 0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(a == 0, 0, a / b)


def _errors(own: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """The relative error of all steps so far, after each."""
    return np.sqrt(_ratio(np.cumsum(_lengths(own - exact) ** 2), np.cumsum(_lengths(exact) ** 2)))


def _since(is_beyond: np.ndarray) -> int | None:
    """The step from which on something holds up to the last, if it holds there."""
    if not is_beyond[-1]:
        return None
    return int(np.flatnonzero(np.concatenate([[True], ~is_beyond]))[-1]) + 1


def _is_off(key: Key, own: np.ndarray, exact: np.ndarray, tolerance: float) -> Iterator[Departure]:
    errors = _errors(own, exact)
    step = _since(errors > tolerance)
    if step is not None:
        yield Departure(key, step, f"is {errors[-1]:.0%} off")
        return
    counts = np.cumsum(np.count_nonzero(exact, 1))
    # A common offset, such as logits have, hides how far their differences are off.
    offsets = exact.mean(1, keepdims=True)
    of_spread = _errors(own - offsets, exact - offsets)
    is_hidden = (of_spread > _OF_SPREAD * tolerance) & (errors > tolerance / 2)
    step = _since(is_hidden & (exact.shape[1] >= _FEWEST))
    if step is not None:
        how = f"is {errors[-1]:.0%} off, which is {of_spread[-1]:.0%} of its spread"
        yield Departure(key, step, how)
        return
    wrong = np.cumsum(
        ((abs(own - exact) > max(_MOSTLY_WRONG, tolerance) * abs(exact)) & (exact != 0)).sum(1)
    )
    step = _since((wrong > counts / 2) & (exact.shape[1] >= _FEWEST))
    if step is not None:
        yield Departure(key, step, f"is wrong in {wrong[-1] / counts[-1]:.0%} of its entries")


def _is_biased(key: Key, series: _Series) -> Iterator[Departure]:
    """Fit the narrow changes as a multiple of the true ones, and ask whether it can be near 1."""
    true, own = series.exact - series.before, series.own - series.before
    squares, products = np.square(true).sum(1), (true * own).sum(1)
    energy = np.cumsum(squares)
    slope = _ratio(np.cumsum(products), energy)

    def scatter(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The sum of `(y - slope * x) ** 2` over the steps so far."""
        xx, xy, yy = (np.cumsum(z.reshape(len(z), -1).sum(1)) for z in (x * x, x * y, y * y))
        return np.maximum(yy - 2 * slope * xy + slope**2 * xx, 0)

    # The errors of one step may be all alike, as when they come from one number in the loss.
    variance = np.maximum(scatter(true * true, true * own), scatter(squares, products))
    # Stochastic rounding may move no entry at all, which would show no scatter.
    step = series.rounding_step
    variance += np.cumsum((true**2 * np.minimum(abs(true) * step, step**2 / 4)).sum(1))
    margin = _SIGMAS * _ratio(np.sqrt(variance), energy)
    is_enough = np.cumsum(np.count_nonzero(true, 1)) >= _FEWEST
    since = _since(is_enough & ((slope + margin < 1 / _BIAS) | (slope - margin > _BIAS)))
    if since is not None:
        what = "change" if key[0] == "state" else "value"
        yield Departure(key, since, f"gets {max(slope[-1], 0):.0%} of its true {what}")


def _has_other_size(key: Key, series: _Series) -> Iterator[Departure]:
    own, wanted = _lengths(series.own_moved), _lengths(series.reference_moved)
    errors = _lengths(series.own - series.exact)
    if key[0] == "result":
        own, wanted, noise = np.cumsum(own), np.cumsum(wanted), np.cumsum(errors)
        step = _since((own > _BIAS * wanted + noise) | (own + noise < wanted / _BIAS))
        if step is not None:
            yield Departure(key, step, f"is {_times(_ratio(own, wanted)[-1])} as large on average")
        return

    own, wanted = np.maximum.accumulate(own), np.maximum.accumulate(wanted)
    noise = _SIGMAS * np.sqrt(np.cumsum(errors**2)) + _NEGLIGIBLE * _lengths(series.before[:1])
    is_beyond = (own > _FURTHER * wanted + noise) | (own + noise < wanted / _FURTHER)
    for at in np.flatnonzero(is_beyond).tolist():
        if is_beyond[at : at + _LASTING].all():
            how = "moves, though it should not"
            if not own[at]:
                how = "stands still, though it should move"
            elif wanted[at]:
                how = f"has moved {_times(own[at] / wanted[at])} as far"
            yield Departure(key, at + 1, how)
            return
