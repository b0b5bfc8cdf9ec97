"""GPT-2 in plain JAX. Nothing here knows about precision: gpt2.py wraps these functions as they are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

Params = dict[str, jax.Array]  # by their names in the Hugging Face checkpoint, such as "h.0.attn.c_attn.weight"
Cache = list[tuple[jax.Array, jax.Array]]  # each layer's keys and values, of shape (heads, length, head width)


@dataclass(frozen=True)
class GPT2:
    """The sizes of a model, by default the smallest GPT-2's. Its methods take one sequence of tokens."""

    layers: int = 12
    heads: int = 12
    width: int = 768
    context: int = 1024
    epsilon: float = 1e-5

    def token_losses(self, params: Params, tokens: jax.Array) -> jax.Array:
        """The negative log-likelihood of each token after the first."""
        logits, _ = self.forward(params, tokens[:-1])
        return jax.nn.logsumexp(logits, axis=-1) - jnp.take_along_axis(logits, tokens[1:, None], axis=-1)[:, 0]

    def empty_cache(self, length: int) -> Cache:
        if length > self.context:
            raise ValueError(f"The model reads {self.context} tokens at most, not {length}. Ask for fewer.")
        shape = (self.heads, length, self.width // self.heads)
        return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(self.layers)]

    def forward(
        self, params: Params, tokens: jax.Array, cache: Cache | None = None, start: int | jax.Array = 0
    ) -> tuple[jax.Array, Cache]:
        """The logits after each of `tokens`, which follow the `start` tokens in `cache`, and the new cache."""
        positions = start + jnp.arange(len(tokens))
        x = params["wte.weight"][tokens] + params["wpe.weight"][positions]
        updated = []
        for layer in range(self.layers):
            name = f"h.{layer}"
            qkv = _linear(params, f"{name}.attn.c_attn", self._norm(params, f"{name}.ln_1", x))
            queries, keys, values = qkv.reshape(len(tokens), 3, self.heads, -1).transpose(1, 2, 0, 3)
            if cache is not None:
                keys = jax.lax.dynamic_update_slice_in_dim(cache[layer][0], keys, start, axis=1)
                values = jax.lax.dynamic_update_slice_in_dim(cache[layer][1], values, start, axis=1)
            updated.append((keys, values))
            x += _linear(params, f"{name}.attn.c_proj", _attend(queries, keys, values, positions))
            hidden = _linear(params, f"{name}.mlp.c_fc", self._norm(params, f"{name}.ln_2", x))
            x += _linear(params, f"{name}.mlp.c_proj", jax.nn.gelu(hidden))
        return jnp.einsum("td,vd->tv", self._norm(params, "ln_f", x), params["wte.weight"]), updated

    def _norm(self, params: Params, name: str, x: jax.Array) -> jax.Array:
        centred = x - x.mean(axis=-1, keepdims=True)
        unit = centred * jax.lax.rsqrt(jnp.mean(centred**2, axis=-1, keepdims=True) + self.epsilon)
        return unit * params[f"{name}.weight"] + params[f"{name}.bias"]


def _linear(params: Params, name: str, x: jax.Array) -> jax.Array:
    return x @ params[f"{name}.weight"] + params[f"{name}.bias"]


def _attend(queries: jax.Array, keys: jax.Array, values: jax.Array, positions: jax.Array) -> jax.Array:
    scores = jnp.einsum("hqd,hkd->hqk", queries, keys) * queries.shape[-1] ** -0.5
    visible = jnp.arange(keys.shape[1]) <= positions[:, None]
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    return jnp.einsum("hqk,hkd->qhd", weights, values).reshape(len(positions), -1)


def perplexity(token_losses: Callable[..., jax.Array], params: Params, tokens: Sequence[int], window: int) -> float:
    """Over every token after the first, in windows of `window` predictions that do not see each other."""
    ids = np.asarray(tokens, np.int32)
    losses = [np.asarray(token_losses(params, ids[i : i + window + 1])) for i in range(0, len(ids) - 1, window)]
    return float(np.exp(np.concatenate(losses).mean(dtype=np.float64)))


def generate(forward: Callable[..., tuple], params: Params, cache: Cache, prompt: Sequence[int], count: int) -> list:
    """The `count` likeliest tokens after `prompt`. It too is read token by token, so `forward` compiles once."""
    tokens = list(prompt)
    for position in range(len(prompt) + count - 1):
        logits, cache = forward(params, np.array([tokens[position]], np.int32), cache, np.int32(position))
        if position == len(tokens) - 1:
            tokens.append(int(np.asarray(logits).argmax()))
    return tokens[len(prompt) :]
