"""`autocast`: FP8 matmuls and convolutions for a function that was written without them.

A call traces the function once, decides about each product on the graph of that trace, and applies
the table of decisions in one walk.
"""

import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable

import jax

from jax_scalify import internal, scalify
from jax_scalify.fp8._autocast.choice import Choice, choose
from jax_scalify.fp8._autocast.conversion import conversion_edits
from jax_scalify.fp8._autocast.fusing import fusions_for, operations_with
from jax_scalify.fp8._operation import Operation
from jax_scalify.fp8._program.roles import Role
from jax_scalify.fp8._recipe import DEFAULT, Recipe, find_recipe
from jax_scalify.ops.internal import (
    Edits,
    Program,
    call_as_program,
    holds_scaled_arrays,
    is_numpy_float,
    on_plain_arrays,
    run_fused,
)
from jax_scalify.typing import Function, PyTree


def autocast(
    fun: Function | None = None, recipe: Recipe | str = DEFAULT, *, fuse: bool = True
) -> Function:
    """Run the matmuls, einsums, convolutions and ragged dots of a function with FP8 operands.

    Each product is computed as `dot_general` computes it, in both passes. Only layers are
    converted: products of data and a weight, whose result feeds no logarithm, sine or index. By
    default, attention, a router, a vocabulary-sized projection and a residual block's shortcut keep
    their precision too. A warning says when nothing is converted, and `explain` lists what is.

    It works inside `scalify` or on its own, and with `jax.grad` outside or inside it. Given
    ScaledArrays, it runs under `scalify`.

    Args:
        fun: Any function that JAX can trace. Without it, the result is a decorator.
        recipe: A `Recipe`, or the name of one. "delayed" needs `with_history` around the step.
            `calibrate` makes one with static scales.
        fuse: Whether attention and experts take the faster forms of `jsa.ops.fuse`.

    Returns:
        A function with the arguments and the results of `fun`. Each call of it calls `fun` once.

    Raises:
        ValueError: If no recipe has that name.

    Examples:
        >>> def layer(params, x):
        ...     return x @ params["w"]
        >>> params, x = {"w": jnp.eye(2)}, jnp.array([[1.0, 1.1]])
        >>> jax.jit(jsa.fp8.autocast(layer))(params, x)  # E4M3 rounds 1.1 to 1.125
        Array([[1.   , 1.125]], dtype=float32)
    """
    recipe = find_recipe(recipe)
    if fun is None:
        return functools.partial(autocast, recipe=recipe, fuse=fuse)
    if not callable(fun):
        raise TypeError(
            f"autocast takes a function, not {fun!r}. To choose a recipe, write "
            "autocast(recipe=...)."
        )

    def run(program: Program) -> PyTree:
        if internal.unrounded.value:
            return run_fused(program) if fuse else program.run(Edits())
        chosen = choose(program, recipe)
        _warn_if_idle(fun, chosen.choices.values())
        edits = conversion_edits(chosen, recipe)
        if fuse:
            for fusion in fusions_for(chosen):
                if fusion.add_to is not None:
                    fusion.add_to(edits)
        return chosen.program.run(edits)

    def call(fun: Function, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return call_as_program(run, fun, args, kwargs, trace_numpy=True)

    @functools.wraps(fun, updated=())
    def converted(*args: PyTree, **kwargs: PyTree) -> PyTree:
        if not internal.inside_scalify() and holds_scaled_arrays((fun, args, kwargs)):
            return scalify(call)(fun, *args, **kwargs)
        return call(fun, *args, **kwargs)

    return converted


def explain(
    fun: Function, recipe: Recipe | str = DEFAULT, *, fuse: bool = True
) -> Callable[..., list[Operation]]:
    """List what `autocast` converts and fuses in a function, and what it leaves and why.

    Args:
        fun: Any function that JAX can trace.
        recipe: A `Recipe`, or the name of one.
        fuse: As for `autocast`.

    Returns:
        A function that takes the arguments of `fun`, and gives an `Operation` for each product, in
        the order of the program. It computes nothing, and an argument may be a
        `jax.ShapeDtypeStruct`.

    Examples:
        >>> def model(params, x):
        ...     return x @ params["up"] @ params["down"]
        >>> params = {"up": jnp.ones((4, 8)), "down": jnp.ones((8, 4))}
        >>> recipe = jsa.fp8.Recipe(exclude="down")
        >>> for operation in jsa.fp8.explain(model, recipe)(params, jnp.ones((2, 4))):
        ...     print(operation.paths, operation.skipped)
        ('up',) None
        ('down',) excluded
    """
    recipe = find_recipe(recipe)
    if not callable(fun):
        raise TypeError(
            f"explain takes a function, not {fun!r}. Call it as explain(fun, recipe)(*args)."
        )

    def listed(*args: PyTree, **kwargs: PyTree) -> list[Operation]:
        leaves, structure = jax.tree.flatten((fun, args, kwargs))
        found: list[Operation] = []

        def run(program: Program) -> PyTree:
            chosen = choose(program, recipe)
            found.extend(operations_with(chosen, fusions_for(chosen) if fuse else []))
            return program.run(Edits())

        def look(inputs: dict[int, jax.Array]) -> None:
            parts = jax.tree.unflatten(structure, [inputs.get(i, x) for i, x in enumerate(leaves)])
            on_plain_arrays(functools.partial(call_as_program, run), *parts)

        jax.eval_shape(look, {i: x for i, x in enumerate(leaves) if _must_be_traced(x)})
        return found

    return listed


def _must_be_traced(x: object) -> bool:
    return is_numpy_float(x) or isinstance(x, jax.ShapeDtypeStruct)


def _warn_if_idle(fun: Function, choices: Iterable[Choice]) -> None:
    counts = Counter(choice.operation.skipped for choice in choices)
    if counts[None] or counts[Role.FP8.value]:
        return
    cause = "it has no matmul"
    if counts:
        skipped = ", ".join(f"{reason} ({count})" for reason, count in counts.items())
        cause = f"it skipped {skipped}. jsa.fp8.explain lists them, and a Recipe chooses"
    name = getattr(fun, "__name__", type(fun).__name__)
    warnings.warn(f"autocast converted nothing in {name}: {cause}.", stacklevel=2)
