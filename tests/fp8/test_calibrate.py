"""`calibrate` gives a recipe with static scales."""

import pickle
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import error, normal, unrounded

import jax_scalify as jsa
from jax_scalify.fp8 import Recipe, autocast, calibrate

pytestmark = pytest.mark.brisk

# Each layer's input is 2^10 times the one before, which no shared scale could hold.
STACK = {"layers": {"w": normal(0, 3, 32, 32, scale=2.0**10 / 32**0.5)}}
X = normal(1, 64, 32)


def scanned(params, x):
    return lax.scan(lambda x, layer: (x @ layer["w"], None), x, params["layers"])[0]


def unrolled(params, x):
    for i in range(3):
        x = x @ params["layers"]["w"][i]
    return x


def peaks_of(x):
    inputs = [x, x @ STACK["layers"]["w"][0], x @ STACK["layers"]["w"][0] @ STACK["layers"]["w"][1]]
    return np.array([np.abs(each).max() for each in inputs])


@pytest.fixture(scope="module")
def recipe():
    return calibrate(scanned, STACK, [X])


@pytest.mark.parametrize("forward", [scanned, unrolled])
def test_each_layer_of_a_stack_has_its_own_scale(forward):
    batches = [X[:10], np.asarray(X[10:])]
    found = calibrate(forward, STACK, iter(batches))
    np.testing.assert_allclose(dict(found.peaks)["layers/w"], peaks_of(X), rtol=1e-5)
    assert 0.01 < error(jax.jit(autocast(forward, found))(STACK, X), forward(STACK, X)) < 0.08


@pytest.mark.parametrize("blocks", [None, (1, -1, -1), (1, -1, 1)])
@pytest.mark.sampled(2)
def test_no_measurement_is_left(recipe, blocks):
    stored = jsa.quantize(STACK, "e4m3", block_shape=blocks)
    recipe = replace(recipe, weight_block=(1, -1)) if blocks == (1, -1, 1) else recipe

    def reductions(recipe):
        lowered = jax.jit(unrounded(autocast(scanned, recipe))).trace(stored, X).lower(lowering_platforms=("cuda",))
        return lowered.as_text().count("stablehlo.reduce(")

    assert reductions(recipe) == 0 < reductions("current")
    assert error(unrounded(autocast(scanned, recipe))(stored, X), scanned(jsa.asarray(stored), X)) < 0.06


def test_a_row_does_not_depend_on_its_batch_and_larger_inputs_saturate(recipe):
    serve, wild = jax.jit(autocast(scanned, recipe)), X.at[1:].multiply(2.0**20)
    np.testing.assert_array_equal(serve(STACK, wild)[0], serve(STACK, X)[0])
    assert np.isfinite(serve(STACK, wild)).all()
    roomy = autocast(scanned, replace(recipe, margin=4))
    assert (
        error(roomy(STACK, 16 * X), scanned(STACK, 16 * X)) < 0.08 < error(serve(STACK, 16 * X), roomy(STACK, 16 * X))
    )


def test_it_is_saved_as_json_or_pickled(recipe):
    text = recipe.to_json()
    copies = [Recipe.from_json(text.replace("\n", "\r\n").encode(name)) for name in ("utf-8", "utf-8-sig", "utf-16")]
    assert {*copies, Recipe.from_json(text), pickle.loads(pickle.dumps(recipe))} == {recipe}
    assert all(Recipe.from_json(each.to_json()) == each for each in map(Recipe.named, Recipe.names()))


@pytest.mark.slow
def test_gradients_pass(recipe):
    def gradients(forward):
        return jax.jit(jax.grad(lambda params: jnp.square(forward(params, X) * 2.0**-30).sum()))(STACK)

    assert error(gradients(autocast(scanned, recipe)), gradients(scanned)) < 0.15


@pytest.mark.slow
def test_each_expert_has_its_own_scale():
    def mixture(params, x):
        return lax.ragged_dot(x, params["experts"], jnp.array([40, 0, 24]))

    params, x = {"experts": normal(2, 3, 32, 16)}, X.at[40:].multiply(2.0**-20)
    found = calibrate(mixture, params, [x])
    np.testing.assert_allclose(dict(found.peaks)["experts"], [abs(x).max(), abs(x).max(), abs(x[40:]).max()])
    stored = jsa.quantize(params, "e4m3", block_shape=(1, -1, -1))
    for y in (autocast(mixture, found)(params, x), unrounded(autocast(mixture, found))(stored, x)):
        assert error(y[40:], mixture(params, x)[40:]) < 0.06


@pytest.mark.slow
def test_layers_that_the_recipe_excludes_stay_wide():
    found = calibrate(scanned, STACK, [X], Recipe(exclude="@0"))
    np.testing.assert_allclose(dict(found.peaks)["layers/w"], peaks_of(X) * [0, 1, 1], rtol=1e-5)
    assert error(autocast(scanned, found)(STACK, X), scanned(STACK, X)) < 0.065
    with pytest.raises(ValueError, match="lacks some of its layers"):
        autocast(scanned, replace(found, exclude=()))(STACK, X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: autocast(lambda p, x: x @ p["other"], r)({"other": X.T}, X), "other .* was not calibrated"),
        (lambda r: calibrate(scanned, STACK, []), "batches is empty"),
        (lambda r: calibrate(scanned, STACK, [X * np.inf]), "NaN or an infinity on batch 0"),
        (lambda r: calibrate(lambda p, x: x, STACK, [X]), "reached no product"),
        (lambda r: calibrate(scanned, STACK, [X], "mxfp8"), "one scale to an FP8 activation"),
        (lambda r: Recipe(scaling="static"), "needs peaks"),
        (lambda r: replace(r, include=lambda operation: True).to_json(), "JSON cannot hold"),
        (lambda r: Recipe.from_json("recipe.json"), "not JSON"),
        (lambda r: Recipe.from_json('{"speed": 1}'), "no field 'speed'"),
    ],
)
def test_bad_input(recipe, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(recipe)
