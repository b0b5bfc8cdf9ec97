"""`jax.export` with a symbolic batch and length, and what it exports run without Scalify."""

import subprocess
import sys
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from corpus.cases import CASES
from corpus.compare import is_float, leaf_error, oracle
from jax import export, lax
from support import error, half, named, normal, unrounded

import jax_scalify as jsa

pytestmark = pytest.mark.brisk

WIDTH, VOCABULARY, EXPERTS = 64, 300, 4
TOKENS = jax.ShapeDtypeStruct(export.symbolic_shape("b, t"), jnp.int32)


def weights():
    shapes = {"qkv": (2, WIDTH, 3 * WIDTH), "up": (2, WIDTH, 160), "down": (2, 160, WIDTH)}
    layers = {name: normal(i, *shape, scale=0.08) for i, (name, shape) in enumerate(shapes.items())}
    return {"embedding": normal(9, VOCABULARY, WIDTH, scale=0.3), "layers": layers}


def norm(x):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def model(params, tokens):
    def layer(x, w):
        q, k, v = jnp.split((norm(x) @ w["qkv"]).reshape(*x.shape[:2], 6, -1), 3, 2)
        x = x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        return x + jax.nn.gelu(norm(x) @ w["up"]) @ w["down"], None

    return norm(lax.scan(layer, params["embedding"][tokens], params["layers"])[0]) @ params["embedding"].T


def loss(params, tokens):
    return jsa.nn.cross_entropy(model(params, tokens), jnp.roll(tokens, -1, 1))


EXACT_GRADIENT = jax.jit(jax.grad(loss))


def tokens(*shape):
    return np.random.RandomState(0).randint(0, VOCABULARY, shape).astype(np.int32)


def exported(fn, *args, **options):
    return export.deserialize(export.export(jax.jit(fn), **options)(*args).serialize())


STORED = {
    "fp16": (jnp.float16, None),
    "int4": ("int4", (1, 32, 1)),
    "fp8": ("e4m3", None),
    "fp8 by channel": ("e4m3", (1, -1, 1)),
    "nvfp4": ("nvfp4", None),
    "nf4": ("nf4", None),
}


@pytest.mark.parametrize(("storage", "blocks"), STORED.values(), ids=STORED)
@pytest.mark.sampled(6)
def test_stored_weights(storage, blocks):
    params = jsa.quantize(weights(), storage, block_shape=blocks, include="layers")
    serve = exported(jsa.scalify(model), params, TOKENS, platforms=["cpu", "cuda"])
    for batch in (tokens(1, 1), tokens(3, 37)):
        assert error(jsa.asarray(serve.call(params, batch)), model(jsa.asarray(params), batch)) < 1e-2


# The code generator of --quick-codegen emits invalid LLVM for a 4-bit bitcast in these programs.
RECIPES = [
    pytest.param(name, marks=[pytest.mark.slow, pytest.mark.optimized] if "fp4" in name else [])
    for name in jsa.fp8.Recipe.names()
    if name != "delayed"
]


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.sampled(10)
def test_each_recipe_forward_and_backward(name):
    params, fn = weights(), jax.value_and_grad(jsa.fp8.autocast(loss, name))
    serve = exported(fn, params, TOKENS, platforms=["cpu", "cuda"])
    for batch in (tokens(3, 50), *[tokens(1, 3)] * (name == "nvfp4_training")):  # the second fills no block
        got, fixed, exact = serve.call(params, batch), jax.jit(fn)(params, batch), EXACT_GRADIENT(params, batch)
        assert error(got[0], fixed[0]) < 2e-3
        assert 0.7 < error(got[1], exact) / error(fixed[1], exact) < 1.3


def test_the_same_products_are_converted_and_they_are_narrow():
    def outcomes(batch):
        found = []
        jax.eval_shape(lambda *args: found.extend(jsa.fp8.explain(jax.grad(loss))(*args)), weights(), batch)
        return [operation.skipped for operation in found]

    assert outcomes(TOKENS) == outcomes(tokens(4, 32))
    with jsa.ScalifyConfig(gpu_rounding=True):
        text = export.export(jax.jit(jsa.scalify(model)), platforms=["cuda"])(half(weights()), TOKENS).mlir_module()
    dots = [line for line in text.splitlines() if "dot_general" in line and "stablehlo." in line]
    assert dots and not any("xf32>," in line for line in dots)
    assert named("scan", jsa.scalify(model), half(weights()), TOKENS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["current", "delayed"])
def test_a_training_step(name):
    optimizer = optax.adam(1e-3)

    def step(state, batch):
        value, gradients = jax.value_and_grad(jsa.fp8.autocast(loss, name))(state[0], batch)
        updates, moments = optimizer.update(gradients, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    def values(state, batch):
        fn = jsa.scalify(step)
        (params, _), value = jsa.fp8.with_history(fn)(None, state, batch)[0] if name == "delayed" else fn(state, batch)
        return params, value

    state = half((weights(), optimizer.init(weights())))
    got = export.export(jax.jit(values))(state, TOKENS).call(state, tokens(3, 21))
    assert error(got, jax.jit(values)(state, tokens(3, 21))) < 1e-2
    assert {x.data.dtype for x in jsa.tree.leaves(got[0])} == {np.dtype(np.float16)}


@pytest.mark.parametrize("name", ["current", "deepseek", "nvfp4_training"])
@pytest.mark.sampled(3)
def test_experts(name):
    def mixture(w, x):
        chosen = jnp.argmax(x @ w["router"], -1)
        sizes = (chosen[:, None] == jnp.arange(EXPERTS)).sum(0)
        return jnp.square(lax.ragged_dot(x[jnp.argsort(chosen)], w["experts"], sizes)).sum()

    w, x = {"router": normal(0, WIDTH, EXPERTS), "experts": normal(1, EXPERTS, WIDTH, 32)}, normal(2, 45, WIDTH)
    fn, rows = jax.grad(jsa.fp8.autocast(mixture, name)), jax.ShapeDtypeStruct(export.symbolic_shape("n, 64"), x.dtype)
    exact, got = jax.grad(mixture)(w, x), exported(fn, w, rows).call(w, x)
    assert 0.7 < error(got, exact) / error(jax.jit(fn)(w, x), exact) < 1.3


@pytest.mark.parametrize("blocks", [None, (1, 1, 1, -1)])
@pytest.mark.sampled(2)
def test_a_cache_of_any_size(blocks):
    layer = jsa.nn.TransformerBlock.init(jax.random.key(0), WIDTH, 4, causal=True)
    step = jsa.scalify(lambda x, cache: layer(x, cache=cache))

    def empty(batch, room):
        return jnp.ones((batch, 3, WIDTH)), jsa.quantize(layer.init_cache(room, (batch,)), "e4m3", block_shape=blocks)

    serve = exported(
        step, *jax.eval_shape(partial(empty, *export.symbolic_shape("b, room", constraints=["room >= 3"])))
    )
    x, cache = normal(0, 2, 6, WIDTH), empty(2, 11)[1]
    for start in (0, 3):
        y, cache = serve.call(x[:, start : start + 3], cache)
    assert cache.keys.data.dtype == jnp.float8_e4m3fn and error(y, layer(x)[:, 3:]) < 0.03


@pytest.mark.slow
def test_the_result_runs_without_scalify(tmp_path):
    params = jsa.quantize(weights(), "int4", include="layers")
    recipe = jsa.fp8.calibrate(model, weights(), [tokens(4, 32)])
    forms = {"scalify": partial(unrounded(model), params), "autocast": partial(jsa.fp8.autocast(model), weights())}
    forms["both"] = partial(unrounded(jsa.fp8.autocast(model, recipe)), jsa.quantize(weights(), "e4m3"))
    np.save(tmp_path / "tokens.npy", tokens(3, 19))
    for name, fn in forms.items():
        (tmp_path / f"{name}.bin").write_bytes(export.export(jax.jit(fn))(TOKENS).serialize())
    script = """if True:
        import pathlib, sys
        sys.modules["jax_scalify"] = None
        import jax, numpy as np
        for file in pathlib.Path().glob("*.bin"):
            np.save(file.stem, jax.export.deserialize(bytearray(file.read_bytes())).call(np.load("tokens.npy")))
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    for name, fn in forms.items():
        assert error(np.load(tmp_path / f"{name}.npy"), jax.jit(fn)(tokens(3, 19))) < 1e-2, name


@pytest.mark.parametrize("case", CASES[::3], ids=lambda case: f"{case.group}/{case.name}")
@pytest.mark.sampled(40)
def test_the_corpus_wherever_plain_jax_can_be_exported(case):
    first = next((x.shape[0] for x in case.inputs if x.ndim and x.shape[0] > 1), None)
    (n,) = export.symbolic_shape("n", constraints=[f"n >= {first or 1}"])

    def symbolic(x):
        return jax.ShapeDtypeStruct([n if length == first else length for length in x.shape], x.dtype)

    def stored(*inputs):
        by_rows = [half(x, block_shape=(2, *[-1] * (x.ndim - 1))) if is_float(x) and x.ndim else x for x in inputs]
        return unrounded(case.fn)(*half(inputs)), jsa.asarray(jsa.scalify(case.fn)(*by_rows))

    try:
        export.export(jax.jit(case.fn))(*map(symbolic, case.inputs))
    except Exception:
        pytest.skip("plain JAX needs fixed shapes here")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        results = export.export(jax.jit(stored))(*map(symbolic, case.inputs)).call(*case.inputs)
    for got in results:
        assert max(leaf_error(y, z) for y, z in zip(jax.tree.leaves(got), oracle(case), strict=True)) <= 1e-2
