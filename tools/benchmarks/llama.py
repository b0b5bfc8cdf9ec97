"""An AdamW step of Llama-3-8B's layers and of variants of them, in each precision that a user might choose."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jax_scalify as jsa

NORMS = {"rms": nn.RMSNorm, "layer": nn.LayerNorm}
# The function, and whether it gates a second projection.
ACTIVATIONS = {
    "swiglu": (nn.silu, True),
    "geglu": (nn.gelu, True),
    "gelu": (partial(nn.gelu, approximate=False), False),
    "relu2": (lambda x: jnp.square(nn.relu(x)), False),
}


@dataclass(frozen=True)
class Config:
    layers: int = 1
    width: int = 4096
    hidden: int = 14336
    heads: int = 32
    groups: int = 8
    batch: int = 16
    length: int = 1024
    vocabulary: int = 256
    norm: str = "rms"
    activation: str = "swiglu"
    attention: str = "xla"
    bias: bool = False
    scan: bool = False
    remat: bool = False


def _rotary(x: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angle = (jnp.arange(x.shape[1])[:, None] * 5e5 ** (-jnp.arange(half) / half))[:, None]
    a, b = jnp.split(x, 2, -1)
    cos, sin = jnp.cos(angle).astype(x.dtype), jnp.sin(angle).astype(x.dtype)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


class Layer(nn.Module):
    config: Config
    dtype: Any
    dot: Any

    @nn.compact
    def __call__(self, h: jax.Array, _: None = None) -> tuple[jax.Array, None]:
        c = self.config
        dense = partial(nn.Dense, use_bias=c.bias, dtype=self.dtype, dot_general_cls=self.dot)
        norm, (activation, gated) = partial(NORMS[c.norm], dtype=self.dtype), ACTIVATIONS[c.activation]
        x = norm()(h)
        q, k, v = (dense(n * c.width // c.heads)(x).reshape(*x.shape[:2], n, -1) for n in (c.heads, c.groups, c.groups))
        q, k = _rotary(q), _rotary(k)
        if c.attention == "cudnn":  # which takes no float32
            q, k, v = (x.astype(jnp.bfloat16) for x in (q, k, v))
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=c.attention)  # type: ignore
        h += dense(c.width)(attended.astype(h.dtype).reshape(h.shape))
        x = norm()(h)
        y = activation(dense(c.hidden)(x))
        return h + dense(c.width)(y * dense(c.hidden)(x) if gated else y), None


class Llama(nn.Module):
    config: Config
    dtype: Any = jnp.float32
    dot: Any = None

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        c = self.config
        h = nn.Embed(c.vocabulary, c.width, dtype=self.dtype)(tokens)
        layer: Any = nn.remat(Layer, prevent_cse=not c.scan) if c.remat else Layer
        if c.scan:
            stacked = {"params": 0, "_overwrite_with_gradient": 0}
            layer = nn.scan(layer, variable_axes=stacked, split_rngs={"params": True}, length=c.layers)
        for _ in range(1 if c.scan else c.layers):
            h, _ = layer(c, self.dtype, self.dot)(h, None)
        h = NORMS[c.norm](dtype=self.dtype)(h)
        return nn.Dense(c.vocabulary, use_bias=False, dtype=self.dtype, name="head")(h).astype(jnp.float32)


class Training(NamedTuple):
    step: Callable[[Any, jax.Array], tuple[Any, jax.Array]]
    """From the state and a batch to the next state and the loss."""
    start: Callable[[jax.Array], Any]
    """From a batch to the first state."""


def training(model: nn.Module, recipe: str | None = None, scaled: bool = False) -> Training:
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))

    def loss(variables: Any, batch: jax.Array) -> jax.Array:
        logits = model.apply(variables, batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    converted = loss
    if recipe == "fuse":
        converted = jsa.ops.fuse(loss)
    elif recipe:
        converted = jsa.fp8.autocast(loss, recipe)

    def step(state: Any, batch: jax.Array) -> tuple[Any, jax.Array]:
        variables, moments = state
        value, grads = jax.value_and_grad(converted)(variables, batch)
        updates, moments = optimizer.update(grads["params"], moments, variables["params"])
        # Flax's FP8 hands its new scales back as the gradient of a second collection.
        return ({**grads, "params": optax.apply_updates(variables["params"], updates)}, moments), value

    def start(batch: jax.Array) -> Any:
        variables = model.init(jax.random.key(0), batch[:1, :-1])
        state = variables, optimizer.init(variables["params"])
        return jsa.quantize(state, jnp.float16) if scaled else state

    return Training(jsa.scalify(step) if scaled else step, start)


def _with_qwix(model: nn.Module) -> nn.Module:
    import qwix

    e4m3, e5m2 = jnp.float8_e4m3fn, jnp.float8_e5m2
    rule = qwix.QtRule(module_path=".*Dense.*", weight_qtype=e4m3, act_qtype=e4m3, bwd_qtype=e5m2)
    return qwix.quantize_model(model, qwix.QtProvider([rule]))


def _monitored(watched: Any) -> Training:
    def step(state: Any, batch: jax.Array) -> tuple[Any, Any]:
        (state, loss), numerics = jsa.ops.monitor(watched.step)(state, batch)
        return state, (loss, numerics)

    return Training(step, watched.start)


def contender(name: str, config: Config) -> Training | None:
    """A peer, or "fp32", "bf16" or "scalify" and after a plus "fuse", "autocast" or a recipe.

    With "+monitor" at its end, it returns its numerics beside its loss.
    It is None if it is not installed. Only the models that are edited by hand get the attention that `config` names.
    """
    if name.endswith("+monitor"):
        return _monitored(contender(name.removesuffix("+monitor"), config))
    bf16 = Llama(config, jnp.bfloat16)
    if name == "flax-fp8":
        return training(Llama(config, jnp.bfloat16, nn.Fp8DirectDotGeneralOp))
    if name == "qwix-fp8":
        return training(_with_qwix(bf16)) if importlib.util.find_spec("qwix") else None
    base, _, recipe = name.partition("+")
    if name != "bf16":
        config = replace(config, attention="xla")
    model = Llama(config, jnp.bfloat16 if base == "bf16" else jnp.float32)
    return training(model, "token" if recipe == "autocast" else recipe, scaled=base == "scalify")


def contender_names() -> list[str]:
    recipes = ["fuse", "autocast", *(name for name in jsa.fp8.Recipe.names() if name not in ("token", "delayed"))]
    bases = ["fp32", "bf16", "scalify"]
    ours = [*bases, *(f"{base}+{recipe}" for base in bases for recipe in recipes)]
    return [*ours, "flax-fp8", "qwix-fp8", "scalify+monitor", "scalify+autocast+monitor", "fp32+autocast+monitor"]


def tokens(config: Config) -> jax.Array:
    return jax.random.randint(jax.random.key(1), (config.batch, config.length + 1), 0, config.vocabulary)
