"""Compare an AdamW step of Llama-3-8B's layers in each precision on a GPU, and print a Markdown table.

By default the step is compiled for a GPU that need not be there, and its time is modelled. With --time it is run on
this machine's GPU. Scalify need not be installed, and a peer that is absent is skipped.

Usage: python tools/gpu_benchmark.py [CONTENDER ...] [--time]
"""

import argparse
import collections
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import checkout

checkout.use()

import jax  # noqa: E402
import numpy as np  # noqa: E402
from benchmarks import llama, roofline  # noqa: E402
from benchmarks.timing import interleave, peak_bytes, ratio  # noqa: E402

import jax_scalify as jsa  # noqa: E402

DEFAULT = "fp32 bf16 flax-fp8 qwix-fp8 bf16+autocast bf16+row bf16+block scalify scalify+autocast".split()  # noqa: SIM905
RIVALS = {"scalify+autocast": "flax-fp8", "bf16+autocast": "qwix-fp8", "scalify": "bf16", "bf16+block": "bf16"}
GPUS = {"h100": roofline.H100, "b200": roofline.B200}
KINDS = "GEMM 32", "GEMM 16", "GEMM 8", "GEMM 4", "other"
CHOICES = {"norm": list(llama.NORMS), "activation": list(llama.ACTIVATIONS), "attention": ["xla", "cudnn"]}


def row(*cells: Any) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*("---" for _ in cells))


def trainings(names: list[str], config: llama.Config) -> Iterator[tuple[str, llama.Training]]:
    for name in names:
        if (training := llama.contender(name, config)) is None:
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
    for name, kernels in found.items() if top else ():
        print(f"\nThe costliest kernels of {name} that are no GEMM, in modelled ms:")
        for kernel in sorted((k for k in kernels if not k.gemms), key=lambda k: -k.seconds)[:top]:
            print(f"  {1e3 * kernel.seconds:5.2f} {' '.join(map(str, kernel.results))[:90]} {kernel.source[-70:]}")


class Run:
    """A contender that takes one more step each time that it is called."""

    def __init__(self, training: llama.Training, batch: jax.Array) -> None:
        self.state, self.batch, self.losses = jax.jit(training.start)(batch), batch, []
        self.compiled = jax.jit(training.step, donate_argnums=0).lower(self.state, batch).compile()

    def __call__(self) -> Any:
        self.state, loss = self.compiled(self.state, self.batch)
        self.losses.append(loss)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="CONTENDER", help=f"by default: {' '.join(DEFAULT)}")
    parser.add_argument("--time", action="store_true", help="run and time the steps on this machine's device")
    parser.add_argument("--rounds", type=int, default=20, help="timed rounds")
    parser.add_argument("--gpu", choices=GPUS, default="h100", help="the GPU to model")
    parser.add_argument("--triton", action="store_true", help="model Triton's GEMMs in place of cuBLAS's")
    parser.add_argument("--top", type=int, default=0, help="list this many of the costliest modelled kernels")
    for name, value in vars(llama.Config()).items():
        kind: Any = {"action": "store_true"} if value is False else {"type": type(value), "choices": CHOICES.get(name)}
        parser.add_argument(f"--{name}", default=value, help=f"of the model (default: {value})", **kind)
    args = parser.parse_args()
    config = llama.Config(**{name: getattr(args, name) for name in vars(llama.Config())})
    if not args.time:
        jax.config.update("jax_platforms", "cpu")
    if unknown := set(args.names) - set(llama.contender_names()):
        parser.error(f"unknown contender {min(unknown)!r}: choose from {', '.join(llama.contender_names())}")
    if min(args.rounds, *(n for n in vars(config).values() if type(n) is int)) < 1:
        parser.error("the rounds and sizes must be positive")
    if config.width % (2 * config.heads) or config.heads % config.groups:
        parser.error("the width must be an even multiple of the heads, and the heads a multiple of the groups")
    if args.time:
        measure(args.names or DEFAULT, config, args.rounds)
    elif config.attention == "cudnn":
        parser.error("cuDNN's attention compiles only on a real GPU: add --time")
    elif importlib.util.find_spec("jax_plugins") is None:
        parser.error(f"modelling needs {', '.join(roofline.PACKAGES)}: install them, the first two at JAX's version")
    else:
        model(args.names or DEFAULT, config, GPUS[args.gpu], args.triton, args.top)


if __name__ == "__main__":
    main()
