"""Finding and loading plugins. One that is at fault is named, and does not keep the others from loading."""

import difflib
import importlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

import jax
import pluggy
from jax.extend.core import Primitive

from ._config import tracing
from ._hooks import GROUP, HOOK_VERSION, Hooks
from ._op import Rule

HOOKS = tuple(name for name in vars(Hooks) if name.startswith("scalify_"))
RULES = "scalify_rules"
# A plugin that calls `sys.exit` while it loads must not end the user's program.
_FAILURES = (Exception, SystemExit)


@dataclass(frozen=True)
class override:
    """Declare that `rule` replaces the rule that its primitive has. Without this, two rules are an error."""

    rule: Any

    def __post_init__(self) -> None:
        check_rule(self.rule)


def check_rule(rule: Any) -> None:
    if not (callable(rule) or isinstance(rule, Rule)):
        raise TypeError(f"A rule is a function rule(*operands, **params) or comes from a family, got {rule!r}.")


def primitive_name(key: Any) -> str:
    if isinstance(key, Primitive):
        return key.name
    if not isinstance(key, str):
        raise TypeError(f"A rule is keyed by a primitive or its name, such as lax.add_p or 'add', got {key!r}.")
    return key


def checked_table(hook: str, table: Any) -> dict[str, Any]:
    """What was given for `hook`, by name."""
    if not isinstance(table, Mapping):
        raise TypeError(f"Expected a dict by name, got {table!r}.")
    checked = {}
    for key, value in table.items():
        if hook == RULES:
            key = primitive_name(key)
            check_rule(value.rule if isinstance(value, override) else value)
        elif not isinstance(key, str):
            raise TypeError(f"A name must be a string, got {key!r}.")
        elif hook == "scalify_formats" and not hasattr(value, "quantize"):
            raise TypeError(f"The format {key!r} needs a method quantize(x, block_shape), got {value!r}.")
        elif hook != "scalify_formats" and not callable(value):
            raise TypeError(f"{key!r} must be callable, got {value!r}.")
        if key in checked:
            raise ValueError(f"{key!r} is given twice. Keep one.")
        checked[key] = value
    return checked


@dataclass
class Plugin:
    """An entry point, and what came of loading it."""

    name: str
    package: str
    version: str
    module: Any = None
    hooks: dict[str, Any] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    is_importing: bool = False
    """Whether this very thread is in the middle of importing it, so that its hooks do not exist yet."""

    def __str__(self) -> str:
        return f"The Scalify plugin {self.name!r} ({self.package} {self.version})"

    def call(self, hook: str) -> dict[str, Any]:
        """What it returns from `hook`; nothing, and a problem, if that fails."""
        try:
            with tracing(False), jax.core.eval_context():
                table = self.hooks[hook]() if hook in self.hooks else None
            return {} if table is None else checked_table(hook, table)
        except _FAILURES as error:
            self.problems.append(f"{self} failed in {hook}, which is left out: {error!r}")
            return {}


def load() -> list[Plugin]:
    """Core, then the installed plugins by name, whatever their order on the path."""
    core = Plugin("core", "scalify-core", _version("scalify-core"), importlib.import_module("._builtin", __package__))
    plugins = {"core": core}
    for point in sorted(metadata.entry_points(group=GROUP), key=lambda point: (point.name, _package(point))):
        plugin = Plugin(point.name, _package(point), point.dist.version if point.dist else "unknown")
        if plugin.name in plugins:
            other, renamed = plugins[plugin.name].package, f"{plugin.package}:{plugin.name}"
            plugin.problems.append(f"{plugin} has the same name as the plugin of {other}. It is loaded as {renamed!r}.")
            plugin.name = renamed
        plugins[plugin.name] = plugin
        _import(plugin, point)
    manager = pluggy.PluginManager(GROUP)
    manager.add_hookspecs(Hooks)
    for plugin in plugins.values():
        if plugin.module is not None:
            _register(manager, plugin)
    return list(plugins.values())


def _package(point: metadata.EntryPoint) -> str:
    return point.dist.name if point.dist else point.module


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # imported from a source folder
        return "unknown"


def _import(plugin: Plugin, point: metadata.EntryPoint) -> None:
    parts = point.module.split(".")
    try:
        # The first use may come while jit traces, where a plugin's constants would become tracers.
        with tracing(False), jax.core.eval_context():
            for name in (".".join(parts[: i + 1]) for i in range(len(parts))):
                importlib.import_module(name)  # waits for any other thread that imports it
                if getattr(sys.modules[name].__spec__, "_initializing", False):
                    plugin.is_importing = True
                    return
            plugin.module = point.load()
    except _FAILURES as error:
        plugin.problems.append(f"{plugin} failed to load, and is left out: {error!r}")


def _register(manager: pluggy.PluginManager, plugin: Plugin) -> None:
    version = getattr(plugin.module, "SCALIFY_HOOK_VERSION", 1)
    if version != HOOK_VERSION:
        plugin.problems.append(
            f"{plugin} was written for hook version {version!r}, but this scalify-core has version {HOOK_VERSION}, "
            "so it is left out. Upgrade the older of the two."
        )
        return
    try:
        manager.register(plugin.module, plugin.name)
    except (pluggy.PluginValidationError, ValueError) as error:
        plugin.problems.append(f"{plugin} is not valid, and is left out: {error}")
        return
    for caller in manager.get_hookcallers(plugin.module) or ():
        for found in (each for each in caller.get_hookimpls() if each.plugin is plugin.module):
            if caller.name in HOOKS:
                plugin.hooks[caller.name] = found.function
            elif not found.optionalhook:
                (nearest,) = difflib.get_close_matches(caller.name, HOOKS, 1, 0)
                plugin.problems.append(f"{plugin} has the unknown hook {caller.name!r}. Did you mean {nearest!r}?")
    for hook in HOOKS:
        if hook not in plugin.hooks and hasattr(plugin.module, hook):
            plugin.problems.append(f"{plugin} has a function {hook} that is not used. Mark it with @jsa.hookimpl.")
