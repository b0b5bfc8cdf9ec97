"""An Equinox GRU with BatchNorm and dropout reads scikit-learn's handwritten digits, one row of pixels at a time.

Run it with `python examples/equinox_rnn.py`. It needs equinox and scikit-learn.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import jax_scalify as jsa


class RNN(eqx.Module):
    cell: eqx.nn.GRUCell
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key)
        self.cell = eqx.nn.GRUCell(8, 48, key=keys[0])
        self.norm = eqx.nn.BatchNorm(48, "batch", momentum=0.9, mode="batch")
        self.dropout = eqx.nn.Dropout(0.1)
        self.head = eqx.nn.Linear(48, 10, key=keys[1])

    def __call__(self, rows, stats, key):
        hidden, _ = jax.lax.scan(lambda hidden, row: (self.cell(row, hidden), None), jnp.zeros(48), rows)
        hidden, stats = self.norm(hidden, stats)
        return self.head(self.dropout(hidden, key=key)), stats


def forward(model, stats, images, key):
    batched = jax.vmap(model, in_axes=(0, None, 0), out_axes=(0, None), axis_name="batch")
    return batched(images, stats, jax.random.split(key, len(images)))


def cross_entropy(model, stats, images, labels, key):
    logits, stats = forward(model, stats, images, key)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), stats


def train(precision, steps=200):
    """Returns the held-out accuracy."""
    digits = load_digits()
    images, labels = np.float32(digits.images / 16), digits.target
    model, stats = eqx.nn.make_with_state(RNN)(jax.random.key(0))
    optimizer = optax.adamw(optax.cosine_decay_schedule(2e-2, steps))
    state = model, stats, optimizer.init(eqx.filter(model, eqx.is_inexact_array)), jax.random.key(1)
    loss_fn = jsa.fp8.autocast(cross_entropy) if precision == "fp8" else cross_entropy

    def step(state, images, labels):
        model, stats, moments, key = state
        key, dropout_key = jax.random.split(key)
        grads, stats = eqx.filter_grad(loss_fn, has_aux=True)(model, stats, images, labels, dropout_key)
        updates, moments = optimizer.update(grads, moments, eqx.filter(model, eqx.is_inexact_array))
        return eqx.apply_updates(model, updates), stats, moments, key

    def predict(state, images):
        model, stats, _, key = state
        return forward(eqx.nn.inference_mode(model), stats, images, key)[0].argmax(-1)

    if precision != "fp32":
        state, step, predict = jsa.quantize(state, jnp.float16), jsa.scalify(step), jsa.scalify(predict)

    step = eqx.filter_jit(step)
    for batch in np.random.default_rng(0).integers(1400, size=(steps, 64)):
        state = step(state, images[batch], labels[batch])
    return float(np.mean(eqx.filter_jit(predict)(state, images[1400:]) == labels[1400:]))


if __name__ == "__main__":
    for precision in ("fp32", "fp16", "fp8"):
        print(f"{precision}: held-out accuracy {train(precision):.3f}")
