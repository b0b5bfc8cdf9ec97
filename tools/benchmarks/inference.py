"""Decoding from FP8 weights."""

import multiprocessing
import resource
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_scalify as jsa

from .model import Size
from .timing import Row, interleave, ratio

sys.path.append(str(Path(__file__).parents[2] / "examples"))

CACHE_LENGTH = 128


def matvec(size: Size, rounds: int) -> Iterator[Row]:
    weights, vector = (jax.random.normal(jax.random.key(0), shape) for shape in [(4096, 4096), (4096,)])
    for label, fn, block_shape in [
        ("weights @ vector", lambda w, v: w @ v, None),
        ("vector @ weights", lambda w, v: v @ w, None),
        ("vector @ weights in blocks of 128 x 128", lambda w, v: v @ w, (128, 128)),
    ]:
        narrow = jsa.quantize(weights, jnp.float8_e4m3fn, block_shape=block_shape)
        fp32, fp8 = jax.jit(fn), jax.jit(jsa.scalify(fn)).lower(narrow, vector).compile()
        times = interleave({"fp32": partial(fp32, weights, vector), "fp8": partial(fp8, narrow, vector)}, 5 * rounds)
        yield Row(f"4096 x 4096 FP8 {label} / FP32", ratio(times["fp8"], times["fp32"]), "2.0")
        share = fp8.memory_analysis().temp_size_in_bytes / weights.nbytes
        yield Row("Its temporaries / the FP32 matrix", f"{share:.3f}", "no copy")


def _decoder(folder: Path, checkpoint: Path) -> Callable[[], Any]:
    """A function that decodes one more token, from the weights in `checkpoint`."""
    import gpt2_weights

    gpt2, params = gpt2_weights.read_model(folder), jsa.nn.load(checkpoint)
    forward, cache = jax.jit(jsa.scalify(gpt2.forward), donate_argnums=2), gpt2.empty_cache(CACHE_LENGTH)

    def decode() -> Any:
        nonlocal cache
        logits, cache = forward(params, np.array([464], np.int32), cache, np.int32(CACHE_LENGTH // 2))
        return logits

    return decode


def _peak_memory(folder: Path, checkpoint: Path) -> int:
    """The most memory that loading and decoding add to a process that has started JAX."""
    jax.block_until_ready(jax.jit(jnp.sin)(1.0))
    before = _high_water()
    decode = _decoder(folder, checkpoint)
    for _ in range(5):
        jax.block_until_ready(decode())
    return _high_water() - before


def _high_water() -> int:
    if stats := jax.devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    # A child inherits its parent's maximum in `getrusage`, but not in Linux's own count.
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def decoding(size: Size, rounds: int) -> Iterator[Row]:
    import gpt2_weights

    folder = gpt2_weights.fetch()
    stores = {
        "FP32": gpt2_weights.fp32,
        "FP8 weights and embeddings": gpt2_weights.all_fp8,
        "FP8 weights, FP16 embeddings": gpt2_weights.fp8,
    }
    with tempfile.TemporaryDirectory() as scratch:
        files, peaks = {name: Path(scratch, f"{i}.safetensors") for i, name in enumerate(stores)}, {}
        for name, path in files.items():
            jsa.nn.save(path, gpt2_weights.read_params(folder, stores[name]))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                peaks[name] = pool.submit(_peak_memory, folder, path).result()
        times = interleave({name: _decoder(folder, path) for name, path in files.items()}, 3 * rounds)
    for name in list(stores)[1:]:
        yield Row(f"GPT-2 decoding, {name} / FP32: time per token", ratio(times[name], times["FP32"]), "1.5")
        yield Row(f"GPT-2 decoding, {name} / FP32: peak memory", f"{peaks[name] / peaks['FP32']:.2f}", "0.5")
