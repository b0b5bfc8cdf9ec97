"""Mixtures of experts: ragged dots in every recipe, and the router."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from support import equations, error, half, normal, value

import jax_scalify as jsa
from jax_scalify.fp8 import Recipe, autocast, explain, with_history

SIZES = jnp.array([21, 0, 40, 30])  # five rows are padding
ENDS = [0, 21, 21, 61, 91]
X, W, G = normal(0, 96, 32), normal(1, 4, 32, 48), normal(2, 96, 48)


def tolerance(recipe):
    return 0.25 if "fp4" in recipe else 0.09


def both_passes(x, w, g, recipe, inside=False):
    def product(x, w):
        return lax.ragged_dot(x, w, SIZES)

    def passes(product, x, w):
        y, pull = jax.vjp(product, x, w)
        return y, *pull(g)

    def run(x, w):
        return autocast(passes, recipe)(product, x, w) if inside else passes(autocast(product, recipe), x, w)

    return jax.jit(lambda x, w: with_history(run)(None, x, w)[0] if recipe == "delayed" else run(x, w))(x, w)


@pytest.mark.sampled(7)
@pytest.mark.parametrize("form", ["plain", "scaled", "grad inside"])
@pytest.mark.parametrize("recipe", Recipe.names())
def test_each_expert_has_its_own_scale(recipe, form):
    rows = np.float32(np.repeat([1e6, 1, 1e-6, np.nan], [21, 40, 30, 5]))[:, None]
    x, w, g = X * rows, W * np.float32([1e-5, 1, 1e5, 1e-3])[:, None, None], G * rows
    given = half(w, block_shape=(1, -1, -1)) if form == "scaled" else w
    if form == "scaled":
        y, dx, dw = jsa.scalify(lambda w: both_passes(x, w, g, recipe))(given)
    else:
        y, dx, dw = both_passes(x, w, g, recipe, form == "grad inside")
    (y, dx, dw), (x, w, g) = map(value, (y, dx, dw)), map(value, (x, w, g))
    for expert in (0, 2, 3):
        own = slice(ENDS[expert], ENDS[expert + 1])
        wanted = x[own] @ w[expert], g[own] @ w[expert].T, x[own].T @ g[own]
        for got, want in zip((y[own], dx[own], dw[expert]), wanted, strict=True):
            assert 0.005 < error(got, want) < tolerance(recipe)
    assert not dw[1].any() and not y[91:].any() and not dx[91:].any()


def test_the_products_and_residuals_are_fp8():
    converted = autocast(lambda x, w: lax.ragged_dot(x, w, SIZES))
    saved = jax.tree.leaves(jax.eval_shape(lambda x, w: jax.vjp(converted, x, w)[1], X, W))
    assert {x.dtype.name for x in saved if x.size > 100} == {"float8_e4m3fn"}
    found = equations(lambda x, w: jax.vjp(converted, x, w)[1](G), X, W)
    products = [eqn for eqn in found if eqn.primitive.name == "ragged_dot_general"]
    assert [[x.aval.dtype.itemsize for x in eqn.invars[:2]] for eqn in products] == [[1, 1]] * 3


BATCHED = jnp.array([[10, 0, 22], [3, 17, 9]])
MODES = {
    "transposed weights": ((32, 24), (16, 3, 24), BATCHED[0], (([1], [2]), ([], [])), 0, [1]),
    "rows last": ((24, 32), (3, 24, 16), BATCHED[0], (([0], [1]), ([], [])), 1, [0]),
    "a batch": ((2, 32, 24), (3, 2, 24, 16), BATCHED, (([2], [2]), ([0], [1])), 1, [0]),
    "leading rows": ((2, 32, 24), (3, 24, 16), BATCHED, (([2], [1]), ([], [])), 1, [0]),
    "two summed axes": ((32, 4, 6), (3, 6, 4, 16), BATCHED[1], (([1, 2], [2, 1]), ([], [])), 0, [0]),
    "a ragged sum": ((24, 32), (32, 16), BATCHED[1], (([1], [0]), ([], [])), 1, []),
    "a batch of ragged sums": ((2, 24, 32), (2, 32, 16), BATCHED, (([2], [1]), ([0], [0])), 2, []),
    "a ragged batch": ((32, 8, 24), (32, 24, 16), BATCHED[1], (([2], [1]), ([0], [0])), 0, []),
}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("recipe", ["current", "nvfp4_training"])
@pytest.mark.parametrize("mode", MODES)
def test_every_mode(mode, recipe):
    lhs, rhs, sizes, dimensions, ragged, grouped = MODES[mode]
    numbers = lax.RaggedDotDimensionNumbers(dimensions, [ragged], grouped)
    a, b = normal(0, *lhs), normal(1, *rhs)

    def product(a, b):
        return lax.ragged_dot_general(a, b, sizes, numbers)

    want = product(a, b)
    g = normal(2, *want.shape)
    y, (da, db) = jax.jit(lambda a, b: (lambda y, pull: (y, pull(g)))(*jax.vjp(autocast(product, recipe), a, b)))(a, b)
    assert 0.005 < error(y, want) < tolerance(recipe)
    # JAX cannot transpose every mode. A gradient's inner product with a direction is the change along it.
    for got, change in ((da, lambda t: product(t, b)), (db, lambda t: product(a, t))):
        assert float(jnp.vdot(change(got), g) / jnp.vdot(got, got)) == pytest.approx(1, abs=0.06)


def mixture(params, x, dense=False):
    scores, chosen = lax.top_k(jax.nn.softmax(x @ params["gate"]), 2)
    if dense:
        weights = (jax.nn.one_hot(chosen, 4) * scores[..., None]).sum(1)
        return (jnp.einsum("td,edf->tef", x, params["experts"]) * weights[..., None]).sum(1)
    order = jnp.argsort(chosen.ravel())
    y = lax.ragged_dot(x[order // 2], params["experts"], jnp.bincount(chosen.ravel(), length=4))
    return (y[jnp.argsort(order)].reshape(len(x), 2, -1) * scores[..., None]).sum(1)


PARAMS = {"gate": normal(3, 32, 4), "experts": W}


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.sampled(2)
def test_the_router_stays_wide(dense):
    def loss(params):
        return jnp.sum(mixture(params, X, dense) ** 2)

    gate, experts = explain(loss)(PARAMS)
    assert (gate.paths, gate.skipped) == (("gate",), "the router of a mixture of experts")
    assert experts.converted and experts.primitive == ("dot_general" if dense else "ragged_dot_general")
    assert [op.converted for op in explain(jax.grad(loss))(PARAMS)] == [False, True, True, False]
    assert all(op.converted for op in explain(loss, Recipe(router=True))(PARAMS))
    assert 0.005 < error(jax.jit(jax.grad(autocast(loss)))(PARAMS)["experts"], jax.grad(loss)(PARAMS)["experts"]) < 0.1


def test_a_classifier_is_no_router():
    def metrics(params, x):
        logits = jnp.tanh(x @ params["experts"][0]) @ params["experts"][1].T
        return jnp.mean(logits * (logits.argmax(-1) == 3)[:, None])

    assert all(op.converted for op in explain(metrics)(PARAMS, X))


def test_explain_lists_kernels_that_multiply():
    def scaled(a, b):
        scale = jnp.ones((1, 32, 1), jnp.float8_e8m0fnu)
        return jax.nn.scaled_matmul(a, b, scale, scale)

    (found,) = explain(scaled)(*[jnp.ones((1, 32, 32), jnp.float8_e4m3fn)] * 2)
    assert found.skipped == "already in FP8"


@pytest.mark.parametrize("recipe", ["current", pytest.param("nvfp4_training", marks=pytest.mark.slow)])
def test_under_vmap_and_shard_map(recipe):
    x, w, sizes = jnp.stack([X, 1e-8 * X]), jnp.stack([W, W[::-1]]), jnp.stack([SIZES, SIZES[::-1]])
    mesh = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))

    def gradients(product):
        return jax.jit(jax.grad(lambda x, w: jnp.sum(product(x, w, sizes) * G), (0, 1)))(x, w)

    def on_shards(product):
        return jax.shard_map(
            lambda *xs: product(*(x[0] for x in xs))[None], mesh=mesh, in_specs=P("x"), out_specs=P("x")
        )

    want, narrow = gradients(on_shards(lax.ragged_dot)), autocast(lax.ragged_dot, recipe)
    for product in (jax.vmap(narrow), on_shards(narrow)):
        assert 0.005 < error([list(each) for each in gradients(product)], list(map(list, want))) < tolerance(recipe)


def test_each_expert_has_its_own_history():
    w = W * np.float32([1e-5, 1, 1e5, 1e-3])[:, None, None]
    loss = autocast(lambda params, sizes: jnp.sum(lax.ragged_dot(X, params["w"], sizes) * G), "delayed")
    step = jax.jit(with_history(jax.grad(loss)))
    first, history = step(None, {"w": w}, SIZES)
    second, history = step(history, {"w": w}, SIZES)
    np.testing.assert_array_equal(history.amax["w:weight"][:4, 1], abs(w).max((1, 2)))
    assert error(second, first) < 0.01
    # An expert that is sent its first rows borrows the others' magnitude.
    sizes = jnp.array([21, 30, 0, 30])
    assert error(step(history, {"w": w}, sizes)[0]["w"][1], X[21:51].T @ G[21:51]) < 0.09


@pytest.mark.sampled(4)
@pytest.mark.parametrize("recipe", ["token", "delayed", "propagated", "mxfp8"])
def test_fusing_changes_no_rounding(recipe, each_rounding):
    def step(fuse):
        loss = autocast(lambda params: jnp.vdot(lax.ragged_dot(X, params["w"], SIZES), G), recipe, fuse=fuse)
        return jax.jit(lambda params: with_history(jax.value_and_grad(loss))(None, params))

    lowered = [step(fuse).lower({"w": W}) for fuse in (True, False)]
    assert ["4x96x" in each.as_text() for each in lowered] == [False, True]  # a copy of the rows for each expert
    (fused, history), (plain, plain_history) = (each.compile()({"w": W}) for each in lowered)
    assert error(fused, plain) < 1e-4
    assert history.names == plain_history.names
    np.testing.assert_array_equal(history.bits, plain_history.bits)


def test_explain_says_what_is_fused():
    def layer(params):
        return lax.ragged_dot(X, params["many"], SIZES) + lax.ragged_dot(X, params["one"], SIZES[:1])

    params = {"many": W, "one": W[:1]}
    for fun in (layer, jsa.ops.fuse(layer)):
        many, one = explain(fun, Recipe(exclude="many"))(params)
        assert (many.primitive, many.paths, many.converted, many.fused) == (
            "ragged_dot_general",
            ("many",),
            False,
            True,
        )
        assert (one.converted, one.fused, one.fusion) == (True, False, "it has only one expert")
    assert [op.fusion for op in explain(layer, fuse=False)(params)] == [None, None]


def test_a_report_sees_fused_experts_as_it_sees_others():
    def rows(fuse):
        layer = autocast(lambda params: lax.ragged_dot(X, params["w"], SIZES), fuse=fuse)
        return str(jsa.ops.report(layer)({"w": W}))

    assert rows(True) == rows(False)
