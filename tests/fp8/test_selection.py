from collections import Counter

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from fp8.fp8_checks import BACKWARD, FORWARD, WIDE, cuda_dots

import jax_scalify as jsa

pytestmark = pytest.mark.filterwarnings("ignore:autocast converted nothing")


def spec(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def converted(fun, *args):
    return [dot == FORWARD for dot in cuda_dots(jsa.fp8.autocast(fun), *args)]


@pytest.mark.parametrize(
    ("subscripts", "lhs", "rhs", "expected"),
    [
        ("td,df->tf", (1, 2), (2, 3), True),
        ("td,df->tf", (8, 8192), (8192, 32768), True),
        ("td,df->tf", (65536, 64), (64, 64), True),
        ("td,fd->tf", (65536, 64), (64, 64), True),
        ("btd,dhk->bthk", (2, 8, 64), (64, 4, 16), True),
        ("etd,edf->etf", (4, 32, 32), (4, 32, 32), True),
        ("d,df->f", (8,), (8, 8), True),
        ("btd,dv->btv", (2, 8, 768), (768, 50257), False),
        ("btd,vd->btv", (2, 8, 4096), (32000, 4096), False),
        ("bhqd,bhkd->bhqk", (2, 4, 8, 16), (2, 4, 12, 16), True),
        ("bqd,bkd->bqk", (2, 8, 16), (2, 8, 16), True),
        ("i,j->ij", (8,), (8,), False),
    ],
)
def test_a_lone_einsum(subscripts, lhs, rhs, expected):
    assert converted(lambda x, w: jnp.einsum(subscripts, x, w), spec(*lhs), spec(*rhs)) == [expected]


def test_a_hidden_layer_is_converted_however_wide():
    args = spec(8, 64), spec(64, 32768), spec(32768, 64)
    assert converted(lambda x, up, down: jax.nn.gelu(x @ up) @ down, *args) == [True, True]


@pytest.mark.parametrize(("classes", "expected"), [(10, True), (256, False)])
def test_a_head_under_a_softmax(classes, expected):
    assert converted(lambda x, w: jax.nn.log_softmax(x @ w), spec(512, 128), spec(128, classes)) == [expected]


def test_a_head_as_wide_as_the_embedding_is_long():
    def model(table, w, head):
        return jax.vmap(lambda token: head @ (w @ table[token]))(jnp.arange(5))

    assert converted(model, spec(65, 32), spec(32, 32), spec(65, 32)) == [True, False]


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, k, v: jax.nn.softmax(jnp.where(jnp.tri(8, dtype=bool), q @ k.T / 4, -1e9)) @ v,
        lambda q, k, v: jax.nn.dot_product_attention(q[:, None], k[:, None], v[:, None], is_causal=True)[:, 0],
    ],
    ids=["single head", "dot_product_attention"],
)
def test_attention_stays_out_and_its_projections_go_in(attend):
    def layer(x, w):
        return attend(*jnp.split(x @ w, 3, axis=1)) @ w

    assert converted(layer, spec(8, 16), spec(16, 48)) == [True, False, False, True]


def linear(x, w):
    return x @ w


def block(x, weights):
    q, k, v = jnp.split(linear(x, weights["qkv"]), 3, axis=-1)
    x += jax.nn.softmax(q @ k.mT) @ v
    return x + linear(jax.nn.gelu(linear(x, weights["up"])), weights["down"])


@pytest.mark.parametrize("grad_inside", [False, True])
@pytest.mark.parametrize("form", ["plain", "jit", "scan", "checkpoint"])
def test_both_passes_of_a_transformer(form, grad_inside):
    def loss(x, weights, head):
        if form == "scan":
            x, _ = jax.lax.scan(lambda x, _: (block(x, weights), None), x, length=2)
        else:
            x = {"plain": block, "jit": jax.jit(block), "checkpoint": jax.checkpoint(block)}[form](x, weights)
        # The head shares its source line and its shapes with the MLP's first layer.
        return jax.nn.log_softmax(linear(x, head)).sum()

    def grad(f):
        return jax.value_and_grad(f, (0, 1, 2))

    weights = {"qkv": spec(64, 192), "up": spec(64, 256), "down": spec(256, 64)}
    step = jsa.fp8.autocast(grad(loss)) if grad_inside else grad(jsa.fp8.autocast(loss))
    dots = Counter(cuda_dots(step, spec(2, 8, 64), weights, spec(64, 256)))
    recomputed = 2 if form == "checkpoint" else 0
    assert dots == {FORWARD: 3 + recomputed, BACKWARD: 6, WIDE: 9 + recomputed}


def test_the_source_is_the_users_line_and_not_the_frameworks():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Dense(8)(x)
            return nn.Sequential([nn.Dense(8)])(x)

    def lines(model):
        variables = jax.eval_shape(model.init, jax.random.key(0), spec(4, 8))
        sources = [op.source for op in jsa.fp8.explain(model.apply)(variables, spec(4, 8))]
        return [int(source.removeprefix(f"{__file__}:")) for source in sources]

    first = Model.__call__.__wrapped__.__code__.co_firstlineno
    assert lines(Model()) == [first + 2, first + 3]
    assert lines(nn.Dense(8)) == [lines.__code__.co_firstlineno + 2]
