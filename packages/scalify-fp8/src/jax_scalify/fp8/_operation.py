"""A matmul or convolution as the user sees it, and the selectors that pick some out."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Operation:
    """A matmul or convolution: what a recipe's predicates get, and what `explain` lists.

    Attributes:
        primitive: "dot_general" or "conv_general_dilated".
        scope: The enclosing named scopes, joined by "/".
        paths: The pytree path of each operand that is part of an argument, such as "blocks/0/mlp/up/weight".
        lhs_shape: The shape of the left operand.
        rhs_shape: The shape of the right operand.
        m: The rows of the left operand, seen as a matrix.
        n: The columns of the right operand.
        k: The number of products that add up in one result.
        source: The `file:line` that it comes from.
        backward: Whether it belongs to a backward pass.
        skipped: Why it is not converted, or None. A predicate is asked before that is known.
    """

    primitive: str
    scope: str
    paths: tuple[str, ...]
    lhs_shape: tuple[int, ...]
    rhs_shape: tuple[int, ...]
    m: int
    n: int
    k: int
    source: str
    backward: bool = False
    skipped: str | None = None

    @property
    def converted(self) -> bool:
        return self.skipped is None

    def __str__(self) -> str:
        name = " ".join(filter(None, (self.primitive, self.scope, *self.paths, "backward" * self.backward)))
        outcome = "converted" if self.converted else f"skipped: {self.skipped}"
        return f"{name} {self.lhs_shape} x {self.rhs_shape} at {self.source}: {outcome}"


Selector = str | Callable[[Operation], bool]


def checked_selectors(field: str, selectors: Any) -> tuple[Selector, ...]:
    many = tuple(selectors) if isinstance(selectors, list | tuple | set | frozenset) else (selectors,)
    for selector in many:
        if not isinstance(selector, str) and not callable(selector):
            raise TypeError(f"{field} takes paths such as 'blocks/*/mlp', or predicates, got {selector!r}.")
        if isinstance(selector, str) and not _parts(selector):
            raise ValueError(f"{field} got the empty path {selector!r}. Name a scope or a module, or leave it out.")
    return many


def matches(selectors: Iterable[Selector], operation: Operation) -> bool:
    """Whether any predicate holds, or any pattern is a run of whole names in the scope or in a path."""
    paths = operation.scope, *operation.paths
    return any(
        any(_occurs(_parts(selector), _parts(path)) for path in paths)
        if isinstance(selector, str)
        else selector(operation)
        for selector in selectors
    )


def _parts(path: str) -> list[str]:
    return re.findall(r"[^/.]+", path)


def _occurs(pattern: list[str], path: list[str]) -> bool:
    starts = range(len(path) - len(pattern) + 1)
    return any(all(map(fnmatch.fnmatchcase, path[start:], pattern)) for start in starts)
