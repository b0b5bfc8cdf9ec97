"""`report`: the numerics of each operation of a function."""

import functools
from collections.abc import Callable

from jax_scalify import internal
from jax_scalify.typing import Function, PyTree

from .._observe.observer import observe
from .recorder import Recorder
from .result import Report

__all__ = ["Report", "report"]


def report(
    fun: Function, *, compare: bool = False, gpu_rounding: bool = True
) -> Callable[..., Report]:
    """Make `fun` return a `Report` on every float array that it computes.

    `fun` is plain or scaled, and may use `jit`, `grad`, `vmap`, loops and `autocast`. It runs once,
    an operation at a time, and the statistics of large arrays are reduced on their device.

    Args:
      fun: any function that JAX can trace.
      compare: whether to compare each operation with a float32 run, and rank the roundings by their
        effect.
      gpu_rounding: whether a CPU rounds activations and products to bfloat16, as a GPU does.

    Returns:
      A function that takes the arguments of `fun` and returns a `Report`. It needs the values
      themselves, so put `jit`, `grad`, `vmap` and `scalify` inside `report`, not around it.

    Raises:
      TypeError: if `fun` is not callable.

    Examples:
      >>> found = jsa.ops.report(lambda x: jnp.exp(x).sum())(jnp.array([1, 12], jnp.float16))
      >>> found.first.name, found.first.overflow
      ('exp', 0.5)
    """
    if not callable(fun):
        raise TypeError(f"report takes a function, got {fun!r}. Call it as report(fun)(*args).")

    @functools.wraps(fun, updated=())
    def reported(*args: PyTree, **kwargs: PyTree) -> Report:
        recorder = Recorder(compare)
        with internal.rounding_as_gpu(gpu_rounding):
            result, notes = observe(fun, args, kwargs, recorder, compare=compare)
        return recorder.finish(result, notes)

    return reported
