"""The one walk over a jaxpr, shared by `scalify`, `rewrite` and diagnostics."""

import contextlib
import contextvars
import functools
import os
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var

from .. import _compat
from ..typing import AnyJaxpr, Atom, Operand
from .sources import users_line

T = TypeVar("T")
Apply = Callable[[JaxprEqn, list[Operand]], Sequence[Operand]]

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_OWN_FOLDER = f"{os.sep}jax_scalify{os.sep}"


@dataclass(frozen=True)
class Site:
    """Where in the user's program an operation stands."""

    eqn: JaxprEqn | None = None
    parent: "Site | None" = None
    scope: tuple[str, ...] = ()
    """The names of the enclosing `jax.named_scope`s, outermost first."""
    backward: bool = False
    """Whether the operation belongs to a backward pass."""
    in_jvp_rule: bool = False
    """Whether it stands in a `custom_jvp` rule, where operations on tangents must stay linear."""
    origin: JaxprEqn | None = None
    """The equation whose traceback points at the user's line.

    That is `eqn` itself, or the call of the JAX function that holds it.
    """

    @property
    def source(self) -> str:
        """The user's `file:line`."""
        return users_line(self._origins())

    def _origins(self) -> Iterator[JaxprEqn]:
        site: Site | None = self
        while site is not None:
            if site.origin is not None:
                yield site.origin
            site = site.parent

    def enter(self, eqn: JaxprEqn) -> "Site":
        """The site of `eqn`, which stands inside this one."""
        scope, backward = self.scope, self.backward
        for entry in eqn.source_info.name_stack.stack:
            if not _compat.is_transform(entry):
                scope += (entry.name,)
            elif entry.name == "transpose":
                backward = True
        # JAX caches the traces of its own functions and of ours, with the traceback of their first
        # caller.
        origin = eqn
        if self.origin is not None and _holds_no_user_code(self.origin):
            origin = self.origin
        return Site(eqn, self, scope, backward, self.in_jvp_rule, origin)


def calls_jax_function(eqn: JaxprEqn) -> bool:
    """Whether `eqn` calls one of JAX's own jitted functions."""
    return eqn.primitive.name == "jit" and _JAX_FOLDER in _definition(eqn.params["jaxpr"])


def name_in_jax(jaxpr: AnyJaxpr) -> str | None:
    """The name of the function that `jaxpr` was traced from, if it is one of JAX's own."""
    name, _, file = _definition(jaxpr).partition(" ")
    return name if _JAX_FOLDER in file else None


def _definition(jaxpr: AnyJaxpr) -> str:
    """The name and the file of the function that `jaxpr` was traced from."""
    return _compat.open_jaxpr(jaxpr)[0].debug_info.func_src_info or ""


def _holds_no_user_code(eqn: JaxprEqn) -> bool:
    """Whether `eqn` calls a function that the user did not write.

    Those are JAX's functions, ours that are to be inlined, and those named `scalify_*`.
    """
    name = eqn.primitive.name
    if name == "jit":
        definition = _definition(eqn.params["jaxpr"])
    elif name == "custom_jvp_call":
        definition = _definition(eqn.params["call_jaxpr"])
    else:
        return name == "call_hi_primitive"
    if _JAX_FOLDER in definition or definition.startswith("scalify_"):
        return True
    is_inlined = _compat.is_inlined_later(eqn)
    return is_inlined and _OWN_FOLDER in definition


_OUTSIDE = Site()
_site = contextvars.ContextVar("scalify_site", default=_OUTSIDE)


def current_site() -> Site:
    """Where the operation stands whose rule is running."""
    return _site.get()


@contextlib.contextmanager
def at_site(site: Site) -> Iterator[None]:
    """Make `site` the `current_site` inside the block."""
    token = _site.set(site)
    try:
        yield
    finally:
        _site.reset(token)


def rebind(eqn: JaxprEqn, operands: Sequence[Operand], **changes: Any) -> list[Operand]:
    """Apply the primitive of `eqn`, with its parameters and `changes` to them. Returns a list."""
    params = eqn.primitive.get_bind_params({**eqn.params, **changes})
    result = eqn.primitive.bind(*operands, **params)
    if eqn.primitive.multiple_results:
        return list(result)
    return [result]


def walk(
    jaxpr: AnyJaxpr, args: Sequence[Operand], apply: Apply, consts: Sequence[Operand] | None = None
) -> list[Operand]:
    """Evaluate a jaxpr, one equation after another.

    Each equation keeps its source line, name stack and context, and dead values are freed.

    Args:
      jaxpr: an open or closed jaxpr.
      args: the values of its inputs.
      apply: `apply(eqn, operands)` gives the list of an equation's results.
      consts: the values of an open jaxpr's constants.

    Returns:
      The values of the jaxpr's outputs.
    """
    jaxpr, own_consts = _compat.open_jaxpr(jaxpr)
    if consts is None:
        consts = own_consts
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atom: Atom) -> Operand:
        if isinstance(atom, Literal):
            return atom.val
        return env[atom]

    last_reader = last_readers(jaxpr)
    outer = current_site()
    outer_names = source_info_util.current_name_stack()
    for eqn in jaxpr.eqns:
        site = outer.enter(eqn)
        traceback = (site.origin or eqn).source_info.traceback
        names = outer_names + eqn.source_info.name_stack
        source = source_info_util.user_context(traceback, name_stack=names)
        with source, eqn.ctx.manager, at_site(site):
            results = apply(eqn, [read(atom) for atom in eqn.invars])
        for var, result in zip(eqn.outvars, results, strict=True):
            if var in last_reader:
                env[var] = result
        for atom in eqn.invars:
            if not isinstance(atom, Literal) and last_reader[atom] is eqn:
                env.pop(atom, None)
    return [read(atom) for atom in jaxpr.outvars]


def last_readers(jaxpr: AnyJaxpr) -> dict[Var, JaxprEqn | None]:
    """The last equation that reads each variable of an open jaxpr, or None for its outputs."""
    readers: dict[Var, JaxprEqn | None] = {}
    for eqn in jaxpr.eqns:
        for atom in eqn.invars:
            if not isinstance(atom, Literal):
                readers[atom] = eqn
    for atom in jaxpr.outvars:
        if not isinstance(atom, Literal):
            readers[atom] = None
    return readers


def once_per_jaxpr(read: Callable[[AnyJaxpr], T]) -> Callable[[AnyJaxpr], T]:
    """Cache what `read` finds in an open jaxpr, for as long as that lives.

    The result takes a closed one too.
    """
    found: weakref.WeakKeyDictionary[AnyJaxpr, T] = weakref.WeakKeyDictionary()

    @functools.wraps(read)
    def cached(jaxpr: AnyJaxpr) -> T:
        jaxpr, _ = _compat.open_jaxpr(jaxpr)
        if jaxpr not in found:
            found[jaxpr] = read(jaxpr)
        return found[jaxpr]

    return cached


@once_per_jaxpr
def primitives_in(jaxpr: AnyJaxpr) -> frozenset[str]:
    """The names of the primitives in `jaxpr`, at any depth."""
    inner = (primitives_in(sub) for eqn in jaxpr.eqns for sub in _compat.sub_jaxprs(eqn))
    return frozenset(eqn.primitive.name for eqn in jaxpr.eqns).union(*inner)


def reaches(eqn: JaxprEqn, names: Collection[str]) -> bool:
    """Whether `eqn` is one of the named primitives, or holds one at any depth."""
    if eqn.primitive.name in names:
        return True
    return any(not primitives_in(body).isdisjoint(names) for body in _compat.sub_jaxprs(eqn))


@once_per_jaxpr
def producers(jaxpr: AnyJaxpr) -> dict[Var, JaxprEqn]:
    """The equation that computes each variable of `jaxpr`."""
    return {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
