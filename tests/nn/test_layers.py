import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import jax_scalify as jsa
from jax_scalify import nn

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(2, 5, 8)).astype(np.float32)
LAYERS = {
    "Linear": lambda: nn.Linear.init(KEY, 8, 3),
    "Linear without bias": lambda: nn.Linear.init(KEY, 8, 3, use_bias=False),
    "LayerNorm": lambda: nn.LayerNorm.init(8),
    "MLP": lambda: nn.MLP.init(KEY, 8),
    "MultiHeadAttention": lambda: nn.MultiHeadAttention.init(KEY, 8, 2),
    "TransformerBlock": lambda: nn.TransformerBlock.init(KEY, 8, 2, causal=True),
}


def perturbed(layer):
    """Fresh biases are 0 and norm weights 1, which would hide a layer that ignores them."""
    random = np.random.default_rng(1)
    return jax.tree.map(lambda w: w + 0.3 * random.normal(size=w.shape).astype(np.float32), layer)


def dense(layer, x):
    return x @ np.float64(layer.weight) + np.float64(layer.bias)


def layer_norm(layer, x):
    params = {"scale": layer.weight, "bias": layer.bias}
    return linen.LayerNorm(epsilon=layer.epsilon).apply({"params": params}, x)


def attention(layer, x, mask=None):
    q, k, v = (jnp.float32(dense(p, x).reshape(2, 5, 2, 4)) for p in (layer.query, layer.key, layer.value))
    return dense(
        layer.output, jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=layer.causal).reshape(x.shape)
    )


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_linear_is_an_affine_map():
    layer = perturbed(nn.Linear.init(KEY, 8, 3))
    assert_close(layer(X), dense(layer, X))
    assert_close(nn.Linear(layer.weight)(X[0, 0]), X[0, 0] @ np.float64(layer.weight))


def test_linear_keeps_the_variance_of_its_input():
    x = jax.random.normal(jax.random.key(1), (64, 512))
    assert nn.Linear.init(KEY, 512, 64)(x).std() == pytest.approx(1, abs=0.05)


def test_embedding_looks_up_rows_and_gives_nan_outside_the_table():
    layer = nn.Embedding.init(KEY, 300, 4)
    ids = np.array([[0, 255], [7, 7]], np.uint8)
    np.testing.assert_array_equal(layer(ids), np.asarray(layer.weight)[ids])
    assert np.isnan(layer(np.array([-1, 300]))).all()


def test_layer_norm_matches_flax():
    layer = perturbed(nn.LayerNorm.init(8, epsilon=0.1))
    assert_close(layer(X), layer_norm(layer, X))
    assert_close(layer(np.full(8, 3, np.float32)), layer.bias)


def test_mlp_applies_its_activation_between_two_dense_layers():
    layer = perturbed(nn.MLP.init(KEY, 8, 6, activation=jax.nn.relu))
    assert_close(layer(X), dense(layer.down, np.maximum(dense(layer.up, X), 0)))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", [None, np.array([[1, 1, 0, 1, 0], [1, 0, 1, 1, 1]], bool)[:, None, None]])
def test_attention_matches_jax(causal, mask):
    layer = perturbed(nn.MultiHeadAttention.init(KEY, 8, 2, causal=causal))
    assert_close(layer(X, mask=mask), attention(layer, X, mask))


def test_a_query_that_sees_no_key_takes_zeros_and_has_finite_gradients():
    layer = perturbed(nn.MultiHeadAttention.init(KEY, 8, 2))
    mask = np.tri(5, k=-1, dtype=bool)
    assert_close(layer(X[0], mask=mask)[0], layer.output.bias)
    grads = jax.jit(jax.grad(lambda layer: layer(X, mask=mask).sum()))(layer)
    assert all(np.isfinite(grad).all() for grad in jax.tree.leaves(grads))


def test_block_is_pre_norm_with_two_residuals():
    block = perturbed(nn.TransformerBlock.init(KEY, 8, 2, activation=jnp.tanh))
    mask = np.tri(5, dtype=bool).T
    x = X + attention(block.attention, layer_norm(block.attention_norm, X), mask)
    expected = x + dense(block.mlp.down, np.tanh(dense(block.mlp.up, layer_norm(block.mlp_norm, x))))
    assert_close(block(X, mask=mask), expected)


def test_cross_entropy_matches_optax_and_gives_nan_for_a_label_out_of_range():
    labels = np.arange(10).reshape(2, 5) % 8
    expected = optax.softmax_cross_entropy_with_integer_labels(100 * X, labels).mean()
    assert_close(nn.cross_entropy(100 * X, labels), expected)
    assert np.isnan(nn.cross_entropy(X, labels - 1))
    assert np.isnan(nn.cross_entropy(X, labels + 1))


@pytest.mark.parametrize("name", LAYERS)
def test_layers_are_pytrees_of_float_arrays_that_pickle(name):
    layer = LAYERS[name]()
    assert {leaf.dtype for leaf in jax.tree.leaves(layer)} == {np.dtype("float32")}
    copy = pickle.loads(pickle.dumps(layer))
    assert jax.tree.structure(copy) == jax.tree.structure(layer)
    assert_close(jax.jit(jax.vmap(lambda layer, x: layer(x), (None, 0)))(copy, X), layer(X))


@pytest.mark.parametrize("name", LAYERS)
def test_layers_give_their_fp32_values_and_gradients_from_fp16_weights(name):
    def value_and_grad(layer):
        y, vjp = jax.vjp(lambda layer: layer(X), layer)
        return y, jnp.concatenate([grad.ravel() for grad in jax.tree.leaves(vjp(jnp.cos(y)))])

    layer = perturbed(LAYERS[name]())
    actual = jsa.asarray(jax.jit(jsa.scalify(value_and_grad))(jsa.quantize(layer, jnp.float16)))
    for a, e in zip(actual, jax.jit(value_and_grad)(layer), strict=True):
        assert np.linalg.norm(a - e) < 1e-2 * np.linalg.norm(e)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.Linear.init(KEY, 0, 3), ValueError, "in_features must be at least 1, got 0"),
        (lambda: nn.Embedding.init(KEY, 4, 2.5), TypeError, "features must be an integer, got 2.5"),
        (lambda: nn.LayerNorm.init(8, epsilon=-1), ValueError, "epsilon"),
        (lambda: nn.MLP.init(KEY, 8, activation="relu"), TypeError, "activation must be a function"),
        (lambda: nn.MultiHeadAttention.init(KEY, 8, 3), ValueError, "multiple of num_heads"),
        (lambda: nn.Linear.init(KEY, 5, 3)(X), ValueError, r"\(\.\.\., 5\), got \(2, 5, 8\)"),
        (lambda: nn.LayerNorm.init(8)(X[..., :1]), ValueError, r"\(\.\.\., 8\), got \(2, 5, 1\)"),
        (lambda: nn.Embedding.init(KEY, 4, 2)(X), TypeError, "must be integers"),
        (lambda: nn.MultiHeadAttention.init(KEY, 8, 2)(X[0, 0]), ValueError, "length, features"),
        (lambda: nn.MultiHeadAttention.init(KEY, 8, 2)(X, mask=np.tri(5)), TypeError, "mask must be boolean"),
        (lambda: nn.MultiHeadAttention.init(KEY, 8, 2)(X, mask=np.tri(4, dtype=bool)), ValueError, "broadcast"),
        (lambda: nn.cross_entropy(X, np.zeros((2, 1), int)), ValueError, "one integer label for each row"),
        (lambda: nn.cross_entropy(X, X[..., 0]), TypeError, "must be integers"),
    ],
)
def test_bad_arguments_get_clear_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
