"""Under the default recipe, one example cannot wipe out another."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import error, half, normal

import jax_scalify as jsa
from jax_scalify.fp8 import Recipe, autocast

SIZES = jnp.array([10, 0, 12])
# The function, and the shapes of its data and its weight. The examples lie along the first axis.
LAYERS = {
    "matmul": (jnp.matmul, (24, 32), (32, 16)),
    "weights on the left": (lambda x, w: (w @ x.T).T, (24, 32), (16, 32)),
    "dot_general": (lambda x, w: jsa.fp8.dot_general(x, w, (((1,), (0,)), ((), ()))), (24, 32), (32, 16)),
    "heads": (lambda x, w: jnp.einsum("bthd,hdf->btf", x, w), (24, 3, 4, 8), (4, 8, 16)),
    "an ensemble": (lambda x, w: jnp.einsum("bed,edf->bef", x, w), (24, 3, 32), (3, 32, 16)),
    "one at a time": (jax.vmap(lambda x, w: w @ x, (0, None)), (24, 32), (16, 32)),
    "a scan": (lambda x, w: lax.map(lambda w: x @ w, w).sum(0), (24, 32), (2, 32, 16)),
    "convolution": (lambda x, w: lax.conv(x, w, (1,), "SAME"), (24, 8, 10), (16, 8, 3)),
    "experts": (lambda x, w: lax.ragged_dot(x, w, SIZES), (24, 32), (3, 32, 16)),
}
FORMS = {
    "grad outside": lambda passes, layer: passes(autocast(layer)),
    "grad inside": lambda passes, layer: autocast(passes(layer)),
    "scalify": lambda passes, layer: lambda x, w, g: jsa.scalify(passes(autocast(layer)))(x, half(w), g),
}


def both_passes(layer):
    def run(x, w, g):
        y, pull = jax.vjp(layer, x, w)
        return y, *pull(g)

    return run


@pytest.mark.sampled(7)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", LAYERS)
def test_each_example_is_right_and_counts_in_the_weights_gradient(name, form):
    layer, data, weight = LAYERS[name]
    x, w = normal(0, *data), normal(1, *weight)
    g = normal(2, *jax.eval_shape(layer, x, w).shape)
    # As behind a normalisation, a large example has a small gradient, and all count alike.
    sizes = np.float32([1e12, 1, 1e-12] * 8)
    x, g = (x.T * sizes).T, (g.T / sizes).T
    got = jax.tree.map(np.float64, jsa.asarray(jax.jit(FORMS[form](both_passes, layer))(x, w, g)))
    want = jax.tree.map(np.float64, both_passes(jnp.matmul if name == "dot_general" else layer)(x, w, g))
    for first in range(3):
        assert 1e-3 < error([got[0][first::3], got[1][first::3]], [want[0][first::3], want[1][first::3]]) < 0.1
    assert error(got[2], want[2]) < 0.1


def test_a_huge_row_without_a_gradient_costs_the_weights_gradient_nothing():
    x, w, g = normal(0, 24, 32), normal(1, 32, 16), normal(2, 24, 16, scale=1e-9)
    x, g = x.at[0].set(1e36), g.at[0].set(0)
    assert error(jax.jit(both_passes(autocast(jnp.matmul)))(x, w, g)[2], x.T @ g) < 0.1


def test_saved_recipes_keep_their_meaning():
    current = Recipe.named("current")
    assert Recipe() == Recipe.named("token") != current == Recipe(granularity="tensor")
    assert Recipe.from_json("{}") == current and current.to_json() == "{}"
    assert Recipe.from_json(Recipe(margin=2).to_json()) == pickle.loads(pickle.dumps(Recipe(margin=2))) != current
    assert Recipe(scaling="delayed") == Recipe.named("delayed")
    older = Recipe()
    del vars(older)["granularity"], vars(older)["unseen"]
    assert pickle.loads(pickle.dumps(older)) == current


def test_the_cpus_forms_round_as_the_general_ones():
    # Rows of every magnitude, zeros, and a peak just above a power of two times E4M3's largest number.
    x = np.array(normal(0, 2, 96, 256)) * np.float32(10.0) ** np.linspace(-25, 25, 96, dtype=np.float32)[:, None]
    x[0, 1], x[0, 2], x[0, 2, 0] = 0, 2.0**-9, 449
    w, g = normal(1, 256, 74), normal(2, 2, 96, 74)

    def passes(x, g):
        y, pull = jax.vjp(lambda x, params: autocast(lambda x, params: (2 * x) @ params["w"])(x, params), x, {"w": w})
        dx, gradients = pull(g)
        return y, dx, gradients["w"]

    general = jax.jit(jax.vmap(passes))(x[None], g[None])  # `vmap` gets no tuned form
    assert "inlineable" in jax.jit(passes).lower(x, g).as_text()
    for got, (want,) in zip(jax.jit(passes)(x, g), map(np.asarray, general), strict=True):
        assert (abs(got - want) <= 1e-5 * abs(want).max(-1, keepdims=True)).all()
