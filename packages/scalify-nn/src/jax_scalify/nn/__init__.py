"""Neural network layers, narrow optimizer state and checkpoints.

A layer is a frozen dataclass whose leaves are its float arrays, and needs no framework.
`Layer.init(key, ...)` draws new weights, and the constructor takes weights that you already have.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jax_scalify.nn._activations import gelu, relu, sigmoid, silu, softmax, tanh
    from jax_scalify.nn._attention import MultiHeadAttention
    from jax_scalify.nn._cache import KVCache
    from jax_scalify.nn._checkpoint.api import load, save
    from jax_scalify.nn._checkpoint.exporting import export
    from jax_scalify.nn._conv import Conv
    from jax_scalify.nn._dropout import Dropout
    from jax_scalify.nn._keras import scalify_keras
    from jax_scalify.nn._linear import Embedding, Linear
    from jax_scalify.nn._llama.model import Llama
    from jax_scalify.nn._loss import cross_entropy
    from jax_scalify.nn._mlp import MLP, GatedMLP
    from jax_scalify.nn._norm import LayerNorm, RMSNorm
    from jax_scalify.nn._optimizer.wrapper import apply_updates, scaled_optimizer
    from jax_scalify.nn._rotary import RotaryAttention
    from jax_scalify.nn._transformer import TransformerBlock

__all__ = [
    "MLP",
    "Conv",
    "Dropout",
    "Embedding",
    "GatedMLP",
    "KVCache",
    "LayerNorm",
    "Linear",
    "Llama",
    "MultiHeadAttention",
    "RMSNorm",
    "RotaryAttention",
    "TransformerBlock",
    "apply_updates",
    "cross_entropy",
    "export",
    "gelu",
    "load",
    "relu",
    "save",
    "scaled_optimizer",
    "scalify_keras",
    "sigmoid",
    "silu",
    "softmax",
    "tanh",
]

# Every `scalify` call imports this package for its plugin, so a module is imported only when one of
# its names is used.
_HOMES = {
    "_activations": "gelu relu sigmoid silu softmax tanh",
    "_attention": "MultiHeadAttention",
    "_cache": "KVCache",
    "_checkpoint.api": "load save",
    "_checkpoint.exporting": "export",
    "_conv": "Conv",
    "_dropout": "Dropout",
    "_keras": "scalify_keras",
    "_linear": "Embedding Linear",
    "_llama.model": "Llama",
    "_loss": "cross_entropy",
    "_mlp": "MLP GatedMLP",
    "_norm": "LayerNorm RMSNorm",
    "_optimizer.moment": "Moment",  # It is not exported, but pickles look for it here.
    "_optimizer.state": "ScaledOptimizerState",  # The same holds for this class.
    "_optimizer.wrapper": "apply_updates scaled_optimizer",
    "_rotary": "RotaryAttention",
    "_transformer": "TransformerBlock",
}


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names.split():
            globals()[name] = getattr(importlib.import_module(f".{home}", __name__), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
