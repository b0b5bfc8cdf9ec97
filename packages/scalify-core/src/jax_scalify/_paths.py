"""Choosing leaves of a pytree by their paths."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .typing import AnyArray

Selector = str | Callable[[str, AnyArray], bool]
Selectors = Selector | Sequence[Selector]


def path_matches(pattern: str, path: str) -> bool:
    """Whether `pattern` is a run of whole names in `path`.

    Names lie between `/` or `.`, and take shell wildcards. After a leading `^`, the run must begin
    the path.
    """
    wanted, names = _names(pattern.removeprefix("^")), _names(path)
    starts = range(len(names) - len(wanted) + 1)
    if pattern.startswith("^"):
        starts = starts[:1]
    return any(all(map(fnmatch.fnmatchcase, names[start:], wanted)) for start in starts)


def _names(path: str) -> list[str]:
    return re.findall(r"[^/.]+", path)


def checked(field: str, selectors: Any) -> tuple[Selector, ...]:
    """The selectors that the user gave for the argument `field` as a tuple, or an error."""
    if isinstance(selectors, list | tuple | set | frozenset):
        many = tuple(selectors)
    else:
        many = (selectors,)
    for selector in many:
        if not isinstance(selector, str) and not callable(selector):
            raise TypeError(
                f"{field} takes paths such as 'layers/*/mlp', or functions of a path and an "
                f"array, got {selector!r}."
            )
        if isinstance(selector, str) and not _names(selector):
            raise ValueError(
                f"{field} got the empty path {selector!r}. Name a part of the tree, or leave it "
                "out."
            )
        if isinstance(selector, str) and re.search(r"@[-:\d]+$", selector):
            raise ValueError(
                f"{field}={selector!r} names layers of a stack, but an array is stored in one "
                "format. Choose the whole array, or split the stack first."
            )
    return many


def selects(selectors: Iterable[Selector], paths: Sequence[str], x: AnyArray) -> bool:
    """Whether any selector holds for `x` under any of its `paths`."""
    return any(_holds(selector, path, x) for selector in selectors for path in paths)


def _holds(selector: Selector, path: str, x: AnyArray) -> bool:
    if isinstance(selector, str):
        return path_matches(selector, path)
    return selector(path, x)
