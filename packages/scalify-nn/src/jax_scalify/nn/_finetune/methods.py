"""The two ways to fine-tune: all weights with FP8 products, or adapters on a 4-bit base."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_scalify as jsa
from jax_scalify import ScaledArray
from jax_scalify.nn._finetune.data import Batch
from jax_scalify.nn._linear import Linear, gaussian_weight
from jax_scalify.nn._llama.architecture import EMBEDDING, HEAD, NORM, Architecture, prefix
from jax_scalify.nn._llama.blocks import LINEARS, arrays_of, with_linears
from jax_scalify.nn._llama.model import Llama, in_16_bits, in_float32, on_host
from jax_scalify.nn._llama.weights import Tensor, Weights
from jax_scalify.nn._loss import cross_entropy
from jax_scalify.typing import PyTree

Adapters = list[dict[str, tuple[jax.Array, jax.Array]]]
"""For each stack and each of its dense layers, the two factors of what is added to the weight."""


def mean_loss(model: Llama, batch: Batch) -> jax.Array:
    """The loss of predicting the counted tokens. A backward pass keeps one block's activations."""
    logits = model(batch.tokens[:, :-1], remat=True)
    return cross_entropy(logits, batch.tokens[:, 1:], mask=batch.is_counted[:, 1:])


class Method(Protocol):
    """What is trained, and how. The state is the trained arrays and the optimizer's own."""

    def base(self, model: Architecture, weights: Weights) -> Llama:
        """The model that training starts from, on the host."""

    def start(self, base: Llama, optimizer: optax.GradientTransformation) -> PyTree:
        """The first state."""

    def frozen(self, base: Llama) -> Llama | None:
        """What each step reads beside the state."""

    def loss(self, trained: PyTree, frozen: Any, batch: Batch) -> jax.Array:
        """What a step lowers."""

    def tensors(self, trained: PyTree, weights: Weights) -> Iterator[tuple[str, jax.Array]]:
        """Each tensor of the tuned model, in float32."""


class AllWeights:
    """Weights and moments in scaled FP16, and the dense layers' products in FP8."""

    def base(self, model: Architecture, weights: Weights) -> Llama:
        return on_host(model, weights, in_16_bits)

    def start(self, base: Llama, optimizer: optax.GradientTransformation) -> PyTree:
        model = jsa.asarray(base, jnp.float32)
        return jsa.quantize((model, optimizer.init(model)), jnp.float16)

    def frozen(self, base: Llama) -> None:
        return None

    def loss(self, trained: Llama, frozen: None, batch: Batch) -> jax.Array:
        return jsa.fp8.autocast(mean_loss)(trained, batch)

    def tensors(self, trained: Llama, weights: Weights) -> Iterator[tuple[str, jax.Array]]:
        yield EMBEDDING, jsa.asarray(trained.embedding.weight)
        first = 0
        for stack in trained.stacks:
            for name, stored in arrays_of(stack).items():
                for index, layer in enumerate(jsa.asarray(stored), first):
                    yield prefix(index) + name, layer.T
            first += stack.mlp_norm.weight.shape[0]
        yield NORM, jsa.asarray(trained.norm.weight)
        if trained.head is not None:
            yield HEAD, jsa.asarray(trained.head.weight).T


@dataclass(frozen=True)
class LowRank:
    """Float32 adapters beside every dense layer of the blocks, whose weights are frozen in NF4."""

    rank: int
    seed: int

    def base(self, model: Architecture, weights: Weights) -> Llama:
        return on_host(model, weights, in_16_bits, convert_in_blocks=_in_four_bits)

    def start(self, base: Llama, optimizer: optax.GradientTransformation) -> PyTree:
        keys = iter(jax.random.split(jax.random.key(self.seed), len(base.stacks) * len(LINEARS)))
        adapters: Adapters = []
        for stack in base.stacks:
            adapters.append({})
            for name in LINEARS:
                layers, inputs, outputs = arrays_of(stack)[f"{name}.weight"].shape
                down = gaussian_weight(next(keys), (layers, inputs, self.rank), fan_in=inputs)
                adapters[-1][name] = down, jnp.zeros((layers, self.rank, outputs), jnp.float32)
        return adapters, optimizer.init(adapters)

    def frozen(self, base: Llama) -> Llama:
        return base

    def loss(self, trained: Adapters, frozen: Llama, batch: Batch) -> jax.Array:
        stacks = []
        for stack, own in zip(frozen.stacks, trained, strict=True):

            def adapted(name: str, layer: Linear, own: Any = own) -> Linear:
                return _Adapted(layer.weight, layer.bias, down=own[name][0], up=own[name][1])

            stacks.append(with_linears(stack, adapted))
        return mean_loss(replace(frozen, stacks=tuple(stacks)), batch)

    def tensors(self, trained: Adapters, weights: Weights) -> Iterator[tuple[str, jax.Array]]:
        """The adapters are added to the weights as they came, which lack the 4-bit base's error."""
        factors = {}
        first = 0
        for own in jax.device_get(trained):
            for name, (downs, ups) in own.items():
                for index, pair in enumerate(zip(downs, ups, strict=True), first):
                    factors[f"{prefix(index)}{name}.weight"] = pair
            first += len(downs)
        for name in weights:
            x = np.asarray(in_float32(weights[name]))
            if name in factors:
                down, up = factors[name]
                x = x + (down @ up).T
            yield name, jnp.asarray(x)


def _in_four_bits(x: Tensor) -> Tensor:
    """A matrix in NF4, unless it is quantized already."""
    if isinstance(x, ScaledArray) or x.ndim < 2:
        return in_16_bits(x)
    return jax.device_get(jsa.quantize(in_float32(x), "nf4"))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _Adapted(Linear):
    down: jax.Array = field(kw_only=True)
    up: jax.Array = field(kw_only=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        return super().__call__(x) + x @ self.down @ self.up
