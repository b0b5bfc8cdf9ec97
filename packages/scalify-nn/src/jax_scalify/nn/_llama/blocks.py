"""Between the tensors of a checkpoint's block and a `TransformerBlock`."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jax_scalify import ScaledArray, internal
from jax_scalify.internal import FLOAT32
from jax_scalify.nn._linear import Linear
from jax_scalify.nn._llama.architecture import Architecture
from jax_scalify.nn._llama.weights import Tensor
from jax_scalify.nn._mlp import GatedMLP
from jax_scalify.nn._norm import RMSNorm
from jax_scalify.nn._rotary import RotaryAttention
from jax_scalify.nn._transformer import TransformerBlock

# Where each layer of a checkpoint's block stands in ours.
LINEARS = {
    "self_attn.q_proj": "attention.query",
    "self_attn.k_proj": "attention.key",
    "self_attn.v_proj": "attention.value",
    "self_attn.o_proj": "attention.output",
    "mlp.gate_proj": "mlp.gate",
    "mlp.up_proj": "mlp.up",
    "mlp.down_proj": "mlp.down",
}
_NORMS = {
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "mlp_norm",
    "self_attn.q_norm": "attention.query_norm",
    "self_attn.k_norm": "attention.key_norm",
}


def block_of(model: Architecture, arrays: Mapping[str, Any]) -> TransformerBlock:
    """The block of `arrays`, which go by their names after its prefix and have inputs first."""

    def linear(name: str) -> Linear:
        return Linear(arrays[f"{name}.weight"], arrays.get(f"{name}.bias"))

    def norm(name: str) -> RMSNorm:
        return RMSNorm(arrays[f"{name}.weight"], epsilon=model.epsilon)

    q, k, v, o, gate, up, down = map(linear, LINEARS)
    attention = RotaryAttention(
        q, k, v, o, num_heads=model.heads, causal=True, frequencies=model.frequencies
    )
    if model.norms_heads:
        norms = norm("self_attn.q_norm"), norm("self_attn.k_norm")
        attention = replace(attention, query_norm=norms[0], key_norm=norms[1])
    mlp = GatedMLP(gate, up, down)
    return TransformerBlock(
        norm("input_layernorm"), attention, norm("post_attention_layernorm"), mlp
    )


def arrays_of(block: TransformerBlock) -> dict[str, Any]:
    """The inverse of `block_of`."""
    arrays = {}
    for name, place in (LINEARS | _NORMS).items():
        layer = operator.attrgetter(place)(block)
        for part in ("weight", "bias"):
            if getattr(layer, part, None) is not None:
                arrays[f"{name}.{part}"] = getattr(layer, part)
    return arrays


def with_linears(
    block: TransformerBlock, change: Callable[[str, Linear], Linear]
) -> TransformerBlock:
    """`block` with `change(name, layer)` in place of each dense layer."""
    for name, place in LINEARS.items():
        owner, field = place.split(".")
        part = getattr(block, owner)
        changed = replace(part, **{field: change(name, getattr(part, field))})
        block = replace(block, **{owner: changed})
    return block


def transposed(x: Tensor) -> Any:
    """A matrix or a vector with its axes reversed, on the host. Nothing is rounded."""
    if not isinstance(x, ScaledArray):
        return np.asarray(x).T
    data, scale, blocks = _parts(x)
    return internal.assemble(data.T, transposed(scale), x.dtype, blocks[::-1], levels=x.levels)


def stacked(tensors: Sequence[Any]) -> Any:
    """Tensors of one format along a new first axis, on the host. Each keeps its own scales."""
    first = tensors[0]
    if not isinstance(first, ScaledArray):
        return np.stack(tensors)
    data, scales, blocks = zip(*map(_parts, tensors), strict=True)
    shape = (1, *blocks[0])
    return internal.assemble(
        stacked(data), stacked(scales), first.dtype, shape, levels=first.levels
    )


def _parts(x: ScaledArray) -> tuple[Any, Any, tuple[int, ...]]:
    """The data, the scales with an axis for each of the data's, and the blocks."""
    blocks = x.block_shape or (-1,) * x.ndim
    leaves: list[Any] = [np.asarray(leaf) for leaf in jax.tree.leaves(x)]
    data, *scales = leaves
    scale = scales[0].reshape(internal.blocks.grid(blocks, x.shape))
    if len(scales) == 1:
        return data, scale, blocks
    return data, internal.assemble(scale, scales[1], FLOAT32), blocks  # as in NVFP4
