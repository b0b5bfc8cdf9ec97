"""The cause of a departure and its remedy, in words and as selectors."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax_scalify.internal import path_matches

from .._program.switches import Product
from .search import Remedy
from .tables import Broken
from .trial import Trial
from .verdict import Departure

_NAMED = 3  # arrays or products in a sentence


class Advice(NamedTuple):
    cause: str
    remedy: str
    quantize_exclude: tuple[str, ...] = ()
    recipe_exclude: tuple[Any, ...] = ()


@dataclass(frozen=True)
class AtLine:
    """A recipe's selector for the products of one source line, which prints as its code."""

    line: str

    def __call__(self, operation: Any) -> bool:
        return operation.source.endswith(self.line)

    def __repr__(self) -> str:
        return f"lambda op: op.source.endswith({self.line!r})"


def for_spoiled_reference(trial: Trial) -> Advice:
    """What to say if the run that rounds nothing is not finite either."""
    remedy = "Find the operation with jsa.ops.report(step)(state, batch)."
    if trial.narrow and not trial.has_reference:
        return Advice(
            "The step fails without any rounding too. So the fault lies in the step, in its data, "
            "or in a value that quantize changed.",
            f"Give the unquantized state as reference= to tell them apart. {remedy}",
        )
    return Advice("The step fails in float32 too, so rounding is not to blame.", remedy)


def advise(
    trial: Trial, first: Departure | None, broken: Sequence[Broken], remedy: Remedy | None
) -> Advice:
    causes = [f"In {each.name or 'the state'}, {each.sentence}." for each in broken[:_NAMED]]
    if remedy is None:
        causes.append(
            "Leaving the state and autocast's products wide does not help. So it is a narrow dtype "
            "or a cast that the step itself asks for."
        )
        return Advice(
            " ".join(causes),
            "jsa.ops.report(step, compare=True)(state, batch) ranks each rounding by its effect.",
        )

    known = {each.name for each in broken}
    unexplained = [name for name in remedy.arrays if name not in known]
    if unexplained and first is not None:
        causes.append(_cause_in_state(trial, first, unexplained, remedy.is_storage))
    if remedy.products:
        worst = [f"{_product_name(each)} ({share:.0%})" for each, share in remedy.products]
        causes.append(
            f"The narrow products cause it. Most of their error comes from {_some(worst)}."
        )

    by_owner: dict[str, list[str]] = {}
    for name in remedy.arrays:
        by_owner.setdefault(trial.storages[name].owner, []).append(name)
    quantize_exclude = _selectors(by_owner.get("quantize", []), list(trial.storages))
    recipe_exclude = _product_selectors([each for each, _ in remedy.products], remedy.converted)
    changes = []
    if quantize_exclude == ("*",):
        changes.append("Leave the state unquantized.")
    elif quantize_exclude:
        changes.append(f"Use quantize(state, ..., exclude={list(quantize_exclude)}).")
    if "optimizer" in by_owner:
        changes.append('Give scaled_optimizer moments="float32".')
    if "dtype" in by_owner:
        changes.append(f"Keep {_in_words(by_owner['dtype'], trial)} in float32.")
    if recipe_exclude:
        changes.append(f"Give autocast a Recipe(exclude={list(recipe_exclude)}).")
    outcome = "With that, the run follows the unrounded one"
    error = trial.judge.result_error(remedy.run)
    if error:
        outcome += f", and its results are {error:.1%} off"
    return Advice(
        " ".join(causes), " ".join([*changes, f"{outcome}."]), quantize_exclude, recipe_exclude
    )


def _cause_in_state(trial: Trial, first: Departure, arrays: list[str], is_storage: bool) -> str:
    if not is_storage:
        return "The step's products and activations need more than 16 bits."
    names = _in_words(arrays, trial)
    kind, name = first.key
    if kind == "state" and name in arrays and first.how.startswith("gets"):
        return f"The format of {names} loses changes that are this small."
    if kind == "state":
        return f"The step takes the rounding noise of {names} for a real difference."
    return f"The step needs more bits of {names} than are stored."


def _in_words(arrays: Sequence[str], trial: Trial) -> str:
    selectors = _selectors(arrays, list(trial.storages))
    if selectors == ("*",):
        return "the state"
    paths = [selector.lstrip("^") for selector in selectors]
    if all(path in arrays for path in paths):
        return _some(paths)
    return f"the arrays under {_some([repr(path) for path in paths])}"


def _some(names: Sequence[str]) -> str:
    shown = list(names[:_NAMED])
    if len(names) > _NAMED:
        shown.append(f"{len(names) - _NAMED} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def _selectors(wanted: Sequence[str], paths: Sequence[str]) -> tuple[str, ...]:
    """Few selectors that match the `wanted` among the `paths`, and no other."""
    if not wanted:
        return ()
    others = set(paths) - set(wanted)
    if not others:
        return ("*",)
    found: list[str] = []
    for path in wanted:
        if any(path_matches(selector, path) for selector in found):
            continue
        names = glob.escape(path).split("/")
        for length in range(1, len(names) + 1):
            selector = "/".join(names[:length])
            if not any(path_matches(f"^{selector}", other) for other in others):
                break
        found.append(_anchored(selector, others))
    return tuple(found)


def _anchored(selector: str, others: set[str]) -> str:
    """`selector`, tied to the start of a path if it would match inside one of the `others`."""
    if any(path_matches(selector, other) for other in others):
        return f"^{selector}"
    return selector


def _product_selectors(wanted: Sequence[Product], converted: Sequence[Product]) -> tuple[Any, ...]:
    others = {each.path for each in converted if each not in wanted}
    return tuple(
        _anchored(each.path, others) if each.path else AtLine(_product_name(each))
        for each in wanted
    )


def _product_name(product: Product) -> str:
    return product.path or os.path.basename(product.source)
