"""What this package gives to core's hooks. Every `scalify` call loads it, so it imports nothing heavy."""

from collections.abc import Callable
from typing import Any

import jax_scalify as jsa
from jax_scalify import nn
from jax_scalify.nn._optimizer import rounding
from jax_scalify.nn._train import command


@jsa.hookimpl
def scalify_rules() -> dict[Any, jsa.extend.Rule]:
    return {**rounding.RULES}


@jsa.hookimpl
def scalify_layers() -> dict[str, Callable[..., Any]]:
    return {
        "Embedding": nn.Embedding,
        "LayerNorm": nn.LayerNorm,
        "Linear": nn.Linear,
        "MLP": nn.MLP,
        "MultiHeadAttention": nn.MultiHeadAttention,
        "TransformerBlock": nn.TransformerBlock,
        "cross_entropy": nn.cross_entropy,
    }


@jsa.hookimpl
def scalify_commands() -> dict[str, Callable[[list[str]], int]]:
    return {"train": command.main}
