import gc
import os
from collections import Counter

import jax
import pytest

import jax_scalify as jsa

# The workers use every core already.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_parallel_codegen_split_count=1"
os.environ["KERAS_BACKEND"] = "jax"
# For the tests of sharding. Work that names no sharding runs on the first device, as it would with only one.
jax.config.update("jax_num_cpu_devices", 4)


def pytest_addoption(parser):
    parser.addoption("--quick-codegen", action="store_true", help="on JAX 0.10, use XLA's older CPU code generator")


def pytest_configure(config):
    """The older generator compiles these programs in half the time. Later versions are as quick, and lack the flag."""
    if config.getoption("quick_codegen") and jax.__version_info__ < (0, 11):
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of the cases of a test that is marked `sampled(n)`, every n-th is quick. The others run with the slow tests."""
    seen = Counter()
    for item in items:
        if (sampled := item.get_closest_marker("sampled")) and not item.get_closest_marker("slow"):
            if seen[item.function] % sampled.args[0]:
                item.add_marker("slow")
            seen[item.function] += 1


def pytest_collection_finish():
    """JAX's caches grow to millions of objects, which the collector would keep walking through."""
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Most programs here are so small that nearly all their time would go into LLVM's optimisations.

    XLA's own passes, which may drop a rounding, still run. A test that trains, or that checks a tuned form, is
    marked `optimized`, or `slow` and neither `sampled` nor `brisk`.
    """
    marks = {mark.name for mark in request.node.iter_markers()}
    is_optimized = "optimized" in marks or ("slow" in marks and not marks & {"sampled", "brisk"})
    jax.config.update("jax_disable_most_optimizations", not is_optimized)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.slow)], ids=["float32", "as on a GPU"])
def each_rounding(request):
    """Runs a test with the CPU's float32 results, and again with the GPU's roundings."""
    with jsa.ScalifyConfig(gpu_rounding=request.param):
        yield
