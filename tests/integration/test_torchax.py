"""A pretrained DistilBERT runs through torchax under `scalify`, `autocast` and `compress`."""

import os
import re
import subprocess
from pathlib import Path

import pytest

PYTHON = os.environ.get("SCALIFY_CLIENT_PYTHON")
EXAMPLE = Path(__file__).parents[2] / "examples" / "torchax_distilbert.py"
# torchax 0.0.13 lists overloads for named tensors, which PyTorch 2.13 has dropped. No model calls them.
LAUNCHER = """
import re, runpy, sys, torch
packet = type(torch.ops.aten.prod)
find = packet.__getattr__
is_dropped = re.compile("(?i)dimname|names").search
packet.__getattr__ = lambda self, name: find(self, self.overloads()[0] if is_dropped(name) else name)
import torchax, torchax.decompositions
packet.__getattr__ = find
runpy.run_path(sys.argv[1], run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.client
@pytest.mark.skipif(not PYTHON, reason="set SCALIFY_CLIENT_PYTHON to the output of `hatch run client:where`")
def test_the_example_follows_pytorch_in_each_precision():
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    done = subprocess.run([PYTHON, "-P", "-c", LAUNCHER, EXAMPLE], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
    rows = re.findall(r"(\w+): (\d+) MB, labels (\[.*\]), ([\d.]+)%", done.stdout)
    assert [(name, labels) for name, _, labels, _ in rows] == [
        (name, "[1, 0, 1, 0]") for name in ("FP16", "FP8", "INT4")
    ]
    (half, half_error), (full, fp8_error), (small, int4_error) = ((int(size), float(off)) for _, size, _, off in rows)
    assert half < 0.51 * full and small < 0.5 * full
    assert 0 < half_error < 1 and half_error < fp8_error < 3 and 0 < int4_error < 5
