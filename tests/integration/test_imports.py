"""The packages depend on each other in one direction, through public names, and declare what they import."""

import ast
import functools
import graphlib
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import jax_scalify as jsa

PACKAGES = Path(__file__).parents[2] / "packages"
ORDER = ["core", "ops", "fp8", "nn"]
# From the top down. A file or folder imports only from its own line and those below.
LAYERS = {
    "core": """
        __init__ __main__ core lax tree testing extend internal _debug _builtin
        _cli
        _transforms
        _rules
        _interpreter
        _jaxpr
        _storage
        _plugins
        typing _pytree _misuse _paths
        _array
        _aliases _config _dtypes _blocks _pow2 _probes _compat _kinds _spare_bits _pickles _thresholds _keywords _gauges
        _memory
    """,
    "ops": """
        __init__ families internal _plugin
        _check _monitor
        _report _axis_scaler _casting _custom_scale _debugging _rescaling _backward _fuse
        _observe _rules _cpu _experts
        _products _program _attention
    """,
    "fp8": """
        __init__ _plugin
        _compress
        _autocast
        _matmul
        _delayed _recipe _operation
        _program _formats
    """,
    "nn": """
        __init__ _plugin
        _quantize _finetune _generate
        _train _gguf _keras
        _llama
        _checkpoint _optimizer _transformer _rotary _attention _cache _mlp _conv _linear _norm _dropout _loss
        _engines
        _files
        _activations _checks _scaled _commands
    """,
}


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


@functools.cache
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


@functools.cache
def imports(package):
    """The files of a package that each of its files imports from, also inside functions or only for type checking."""
    source = PACKAGES / f"scalify-{package}/src"
    root = source / "jax_scalify" / ("" if package == "core" else package)
    files = {file.relative_to(source).with_suffix("").parts: file for file in root.rglob("*.py")}

    def home(name):
        paths = (path for n in range(len(name), 0, -1) for path in (tuple(name[:n]), (*name[:n], "__init__")))
        return next((files[path].relative_to(root) for path in paths if path in files), None)

    graph = {}
    for parts, file in files.items():
        found = {home(name) for name in names_used(file.read_text("utf-8"), list(parts[:-1]))}
        graph[file.relative_to(root)] = found - {None, file.relative_to(root)}
    return graph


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
def test_inside_a_package_imports_point_down_and_make_no_loop(package):
    levels = {name: i for i, line in enumerate(LAYERS[package].strip().splitlines()) for name in line.split()}
    graph = imports(package)
    level = {file: levels[Path(file.parts[0]).stem] for file in graph}
    assert [(str(a), str(b)) for a, used in graph.items() for b in used if level[b] < level[a]] == []
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph) > 10


@pytest.mark.parametrize("package", ORDER)
def test_no_private_name_of_a_sibling_or_of_jax_is_used(package):
    assert [(file, name) for file, name in uses(package) if owner(name) != package and is_private(name)] == []


@pytest.mark.parametrize("package", ORDER)
@pytest.mark.sampled(2)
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
assert not {"optax", "rich", "matplotlib", "safetensors", "chardet"} & sys.modules.keys()
assert not {"jax_scalify.nn._linear", "jax_scalify.nn._train"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_version_is_that_of_core():
    assert jsa.__version__ == project("core")["version"]


@pytest.mark.slow
def test_a_jax_that_is_newer_than_any_tested_gets_one_warning():
    code = "import jax; jax.__version__ = '0.99.0'; import jax_scalify as jsa; -jsa.as_scaled_array(1.0)"
    result = subprocess.run([sys.executable, "-W", "always", "-c", code], check=True, capture_output=True, text=True)
    assert result.stderr.count("JAX 0.99.0 is newer than any") == 1
