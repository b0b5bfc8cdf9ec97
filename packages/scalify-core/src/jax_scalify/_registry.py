"""Finding plugins, and what they contribute."""

import importlib
import threading
import warnings
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import numpy as np
import pluggy
from jax.extend.core import Primitive

from ._hooks import GROUP, Format, Hooks


@dataclass(frozen=True)
class Contribution:
    value: Any
    plugin: str


_lock = threading.RLock()
_managers: list[pluggy.PluginManager] = []
_tables: dict[str, dict[str, Contribution]] = {}


def primitive_name(key: Any) -> str:
    if isinstance(key, Primitive):
        return key.name
    if not isinstance(key, str):
        raise TypeError(f"A rule is keyed by a primitive or its name, such as lax.add_p or 'add', got {key!r}.")
    return key


def _manager() -> pluggy.PluginManager:
    if not _managers:
        manager = pluggy.PluginManager(GROUP)
        manager.add_hookspecs(Hooks)
        manager.register(importlib.import_module("._builtin", __package__), "core")
        for point in sorted(metadata.entry_points(group=GROUP), key=lambda point: point.name):
            try:
                manager.register(point.load(), point.name)
            except Exception as error:
                warnings.warn(
                    f"The Scalify plugin {point.name!r} failed to load, and is left out: {error!r}", stacklevel=2
                )
        _managers.append(manager)
    return _managers[0]


def contributions(hook: str) -> dict[str, Contribution]:
    """What the plugins return from `hook`, by name. Plugins are loaded on first use."""
    with _lock:
        if hook not in _tables:
            table: dict[str, Contribution] = {}
            for implementation in getattr(_manager().hook, hook).get_hookimpls():
                plugin = implementation.plugin_name
                for key, value in (implementation.function() or {}).items():
                    name = primitive_name(key)
                    if name in table:
                        raise ValueError(
                            f"The plugins {table[name].plugin!r} and {plugin!r} both give {name!r} from {hook}. "
                            "Uninstall one of them."
                        )
                    table[name] = Contribution(value, plugin)
            _tables[hook] = table
        return _tables[hook]


def find_format(name: Any) -> Format | None:
    """The format that `name` stands for, or None if it is a dtype."""
    if not isinstance(name, str):
        return None
    formats = contributions("scalify_formats")
    if name in formats:
        return formats[name].value
    try:
        np.dtype(name)
    except TypeError:
        known = ", ".join(sorted(formats)) or "none; scalify-fp8 adds some"
        raise ValueError(f"Unknown format {name!r}. Use a float dtype or one of the known formats: {known}.") from None
    return None
