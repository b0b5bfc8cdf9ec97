"""What the FP8 tests share: inputs, an error measure, and the matmuls of a program lowered for the GPU."""

import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_scalify as jsa

MATMUL = (((1,), (0,)), ((), ()))


def normal(*shape, seed=0, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def small_integers(*shape, seed=0, dtype=jnp.float32):
    """Values that E4M3 and E5M2 both hold, so that an FP8 matmul of them is exact."""
    return jnp.asarray(np.random.default_rng([seed, *shape]).integers(-4, 5, shape), dtype)


def values(x):
    if isinstance(x, jsa.ScaledArray):
        return np.asarray(x.data, np.float64) * np.asarray(x.scale, np.float64)
    return np.asarray(x, np.float64)


def error(actual, expected):
    """The largest relative L2 error among the leaves."""
    pairs = zip(jsa.tree.leaves(actual), jsa.tree.leaves(expected), strict=True)
    return np.max([np.linalg.norm(values(a) - values(e)) / np.linalg.norm(values(e)) for a, e in pairs])


class Dot(NamedTuple):
    lhs: str
    rhs: str
    result: str
    highest: bool


FORWARD = Dot("f8E4M3FN", "f8E4M3FN", "bf16", False)
BACKWARD = Dot("f8E5M2", "f8E4M3FN", "bf16", True)
WIDE = Dot("f32", "f32", "f32", False)


def cuda_text(fun, *args):
    return jax.jit(fun).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def cuda_dots(fun, *args):
    lines = [line for line in cuda_text(fun, *args).splitlines() if "stablehlo.dot_general" in line]
    return [Dot(*re.findall(r"tensor<(?:\d+x)*(\w+)>", line), "HIGHEST" in line) for line in lines]
