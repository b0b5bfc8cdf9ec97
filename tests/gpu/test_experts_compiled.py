"""What XLA's GPU compiler makes of experts: GEMMs over their own rows, and never a slower program."""

import importlib.util

import jax
import jax.numpy as jnp
import pytest
from benchmarks import experts, roofline

import jax_scalify as jsa

pytestmark = [
    pytest.mark.slow,
    pytest.mark.cuda,
    pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs JAX's CUDA plugin"),
]

WIDTH, HIDDEN = 2048, 1024


def arguments(count, rows, dtype):
    shapes = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    weights = {name: jax.ShapeDtypeStruct((count, *shape), dtype) for name, shape in shapes.items()}
    return weights, jax.ShapeDtypeStruct((rows, WIDTH), dtype), jax.ShapeDtypeStruct((count,), jnp.int32)


def kernels(fun, *args):
    return roofline.kernels(roofline.compile_for(roofline.H100, fun, *args))


def test_a_step_multiplies_little_but_its_own_rows_in_fp8():
    rows = 32768
    weights, x, sizes = arguments(16, rows, jnp.float32)
    stored = jax.eval_shape(lambda weights: jsa.quantize(weights, jnp.float16), weights)
    found = kernels(jsa.scalify(jax.grad(jsa.fp8.autocast(experts.loss), (0, 1))), stored, x, sizes)
    gemms = [gemm for kernel in found for gemm in kernel.gemms]
    assert {gemm.bits for gemm in gemms} == {8}
    assert sum(gemm.flops for gemm in gemms) < 1.6 * 9 * (2 * rows * WIDTH * HIDDEN)
    assert "conditional" not in {kernel.op for kernel in found}
    # Only the gradients of the three weights and of the rows lie in float32.
    assert sum(y.bits == 32 and y.size >= WIDTH * HIDDEN for kernel in found for y in kernel.results) == 4


@pytest.mark.parametrize(("rows", "share"), [(8, 0.5), (128, 1.0), (4096, 0.25)])
def test_many_experts_with_few_rows(rows, share):
    args = arguments(64, rows, jnp.bfloat16)
    fused, plain = (roofline.seconds(kernels(loss, *args)) for loss in (jsa.ops.fuse(experts.loss), experts.loss))
    assert fused <= share * plain
