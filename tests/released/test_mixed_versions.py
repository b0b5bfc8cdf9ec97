"""Each package works beside the oldest siblings that its range allows, and released plugins on today's core.

The siblings come from this repository's history, so a shallow clone cannot run these.
"""

import os
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
ORDER = ["core", "ops", "fp8", "nn"]
RELEASES = ["e9d39ea", "1561e4b"]
SINCE = SpecifierSet(">=0.3.0")  # earlier siblings require a core before 0.3
PROGRAM = """
import sys, warnings
import jax, jax.numpy as jnp, numpy as np, jax_scalify as jsa

warnings.simplefilter("error", jsa.extend.PluginWarning)
warnings.simplefilter("error", jsa.MissingRuleWarning)
packages = sys.argv[1:]
assert [name for name in ("ops", "fp8", "nn") if hasattr(jsa, name)] == packages[1:]
w, x = jax.random.normal(jax.random.key(0), (2, 2, 64, 64)) / 8


def loss(w, x):
    def layer(h, w):
        h = jsa.nn.LayerNorm.init(64)(h) if "nn" in packages else h * jax.lax.rsqrt(jnp.mean(h * h, -1, keepdims=True))
        return h + jax.checkpoint(jax.nn.softmax)(h @ w), None

    return jnp.sum(jax.lax.scan(layer, x, w)[0] ** 2)


for recipe in [None, "current", "propagated", "mxfp8"][: 4 if "fp8" in packages else 1]:
    gradient = jax.grad(jsa.fp8.autocast(loss, jsa.fp8.Recipe.named(recipe, attention=True)) if recipe else loss)
    got, want = jax.jit(jsa.scalify(gradient))(*jsa.quantize((w, x), jnp.float16)), jax.jit(jax.grad(loss))(w, x)
    assert np.linalg.norm(np.asarray(got) - want) < (0.2 if recipe else 0.01) * np.linalg.norm(want), recipe
assert not jsa.ops.report(jsa.scalify(jnp.square))(jsa.quantize(x, jnp.float16)).fallbacks
"""


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, capture_output=True).stdout


@pytest.fixture(autouse=True, scope="module")
def history():
    if subprocess.run(["git", "cat-file", "-e", RELEASES[0]], cwd=ROOT, capture_output=True).returncode:
        pytest.skip("needs the repository's history")


def project(package, commit=None):
    path = f"packages/scalify-{package}/pyproject.toml"
    return tomllib.loads((git("show", f"{commit}:{path}") if commit else (ROOT / path).read_bytes()).decode())[
        "project"
    ]


def oldest(package, allowed):
    """The first commit at which `package` had a version in the range, or None if only the working tree has."""
    commits = (
        git("log", "--reverse", "--format=%H", "--", f"packages/scalify-{package}/pyproject.toml").decode().split()
    )
    return next((commit for commit in commits if project(package, commit)["version"] in allowed), None)


def checked_out(path, commit, folder):
    """The folder `path` at a commit, or in the working tree for None."""
    if commit is None:
        return ROOT / path
    subprocess.run(["tar", "-x", "-C", folder], input=git("archive", commit, path), check=True)
    return folder / path


def run_with(commits, folder):
    """Run the program on each package at its commit."""
    sources = [checked_out(f"packages/scalify-{package}", commit, folder) for package, commit in commits.items()]
    run_installed(sources, folder, "-c", PROGRAM, *commits)


def run_installed(sources, folder, *arguments):
    """Build the `sources`, install them whatever their ranges say, and run Python on the `arguments`."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    (site,) = folder.glob("venv/lib/*/site-packages")
    for source in sources:
        (wheel,) = WheelBuilder(str(source)).build(directory=str(folder), versions=["standard"])
        zipfile.ZipFile(wheel).extractall(site)
    # The libraries are borrowed, without the editable Scalify beside them.
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "scalify" not in entry.name and not (site / entry.name).exists():
            (site / entry.name).symlink_to(entry)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([folder / "venv/bin/python", *arguments], cwd=folder, env=environment, check=True)


@pytest.mark.parametrize("package", ORDER[1:])
def test_a_package_works_with_the_oldest_siblings_that_it_allows(package, tmp_path):
    ranges = {each.name: each.specifier for each in map(Requirement, project(package)["dependencies"])}
    siblings = {name: oldest(name, ranges[f"scalify-{name}"]) for name in ORDER[: ORDER.index(package)]}
    run_with(siblings | {package: None}, tmp_path)


@pytest.mark.parametrize("upgraded", [1, 2])
def test_the_first_packages_of_0_3_work_on_top_of_upgraded_ones(upgraded, tmp_path):
    run_with({package: None if i < upgraded else oldest(package, SINCE) for i, package in enumerate(ORDER)}, tmp_path)


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("package", ORDER[1:])
def test_an_installer_refuses_an_earlier_sibling_beside_this_core(release, package):
    ranges = {each.name: each.specifier for each in map(Requirement, project(package, release)["dependencies"])}
    assert project("core")["version"] not in ranges["scalify-core"]


@pytest.mark.parametrize("release", RELEASES)
def test_the_released_example_plugin_passes_its_tests_on_this_core(release, tmp_path):
    plugin = checked_out("examples/scalify-example-plugin", release, tmp_path)
    run_installed([ROOT / "packages/scalify-core", plugin], tmp_path, "-m", "pytest", "-q", plugin)


@pytest.mark.parametrize("package", ORDER)
def test_a_package_that_differs_from_a_release_has_a_higher_version(package):
    if git("diff", "--stat", RELEASES[-1], "--", f"packages/scalify-{package}/src"):
        assert Version(project(package)["version"]) > Version(project(package, RELEASES[-1])["version"])
