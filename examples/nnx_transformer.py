"""A Flax NNX transformer with dropout learns to predict the next character of Python's own documentation.

Run it with `python examples/nnx_transformer.py`. It needs flax.
"""

from pydoc_data.topics import topics

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jax_scalify as jsa

CONTEXT, WIDTH, VOCABULARY = 32, 48, 128


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.tokens = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(CONTEXT, WIDTH, rngs=rngs)
        self.norms = nnx.List([nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(3)])
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs), nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, text):
        x = self.tokens(text) + self.positions(jnp.arange(CONTEXT))
        x += self.attention(self.norms[0](x), mask=nnx.make_causal_mask(text))
        x += self.dropout(self.down(nnx.gelu(self.up(self.norms[1](x)))))
        return self.tokens.attend(self.norms[2](x))


def cross_entropy(model, text):
    return optax.softmax_cross_entropy_with_integer_labels(model(text[:, :-1]), text[:, 1:]).mean()


def train(precision, steps=150):
    """Returns the held-out loss."""
    text = np.frombuffer("".join(topics.values()).encode("ascii", "ignore"), np.uint8).astype(np.int32)
    rng = np.random.default_rng(0)
    rows = rng.permutation(text[: len(text) - len(text) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1))
    model = Transformer(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(optax.cosine_decay_schedule(1e-2, steps)), wrt=nnx.Param)
    loss_fn = jsa.fp8.autocast(cross_entropy) if precision == "fp8" else cross_entropy

    def step(model, optimizer, text):
        optimizer.update(model, nnx.grad(loss_fn)(model, text))

    evaluate = cross_entropy
    if precision != "fp32":
        model, optimizer = jsa.quantize((model, optimizer), jnp.float16)
        step, evaluate = jsa.scalify(step), jsa.scalify(evaluate)

    step = nnx.jit(step)
    for batch in rng.integers(256, len(rows), size=(steps, 16)):
        step(model, optimizer, rows[batch])
    model.eval()
    return float(nnx.jit(evaluate)(model, rows[:256]))


if __name__ == "__main__":
    for precision in ("fp32", "fp16", "fp8"):
        print(f"{precision}: held-out loss {train(precision):.3f}")
