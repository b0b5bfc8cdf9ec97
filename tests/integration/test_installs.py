"""Installs into fresh environments, used from outside the checkout. These tests download from the package index."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
BRIEFLY = ["--steps", "30", "--layers", "1", "--width", "32"]


def run(*command, cwd, status=0):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def install(folder, *requirements):
    """The `bin` folder of a new environment that holds `requirements`."""
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    run(folder / "venv/bin/pip", "install", "--no-compile", *requirements, cwd=folder)
    return folder / "venv/bin"


def assert_trained(output):
    losses = dict(re.findall(r"^\s*(FP\d+)\s+(\d\.\d+) ", output, re.MULTILINE))
    assert list(losses) == ["FP32", "FP16", "FP8"], output
    # Guessing evenly among the text's hundred or so characters scores 4.6.
    assert all(float(loss) < 3.5 for loss in losses.values()), output


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository with the working tree's packages, uncommitted changes included."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "packages", folder / "packages")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    run("git", *identity, "commit", "-m", "Snapshot", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheels(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    run(install(folder, "pip") / "pip", "wheel", "--no-deps", *source.glob("packages/*"), cwd=folder)
    return list(folder.glob("*.whl"))


def test_the_main_job_runs_from_wheels(wheels, tmp_path):
    scalify = install(tmp_path, *wheels) / "scalify"
    assert_trained(run(scalify, "train", *BRIEFLY, cwd=tmp_path))
    assert "pip install matplotlib" in run(scalify, "train", "--plot", "loss.png", cwd=tmp_path, status=2)


def test_the_main_job_runs_and_plots_from_a_git_url(source, tmp_path):
    # The pip that comes with Python 3.11 refuses a `name @ URL` without a host.
    scalify = install(tmp_path, f"scalify-all[plot] @ git+file://localhost{source}") / "scalify"
    assert_trained(run(scalify, "train", *BRIEFLY, "--plot", "loss.svg", cwd=tmp_path))
    assert "FP8, held-out loss" in (tmp_path / "loss.svg").read_text("utf-8")


def test_core_alone_gives_right_values_and_an_install_hint(source, tmp_path):
    python = install(tmp_path, f"git+{source.as_uri()}#subdirectory=packages/scalify-core") / "python"
    code = """
import jax, jax.numpy as jnp, numpy as np, jax_scalify as jsa

@jax.value_and_grad
def f(w, x):
    h, _ = jax.lax.scan(lambda h, _: (jnp.tanh(h @ w), None), x * 1e-6, length=2)
    return jax.nn.logsumexp(h)

random = np.random.default_rng(0)
args = np.float32(random.normal(size=(32, 32)) / 8), np.float32(random.normal(size=(16, 32)) * 1e6)
for actual, expected in zip(jax.jit(jsa.scalify(f))(*jsa.quantize(args, jnp.float16)), f(*args)):
    assert isinstance(actual, jsa.ScaledArray)
    assert np.linalg.norm(np.asarray(actual) - expected) < 5e-3 * np.linalg.norm(expected)

for name in ("ops", "fp8", "nn"):
    try:
        getattr(jsa, name)
    except AttributeError as error:
        print(error)
"""
    output = run(python, "-W", "ignore", "-c", code, cwd=tmp_path)
    for name in ("ops", "fp8", "nn"):
        assert re.search(f"install.*scalify-{name}", output), output
