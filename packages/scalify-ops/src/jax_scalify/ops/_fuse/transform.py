"""`fuse`: faster forms of attention and of experts, for a function written without them."""

import functools

from jax_scalify import internal, scalify
from jax_scalify.typing import Function, PyTree

from .._program.edits import Edits
from .._program.program import Program, call_as_program, holds_scaled_arrays
from .attention import attention_fusions
from .experts import expert_fusions


def fuse(fun: Function) -> Function:
    """Run the attention and the experts of a function in faster forms with the same meaning.

    Attention is found by its dataflow, however it is written. It becomes cuDNN's call where that
    applies, and elsewhere runs a block at a time, in memory that is linear in the length. A
    `ragged_dot` multiplies each expert's own rows only. Everything else stays as written.

    `jsa.fp8.autocast` does this by default, and `jsa.fp8.explain` says what is fused, or why not.
    Put `jax.grad` outside `fuse`, so that the backward pass is fused too.

    Args:
        fun: Any function that JAX can trace, in any precision. Given ScaledArrays, it runs under
            `scalify`.

    Returns:
        A function with the arguments and the results of `fun`. Each call of it calls `fun` once.

    Examples:
        >>> def attend(q, k, v):
        ...     return jax.nn.softmax(q @ k.T) @ v
        >>> x = jnp.ones((2048, 8))
        >>> jax.jit(jsa.ops.fuse(attend))(x, x, x).shape  # with no 2048 x 2048 array
        (2048, 8)
    """
    if not callable(fun):
        raise TypeError(f"fuse takes a function, not {fun!r}. Call it as fuse(fun)(*args).")

    def call(fun: Function, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return call_as_program(run_fused, fun, args, kwargs)

    @functools.wraps(fun, updated=())
    def fused(*args: PyTree, **kwargs: PyTree) -> PyTree:
        if not internal.inside_scalify() and holds_scaled_arrays((fun, args, kwargs)):
            return scalify(call)(fun, *args, **kwargs)
        return call(fun, *args, **kwargs)

    return fused


def fused_attention(attend: Function) -> PyTree:
    """`attend()` with its attention fused, for a layer that holds nothing else."""
    return run_fused(Program.of_call(attend, (), {}))


def run_fused(program: Program) -> PyTree:
    """Make the call of `program` with all that can be fused in it."""
    edits = Edits()
    for fusion in (*attention_fusions(program.graph), *expert_fusions(program.graph)):
        if fusion.add_to is not None:
            fusion.add_to(edits)
    return program.run(edits)
