"""One Flax transformer, and its loss in each precision. Every FP8 contender converts the blocks' dense layers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jax_scalify as jsa

VOCABULARY = 256


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    batch: int
    length: int


class Block(nn.Module):
    dtype: Any = None
    dot_general_cls: Any = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        dense = partial(nn.Dense, dtype=self.dtype, dot_general_cls=self.dot_general_cls)
        width = x.shape[-1]
        h = nn.LayerNorm(dtype=self.dtype)(x)
        q, k, v = (dense(width)(h).reshape(*x.shape[:2], -1, min(width, 64)) for _ in range(3))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
        weights = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, jnp.finfo(scores.dtype).min))
        x = x + dense(width)(jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape))
        h = nn.gelu(dense(4 * width)(nn.LayerNorm(dtype=self.dtype)(x)))
        return x + dense(width)(h)


class Transformer(nn.Module):
    size: Size
    dtype: Any = None
    dot_general_cls: Any = None

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed = partial(nn.Embed, features=self.size.width, dtype=self.dtype)
        x = embed(VOCABULARY)(tokens) + embed(self.size.length)(jnp.arange(self.size.length))
        for _ in range(self.size.layers):
            x = Block(self.dtype, self.dot_general_cls)(x)
        return nn.Dense(VOCABULARY, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x))


@dataclass(frozen=True)
class Contender:
    """A loss, the variables that it takes, and the transform that goes around its derivative."""

    loss: Callable[[Any, jax.Array], jax.Array]
    variables: Any
    tokens: jax.Array
    outer: Callable[[Any], Any] = lambda fn: fn

    @property
    def step(self) -> Callable[..., Any]:
        return self.outer(jax.value_and_grad(self.loss))

    @property
    def args(self) -> tuple[Any, jax.Array]:
        return self.variables, self.tokens


def _plain(model: nn.Module, size: Size) -> Contender:
    def loss(variables: Any, tokens: jax.Array) -> jax.Array:
        logits = model.apply(variables, tokens[:, :-1]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    tokens = jax.random.randint(jax.random.key(0), (size.batch, size.length + 1), 0, VOCABULARY)
    return Contender(loss, jax.jit(model.init)(jax.random.key(1), tokens[:1, :-1]), tokens)


def ours(size: Size) -> dict[str, Contender]:
    """FP32, and the same loss under Scalify."""
    fp32 = _plain(Transformer(size), size)
    half, fp8 = jax.jit(partial(jsa.quantize, dtype=jnp.float16))(fp32.variables), jsa.fp8.autocast(fp32.loss)
    return {
        "FP32": fp32,
        "autocast": Contender(fp8, *fp32.args),
        "scalify FP16": Contender(fp32.loss, half, fp32.tokens, jsa.scalify),
        "scalify + autocast": Contender(fp8, half, fp32.tokens, jsa.scalify),
    }


def peers(size: Size) -> dict[str, Contender]:
    import qwix

    e4m3, e5m2 = jnp.float8_e4m3fn, jnp.float8_e5m2
    rule = qwix.QtRule(module_path="Block_.*/Dense_.*", weight_qtype=e4m3, act_qtype=e4m3, bwd_qtype=e5m2)
    return {
        "BF16": _plain(Transformer(size, jnp.bfloat16), size),
        "Flax FP8": _plain(Transformer(size, dot_general_cls=nn.Fp8DirectDotGeneralOp), size),
        "Qwix FP8": _plain(qwix.quantize_model(Transformer(size), qwix.QtProvider([rule])), size),
    }
