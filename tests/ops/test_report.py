"""The report's figures against NumPy, and what it shows of scaled programs."""

import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jax_scalify as jsa
from jax_scalify.ops import report

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(2, 8, 8)).astype(np.float32)


def rows(found, name, **facts):
    return [r for r in found.rows if r.name == name and all(getattr(r, k) == v for k, v in facts.items())]


def line_of(fn, words):
    lines, start = inspect.getsourcelines(fn)
    return f"{__file__}:{start + next(i for i, line in enumerate(lines) if words in line)}"


def layer(x, w):
    with jax.named_scope("mlp"):
        h = x @ w
    return jnp.tanh(h) @ w


@pytest.mark.parametrize("size", [1000, 5000], ids=["on the host", "on the device"])
def test_figures_of_a_plain_cast(size):
    x = (RNG.normal(size=size) * 2.0 ** RNG.integers(-35, 20, size)).astype(np.float32)
    (row,) = rows(report(lambda x: x.astype(jnp.float16))(x), "convert_element_type")
    with np.errstate(over="ignore"):
        y = x.astype(np.float16).astype(np.float64)
    finite = y[np.isfinite(y)]
    assert (row.dtype, row.shape, row.scale, row.largest) == ("float16", (size,), 1, np.abs(finite).max())
    assert row.rms == pytest.approx(np.sqrt(np.mean(finite**2)), rel=1e-5)
    assert row.overflow == row.nonfinite == np.isinf(y).mean() > 0
    assert row.underflow == (y == 0).mean() > 0
    assert row.subnormal == ((y != 0) & (np.abs(y) < 2.0**-14)).mean() > 0
    exponents, counts = np.unique(np.frexp(x)[1] - 1, return_counts=True)
    assert row.histogram == dict(zip(exponents, counts, strict=True))


@pytest.mark.parametrize("size", [4, 5000])
@pytest.mark.parametrize("value", [3e38, 1e-30, 0])
def test_rms_at_the_ends_of_float32(size, value):
    (row,) = report(lambda x: x)(np.full(size, value, np.float32)).rows
    assert row.rms == pytest.approx(value, rel=1e-4, abs=0)


def test_large_arrays_stay_on_the_device(monkeypatch):
    fetched, fetch = [], jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda x: fetched.extend(jax.tree.leaves(x)) or fetch(x))
    found = report(jnp.negative)(jnp.ones(5000))
    assert [row.rms for row in found.rows] == [1, 1]
    assert max(x.size for x in fetched) <= 256


def test_saturation_and_underflow_of_an_fp8_cast():
    x = np.array([1, 3, 500, -1e4, 1e-5, 0, 2, 2], np.float32)
    found = report(lambda x: jsa.fp8.cast(x, jnp.float8_e4m3fn), compare=True)(x)
    row = found.worst[0]
    assert (row.dtype, row.saturated, row.underflow, row.overflow) == ("float8_e4m3fn", 2 / 8, 1 / 8, 0)
    assert row.error == pytest.approx(np.hypot(52, 1e4 - 448) / np.linalg.norm(x), rel=1e-4)
    assert row.source.startswith(__file__)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["bare", "jit"])
def test_a_scaled_function(wrap):
    x, w = jsa.quantize((X * 1e6, W), jnp.float16)
    found = report(wrap(jsa.scalify(layer)))(x, w)
    assert [row.name for row in found.rows] == ["args[0]", "args[1]", "dot_general", "tanh", "dot_general"]
    argument, _, hidden, _, output = found.rows
    assert (argument.dtype, argument.scale) == ("float16", float(x.scale))
    assert (hidden.scope, hidden.source, hidden.dtype) == ("mlp", line_of(layer, "x @ w"), "float32")
    assert hidden.largest == pytest.approx(np.abs(X @ W).max() * 1e6, rel=2e-3)
    assert (output.dtype, output.scale) == ("float32", 1)
    assert not found.measurements
    np.testing.assert_array_equal(found.result.data, jax.jit(jsa.scalify(layer))(x, w).data)


def test_underflow_where_scalify_stores_a_state():
    state = jsa.quantize(jnp.array([0, 0, 1e-12, 1e-12]), jnp.float16)
    found = report(jsa.scalify(lambda w: w + 0.5 * np.float32([1e5, 1e5, 0, 0]) * jnp.ones(())))(state)
    assert (found.worst[0].name, found.worst[0].underflow) == ("add", 0.5)
    assert [m.name for m in found.measurements] == ["add", "add"]  # its largest entry and its smallest
    assert "as bfloat16" in found.advice[0]


@pytest.mark.parametrize("wrap", [lambda f: f, jsa.scalify], ids=["alone", "scalify"])
@pytest.mark.parametrize("factors", [np.where(np.arange(128) == 3, 1e-7, 1)[:, None], 1e5 * np.eye(128, 64) + 1e-2])
@pytest.mark.sampled(3)
def test_what_one_fp8_scale_loses_is_named_with_the_remedy(wrap, factors):
    def advised(x, recipe):
        return report(wrap(jsa.fp8.autocast(layer, recipe)))(jsa.as_scaled_array(x) if wrap is jsa.scalify else x, w)

    x, w = np.random.default_rng(0).standard_normal((2, 128, 64), np.float32)
    w = w[:64]
    found = advised(x * np.float32(factors), "current")
    assert "float8_e4m3fn" in found.advice[0] and '"row" or "block"' in found.advice[0]
    assert line_of(layer, "x @ w").rpartition("/")[2] in found.advice[0] and found.advice[0] in str(found)
    assert not advised(x, "current").advice
    assert not advised(x * np.float32(factors), "row").advice


def test_no_probe_outlives_a_report():
    step, x = jax.jit(jsa.scalify(jnp.square)), jsa.quantize(X, jnp.float16)
    before = str(jax.make_jaxpr(step)(x))
    assert rows(report(step)(x), "square")
    assert str(jax.make_jaxpr(step)(x)) == before
    assert "probe" not in before


@pytest.mark.parametrize("recipe", ["current", "nvfp4"])
@pytest.mark.sampled(2)
def test_a_cast_is_not_attributed_to_an_earlier_function_of_the_same_shapes(recipe):
    def first(w, x):
        return (x @ w).sum()

    def second(w, x):
        return (x @ w).mean()

    w, x = np.tile(W, (4, 4)), np.tile(X, (4, 4))
    _, found = (report(jsa.fp8.autocast(each, recipe))(w, x) for each in (first, second))
    assert {row.source for row in rows(found, "cast")} == {line_of(second, "mean")}


def test_backward_pass_with_fp8_matmuls():
    def loss(w, x):
        return jnp.tanh(x @ w).sum()

    w, x = jsa.quantize((np.tile(W, (4, 4)), np.tile(X, (4, 4))), jnp.float16)
    step = jsa.scalify(jax.grad(jsa.fp8.autocast(loss)))
    found, as_on_gpu = report(step, gpu_rounding=False)(w, x), report(step)(w, x)
    in_fp8 = {("float8_e4m3fn", False), ("float8_e5m2", True)}
    assert {(row.dtype, row.backward) for row in rows(found, "cast")} == in_fp8
    in_bfloat16 = {("bfloat16", False), ("bfloat16", True)}
    assert {(row.dtype, row.backward) for row in rows(as_on_gpu, "cast")} == in_fp8 | in_bfloat16
    assert {row.source for row in rows(found, "cast")} == {line_of(loss, "tanh")}
    (forward,) = rows(found, "dot_general", backward=False)
    assert forward.rms == pytest.approx(np.sqrt(np.mean((np.asarray(x) @ np.asarray(w)) ** 2)), rel=0.05)
    assert rows(found, "dot_general", backward=True)
    assert {row.name for row in found.rows}.isdisjoint({"stop_scaling", "scaled_like", "reduce_max"})
    assert {row.scope for row in found.rows} == {""}


@pytest.mark.parametrize(
    "transform",
    [jax.vmap, lambda f: jax.vmap(f, 1), lambda f: jax.grad(lambda x: jax.jit(f)(x).sum())],
    ids=["vmap", "vmap over columns", "grad"],
)
def test_transforms_outside_scalify(transform):
    fun = transform(lambda x: jsa.scalify(jnp.square)(jsa.quantize(x, jnp.float16)).to_array())
    found = report(fun, compare=True)(X)
    (row,) = rows(found, "square", dtype="float32")
    assert row.rms == pytest.approx(np.sqrt(np.mean(X**4)), rel=2e-3)
    assert 0 < row.error < 2e-3
    np.testing.assert_allclose(found.result, jax.jit(fun)(X), rtol=1e-6)


@pytest.mark.parametrize("scaled", [False, True])
def test_loops_add_up_their_passes(scaled):
    def fun(x):
        y, ys = lax.scan(lambda c, k: (c * k, -c), x, jnp.array([2.0, 3.0, 4.0]), reverse=True)
        return lax.while_loop(lambda c: c[0] < 100, lambda c: c + c, y), ys

    x = jsa.quantize(jnp.ones(2), jnp.float16) if scaled else jnp.ones(2)
    found = report(jsa.scalify(fun))(x)
    (product,), (total,) = rows(found, "mul"), rows(found, "add")
    assert (product.passes, product.largest, total.passes, total.largest) == (3, 24, 3, 192)
    assert product.rms == pytest.approx(np.sqrt(np.mean(np.square([4, 12, 24]))))
    assert found.rows.index(product) < found.rows.index(total)
    np.testing.assert_array_equal(np.asarray(found.result[1])[:, 0], [-12, -4, -1])


def test_only_the_branch_that_runs_has_rows():
    found = report(lambda x: lax.cond(x[0] > 0, jnp.sin, jnp.cos, x))(jnp.ones(2))
    assert rows(found, "sin") and not rows(found, "cos")


def test_a_batched_while_loop():
    fun = jax.vmap(lambda x: lax.while_loop(lambda c: c < 10, lambda c: c * 2, x))
    np.testing.assert_array_equal(report(fun)(jnp.array([1.0, 6.0])).result, [16, 12])


def test_effects_happen_once():
    seen = []

    def fun(x):
        ref = jax.new_ref(x * 3)
        ref[0] += 1
        jax.debug.callback(seen.append, ref[0])
        return ref[...] + jax.random.uniform(jax.random.key(0), (2,), x.dtype, 0, 0)

    np.testing.assert_array_equal(report(fun, compare=True)(jnp.ones(2, jnp.float16)).result, [4, 3])
    assert seen == [4]


def test_fallbacks_are_listed():
    unknown = Primitive("unknown")
    unknown.def_impl(jnp.sin)
    unknown.def_abstract_eval(lambda x: x)
    mlir.register_lowering(unknown, mlir.lower_fun(jnp.sin, multiple_results=False))
    with warnings.catch_warnings(action="ignore", category=jsa.MissingRuleWarning):
        found = report(jsa.scalify(lambda x: lax.lgamma(unknown.bind(x))))(jsa.quantize(X, jnp.float16))
    assert [(row.name, row.fallback) for row in found.fallbacks] == [("unknown", "no rule"), ("lgamma", "on purpose")]
    assert "Fallbacks (2): unknown at test_report.py:" in str(found)


def test_comparison_shows_where_error_enters():
    def fun(x):
        y = x * 2
        z = y.astype(jnp.bfloat16)
        return z.astype(jnp.float32) * 4

    found = report(fun, compare=True)(X)
    expected = np.linalg.norm(X.astype(jnp.bfloat16).astype(np.float32) - X) / np.linalg.norm(X)
    assert (found.worst[0].source, found.worst[0].added_error) == (line_of(fun, "bfloat16"), pytest.approx(expected))
    assert [(row.error, row.added_error) for row in rows(found, "mul")] == [(0, 0), (pytest.approx(expected), 0)]
    assert report(fun)(X).rows[-1].error is None


def test_comparison_of_a_scaled_function():
    x, w = jsa.quantize((np.tile(X, (64, 1)), W), jnp.float16)
    with jsa.ScalifyConfig(gpu_rounding=True):
        found = report(jsa.scalify(layer), compare=True)(x, w)
    exact = np.asarray(layer(np.asarray(x), np.asarray(w)))
    distance = np.linalg.norm(np.asarray(found.result) - exact) / np.linalg.norm(exact)
    assert found.rows[-1].error == pytest.approx(distance, rel=0.01)


def test_any_arguments_and_results():
    found = report(lambda p, n, *, name: {name: p["w"] * n, "n": n})({"w": X, "steps": np.arange(3)}, 2, name="y")
    assert found.rows[0].name == "args[0]['w']"
    assert found.result["n"] == 2
    np.testing.assert_array_equal(found.result["y"], X * 2)
    assert report(jnp.sum)(jnp.zeros((0, 3))).rows[0].rms == 0
    assert report(jnp.conj)(jnp.array([3 + 4j])).rows[0].largest == 5
    assert report(lambda: 1)().rows == ()


def test_misuse():
    with pytest.raises(TypeError, match="takes a function"):
        report(X)
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(report(jnp.sin))(X)


@pytest.mark.parametrize(("name", "dtype"), [("mxfp6", "float6_e2m3fn"), ("nvfp4", "float4_e2m1fn"), ("int8", "int8")])
@pytest.mark.sampled(2)
def test_named_formats(name, dtype):
    x = np.tile(X, 4)
    found = report(lambda x: jsa.quantize(x, name))(x)
    (row,) = rows(found, "cast", shape=x.shape)
    stored = np.asarray(found.result)
    assert (row.dtype, row.underflow) == (dtype, (stored == 0).mean())
    assert row.rms == pytest.approx(np.sqrt(np.mean(stored**2)))
    assert report(lambda x: x)(found.result).rows[0].rms == pytest.approx(row.rms)
    assert "<svg" in found.html()


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_arrays(kind):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(kind,))
    x = RNG.normal(size=(8, 1024)).astype(np.float32)
    with jax.set_mesh(mesh):
        found = report(jnp.negative)(jax.device_put(x, jax.P(None, "data")))
    assert found.rows[-1].rms == pytest.approx(np.sqrt(np.mean(x**2)))


@pytest.mark.parametrize("scaled", [False, True])
def test_inside_shard_map(scaled):
    def body(x):
        return lax.psum(lax.fori_loop(0, 2, lambda _, x: jnp.exp(x), x), "data")

    mesh = jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    fun = jsa.scalify(jax.shard_map(body, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P()))
    x = np.array([0, 0, 0, 0, 0, 0, 0, 5], np.float32)
    found = report(fun)(jsa.quantize(x, jnp.float16) if scaled else x)
    assert (found.first.name, found.first.passes, found.first.overflow) == ("exp", 2, 1 / 16)
    np.testing.assert_allclose(np.asarray(found.result), [4 * np.e, np.inf], rtol=1e-3)


def test_shards_that_branch_differently():
    mesh = jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    body = lambda x: lax.cond(x[0] > 1, jnp.square, lambda x: x * 3, x)  # noqa: E731
    found = report(jax.shard_map(body, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data")))(np.arange(4.0))
    np.testing.assert_array_equal(found.result, [0, 3, 4, 9])
    assert rows(found, "cond")[0].largest == 9


def test_a_large_array_is_measured_whole():
    x = np.ones((1100, 1000), np.float32) * np.float32(2.0 ** (np.arange(1100) % 7))[:, None]
    x[0, 1], x[-1, -2:] = -np.inf, (np.nan, 4096)
    (row,) = jsa.ops.report(lambda x: None)(jsa.quantize(x, jnp.float16, block_shape=(1, -1))).rows
    assert (row.largest, row.nonfinite, sum(row.histogram.values())) == (4096, 2 / x.size, x.size - 2)
    assert row.rms == pytest.approx(np.sqrt(np.mean(np.square(x[np.isfinite(x)], dtype=np.float64))), rel=1e-4)
