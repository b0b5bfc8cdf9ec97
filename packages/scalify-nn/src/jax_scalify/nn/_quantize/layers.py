"""Running a model one block at a time, so that only that block need be in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_scalify as jsa
from jax_scalify.nn._linear import Linear
from jax_scalify.nn._llama.architecture import EMBEDDING, Architecture, prefix
from jax_scalify.nn._llama.blocks import block_of, with_linears
from jax_scalify.nn._llama.model import in_float32
from jax_scalify.nn._transformer import TransformerBlock

Tensors = Mapping[str, Any]
"""Plain arrays and ScaledArrays by name, with their outputs first."""

INT8_MAX = 127
_E4M3_MAX = 448


def block_tensors(model: Architecture, tensors: Tensors, index: int) -> dict[str, Any]:
    """The tensors of one block, by their names after its prefix."""
    return {name: tensors[prefix(index) + name] for name in model.block_shapes()}


def wide_block(model: Architecture, tensors: Tensors) -> TransformerBlock:
    """The block of such tensors, in float32."""
    return block_of(model, {name: jnp.asarray(in_float32(x).T) for name, x in tensors.items()})


def embedded(tensors: Tensors, windows: Sequence[np.ndarray]) -> list[jax.Array]:
    """The input of the first block for each window of tokens."""
    table = tensors[EMBEDDING]
    return [jnp.asarray(table[tokens].astype(np.float32)) for tokens in windows]


def through(block: TransformerBlock, x: jax.Array) -> jax.Array:
    return block(x)


@jax.jit
def _exactly_through(block: TransformerBlock, x: jax.Array) -> jax.Array:
    with jax.default_matmul_precision("float32"):
        return block(x)


def advance(block: TransformerBlock, windows: list[jax.Array]) -> None:
    """Replace the activations of each window by what `block` makes of them."""
    for index, x in enumerate(windows):
        windows[index] = _exactly_through(block, x).block_until_ready()


def with_rounded_inputs(block: TransformerBlock, format: str) -> TransformerBlock:
    """`block` as an engine runs it that quantizes each token to "int8" or "e4m3"."""
    return with_linears(block, lambda _, x: _RoundingLinear(x.weight, x.bias, format=format))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _RoundingLinear(Linear):
    """A dense layer that first makes each token's peak the largest value of a format."""

    format: str = field(kw_only=True, metadata={"static": True})

    def __call__(self, x: jax.Array) -> jax.Array:
        peak = jnp.abs(x).max(-1, keepdims=True)
        peak = jnp.where(peak > 0, peak, 1)
        if self.format == "int8":
            scale = peak / INT8_MAX
            return super().__call__(jnp.round(x / scale) * scale)
        scale = peak / _E4M3_MAX
        return super().__call__(jsa.fp8.cast(x / scale, "e4m3").astype(jnp.float32) * scale)
