"""Finding what to leave wide so that a run follows the unrounded one. Each remedy is tried."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from .._program.switches import Product, Switches
from .arrays import float_arrays
from .runs import Run
from .steps import narrow_step
from .trial import Trial
from .verdict import Departure

# After so many simulated runs, the parts of the state that have not been looked at stay wide whole.
_MOST_SIMULATIONS = 48
# Products are left wide until the results are this far inside the tolerance, for other data's sake.
_MARGIN = 0.8


@dataclass(frozen=True)
class Remedy:
    """What to leave wide, and the run that shows that this works.

    Attributes:
        arrays: The paths of arrays in the state.
        products: Products, each with its share of the error that all of them make.
        converted: All the products that the recipe converts, if some are to be left wide.
        is_storage: Whether rounding the state is enough to make the run depart.
    """

    run: Run
    arrays: Sequence[str] = ()
    products: Sequence[tuple[Product, float]] = ()
    converted: Sequence[Product] = ()
    is_storage: bool = True


def find_remedy(trial: Trial, first: Departure | None, broken: Sequence[str]) -> Remedy | None:
    """The least that need be left wide, or None if nothing helps.

    `first` is the earliest departure of the run as it was given, and `broken` are arrays that are
    known to be wrong in their format.
    """
    steps = _steps_that_show(trial, first)
    wide = list(broken)
    if first is not None and trial.narrow:
        wide = _arrays_to_keep_wide(trial, wide, steps)
    if wide:
        run = trial.real(wide)
        departures = trial.departures(run, wide)
        if not departures:
            return Remedy(run, wide)
        if any(run.storages[name].is_narrow for name in wide):  # The step itself casts them.
            run = trial.simulated(wide, None)
            if not trial.departures(run, wide):
                return Remedy(run, wide)
        first = departures[0]
    if first is None:
        return None

    remedy = _leave_products_wide(trial, wide, first)
    if remedy is not None:
        return remedy
    # What is left is a format's range, and the 16-bit arithmetic on what is stored narrow.
    own = [name for name in trial.narrow if name in wide or ("state", name) == first.key]
    for arrays in (own, trial.narrow):
        if set(arrays) != set(wide):
            run = trial.real(arrays)
            if not trial.departures(run, arrays):
                return Remedy(run, arrays, is_storage=arrays is own)
    return None


def _steps_that_show(trial: Trial, first: Departure | None) -> int | None:
    """How many steps the search takes in each run, or None for all."""
    if first is None or 2 * first.step + 4 >= trial.run.steps:
        return None
    steps = 2 * first.step + 4
    if trial.departures(trial.real((), steps=steps)):
        return steps
    return None


def _arrays_to_keep_wide(trial: Trial, known: list[str], steps: int | None) -> list[str]:
    """Start with the whole state wide, and narrow again each part of its tree that bears that."""
    simulations = 0

    def follows(wide: set[str]) -> bool:
        nonlocal simulations
        if trial.parts_copies(wide):
            return False
        simulations += 1
        return not trial.departures(trial.simulated(wide, steps), wide)

    if follows(set(known)):
        return known
    wide = set(trial.narrow)

    def try_parts(names: list[str], depth: int) -> None:
        parts = _parts(names, depth)
        failed = _narrow_what_bears_it(parts, wide, is_tolerable)
        # If most parts fail, the fault lies with their whole, and a short remedy is the better one.
        if len(parts) > 2 and len(failed) > len(parts) / 2 and depth:
            wide.update(names)
            return
        for part in failed:
            if len(part) > 1:
                try_parts(part, depth + 1)

    def is_tolerable(others: set[str]) -> bool:
        return simulations < _MOST_SIMULATIONS and follows(others)

    try_parts([name for name in trial.narrow if name not in known], 0)
    return [name for name in trial.narrow if name in wide]


def _parts(names: list[str], depth: int) -> list[list[str]]:
    """The paths in groups, by the first of their names from `depth` on in which they differ."""
    while True:
        groups = defaultdict(list)
        for name in names:
            groups[tuple(name.split("/")[: depth + 1])].append(name)
        if len(groups) != 1 or len(names) == 1:
            return list(groups.values())
        depth += 1


def _narrow_what_bears_it(
    parts: list[list[str]], wide: set[str], is_tolerable: Callable[[set[str]], bool]
) -> list[list[str]]:
    """Take out of `wide` the parts that can be narrow, by halves. Their whole is known to fail.

    Returns:
        The other parts.
    """
    if len(parts) <= 1:
        return parts
    failed = []
    for half in (parts[: len(parts) // 2], parts[len(parts) // 2 :]):
        names = {name for part in half for name in part}
        if is_tolerable(wide - names):
            wide -= names
        else:
            failed += _narrow_what_bears_it(half, wide, is_tolerable)
    return failed


def _leave_products_wide(trial: Trial, wide: list[str], first: Departure) -> Remedy | None:
    """Rank the products by the error that each makes alone, and leave out as few as will do."""
    switches = Switches()
    step = narrow_step(trial.step, switches)
    state = trial.state_with(wide)
    jax.eval_shape(lambda: float_arrays(step(state, trial.runner.batches[0])))
    products = list(switches.products)
    if not products:
        return None

    def run_without(left_wide: Sequence[Product], steps: int | None = None) -> Run:
        switches.wide = frozenset(left_wide)
        return trial.real(wide, step, steps)

    def is_enough(run: Run) -> bool:
        return trial.judge.result_error(run) <= goal and not trial.departures(run, wide)

    least = run_without(products)
    goal = max(_MARGIN * trial.judge.tolerance, trial.judge.result_error(least))
    if not is_enough(least):
        return None

    floor = trial.judge.error(run_without(products, first.step), first.key)
    squares = []
    for product in products:
        alone = run_without([other for other in products if other != product], first.step)
        error = min(trial.judge.error(alone, first.key), float(np.finfo(np.float32).max))
        squares.append(max(error**2 - floor**2, 0.0))
    shares = np.array(squares) / (sum(squares) or 1.0)
    ranked = sorted(zip(products, shares.tolist(), strict=True), key=lambda pair: -pair[1])

    runs = {len(ranked): least}

    def will_do(count: int) -> bool:
        if count not in runs:
            runs[count] = run_without([product for product, _ in ranked[:count]])
        return is_enough(runs[count])

    count = bisect.bisect_left(range(len(ranked)), True, lo=1, key=will_do)
    return Remedy(runs[count], wide, ranked[:count], products)
