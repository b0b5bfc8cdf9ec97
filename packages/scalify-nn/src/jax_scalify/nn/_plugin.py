"""What this package gives to core's hooks.

Every `scalify` call loads it, so it imports nothing heavy.
"""

from collections.abc import Callable

from jax.extend.core import Primitive

import jax_scalify as jsa
from jax_scalify import nn
from jax_scalify.nn._optimizer import rounding
from jax_scalify.typing import Function


@jsa.hookimpl
def scalify_rules() -> dict[Primitive | str, jsa.extend.Rule]:
    return {rounding.round_weight_p: rounding.ROUND_WEIGHT_RULE}


@jsa.hookimpl
def scalify_layers() -> dict[str, Function]:
    layers: list[Function] = [
        nn.Linear,
        nn.Conv,
        nn.Embedding,
        nn.LayerNorm,
        nn.RMSNorm,
        nn.Dropout,
        nn.MLP,
        nn.GatedMLP,
        nn.MultiHeadAttention,
        nn.RotaryAttention,
        nn.TransformerBlock,
        nn.relu,
        nn.gelu,
        nn.silu,
        nn.sigmoid,
        nn.tanh,
        nn.softmax,
        nn.cross_entropy,
    ]
    return {layer.__name__: layer for layer in layers}


@jsa.hookimpl
def scalify_commands() -> dict[str, Callable[[list[str]], int]]:
    from jax_scalify.nn._finetune import command as finetune
    from jax_scalify.nn._generate import command as generate
    from jax_scalify.nn._quantize import command as quantize
    from jax_scalify.nn._train import command as train

    return {
        "finetune": finetune.main,
        "generate": generate.main,
        "quantize": quantize.main,
        "train": train.main,
    }
