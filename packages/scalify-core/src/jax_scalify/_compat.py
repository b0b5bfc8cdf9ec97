"""Everything that differs between the supported versions of JAX, or reads JAX's insides."""

import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, take_current_trace
from jax.interpreters import mlir

from ._aliases import AnyJaxpr, Atom, Aval, AxisName, Operand, Params

# Primitives that call a jaxpr and mean nothing more. `closed_call` is `eval_jaxpr` from 0.11.
PLAIN_CALLS = ("closed_call", "core_call", "call", "eval_jaxpr", "composite", "scalify_by_platform")
# The derivative of `tanh` saves this primitive's result in JAX 0.12, and `1 - y` in 0.10.
ONE_MINUS_SQUARE = "one_minus_square"
# With earlier versions, XLA fails on the block-scaled GEMM when Triton's GEMMs are off.
HAS_SCALED_DOT = jax.__version_info__ >= (0, 12)
_NEWEST_TESTED = (0, 12)
# JAX exports none of these classes of traces, so they are known by name.
_TRANSFORMS = {"JVPTrace": "ad", "LinearizeTrace": "ad", "JetTrace": "jet"}
# Nor does it export the class of a name stack's entry for a transform, but it can make one.
_Transform = type(source_info_util.new_name_stack().transform("transpose").stack[0])


def warn_if_untested() -> None:
    major, minor = re.findall(r"\d+", jax.__version__)[:2]
    if (int(major), int(minor)) > _NEWEST_TESTED:
        tested = ".".join(map(str, _NEWEST_TESTED))
        warnings.warn(
            f"JAX {jax.__version__} is newer than any that this Scalify was tested with "
            f"({tested}). If something fails, upgrade Scalify, or install 'jax=={tested}.*'.",
            stacklevel=2,
        )


def is_jaxpr(x: object) -> bool:
    return isinstance(x, Jaxpr | ClosedJaxpr)


def open_jaxpr(jaxpr: AnyJaxpr) -> tuple[AnyJaxpr, list[Operand]]:
    """A jaxpr and its constants. From 0.11 there is one class for open and closed jaxprs."""
    if isinstance(jaxpr, ClosedJaxpr):
        return (jaxpr.jaxpr, list(jaxpr.consts))
    return (jaxpr, [])


def avals(atoms: Iterable[Atom]) -> list[Aval]:
    """The types of variables and literals."""
    return [atom.aval for atom in atoms]


def like_jaxpr(traced: AnyJaxpr, original: AnyJaxpr) -> AnyJaxpr:
    """`traced`, a closed jaxpr, made open if `original` is."""
    if isinstance(original, ClosedJaxpr):
        return traced
    return traced.jaxpr


def sub_jaxprs(eqn: JaxprEqn) -> Iterator[AnyJaxpr]:
    """The jaxprs among the parameters of `eqn`."""
    for value in eqn.params.values():
        if isinstance(value, tuple):
            yield from filter(is_jaxpr, value)
        elif is_jaxpr(value):
            yield value


def is_transform(entry: object) -> bool:
    """Whether an entry of a name stack stands for a transform, and not for a `jax.named_scope`."""
    return isinstance(entry, _Transform)


def is_inlined_later(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a `jit(inline=True)`. JAX 0.10 leaves none, since it inlines at once."""
    return getattr(eqn.params.get("inline"), "name", "") == "JAX_LATE"


def scan_counts(params: Params) -> tuple[int, int]:
    """How many constants and how many carries a `scan` has."""
    if "ft_in" in params:
        consts, carry, _ = params["ft_in"].unpack()
        return len(consts), len(carry)
    return params["num_consts"], params["num_carry"]


def expansion(eqn: JaxprEqn) -> AnyJaxpr:
    """What a `call_hi_primitive` computes, as a closed jaxpr.

    JAX expands such an equation only when it lowers a program, and exports no function that does
    so. The parameter that holds the user's primitive has a private name.
    """
    primitive = eqn.params["_prim"]

    def expand(*operands: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(primitive.expand(*jax.tree.unflatten(primitive.in_tree, operands)))

    return jax.make_jaxpr(expand)(*(var.aval for var in eqn.invars))


def shard_map_options(params: Params) -> dict[str, Any]:
    """The arguments of `jax.shard_map` that give an equation with `params`."""
    if "newly_manual_axes" in params:
        axes = params["newly_manual_axes"]
    else:
        axes = params["manual_axes"]
    options = {key: params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
    return options | {"axis_names": axes}


def varying_axes(x: jax.Array) -> frozenset[AxisName]:
    """The mesh axes along which `x` varies inside a `shard_map`."""
    aval = jax.typeof(x)
    if hasattr(aval, "manual_axis_type"):
        return frozenset(aval.manual_axis_type.varying)
    return frozenset(aval.vma)


def is_partial_sum(aval: Aval) -> bool:
    """Whether each device holds a term of a sum (`unreduced`), or its gradient (`reduced`)."""
    if not isinstance(aval, jax.core.ShapedArray) or aval.sharding.mesh.empty:
        return False
    kinds = (aval.sharding.spec, aval.manual_axis_type)
    return any(kind.unreduced or kind.reduced for kind in kinds)


def current_trace() -> Any:
    with take_current_trace() as trace:
        return trace


def enclosing_transforms() -> list[str]:
    """What is being done to the running code, innermost first.

    The entries are "ad" for each `grad` or `jvp`, "jet" and "scan". This sees through `jit` and
    loops while they are traced, but not what is later done with a trace that JAX has cached. JAX
    has no public way to ask, so it reads the chain of traces.
    """
    found = []
    trace = current_trace()
    while trace is not None:
        frame = getattr(trace, "frame", None)
        debug_info = getattr(frame, "debug_info", None)
        kind = type(trace).__name__
        if getattr(debug_info, "traced_for", None) == "scan":
            found.append("scan")
        elif kind in _TRANSFORMS:
            found.append(_TRANSFORMS[kind])
        trace = getattr(trace, "parent_trace", None)
    return found


class Lowering(NamedTuple):
    """What a program is being lowered for."""

    devices: int | None
    """How many devices the compiler shares it out among, or None inside `shard_map`."""
    backend: Any
    """None for an export, and another platform's for `lowering_platforms`."""
    is_export: bool
    is_manual: bool
    """Whether this is inside a `shard_map` over every axis of its mesh."""
    knows_mesh: bool
    """Whether `custom_partitioning` would be told of the devices and of their mesh."""

    @property
    def capability(self) -> float:
        """The least compute capability among the backend's NVIDIA GPUs, or 0 without any."""
        if self.backend is None:
            return 0.0
        devices = self.backend.devices()
        return min(float(getattr(device, "compute_capability", 0)) for device in devices)


def lowering_of(ctx: mlir.LoweringRuleContext) -> Lowering:
    """Read the context of a lowering rule. Its class is public, but JAX documents no field."""
    module = ctx.module_context
    axes: Any = module.axis_context  # JAX exports neither of its two classes.
    return Lowering(
        devices=getattr(axes, "num_devices", None),
        backend=module.backend,
        is_export=module.lowering_parameters.for_export,
        is_manual=hasattr(axes, "mesh") and set(axes.manual_axes) == set(axes.mesh.axis_names),
        knows_mesh=getattr(axes, "abstract_mesh", None) is not None,
    )
