"""`tools/gpu_benchmark.py`, as a user runs it."""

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


def run(arguments):
    return subprocess.run([sys.executable, "-c", BARE, TOOL, *arguments.split()], capture_output=True, text=True)


def test_it_times_the_steps_from_a_bare_checkout():
    done = run(f"flax-fp8 qwix-fp8 scalify+autocast --time {TINY}")
    assert done.returncode == 0, done.stderr
    assert "Skipped qwix-fp8" in done.stderr and "No scale rule" not in done.stderr
    assert "| scalify+autocast | flax-fp8 |" in done.stdout and "modelled" not in done.stdout
    losses = re.findall(r"\| (\d\.\d{3}) \| (\d\.\d{3}) \|$", done.stdout, re.MULTILINE)
    assert len(losses) == 2 and all(float(last) < float(first) for first, last in losses)


@pytest.mark.parametrize(("arguments", "message"), [("fp12", "choose from fp32"), ("--heads 3", "even multiple")])
def test_it_names_a_bad_argument(arguments, message):
    done = run(arguments)
    assert done.returncode == 2 and message in done.stderr
