"""`monitor`: the numerics of a step, as further results of its compiled program."""

import functools
from collections.abc import Callable

import jax
from jax.interpreters import partial_eval

from jax_scalify import internal
from jax_scalify.internal import gauges
from jax_scalify.typing import Function, PyTree

from .._program.program import Program, call_as_program
from .harvest import Harvest
from .table import numerics


def monitor(step: Function) -> Callable[..., tuple[PyTree, dict[str, jax.Array]]]:
    """Make a step also return a flat dict of scalars that describe its roundings.

    Each narrow operand of a product gets its `peak` and its shares of `underflow`, `saturation` and
    `nonfinite` entries, under names such as "layers/3/up/activation/underflow". Each state of 16
    bits or fewer gets its `update`, which is its mean change in rounding steps.

    The step's results stay as they are, and the device never waits for the host.

    Args:
        step: Any function that JAX can trace, with its `scalify`, `autocast` and `jax.grad` inside.

    Returns:
        A function with the arguments of `step`, which returns `(result, numerics)`. Put `jax.jit`
        around it.

    Raises:
        TypeError: If `step` is not callable, or if `scalify` or `jax.grad` stands around the call.

    Examples:
        >>> layer = jsa.fp8.autocast(lambda params, x: x @ params["up"])
        >>> params, x = {"up": jnp.eye(2)}, jnp.array([[3.0, 1e-9]])
        >>> y, numerics = jax.jit(jsa.ops.monitor(layer))(params, x)
        >>> float(numerics["up/activation/peak"]), float(numerics["up/activation/underflow"])
        (3.0, 0.5)
    """
    if not callable(step):
        raise TypeError(f"monitor takes a function, got {step!r}. Call it as monitor(step)(*args).")

    @functools.wraps(step, updated=())
    def monitored(*args: PyTree, **kwargs: PyTree) -> tuple[PyTree, dict[str, jax.Array]]:
        if internal.inside_scalify():
            raise TypeError(
                "monitor cannot see how scalify stores the state from inside it. Put it outside, "
                "as in jax.jit(monitor(scalify(step)))."
            )
        found: dict[str, jax.Array] = {}

        def run(program: Program) -> PyTree:
            traced = program.traced
            used = [True] * len(traced.jaxpr.outvars)
            live, _ = partial_eval.dce_jaxpr(traced.jaxpr, used, instantiate=True)
            paths = [program.name(node) for node in program.graph.constants]
            harvest = Harvest(zip(traced.consts, paths, strict=True))
            outputs, readings = harvest.gather(live, [], consts=traced.consts)
            found.update(numerics(readings))
            return traced.results(outputs)

        with gauges.monitoring(True):
            return call_as_program(run, step, args, kwargs), found

    return monitored
