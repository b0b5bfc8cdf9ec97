"""`tools/gpu_benchmark.py` and `tools/on_gpu.py`, as a user runs them."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).parents[2] / "tools" / "gpu_benchmark.py"
TINY = "--width 32 --hidden 32 --heads 2 --groups 1 --batch 2 --length 8 --rounds 2"
# Runs the tool where neither Scalify nor Qwix is installed.
BARE = """
import importlib.metadata as metadata, runpy, sys
everything, ours = metadata.distributions, {d.locate_file("") for d in metadata.distributions(name="scalify-core")}
metadata.distributions = lambda: (d for d in everything() if "scalify" not in d.name or d.locate_file("") not in ours)
sys.path[:] = [sys.argv[1].rpartition("/")[0], *(path for path in sys.path if "packages/scalify-" not in path)]
sys.modules["qwix"], sys.argv = None, sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""

pytestmark = pytest.mark.slow


def run(arguments, tool=TOOL):
    return subprocess.run([sys.executable, "-c", BARE, tool, *arguments.split()], capture_output=True, text=True)


def test_it_times_the_steps_from_a_bare_checkout():
    done = run(f"--contenders flax-fp8 qwix-fp8 scalify+autocast --time {TINY}")
    assert done.returncode == 0, done.stderr
    assert "Skipped qwix-fp8" in done.stderr and "No scale rule" not in done.stderr
    assert "| scalify+autocast | flax-fp8 |" in done.stdout and "modelled" not in done.stdout
    losses = re.findall(r"\| (\d\.\d{3}) \| (\d\.\d{3}) \|$", done.stdout, re.MULTILINE)
    assert len(losses) == 2 and all(float(last) < float(first) for first, last in losses)


def test_one_command_tests_values_and_times_workloads():
    done = run("token-int4 --cpu --shrink 64 --rounds 2 -k extreme_scales", TOOL.with_name("on_gpu.py"))
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\d+ passed", done.stdout) and "modelled" not in done.stdout
    assert "| token-int4 | bfloat16 |" in done.stdout


def test_it_says_which_workloads_it_had_no_time_for():
    done = run("--time --seconds -1 experts")
    assert done.returncode == 1 and "experts was not timed" in done.stderr


@pytest.mark.cuda
@pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs JAX's CUDA plugin")
def test_it_models_a_workload():
    done = run("token-nf4 --top 1")
    assert done.returncode == 0, done.stderr
    time, memory = map(float, re.search(r"\| token-nf4 .* \| (\S+) \| (\S+) \|", done.stdout).groups())
    assert time <= 0.4 and memory <= 0.3 and "costliest" in done.stdout and "measured" not in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("token-int3", "choose from train-1k"),
        ("--contenders fp12", "choose from fp32"),
        ("--contenders --heads 3", "even multiple"),
        ("bf16", "need --contenders"),
    ],
)
def test_it_names_a_bad_argument(arguments, message):
    done = run(arguments)
    assert done.returncode == 2 and message in done.stderr
