"""A matmul or convolution as the user sees it, and the selectors that pick some out."""

import dataclasses
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

from jax_scalify import internal


@internal.pickled_in("jax_scalify.fp8")
@dataclass(frozen=True, kw_only=True)
class Operation:
    """A matmul or convolution: what a recipe's predicates get, and what `explain` lists.

    Attributes:
        primitive: "dot_general", "ragged_dot_general" or "conv_general_dilated", or the name of a
            fused kernel.
        scope: The enclosing named scopes, joined by "/".
        paths: The pytree path of each operand that is part of an argument, such as
            "blocks/0/mlp/up/weight", or the path of its Keras variable.
        lhs_shape: The shape of the left operand.
        rhs_shape: The shape of the right operand.
        m: The rows of the left operand, seen as a matrix.
        n: The columns of the right operand.
        k: The number of products that add up in one result. In `m`, `n` and `k`, a symbolic length
            counts as 256.
        source: The `file:line` that it comes from.
        backward: Whether it belongs to a backward pass.
        skipped: Why it is not converted, or None. A predicate is asked before that is known.
        layers: If its weight is part of a stack, the layers that it stands for.
        stack_size: How many layers that stack has.
        fused: Whether it runs in a faster form of `jsa.ops.fuse`.
        fusion: For a part of attention or of experts, what that form is or why there is none.

    Examples:
        >>> def layer(params, x):
        ...     return x @ params["w"]
        >>> (operation,) = jsa.fp8.explain(layer)({"w": jnp.ones((4, 8))}, jnp.ones((2, 4)))
        >>> operation.paths, (operation.m, operation.n, operation.k), operation.converted
        (('w',), (2, 8, 4), True)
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
    layers: range | None = None
    stack_size: int = 0
    fused: bool = False
    fusion: str | None = None
    # Where the operands lie in their pytrees, which selectors match whatever their names are.
    _positions: tuple[str, ...] = dataclasses.field(default=(), repr=False, compare=False)

    @property
    def converted(self) -> bool:
        """Whether `autocast` gives it narrow operands."""
        return self.skipped is None

    def __str__(self) -> str:
        words = [word for word in (self.primitive, self.scope, *self.paths) if word]
        if self.backward:
            words.append("backward")
        if self.layers is not None and len(self.layers) < self.stack_size:
            words.append(f"@{self.layers.start}")
            if len(self.layers) > 1:
                words[-1] += f":{self.layers.stop}"
        outcome = "converted" if self.converted else f"skipped: {self.skipped}"
        if self.fusion is not None:
            outcome += f"; {'fused' if self.fused else 'not fused'}: {self.fusion}"
        return f"{' '.join(words)} {self.lhs_shape} x {self.rhs_shape} at {self.source}: {outcome}"


Selector: TypeAlias = str | Callable[[Operation], bool]
# A selector that chooses layers, such as "mlp@3" or "@-2:".
_LAYERS = re.compile(
    r"(?P<path>.*)@(?:(?P<one>-?\d+)|(?P<start>-?\d+)?:(?P<stop>-?\d+)?)", re.DOTALL
)


def checked_selectors(field: str, selectors: object) -> tuple[Selector, ...]:
    """The user's selector or selectors as a tuple. `field` names the argument in an error."""
    if isinstance(selectors, list | tuple | set | frozenset):
        many = tuple(selectors)
    else:
        many = (selectors,)
    for selector in many:
        if not isinstance(selector, str) and not callable(selector):
            raise TypeError(
                f"{field} takes paths such as 'blocks/*/mlp', or predicates, got {selector!r}."
            )
        if isinstance(selector, str) and not selector.strip("/."):
            raise ValueError(
                f"{field} got the empty path {selector!r}. Name a scope or a module, or leave it "
                "out."
            )
    return many


def matches(selectors: Iterable[Selector], operation: Operation) -> bool:
    """Whether any selector picks `operation`.

    A pattern does if it is a run of whole names in the operation's scope or in one of its paths.
    """
    return any(_selects(selector, operation) for selector in selectors)


def chooses_layers(selector: Selector) -> bool:
    """Whether a selector names some layers of a stack, as "mlp@3" does."""
    return isinstance(selector, str) and _LAYERS.fullmatch(selector) is not None


def _selects(selector: Selector, operation: Operation) -> bool:
    if not isinstance(selector, str):
        return selector(operation)
    found = _LAYERS.fullmatch(selector)
    if found and operation.layers is not None:
        chosen = range(operation.stack_size)[_layer_slice(found)]
        if operation.layers.start in chosen and _selects(found["path"], operation):
            return True
    paths = operation.scope, *operation.paths, *operation._positions
    return any(internal.path_matches(selector, path) for path in paths)


def _layer_slice(found: re.Match[str]) -> slice:
    """What follows the "@" of a selector, as a slice."""
    numbers = {name: int(found[name]) for name in ("one", "start", "stop") if found[name]}
    if "one" not in numbers:
        return slice(numbers.get("start"), numbers.get("stop"))
    if numbers["one"] == -1:
        return slice(-1, None)
    return slice(numbers["one"], numbers["one"] + 1)
