"""`jax.nn.dot_product_attention(implementation="cudnn")` under `scalify`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cudnn_support import BOTH, BOTH_WITH_BIAS, FORWARD, kernels, lowered, needs_cudnn, needs_gpu
from support import error, half, named, normal, value

import jax_scalify as jsa

pytestmark = [
    pytest.mark.filterwarnings("error::jax_scalify.MissingRuleWarning"),
    pytest.mark.slow,
    pytest.mark.cuda,
    needs_cudnn,
]

BATCH, LENGTH, HEADS, DEPTH = 2, 64, 4, 16
MASK = (np.random.RandomState(0).rand(BATCH, 1, LENGTH, LENGTH) < 0.5) | np.eye(LENGTH, dtype=bool)
LENGTHS = np.array([LENGTH, 40], np.int32)
OPTIONS = {
    "none": {},
    "causal": {"is_causal": True},
    "mask": {"mask": MASK},
    "lengths": {"query_seq_lengths": LENGTHS, "key_value_seq_lengths": LENGTHS},
}


def inputs(*lead, bias=False, length=LENGTH):
    """q, k, v and perhaps a bias, with grouped heads. Only the bias fits float16."""
    shapes = [(HEADS, 2.0**-30), (HEADS // 2, 2.0**30), (HEADS // 2, 1e10)]
    qkv = [normal(i, *lead, BATCH, length, heads, DEPTH, scale=scale) for i, (heads, scale) in enumerate(shapes)]
    return [*qkv, normal(3, 1, HEADS, length, length)] if bias else qkv


def cudnn(*operands, dtype=jnp.float16, **options):
    narrow = [x.astype(dtype) for x in operands]
    return jax.nn.dot_product_attention(*narrow, implementation="cudnn", **options).astype(jnp.float32)


def plain(*operands, **options):
    with jax.default_matmul_precision("highest"):
        return jax.nn.dot_product_attention(*operands, **options)


def with_gradients(attend):
    def loss(*operands):
        y = attend(*operands)
        return jnp.sum(y * normal(9, *y.shape)), y

    return lambda *operands: jax.grad(loss, range(len(operands)), has_aux=True)(*operands)


def scanned(attend):
    return lambda *operands: jax.lax.scan(lambda _, xs: (None, attend(*xs)), None, operands)[1]


TRANSFORMS = {"remat": (jax.checkpoint, ()), "scan": (scanned, (2,)), "vmap": (jax.vmap, (2,))}


def outside(attend):
    """The gradient is taken outside `scalify`."""
    return with_gradients(lambda *operands: jsa.scalify(attend)(*half(operands)).to_array())


def projected(attend):
    return lambda q, k, v, w: attend(q, k, v @ w)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize(
    ("option", "expected"), [("causal", BOTH), ("mask", BOTH_WITH_BIAS), ("lengths", {f"{x} i32 i32" for x in BOTH})]
)
def test_the_kernels_get_bfloat16(dtype, option, expected):
    step = jsa.scalify(with_gradients(partial(cudnn, dtype=dtype, **OPTIONS[option])))
    assert kernels(step, *half(inputs())) == expected


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_kernels_get_bfloat16_under_a_transform(name):
    transform, lead = TRANSFORMS[name]
    assert kernels(jsa.scalify(with_gradients(transform(cudnn))), *half(inputs(*lead))) == BOTH


def test_the_kernels_get_bfloat16_from_a_gradient_outside():
    assert kernels(outside(cudnn), *inputs()) == BOTH


def test_plain_operands_follow_a_scaled_one():
    q, k, v, bias = inputs(bias=True)
    assert kernels(jsa.scalify(with_gradients(cudnn)), q, k, half(v), bias) == BOTH_WITH_BIAS


def test_the_fallback_lowers_too():
    rules = {f"dot_product_attention_{way}_wrapper": jsa.extend.override(jsa.extend.fallback) for way in ("fwd", "bwd")}
    with jsa.extend.using_rules(rules):
        assert kernels(jsa.scalify(with_gradients(cudnn)), *half(inputs())) == BOTH


def test_autocast_leaves_the_kernels_alone():
    step = jsa.scalify(with_gradients(jsa.fp8.autocast(projected(cudnn))))
    operands = half([*inputs(), normal(4, DEPTH, DEPTH)])
    assert kernels(step, *operands) == BOTH and "f8E4M3" in lowered(step, *operands)


def test_operands_are_not_measured():
    forward = jsa.scalify(lambda *operands: jsa.internal.unscaled(cudnn(*operands)))
    assert kernels(forward, *half(inputs())) == {FORWARD}
    assert "stablehlo.reduce(" not in lowered(forward, *half(inputs()))


def test_a_loop_keeps_the_statistics_in_float32():
    operands = half(inputs(2, length=512))
    forward, _ = named("scan", jsa.scalify(with_gradients(scanned(cudnn))), *operands)
    assert [y.aval.dtype for y in forward.outvars if y.aval.shape == (2, BATCH, HEADS, 512)] == [jnp.float32]


def check(step, reference, operands, store=half):
    stored = store(operands)
    want = jax.jit(reference)(*(jnp.asarray(value(x), jnp.float32) for x in stored))
    assert error(jax.jit(step)(*stored), want) < 0.015


@needs_gpu
@pytest.mark.parametrize("option", OPTIONS)
def test_values_and_gradients_beyond_float16(option):
    attend, reference = partial(cudnn, **OPTIONS[option]), partial(plain, **OPTIONS[option])
    check(jsa.scalify(with_gradients(attend)), with_gradients(reference), inputs())


@needs_gpu
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_a_scaled_bias_beside_a_mask(dtype):
    attend = partial(cudnn, dtype=dtype, mask=MASK)
    check(jsa.scalify(with_gradients(attend)), with_gradients(partial(plain, mask=MASK)), inputs(bias=True))


@needs_gpu
def test_a_float32_bias():
    def attend(q, k, v, bias):
        narrow = [x.astype(jnp.bfloat16) for x in (q, k, v)]
        return jax.nn.dot_product_attention(*narrow, bias, implementation="cudnn").astype(jnp.float32)

    check(jsa.scalify(with_gradients(attend)), with_gradients(plain), inputs(bias=True))


@needs_gpu
def test_only_the_values_are_scaled():
    q, k, v = inputs()
    operands = [q * 2.0**30, k * 2.0**-30, v]
    check(jsa.scalify(with_gradients(cudnn)), with_gradients(plain), operands, lambda xs: [*xs[:2], half(xs[2])])


@needs_gpu
def test_a_float16_mask_hides_scores_beyond_float16():
    q, k, v = inputs()
    attend = partial(cudnn, mask=np.eye(LENGTH, dtype=bool))
    check(jsa.scalify(attend), lambda q, k, v: jnp.repeat(v, 2, axis=2), [q * 1e6, k, v])


@needs_gpu
@pytest.mark.parametrize("name", TRANSFORMS)
def test_values_and_gradients_under_a_transform(name):
    transform, lead = TRANSFORMS[name]
    check(jsa.scalify(with_gradients(transform(cudnn))), with_gradients(transform(plain)), inputs(*lead, length=512))


@needs_gpu
def test_a_gradient_outside():
    check(outside(cudnn), with_gradients(plain), inputs(), store=list)


@needs_gpu
def test_values_and_gradients_under_autocast():
    def reference(q, k, v, w):
        return plain(q, k, jsa.fp8.autocast(jnp.matmul)(v, w))

    operands = half([*inputs(), normal(4, DEPTH, DEPTH)])
    got = jax.jit(jsa.scalify(with_gradients(jsa.fp8.autocast(projected(cudnn)))))(*operands)
    assert error(got, jax.jit(jsa.scalify(with_gradients(reference)))(*operands)) < 0.05
