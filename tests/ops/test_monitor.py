"""`monitor` gives the true figures of each narrow operand and state, and changes no result."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
from jax import lax
from support import half, import_nnx, named, normal

import jax_scalify as jsa
from jax_scalify.fp8 import autocast
from jax_scalify.ops import monitor

pytestmark = pytest.mark.brisk

FIGURES = "peak", "underflow", "saturation", "nonfinite"
LAYERS = {
    "up": normal(0, 3, 64, 64, scale=0.1) * jnp.array([1, 2, 4.0])[:, None, None],
    "down": normal(1, 3, 64, 64) / 8,
}
X = normal(2, 64, 64)


def watch(fun, *args):
    """The numerics of a call, whose results must have the very bits that they have without them."""
    result, numerics = jax.jit(monitor(fun))(*args)
    wanted = jax.jit(fun)(*args)
    assert jax.tree.structure(result) == jax.tree.structure(wanted)
    for a, b in zip(jax.tree.leaves(result), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_array_equal(
            np.asarray(a).view(np.uint8) if a.ndim else a, np.asarray(b).view(np.uint8) if b.ndim else b
        )
    assert all(x.shape == () and x.dtype == jnp.float32 for x in numerics.values())
    return {name: float(x) for name, x in numerics.items()}


def block(x, layer):
    return x + jnp.tanh(x @ layer["up"]) @ layer["down"], None


def unrolled(params, x):
    for layer in params["layers"]:
        x, _ = block(x, layer)
    return jnp.mean(x**2)


def scanned(body):
    return lambda params, x: jnp.mean(lax.scan(body, x, params["layers"])[0] ** 2)


def layer(params, x):
    return x @ params["w"]


def test_each_figure_is_that_of_the_cast():
    x = (X * 2.0 ** -(jnp.arange(64.0) / 2)[:, None]).at[5, :16].set(0).at[9, :2].set(jnp.array([jnp.inf, jnp.nan]))
    found = watch(autocast(layer, "current"), {"w": LAYERS["down"][0]}, x)
    values = np.asarray(x)
    peak = np.abs(values[np.isfinite(values)]).max()
    rounded = (values / 2 ** np.ceil(np.log2(peak / 448))).astype(ml_dtypes.float8_e4m3fn)
    underflow = np.mean((rounded == 0) & (values != 0))
    assert 0.3 < underflow < 0.6
    assert [found[f"w/activation/{figure}"] for figure in FIGURES] == pytest.approx([peak, underflow, 0, 2 / x.size])
    assert set(found) == {f"w/{operand}/{figure}" for operand in ("activation", "weight") for figure in FIGURES}


def test_what_outgrows_its_history_saturates():
    step = jsa.fp8.with_history(autocast(layer, "delayed"))
    params, x = {"w": LAYERS["down"][0]}, jnp.ones((8, 64))
    _, history = step(None, params, x)
    found = watch(step, history, params, x.at[0].set(100))
    assert (found["w/activation/saturation"], found["w/activation/peak"], found["w/weight/saturation"]) == (
        1 / 8,
        100,
        0,
    )


@pytest.mark.parametrize("body", [block, jax.checkpoint(block), jax.jit(block)], ids=["scan", "remat", "jit"])
@pytest.mark.sampled(3)
def test_a_stack_has_the_names_and_figures_of_its_layers_in_both_passes(body):
    apart = {"layers": [{name: w[i] for name, w in LAYERS.items()} for i in range(3)]}
    wanted = jax.jit(monitor(jax.grad(autocast(unrolled))))(apart, X)[1]
    found = watch(jax.grad(autocast(scanned(body))), {"layers": LAYERS}, X)
    operands = "activation", "weight", "gradient"
    assert set(found) == {
        f"layers/{i}/{w}/{x}/{f}" for i in range(3) for w in LAYERS for x in operands for f in FIGURES
    }
    assert found["layers/2/up/weight/peak"] == abs(LAYERS["up"][2]).max()
    for name, value in found.items():
        assert value == pytest.approx(float(wanted[name]), rel=1e-3, abs=3e-4), name


def adam_step(optimizer):
    def step(state, x):
        params, moments = state
        loss, grads = jax.value_and_grad(autocast(scanned(block)))(params, x)
        updates, moments = optimizer.update(grads, moments, params)
        return (optax.apply_updates(params, updates), moments), loss

    params = {"layers": LAYERS}
    return jsa.scalify(step), half((params, optimizer.init(params)))


def test_a_training_step_keeps_its_results_and_never_calls_the_host(each_rounding):
    step, state = adam_step(optax.adam(1e-3))
    found = watch(step, state, X)
    updates = {name for name in found if name.endswith("/update")}
    assert updates == {f"{tree}/layers/{w}/update" for tree in ("0", "1/0/mu", "1/0/nu") for w in LAYERS}
    assert found["layers/0/up/gradient/peak"] > 0 and found["0/layers/up/update"] > 1
    text = jax.jit(monitor(step)).lower(state, X).as_text()
    assert "callback" not in text and "outfeed" not in text
    assert not named("scalify_gauge", step, state, X)


@pytest.mark.parametrize("rows", [16, 4096])
def test_an_update_is_measured_in_rounding_steps(rows):
    w = half({"w": 1 + jnp.abs(normal(0, rows, 64)) % 0.9})  # where a step of FP16 is 2^-10
    found = watch(jsa.scalify(lambda w, rate: {"w": w["w"] - rate * jnp.sign(w["w"])}), w, 2.0**-14)
    assert found == {"w/update": pytest.approx(1 / 16, rel=0.1)}  # three deviations of a sample of 2^14


@pytest.mark.slow
def test_an_optimizer_that_stores_its_own_state_and_an_nnx_model():
    optimizer = jsa.nn.scaled_optimizer(optax.adam(1e-3), moments="e4m3")

    def step(params, moments):
        updates, moments = optimizer.update({"a": X, "b": X}, moments, params)
        return jsa.nn.apply_updates(params, updates), moments

    params = half({"a": X, "b": 8 * X})
    found = watch(step, params, optimizer.init(params))
    assert set(found) == {f"{tree}{w}/update" for tree in ("", "inner_state/0/mu/", "inner_state/0/nu/") for w in "ab"}
    assert found["a/update"] == pytest.approx(8 * found["b/update"], rel=0.2)

    nnx = import_nnx()
    model = nnx.Linear(64, 8, rngs=nnx.Rngs(0))
    model, optimizer = half((model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)))
    before = np.asarray(model.kernel.get_value())

    def train(model, optimizer, x):
        optimizer.update(model, nnx.grad(autocast(lambda model: jnp.mean(model(x) ** 2)))(model))

    _, numerics = nnx.jit(monitor(jsa.scalify(train)))(model, optimizer, X)
    assert (np.asarray(model.kernel.get_value()) != before).any()
    assert numerics["kernel/update"] > 0 and numerics["kernel/gradient/peak"] > 0


def test_loops_branches_and_batches_are_pooled():
    params, product = {"w": jnp.eye(64)}, autocast(layer)

    def doubling(params, x):
        return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, 2 * product(params, c[1])), (0, x))

    x = jnp.ones((4, 64))
    assert watch(doubling, params, x)["w/activation/peak"] == 4
    rows = jnp.stack([x, 3 * x.at[0].set(jnp.nan)])
    found = watch(jax.vmap(product, (None, 0)), params, rows)
    assert (found["w/activation/peak"], found["w/activation/nonfinite"]) == (3, 1 / 8)

    def branches(params, x, flag):
        return lax.cond(flag, lambda: product({"a": params["w"]} | params, x), lambda: x)

    assert [watch(branches, params, x, flag)["w/activation/peak"] for flag in (True, False)] == [1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["shard_map", "jit", "explicit"])
def test_shards_give_the_figures_of_the_whole(form):
    kind = jax.sharding.AxisType.Explicit if form == "explicit" else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    params, x = {"w": LAYERS["down"][0]}, X.at[40, :8].set(1e-9).at[63, 0].set(77)
    product = autocast(layer)
    wanted = jax.jit(monitor(product))(params, x)[1]
    if form == "shard_map":
        product = jax.shard_map(product, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data"))
    with jax.set_mesh(mesh):
        found = watch(product, jax.device_put(params, jax.P()), jax.device_put(x, jax.P("data")))
    assert found == pytest.approx({name: float(value) for name, value in wanted.items()})
    assert found["w/activation/peak"] == 77 and found["w/activation/underflow"] >= 8 / X.size


@pytest.mark.parametrize("recipe", ["mxfp4", "block", "nvfp4_training", "propagated"])
@pytest.mark.sampled(4)
def test_other_recipes(recipe):
    gradient = jax.grad(autocast(lambda params, x: jnp.sum(jnp.tanh(layer(params, x)) ** 2), recipe), (0, 1))
    found = watch(gradient, {"w": LAYERS["down"][0]}, X)
    assert found["w/activation/peak"] == abs(X).max() and found["w/gradient/nonfinite"] == 0
    assert (found["w/activation/underflow"] > 0.03) == ("fp4" in recipe)


def test_experts_and_products_without_a_path():
    sizes = jnp.array([10, 30, 8])
    experts = autocast(lambda params, x: lax.ragged_dot(x, params["experts"], sizes))
    assert watch(experts, {"experts": LAYERS["up"]}, X.at[60].set(jnp.nan))["experts/activation/nonfinite"] == 0

    def by_hand(x):
        with jax.named_scope("mine"):
            return jsa.fp8.dot_general(x, X, (((1,), (0,)), ((), ())))

    assert "mine/weight/peak" in watch(by_hand, X)
    assert watch(jnp.exp, X) == {}


def test_a_weight_that_is_multiplied_as_it_is_stored_has_no_cast_to_report():
    params = jsa.quantize({"w": LAYERS["down"][0]}, "int4", block_shape=(32, 1))
    assert set(watch(autocast(layer), params, X)) == {f"w/activation/{figure}" for figure in FIGURES}


def test_the_wrong_order_is_refused():
    params, loss = {"w": X}, autocast(lambda params: jnp.sum(X @ params["w"]))
    with pytest.raises(TypeError, match=r"monitor\(scalify\(step\)\)"):
        jsa.scalify(monitor(loss))(half(params))
    with pytest.raises(TypeError, match=r"monitor\(jax.grad\(loss\)\)"):
        jax.grad(monitor(loss), has_aux=True)(params)
    with pytest.raises(TypeError, match="takes a function"):
        monitor(X)
