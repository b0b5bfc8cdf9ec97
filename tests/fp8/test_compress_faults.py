"""`compress` on outliers, padding, convolutions and tokens in lists, and what it says of the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import error, normal, value

import jax_scalify as jsa
from jax_scalify.fp8._compress import statistics, weight

pytestmark = pytest.mark.brisk


def compress(forward, params, batches, format="int4", **options):
    return jsa.fp8.compress(forward, params, batches, format, progress=False, **options)


OUTLIERS = {
    "most tokens": lambda x, size: x.at[:1536, 0].multiply(size),
    "few tokens": lambda x, size: x.at[:100, 0].multiply(size),
    "all tokens": lambda x, size: x.at[:, 0].multiply(size),
    "constant": lambda x, size: x.at[:, 0].set(size),
    "several channels": lambda x, size: x.at[:1536, :6].multiply(size),
    "a copy of another channel": lambda x, size: x.at[:1536, 0].set(size * x[:1536, 1]),
}


@pytest.mark.parametrize("spoil", OUTLIERS.values(), ids=OUTLIERS)
def test_a_huge_channel_spoils_no_token(spoil):
    w, x, fresh = normal(0, 64, 32), normal(1, 2048, 64), normal(2, 2048, 64)
    plain = value(jsa.quantize(w, "int4", block_shape=(32, 1)))
    for size in (10, 50, 1e3, 1e4):
        found = value(compress(lambda w, x: x @ w, w, [spoil(x, size)], block=32))
        for tokens in (value(fresh), value(spoil(fresh, size))):
            assert error(tokens @ found, tokens @ value(w)) < 1.5 * error(tokens @ plain, tokens @ value(w)), size


def mlp(params, x):
    return jnp.tanh(x @ params[0]) @ params[1]


def experts(params, x):
    return lax.ragged_dot(x, params, jnp.array([48, len(x) - 48]))


HIDING = {
    "a mask": lambda p, x, real: jnp.where(real[:, None], mlp(p, x), 0),
    "a weighted loss": lambda p, x, real: (mlp(p, x) ** 2 * real[:, None]).sum(),
    "a slice": lambda p, x, real: mlp(p, x)[:128],
    "a scan": lambda p, x, real: lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, p)[0][:128],
    "a shared weight": lambda p, x, real: mlp([p[0], p[0]], x)[:128],
    "experts": lambda p, x, real: experts(p, x)[:128],
    "a convolution": lambda p, x, real: lax.conv(x.T[None], p.T, (1,), [(1, 0)])[..., :128],
    "attention": lambda p, x, real: jax.nn.softmax(x[:128] @ (x @ p[0]).T, where=real) @ (x @ p[1]),
}


@pytest.mark.parametrize("model", HIDING.values(), ids=HIDING)
@pytest.mark.sampled(8)
def test_rows_that_do_not_reach_the_result_do_not_count(model):
    params, x = normal(0, 2, 16, 16) / 4, normal(1, 192, 16) @ normal(2, 16, 16) / 4
    batches = [(each, jnp.arange(192) < 128) for each in (x, x.at[128:].set(3 * x[0]))]
    first, second = (compress(lambda p, batch: model(p, *batch), params, [batch]) for batch in batches)
    np.testing.assert_array_equal(value(first), value(second))


@pytest.mark.slow
@pytest.mark.parametrize(
    "after", [lambda y: y.argmax(1), lambda y: lax.while_loop(lambda y: y.std() > 1, lambda y: y / 2, y)]
)
def test_all_rows_count_in_a_model_without_a_derivative(after):
    w, x = normal(0, 16, 16), normal(1, 192, 16) @ normal(2, 16, 16)
    found, usual = (compress(f, w, [x]) for f in (lambda w, x: after(x @ w), lambda w, x: x @ w))
    np.testing.assert_array_equal(value(found), value(usual))


NHWC = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}
CONVOLUTIONS = {
    "grouped and strided": ((3, 3, 4, 8), (2, 1), NHWC | {"feature_group_count": 2}),
    "depthwise": ((3, 3, 1, 16), (1, 1), NHWC | {"feature_group_count": 8}),
    "dilated": ((6, 8, 2, 3), (1, 1), {"rhs_dilation": (2, 1)}),
    "transposed": ((3, 6, 3, 8), (1, 1), {"lhs_dilation": (2, 2), "dimension_numbers": ("CHNW", "WOHI", "HCWN")}),
    "groups of the batch": ((2, 2, 8, 8), (1, 1), NHWC | {"batch_group_count": 2}),
}


@pytest.mark.parametrize(("shape", "strides", "options"), CONVOLUTIONS.values(), ids=CONVOLUTIONS)
@pytest.mark.sampled(5)
def test_a_convolution_beats_plain_rounding(shape, strides, options):
    def forward(w, x):
        return lax.conv_general_dilated(x, w, strides, [(1, 1), (1, 0)], **options)

    w = normal(0, *shape)
    x, fresh = (np.asarray(normal(seed, 8, 8, 8, 8)).cumsum(0).cumsum(1).cumsum(2).cumsum(3) for seed in (1, 2))
    found = compress(forward, w, [x])
    plain = jsa.quantize(w, "int4", block_shape=found.block_shape)
    assert found.nbytes < w.nbytes / 4
    own, rounded = (error(jsa.scalify(forward)(each, fresh), forward(w, fresh)) for each in (found, plain))
    assert own < 0.8 * rounded


@pytest.mark.parametrize(
    "look_up", [lambda table, ids: table[jnp.asarray(ids)], lambda table, ids: jnp.stack([table[i] for i in ids])]
)
@pytest.mark.sampled(2)
def test_a_tied_embedding_stays_when_tokens_are_a_list_and_the_report_says_why(look_up, capsys):
    def forward(params, ids):
        x = look_up(params["table"], ids) + params["bias"]
        return jnp.tanh(x @ params["w"]) @ params["skipped"] @ params["table"].T

    params = {name: normal(0, 16, 16) for name in ("table", "w", "skipped", "unused")} | {"bias": jnp.ones(16)}
    found = jsa.fp8.compress(forward, params, [[3, 1, 4]], "int4", exclude="skipped")
    assert [name for name in params if found[name] is not params[name]] == ["w"]
    said = capsys.readouterr().err
    for line in ("embedding): table", "exclude): skipped", "convolution): unused", "norm): bias"):
        assert line in said


@pytest.mark.slow
@pytest.mark.parametrize("block", [32, "channel"])
def test_the_ways_of_saving_memory_give_the_same_weights(monkeypatch, block):
    params, x = [normal(0, 64, 200), normal(3, 64, 200)], normal(1, 2048, 64)
    usual = compress(lambda p, x: (x @ p[0], x @ p[1]), params, [x], block=block)
    monkeypatch.setattr(statistics, "_WIDEST_KEPT", 0)
    monkeypatch.setattr(weight, "_PANEL", 1)
    monkeypatch.setattr(weight, "_ROWS_AT_A_TIME", 24)
    frugal = compress(lambda p, x: (x @ p[0], x @ p[1]), params, [x], block=block)
    assert error(frugal[1], usual[1]) < 1e-6
