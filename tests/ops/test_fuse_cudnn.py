"""Where fused attention becomes cuDNN's call, and that it means the same there.

Without a GPU, the values come from a model of cuDNN's two kernels. All that is around them is real.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_variants import LOWEST, Variant, assert_same, at_small_sizes, with_gradients
from cudnn_support import BOTH, BOTH_WITH_BIAS, FORWARD, cudnn_or_its_model, kernels, lowered, needs_cudnn, needs_gpu
from jax import P
from jax.sharding import AxisType, NamedSharding
from support import half, normal

import jax_scalify as jsa
from jax_scalify import nn
from jax_scalify.ops import fuse

pytestmark = [
    pytest.mark.filterwarnings("error::jax_scalify.MissingRuleWarning"),
    pytest.mark.slow,
    pytest.mark.cuda,
    needs_cudnn,
]

LENGTH, FEATURES = 16, 64
MASK = np.random.RandomState(0).rand(2, 1, LENGTH, LENGTH) < 0.6
MASK[:, :, 3] = False


@pytest.fixture(autouse=True)
def small():
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    with at_small_sizes():
        yield


def inputs(shape=(2, LENGTH), features=FEATURES, causal=True):
    layer = nn.MultiHeadAttention.init(jax.random.key(0), features, 4, num_kv_heads=2, causal=causal, use_bias=False)
    return layer, normal(1, *shape, features)


def cast(tree, dtype=jnp.bfloat16):
    return jax.tree.map(lambda x: x.astype(dtype), tree)


def call(layer, x):
    return layer(x)


def masked(layer, x):
    return layer(x, mask=MASK)


def step(fn=call):
    return jax.value_and_grad(lambda *args: jnp.sum(jnp.sin(fn(*args).astype(jnp.float32))), (0, 1))


def scanned(layer, x):
    return jax.lax.scan(lambda x, _: (x + layer(x), None), x, length=2)[0]


def per_shard(layer, x):
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    return jax.shard_map(call, mesh=mesh, in_specs=(P(), P("batch")), out_specs=P("batch"))(layer, x)


STEPS = {
    "grad": step(),
    "mask": step(masked),
    "remat": step(jax.checkpoint(call)),
    "scan": step(scanned),
    "vmap": step(jax.vmap(call, (None, 0))),
    "shard_map": step(per_shard),
}


def test_16_bit_arrays_reach_cudnn_in_their_own_dtype():
    assert kernels(step(), *cast(inputs())) == BOTH
    assert kernels(step(), *cast(inputs(), jnp.float16)) == {x.replace("bf16", "f16") for x in BOTH}


@pytest.mark.parametrize("name", STEPS)
def test_narrow_storage_reaches_cudnn_in_bfloat16(name):
    assert kernels(jsa.scalify(STEPS[name]), *half(inputs())) == (BOTH_WITH_BIAS if name == "mask" else BOTH)


@pytest.mark.parametrize("name", ["grad", "scan"])
def test_the_program_has_no_conditional_and_no_scores_and_one_call_each_way(name):
    text = lowered(jsa.scalify(STEPS[name]), *half(inputs((2, 24))))
    assert "stablehlo.case" not in text and "24x24" not in text
    assert sorted(re.findall(r"custom_call @\"?__cudnn\$fmha(\w+)", text)) == ["Softmax", "SoftmaxBackward"]


def test_a_window_needs_no_array():
    variant = Variant(band="window", masking="added", filling=-1e4)
    text = lowered(with_gradients(fuse(variant)), *variant.inputs(jnp.bfloat16))
    assert "sliding_window_length\\22: 6" in text and "Bias" not in text


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("is_masked", [False, True])
def test_every_shape_lowers_under_jaxs_own_checks(causal, is_masked):
    for rows, columns, depth in [(15, 15, 8), (16, 15, 64), (15, 16, 12), (16, 16, 12), (16, 30, 128), (16, 16, 136)]:

        def attend(q, k, mask, causal=causal):
            return jax.nn.dot_product_attention(q, k, k, mask=mask if is_masked else None, is_causal=causal)

        q, k = (jax.ShapeDtypeStruct((2, n, 2, depth), jnp.bfloat16) for n in (rows, columns))
        found = kernels(step(fuse(attend)), q, k, jax.ShapeDtypeStruct((2, 1, rows, columns), bool))
        is_even = (rows % 2 == 0 and columns % 2 == 0) or (causal and rows == columns)  # which is padded
        if depth <= 128:
            assert bool(found) == is_even, (rows, columns, depth)


NOT_FOR_CUDNN = {
    "float32": lambda: (step(), *inputs()),
    "float32 under scalify": lambda: (jsa.scalify(step()), *jsa.quantize(inputs(), jnp.float32)),
    "float16 with a mask": lambda: (step(masked), *cast(inputs(), jnp.float16)),
    "the highest precision": lambda: (jax.default_matmul_precision("highest")(jsa.scalify(step())), *half(inputs())),
    "a rewrite of the products": lambda: (jsa.rewrite(call, jsa.HIGHEST_PRECISION), *cast(inputs())),
    "widened by the program": lambda: (
        jsa.scalify(fuse(lambda x: jax.nn.dot_product_attention(*[x.astype(jnp.float32)] * 3))),
        jsa.quantize(normal(0, 2, 16, 2, 8).astype(jnp.bfloat16), jnp.float16),
    ),
}


@pytest.mark.parametrize("name", NOT_FOR_CUDNN)
def test_what_must_not_be_rounded_or_cannot_be_masked_stays_away(name):
    assert not kernels(*NOT_FOR_CUDNN[name]())


def test_another_rewrite_keeps_cudnn():
    assert kernels(jsa.rewrite(call, {"sin": jnp.cos}), *cast(inputs())) == {FORWARD}


def test_the_layer_can_be_exported():
    layer, x = cast(inputs())
    assert "__cudnn" not in jax.export.export(jax.jit(lambda x: layer(x)), platforms=["cuda"])(x).mlir_module()


@pytest.mark.parametrize("inside", [False, True], ids=["grad outside", "grad inside"])
@pytest.mark.parametrize("attention", [False, True])
def test_autocast_keeps_cudnn_unless_it_converts_attention(attention, inside):
    recipe = jsa.fp8.Recipe(attention=attention)
    fn = jsa.fp8.autocast(step(), recipe) if inside else step(jsa.fp8.autocast(call, recipe))
    assert kernels(jsa.scalify(fn), *half(inputs())) == (set() if attention else BOTH)


def check(variant, place=lambda arrays: arrays, transform=with_gradients):
    """Compare the fused variant on FP16 arrays with the plain one in float32. Returns the calls of the model."""
    arrays, *rest = variant.inputs()
    stored = half(arrays)
    with jax.default_matmul_precision("highest"):
        want = jax.jit(transform(variant))(jsa.tree.map(jsa.asarray, stored), *rest)
    with cudnn_or_its_model() as calls:
        got = jax.jit(jsa.scalify(transform(fuse(variant))))(place(stored), *rest)
    assert_same(got, want, 0.03)
    return calls


VARIANTS = {
    "causal": Variant(heads="repeated", band="tril", filling=-np.inf),
    "odd, with a temperature": Variant((19, 19), "tiled", band="numpy", scale="learned", masking="multiplied"),
    "window": Variant(heads="shared", band="window"),
    "blind rows": Variant((19, 19), band="tril", padding="both", filling=LOWEST),
    "blind rows without a softmax": Variant(padding="both", filling=-np.inf),
    "blind rows of zeros": Variant(heads="repeated", band="strict", masking="argument"),
    "a later start": Variant((12, 30), band="iota", padding="keys"),
    "an added mask": Variant(band="tril", padding="keys", masking="added"),
    "an added mask with blind rows": Variant(padding="both", masking="added"),
    "alibi": Variant(band="tril", bias="alibi"),
    "a learned bias": Variant((19, 19), "repeated", band="tril", bias="learned"),
    "a bias for each key": Variant(bias="by key", padding="segments", softmax="unshifted"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_cudnn_means_what_the_plain_program_means(name):
    calls = check(VARIANTS[name])
    assert calls is None or len(calls) == 2


def test_forward_mode_reads_cudnns_statistics():
    def jvp(fn):
        return lambda arrays, *rest: jax.jvp(lambda x: fn(x, *rest), (arrays,), (jax.tree.map(jnp.cos, arrays),))

    for name in ("blind rows", "alibi"):
        check(VARIANTS[name], transform=jvp)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("spec", [P("x", None, "y"), P(None, ("x", "y"))], ids=["data and tensor", "sequence"])
def test_each_device_calls_cudnn_on_its_own_examples_and_heads(spec):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2, devices=jax.devices()[:4])

    def place(arrays):
        return arrays | {name: jsa.scalify(constrained)(arrays[name]) for name in "qkv"}

    def constrained(x):
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))

    calls = check(Variant(heads="repeated", band="tril", bias="learned"), place)
    assert calls is None or calls == [(1, 24, 2, 8)] * 2


@needs_gpu
def test_the_compiled_step_calls_cudnn_once_each_way():
    text = jax.jit(jsa.scalify(step())).lower(*half(inputs())).compile().as_text()
    assert re.findall(r'custom_call_target="__cudnn\$fmha(\w+)"', text) == ["Softmax", "SoftmaxBackward"]
    assert " conditional(" not in text
