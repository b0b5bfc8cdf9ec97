"""`fuse` on ragged dots: each expert multiplies its own rows, and the program means what it meant."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding
from support import error, half, normal, value

import jax_scalify as jsa
from jax_scalify.ops import fuse
from jax_scalify.ops._experts import primitive
from jax_scalify.ops._experts.tiles import Tiles

ROWS, EXPERTS = 90, 4
X, W, G = normal(0, ROWS, 12), normal(1, EXPERTS, 12, 20), normal(2, ROWS, 20)
SIZES = jnp.array([21, 0, 40, 24])  # five rows are in no group
KERNELS = ["loops", "first tiles", "copies only"]


@pytest.fixture
def kernel(request, monkeypatch):
    """Runs a CPU's kernel, or one of a GPU's two layouts with tiles so short that a group has several."""

    def tiles(platform, ctx, extent, precision):
        has_first_tiles = request.param == "first tiles" and extent.groups == extent.matrices
        return Tiles(extent, ctx.avals_out[0].dtype, precision, ctx.avals_in[0].dtype.itemsize, 16, has_first_tiles)

    if request.param != "loops":
        monkeypatch.setattr(primitive, "_kernel", tiles)


def passes(product):
    def run(x, w, g, *rest):
        y, pull = jax.vjp(lambda x, w: product(x, w, *rest), x, w)
        return y, *pull(g)

    return run


def by_hand(x, w, g, sizes):
    x, w, g = value(x), value(w), value(g)
    y, dx, dw = np.zeros_like(g), np.zeros_like(x), np.zeros_like(w)
    for expert, end in enumerate(np.cumsum(sizes)):
        own = slice(end - sizes[expert], end)
        y[own], dx[own], dw[expert] = x[own] @ w[expert], g[own] @ w[expert].T, x[own].T @ g[own]
    return y, dx, dw


def is_fused(fn, *args):
    """Whether a CPU runs `fn` with no copy of the rows for each expert."""
    return f"{EXPERTS}x{ROWS}x" not in jax.jit(fn).lower(*args).as_text()


@pytest.mark.parametrize("kernel", KERNELS, indirect=True)
def test_any_group_sizes_and_nan_stays_in_its_expert(kernel):
    run = jax.jit(passes(fuse(lax.ragged_dot)))
    random = np.random.default_rng(0)
    edges = [
        [0, 0, 0, 0],
        [0, 0, 90, 0],
        [90, 0, 0, 0],
        [0, 0, 0, 1],
        [16, 32, 17, 15],
        [50, 50, 50, 50],
        [87, 1, 1, 1],
    ]
    drawn = [random.multinomial(random.integers(120), random.dirichlet(np.ones(4) / 2)) for _ in range(30)]
    for sizes in map(np.int32, [*edges, [2**30] * 4, *drawn]):
        x, w, g = np.array(X), np.array(W), np.array(G)
        ends = np.cumsum(sizes, dtype=np.int64)
        x[ends[-1] :] = g[ends[-1] :] = w[random.integers(EXPERTS), 0, 0] = np.nan
        x[random.integers(ROWS), 1] = g[random.integers(ROWS), 2] = np.nan
        for got, want in zip(run(x, w, g, sizes), by_hand(x, w, g, sizes.astype(np.int64)), strict=True):
            np.testing.assert_allclose(got, want, atol=2e-5)


BATCHED = jnp.array([[10, 0, 22], [3, 17, 9]])
MODES = {
    "transposed weights": ((32, 6), (5, 3, 6), BATCHED[0], (([1], [2]), ([], [])), 0, [1]),
    "rows last": ((6, 32), (3, 6, 5), BATCHED[0], (([0], [1]), ([], [])), 1, [0]),
    "a batch": ((2, 32, 6), (3, 2, 6, 5), BATCHED, (([2], [2]), ([0], [1])), 1, [0]),
    "leading rows": ((2, 32, 6), (3, 6, 5), BATCHED, (([2], [1]), ([], [])), 1, [0]),
    "leading rows with the same sizes": ((2, 32, 6), (3, 6, 5), BATCHED[1], (([2], [1]), ([], [])), 1, [0]),
    "trailing rows": ((32, 2, 6), (3, 6, 5, 4), BATCHED[1], (([2], [1]), ([], [])), 0, [0]),
    "two summed axes": ((32, 4, 6), (3, 6, 4, 5), BATCHED[1], (([1, 2], [2, 1]), ([], [])), 0, [0]),
    "a ragged sum": ((6, 32), (32, 5), BATCHED[1], (([1], [0]), ([], [])), 1, []),
    "a batch of ragged sums": ((2, 6, 32), (2, 32, 5), BATCHED, (([2], [1]), ([0], [0])), 2, []),
    "a ragged sum among others": ((2, 32, 4, 6), (4, 32, 2, 5), BATCHED, (([0, 1, 2], [2, 1, 0]), ([], [])), 1, []),
}


@pytest.mark.sampled(7)
@pytest.mark.parametrize("kernel", KERNELS[:2], indirect=True)
@pytest.mark.parametrize("mode", MODES)
def test_every_mode(mode, kernel):
    lhs, rhs, sizes, dimensions, ragged, grouped = MODES[mode]
    numbers = lax.RaggedDotDimensionNumbers(dimensions, [ragged], grouped)
    a, b = normal(0, *lhs), normal(1, *rhs)

    def product(a, b):
        return lax.ragged_dot_general(a, b, sizes, numbers)

    plain = jax.jit(product)
    want = plain(a, b)
    g, s, t = normal(2, *want.shape), normal(3, *lhs), normal(4, *rhs)
    y, da, db = jax.jit(passes(fuse(product)))(a, b, g)
    assert error(y, want) < 1e-6
    # JAX cannot transpose every mode. A gradient's inner product with a direction is the change along it.
    assert np.vdot(da, s) == pytest.approx(np.vdot(plain(s, b), g), abs=1e-3)
    assert np.vdot(db, t) == pytest.approx(np.vdot(plain(a, t), g), abs=1e-3)
    mapped = jax.jit(jax.vmap(fuse(product), (None, -1)))(a, jnp.stack([b, t], -1))
    assert error(mapped, np.stack([want, plain(a, t)])) < 1e-6


BETWEEN = {
    "silu": jax.nn.silu,
    "log": lambda h: jnp.log(h * h) / 8,
    "norm": lambda h: h * lax.rsqrt(jnp.mean(h * h, -1, keepdims=True)),
    "across rows": lambda h: h / jnp.linalg.norm(h, axis=0) + h[::-1],
}


def generated(seed):
    """A layer of experts, its weights and its rows. No row is left out, so the plain program is finite."""
    random = np.random.default_rng(seed)
    between = list(BETWEEN.values())[seed % len(BETWEEN)]
    has_gate, has_bias, is_rematerialized, is_scanned = random.integers(2, size=4)
    sizes = jnp.asarray(random.multinomial(ROWS, random.dirichlet(np.ones(EXPERTS) / 2)))
    owners = jnp.repeat(jnp.arange(EXPERTS), sizes)

    def layer(x, w):
        h = lax.ragged_dot(x, w["up"], sizes)
        if has_bias:
            h += w["bias"][owners]
        hidden = between(h)
        if has_gate:
            hidden *= jax.jit(lax.ragged_dot)(x, w["gate"], sizes)
        return x + lax.ragged_dot(hidden, w["down"], sizes) * jax.nn.sigmoid(x[:, :1]), h

    def loss(w, x):
        body = jax.checkpoint(layer) if is_rematerialized else layer
        if is_scanned:
            y, h = lax.scan(body, x, jax.tree.map(lambda w: w[None], w))
        else:
            y, h = body(x, w)
        return jnp.mean(y**2), h

    down = normal(seed + 1, EXPERTS, 20, 12) / 4
    return loss, {"up": W / 4, "gate": W[::-1] / 4, "down": down, "bias": normal(seed, EXPERTS, 20)}, X


@pytest.mark.sampled(5)
@pytest.mark.parametrize("seed", range(8))
def test_generated_layers(seed):
    loss, w, x = generated(seed)
    want = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(w, x)
    step = jax.grad(fuse(loss), (0, 1), has_aux=True)
    if seed % 3 == 2:
        step = fuse(jax.grad(loss, (0, 1), has_aux=True))
    assert is_fused(step, w, x)
    assert error(jax.jit(step)(w, x), want) < 1e-3


@pytest.mark.parametrize("seed", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_stored_weights_with_the_roundings_of_a_gpu(seed):
    loss, w, x = generated(seed)
    step = jsa.scalify(jax.grad(fuse(loss), has_aux=True))
    with jsa.ScalifyConfig(gpu_rounding=True):
        assert is_fused(step, half(w), x)
        got = jax.jit(step)(half(w), x)
    assert error(got[0]["up"], jax.jit(jax.grad(loss, has_aux=True))(w, x)[0]["up"]) < 0.02


def squares(w, x=X, sizes=SIZES):
    return jnp.sum(jnp.tanh(lax.ragged_dot(x, w / 4, sizes)) ** 2)


DERIVATIVES = {
    "forward over reverse": lambda f: lambda w: jax.jvp(jax.grad(f), (w,), (w[::-1],)),
    "reverse over reverse": lambda f: jax.grad(lambda w: jnp.sum(jax.grad(f, 1)(w, X) ** 2)),
    "vmap": lambda f: (
        lambda w: jax.vmap(jax.grad(f))(jnp.stack([w, -w]), jnp.stack([X, X]), jnp.stack([SIZES, SIZES[::-1]]))
    ),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", DERIVATIVES)
def test_transforms_from_outside(name):
    transform = DERIVATIVES[name]
    assert error(jax.jit(transform(fuse(squares)))(W), jax.jit(transform(squares))(W)) < 1e-5


def test_without_jit():
    with jax.disable_jit():
        assert error(fuse(lax.ragged_dot)(X, W, SIZES), by_hand(X, W, G, SIZES)[0]) < 1e-6


def test_the_rules_of_custom_derivatives_are_kept_and_fused():
    @jax.custom_vjp
    def doubled(w):
        return lax.ragged_dot(X, w, SIZES)

    doubled.defvjp(lambda w: (doubled(w), w), lambda w, g: (2 * passes(lax.ragged_dot)(X, w, g, SIZES)[2],))
    step = jax.value_and_grad(fuse(lambda w: jnp.vdot(doubled(w), G)))
    assert is_fused(step, W)
    assert error(jax.jit(step)(W)[1], 2 * by_hand(X, W, G, SIZES)[2]) < 1e-6


@pytest.mark.sampled(3)
@pytest.mark.parametrize("kernel", KERNELS[:2], indirect=True)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bits_are_rounded_once(dtype, kernel):
    x, w, g = (each.astype(dtype) for each in (X, W, G))
    for got, want in zip(jax.jit(passes(fuse(lax.ragged_dot)))(x, w, g, SIZES), by_hand(x, w, g, SIZES), strict=True):
        assert got.dtype == dtype
        np.testing.assert_allclose(value(got), want, rtol=float(jnp.finfo(dtype).eps) / 2, atol=1e-5)


@pytest.mark.parametrize("kernel", KERNELS[:2], indirect=True)
def test_asked_for_precision_reaches_every_product(kernel):
    step = passes(fuse(lambda x, w: lax.ragged_dot(x, w, SIZES, precision="highest")))
    dots = [line for line in jax.jit(step).lower(X, W, G).as_text().splitlines() if "stablehlo.dot_general" in line]
    assert dots and all("HIGHEST" in line for line in dots)


def lowered_ragged_dots(platform, dtype=jnp.bfloat16):
    shapes = [jax.ShapeDtypeStruct(shape, dtype) for shape in [(8192, 512), (16, 512, 256), (8192, 256)]]
    traced = jax.jit(passes(fuse(lax.ragged_dot))).trace(*shapes, jnp.full(16, 512))
    return traced.lower(lowering_platforms=(platform,)).as_text().count("ragged_dot_dimension_numbers")


def test_a_grouped_gemm_keeps_the_passes_that_it_has(monkeypatch):
    assert [lowered_ragged_dots(platform) for platform in ("cuda", "tpu", "rocm")] == [0, 3, 3]
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_experimental_use_ragged_dot_fusion=true")
    assert [lowered_ragged_dots("cuda", dtype) for dtype in (jnp.bfloat16, jnp.float32)] == [2, 0]


def test_each_shard_is_fused():
    mesh = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Auto,))
    x, sizes = jnp.concatenate([X, X[::-1]]), jnp.concatenate([SIZES, SIZES[::-1]])
    specs = {"mesh": mesh, "in_specs": (P(), P("x"), P("x")), "out_specs": P()}
    loss = jax.shard_map(lambda *args: lax.psum(squares(*args), "x"), **specs)
    step = jax.grad(fuse(loss), (0, 1))
    assert is_fused(step, W, x, sizes)
    assert error(jax.jit(step)(W, x, sizes), jax.jit(jax.grad(loss, (0, 1)))(W, x, sizes)) < 1e-5


@pytest.mark.parametrize("specs", [(P("x"), P()), (P(), P("x"))], ids=["experts", "rows"])
def test_what_xla_shares_out_stays_as_written(specs):
    mesh = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Auto,))
    shardings = [NamedSharding(mesh, spec) for spec in specs]
    fused, plain = (
        jax.jit(jax.grad(loss, (0, 1)), in_shardings=shardings).lower(W, X).compile().cost_analysis()
        for loss in (fuse(squares), squares)
    )
    assert (fused["flops"], fused["bytes accessed"]) == (plain["flops"], plain["bytes accessed"])


@pytest.mark.parametrize("rows, experts", [(0, 3), (1, 64), (5, 1)])
def test_few_rows_or_experts(rows, experts):
    x, w, sizes = X[:rows], normal(3, experts, 12, 20), np.bincount([experts - 1] * rows, minlength=experts)
    np.testing.assert_allclose(jax.jit(fuse(lax.ragged_dot))(x, w, sizes), value(x) @ value(w[-1]), atol=1e-5)
