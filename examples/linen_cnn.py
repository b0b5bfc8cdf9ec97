"""A Flax Linen CNN with BatchNorm and dropout learns scikit-learn's handwritten digits.

Run it with `python examples/linen_cnn.py`. It needs flax and scikit-learn.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax.training import train_state
from sklearn.datasets import load_digits

import jax_scalify as jsa


class CNN(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        x = images
        for features in (16, 32):
            x = nn.Conv(features, (3, 3), use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
            x = nn.max_pool(x, (2, 2), (2, 2))
        x = nn.Dropout(0.1, deterministic=not train)(x.reshape(len(x), -1))
        return nn.Dense(10)(x)


class State(train_state.TrainState):
    batch_stats: dict


def train(precision, steps=150):
    """Returns the held-out accuracy."""
    digits = load_digits()
    images, labels = np.float32(digits.images[..., None] / 16), digits.target
    model = CNN()
    variables = jax.jit(model.init, static_argnums=2)(jax.random.key(0), images[:1], False)
    optimizer = optax.adamw(optax.cosine_decay_schedule(1e-2, steps))
    state = State.create(apply_fn=model.apply, tx=optimizer, **variables).replace(step=jnp.int32(0))

    def loss_fn(params, batch_stats, images, labels, key):
        variables = {"params": params, "batch_stats": batch_stats}
        logits, new = model.apply(variables, images, True, rngs={"dropout": key}, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), new

    def step(state, images, labels):
        key = jax.random.fold_in(jax.random.key(1), state.step)
        grads, new = jax.grad(loss_fn, has_aux=True)(state.params, state.batch_stats, images, labels, key)
        return state.apply_gradients(grads=grads, **new)

    def predict(state, images):
        return model.apply({"params": state.params, "batch_stats": state.batch_stats}, images, False).argmax(-1)

    if precision != "fp32":
        state, step, predict = jsa.quantize(state, jnp.float16), jsa.scalify(step), jsa.scalify(predict)
    if precision == "fp8":
        loss_fn = jsa.fp8.autocast(loss_fn)

    step = jax.jit(step)
    for batch in np.random.default_rng(0).integers(1400, size=(steps, 64)):
        state = step(state, images[batch], labels[batch])
    return float(np.mean(jax.jit(predict)(state, images[1400:]) == labels[1400:]))


if __name__ == "__main__":
    for precision in ("fp32", "fp16", "fp8"):
        print(f"{precision}: held-out accuracy {train(precision):.3f}")
