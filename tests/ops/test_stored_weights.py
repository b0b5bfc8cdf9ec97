"""Products with stored weights: the values of the GPU's forms, which run here on the CPU, and of a LoRA step."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import error, normal, value

import jax_scalify as jsa
from jax_scalify.ops._products import read_once
from jax_scalify.ops._products.geometry import Dot
from jax_scalify.ops._products.stored import in_order

EXACT, ROUNDED = 2e-6, 2.0**-7


def values_of(w):
    if w.levels is None:
        return value(w)
    return np.float64(w.levels)[np.asarray(w.data, int)] * value(
        jsa.from_codes(np.ones(w.shape, np.int8), w.scale, block_shape=w.block_shape)
    )


def gpu_form(dimensions, side, w, x):
    """The product in the form that a GPU takes, the same in float64, and whether that form is a reduction."""
    dot = Dot.of(dimensions, [each.shape for each in in_order(side, w, x)])
    with jax.enable_x64():
        want = lax.dot_general(*in_order(side, values_of(w), value(x)), dimensions)
    got = jax.jit(read_once.best_form(dot, side, w))(w, x)
    return got, np.asarray(want), read_once.is_reduced(dot, side, w)


def dot(summed, batch=((), ())):
    return summed, batch


MATMUL, TRANSPOSED = dot(((1,), (0,))), dot(((1,), (1,)))
KEYS, VALUES = dot(((3,), (3,)), ((0, 2), (0, 2))), dot(((3,), (1,)), ((0, 1), (0, 2)))
# The product, the side of the weights, their format, blocks and shape, the other shape, and whether it is a reduction.
CASES = {
    "a row": (MATMUL, 1, "int4", (64, 1), (256, 24), (1, 256), True),
    "blocks along the sum": (MATMUL, 1, "int4", (64, 1), (256, 24), (8, 256), False),
    "values of a cache": (VALUES, 1, "e4m3", (1, 1, 1, -1), (2, 40, 3, 16), (2, 3, 4, 40), False),
    "three passes": (MATMUL, 1, "nvfp4", (16, 1), (128, 24), (5, 128), True),
    "blocks across the sum": (MATMUL, 1, "int4", (1, 32), (40, 64), (8, 40), False),
    "a table, on the left": (TRANSPOSED, 0, "nf4", (1, 64), (24, 128), (12, 128), True),
    "heads": (dot(((2,), (0,))), 1, "int4", (32, 1, 1), (64, 3, 8), (2, 4, 64), False),
    "keys of a cache": (KEYS, 1, "int8", (1, 1, 1, -1), (2, 40, 3, 16), (2, 4, 3, 16), True),
    "summed heads": (dot(((1, 2), (1, 0))), 1, "int8", (1, 16, 1), (3, 32, 8), (6, 32, 3), False),
    "partial blocks": (MATMUL, 1, "int4", (48, 5), (100, 24), (3, 100), True),
    "tiles, on the left": (MATMUL, 0, "e4m3", (32, 32), (70, 64), (64, 8), False),
    "experts": (dot(((2,), (1,)), ((0,), (0,))), 1, "mxfp8", (1, 32, 1), (3, 64, 8), (3, 8, 64), False),
    "one expert": (dot(((2,), (1,)), ((0,), (0,))), 0, "int8", (1, 1, -1), (1, 8, 64), (1, 64, 9), False),
    "one scale": (MATMUL, 1, "e5m2", None, (64, 24), (200, 64), False),
    "a cache under one scale": (VALUES, 1, "int8", None, (1, 40, 3, 16), (1, 3, 4, 40), False),
    "a vector": (dot(((0,), (1,))), 1, "mxfp4", (1, 32), (24, 256), (256,), True),
    "transposed across": (TRANSPOSED, 1, "int4", (32, 1), (64, 40), (9, 40), False),
    "all heads under one scale": (dot(((1, 2), (0, 1))), 1, "int8", (-1, -1, 1), (3, 8, 5), (6, 3, 8), False),
}


def stored(spec, blocks, w):
    return jax.jit(lambda w: jsa.quantize(w, spec, block_shape=blocks))(w)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", CASES)
def test_the_forms_of_a_gpu(name):
    dimensions, side, spec, blocks, shape, other_shape, is_reduced = CASES[name]
    w = stored(spec, blocks, normal(0, *shape) * np.exp(normal(1, *shape)))
    got, want, was_reduced = gpu_form(dimensions, side, w, normal(2, *other_shape))
    assert was_reduced == is_reduced
    assert error(got, want) < (EXACT if is_reduced else ROUNDED)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("sizes", [(1e-30, 1e30), (1e30, 1e-30), (1e-14, 1e-14), (1e37, 1e-3), "mask"], ids=str)
@pytest.mark.parametrize("name", ["a row", "blocks along the sum", "blocks across the sum", "tiles, on the left"])
def test_extreme_scales(name, sizes):
    dimensions, side, spec, blocks, shape, other_shape, _ = CASES[name]
    w, x = normal(0, *shape), normal(1, *other_shape)
    if sizes == "mask":
        w, x = w * 1e-4, jnp.full_like(x, np.finfo(np.float32).min)
    else:
        w, x = w * sizes[0], x * sizes[1]
    got, want, _ = gpu_form(dimensions, side, stored(spec, blocks, w), x)
    assert error(got, want) < ROUNDED


def layers(stack, x):
    return lax.scan(lambda x, w: (x + jnp.tanh(x @ w.T), None), x, stack)[0]


MODELS = {
    "a stack": layers,
    "experts": lambda w, x: jnp.einsum("bd,edf->ebf", x, w),
    "a chosen expert": lambda w, x: x @ w[jnp.argmax(x[0, :3])],
    "ragged experts": lambda w, x: lax.ragged_dot(x, w, jnp.array([len(x) // 2, 0, len(x) - len(x) // 2])),
    "a bfloat16 model": lambda w, x: x.astype(jnp.bfloat16) @ w[1].astype(jnp.bfloat16),
    "a gradient": lambda w, x: jax.grad(lambda x: jnp.sum(jnp.sin(x @ w[0])))(x),
}


@pytest.mark.sampled(7)
@pytest.mark.parametrize(
    ("spec", "blocks", "rows"), [("nf4", (1, 64, 1), 1), ("int4", (1, 1, 64), 8), ("e4m3", None, 200)]
)
@pytest.mark.parametrize("name", MODELS)
def test_models_with_the_roundings_of_a_gpu(name, spec, blocks, rows):
    w, x = stored(spec, blocks, normal(0, 3, 128, 128, scale=0.05)), normal(1, rows, 128)
    with jsa.ScalifyConfig(gpu_rounding=True):
        got = jax.jit(jsa.scalify(MODELS[name]))(w, x)
    with jax.default_matmul_precision("highest"):
        assert error(got, jax.jit(MODELS[name])(w.to_array(), x)) < ROUNDED


@pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="is about the CPU")
@pytest.mark.sampled(2)
@pytest.mark.parametrize(("spec", "blocks"), [("int4", (64, 1)), ("e4m3", None)])
def test_a_cpu_rounds_as_a_gpu_only_if_it_is_told_to(spec, blocks):
    w, x = stored(spec, blocks, normal(0, 256, 128)), normal(1, 40, 256)
    want = value(x) @ value(w)

    def run(**options):
        y = jax.jit(jsa.scalify(lambda x, w: jnp.matmul(x, w, **options)))(x, w)
        assert isinstance(y, jax.Array) and y.dtype == jnp.float32
        return error(y, want)

    assert run() < EXACT
    with jsa.ScalifyConfig(gpu_rounding=True):
        assert EXACT < run() < ROUNDED
        assert run(precision="highest") < EXACT


def lora_loss(adapters, base, x, dtype):
    def layer(x, weights):
        w, (a, b) = jax.tree.map(lambda w: w.astype(dtype), weights)
        return x + jnp.tanh(x @ w + 2 * (x @ a @ b)), None

    return jnp.mean(lax.scan(layer, x.astype(dtype), (base, adapters))[0].astype(jnp.float32) ** 2)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("dtype", "as_on_gpu"), [(jnp.float32, True), (jnp.float32, False), (jnp.bfloat16, True)])
def test_a_lora_step_on_plain_adapters_gives_plain_results(dtype, as_on_gpu):
    base = stored("nf4", (1, 64, 1), normal(0, 2, 128, 128, scale=0.1))
    adapters, x = (normal(1, 2, 128, 4, scale=0.1), normal(2, 2, 4, 128, scale=0.1)), normal(3, 8192, 128)
    step = jax.value_and_grad(lora_loss)
    with jsa.ScalifyConfig(gpu_rounding=as_on_gpu):
        got = jax.jit(jsa.scalify(step), static_argnums=3)(adapters, base, x, dtype)
    assert all(isinstance(y, jax.Array) for y in jsa.tree.leaves(got))
    want = jax.jit(step, static_argnums=3)(adapters, base.to_array(), x, jnp.float32)
    # What a scan saves for its backward pass has 16 bits on a CPU too.
    assert error(got, want) < (2.0**-9 if jax.default_backend() == "cpu" and not as_on_gpu else 0.02)


@pytest.mark.parametrize("platform", ["tpu", "rocm"])
def test_other_platforms_get_narrow_matmuls(platform):
    def products(x, w, half, four_bits):
        matmul = jsa.scalify(jnp.matmul)
        return matmul(x, half), matmul(x[:1], four_bits), jsa.fp8.autocast(jnp.matmul)(x, w)

    w = jax.ShapeDtypeStruct((128, 128), jnp.float32)
    args = w, w, *jax.eval_shape(lambda w: (jsa.quantize(w, jnp.float16), jsa.quantize(w, "int4")), w)
    text = jax.jit(products).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    assert sorted(re.findall(r"stablehlo.dot_general.*\(tensor<\d+x\d+x(\w+)>", text)) == ["bf16", "bf16", "f8E4M3FN"]
    assert "custom_call" not in text
