"""llama.cpp's formats, beside the library that it ships."""

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import error, normal, value

import jax_scalify as jsa

GRIDS = {"q4_0": set(range(-8, 8)), "iq4_nl": set(gguf.quants.IQ4_NL.kvalues), "q8_0": set(range(-127, 128))}


def assert_on_the_grid(x, name):
    assert x.scale.dtype == jnp.float16 and (x.scale > 0).all()
    for block in np.asarray(x.data, int).reshape(-1, 32):
        assert set(block) <= GRIDS[name] or set(-block) <= GRIDS[name]


@pytest.mark.parametrize(("name", "share"), [("q8_0", 1.01), ("q4_0", 0.97), ("iq4_nl", 0.9)])
def test_plain_rounding_is_no_worse_than_llama_cpps(name, share):
    x = normal(0, 8, 256, scale=0.05)
    kind = gguf.GGMLQuantizationType["Q8_0" if name == "q8_0" else "Q4_0"]
    theirs = gguf.quants.dequantize(gguf.quants.quantize(np.asarray(x), kind), kind)
    ours = jsa.quantize(x, name)
    assert_on_the_grid(ours, name)
    assert error(ours, x) < share * error(theirs, x)


def test_what_fp16_scales_cannot_hold_is_no_number():
    x = jnp.ones((4, 32)).at[0, 0].set(jnp.nan).at[1, 0].set(1e9).at[2].set(0)
    y = value(jsa.quantize(x, "q4_0"))
    assert np.isnan(y[:2]).all() and not y[2].any() and (y[3] == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", GRIDS)
def test_stochastic_rounding_has_no_bias(name):
    x = normal(0, 32)
    y = value(jsa.quantize(jnp.tile(x, (4000, 1)), name, key=jax.random.key(0)))
    assert error(y.mean(0), x) < 0.01


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["iq4_nl", "q4_0"])
def test_compress_stays_on_the_grid_and_beats_plain_rounding(name):
    w, x = normal(0, 8, 64), normal(1, 512, 64) @ normal(2, 64, 64)
    small = jsa.fp8.compress(lambda params, x: x @ params["w"].T, {"w": w}, [x], name, progress=False)["w"]
    assert_on_the_grid(small, name)
    assert error(x @ value(small).T, x @ w.T) < 0.9 * error(x @ value(jsa.quantize(w, name)).T, x @ w.T)


@pytest.mark.slow
def test_a_part_makes_up_for_the_error_of_the_parts_before_it():
    w, original = normal(0, 64, 16), normal(1, 2048, 64)
    given = original + original @ normal(2, 64, 64, scale=0.03)

    def remaining_error(**options):
        small = jsa.fp8.compress(lambda params, x: x @ params["w"], {"w": w}, [given], "q8_0", **options)
        return error(given @ value(small["w"]), original @ w)

    assert remaining_error(original_batches=[original]) < 0.3 * remaining_error()
    with pytest.raises(ValueError, match="shapes of batches"):
        remaining_error(original_batches=[original[1:]])
