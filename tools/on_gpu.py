"""Run the value tests on this machine's GPU, and then time the workloads there, within a budget of time.

It needs no installation of Scalify and no network: only jax, flax, optax, pytest and Scalify's own dependencies.

Usage: python tools/on_gpu.py [WORKLOAD ...] [--minutes 10]
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

TOOLS = Path(__file__).resolve().parent
# Their tolerances hold under a GPU's roundings. Each is a pattern for `Path.glob`.
VALUE_TESTS = [
    "tests/ops/test_stored_weights.py",
    "tests/fp8/test_stored_weights.py",
    "tests/ops/test_fuse_cudnn.py",
    "tests/ops/test_cudnn.py",
]
SHARE_OF_TESTS = 0.3  # of the budget, at most
SHARE_OF_LAST_WORKLOAD = 0.1  # No workload starts when less of the budget is left.

_PYTEST = """
import sys
sys.path.insert(0, sys.argv[1])
from benchmarks import checkout
checkout.use()
import pytest
sys.exit(pytest.main(sys.argv[2:]))
"""


def run(title: str, arguments: list[str], seconds: float) -> bool:
    """Run Python in a process of its own, which leaves the GPU's memory free. Returns whether it succeeded in time."""
    print(f"\n## {title}\n", flush=True)
    try:
        return subprocess.run([sys.executable, *arguments], cwd=TOOLS.parent, timeout=seconds).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"\nStopped after {seconds:.0f} seconds. Give more --minutes.", file=sys.stderr)
        return False


def has_gpu() -> bool:
    check = "import sys, jax; sys.exit(jax.default_backend() != 'gpu')"
    return subprocess.run([sys.executable, "-c", check]).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help="by default all")
    parser.add_argument("--minutes", type=float, default=10, help="the budget for all of it")
    parser.add_argument("--rounds", type=int, default=10, help="timed rounds")
    parser.add_argument("--shrink", type=int, default=1, help="divide the workloads' lengths by this")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="choose among the tests, as pytest does")
    parser.add_argument("--cpu", action="store_true", help="go on if there is no GPU")
    args = parser.parse_args()
    if args.minutes <= 0:
        parser.error(f"the minutes must be positive, got {args.minutes}")
    budget = 60 * args.minutes
    deadline = time.monotonic() + budget
    if not args.cpu and not has_gpu():
        parser.error("JAX finds no GPU: install its CUDA build, or add --cpu --shrink 64 to try the command")

    files = [str(path) for pattern in VALUE_TESTS for path in sorted(TOOLS.parent.glob(pattern))]
    options = ["-q", "-p", "no:cacheprovider", "-m", "cuda or not slow", "-k", args.k]
    have_passed = run("Values", ["-c", _PYTEST, str(TOOLS), *options, *files], SHARE_OF_TESTS * budget)

    left = deadline - time.monotonic()
    flags = {"--rounds": args.rounds, "--shrink": args.shrink, "--seconds": left - SHARE_OF_LAST_WORKLOAD * budget}
    options = ["--time", *(f"{flag}={value}" for flag, value in flags.items())]
    are_timed = run("Times", [str(TOOLS / "gpu_benchmark.py"), *args.names, *options], left)

    print(f"\nThe value tests passed: {have_passed}. Every workload was timed: {are_timed}.")
    sys.exit(not (have_passed and are_timed))


if __name__ == "__main__":
    main()
