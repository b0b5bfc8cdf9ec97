"""`autocast`: FP8 matmuls for a function that was written without them."""

import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.extend import core

from jax_scalify import extend, rewrite
from jax_scalify.fp8._dot import matmul
from jax_scalify.fp8._graph import Address, Node, add_scopes, build_graph
from jax_scalify.fp8._recipe import Recipe, find_recipe
from jax_scalify.fp8._selection import Role, find_roles, role_from_types

# A rule sees one operation, but the choice needs the whole function. These named scopes carry it to the rule.
_CONVERT, _CONVERT_BACKWARD, _KEEP = _MARKS = "autocast_fp8", "autocast_fp8_backward", "autocast_keep"


def autocast(fun: Callable[..., Any] | None = None, recipe: Recipe | str = "current") -> Callable[..., Any]:
    """Run the matmuls and einsums of `fun` with FP8 operands, as `dot_general` does.

    Attention and a vocabulary-sized output projection keep their precision. A warning says when that leaves
    nothing to convert. It works inside `scalify` or on its own, and with `jax.grad` outside or inside it.

    Args:
        fun: Any function that JAX can trace. Without it, the result is a decorator.
        recipe: A `Recipe`, or the name of one.
    """
    recipe = find_recipe(recipe)
    if fun is None:
        return functools.partial(autocast, recipe=recipe)
    if not callable(fun):
        raise TypeError(f"autocast takes a function, not {fun!r}. To choose a recipe, write autocast(recipe=...).")

    def convert(
        lhs: jax.Array, rhs: jax.Array, *, dimension_numbers: Any, preferred_element_type: Any, out_sharding: Any
    ) -> Any:
        site = extend.current_site()
        mark = next((scope for scope in reversed(site.scope) if scope in _MARKS), _CONVERT)
        if mark == _KEEP or site.in_jvp_rule or role_from_types([lhs, rhs], dimension_numbers):
            return NotImplemented
        backward = mark == _CONVERT_BACKWARD
        return matmul(
            lhs, rhs, dimension_numbers, preferred_element_type, out_sharding, recipe, lhs_is_gradient=backward
        )

    return rewrite(_with_marks(fun), {"dot_general": convert})


def _with_marks(fun: Callable[..., Any]) -> Callable[..., Any]:
    """`fun`, with each matmul inside the named scope that says what becomes of it."""

    @functools.wraps(fun, updated=())
    def marked(*args: Any, **kwargs: Any) -> Any:
        leaves: list[Any] = []
        structure: Any = None

        def arrays() -> dict[int, Any]:
            nonlocal leaves, structure
            leaves, structure = jax.tree.flatten(fun(*args, **kwargs))
            traced = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}
            leaves = [None if index in traced else leaf for index, leaf in enumerate(leaves)]
            return traced

        program, shapes = jax.make_jaxpr(arrays, return_shape=True)()
        nodes = build_graph(program.jaxpr)
        roles = find_roles(nodes)
        _warn_if_idle(fun, roles.values())
        results = core.jaxpr_as_fun(add_scopes(program, _marks(roles)))()
        for index, result in zip(sorted(shapes), results, strict=True):
            leaves[index] = result
        return jax.tree.unflatten(structure, leaves)

    return marked


def _marks(roles: dict[Node, Role]) -> dict[Address, str]:
    marks: dict[Address, str] = {}
    for dot, role in roles.items():
        # Calls are marked too: a custom derivative rule is traced later, and has only its call's mark.
        calls = [dot.address[:length] for length in range(1, len(dot.address), 2)]
        if role is Role.ORDINARY:
            marks |= {call: marks.get(call, _CONVERT) for call in calls}
            marks[dot.address] = _CONVERT_BACKWARD if dot.phase == "backward" else _CONVERT
        elif role in (Role.ATTENTION, Role.VOCABULARY):
            marks |= dict.fromkeys([*calls, dot.address], _KEEP)
    return marks


def _warn_if_idle(fun: Callable[..., Any], roles: Iterable[Role]) -> None:
    counts = Counter(roles)
    if counts[Role.ORDINARY] or counts[Role.FP8]:
        return
    skipped = ", ".join(f"{role.value} ({count})" for role, count in counts.items())
    cause = f"it skipped {skipped}. Call jsa.fp8.dot_general to force one into FP8" if counts else "it has no matmul"
    name = getattr(fun, "__name__", type(fun).__name__)
    warnings.warn(f"autocast converted nothing in {name}: {cause}.", stacklevel=2)
