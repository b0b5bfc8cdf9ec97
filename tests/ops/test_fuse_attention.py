"""`fuse` finds attention however it is written, keeps its meaning, and leaves what it cannot prove."""

import functools

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_variants import Variant, assert_same, at_small_sizes, outcomes, with_gradients
from jax import P
from jax.sharding import AxisType, NamedSharding
from support import equations, error, half, import_nnx, named, normal

import jax_scalify as jsa
from jax_scalify.ops import fuse
from jax_scalify.ops._attention import blocks, cudnn

pytestmark = pytest.mark.filterwarnings("error::jax_scalify.MissingRuleWarning")

CAUSAL = Variant(band="tril", heads="repeated")
EVERYTHING = Variant((19, 19), "repeated", scale="learned", cap=True, bias="learned", band="iota", padding="both")


@pytest.fixture
def small():
    with at_small_sizes():
        yield


def is_fused(fn, *args):
    return bool(named("fused_attention", fuse(fn), *args))


def check(fn, *args, transform=with_gradients, tolerance=1e-5):
    assert is_fused(fn, *args)
    assert_same(jax.jit(transform(fuse(fn)))(*args), jax.jit(transform(fn))(*args), tolerance)


def qkv(*shape):
    return [normal(seed, *shape) for seed in range(3)]


@pytest.mark.sampled(8)
@pytest.mark.parametrize("seed", range(32))
def test_generated_variants_mean_what_the_plain_program_means(seed, small):
    variant = Variant.of(seed)
    # Beside -1e4, float32 keeps three digits of the scores in a row that is masked whole.
    check(variant, *variant.inputs(), tolerance=1e-3 if variant.filling == -1e4 else 1e-5)


def test_generated_variants_are_all_found(small):
    for seed in range(100, 160):
        variant = Variant.of(seed)
        assert [is_found for is_found, _ in outcomes(variant, *variant.inputs())] == [True], variant


def by_jax(**options):
    return lambda x: jax.nn.dot_product_attention(x, jnp.sin(x[:, :, :2]), jnp.cos(x[:, :, :2]), **options)


def by_linen(x):
    layer = linen.MultiHeadDotProductAttention(4, dropout_rate=0.25, deterministic=False)
    x = x.reshape(2, 20, -1)
    valid = jnp.arange(20) < jnp.array([[11], [20]]) + (x[0, 0, 0] > 9)
    mask = linen.combine_masks(linen.make_causal_mask(valid), linen.make_attention_mask(valid, valid))
    return layer.init_with_output(jax.random.key(0), x, mask=mask)[0]


def by_nnx(x):
    nnx = import_nnx()
    layer = nnx.MultiHeadAttention(4, 32, decode=False, rngs=nnx.Rngs(0))
    return layer(x.reshape(2, 20, -1), mask=nnx.make_causal_mask(x[:, :, 0, 0]))


def by_equinox(x):
    layer = eqx.nn.MultiheadAttention(4, 32, key=jax.random.key(0))
    return jax.vmap(lambda x: layer(x, x, x, mask=jnp.tril(jnp.ones((20, 20), bool))))(x.reshape(2, 20, -1))


def over_an_image(x):
    x = x.reshape(2, 4, 5, 32)
    scores = jnp.einsum("bhwc,bHWc->bhwHW", x, jnp.sin(x)) / 8
    weights = jax.nn.softmax(scores.reshape(2, 4, 5, 20)).reshape(scores.shape)
    return jnp.einsum("bhwHW,bHWc->bhwc", weights, x)


def divided_last(x):
    scores = jnp.einsum("bthd,bshd->bhts", x, jnp.sin(x))
    terms = jnp.exp(scores - scores.max(-1, keepdims=True)) * jnp.tri(20)
    return jnp.einsum("bhts,bshd->bthd", terms, x) / terms.sum(-1).mT[..., None]


def with_relative_positions(x):
    content = jnp.einsum("bthd,bshd->bhts", x, jnp.sin(x))
    position = jnp.einsum("bthd,sd->bhts", x, x[0, :, 0])
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(content + position), x)


def with_weights_that_nothing_reads(x):
    weights = jax.nn.softmax(x[0, :, 0] @ x[0, :, 1].T)
    jax.lax.scan(lambda c, _: (c, weights.sum()), 0.0, length=2)
    return weights @ x[0, :, 2]


WRITTEN = {
    "jax.nn": by_jax(is_causal=True),
    "jax.nn with a window": by_jax(local_window_size=(3, 2)),
    "jax.nn with lengths": by_jax(query_seq_lengths=np.int32([9, 20]), key_value_seq_lengths=np.int32([20, 5])),
    "jax.nn with a bias": by_jax(bias=normal(3, 1, 4, 20, 20), mask=np.array(normal(4, 2, 1, 20, 20) > 0)),
    "linen": by_linen,
    "nnx": by_nnx,
    "equinox": by_equinox,
    "an image": over_an_image,
    "divided last": divided_last,
    "relative positions": with_relative_positions,
    "unread weights": with_weights_that_nothing_reads,
}


@pytest.mark.parametrize("name", WRITTEN)
def test_libraries_are_found_and_leave_no_exponential_behind(name, small):
    jaxpr = jax.make_jaxpr(fuse(WRITTEN[name]))(normal(0, 2, 20, 4, 8))
    names = [eqn.primitive.name for eqn in jaxpr.eqns]
    assert names.count("fused_attention") == 1 and not {"exp", "custom_jvp_call"} & set(names)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", WRITTEN)
def test_libraries_keep_their_values(name, small):
    check(WRITTEN[name], normal(0, 2, 20, 4, 8))


def squares(fn):
    return lambda arrays, *rest: jnp.sum(fn(arrays, *rest) ** 2)


def along(arrays):
    return jax.tree.map(jnp.cos, arrays)


def jvp(fn):
    return lambda arrays, *rest: jax.jvp(lambda arrays: fn(arrays, *rest), (arrays,), (along(arrays),))


def over_queries(fn):
    def mapped(arrays, *rest):
        return jax.vmap(lambda q: fn(arrays | {"q": q}, *rest))(jnp.stack([arrays["q"], -arrays["q"]]))

    return mapped


def over_masks(fn):
    return lambda arrays, counts, key: jax.vmap(fn, (None, 0, None))(arrays, jnp.stack([counts, counts - 3]), key)


def transposed_twice(fn):
    def again(arrays, *rest):
        y, pull_back = jax.vjp(lambda arrays: fn(arrays, *rest), arrays)
        return jax.linear_transpose(pull_back, y)((along(arrays),))

    return again


TRANSFORMS = {
    "jvp": jvp,
    "vmap of grad": lambda fn: over_queries(with_gradients(fn)),
    "grad of vmap": lambda fn: with_gradients(over_masks(fn)),
    "jvp of grad": lambda fn: jvp(jax.grad(squares(fn))),
    "grad of grad": lambda fn: jax.grad(squares(lambda *args: jax.grad(squares(fn))(*args)["q"])),
    "grad of jvp": lambda fn: jax.grad(squares(lambda *args: jvp(fn)(*args)[1])),
    "transposed twice": transposed_twice,
    "remat outside": lambda fn: with_gradients(jax.checkpoint(fn)),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_around_it(name, small):
    check(EVERYTHING, *EVERYTHING.inputs(), transform=TRANSFORMS[name], tolerance=1e-4)


def attend(x, mask):
    return jax.nn.softmax(jnp.where(mask, x @ jnp.tanh(x).mT / 3, -1e9)) @ x


def causal(x):
    return jnp.tri(x.shape[-2], dtype=bool)


def scanned(x, layer=attend):
    mask = causal(x)
    return jax.lax.scan(lambda x, _: (x + layer(x, mask), None), x, length=2)[0]


def in_shards(x):
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Auto,), devices=jax.devices()[:2])
    return jax.shard_map(attend, mesh=mesh, in_specs=(P("batch"), P()), out_specs=P("batch"))(x, np.tri(20) > 0)


def with_checkpointed_softmax(x):
    weights = jax.checkpoint(lambda q, k: jax.nn.softmax(jnp.where(causal(q), q @ k / 9, -1e9)))(x, x.mT)
    return weights @ jnp.sin(x)


ENCLOSED = {
    "scan of remat": functools.partial(scanned, layer=jax.checkpoint(attend)),
    "scan": scanned,
    "jit": lambda x: jax.jit(attend)(jax.jit(attend)(x, causal(x)), causal(x)),
    "cond": lambda x: jax.lax.cond(x[0, 0, 0] > 0, attend, lambda x, _: x, x, causal(x)),
    "shard_map": in_shards,
    "a part in remat": with_checkpointed_softmax,
}


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", ENCLOSED)
def test_control_flow_around_it(name, small):
    check(ENCLOSED[name], normal(0, 2, 20, 8))


@pytest.mark.parametrize("name", ENCLOSED)
def test_a_constant_causal_mask_needs_no_array(name, small):
    found = named("fused_attention", fuse(ENCLOSED[name]), normal(0, 2, 20, 8))
    assert found and all(len(eqn.invars) == 3 for eqn in found)


def test_repeated_heads_are_not_repeated(small):
    for heads in ("repeated", "tiled"):
        variant = Variant(heads=heads)
        (eqn,) = named("fused_attention", fuse(variant), *variant.inputs())
        assert [x.aval.shape for x in eqn.invars] == [(2, 2, 2, 24, 8), (2, 2, 24, 8), (2, 2, 24, 8)]


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))


@jax.custom_vjp
def scaled_backward(x, by):
    return x + 0


scaled_backward.defvjp(lambda x, by: (x, by), lambda by, g: (g * by.max(), None))


def _returned(q, k, v):
    weights = jax.nn.softmax(q @ k.T)
    return jnp.concatenate([weights @ v, weights], 1)


def _read_by_a_derivative(q, k, v):
    weights = jax.nn.softmax(q @ k.T)
    return scaled_backward(weights @ v, weights)


def _with_epsilon(q, k, v):
    terms = jnp.exp(q @ k.T)
    return terms / (terms.sum(-1, keepdims=True) + 1) @ v


def _sum_held(q, k, v):
    terms = jnp.exp(q @ k.T)
    return terms / jax.lax.stop_gradient(terms.sum(-1, keepdims=True)) @ v


def _sum_across(q, k, v):
    terms = jnp.exp(q @ k.T)
    return terms / terms.sum(-1) @ v


def _printed(q, k, v):
    weights = jax.nn.softmax(q @ k.T)
    jax.debug.callback(lambda _: None, weights.max())
    return weights @ v


LEFT = {
    "returned weights": (_returned, "also reads"),
    "weights that a derivative reads": (_read_by_a_derivative, "own derivative"),
    "printed weights": (_printed, "also reads"),
    "over the queries": (lambda q, k, v: jax.nn.softmax(q @ k.T, 0) @ v, "over the keys"),
    "a sum across": (_sum_across, "over the keys"),
    "an epsilon": (_with_epsilon, "not provably"),
    "a sum that is held": (_sum_held, "not provably"),
    "squared weights": (lambda q, k, v: jax.nn.softmax(q @ k.T) ** 2 @ v, "not provably"),
    "shifted weights": (lambda q, k, v: (jax.nn.softmax(q @ k.T) + 0.1) @ v, "not provably"),
    "held weights": (lambda q, k, v: jax.lax.stop_gradient(jax.nn.softmax(q @ k.T)) @ v, "not provably"),
    "a reversed gradient": (lambda q, k, v: jax.nn.softmax(reversed_gradient(q @ k.T)) @ v, "own derivative"),
    "reversed queries": (lambda q, k, v: jax.nn.softmax(reversed_gradient(q) @ k.T) @ v, "own derivative"),
    "8-bit weights": (
        lambda q, k, v: jax.nn.softmax(q @ k.T).astype(jnp.float8_e4m3fn).astype(jnp.float32) @ v,
        "8 bits",
    ),
    "a backward pass": (jax.grad(lambda q, k, v: (jax.nn.softmax(q @ k.T) @ v).var()), "jax.grad outside"),
}


@pytest.mark.parametrize("name", LEFT)
def test_what_is_not_provably_equal_stays_as_written(name, small):
    fn, reason = LEFT[name]
    args = qkv(12, 4)
    assert not is_fused(fn, *args)
    is_found, why = outcomes(fn, *args)[0]
    assert not is_found and reason in why


def test_small_attention_and_decoding_stay_as_written():
    def fn(q, k):
        return jax.nn.softmax(q @ k.T) @ k

    for rows, columns, expected in [(128, 128, False), (1, 2**17, False), (256, 256, True), (4096, 77, True)]:
        q, k = (jax.ShapeDtypeStruct((n, 8), jnp.float32) for n in (rows, columns))
        assert is_fused(fn, q, k) == expected
    assert outcomes(fn, *qkv(128, 8)[:2]) == [(False, "it is small")]


def test_explain_says_how_it_is_fused(small):
    capped = Variant(cap=True)
    assert "fused: cuDNN's attention" in str(jsa.fp8.explain(CAUSAL)(*CAUSAL.inputs())[0])
    assert outcomes(capped, *capped.inputs()) == [(True, "a block at a time, since cuDNN lacks the tanh of its scores")]
    converted = jsa.fp8.explain(CAUSAL, jsa.fp8.Recipe(attention=True))(*CAUSAL.inputs())
    assert [(each.converted, each.fused) for each in converted] == [(True, False)] * 2


def test_autocast_fuses_unless_it_is_told_not_to(small):
    def model(w, x):
        return attend(x @ w, causal(x))

    args = normal(0, 8, 8), normal(1, 2, 20, 8)
    assert named("fused_attention", jsa.fp8.autocast(model), *args)
    assert not named("fused_attention", jsa.fp8.autocast(model, fuse=False), *args)
    fused, plain = (jax.jit(with_gradients(jsa.fp8.autocast(model, fuse=each)))(*args) for each in (True, False))
    assert error(fused[1], plain[1]) < 1e-5 and error(fused[0], plain[0]) < 0.02


def test_scores_that_outweigh_a_mask_still_count(small):
    def fn(x):
        return jax.nn.softmax(x @ x[::-1].T + jnp.where(causal(x), 0, -1e4)) @ x

    x = normal(0, 24, 8, scale=100)
    assert error(jax.jit(fuse(fn))(x), fn(x)) < 1e-3


def test_an_infinite_score_is_not_hidden(small):
    x = normal(0, 24, 8)
    bias = jnp.zeros((24, 24)).at[3, 2].set(jnp.inf).at[20, 9].set(jnp.nan)
    check(lambda x, bias: jax.nn.softmax(x @ x.T + bias) @ x, x, bias, transform=lambda fn: fn)


@pytest.mark.parametrize(
    ("mask", "expected"), [("causal", 36), ("window", 15), ("segments", 32), ("blind row", 36 + 7)]
)
def test_tiles_that_are_masked_whole_are_skipped(mask, expected, small, monkeypatch):
    visits = []
    once = blocks.Blocks._once

    def counted(self, terms, tile, column):
        jax.debug.callback(visits.append, column)
        return once(self, terms, tile, column)

    def fn(x, i):
        j = i.T
        masks = {"causal": j <= i, "window": (j <= i) & (j > i - 8), "segments": i // 32 == j // 32, "blind row": j < i}
        return attend(x, masks[mask])

    monkeypatch.setattr(blocks.Blocks, "_once", counted)
    jax.jit(fuse(fn))(normal(0, 64, 8), jnp.arange(64)[:, None]).block_until_ready()
    jax.effects_barrier()
    assert len(visits) == expected


@pytest.mark.optimized
def test_the_memory_of_a_gradient_is_linear_in_the_length():
    def temporaries(length):
        x = jax.ShapeDtypeStruct((1, length, 4, 32), jnp.float32)
        loss = fuse(lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True).var())
        return jax.jit(jax.grad(loss, (0, 1, 2))).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(2**16) < 2**16 * 4 * 32 * 4 * 16  # 16 arrays like the queries; the scores would be 2,048


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float64])
def test_any_precision(dtype, small):
    with jax.enable_x64(dtype == jnp.float64):
        args = EVERYTHING.inputs(dtype)
        got = jax.jit(with_gradients(fuse(EVERYTHING)))(*args)
        assert all(x.dtype == dtype for x in got[0].values())
        wide = jax.tree.map(lambda x: x.astype(jnp.promote_types(dtype, jnp.float32)), args[0])
        want = jax.jit(with_gradients(EVERYTHING))(wide, *args[1:])
        assert error((got[0]["q"], got[0]["bias"]), (want[0]["q"], want[0]["bias"])) < 10 * float(jnp.finfo(dtype).eps)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("size", [1e-12, 1.0])
def test_scalify_runs_it_in_bfloat16_as_a_gpu_does(size, small):
    arrays, *rest = EVERYTHING.inputs()
    stored = half(arrays | {"v": arrays["v"] * size})
    step = with_gradients(fuse(lambda *args: EVERYTHING(*args) / size))
    want = jax.jit(step)(jsa.tree.map(jsa.asarray, stored), *rest)
    with jsa.ScalifyConfig(gpu_rounding=True):
        got = jax.jit(jsa.scalify(step))(stored, *rest)
    assert_same(got, want, 0.02)
    assert error(got[1], want[1]) > 1e-3


def test_asked_for_precision_is_kept_under_scalify(small):
    arrays, *rest = CAUSAL.inputs()
    stored = half(arrays)
    with jsa.ScalifyConfig(gpu_rounding=True), jax.default_matmul_precision("highest"):
        got = jax.jit(fuse(lambda *args: jsa.lax.stop_scaling(CAUSAL(*args), jnp.float32)))(stored, *rest)
    assert error(got, CAUSAL(jsa.tree.map(jsa.asarray, stored), *rest)) < 1e-5


def test_a_bias_of_tracked_times_is_not_rounded(small):
    def fn(x, times):
        times = jnp.cumsum(jnp.abs(times))
        return jax.nn.softmax(x @ x.T / 8 - jnp.abs(times[:, None] - times)) @ x

    (eqn,) = named("fused_attention", fuse(fn), normal(0, 24, 8), normal(1, 24))
    assert eqn.params["rounded"] == (0, 1, 2) and len(eqn.invars) == 5


def test_a_call_without_jit_builds_no_scores(small):
    x = normal(0, 20, 8)
    with jax.disable_jit():
        assert error(fuse(attend)(x, causal(x)), attend(x, causal(x))) < 1e-5


def test_symbolic_lengths_stay_as_written_and_others_can_be_exported(small):
    fn = jax.jit(fuse(lambda x: jax.nn.softmax(x @ x.T) @ x))
    x = normal(0, 20, 8)
    for shape in (jax.export.symbolic_shape("n, 8"), x.shape):
        exported = jax.export.export(fn, platforms=["cpu", "cuda", "tpu"])(jax.ShapeDtypeStruct(shape, x.dtype))
        assert error(exported.call(x), fn(x)) < 1e-5


def test_fuse_refuses_what_is_no_function():
    with pytest.raises(TypeError, match="takes a function"):
        fuse(3)


SPECS = {"data and tensor": P("x", None, "y"), "sequence": P(None, ("x", "y")), "depth": P("x", None, None, "y")}


@pytest.mark.sampled(7)
@pytest.mark.parametrize("kind", ["partitioner", "auto", "explicit"])
@pytest.mark.parametrize("spec", SPECS)
def test_sharded_arrays(spec, kind, small, monkeypatch):
    """The partitioner is what a machine with cuDNN uses. It runs the blocks here."""
    if kind == "explicit" and spec != "data and tensor":
        pytest.skip("JAX refuses the plain program")
    monkeypatch.setattr(cudnn, "is_installed", lambda: kind != "auto")
    variant = Variant(heads="repeated" if kind != "explicit" else "own", bias="by key", band="numpy")
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit if kind == "explicit" else AxisType.Auto,) * 2)
    arrays, *rest = variant.inputs()
    want = jax.jit(with_gradients(variant))(arrays, *rest)
    arrays |= {name: jax.device_put(arrays[name], NamedSharding(mesh, SPECS[spec])) for name in "qkv"}
    with jax.set_mesh(mesh):
        step = jax.jit(with_gradients(fuse(variant)))
        assert_same(step(arrays, *rest), want, 1e-5)
        if kind == "partitioner" and spec == "data and tensor":
            assert "all-gather" not in step.lower(arrays, *rest).compile().as_text()


def test_a_layer_of_ours_uses_it_and_other_transforms_see_inside(small):
    layer = jsa.nn.MultiHeadAttention.init(jax.random.key(0), 32, 4, num_kv_heads=2, causal=True)
    x = normal(0, 2, 20, 32)

    def call(layer, x):
        return layer(x)

    (eqn,) = named("fused_attention", call, layer, x)
    assert len(eqn.invars) == 3
    assert [is_found for is_found, _ in outcomes(call, layer, x)] == [True]
    for changed in (jsa.rewrite(call, jsa.HIGHEST_PRECISION), jsa.fp8.autocast(call, jsa.fp8.Recipe(attention=True))):
        assert "fused_attention" not in [eqn.primitive.name for eqn in equations(changed, layer, x)]
    assert named("fused_attention", jsa.rewrite(call, {"sin": jnp.cos}), layer, x)
    assert "exp" in [row.name for row in jsa.ops.report(jsa.scalify(call))(half(layer), x).rows]
