"""The named scopes that this package puts on operations.

Decisions do not travel in scopes: they stand in a table of `Edits`. A scope is only for a fact that
a later trace must find, such as that of an enclosing `autocast`, `with_history` or report. JAX
hands an operation's scopes on to its derivatives, so these marks reach the backward pass too.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

import jax

from jax_scalify import internal

_OURS = "scalify_"
_CONVERTED = "scalify_emulated"
_PART = "scalify_layers_"
_PART_SEPARATOR = "_of_"


def users_scopes(scopes: Sequence[str]) -> list[str]:
    """The scopes that are not Scalify's marks."""
    return [scope for scope in scopes if not scope.startswith(_OURS)]


def as_converted() -> AbstractContextManager:
    """Mark the products that make up a narrow product, so that none is converted a second time."""
    return jax.named_scope(_CONVERTED)


def is_converted(site: internal.Site) -> bool:
    """Whether an operation was made under `as_converted`."""
    return _CONVERTED in site.scope


def as_part_of_stack(first: int, total: int) -> AbstractContextManager:
    """Mark a scan that runs over a stack of `total` layers from the layer `first` on."""
    return jax.named_scope(f"{_PART}{first}{_PART_SEPARATOR}{total}")


def part_of_stack(scopes: Iterable[str]) -> tuple[int, int] | None:
    """The arguments of the innermost `as_part_of_stack` among `scopes`, if there is one."""
    for scope in reversed(list(scopes)):
        if scope.startswith(_PART):
            first, total = scope.removeprefix(_PART).split(_PART_SEPARATOR)
            return int(first), int(total)
    return None


def labelled(**labels: str | int | None) -> AbstractContextManager:
    """Give operations these labels for a report or a monitor, if there is one."""
    if not labels or not (internal.observing.value or internal.gauges.monitoring.value):
        return nullcontext()
    return jax.named_scope(internal.label_scope(**labels))
