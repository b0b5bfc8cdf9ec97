"""Compare Scalify with its peers on a GPU, and print a Markdown table.

The table has the workloads, or with --contenders one AdamW step in each precision and recipe. By default the programs
are compiled for a GPU that need not be there, and their time is modelled. With --time they run on this machine's GPU.
Scalify need not be installed.

Usage: python tools/gpu_benchmark.py [WORKLOAD ...] [--time]
       python tools/gpu_benchmark.py --contenders [CONTENDER ...] [--time]
"""

import argparse
import importlib.util
import math
import sys
from collections.abc import Collection

from benchmarks import checkout

checkout.use()

import jax  # noqa: E402
from benchmarks import contender_table, llama, roofline, workload_table  # noqa: E402
from benchmarks.workloads import WORKLOADS  # noqa: E402

GPUS = {"h100": roofline.H100, "b200": roofline.B200}
CHOICES = {"norm": list(llama.NORMS), "activation": list(llama.ACTIVATIONS), "attention": ["xla", "cudnn"]}
SHRINKS = [1, 2, 4, 8, 16, 32, 64]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"contenders, or some of: {' '.join(WORKLOADS)}")
    parser.add_argument("--time", action="store_true", help="run and time the programs on this machine's device")
    parser.add_argument("--rounds", type=int, default=20, help="timed rounds")
    parser.add_argument("--gpu", choices=GPUS, default="h100", help="the GPU to model")
    parser.add_argument("--top", type=int, default=0, help="list this many of the costliest modelled kernels")

    group = parser.add_argument_group("workloads")
    group.add_argument("--shrink", type=int, choices=SHRINKS, default=1, help="divide their lengths by this")
    group.add_argument("--seconds", type=float, default=math.inf, help="start to time none after this long")

    group = parser.add_argument_group("contenders")
    group.add_argument("--contenders", action="store_true", help=f"by default: {' '.join(contender_table.DEFAULT)}")
    group.add_argument("--triton", action="store_true", help="model Triton's GEMMs in place of cuBLAS's")
    for name, value in vars(llama.Config()).items():
        text = f"of the model (default: {value})"
        if value is False:
            group.add_argument(f"--{name}", action="store_true", help=text)
        else:
            group.add_argument(f"--{name}", default=value, type=type(value), choices=CHOICES.get(name), help=text)
    return parser


def check_names(parser: argparse.ArgumentParser, names: list[str], kind: str, known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            parser.error(f"unknown {kind} {name!r}: choose from {', '.join(known)}")


def main() -> None:
    parser = make_parser()
    args = parser.parse_intermixed_args()
    config = llama.Config(**{name: getattr(args, name) for name in vars(llama.Config())})
    if not args.time:
        jax.config.update("jax_platforms", "cpu")
    if args.contenders:
        check_names(parser, args.names, "contender", llama.contender_names())
    elif args.triton or config != llama.Config() or set(args.names) & set(llama.contender_names()):
        parser.error("contenders, --triton and the model's flags need --contenders")
    else:
        check_names(parser, args.names, "workload", WORKLOADS)
    if min(args.rounds, *(n for n in vars(config).values() if type(n) is int)) < 1:
        parser.error("the rounds and sizes must be positive")
    if config.width % (2 * config.heads) or config.heads % config.groups:
        parser.error("the width must be an even multiple of the heads, and the heads a multiple of the groups")
    if not args.time and importlib.util.find_spec("jax_plugins") is None:
        parser.error(f"modelling needs {', '.join(roofline.PACKAGES)}: install them, the first two at JAX's version")

    names = args.names or list(contender_table.DEFAULT if args.contenders else WORKLOADS)
    if args.contenders and args.time:
        contender_table.measure(names, config, args.rounds)
    elif args.contenders:
        contender_table.model(names, config, GPUS[args.gpu], args.triton, args.top)
    elif args.time:
        sys.exit(not workload_table.measure(names, args.shrink, args.rounds, args.seconds))
    else:
        workload_table.model(names, args.shrink, GPUS[args.gpu], args.top)


if __name__ == "__main__":
    main()
