"""Helpers for the tests of cuDNN's attention."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.interpreters import mlir
from support import equations

from jax_scalify.ops._attention import cudnn, primitive

HAS_GPU = cudnn.is_installed() and jax.default_backend() == "gpu" and float(jax.devices()[0].compute_capability) >= 8
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU with cuDNN")
needs_cudnn = pytest.mark.skipif(not cudnn.is_installed(), reason="needs cuDNN's library, but no GPU")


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


def _scores(q, k, bias, scale, variadic_args, mask_type, sliding_window_length, **_):
    scores = scale * jnp.einsum("btnh,bsnh->bnts", q, jnp.repeat(k, q.shape[2] // k.shape[2], 2))
    if variadic_args[0]:
        scores += bias
    distance = jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])
    if mask_type.name == "CAUSAL":
        scores = jnp.where(distance >= 0, scores, -jnp.inf)
    if sliding_window_length is not None:
        scores = jnp.where(distance < sliding_window_length, scores, -jnp.inf)
    return scores


def _forward(*operands, **params):
    q, k, v, bias = (x.astype(jnp.float32) for x in operands[:4])
    scores = _scores(q, k, bias, **params)
    log_sum = jax.nn.logsumexp(scores, -1)
    y = jnp.einsum("bnts,bsnh->btnh", jnp.exp(scores - log_sum[..., None]), jnp.repeat(v, q.shape[2] // v.shape[2], 2))
    return y.astype(operands[0].dtype), log_sum


def _backward(*operands, **params):
    """FlashAttention's backward pass, which trusts the statistics and the result that it is given."""
    log_sum, y, cotangent = (x.astype(jnp.float32) for x in operands[-3:])

    def terms(q, k, v, bias):
        weights = jnp.exp(_scores(q, k, bias, **params) - log_sum[..., None])
        mixed = jnp.einsum("bnts,bsnh->btnh", weights, jnp.repeat(v, q.shape[2] // v.shape[2], 2))
        return jnp.sum((mixed - weights.sum(-1).mT[..., None] * y) * cotangent)

    count = 4 if params["variadic_args"][1] else 3
    gradients = jax.grad(terms, range(count))(*(x.astype(jnp.float32) for x in operands[:4]))
    return [x.astype(operands[0].dtype) for x in gradients]


@contextlib.contextmanager
def cudnn_or_its_model():
    """Run cuDNN's form of fused attention. Without a GPU, a model of its two kernels runs on the CPU.

    The block gets a list, to which the model adds the shape of the queries for each call that is lowered. With a GPU
    it gets None.
    """
    runs = []
    if HAS_GPU:
        yield None
        return

    def noting(kernel, *operands, **params):
        runs.append(operands[0].shape)
        return kernel(*operands, **params)

    x = jnp.ones((1, 2, 1, 8), jnp.bfloat16)
    step = jax.grad(lambda x: jax.nn.dot_product_attention(x, x, x, implementation="cudnn").sum())
    primitives = {eqn.primitive.name: eqn.primitive for eqn in equations(step, x)}
    for name, kernel in {cudnn.FORWARD: _forward, cudnn.BACKWARD: _backward}.items():
        mlir.register_lowering(primitives[name], mlir.lower_fun(functools.partial(noting, kernel)), platform="cpu")
    mlir.register_lowering(primitive.fused_p, functools.partial(primitive._lower, "cuda"), platform="cpu")
    try:
        yield runs
    finally:
        mlir.register_lowering(primitive.fused_p, functools.partial(primitive._lower, "cpu"), platform="cpu")
