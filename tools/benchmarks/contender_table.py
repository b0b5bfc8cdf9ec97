"""The table of the contenders: one AdamW step in each precision and recipe, modelled or measured."""

import collections
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jax_scalify as jsa

from . import llama, roofline
from .tables import costliest, header, row
from .timing import interleave, peak_bytes, ratio

DEFAULT = [
    *("fp32", "bf16", "flax-fp8", "qwix-fp8"),
    *("bf16+autocast", "bf16+row", "bf16+block"),
    *("scalify", "scalify+fuse", "scalify+autocast"),
]
RIVALS = {"scalify+autocast": "flax-fp8", "bf16+autocast": "qwix-fp8", "scalify+fuse": "bf16", "bf16+block": "bf16"}
RIVALS |= {f"{name}+monitor": name for name in ("scalify", "scalify+autocast", "fp32+autocast")}
KINDS = "GEMM 32", "GEMM 16", "GEMM 8", "GEMM 4", "attention", "other"


def trainings(names: list[str], config: llama.Config) -> Iterator[tuple[str, llama.Training]]:
    for name in names:
        training = llama.contender(name, config)
        if training is None:
            print(f"Skipped {name}, which is not installed.", file=sys.stderr)
        else:
            yield name, training


def compare(label: str, time_ratio: Callable[[str, str], str], memory: dict[str, int]) -> None:
    pairs = [pair for pair in RIVALS.items() if set(pair) <= set(memory)]
    if pairs:
        header("Step", "Against", f"Time, {label}", "Memory")
    for ours, rival in pairs:
        row(ours, rival, time_ratio(ours, rival), f"{memory[ours] / memory[rival]:.2f}")


def model(names: list[str], config: llama.Config, gpu: roofline.Gpu, triton: bool, top: int) -> None:
    print(f"JAX {jax.__version__}, compiled for an {gpu.name}; {config}. Every time is modelled.")
    header("Contender", "ms, modelled", *KINDS, "GB", "Kernels")
    batch, found, memory = jax.eval_shape(lambda: llama.tokens(config)), {}, {}
    for name, (step, start) in trainings(names, config):
        compiled = roofline.compile_for(gpu, step, jax.eval_shape(start, batch), batch, triton=triton, donate_argnums=0)
        found[name], memory[name] = roofline.kernels(compiled, gpu), peak_bytes(compiled)
        ms: dict[str, float] = collections.defaultdict(float)
        for kernel in found[name]:
            ms[kernel.kind] += 1e3 * kernel.seconds
        parts = (f"{ms[kind]:.1f}" if kind in ms else "" for kind in KINDS)
        row(name, f"{sum(ms.values()):.1f}", *parts, f"{memory[name] / 1e9:.1f}", len(found[name]))
    compare("modelled", lambda a, b: f"{roofline.seconds(found[a]) / roofline.seconds(found[b]):.2f}", memory)
    if top:
        for name, kernels in found.items():
            costliest(f"{name} that are no GEMM", [kernel for kernel in kernels if not kernel.gemms], top)


class Run:
    """A contender that takes one more step each time that it is called."""

    def __init__(self, training: llama.Training, batch: jax.Array) -> None:
        self.state, self.batch, self.losses = jax.jit(training.start)(batch), batch, []
        self.compiled = jax.jit(training.step, donate_argnums=0).lower(self.state, batch).compile()

    def __call__(self) -> Any:
        self.state, loss = self.compiled(self.state, self.batch)
        self.losses.append(jax.tree.leaves(loss)[0])
        return self.state


def measure(names: list[str], config: llama.Config, rounds: int) -> None:
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; {config}. Medians of {rounds} interleaved rounds.")
    runs = {name: Run(training, llama.tokens(config)) for name, training in trainings(names, config)}
    times = interleave(dict(runs), rounds, warm_up=3)
    memory = {name: peak_bytes(run.compiled) for name, run in runs.items()}
    header("Contender", "ms, measured", "GB", "First loss", "Last loss")
    for name, run in runs.items():
        losses = (f"{float(jsa.asarray(run.losses[i])):.3f}" for i in (0, -1))
        row(name, f"{1e3 * np.median(times[name]):.1f}", f"{memory[name] / 1e9:.1f}", *losses)
    compare("measured", lambda a, b: ratio(times[a], times[b]), memory)
