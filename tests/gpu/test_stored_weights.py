"""What XLA's GPU compiler makes of products with stored weights."""

import importlib.util
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from benchmarks import roofline
from benchmarks.timing import peak_bytes
from benchmarks.workloads import WORKLOADS, Setting
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_scalify as jsa

pytestmark = [
    pytest.mark.slow,
    pytest.mark.cuda,
    pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs JAX's CUDA plugin"),
]

K, N = 1024, 2048
BF16 = jnp.bfloat16


def plain(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def stored(spec, blocks, *shape):
    return jax.eval_shape(lambda w: jsa.quantize(w, spec, block_shape=blocks), plain(*shape))


def compiled(fun, *args, **options):
    return roofline.compile_for(roofline.H100, jsa.scalify(fun), *args, **{"triton": True} | options)


def widest_copy(program):
    """The bits of the widest array of a matrix's size that is written. No GEMM may have more than 16."""
    kernels = roofline.kernels(program)
    assert all(gemm.bits <= 16 for kernel in kernels for gemm in kernel.gemms)
    return max((x.bits for kernel in kernels for x in kernel.results if x.size >= K * N // 2), default=0)


def layers(stack, x):
    return lax.scan(lambda x, w: (x + jnp.tanh(x @ w) @ w.T, None), x, stack)[0]


CACHE = stored("e4m3", (1, 1, 1, -1), 2, 2048, 4, 128)
FEW_ROWS = {
    "a narrow matrix": (jnp.matmul, plain(1, 4 * K), stored("mxfp4", (32, 1), 4 * K, 512)),
    "two passes": (jnp.matmul, plain(4, K), stored("nvfp4", (16, 1), K, N)),
    "transposed": (lambda x, w: x @ w.T, plain(2, 6, K), stored("nf4", (1, 64), N, K)),
    "blocks across the sum": (jnp.matmul, plain(8, K), stored("int4", (1, 128), K, N)),
    "heads": (lambda x, w: jnp.einsum("td,dhk->thk", x, w), plain(8, K), stored("int4", (128, 1, 1), K, 16, 128)),
    "bfloat16": (lambda x, w: x @ w.astype(BF16), plain(16, K, dtype=BF16), stored("e4m3", (128, 128), K, N)),
    "a stack": (layers, stored("int4", (1, 128, 1), 3, K, N), plain(1, K)),
    "experts": (jnp.matmul, plain(2, 8, K), stored("int4", (1, 128, 1), 2, K, N)),
    "an expert": (lambda x, w, i: x @ w[i], plain(1, K), stored("nf4", (1, 64, 1), 4, K, N), plain(dtype=jnp.int32)),
    "a cache with grouped heads": (jax.nn.dot_product_attention, plain(2, 1, 16, 128), CACHE, CACHE),
    "precision": (lambda x, w: jnp.dot(x, w, precision="highest"), plain(2, K), stored("int4", (128, 1), K, N)),
    "autocast": (jsa.fp8.autocast(jnp.matmul), plain(1, K), stored("nvfp4", (16, 1), K, N)),
}


@pytest.mark.parametrize("name", FEW_ROWS)
def test_a_few_rows_write_no_copy(name):
    assert widest_copy(compiled(*FEW_ROWS[name])) == 0


@pytest.mark.parametrize(
    "case",
    [
        (jnp.matmul, plain(256, K), stored("nf4", (64, 1), K, N)),
        (lax.ragged_dot, plain(64, K), stored("e4m3", None, 2, K, N), plain(2, dtype=jnp.int32)),
    ],
    ids=["matmul", "ragged"],
)
def test_many_rows_take_a_16_bit_gemm(case):
    assert widest_copy(compiled(*case, triton=False)) == 16


def test_an_outer_vmap_writes_no_float32_copy():
    product = jax.vmap(jsa.scalify(jnp.matmul), (0, None))
    program = roofline.compile_for(roofline.H100, product, plain(8, K), stored("nf4", (64, 1), K, N))
    assert widest_copy(program) == 16


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_weights_are_read_once(kind):
    mesh = jax.sharding.Mesh(roofline.H100.mesh(2).devices, ("gpu",), (getattr(jax.sharding.AxisType, kind),))

    def placed(tree, spec):
        return jax.tree.map(lambda x: x.update(sharding=jax.NamedSharding(mesh, spec)), tree)

    args = placed(plain(1, K), P()), placed(stored("int4", (128, 1), K, 2 * N), P(None, "gpu"))
    program = jax.jit(jsa.scalify(jnp.matmul)).lower(*args).compile({"xla_gpu_autotune_level": 0})
    assert widest_copy(program) == 0 and "all-gather" not in program.as_text()


@pytest.mark.parametrize(("spec", "blocks", "scans"), [("nf4", (1, 64, 1), True), ("e4m3", None, False)])
def test_a_lora_step_saves_no_copy_of_the_weights(spec, blocks, scans):
    depth = 8

    def layer(x, weights):
        w, a, b = (each.astype(BF16) for each in weights)
        return jnp.tanh(x @ w + x @ a @ b), None

    def loss(adapters, base, x):
        return lax.scan(layer, x, (base, *adapters), unroll=not scans)[0].astype(jnp.float32).sum()

    adapters, base = (plain(depth, N, 4), plain(depth, 4, N)), stored(spec, blocks, depth, N, N)
    program = compiled(jax.grad(loss), adapters, base, plain(32, N, dtype=BF16), triton=False)
    decoded_matrix = 2 * N * N
    # A loop has a workspace for cuBLAS. Unrolled, each layer's narrow data is cut out of the stack, and saved.
    other = 2**25 if scans else base.nbytes
    assert program.memory_analysis().temp_size_in_bytes < other + 2 * decoded_matrix


def test_qlora_meets_its_targets():
    peer, ours = (
        roofline.compile_for(roofline.H100, program.fun, *jax.eval_shape(program.arguments), triton=True)
        for program in WORKLOADS["qlora"].build(Setting())
    )
    assert roofline.seconds(roofline.kernels(ours)) <= 1.15 * roofline.seconds(roofline.kernels(peer))
    assert peak_bytes(ours) <= 0.85 * peak_bytes(peer)


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
def test_a_block_recipe_compiles_inside_shard_map_for_two_b200s(recipe):
    mesh = roofline.B200.mesh(2)
    layer = jax.shard_map(jsa.fp8.autocast(jnp.matmul, recipe), mesh=mesh, in_specs=(P("gpu"), P()), out_specs=P("gpu"))
    step = jax.value_and_grad(lambda x, w: jnp.sum(jnp.tanh(layer(x, w))), (0, 1))
    whole = jax.NamedSharding(mesh, P())
    args = plain(256, 128), plain(128, 128)
    program = roofline.compile_for(roofline.B200, step, *args, in_shardings=whole, out_shardings=whole)
    assert [gemm.bits for kernel in roofline.kernels(program) for gemm in kernel.gemms] == [16] * 3


@pytest.mark.parametrize(
    ("capability", "under_scalify", "under_autocast"),
    [((7, 5), "f32", "f16"), ((8, 0), "bf16", "bf16"), ((8, 9), "bf16", "f8e4m3fn")],
    ids=["T4", "A100", "L4"],
)
def test_the_gemms_of_older_gpus_are_those_that_the_manual_names(capability, under_scalify, under_autocast):
    def products(x, w, half):
        return jsa.scalify(jnp.matmul)(x, half), jsa.fp8.autocast(jnp.matmul)(x, w)

    gpu = replace(roofline.H100, major=capability[0], minor=capability[1])
    program = roofline.compile_for(gpu, products, plain(256, 256), plain(256, 256), stored(jnp.float16, None, 256, 256))
    gemms = [kernel for kernel in roofline.kernels(program) if kernel.gemms]
    assert {kernel.gemms[0].operands[0].dtype for kernel in gemms} == {under_scalify, under_autocast}
    assert "f16" not in {kernel.results[0].dtype for kernel in gemms}  # which a sum of FP8 data would overflow
