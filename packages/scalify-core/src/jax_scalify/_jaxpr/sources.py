"""Which line of a traceback the user would call theirs."""

import functools
import inspect
import os
import sysconfig
from collections.abc import Hashable, Iterable, Iterator
from traceback import walk_stack
from types import CodeType

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_TRACING = os.path.join(_PACKAGE, "_jaxpr", "tracing.py")
_COMMAND = os.path.join(_PACKAGE, "_cli", "entry.py")
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_INSTALL_FOLDERS = ("site-packages", "dist-packages")
# Models are written with these, and not in them.
_FRAMEWORKS = frozenset(
    {"jax", "jaxlib", "jaxtyping", "optax", "flax", "equinox", "haiku", "keras", "torch", "torchax"}
)


def users_line(equations: Iterable[JaxprEqn]) -> str:
    """The `file:line` of an equation, given it and the calls around it from the inside out.

    That is the innermost line of the user's own files in the traced function. Without one it is the
    innermost outside the frameworks, which lies in an installed model or calls the function.
    """
    outside_frameworks = None
    fallback = None
    for eqn in equations:
        for file, line, is_traced in _frames(eqn):
            package = _package_of(file)
            if package is None and is_traced:
                return f"{file}:{line}"
            if outside_frameworks is None and not _is_framework(package):
                outside_frameworks = f"{file}:{line}"
        if not fallback:
            # JAX's summary reads "file:line:column (function)".
            summary = source_info_util.summarize(eqn.source_info).rsplit(" (", 1)[0]
            fallback = summary.rsplit(":", 1)[0]
    return outside_frameworks or _caller() or fallback or "<unknown>"


def callers_of(eqn: JaxprEqn) -> Hashable:
    """The calls outside JAX that staged `eqn`. Its derivatives have the same ones."""
    traceback = eqn.source_info.traceback
    if traceback is None:
        return ()
    frames: Iterable[tuple[CodeType, int]] = zip(*traceback.raw_frames(), strict=True)
    return tuple((id(code), at) for code, at in frames if _package_of(code.co_filename) != "jax")


def _caller() -> str | None:
    """The line that is running now. JAX may end a traceback where the trace began."""
    for frame, line in walk_stack(inspect.currentframe()):
        file = frame.f_code.co_filename
        if file == _COMMAND:
            break
        if not _is_framework(_package_of(file)):
            return f"{file}:{line}"
    return None


def _frames(eqn: JaxprEqn) -> Iterator[tuple[str, int, bool]]:
    """The files and lines that staged `eqn`, each with whether it lies in a function we traced."""
    traceback = eqn.source_info.traceback
    if traceback is None:
        return
    frames = traceback.frames
    files = [frame.file_name for frame in frames]
    if _COMMAND in files:  # what starts a `scalify` command is no part of the program
        del files[files.index(_COMMAND) :]
    outermost_trace = max(
        (i for i, file in enumerate(files) if file == _TRACING), default=len(files)
    )
    for i, file in enumerate(files):
        yield file, frames[i].line_num, i < outermost_trace


@functools.cache
def _package_of(file: str) -> str | None:
    """The installed package that holds `file`, "" for Python's own, or None for the user's."""
    folders = file.split(os.sep)[:-1]
    if "jax_scalify" in folders:
        return "jax_scalify"
    for folder, name in zip(folders, file.split(os.sep)[1:], strict=True):
        if folder in _INSTALL_FOLDERS:
            return name
    if file.startswith(_STANDARD_LIBRARY):
        return ""
    return None


def _is_framework(package: str | None) -> bool:
    return package in _FRAMEWORKS or package in ("", "jax_scalify")
