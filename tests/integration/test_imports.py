"""The packages depend on each other in one direction, through public names, and declare what they import."""

import ast
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PACKAGES = Path(__file__).parents[2] / "packages"
ORDER = ["core", "ops", "fp8", "nn"]


def project(package):
    return tomllib.loads((PACKAGES / f"scalify-{package}/pyproject.toml").read_text())["project"]


def requirements(package):
    lines = [*project(package)["dependencies"]]
    for extra in project(package).get("optional-dependencies", {}).values():
        lines += extra
    return {canonicalize_name(r.name): r.specifier for r in map(Requirement, lines)}


def names_used(source, parent):
    """The dotted names, as lists, that a module inside `parent` imports or reaches through an imported name."""
    nodes = list(ast.walk(ast.parse(source)))
    bound = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                path = alias.name.split(".")
                bound[alias.asname or path[0]] = path if alias.asname else path[:1]
                yield path
        elif isinstance(node, ast.ImportFrom):
            base = parent[: len(parent) - node.level + 1] if node.level else []
            for alias in node.names:
                bound[alias.asname or alias.name] = [*base, *filter(None, (node.module or "").split(".")), alias.name]
                yield bound[alias.asname or alias.name]
    for node in nodes:
        if isinstance(node, ast.Attribute):
            head, *rest = ast.unparse(node).split(".")
            if head in bound and all(map(str.isidentifier, rest)):
                yield bound[head] + rest


def uses(package):
    root = PACKAGES / f"scalify-{package}/src"
    found = [
        (file.name, name)
        for file in root.rglob("*.py")
        for name in names_used(file.read_text("utf-8"), list(file.parent.relative_to(root).parts))
    ]
    assert found
    return found


def owner(name):
    if name[0] == "jax_scalify":
        return name[1] if name[1:] and name[1] in ORDER else "core"
    return None


def is_private(name):
    return any(part.startswith("_") and not part.endswith("__") for part in name)


def test_the_scan_sees_through_aliases_and_relative_imports():
    source = "import jax_scalify as jsa\nfrom .. import _a\nfrom jax import numpy as jnp\njsa.nn.f(jnp._b)"
    found = {".".join(name) for name in names_used(source, ["jax_scalify", "ops"])}
    assert found >= {"jax_scalify._a", "jax_scalify.nn.f", "jax.numpy._b"}


@pytest.mark.parametrize("package", ORDER)
def test_imports_point_one_way(package):
    later = ORDER[ORDER.index(package) + 1 :]
    assert [use for use in uses(package) if owner(use[1]) in later] == []


@pytest.mark.parametrize("package", ORDER)
def test_no_private_name_of_a_sibling_or_of_jax_is_used(package):
    assert [(file, name) for file, name in uses(package) if owner(name) != package and is_private(name)] == []


@pytest.mark.parametrize("package", ORDER)
def test_every_imported_library_is_declared(package):
    libraries = {name[0] for _, name in uses(package)} - {"jax_scalify", *sys.stdlib_module_names}
    providers = packages_distributions()
    declared = requirements(package).keys()
    assert [name for name in libraries if not declared & set(map(canonicalize_name, providers[name]))] == []


def test_core_depends_on_five_libraries_alone():
    assert requirements("core").keys() == {"jax", "jaxlib", "ml-dtypes", "numpy", "pluggy"}


@pytest.mark.parametrize("package", ORDER)
def test_each_package_is_typed_and_takes_a_range_of_its_siblings(package):
    assert list((PACKAGES / f"scalify-{package}/src").rglob("py.typed"))
    for sibling in ORDER[: ORDER.index(package)]:
        versions = requirements(package)[f"scalify-{sibling}"]
        assert project(sibling)["version"] in versions
        assert {bound.operator for bound in versions} == {">=", "<"}


def test_siblings_load_on_demand_and_bring_no_heavy_library():
    code = """
import sys, jax.numpy as jnp, jax_scalify as jsa
assert not {"jax_scalify.ops", "jax_scalify.fp8", "jax_scalify.nn"} & sys.modules.keys()
jsa.scalify(jnp.square)(jsa.as_scaled_array(jnp.ones(2)))
assert "jax_scalify.nn._plugin" in sys.modules
assert not {"optax", "rich", "matplotlib"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
