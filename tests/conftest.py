import jax
import pytest

import jax_scalify as jsa

# For the tests of sharding. Work that names no sharding runs on the first device, as it would with only one.
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Most programs here are so small that nearly all their time would go into LLVM's optimisations.

    XLA's own passes, which may drop a rounding, still run. A test that trains, or that checks a tuned form, is
    marked `optimized` or `slow`.
    """
    marked = any(request.node.get_closest_marker(name) for name in ("optimized", "slow"))
    jax.config.update("jax_disable_most_optimizations", not marked)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.slow)], ids=["float32", "as on a GPU"])
def each_rounding(request):
    """Runs a test with the CPU's float32 results, and again with the GPU's roundings."""
    with jsa.ScalifyConfig(gpu_rounding=request.param):
        yield
