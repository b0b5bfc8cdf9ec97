"""Which rounding hurts: effects on the results, by weight and layer."""

import gc

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import error, half, normal

import jax_scalify as jsa
from jax_scalify.fp8 import Recipe, autocast
from jax_scalify.ops import report

pytestmark = pytest.mark.brisk

X = normal(0, 32, 80)
# One huge entry, in the column of a unit that nothing reads, leaves FP8 few bits for the rest of that layer's weight.
UP = normal(1, 4, 80, 64, scale=0.1).at[2, 0, 0].set(3e4)
PARAMS = {"blocks": {"up": UP, "down": normal(2, 4, 64, 80, scale=0.1).at[:, 0].set(0)}}


def layer(x, w):
    return x + jnp.tanh(x @ w["up"]) @ w["down"], None


def scanned(params, x):
    return jnp.exp(lax.scan(layer, x, params["blocks"])[0] / 4)


def unrolled(params, x):
    for i in range(4):
        x, _ = layer(x, jax.tree.map(lambda w, i=i: w[i], params["blocks"]))
    return jnp.exp(x / 4)


@pytest.mark.parametrize(
    ("model", "scaled"),
    [(scanned, False), *(pytest.param(*each, marks=pytest.mark.slow) for each in [(scanned, True), (unrolled, False)])],
)
def test_the_layer_that_hurts_is_named_and_excluding_it_helps(model, scaled):
    params = half(PARAMS) if scaled else PARAMS
    found, want = report(autocast(model), compare=True)(params, X), model(jsa.asarray(params), X)
    worst, total = found.causes[0], error(found.result, want)
    assert (worst.weight, worst.layer, worst.operand, worst.dtype) == ("blocks/up", 2, "weight", "float8_e4m3fn")
    assert sum(cause.effect for cause in found.causes) == pytest.approx(total, rel=0.15)
    assert found.exclude == "blocks/up@2" and "exclude='blocks/up@2'" in str(found)
    assert not any(row.added_error for row in found.rows if row.name == "exp" and row.dtype == "float32")
    assert error(autocast(model, Recipe(exclude=found.exclude))(params, X), want) < total / 2


def test_a_large_error_that_does_not_reach_the_results_ranks_last():
    def model(params, x):
        return x @ params["loud"] + 1e-4 * (x @ params["damped"])

    found = report(autocast(model), compare=True)({"loud": UP[0], "damped": UP[2].at[0, 0].set(1e3)}, X)
    assert [cause.weight for cause in found.causes] == ["loud"] * 3 + ["damped"] * 3  # operands and result


@pytest.mark.parametrize("grad_inside", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_backward_roundings_are_marked(grad_inside):
    params = {"blocks": jax.tree.map(lambda w: w[:2, :16, :16], PARAMS["blocks"])}

    def loss(params):
        return jnp.sum(scanned(params, X[:, :16]))

    found = report(autocast(jax.grad(loss)) if grad_inside else jax.grad(autocast(loss)), compare=True)(params)
    gradients = [cause for cause in found.causes if cause.operand == "gradient"]
    assert {(c.weight, c.layer, c.backward) for c in gradients} == {
        (f"blocks/{name}", layer, True) for name in ("up", "down") for layer in (0, 1)
    }
    assert all(row.backward for row in found.rows if row.dtype == "float8_e5m2")
    assert "of the gradient to float8_e5m2 (backward)" in str(found)


@pytest.mark.slow
def test_plain_roundings_are_causes_too():
    def model(params):
        return jnp.exp(4 * jsa.quantize(params["w"], "mxfp4").to_array()) + params["b"].astype(jnp.bfloat16)

    found = report(model, compare=True)({"w": UP[0], "b": UP[1]})
    assert [(cause.weight, cause.dtype) for cause in found.causes] == [("w", "float4_e2m1fn"), ("b", "bfloat16")]
    assert found.exclude is None and "exclude" not in str(found)


def test_a_product_without_a_name_is_excluded_by_its_line():
    found = report(autocast(lambda x: x @ UP[0]), compare=True)(X)
    assert "exclude=lambda op: op.source.endswith('test_report_causes.py:" in str(found)


@pytest.mark.slow
def test_no_wide_copy_of_the_weights_is_kept():
    def live():
        gc.collect()
        return sum(x.nbytes for x in jax.live_arrays())

    weights, seen = normal(3, 12, 256, 256, scale=0.06), []

    def model(weights, x):
        y = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0]
        jax.debug.callback(lambda: seen.append(live()))
        return y

    before = live()
    report(autocast(model), compare=True)(weights, normal(4, 2, 256))
    assert seen[0] - before < 0.35 * weights.nbytes
