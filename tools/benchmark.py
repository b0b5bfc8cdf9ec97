"""Measure Scalify beside FP32, BF16, Flax's FP8 and Qwix, and print a Markdown table.

Usage: hatch run benchmark:run [PART ...] [--rounds N]
"""

import argparse
import os
import platform

# Some parts start a second process, which needs room on the same GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
from benchmarks import attention, experts, growth, inference, serving, training
from benchmarks.model import Size

PARTS = {
    "steps": training.steps,
    "measurements": training.measurements,
    "plain": training.plain_inputs,
    "attention": attention.attention,
    "experts": experts.experts,
    "matvec": inference.matvec,
    "decoding": inference.decoding,
    "four-bits": serving.four_bits,
    "caches": serving.caches,
    "qlora": serving.qlora,
    "growth": growth.growth,
    "leaves": growth.leaves,
    "tracing": growth.tracing,
}
ON_CPU, ON_GPU = Size(width=256, layers=4, batch=8, length=128), Size(width=4096, layers=4, batch=4, length=1024)


def main() -> None:
    default = ON_CPU if jax.default_backend() == "cpu" else ON_GPU
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--rounds", type=int, default=30, help="timed rounds; a tenth as many for compilation")
    for name, value in vars(default).items():
        parser.add_argument(f"--{name}", type=int, default=value, help=f"of the transformer (default: {value})")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)!r}: choose from {', '.join(PARTS)}")
    size = Size(**{name: getattr(args, name) for name in vars(default)})
    if min(args.rounds, *vars(size).values()) < 1 or size.width % min(size.width, 64):
        parser.error("the rounds and sizes must be positive, and a width above 64 a multiple of 64")

    device = jax.devices()[0].device_kind
    print(f"JAX {jax.__version__} on {device}, {os.cpu_count()} {platform.machine()} cores; {size}.")
    print("A ratio of times is the median over interleaved rounds, with its quartiles.\n")
    print("| Figure | Measured | Target, at most |\n| --- | --- | --- |")
    for part in args.parts or PARTS:
        for row in PARTS[part](size, args.rounds):
            print(f"| {row.figure} | {row.measured} | {row.target} |", flush=True)


if __name__ == "__main__":
    main()
