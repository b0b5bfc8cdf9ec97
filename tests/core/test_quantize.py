import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import error, half, normal, value

import jax_scalify as jsa


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float16", 2**-11), ("bfloat16", 2**-8), ("float8_e4m3fn", 2**-4), ("float8_e5m2", 2**-3)]
)
@pytest.mark.parametrize("exponent", [-110, -30, 0, 30, 124])
def test_any_magnitude_keeps_its_precision(dtype, tolerance, exponent):
    x = normal(0, 64, scale=2.0**exponent)
    q = jsa.quantize(x, dtype)
    assert (q.dtype, q.data.dtype) == (jnp.float32, dtype)
    assert np.frexp(q.scale)[0] == 0.5
    assert error(q, x) < tolerance


def test_other_leaves_are_left_alone():
    others = [jnp.arange(3), jax.random.key(0), 0.5, "name", True]
    quantized = half({"w": jnp.ones(2), "others": others, "none": None})
    assert all(a is b for a, b in zip(quantized["others"], others, strict=True))
    assert isinstance(quantized["w"], jsa.ScaledArray)


def test_inf_and_nan_decide_no_scale():
    x = jnp.array([1e-9, -2e-9, jnp.inf, -jnp.inf, jnp.nan])
    np.testing.assert_allclose(value(half(x)), x, rtol=1e-3)


@pytest.mark.parametrize("shape", [(3,), (0,), (), (2, 0)])
def test_zeros_and_empty_arrays_get_a_valid_scale(shape):
    q = half(jnp.zeros(shape))
    assert 0 < q.scale < np.inf
    np.testing.assert_array_equal(np.asarray(q), np.zeros(shape))


def test_a_last_block_may_be_partial():
    x = jnp.concatenate([jnp.ones(32), jnp.array([1e-20])])
    q = half(x, block_shape=(32,))
    assert (q.shape, q.scale.shape) == ((33,), (2,))
    np.testing.assert_allclose(np.asarray(q), x, rtol=1e-3)


def test_blocks_apply_to_the_last_axes_of_each_leaf():
    leaves = half([jnp.ones((2, 3, 4)), jnp.ones((3, 4)), jnp.ones(4), jnp.ones(())], block_shape=(1, -1))
    assert [x.scale.shape for x in leaves] == [(2, 3, 1), (3, 1), (1,), ()]


@pytest.mark.parametrize("block_shape", [(0, 1), (-2, 1), (1,), 4, (1.5, 1)], ids=str)
def test_a_bad_block_shape_is_refused(block_shape):
    with pytest.raises((TypeError, ValueError), match="block_shape"):
        half(jnp.ones((4, 4)), block_shape=block_shape)


def test_an_unknown_format_is_refused():
    with pytest.raises(ValueError, match=r"Unknown format 'fp7'.*known formats"):
        jsa.quantize(jnp.ones(2), "fp7")


def test_a_scaled_array_is_stored_anew():
    x = jsa.scaled_array([1, 2], 2.0**30, jnp.float16)
    np.testing.assert_array_equal(value(jsa.quantize(x, jnp.float8_e4m3fn)), value(x))


def test_quantize_inside_scalify_is_returned_as_it_was_made():
    x = half(normal(0, 8, 8))
    inside = jsa.scalify(lambda tree: jsa.quantize(tree, jnp.float8_e4m3fn, block_shape=(1, -1)))([x])[0]
    outside = jsa.quantize(x, jnp.float8_e4m3fn, block_shape=(1, -1))
    assert jax.tree.structure(inside) == jax.tree.structure(outside)
    np.testing.assert_array_equal(value(inside), value(outside))


def test_e8m0_codes_0_and_255():
    scales = jnp.array([0, 255], jnp.uint8).view(jnp.float8_e8m0fnu)
    x = jsa.internal.assemble(jnp.full(2, 4.0, jnp.float16), scales, jnp.float32, (1,))
    np.testing.assert_array_equal(np.asarray(x), [4 * 2.0**-127, np.nan])


def test_tree_functions_keep_scaled_arrays_whole():
    tree = {"w": jsa.scaled_array([1.0], 2.0), "n": jnp.arange(2), "x": jnp.ones(1)}
    leaves, structure = jsa.tree.flatten(tree)
    assert len(leaves) == len(jsa.tree.leaves(tree)) == 3
    assert structure == jsa.tree.structure(jsa.tree.unflatten(structure, leaves))
    assert value(jsa.tree.map(lambda x: x * 2, tree)["w"]) == 4
    dtypes = [x.dtype for x in jsa.tree.leaves(jsa.tree.astype(tree, jnp.float16, floating_only=True))]
    assert dtypes == [jnp.int32, jnp.float16, jnp.float16]
    assert jsa.tree.astype(tree, jnp.float16)["n"].dtype == jnp.float16
    assert [x.dtype for x in jax.tree.leaves(jsa.asarray(tree, jnp.bfloat16))] == ["i4", "bfloat16", "bfloat16"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn"])
def test_the_ends_of_float32_stay_finite(dtype):
    x = jnp.array([-1, 0, 1]) * jnp.finfo(jnp.float32).max
    np.testing.assert_allclose(jsa.quantize(x, dtype).to_array(), x, rtol=float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("shape", [(), (3, 5)])
@pytest.mark.sampled(2)
def test_many_small_results_are_stored_as_each_would_be_alone(shape):
    state = jsa.quantize([normal(i, *shape) * 2.0 ** (i - 60) for i in range(70)], jnp.float16)
    state[3:5] = jsa.quantize([jnp.zeros(shape), jnp.full(shape, jnp.inf)], jnp.float16)
    # Each result has its own noise, so the factor is one that leaves nothing to round.
    step = jax.jit(jsa.scalify(lambda leaves: [4 * x for x in leaves]))
    together, alone = step(state), [step([x])[0] for x in state]
    assert jax.tree.structure(together) == jax.tree.structure(state)
    jax.tree.map(np.testing.assert_array_equal, together, alone)
    tripled = jax.jit(jsa.scalify(lambda leaves: [3 * x for x in leaves]))(state)
    for new, old in zip(tripled, state, strict=True):
        np.testing.assert_allclose(new.to_array(), 3 * old.to_array(), rtol=2.0**-10)


@pytest.mark.parametrize(
    ("options", "stored"),
    [
        ({"include": "layers", "exclude": "norm"}, ["layers/0/mlp/up", "layers/0/mlp_norm"]),
        ({"exclude": ["*norm", "layers.*.mlp"]}, ["embedding"]),
        ({"include": lambda path, x: x.ndim == 2 and path != "embedding"}, ["layers/0/mlp/up"]),
    ],
)
def test_paths_choose_the_arrays(options, stored):
    layer = {"norm": {"gain": jnp.ones(2)}, "mlp_norm": jnp.ones(2), "mlp": {"up": jnp.ones((2, 2))}}
    tree = jsa.quantize({"embedding": jnp.ones((4, 2)), "layers": [layer]}, jnp.float16, **options)
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, jsa.ScaledArray))
    paths = [jax.tree_util.keystr(p, simple=True, separator="/") for p, x in leaves if isinstance(x, jsa.ScaledArray)]
    assert paths == stored


def test_a_selector_that_cannot_work_is_named():
    tree = {"layers": jnp.ones(2)}
    with pytest.warns(UserWarning, match="include='layer' matches no array.*'layers'"):
        assert jsa.quantize(tree, jnp.float16, include="layer")["layers"] is tree["layers"]
    with pytest.raises(ValueError, match="split the stack"):
        jsa.quantize(tree, jnp.float16, exclude="layers@-1")
    with pytest.raises(TypeError, match="exclude takes paths"):
        jsa.quantize(tree, jnp.float16, exclude=3)


def test_an_object_without_arrays_is_refused_and_an_empty_or_integer_tree_is_not():
    class Model:
        w = jnp.ones(4)

    for tree in (Model(), {"model": Model()}, [1.0, 2.0]):
        with pytest.raises(TypeError, match=r"found no array.*pytree"):
            jsa.quantize(tree, jnp.float16)
    for tree in ((), None, {"count": np.zeros((), np.int32), "step": 0}):
        assert jsa.quantize(tree, jnp.float16) == tree
