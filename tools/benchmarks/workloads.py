"""What people run on a GPU: training, experts, LoRA and serving.

Each workload has our form, which is unedited FP32 code under Scalify, and the best that a peer would write.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jax_scalify as jsa

from . import llama

WIDTH, HIDDEN = 4096, 14336  # of Llama-3-8B
TRAINING_TOKENS = 16384
LORA_RANK = 16

LAYER_8B = llama.Config()
MODEL_1B = llama.Config(layers=2, width=2048, hidden=8192, vocabulary=128256)

Blocks = tuple[int, int] | None
Layers = list[dict[str, Any]]


class Program(NamedTuple):
    fun: Callable[..., Any]
    arguments: Callable[[], tuple]
    """Makes random arguments. It can be traced."""


@dataclass(frozen=True)
class Setting:
    """How the workloads are built."""

    shrink: int = 1
    """What their lengths are divided by."""
    has_cudnn: bool = True

    def length(self, full: int) -> int:
        return max(full // self.shrink, 1)


@dataclass(frozen=True)
class Workload:
    peer_name: str
    build: Callable[[Setting], tuple[Program, Program]]
    """Gives the peer's program and ours."""
    is_step: bool = False
    """Whether its programs take a state first, and return the next one first.

    A step is modelled with cuBLAS's GEMMs. The others get Triton's, which can widen an operand as they read it.
    """


def _normal(seed: int, shape: tuple[int, ...], dtype: DTypeLike, deviation: float = 1.0) -> jax.Array:
    return (deviation * jax.random.normal(jax.random.key(seed), shape)).astype(dtype)


def _kernel(seed: int, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    return _normal(seed, shape, dtype, deviation=shape[-2] ** -0.5)


def _gated_mlp(dot: Callable[[jax.Array, Any], jax.Array], weights: dict[str, Any], x: jax.Array) -> jax.Array:
    return dot(jax.nn.silu(dot(x, weights["gate"])) * dot(x, weights["up"]), weights["down"])


def _mean_square(x: jax.Array) -> jax.Array:
    return jnp.mean(x.astype(jnp.float32) ** 2)


def _training(model: llama.Config, length: int, setting: Setting) -> tuple[Program, Program]:
    """An AdamW step."""
    width = setting.length(model.width)
    heads = min(model.heads, width // 8)
    config = replace(
        model,
        width=width,
        hidden=setting.length(model.hidden),
        vocabulary=setting.length(model.vocabulary),
        heads=heads,
        groups=heads * model.groups // model.heads,
        batch=TRAINING_TOKENS // length,
        length=setting.length(length),
    )

    def program(name: str, config: llama.Config) -> Program:
        step, start = llama.contender(name, config)
        return Program(step, lambda: (start(llama.tokens(config)), llama.tokens(config)))

    attention = "cudnn" if setting.has_cudnn else "xla"
    return program("flax-fp8", replace(config, attention=attention)), program("scalify+autocast", config)


def _experts(setting: Setting) -> tuple[Program, Program]:
    """The gradients of a layer of 16 experts."""
    count = 16
    width, hidden, rows = map(setting.length, (2048, 1408, 32768))
    shapes = {"gate": (count, width, hidden), "up": (count, width, hidden), "down": (count, hidden, width)}

    def loss(weights: dict[str, jax.Array], x: jax.Array, sizes: jax.Array) -> jax.Array:
        def dot(x: jax.Array, w: jax.Array) -> jax.Array:
            return jax.lax.ragged_dot(x, w.astype(x.dtype), sizes)

        return _mean_square(_gated_mlp(dot, weights, x))

    def arguments(dtype: DTypeLike) -> tuple:
        weights = {name: _kernel(seed, shape, jnp.float32) for seed, (name, shape) in enumerate(shapes.items())}
        sizes = jnp.bincount(jax.random.randint(jax.random.key(3), (rows,), 0, count), length=count)
        return weights, _normal(4, (rows, width), dtype), sizes

    def stored_arguments() -> tuple:
        weights, *rest = arguments(jnp.float32)
        return jsa.quantize(weights, jnp.float16), *rest

    peer = Program(jax.grad(loss, (0, 1)), partial(arguments, jnp.bfloat16))
    return peer, Program(jsa.scalify(jax.grad(jsa.fp8.autocast(loss), (0, 1))), stored_arguments)


def _mlp_shapes(setting: Setting) -> dict[str, tuple[int, int]]:
    width, hidden = setting.length(WIDTH), setting.length(HIDDEN)
    return {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}


def _two_mlps(dot: Callable[[jax.Array, Any], jax.Array], layers: Layers, x: jax.Array) -> jax.Array:
    for weights in layers:
        x += _gated_mlp(dot, weights, x)
    return x


def _mlp_weights(setting: Setting, dtype: DTypeLike) -> Layers:
    shapes = list(enumerate(_mlp_shapes(setting).items()))
    return [{name: _kernel(3 * layer + i, shape, dtype) for i, (name, shape) in shapes} for layer in range(2)]


def _mlp_arguments(setting: Setting, rows: int, storage: str | None = None, blocks: Blocks = None) -> tuple:
    """The weights and the input: in bfloat16, or else FP32 weights in that `storage` and an FP32 input."""
    shape = rows, setting.length(WIDTH)
    if storage is None:
        return _mlp_weights(setting, jnp.bfloat16), _normal(6, shape, jnp.bfloat16)
    weights = jsa.quantize(_mlp_weights(setting, jnp.float32), storage, block_shape=blocks)
    return weights, _normal(6, shape, jnp.float32)


def _serving(rows: int, storage: str, blocks: Blocks, setting: Setting) -> tuple[Program, Program]:
    """Two of Llama-3-8B's MLPs."""
    forward = partial(_two_mlps, jnp.matmul)
    arguments = partial(_mlp_arguments, setting, min(rows, setting.length(4096)))
    return Program(forward, arguments), Program(jsa.scalify(forward), partial(arguments, storage, blocks))


def _lora(storage: str, blocks: Blocks, setting: Setting) -> tuple[Program, Program]:
    """The gradients of plain FP32 adapters on those MLPs, for 4,096 tokens."""

    def adapted_dot(x: jax.Array, weights: tuple[jax.Array, ...]) -> jax.Array:
        base, down, up = weights
        return x @ base + x @ down.astype(x.dtype) @ up.astype(x.dtype)

    def loss(adapters: Layers, base: Layers, x: jax.Array) -> jax.Array:
        pairs = zip(base, adapters, strict=True)
        layers = [{name: (weights[name], *added[name]) for name in weights} for weights, added in pairs]
        return _mean_square(_two_mlps(adapted_dot, layers, x))

    def arguments(storage: str | None = None, blocks: Blocks = None) -> tuple:
        adapters = {
            name: (_kernel(7, (inputs, LORA_RANK), jnp.float32), _normal(8, (LORA_RANK, outputs), jnp.float32, 0.01))
            for name, (inputs, outputs) in _mlp_shapes(setting).items()
        }
        return [adapters] * 2, *_mlp_arguments(setting, setting.length(4096), storage, blocks)

    return Program(jax.grad(loss), arguments), Program(jsa.scalify(jax.grad(loss)), partial(arguments, storage, blocks))


def _trained(model: llama.Config, length: int) -> Workload:
    return Workload("Flax FP8 with cuDNN's attention", partial(_training, model, length), is_step=True)


def _served(rows: int, storage: str, blocks: Blocks = None) -> Workload:
    return Workload("bfloat16", partial(_serving, rows, storage, blocks))


WORKLOADS = {
    "train-1k": _trained(LAYER_8B, 1024),
    "train-4k": _trained(LAYER_8B, 4096),
    "train-8k": _trained(LAYER_8B, 8192),
    "train-vocabulary": _trained(MODEL_1B, 4096),
    "experts": Workload("bfloat16", _experts),
    "qlora": Workload("LoRA on bfloat16", partial(_lora, "nf4", (64, 1))),
    "token-int4": _served(1, "int4", (128, 1)),
    "token-nvfp4": _served(1, "nvfp4", (16, 1)),
    "token-mxfp4": _served(1, "mxfp4", (32, 1)),
    "token-nf4": _served(1, "nf4", (64, 1)),
    "token-fp8-tiles": _served(1, "e4m3", (128, 128)),
    "tokens-8-int4": _served(8, "int4", (128, 1)),
    "tokens-32-int4": _served(32, "int4", (128, 1)),
    "prefill-fp8": _served(4096, "e4m3"),
    "prefill-int4": _served(4096, "int4", (128, 1)),
}
