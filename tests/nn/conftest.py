import jax
import pytest


@pytest.fixture(scope="module")
def quick_compilation():
    """For modules whose programs are so small that nearly all their time goes into optimising them."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
