"""Neural network layers, as plain pytrees that need no framework.

A layer is a frozen dataclass whose leaves are its float arrays. `Layer.init(key, ...)` draws new weights, and the
constructor takes weights that you already have.
"""

from jax_scalify.nn._attention import MultiHeadAttention
from jax_scalify.nn._checkpoint import load, save
from jax_scalify.nn._linear import Embedding, Linear
from jax_scalify.nn._loss import cross_entropy
from jax_scalify.nn._mlp import MLP
from jax_scalify.nn._norm import LayerNorm
from jax_scalify.nn._optimizer.wrapper import apply_updates, scaled_optimizer
from jax_scalify.nn._transformer import TransformerBlock

__all__ = [
    "MLP",
    "Embedding",
    "LayerNorm",
    "Linear",
    "MultiHeadAttention",
    "TransformerBlock",
    "apply_updates",
    "cross_entropy",
    "load",
    "save",
    "scaled_optimizer",
]
