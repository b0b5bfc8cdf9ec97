"""The primitive of fused attention, and the choice of its form.

A trace cannot choose: `scalify` knows the storage later, and the devices are known only at
lowering. The same primitive stands for the first derivatives. It holds its plain form as a jaxpr,
which serves higher derivatives and every transform that looks inside.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive, jaxpr_as_fun, jaxprs_in_params
from jax.interpreters import ad, batching, mlir

from jax_scalify import internal
from jax_scalify.internal import BFLOAT16, compat
from jax_scalify.typing import AnyJaxpr, Aval, Operand

from . import cudnn, definition, partition
from .blocks import ACCELERATOR_TILE, CPU_TILE, Blocks
from .definition import Arrays, Attention, Saved


def attend(attention: Attention, arrays: Arrays) -> jax.Array:
    """The result of `attention`."""
    # Inside `shard_map`, each gradient varies along every mesh axis that some operand does.
    axes = frozenset().union(*map(compat.varying_axes, arrays.flat))
    operands = []
    for x in arrays.flat:
        missing = tuple(axes - compat.varying_axes(x))
        operands.append(lax.pcast(x, missing, to="varying") if missing else x)
    return Pass(attention)(*operands)[0]


@dataclass(frozen=True)
class Pass:
    """Attention or a derivative of it.

    Its operands are the `Arrays`. A derivative also gets what is `Saved`, and then the tangents or
    the cotangent.

    Attributes:
        attention: What it computes.
        kind: Which pass it is.
        narrow: Whether the operands are the float32 values of narrow arrays, so that the kernels
            are to read and write bfloat16. A CPU does that only under `gpu_rounding`.
        gpu_rounding: That setting.
    """

    attention: Attention
    kind: Literal["forward", "tangent", "backward"] = "forward"
    narrow: bool = False
    gpu_rounding: bool = False

    @property
    def num_arrays(self) -> int:
        return 3 + self.attention.extras

    @property
    def num_primals(self) -> int:
        """The number of operands before the tangents or the cotangent."""
        if self.kind == "forward":
            return self.num_arrays
        return self.num_arrays + len(Saved._fields)

    def __call__(self, *operands: Operand) -> list[jax.Array]:
        arrays = [jnp.asarray(x) for x in operands]
        plain = jax.make_jaxpr(self._plain)(*arrays)
        return fused_p.bind(
            *arrays,
            of=self,
            plain=plain,
            fingerprint=_fingerprint(plain),
            rounded=self._rounded(len(arrays)),
            devices=partition.device_request() if cudnn.is_installed() else None,
        )

    def _rounded(self, count: int) -> tuple[int, ...]:
        """The operands that 16-bit kernels round, which `scalify` need not keep any wider."""
        if self.attention.is_precise:
            return ()
        result = self.num_arrays
        linear = range(self.num_primals, self.num_primals + 3)
        return tuple(i for i in (0, 1, 2, result, *linear) if i < count)

    def _split(self, operands: Sequence[jax.Array]) -> tuple[Arrays, Any, Any]:
        """The arrays, what was saved, and the tangents or the cotangent."""
        arrays = Arrays.of(operands[: self.num_arrays])
        if self.kind == "forward":
            return arrays, None, None
        saved = Saved(*operands[self.num_arrays : self.num_primals])
        if self.kind == "tangent":
            return arrays, saved, Arrays.of(operands[self.num_primals :])
        return arrays, saved, operands[-1]

    def _plain(self, *operands: jax.Array) -> list[jax.Array]:
        arrays, saved, linear = self._split(operands)
        if self.kind == "forward":
            return list(definition.forward(self.attention, arrays))
        if self.kind == "tangent":
            return [definition.tangent(self.attention, arrays, saved, linear)]
        return definition.backward(self.attention, arrays, saved, linear).flat

    def on_device(self, target: _Target, *operands: jax.Array) -> list[jax.Array]:
        """The fast form, for arrays that lie on one device or that XLA is left to share out."""
        if not self.narrow or (target.platform == "cpu" and not self.gpu_rounding):
            return self._fast(target, operands)
        rounded = self._rounded(len(operands))
        narrow = [x.astype(BFLOAT16) if i in rounded else x for i, x in enumerate(operands)]
        in_bfloat16 = replace(self, attention=replace(self.attention, dtype=BFLOAT16))
        results = in_bfloat16._fast(target, narrow)
        if target.platform == "cpu":  # where XLA drops a cast that an upcast follows
            results = [_as_rounded(y) for y in results]
        wanted = jax.eval_shape(self._plain, *operands)
        return [y.astype(like.dtype) for y, like in zip(results, wanted, strict=True)]

    def _fast(self, target: _Target, operands: Sequence[jax.Array]) -> list[jax.Array]:
        arrays, saved, linear = self._split(operands)
        size = CPU_TILE if target.platform == "cpu" else ACCELERATOR_TILE
        blocks = Blocks(self.attention, arrays, size)
        if self.kind == "tangent":  # cuDNN has no forward mode.
            return [blocks.tangent(saved, linear)]
        form = None
        if target.may_use_cudnn:
            form = cudnn.cudnn_for(self.attention, arrays, target.capability, blocks)
        if self.kind == "forward":
            return list((form or blocks).forward())
        return (form or blocks).backward(saved, linear).flat


@dataclass(frozen=True)
class _Target:
    platform: str
    capability: float = 0.0
    may_use_cudnn: bool = False


def _as_rounded(y: jax.Array) -> jax.Array:
    if y.dtype != BFLOAT16:
        return y
    return lax.reduce_precision(y, exponent_bits=8, mantissa_bits=7)


def _fingerprint(jaxpr: AnyJaxpr) -> int:
    """A hash of the operations in `jaxpr`, whatever calls and named scopes they stand in."""

    def operations(jaxpr: AnyJaxpr) -> Iterator[Hashable]:
        for eqn in jaxpr.eqns:
            bodies = list(jaxprs_in_params(eqn.params))
            if not bodies:
                dtypes = [var.aval.dtype for var in eqn.outvars]
                yield (eqn.primitive.name, eqn.params.get("precision"), *dtypes)
            for body in bodies:
                yield from operations(body)

    return hash((len(jaxpr.consts), *operations(jaxpr)))


class _Fused(Primitive):
    multiple_results = True

    def bind(self, *arrays: Operand, **params: Any) -> Any:
        # Once `rewrite` or a recipe has changed the plain form, the others no longer compute it.
        if _fingerprint(params["plain"]) != params["fingerprint"]:
            return jaxpr_as_fun(params["plain"])(*arrays)
        return super().bind(*arrays, **params)


@functools.partial(jax.jit, static_argnums=0)
def _compiled(of: Pass, *arrays: Operand) -> list[jax.Array]:
    return of(*arrays)


def _run(*arrays: Operand, of: Pass, **_: object) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(of, *arrays)


def _lower(
    platform: str, ctx: mlir.LoweringRuleContext, *operands: object, of: Pass, **_: object
) -> Any:
    lowering = compat.lowering_of(ctx)
    # `jax.export` refuses the custom calls of cuDNN and of the partitioner.
    can_partition = lowering.knows_mesh and not lowering.is_export
    is_local = lowering.devices == 1 or lowering.is_manual
    may_use_cudnn = platform == "cuda" and not lowering.is_export and (is_local or can_partition)
    capability = lowering.capability if may_use_cudnn else 0.0
    form = functools.partial(of.on_device, _Target(platform, capability, may_use_cudnn))

    def run(*arrays: jax.Array) -> list[jax.Array]:
        with jax.disable_jit(False):
            if can_partition and not is_local:
                return partition.partitioned(form, arrays)
            return form(*arrays)

    # The forms run alike on every shard, so they need not track which arrays vary among them.
    avals: Sequence[Aval] = ctx.avals_in
    bare = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]
    return mlir.lower_fun(run)(ctx.replace(avals_in=bare), *operands)


def _batch(
    arrays: Sequence[Operand], axes: Sequence[int | None], *, of: Pass, **_: object
) -> tuple[list[Operand], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    batched = []
    for i, (x, axis) in enumerate(zip(arrays, axes, strict=True)):
        broadcasts = 3 <= i < of.num_arrays and i - 3 not in of.attention.moving
        batched.append(batching.bdim_at_front(x, axis, 1 if broadcasts else size))
    results = of(*batched)
    return results, [0] * len(results)


def _jvp(
    primals: Sequence[Operand],
    tangents: Sequence[Operand],
    *,
    of: Pass,
    plain: AnyJaxpr,
    **_: object,
) -> tuple[Any, Any]:
    changes = [ad.instantiate_zeros(t) for t in tangents]
    if of.kind != "forward":
        return jax.jvp(jaxpr_as_fun(plain), list(primals), changes)
    moving = tuple(i for i, t in enumerate(tangents[3:]) if _moves(t))
    of = replace(of, attention=replace(of.attention, moving=moving))
    saved = of(*primals)
    linear = Arrays.of(changes).only(moving).flat
    (change,) = replace(of, kind="tangent")(*primals, *saved, *linear)
    # Only the derivatives read the statistics, and their own derivatives start from the arrays.
    still = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in saved[1:]]
    return saved, [change, *still]


def _moves(tangent: Operand) -> bool:
    return not isinstance(tangent, ad.Zero) and internal.is_float(tangent.dtype)


def _transpose(
    cotangents: Sequence[Operand], *operands: Operand, of: Pass, **_: object
) -> list[Operand]:
    primals, linear = operands[: of.num_primals], operands[of.num_primals :]
    transposed = replace(of, kind="backward" if of.kind == "tangent" else "tangent")
    results = transposed(*primals, *map(ad.instantiate_zeros, cotangents))
    of_operands: list[Operand] = [None] * len(primals)
    for x, result in zip(linear, results, strict=True):
        of_operands.append(result if ad.is_undefined_primal(x) else None)
    return of_operands


fused_p = _Fused(internal.kinds.FUSED_ATTENTION)
fused_p.def_impl(_run)
fused_p.def_abstract_eval(lambda *_, plain, **__: plain.out_avals)
mlir.register_lowering(fused_p, functools.partial(_lower, "other"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(fused_p, functools.partial(_lower, _platform), platform=_platform)
batching.primitive_batchers[fused_p] = _batch
ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_p] = _transpose
