"""`check` passes healthy runs, and its remedies for the others work when they are followed."""

import itertools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import half, normal

import jax_scalify as jsa
from jax_scalify.ops import check

pytestmark = pytest.mark.brisk

WIDTH = 32
BATCHES = [(normal(seed, 64, WIDTH), jnp.argmax(normal(seed, 64, WIDTH)[:, :8], 1)) for seed in range(12)]


def weights():
    sizes = {"up": (WIDTH, 64), "middle": (64, 64), "down": (64, 8)}
    layers = enumerate(sizes.items(), 100)
    return {
        name: {"w": normal(seed, *shape, scale=shape[0] ** -0.5), "b": jnp.zeros(shape[1])}
        for seed, (name, shape) in layers
    }


def logits_of(params, x):
    x = x @ params["up"]["w"] + params["up"]["b"]
    # The normalization leaves the first bias no gradient but noise, which Adam turns into whole steps.
    x = jax.nn.relu((x - x.mean(0)) / x.std(0))
    x = jax.nn.gelu(x @ params["middle"]["w"] + params["middle"]["b"])
    return x @ params["down"]["w"] + params["down"]["b"]


def loss_of(params, batch):
    logits = logits_of(params, batch[0])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()
    return loss, jnp.average(logits.argmax(1) == batch[1], weights=abs(batch[0][:, 0]))


def training(optimizer, recipe=None):
    loss_fn = jsa.fp8.autocast(loss_of, recipe) if recipe else loss_of

    def step(state, batch):
        params, moments = state
        (loss, accuracy), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, batch)
        updates, moments = optimizer.update(grads, moments, params)
        metrics = {"accuracy": accuracy, "norm": optax.tree.norm(grads)}
        return (optax.apply_updates(params, updates), moments), loss, metrics

    return jax.jit(jsa.scalify(step), donate_argnums=0), (weights(), optimizer.init(weights()))


HEALTHY = {
    "AdamW in FP8": (optax.adamw(1e-2), "token"),
    "AdamW in FP16": (optax.adamw(1e-2), None),
    "updates far below a rounding step": (optax.sgd(1e-5), "token"),
    "a warm-up from zero": (optax.adam(optax.linear_schedule(0, 1e-3, 5)), "current"),
    "momentum": (optax.sgd(0.1, momentum=0.9), "row"),
    "Lion": (optax.lion(1e-3), "token"),
    "moments in 8 bits": (jsa.nn.scaled_optimizer(optax.adam(1e-3), moments="e4m3"), None),
}


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.sampled(7)
def test_a_healthy_run_is_ok(name):
    step, reference = training(*HEALTHY[name])
    state = half(reference)
    found = check(step, state, BATCHES, reference=reference)
    assert found.ok and found, found
    assert (found.array, found.step, found.remedy) == (None, None, "")
    assert 0 < found.error < 0.02 and str(found).startswith("Ok")
    assert "result[2]/norm" in found.curves and "result[2]/accuracy" not in found.curves
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves((state, reference)))


def test_the_unrounded_run_is_the_float32_program_and_the_narrow_one_rounds_as_a_gpu(tmp_path):
    w, x = half(normal(0, 64, 64)), normal(1, 64, 64)

    def step(w, x):
        with jsa.ScalifyConfig(on_missing_rule="raise"):
            return jsa.scalify(lambda w, x: (w, (half(x) @ w)[0, 0], half(x) @ w))(w, x)

    found = check(step, w, [x])
    _, unrounded = found.curves["result[1]"]
    assert unrounded == pytest.approx(np.float64(x[0]) @ np.float64(w)[:, 0], rel=1e-5)
    assert 1e-3 < found.error < 2e-2
    assert str(pickle.loads(pickle.dumps(found))) == str(found)

    lines = found.figure().axes[0].lines
    assert [line.get_label() for line in lines] == ["narrow", "unrounded"]
    found.save(tmp_path / "check.png")
    assert (tmp_path / "check.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match=r"must end in one of \.png"):
        found.save(tmp_path / "check.doc")


def diffusion():
    optimizer = optax.adam(1e-3)

    def step(state, batch):
        x, t, noise = batch
        alphas = state["alphas"][t][:, None]
        noisy = jnp.sqrt(alphas) * x + jnp.sqrt(1 - alphas) * noise
        loss, grads = jax.value_and_grad(lambda w: jnp.mean((noisy @ w - noise) ** 2))(state["w"])
        updates, moments = optimizer.update(grads, state["moments"])
        return state | {"w": state["w"] + updates, "moments": moments}, loss

    w = normal(0, 16, 16, scale=0.1)
    state = {"alphas": jnp.cumprod(1 - jnp.linspace(1e-4, 0.02, 1000)), "w": w, "moments": optimizer.init(w)}
    batches = [(normal(i, 8, 16), jnp.arange(8) * 100 + 50 + i, normal(i + 9, 8, 16)) for i in range(4)]
    return jax.jit(jsa.scalify(step)), state, batches


def test_a_schedule_that_quantize_broke_is_found_though_no_batch_picks_that_entry():
    step, state, batches = diffusion()
    found = check(step, half(state), batches, reference=state)
    assert (found.ok, found.array, found.quantize_exclude) == (False, "alphas", ("alphas",))
    assert "0.9999 into 1," in found.cause and "sqrt at " in found.cause and "test_check.py" in found.cause
    assert check(step, half(state, exclude=found.quantize_exclude), batches, reference=state).ok


def test_a_table_whose_rounding_shows_only_in_the_results_is_found_among_the_others():
    state = {"w": normal(0, 8, 8), "rotary": {"frequencies": 1 + normal(1, 8) / 10}, "gain": normal(2, 8)}

    @jsa.scalify
    def step(state, positions):
        return state, jnp.sin(positions[:, None] * state["rotary"]["frequencies"]) @ state["w"] * state["gain"]

    batches = [jnp.arange(4000.0, 4064.0)]
    found = check(step, half(state), batches, reference=state)
    assert (found.array, found.step, found.quantize_exclude) == ("result[1]", 1, ("rotary",))


def test_dog_takes_rounding_noise_for_distance():
    step, state = training(optax.contrib.dog())
    found = check(step, half(state), BATCHES)
    assert not found.ok and "max_dist" in found.array and found.step <= 3, found
    assert "rounding noise" in found.cause
    narrow = half(state, exclude=found.quantize_exclude)
    assert check(step, narrow, BATCHES, reference=state).ok


def test_an_average_in_plain_bfloat16_loses_its_updates():
    state = {"average": normal(0, 64, 64).astype(jnp.bfloat16), "w": normal(1, 64, 64)}

    def step(state, _):
        return state | {
            "average": (0.9995 * state["average"].astype(jnp.float32) + 0.0005 * state["w"]).astype(jnp.bfloat16)
        }

    found = check(step, state, range(8))
    assert (found.array, found.step) == ("average", 1)
    assert "Keep average in float32" in found.remedy


def test_the_product_that_hurts_is_named_for_the_recipe():
    # The second layer subtracts two nearly equal halves of its input.
    near = jnp.concatenate([jnp.eye(16), jnp.eye(16) + normal(0, 16, 16, scale=0.03)], 1)
    params = {
        "blocks": {"w": normal(1, 16, 16)},
        "w": jnp.concatenate([jnp.eye(16), -jnp.eye(16)]),
        "first": normal(2, 16, 16),
    }

    def step_with(recipe):
        def model(params, x):
            spread = jnp.matmul(x @ params["first"], near, precision="highest")
            return (spread @ params["w"]) @ params["blocks"]["w"]

        return lambda params, x: (params, jsa.fp8.autocast(model, recipe)(params, x))

    batches = [normal(3, 64, 16)]
    found = check(step_with("token"), params, batches)
    assert (found.array, found.recipe_exclude, found.quantize_exclude) == ("result[1]", ("^w",), ()), found
    recipe = jsa.fp8.Recipe(exclude=found.recipe_exclude)
    assert [op.converted for op in jsa.fp8.explain(lambda p, x: x @ p["blocks"]["w"], recipe)(params, batches[0])] == [
        True
    ]
    assert check(step_with(recipe), params, batches).ok


@pytest.mark.slow
def test_rows_that_an_outlier_wipes_out_are_not_hidden_by_its_size():
    w = normal(0, 32, 32)
    x = normal(1, 64, 32).at[0].multiply(1e7)

    def step_with(recipe):
        return lambda state, x: (state, jsa.fp8.autocast(lambda x: x @ w, recipe)(x))

    found = check(step_with("current"), (), [x])
    assert "of its entries" in found.headline and "lambda op: op.source.endswith('test_check.py:" in found.remedy
    with pytest.warns(UserWarning, match="converted nothing"):
        assert check(step_with(jsa.fp8.Recipe.named("current", exclude=found.recipe_exclude)), (), [x]).ok
    assert check(step_with("token"), (), [x]).ok


def test_an_offset_that_all_entries_share_does_not_hide_their_error():
    def step_with(offset):
        return lambda w, x: (w, jsa.fp8.cast(w * x + offset, "e5m2").astype(jnp.float32))

    assert check(step_with(0), jnp.ones(256), [normal(0, 256)]).ok
    assert "of its spread" in check(step_with(16.5), jnp.ones(256), [normal(0, 256)]).headline


@pytest.mark.slow
def test_an_overflow_and_a_gradient_that_vanishes_in_the_steps_own_casts():
    overflowing = check(lambda w, x: (w, jnp.exp((w * x).astype(jnp.float16))), jnp.ones(4), [1.0, 12.0])
    assert (overflowing.array, overflowing.step) == ("result[1]", 2)
    assert "is not finite" in overflowing.headline and "report" in overflowing.remedy

    def step(w, x):
        return w - 1e9 * jax.grad(lambda w: 1e-9 * jnp.sum(jsa.ops.cast_on_backward(w * x, jnp.float16)))(w), 0

    assert "gets 0% of its true change" in check(step, jnp.ones(32), [normal(0, 32)]).headline


def test_a_step_that_fails_in_float32_too_is_not_blamed_on_rounding():
    found = check(lambda w, x: (w, jnp.log(w - x)), jnp.ones(4), [0.0, 2.0])
    assert (found.ok, found.step) == (False, 2) and "rounding is not to blame" in found.cause


@pytest.mark.slow
def test_a_delayed_history_a_sharded_state_and_an_equinox_model():
    def delayed(state, batch):
        params, history = state
        gradient = jax.value_and_grad(jsa.fp8.autocast(loss_of, "delayed"), has_aux=True)
        ((loss, _), grads), history = jsa.fp8.with_history(gradient)(history, params, batch)
        return (jax.tree.map(lambda w, g: w - 0.1 * g, params, grads), history), loss

    assert check(jsa.scalify(delayed), (half(weights()), None), BATCHES[:4]).ok

    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("devices",))
    step, state = training(optax.sgd(0.1), "token")
    state = half(state)
    shardings = jax.tree.map(lambda x: jax.NamedSharding(mesh, jax.P("devices") if x.ndim else jax.P()), state)
    sharded = jax.jit(step, out_shardings=(shardings, None, None))
    assert check(sharded, jax.device_put(state, shardings), BATCHES[:4]).ok

    @eqx.filter_jit
    @jsa.scalify
    def descend(model, batch):
        loss, grads = eqx.filter_value_and_grad(lambda model: jnp.mean(jax.vmap(model)(batch[0]) ** 2))(model)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, grads)), loss

    assert check(descend, half(eqx.nn.MLP(WIDTH, 4, 32, 1, key=jax.random.key(0))), BATCHES[:4]).ok


def test_bad_input_names_its_remedy():
    def step(w, x):
        return w - x, w.sum()

    w = jnp.ones(2)
    assert len(check(step, w, itertools.repeat(w)).curves["state"][0]) == 100
    for error, message, call in [
        (TypeError, "takes a function", lambda: check(w, w, [w])),
        (TypeError, r"write \[batch\]", lambda: check(step, w, {"x": w})),
        (ValueError, "at least one batch", lambda: check(step, w, [])),
        (ValueError, "positive share", lambda: check(step, w, [w], tolerance=0)),
        (ValueError, "as it was before quantize", lambda: check(step, w, [w], reference={"w": w})),
        (TypeError, "next state first", lambda: check(lambda w, x: step(w, x)[::-1], w, [w])),
        (ValueError, "nothing to compare", lambda: check(lambda s, x: (s, x.argmax()), (), [w])),
    ]:
        with pytest.raises(error, match=message):
            call()
