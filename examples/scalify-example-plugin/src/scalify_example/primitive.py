"""A primitive as any JAX library would define it. It knows nothing of scales."""

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

squared_relu_p = Primitive("squared_relu")


def squared_relu(x: jax.Array) -> jax.Array:
    """`max(x, 0) ** 2`."""
    return squared_relu_p.bind(x)


def _evaluate(x: jax.Array) -> jax.Array:
    return jnp.square(jnp.maximum(x, 0))


squared_relu_p.def_impl(_evaluate)
squared_relu_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(squared_relu_p, mlir.lower_fun(_evaluate, multiple_results=False))
ad.defjvp(squared_relu_p, lambda tangent, x: tangent * (2 * jnp.maximum(x, 0)))
batching.defvectorized(squared_relu_p)
