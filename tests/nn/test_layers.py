import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import support
from flax import linen
from support import error, unrounded, value

import jax_scalify as jsa
from jax_scalify import nn

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(2, 5, 8)).astype(np.float32)
LAYERS = {
    "Linear": lambda: nn.Linear.init(KEY, 8, 3),
    "Linear without bias": lambda: nn.Linear.init(KEY, 8, 3, use_bias=False),
    "LayerNorm": lambda: nn.LayerNorm.init(8),
    "Conv": lambda: nn.Conv.init(KEY, 8, 4, (3,), strides=2, groups=2),
    "RMSNorm": lambda: nn.RMSNorm.init(8),
    "GatedMLP": lambda: nn.GatedMLP.init(KEY, 8),
    "MLP": lambda: nn.MLP.init(KEY, 8),
    "MultiHeadAttention": lambda: nn.MultiHeadAttention.init(KEY, 8, 2),
    "TransformerBlock": lambda: nn.TransformerBlock.init(KEY, 8, 2, causal=True),
    "Llama's block": lambda: nn.TransformerBlock.init(KEY, 8, 4, num_kv_heads=2, norm="rms", gated=True, dropout=0.1),
}


def drawn(init):
    """The layer that `init` makes, with other weights: biases of 0 and norm weights of 1 would hide being ignored."""
    random = np.random.default_rng(1)
    return jax.tree.map(lambda w: jnp.asarray(np.float32(0.4 * random.normal(size=w.shape))), jax.eval_shape(init))


@jax.jit
def call(layer, *args, **kwargs):
    return layer(*args, **kwargs)


half = jax.jit(support.half)


def dense(layer, x):
    return x @ np.float64(layer.weight) + np.float64(layer.bias)


@jax.jit
def layer_norm(layer, x):
    params = {"scale": layer.weight, "bias": layer.bias}
    return linen.LayerNorm(epsilon=layer.epsilon).apply({"params": params}, x)


@jax.jit
def attention(layer, x, mask=None, context=None):
    pairs = [(layer.query, x)] + [(p, x if context is None else context) for p in (layer.key, layer.value)]
    q, k, v = ((y @ p.weight + p.bias).reshape(*y.shape[:2], -1, 8 // layer.num_heads) for p, y in pairs)
    heads = jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=layer.causal).reshape(x.shape)
    return heads @ layer.output.weight + layer.output.bias


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_linear_is_an_affine_map():
    layer = drawn(lambda: nn.Linear.init(KEY, 8, 3))
    assert_close(call(layer, X), dense(layer, X))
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
    layer = drawn(lambda: nn.LayerNorm.init(8, epsilon=0.1))
    assert_close(call(layer, X), layer_norm(layer, X))
    assert_close(call(layer, np.full(8, 3, np.float32)), layer.bias)


def test_rms_norm_matches_flax():
    layer = drawn(lambda: nn.RMSNorm.init(8, epsilon=0.1))
    assert_close(call(layer, X), linen.RMSNorm(epsilon=0.1).apply({"params": {"scale": layer.weight}}, X))


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm", "MultiHeadAttention"])
def test_plain_fp16_does_not_overflow_inside_a_layer(name):
    layer, x = jsa.tree.astype((drawn(LAYERS[name]), 500 * X), jnp.float16)
    assert call(layer, x).dtype == jnp.float16
    assert error(call(layer, x), call(*jsa.tree.astype((layer, x), jnp.float32))) < 2e-3


@pytest.mark.parametrize(
    ("shape", "kernel", "options"),
    [
        ((7, 4), (3,), {"padding": [[2, 0]], "dilation": 2}),
        ((2, 6, 7, 4), (3, 2), {"strides": (2, 1), "groups": 2}),
        ((2, 3, 6, 7, 4), (3, 3), {"padding": "VALID"}),
        ((1, 4, 4, 4, 4), (2, 2, 2), {"padding": 1}),
    ],
)
def test_convolution_matches_flax(shape, kernel, options):
    layer, x = drawn(lambda: nn.Conv.init(KEY, 4, 6, kernel, **options)), np.resize(X, shape)
    reference = linen.Conv(
        6, kernel, layer.strides, layer.padding, kernel_dilation=layer.dilation, feature_group_count=layer.groups
    )
    want = jax.jit(reference.apply)({"params": {"kernel": layer.weight, "bias": layer.bias}}, x)
    assert_close(call(layer, x), want)


def test_gated_mlp_is_swiglu():
    layer = drawn(lambda: nn.GatedMLP.init(KEY, 8, 6))
    gate = dense(layer.gate, X)
    assert_close(call(layer, X), dense(layer.down, gate / (1 + np.exp(-gate)) * dense(layer.up, X)))


@pytest.mark.parametrize("name", ["relu", "gelu", "silu", "sigmoid", "tanh", "softmax"])
def test_activations_match_jax_on_plain_and_scaled_arrays(name):
    activation, want = getattr(nn, name), getattr(jax.nn, name)(X)
    assert_close(activation(X), want)
    assert error(jax.jit(unrounded(activation))(half(X)), want) < 1e-3


def test_dropout_drops_its_share_and_keeps_the_mean():
    x = jnp.full(4000, 1e9)
    y = np.asarray(nn.Dropout(0.25)(x, key=KEY))
    assert np.mean(y == 0) == pytest.approx(0.25, abs=0.02)
    assert_close(y[y != 0], 1e9 / 0.75)
    assert error(nn.Dropout(0.25)(half(x), key=KEY), y) < 1e-3
    assert nn.Dropout(0.25)(x, key=None) is x
    assert not jax.grad(lambda x: nn.Dropout(1)(x, key=KEY).sum())(x).any()


def test_a_block_drops_out_only_with_a_key():
    block = drawn(lambda: nn.TransformerBlock.init(KEY, 8, 2, causal=True, dropout=1.0))
    assert_close(call(block, X, key=KEY), X)
    assert_close(call(block, X), call(drawn(LAYERS["TransformerBlock"]), X))


def test_mlp_applies_its_activation_between_two_dense_layers():
    layer = drawn(lambda: nn.MLP.init(KEY, 8, 6, activation=jax.nn.relu))
    assert_close(call(layer, X), dense(layer.down, np.maximum(dense(layer.up, X), 0)))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", [None, np.array([[1, 1, 0, 1, 0], [1, 0, 1, 1, 1]], bool)[:, None, None]])
def test_attention_matches_jax(causal, mask):
    layer = drawn(lambda: nn.MultiHeadAttention.init(KEY, 8, 2, causal=causal))
    assert_close(call(layer, X, mask=mask), attention(layer, X, mask))


@pytest.mark.parametrize("num_kv_heads", [1, 2])
def test_grouped_queries_match_jax_with_a_mask_for_each_head_and_a_context(num_kv_heads):
    layer = drawn(lambda: nn.MultiHeadAttention.init(KEY, 8, 4, num_kv_heads=num_kv_heads))
    mask, context = np.arange(60).reshape(1, 4, 5, 3) % 7 > 1, X[::-1, :3]
    assert layer.key.weight.shape == (8, 2 * num_kv_heads)
    assert_close(call(layer, X, mask=mask, context=context), attention(layer, X, mask, context))


@pytest.mark.parametrize(("store", "tolerance"), [(lambda tree: tree, 1e-5), (half, 5e-3)], ids=["plain", "scaled"])
@pytest.mark.sampled(2)
def test_decoding_with_a_cache_matches_one_pass(store, tolerance):
    block = drawn(lambda: nn.TransformerBlock.init(KEY, 8, 4, num_kv_heads=2, causal=True))
    stored, empty = store((block, block.init_cache(6, (2,))))
    cache, outputs = empty, []
    for x in (X[:, :3], X[:, 3:4], X[:, 4:]):
        y, cache = call(stored, x, cache=cache)
        outputs.append(value(y))
    assert jax.tree.structure(cache) == jax.tree.structure(empty)
    assert error(np.concatenate(outputs, 1), call(block, X)) < tolerance
    assert np.isnan(value(call(stored, X[:, :3], cache=cache)[0])).all()
    with pytest.raises(ValueError, match="3 more positions do not fit a cache of 6"):
        jax.eval_shape(lambda x: block(x, cache=cache), X[:, :3])


def test_attention_that_is_not_causal_ignores_the_empty_part_of_a_cache():
    layer = drawn(lambda: nn.MultiHeadAttention.init(KEY, 8, 2))
    assert_close(call(layer, X, cache=layer.init_cache(9, (2,)))[0], attention(layer, X))


def test_a_query_that_sees_no_key_takes_zeros_and_has_finite_gradients():
    layer = drawn(lambda: nn.MultiHeadAttention.init(KEY, 8, 2))
    mask = np.tri(5, k=-1, dtype=bool)
    assert_close(call(layer, X[0], mask=mask)[0], layer.output.bias)
    grads = jax.jit(jax.grad(lambda layer: layer(X, mask=mask).sum()))(layer)
    assert all(np.isfinite(grad).all() for grad in jax.tree.leaves(grads))


def test_block_is_pre_norm_with_two_residuals():
    block = drawn(lambda: nn.TransformerBlock.init(KEY, 8, 2, activation=jnp.tanh))
    mask = np.tri(5, dtype=bool).T
    x = X + attention(block.attention, layer_norm(block.attention_norm, X), mask)
    expected = x + dense(block.mlp.down, np.tanh(dense(block.mlp.up, layer_norm(block.mlp_norm, x))))
    assert_close(call(block, X, mask=mask), expected)


def test_cross_entropy_matches_optax_and_gives_nan_for_a_label_out_of_range():
    labels = np.arange(10).reshape(2, 5) % 8
    expected = optax.softmax_cross_entropy_with_integer_labels(100 * X, labels).mean()
    assert_close(nn.cross_entropy(100 * X, labels), expected)
    assert np.isnan(nn.cross_entropy(X, labels - 1))
    assert np.isnan(nn.cross_entropy(X, labels + 1))


def test_cross_entropy_leaves_out_masked_labels():
    labels = np.array([[1, 2, 3, -100, -100], [4, 5, -100, -100, -100]])
    want = jax.jit(optax.softmax_cross_entropy_with_integer_labels)(X[labels >= 0], labels[labels >= 0]).mean()
    loss, grad = jax.jit(jax.value_and_grad(nn.cross_entropy))(X, labels, mask=labels >= 0)
    assert_close(loss, want)
    assert not np.asarray(grad)[labels < 0].any()
    assert float(jax.jit(nn.cross_entropy)(half(X), labels, mask=labels >= 0)) == pytest.approx(float(want), rel=1e-3)
    assert jax.jit(nn.cross_entropy)(X, labels, mask=False) == 0


def test_every_layer_is_registered():
    others = {"KVCache", "Llama", "apply_updates", "export", "load", "save", "scaled_optimizer", "scalify_keras"}
    found = jsa.extend.contributions("scalify_layers")
    assert all(found[name].value is getattr(nn, name) for name in set(nn.__all__) - others)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.sampled(2)
def test_layers_take_scaled_weights_and_inputs_outside_scalify(name):
    layer = drawn(LAYERS[name])
    y = jax.jit(lambda layer, x: half(layer)(half(x)))(layer, X)
    assert y.data.dtype == jnp.float32
    assert error(y, call(layer, X)) < 5e-3


def test_either_weights_or_inputs_may_be_the_scaled_ones():
    table, norm = nn.Embedding.init(KEY, 9, 8), drawn(lambda: nn.LayerNorm.init(8))
    assert error(norm(half(table)(np.arange(3))), norm(table.weight[:3])) < 2e-3
    narrow = jsa.quantize(norm, jnp.float8_e4m3fn)
    assert error(call(narrow, X), call(jsa.asarray(narrow), X)) < 1e-3


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.sampled(2)
def test_layers_are_pytrees_of_float_arrays_that_pickle(name):
    layer = drawn(LAYERS[name])
    assert {leaf.dtype for leaf in jax.tree.leaves(jax.eval_shape(LAYERS[name]))} == {np.dtype("float32")}
    copy = pickle.loads(pickle.dumps(layer))
    assert jax.tree.structure(copy) == jax.tree.structure(layer)
    assert_close(jax.jit(jax.vmap(lambda layer, x: layer(x), (None, 0)))(copy, X), call(layer, X))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.sampled(3)
def test_layers_give_their_fp32_values_and_gradients_from_fp16_weights(name):
    def value_and_grad(layer):
        y, vjp = jax.vjp(lambda layer: layer(X), layer)
        return y, jnp.concatenate([grad.ravel() for grad in jax.tree.leaves(vjp(jnp.cos(y)))])

    layer = drawn(LAYERS[name])
    actual = jax.jit(lambda layer: jsa.asarray(jsa.scalify(value_and_grad)(half(layer))))(layer)
    for a, e in zip(actual, jax.jit(value_and_grad)(layer), strict=True):
        assert np.linalg.norm(a - e) < 1e-2 * np.linalg.norm(e)


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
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
        (lambda: nn.MultiHeadAttention.init(KEY, 8, 4, num_kv_heads=3), ValueError, "multiple of num_kv_heads"),
        (lambda: (a := LAYERS["MultiHeadAttention"]())(X, cache=a.init_cache(9)), ValueError, r"batch_shape=\(2,\)"),
        (lambda: (a := LAYERS["MultiHeadAttention"]())(X, context=X, cache=a.init_cache(9)), ValueError, "context"),
        (lambda: nn.Conv.init(KEY, 8, 4, 3), TypeError, r"as in \(3, 3\)"),
        (lambda: nn.Conv.init(KEY, 8, 4, (3,), strides=(1, 1)), ValueError, "each of the 1 spatial axes"),
        (lambda: nn.Conv.init(KEY, 8, 4, (3,), padding="full"), ValueError, "padding must be"),
        (lambda: nn.Conv.init(KEY, 8, 4, (3,), groups=3), ValueError, "multiples of groups"),
        (lambda: nn.Conv.init(KEY, 8, 4, (3, 3))(X[0]), ValueError, "2 spatial axes"),
        (lambda: nn.Dropout(1.5), ValueError, "from 0 to 1, got 1.5"),
        (lambda: nn.TransformerBlock.init(KEY, 8, 2, norm="batch"), ValueError, "norm must be"),
        (lambda: nn.cross_entropy(X, np.zeros((2, 1), int)), ValueError, "one integer label for each row"),
        (lambda: nn.cross_entropy(X, X[..., 0]), TypeError, "must be integers"),
    ],
)
def test_bad_arguments_get_clear_errors(mistake, kind, message):
    with pytest.raises(kind, match=message):
        jax.eval_shape(mistake)
