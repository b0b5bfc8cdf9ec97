"""The CPU's tuned forms give the general forms' values, and no other platform sees them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import error, normal, value

import jax_scalify as jsa
from jax_scalify.extend import narrow_dot, narrowed, pow2_reciprocal, scale_for

pytestmark = pytest.mark.optimized

E4M3, E5M2 = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)
MATMUL = (((1,), (0,)), ((), ()))


def for_cuda(fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_rounding_by_bits_is_exact(dtype):
    # Every bfloat16 value holds each FP8 value and each tie; their neighbours lie just off them.
    coarse = np.arange(2**16, dtype=np.uint32) << 16
    x = np.concatenate([coarse, coarse + 1, coarse - 1]).view(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        np.testing.assert_array_equal(value(narrowed(jnp.asarray(x), dtype)), x.astype(dtype).astype(np.float64))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_code_is_decoded_exactly(dtype):
    codes = np.arange(256, dtype=np.uint8).view(dtype)[:, None]
    np.testing.assert_array_equal(narrow_dot(codes, jnp.ones((1, 1), dtype), MATMUL), codes.astype(np.float32))


@pytest.mark.parametrize(
    ("left", "right", "summed"),
    [
        ((4, 5, 6), (6, 7), ((2,), (0,))),
        ((4, 5, 6), (4, 5, 7), ((0, 1), (0, 1))),
        ((4, 5, 6), (5, 3, 4), ((1, 0), (0, 2))),
        ((3,), (4,), ((), ())),
        # In tiles, the last of them partial.
        ((1031,), (1031, 1024), ((0,), (0,))),
        ((2, 3, 1024), (1031, 1024), ((2,), (1,))),
        ((1031, 1024), (1024, 2), ((1,), (0,))),
        ((1031, 1024), (1031, 2), ((0,), (0,))),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtypes", [(E5M2, E4M3), (jnp.float16, jnp.float16)], ids=["fp8", "fp16"])
def test_a_matmul_of_any_layout(left, right, summed, dtypes):
    a, b = (np.asarray(normal(i, *shape)).astype(dtypes[i]) for i, shape in enumerate([left, right]))
    assert error(narrow_dot(a, b, (summed, ((), ()))), np.tensordot(value(a), value(b), summed)) < 1e-6


@pytest.mark.parametrize("fn", [lambda w, v: w @ v, lambda w, v: v @ w])
def test_fp8_weights_times_a_vector_make_no_copy_of_the_matrix(fn):
    w = jax.eval_shape(lambda: jsa.quantize(jnp.ones((4096, 4096)), E4M3))
    compiled = jax.jit(jsa.scalify(fn)).lower(w, jnp.ones(4096)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < w.nbytes / 4


def test_a_gpu_gets_the_general_form():
    def operations(text):
        return sorted(word for word in text.split() if word.startswith("stablehlo."))

    x, w = jnp.ones((1, 1024)), jnp.ones((1024, 1024), E4M3)
    tuned = for_cuda(lambda x, w: narrow_dot(narrowed(x, E4M3), w, MATMUL), x, w)
    general = for_cuda(lambda x, w: lax.dot_general(x.astype(E4M3), w, MATMUL, None, jnp.float32), x, w)
    assert operations(tuned) == operations(general) == ["stablehlo.convert", "stablehlo.dot_general"]


@pytest.mark.parametrize(("dtype", "top"), [(E4M3, 448), (E5M2, 57344), (np.dtype(np.float16), 2**15)])
def test_a_scale_is_the_smallest_power_of_two_that_fits(dtype, top):
    exact = np.ldexp(np.float32(top), np.arange(-126, 110))
    scales = np.ldexp(np.float32(1), np.arange(-126, 110))
    np.testing.assert_array_equal(scale_for(exact, dtype), scales)
    np.testing.assert_array_equal(scale_for(np.nextafter(exact, np.inf), dtype), 2 * scales)
    np.testing.assert_array_equal(pow2_reciprocal(scales), 1 / scales)
