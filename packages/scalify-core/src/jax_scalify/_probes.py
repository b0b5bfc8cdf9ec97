"""Probes: marks that Scalify leaves in a program only while `observe` traces it.

A probe has no result, so it cannot change what the program computes.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ._aliases import Operand

# Part of jit's cache key, so that a trace with probes never serves an ordinary call.
observing = jax.make_user_context(False)

# Named scopes with this prefix are Scalify's own. Of these two, the innermost says whether an
# operation is the user's.
OWN_SCOPE = "scalify_"
HIDDEN, SHOWN = "scalify_hidden", "scalify_shown"
_LABEL = "scalify_label_"

_ONE = np.float32(1)
_EFFECTS = {jax.debug.DebugEffect()}  # without one, a probe is dead code

# The operands are data, its scale, and the arrays that it was made from.
probe_p = Primitive("scalify_probe")
probe_p.multiple_results = True


def _batch(
    operands: Sequence[Operand], axes: Sequence[int | None], **params: Any
) -> tuple[list, list]:
    """The data stays the same array, and what is compared with it is lined up with it."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    # The scale is compared with the data entry by entry, and so is what a rounding was made from.
    aligned = 3 if params["kind"] == "rounding" else 2
    operands = list(operands)
    if any(axis is not None for axis in axes[:aligned]):
        with jax.named_scope(HIDDEN):
            if axes[0] is None:
                operands[0] = batching.bdim_at_front(operands[0], None, size)
            for i in range(1, aligned):
                if axes[i] is not None or jnp.ndim(operands[i]):
                    x = batching.bdim_at_front(operands[i], axes[i], size)
                    x = x.reshape((size,) + (1,) * (operands[0].ndim - x.ndim) + x.shape[1:])
                    operands[i] = jnp.moveaxis(x, 0, axes[0] or 0)
    return probe_p.bind(*operands, **params), []


probe_p.def_impl(lambda *_, **__: [])
probe_p.def_effectful_abstract_eval(lambda *_, **__: ([], _EFFECTS))
mlir.register_lowering(probe_p, lambda *_, **__: [])
batching.primitive_batchers[probe_p] = _batch
ad.primitive_jvps[probe_p] = lambda primals, _, **params: (probe_p.bind(*primals, **params), [])
ad.primitive_transposes[probe_p] = lambda _, *operands, **__: [None] * len(operands)


def note_measurement(x: jax.Array) -> None:
    """Tell an observer that `x` is measured."""
    if observing.value:
        probe_p.bind(x, _ONE, kind="measurement")


def note_storage(name: str, follows: str | None, storage: str, rounding: str, reason: str) -> None:
    """Tell an observer how the result `name` of a `scalify` is stored."""
    labels = {"follows": follows, "storage": storage, "rounding": rounding, "reason": reason}
    probe_p.bind(_ONE, _ONE, kind="result", name=name, labels=tuple(labels.items()))


def note_rounding(
    x: jax.Array, data: jax.Array, scale: jax.Array | None = None, *, dtype: np.dtype | None = None
) -> jax.Array:
    """Tell `jsa.ops.report` that `data * scale` is `x`, rounded, and return `data`.

    The report then knows what the rounding lost, and leaves it out of its float32 run, however it
    was computed. Outside a report this costs nothing. `scale` broadcasts against `data`. `dtype` is
    the format, if `data` is held in a wider one.
    """
    if observing.value:
        probe_p.bind(data, _ONE if scale is None else scale, x, kind="rounding", dtype=dtype)
    return data


def note_result(name: str, y: jax.Array, *operands: jax.Array) -> jax.Array:
    """Give `y` one row named `name` in a report, and return it.

    This is for what an `unobserved` block computed from `operands`.
    """
    if observing.value:
        probe_p.bind(
            y, _ONE, *operands, kind="operation", name=name, fallback=None, unrounded=False
        )
    return y


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """A block or function whose operations are bookkeeping, and get no rows in a report."""
    with jax.named_scope(HIDDEN) if observing.value else contextlib.nullcontext():
        yield


def is_users_scope(name: str) -> bool:
    """Whether the user named a scope, and neither Scalify nor JAX."""
    return not re.fullmatch(rf"{OWN_SCOPE}\w+|jit\(.*\)", name)


def label_scope(**labels: str | int | None) -> str:
    """The name of a `jax.named_scope` whose operations have these `Observation.labels`."""
    return _LABEL + json.dumps(labels).encode().hex()


def labels_in(scope: Sequence[str]) -> dict[str, Any]:
    """The labels that the `label_scope`s among these names give. The innermost wins."""
    labels = {}
    for name in scope:
        if name.startswith(_LABEL):
            labels.update(json.loads(bytes.fromhex(name.removeprefix(_LABEL))))
    return labels
