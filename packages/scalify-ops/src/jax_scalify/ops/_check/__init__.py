"""`check`: whether a narrow step follows the same step in float32, and what to do if not."""

import itertools
import numbers
from collections.abc import Iterable, Mapping, Sequence, Sized

import jax
import numpy as np

from jax_scalify.typing import Function, Leaf, PyTree

from .advice import advise, for_spoiled_reference
from .result import Check
from .runs import Key, Run
from .search import find_remedy
from .trial import Trial
from .verdict import Departure

__all__ = ["Check", "check"]

# How many batches are taken from an iterator that has no length, and so may have no end.
_STEPS_OF_AN_ITERATOR = 100


def check(
    step: Function,
    state: PyTree,
    batches: Iterable[PyTree],
    *,
    reference: PyTree = None,
    tolerance: float = 0.1,
) -> Check:
    """Run a step with a GPU's roundings beside the same step with nothing rounded.

    It compares the results, and how far each array of the state moves. If the runs part, it finds
    the first array that does, and tries remedies until one works. `state` is left as it is.

    Args:
        step: `step(state, batch) -> (state, ...)`, with its `jit`, `scalify` and `autocast`.
        state: The first state, quantized as it will be.
        batches: One for each step. Ten or twenty are usually enough. An iterator without a length
            gives its first 100.
        reference: The state before it was quantized. With it, the check also finds what `quantize`
            itself broke.
        tolerance: The relative error that a result may have after one step.

    Returns:
        A `Check`, whose `ok` is the verdict.

    Raises:
        TypeError: If the step does not return its next state first.
        ValueError: If there is no batch, or if `reference` lacks an array of the state.

    Examples:
        >>> def step(state, t):
        ...     return state, jnp.sqrt(1 - state["alphas"][t])
        >>> state = {"alphas": jnp.array([0.9999, 0.5]), "w": jnp.ones(2)}
        >>> narrow = jsa.quantize(state, jnp.float16)
        >>> found = jsa.ops.check(jsa.scalify(step), narrow, [1, 1], reference=state)
        >>> found.ok, found.array, found.quantize_exclude
        (False, 'alphas', ('alphas',))
    """
    if not callable(step):
        raise TypeError(
            f"check takes a function, got {step!r}. Call it as check(step, state, batches)."
        )
    if isinstance(tolerance, bool) or not isinstance(tolerance, numbers.Real) or not tolerance > 0:
        raise ValueError(f"tolerance must be a positive share, such as 0.1, got {tolerance!r}.")
    trial = Trial(step, state, _listed(batches), reference, float(tolerance))

    spoiled = trial.judge.spoiled_reference()
    if spoiled is not None:
        array = _name(spoiled.key)
        return Check(
            ok=False,
            headline=f"Not ok: {array} is not finite at step {spoiled.step}, in both runs.",
            array=array,
            step=spoiled.step,
            error=trial.judge.result_error(trial.run),
            curves=_curves(trial, [spoiled]),
            **for_spoiled_reference(trial)._asdict(),
        )

    departures = trial.departures(trial.run)
    broken = trial.broken_tables()
    error = trial.judge.result_error(trial.run)
    curves = _curves(trial, departures)
    if not departures and not broken:
        steps = "1 step" if trial.run.steps == 1 else f"{trial.run.steps} steps"
        headline = f"Ok: the narrow run follows the unrounded one for {steps}."
        if error:
            headline += f" Its results are at most {error:.2%} off."
        return Check(ok=True, headline=headline, error=error, curves=curves)

    first = departures[0] if departures else None
    remedy = find_remedy(trial, first, [each.name for each in broken])
    if broken:
        array = _name(("state", broken[0].name))
        headline = f"Not ok: quantize has broken {array}."
        if first is not None:
            headline += f" From step {first.step} on, {_name(first.key)} {first.how}."
    else:
        array = _name(departures[0].key)
        headline = f"Not ok: {array} departs at step {departures[0].step}. It {departures[0].how}."
    return Check(
        ok=False,
        headline=headline,
        array=array,
        step=None if first is None else first.step,
        error=error,
        curves=curves,
        **advise(trial, first, broken, remedy)._asdict(),
    )


def _listed(batches: Iterable[PyTree]) -> list[PyTree]:
    if isinstance(batches, Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must hold a batch for each step, got a {type(batches).__name__}. For one "
            "step, write [batch]."
        )
    limit = len(batches) if isinstance(batches, Sized) else _STEPS_OF_AN_ITERATOR
    listed = [jax.tree.map(_as_array, batch) for batch in itertools.islice(batches, limit)]
    if not listed:
        raise ValueError("check needs at least one batch. An iterator may have been used up.")
    return listed


def _as_array(x: Leaf) -> Leaf:
    """A Python number would compile the step anew, and a loader may write into its array again."""
    if isinstance(x, int | float) and not isinstance(x, bool):
        return jax.numpy.asarray(x)
    if isinstance(x, np.ndarray):
        return x.copy()
    return x


def _name(key: Key) -> str:
    return key[1] or "state"


def _curves(
    trial: Trial, departures: Sequence[Departure]
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    compared = [key for key in trial.judge.outline.compared if key in trial.run.own.samples]
    results = [key for key in compared if key[0] == "result"]
    keys = dict.fromkeys([*(each.key for each in departures[:3]), *results, *compared])
    curves = {_name(x): (_sizes(trial.run, x), _sizes(trial.judge.reference, x)) for x in keys}
    # Arrays that never move have nothing to show, and go last.
    return dict(sorted(curves.items(), key=lambda item: not np.any(item[1])))


def _sizes(run: Run, key: Key) -> np.ndarray:
    rows = run.own.rows(key, run.steps)
    with np.errstate(invalid="ignore", over="ignore"):
        if key in run.start.samples:
            rows = rows - run.start.rows(key, 1)
        elif rows.shape[1] == 1:
            return rows[:, 0]
        return np.sqrt(np.square(rows).mean(1))
