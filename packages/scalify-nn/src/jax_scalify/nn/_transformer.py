"""The transformer block."""

from dataclasses import dataclass
from typing import Self

import jax
from jax.typing import ArrayLike

from jax_scalify.nn._attention import MultiHeadAttention
from jax_scalify.nn._mlp import MLP, Activation
from jax_scalify.nn._norm import LayerNorm


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class TransformerBlock:
    """Attention and then an MLP, each normalised first and added to its input, on `(..., length, features)`."""

    attention_norm: LayerNorm
    attention: MultiHeadAttention
    mlp_norm: LayerNorm
    mlp: MLP

    @classmethod
    def init(
        cls,
        key: jax.Array,
        features: int,
        num_heads: int,
        *,
        hidden_features: int | None = None,
        causal: bool = False,
        activation: Activation = jax.nn.gelu,
        use_bias: bool = True,
    ) -> Self:
        """New weights. The arguments are those of `MultiHeadAttention.init` and `MLP.init`."""
        attention_key, mlp_key = jax.random.split(key)
        return cls(
            LayerNorm.init(features, use_bias=use_bias),
            MultiHeadAttention.init(attention_key, features, num_heads, causal=causal, use_bias=use_bias),
            LayerNorm.init(features, use_bias=use_bias),
            MLP.init(mlp_key, features, hidden_features, activation=activation, use_bias=use_bias),
        )

    def __call__(self, x: jax.Array, *, mask: ArrayLike | None = None) -> jax.Array:
        x = x + self.attention(self.attention_norm(x), mask=mask)
        return x + self.mlp(self.mlp_norm(x))
