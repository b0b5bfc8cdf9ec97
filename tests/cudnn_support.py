"""Helpers for the tests of cuDNN's attention."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from jax_scalify.nn import _fused

needs_gpu = pytest.mark.skipif(not _fused.has_cudnn(), reason="needs a GPU with cuDNN")


def as_if_on_a_gpu():
    """With cuDNN's library, its attention can be traced and lowered on any machine."""
    x = jax.ShapeDtypeStruct((1, 2, 1, 8), jnp.bfloat16)
    try:
        jax.eval_shape(lambda x: jax.nn.dot_product_attention(x, x, x, implementation="cudnn"), x)
    except RuntimeError:
        pytest.skip("needs cuDNN")
    return mock.patch.object(_fused, "has_cudnn", lambda: True)


def lowered(fn, *args, platform="cuda"):
    return jax.jit(lambda *args: fn(*args)).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def kernels(fn, *args):
    """The dtypes of the operands of the calls of cuDNN, as a set of strings."""
    calls = re.findall(r"custom_call @\"?__cudnn.* : \((.*)\) ->", lowered(fn, *args))
    return {" ".join(re.findall(r"x([a-z]+\d+)>", operands)) for operands in calls}


FORWARD = "bf16 bf16 bf16"
BACKWARD = "bf16 bf16 bf16 f32 bf16 bf16"  # q, k, v, the softmax's statistics, the cotangent and the result
BOTH = {FORWARD, BACKWARD}
BOTH_WITH_BIAS = {FORWARD + " bf16", BACKWARD + " bf16"}
