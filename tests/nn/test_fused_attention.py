"""Where `MultiHeadAttention` uses cuDNN, and that it means the same there."""

import contextlib
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cudnn_support import BOTH, BOTH_WITH_BIAS, FORWARD, as_if_on_a_gpu, kernels, lowered, needs_gpu
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import error, half, named, normal, value

import jax_scalify as jsa
from jax_scalify import nn
from jax_scalify.nn import _fused

pytestmark = [pytest.mark.filterwarnings("error::jax_scalify.MissingRuleWarning"), pytest.mark.slow, pytest.mark.cuda]

LENGTH, FEATURES = 16, 64
MASK = np.random.RandomState(0).rand(2, 1, LENGTH, LENGTH) < 0.6
MASK[:, :, 3] = False
MASK[:, :, 0, 0] = False  # with a causal mask, this row sees nothing either


@pytest.fixture(autouse=True)
def installed():
    with as_if_on_a_gpu():
        yield


def without_cudnn():
    return mock.patch.object(_fused, "has_cudnn", lambda: False)


def inputs(shape=(2, LENGTH), features=FEATURES, causal=True):
    layer = nn.MultiHeadAttention.init(jax.random.key(0), features, 4, num_kv_heads=2, causal=causal, use_bias=False)
    return layer, normal(1, *shape, features)


def cast(tree, dtype=jnp.bfloat16):
    return jax.tree.map(lambda x: x.astype(dtype), tree)


def call(layer, x):
    return layer(x)


def masked(layer, x):
    return layer(x, mask=MASK)


def loss(fn=call):
    return lambda layer, x: jnp.sum(jnp.sin(fn(layer, x).astype(jnp.float32)))


def step(fn=call):
    return jax.value_and_grad(loss(fn), (0, 1))


def scanned(layer, x):
    return jax.lax.scan(lambda x, _: (x + layer(x), None), x, length=2)[0]


def per_shard(devices, fn=call):
    mesh = jax.make_mesh((len(devices),), ("batch",), (AxisType.Auto,), devices=devices)
    return jax.shard_map(fn, mesh=mesh, in_specs=(P(), P("batch")), out_specs=P("batch"))


STEPS = {
    "grad": step(),
    "mask": step(masked),
    "remat": step(jax.checkpoint(call)),
    "scan": step(scanned),
    "vmap": step(jax.vmap(call, (None, 0))),
    "vmap of grad": jax.vmap(step(), (None, 0)),
    "vmap of masks": step(lambda layer, x: jax.vmap(lambda mask: layer(x, mask=mask))(MASK)),
    "jvp": lambda layer, x: jax.jvp(layer, (x,), (jnp.cos(x),)),
    "jvp of grad": lambda layer, x: jax.jvp(lambda x: jax.grad(loss(), 1)(layer, x), (x,), (jnp.cos(x),)),
    "grad of grad": step(lambda layer, x: jax.grad(loss(masked), 1)(layer, x) / 8),
    "grad of jvp": step(lambda layer, x: jax.jvp(layer, (x,), (jnp.cos(x),))[1] / 8),
}


def check(fn, operands, store, tolerance=0.03):
    """Compare with float32 attention on the stored values."""
    stored = store(operands)
    with without_cudnn(), jax.default_matmul_precision("highest"):
        want = jax.jit(lambda *args: fn(*args))(*jsa.tree.map(lambda x: value(x).astype(np.float32), stored))
    got = jax.jit(jsa.scalify(fn) if store is half else lambda *args: fn(*args))(*stored)
    # The loss is a sum of terms that cancel.
    pairs = [(a, b) for a, b in zip(jsa.tree.leaves(got), jax.tree.leaves(want), strict=True) if b.ndim > 1]
    assert error(*zip(*pairs, strict=True)) < tolerance


def test_16_bit_arrays_reach_cudnn_in_their_own_dtype():
    assert kernels(step(), *cast(inputs())) == BOTH
    assert kernels(step(), *cast(inputs(), jnp.float16)) == {x.replace("bf16", "f16") for x in BOTH}


@pytest.mark.parametrize("name", ["grad", "mask", "remat", "scan", "vmap"])
def test_narrow_storage_reaches_cudnn_in_bfloat16(name):
    assert kernels(jsa.scalify(STEPS[name]), *half(inputs())) == (BOTH_WITH_BIAS if name == "mask" else BOTH)


def test_the_program_has_no_conditional_and_no_scores():
    text = lowered(jsa.scalify(step()), *half(inputs((2, 24))))
    assert "stablehlo.case" not in text and "24x24" not in text


def test_the_shards_of_a_shard_map_reach_cudnn():
    fn = step(per_shard(jax.devices("cpu")[:2]))
    assert kernels(fn, *cast(inputs())) == kernels(jsa.scalify(fn), *half(inputs())) == BOTH


UNCHANGED = {
    "float32": lambda: (step(), *inputs()),
    "float16 with a mask": lambda: (step(masked), *cast(inputs(), jnp.float16)),
    "heads of 4": lambda: (jsa.scalify(call), *half(inputs(features=16))),
    "heads of 136": lambda: (call, *cast(inputs(features=544))),
    "one position": lambda: (call, *cast(inputs((2, 1)))),
    "no batch": lambda: (call, *cast(inputs((0, LENGTH)))),
    "an odd length with a mask": lambda: (lambda layer, x: layer(x, mask=True), *cast(inputs((2, 5)))),
    "a cache": lambda: (lambda layer, x: layer(x, cache=layer.init_cache(32, (2,))), *cast(inputs())),
}


@pytest.mark.parametrize("name", UNCHANGED)
def test_the_program_is_unchanged_where_cudnn_does_not_apply(name):
    fn, *operands = UNCHANGED[name]()
    with without_cudnn():
        before = lowered(fn, *operands)
    assert lowered(fn, *operands) == before


@pytest.mark.parametrize("store", [lambda x: x, lambda x: jsa.quantize(x, jnp.float32)], ids=["plain", "float32"])
def test_scalify_on_float32_keeps_float32_attention(store):
    operands = store(inputs())
    assert not re.search("cudnn|f16", lowered(jsa.scalify(step()), *operands).split("\n", 1)[1])
    with without_cudnn():
        want = jax.jit(jsa.scalify(step()))(*operands)
    assert error(jax.jit(jsa.scalify(step()))(*operands), want) < 1e-5


def test_nothing_is_staged_without_a_gpu():
    assert named("fused_attention", jsa.scalify(call), *half(inputs()))
    with without_cudnn():
        assert not named("fused_attention", jsa.scalify(call), *half(inputs()))


@pytest.mark.parametrize("name", STEPS)
def test_the_same_function_runs_on_the_cpu(name):
    with jax.default_device(jax.devices("cpu")[0]):
        check(STEPS[name], inputs(), half, 0.01)


def test_a_call_without_jit():
    layer, x = cast(inputs())
    with without_cudnn():
        want = layer(x)
    for context in (contextlib.nullcontext(), jax.disable_jit()):
        with context:
            assert error(layer(x), want) < 0.02


def test_a_gradient_outside_scalify():
    fn = step(lambda layer, x: jsa.scalify(call)(*half((layer, x))).to_array())
    check(fn, inputs(), lambda x: x)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_arrays_keep_the_plain_program(kind):
    mesh = jax.make_mesh((2,), ("axis",), (kind,), devices=jax.devices("cpu")[:2])
    layer, x = cast(inputs())
    operands = jax.device_put((layer, x), (NamedSharding(mesh, P()), NamedSharding(mesh, P("axis"))))
    assert not named("fused_attention", call, *operands)


def test_a_program_that_turns_out_to_be_sharded_has_no_cudnn():
    mesh = jax.make_mesh((2,), ("axis",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    fn = jax.jit(call, out_shardings=NamedSharding(mesh, P(None, "axis")))
    assert kernels(fn, *cast(inputs())) == set()


def test_the_layer_can_be_exported():
    layer, x = cast(inputs())
    assert "__cudnn" not in jax.export.export(jax.jit(lambda x: layer(x)), platforms=["cuda"])(x).mlir_module()


def with_autocast(recipe, inside):
    return jsa.fp8.autocast(step(), recipe) if inside else step(jsa.fp8.autocast(call, recipe))


@pytest.mark.parametrize("inside", [False, True], ids=["grad outside", "grad inside"])
@pytest.mark.parametrize("attention", [False, True])
def test_autocast_keeps_cudnn_unless_it_converts_attention(attention, inside):
    fn = jsa.scalify(with_autocast(jsa.fp8.Recipe(attention=attention), inside))
    assert kernels(fn, *half(inputs())) == (set() if attention else BOTH)


@pytest.mark.parametrize("scaling", ["current", "delayed", "propagated"])
def test_attention_in_fp8_is_unchanged(scaling):
    fn = with_autocast(jsa.fp8.Recipe(attention=True, scaling=scaling), inside=False)

    def run():
        if scaling == "delayed":
            return jax.jit(jsa.scalify(jsa.fp8.with_history(fn)))(None, *half(inputs()))[0]
        return jax.jit(jsa.scalify(fn))(*half(inputs()))

    with without_cudnn():
        want = run()
    assert error(run(), want) < 1e-3


def test_a_rewrite_reaches_the_matmuls():
    assert kernels(jsa.rewrite(call, jsa.HIGHEST_PRECISION), *cast(inputs())) == set()
    assert kernels(jsa.rewrite(call, {"sin": jnp.cos}), *cast(inputs())) == {FORWARD}


def test_explain_lists_attention():
    listed = jsa.fp8.explain(call)(*half(inputs()))
    assert [each.skipped for each in listed].count("attention") == 2


def test_a_report_shows_the_operations_inside_attention():
    def names():
        return [row.name for row in jsa.ops.report(jsa.scalify(call))(*half(inputs())).rows]

    with without_cudnn():
        want = names()
    assert names() == want


@needs_gpu
@pytest.mark.parametrize("store", [half, cast], ids=["scaled", "bfloat16"])
@pytest.mark.parametrize("name", STEPS)
def test_cudnn_matches_float32(name, store):
    check(STEPS[name], inputs(), store, 0.03 if store is half else 0.06)


@needs_gpu
@pytest.mark.parametrize(
    ("shape", "keys", "features", "causal", "mask"),
    [
        ((7,), 13, 32, True, None),
        ((2, 3, 13), 7, 96, True, None),
        ((2, 6), 10, 512, False, (10,)),
        ((2, 3, 10), 6, 160, True, (2, 1, 4, 10, 6)),
        ((2, 2), 130, 256, False, (2, 1, 1, 130)),
        ((2, 6), 6, 64, False, (6, 1)),
    ],
)
def test_cudnn_with_a_context_of_any_shape(shape, keys, features, causal, mask):
    mask = mask and np.random.RandomState(1).rand(*mask) < 0.7
    context = normal(2, *shape[:-1], keys, features)
    fn = step(lambda layer, x: layer(x, context=context.astype(x.dtype), mask=mask))
    assert kernels(fn, *cast(inputs(shape, features, causal)))
    check(fn, inputs(shape, features, causal), cast)


@needs_gpu
def test_cudnn_in_float16_in_a_shard_map():
    check(step(per_shard(jax.devices()[:1])), inputs(), lambda tree: cast(tree, jnp.float16), 0.01)


@needs_gpu
def test_cudnn_gives_zeros_for_a_row_that_is_masked_whole():
    y = value(jax.jit(jsa.scalify(masked))(*half(inputs())))
    assert not y[:, [0, 3]].any() and y[:, -1].all()


@needs_gpu
def test_the_compiled_step_calls_cudnn_once_each_way():
    text = jax.jit(jsa.scalify(step())).lower(*half(inputs())).compile().as_text()
    assert re.findall(r'custom_call_target="__cudnn\$fmha(\w+)"', text) == ["Softmax", "SoftmaxBackward"]
    assert " conditional(" not in text
