import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fp8.fp8_checks import BACKWARD, FORWARD, WIDE, cuda_dots

import jax_scalify as jsa
from jax_scalify import nn
from jax_scalify.fp8 import Recipe, autocast, explain

PARAMS = {"blocks": [{"up": np.ones((16, 64), "f"), "down": np.ones((64, 16), "f")} for _ in "ab"]}
PARAMS["head"], X = np.ones((16, 10), "f"), np.ones((32, 16), "f")


def model(params, x):
    for number, block in enumerate(params["blocks"]):
        with jax.named_scope(f"layer_{number}"):
            x = jnp.tanh(x @ block["up"]) @ block["down"]
    return jax.nn.log_softmax(x @ params["head"]).sum()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "11111"),
        ({"include": "layer_1"}, "00110"),
        ({"include": "layer_*", "exclude": "up"}, "01010"),
        ({"include": ["blocks/0", "head"]}, "11001"),
        ({"exclude": "blocks.*.down"}, "10101"),
        ({"exclude": "layer"}, "11111"),
        ({"min_size": 16}, "11110"),
        ({"multiple_of": 16}, "11110"),
        ({"include": lambda op: op.k == 64}, "01010"),
        ({"exclude": lambda op: op.rhs_shape == (16, 64)}, "01011"),
    ],
)
def test_selection(fields, expected):
    recipe, expected = Recipe(**fields), [digit == "1" for digit in expected]
    assert [op.converted for op in explain(model, recipe)(PARAMS, X)] == expected
    assert cuda_dots(autocast(model, recipe), PARAMS, X) == [FORWARD if on else WIDE for on in expected]


def test_a_backward_matmul_follows_its_forward_one():
    step = jax.value_and_grad(model, (0, 1))
    dots = cuda_dots(autocast(step, Recipe(include="blocks/1")), PARAMS, X)
    assert dots[5:] == [WIDE] * 2 + [BACKWARD] * 4 + [WIDE] * 4


def test_the_list_says_what_is_skipped_and_why():
    block = jax.eval_shape(lambda: jsa.quantize(nn.TransformerBlock.init(jax.random.key(0), 16, 2), jnp.float16))
    operations = explain(block, Recipe.named("mxfp8", exclude="mlp/down"))(X)
    assert [(*op.paths, op.skipped) for op in operations] == [
        *((f"attention/{name}/weight", None) for name in ("query", "key", "value")),
        *[("attention",)] * 2,
        ("attention/output/weight", None),
        ("mlp/up/weight", None),
        ("mlp/down/weight", "excluded"),
    ]
    assert (operations[-1].m, operations[-1].n, operations[-1].k) == (32, 16, 64)
    assert str(operations[-1]).startswith("dot_general mlp/down/weight (32, 64) x (64, 16) at ")
    assert all(op.converted for op in explain(block, Recipe(attention=True))(X))


def test_a_vocabulary_is_converted_on_request():
    head = jax.ShapeDtypeStruct((16, 50257), jnp.float32)
    assert cuda_dots(autocast(jnp.matmul, Recipe(vocabulary=True)), X, head) == [FORWARD]


def test_flax_modules_and_convolutions_are_selected_by_name():
    linen = pytest.importorskip("flax.linen")
    network = linen.Sequential([linen.Conv(4, (3,)), linen.Dense(8), linen.Dense(2)])
    params = jax.eval_shape(network.init, jax.random.key(0), X)
    operations = explain(network.apply, Recipe(exclude="layers_1"))(params, X)
    assert [(op.primitive[:4], op.converted) for op in operations] == [("conv", True), ("dot_", False), ("dot_", True)]


def test_a_selection_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match=r"nothing in model: it skipped not included \(5\)"):
        jax.eval_shape(autocast(model, Recipe(include="encoder")), PARAMS, X)
