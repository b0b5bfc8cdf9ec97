"""The sum of a product with stored weights and an adapter's product, as in `x @ w + x @ a @ b`.

The two are the halves of one product, so their sum is rounded as that product's result would be.
A GPU then adds them inside the GEMM, and a backward pass saves the sum and not both terms.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jax_scalify.extend import Op, Value
from jax_scalify.internal import (
    BFLOAT16,
    FLOAT32,
    as_on_gpu,
    by_device,
    dataflow,
    is_activation,
    kinds,
    wide,
)
from jax_scalify.typing import Operand


class OfWeights:
    """The fact that a 16-bit kernel computed a value from weights of 8 bits or fewer."""


def is_adapted(op: Op) -> bool:
    """Whether `op` is such a sum, in a program that takes a gradient."""
    if op.name == "sub" or any(aval.shape != op.shape() for aval in op.in_avals):
        return False
    if not any(map(_is_of_weights, op.operands)) or any(map(op.is_mask, op.operands)):
        return False
    terms = op.interpreter.node(op.eqn.outvars[0]).operands
    return op.interpreter.has_backward_pass() and all(map(_is_product, terms))


def _is_of_weights(x: Operand) -> bool:
    return isinstance(x, Value) and OfWeights in x.facts and is_activation(x)


def _is_product(node: dataflow.Node) -> bool:
    """Whether `node` is a matmul that mixed precision would round, or a multiple of one."""
    if node.op in ("mul", "div"):
        arrays = [x for x in node.operands if x.size > 1]
        is_multiple = len(arrays) == 1 and (node.op == "mul" or arrays[0] is node.operands[0])
        return is_multiple and _is_product(arrays[0])
    if node.op != "dot_general" or kinds.asks_for_precision(node.eqn.params):
        return False
    return all(x.dtype == node.dtype for x in node.operands)


def adapted_sum(op: Op) -> jax.Array:
    """The sum in float32, which a GPU computes in bfloat16."""
    node = op.interpreter.node(op.eqn.outvars[0])
    is_shared = node.phase != "backward" and len(node.users) > 1

    def narrow(x: jax.Array, y: jax.Array) -> jax.Array:
        total = x.astype(BFLOAT16) + y.astype(BFLOAT16)
        if is_shared:  # Where the GEMM cannot add, XLA would do so anew for each reader.
            total = lax.optimization_barrier(total)
        return total.astype(FLOAT32)

    def on_cpu(x: jax.Array, y: jax.Array) -> jax.Array:
        return as_on_gpu(as_on_gpu(x) + as_on_gpu(y))

    return by_device(narrow, on_cpu, *(jnp.asarray(wide(x)) for x in op.operands))
