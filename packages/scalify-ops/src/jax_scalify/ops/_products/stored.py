"""Matmuls with stored weights, of which no device but a CPU writes a float32 copy.

An NVIDIA GPU decodes them as it reads them, if one of the forms in `read_once` suits. Otherwise
they are decoded to bfloat16 for one GEMM.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from jax_scalify import ScaledArray
from jax_scalify.internal import BFLOAT16, FLOAT32, as_on_gpu, barrier, by_device, decode
from jax_scalify.typing import PyTree

from . import read_once
from .geometry import Dot

T = TypeVar("T")


def in_order(side: int, own: T, other: T) -> tuple[T, T]:
    """The left and the right operand, where `own` is the one at `side`."""
    if side == 0:
        return own, other
    return other, own


@partial(jax.jit, static_argnums=(0, 1, 4), inline=True)
def stored_dot(
    dot: Dot, side: int, weights: ScaledArray, x: jax.Array, is_exact: bool = False
) -> jax.Array:
    """The float32 product of the `weights` at `side` and the plain array `x`.

    Unless `is_exact`, a GPU may round the operands to bfloat16, and also the result if the `dot`
    has no `wide_result`.
    """

    def decoded(weights: ScaledArray, x: jax.Array) -> jax.Array:
        pair = in_order(side, decode(weights).astype(FLOAT32), x.astype(FLOAT32))
        if is_exact:
            highest, dimensions = lax.Precision.HIGHEST, (dot.summed, dot.batch)
            return lax.dot_general(*pair, dimensions, highest, out_sharding=dot.out_sharding)
        left, right = (each.astype(BFLOAT16) for each in pair)
        return dot.multiply(left, right, FLOAT32 if dot.wide_result else BFLOAT16).astype(FLOAT32)

    def on_cpu(weights: ScaledArray, x: jax.Array) -> jax.Array:
        left, right = in_order(side, decode(weights).astype(FLOAT32), x.astype(FLOAT32))
        if is_exact or read_once.is_reduced(dot, side, weights):
            return dot.multiply(left, right, FLOAT32)
        y = dot.multiply(as_on_gpu(left), as_on_gpu(right), FLOAT32)
        if dot.wide_result:
            return y
        return as_on_gpu(y)

    return unless_read_once(decoded, on_cpu, dot, side, weights, x, is_exact=is_exact)


def unless_read_once(
    general: Callable[..., jax.Array],
    on_cpu: Callable[..., jax.Array],
    dot: Dot,
    side: int,
    weights: ScaledArray,
    x: jax.Array,
    *others: PyTree,
    is_exact: bool = False,
) -> jax.Array:
    """`general(weights, x, *others)`, unless the device has a better form of that product.

    No form may close over a traced value.
    """
    leaves, structure = jax.tree.flatten((weights, x, *others))
    form = read_once.best_form(dot, side, weights, is_exact)

    def of_leaves(fun: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return lambda *leaves: fun(*jax.tree.unflatten(structure, leaves))

    if form is None:
        return by_device(of_leaves(general), of_leaves(on_cpu), *leaves)
    explicit_axes = jax.typeof(leaves[0]).sharding.mesh.explicit_axes

    def on_cuda(_: float, *leaves: jax.Array) -> jax.Array:
        operands = jax.tree.unflatten(structure, leaves)
        if not explicit_axes:
            return form(*operands[:2])
        # The form reshapes its operands, and the compiler can say how they are then sharded.
        (like,) = jax.make_jaxpr(general)(*operands).out_avals
        automatic = jax.sharding.auto_axes(form, axes=explicit_axes, out_sharding=like.sharding)
        return automatic(*operands[:2])

    # A `vmap` adds rows that the form was not chosen for.
    forms = of_leaves(general), of_leaves(on_cpu)
    return by_device(*forms, *leaves, on_cuda=on_cuda, suits_vmap=False)


def decoded_after(
    weights: ScaledArray, x: jax.Array, rounds: bool = True
) -> tuple[ScaledArray, jax.Array]:
    """The operands of a product, such that a GPU decodes the `weights` only once it has `x`.

    This is for a program with a backward pass. XLA would see that both passes decode the same
    weights, and keep that copy of every layer between them. That writes `x` to memory, and
    with `rounds` it does so in bfloat16, as a GEMM would read it.
    """
    leaves, structure = jax.tree.flatten(weights)

    def narrow(x: jax.Array, *leaves: jax.Array) -> list[jax.Array]:
        held = x.astype(BFLOAT16) if rounds and x.dtype == FLOAT32 else x
        held, *behind = barrier([held, *leaves])
        return [held.astype(x.dtype), *behind]

    def on_cuda(_: float, x: jax.Array, data: jax.Array, *scales: jax.Array) -> list[jax.Array]:
        # XLA would hand the layout that the GEMM prefers on to a whole stack, and copy that.
        return narrow(x, with_layout_constraint(data, Layout(tuple(range(data.ndim)))), *scales)

    x, *leaves = by_device(narrow, lambda *arrays: list(arrays), x, *leaves, on_cuda=on_cuda)
    return jax.tree.unflatten(structure, leaves), x
