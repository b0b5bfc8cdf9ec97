"""Arrays that `quantize` has broken in a few entries, which the batches may never pick.

A diffusion schedule's 0.9999 becomes 1 in FP16. That is a small error, but the step then takes
`sqrt(1 - alpha)`. So whatever the step computes from one array alone is computed here for all of
its entries, before and after it was quantized.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jax_scalify import internal
from jax_scalify.internal import dataflow, kinds

from .._program.edits import Node
from .outline import Outline

_PICKS = kinds.MOVES | kinds.CASTS | dataflow.CROSSINGS - {dataflow.CHOICE} | {"gather_or_fill"}
_ELEMENTWISE = frozenset(
    {"add", "sub", "mul", "div", "neg", "abs", "max", "min", "square", "integer_pow", "pow"}
    | {"sqrt", "rsqrt", "exp", "expm1", "log", "log1p"}
)
_RUNNING = frozenset({"cumsum", "cumprod"})
# These magnify an error near zero, in the operand at this position.
_STEEP = {"sqrt": 0, "rsqrt": 0, "log": 0, "log1p": 0, "pow": 0, "div": 1}
_CANCELLING = frozenset({"add", "sub", "log"})
_WRONG_ENTRY = 0.25
# An error counts only if the step has made it this many times larger than the array's own.
_MAGNIFIED = 8

_Pair = tuple[jax.Array, jax.Array]
"""A value from the original array, and from the quantized one."""


@dataclass(frozen=True)
class Broken:
    """An array of the state, and a sentence on what its rounding does."""

    name: str
    sentence: str


def broken_tables(
    outline: Outline,
    original: Mapping[str, jax.Array],
    quantized: Mapping[str, jax.Array],
    tolerance: float,
) -> Iterator[Broken]:
    """The arrays whose rounding the step magnifies, each once."""
    constants: dict[Node, jax.Array | None] = {}
    for name, source in outline.inputs.items():
        given = original[name], quantized[name]
        chain = _chain(source, constants)
        if not any(node.op in _STEEP or node.op in _CANCELLING for node in chain):
            continue
        if jnp.array_equal(*given):
            continue
        values: dict[Node, _Pair] = {source: given}
        for node in chain:
            if node.op in _RUNNING and values.get(node.operands[0], given)[0].shape != node.shape:
                continue
            if not all(x in values or constants.get(x) is not None for x in _data_of(node)):
                continue
            values[node] = _apply(node, values, constants)
            sentence = _fault(node, values, given, tolerance)
            if sentence is not None:
                yield Broken(name, sentence)
                break


def _chain(source: Node, constants: dict[Node, jax.Array | None]) -> list[Node]:
    """What is computed from `source` and from constant numbers alone, in the program's order."""
    chain = {source}
    pending = [source]
    while pending:
        for node in pending.pop().users:
            is_known = node.op in _PICKS or node.op in _ELEMENTWISE or node.op in _RUNNING
            if node in chain or not is_known or not node.is_float or node.phase == "backward":
                continue
            data = _data_of(node)
            if any(x in chain for x in data) and all(
                x in chain or _number(x, constants) is not None for x in data
            ):
                chain.add(node)
                pending.append(node)
    return sorted(chain - {source}, key=lambda node: node.order)


def _data_of(node: Node) -> list[Node]:
    """The operands of `node`, without the indices by which it picks."""
    if node.op in _PICKS:
        return node.operands[:1]
    return node.operands


def _number(node: Node, constants: dict[Node, jax.Array | None]) -> jax.Array | None:
    """The one number that `node` holds in all entries, if it is a constant."""
    if node not in constants:
        source = dataflow.trace_back(node, lambda x: x.op in kinds.MOVES | kinds.CASTS)
        is_number = source.op == dataflow.CONSTANT and source.size == 1
        is_number = is_number and source.value is not None and node.is_float
        constants[node] = jnp.asarray(source.value, node.dtype).reshape(()) if is_number else None
    return constants[node]


def _apply(
    node: Node, values: Mapping[Node, _Pair], constants: Mapping[Node, jax.Array | None]
) -> _Pair:
    """The value of `node` for all entries of the array. A pick takes them all."""
    if node.op in _PICKS:
        return values[node.operands[0]]
    results = []
    for side in (0, 1):
        operands = [values[x][side] if x in values else constants[x] for x in node.operands]
        results += internal.rebind(node.eqn, operands)
    return results[0], results[1]


def _fault(node: Node, values: Mapping[Node, _Pair], given: _Pair, tolerance: float) -> str | None:
    """A sentence on the entry that `node` gets most wrong, if its error is of the step's making."""
    errors = np.zeros(())
    if node.op in _STEEP and node.operands[_STEEP[node.op]] in values:
        true, found = values[node.operands[_STEEP[node.op]]]
        if node.op == "log1p":
            true, found = 1 + true, 1 + found
        errors = _relative(true, found)
        # A root of what has underflowed to zero is still small, but its logarithm is not.
        if node.op in ("sqrt", "pow"):
            errors = np.where(errors > _MAGNIFIED * _relative(*given), errors, 0)
        errors = np.where(errors > _WRONG_ENTRY, errors, 0)
    if not errors.any() and node.op in _CANCELLING:
        error = _in_all(*values[node])
        if error > max(tolerance, _MAGNIFIED * _in_all(*given)):
            errors = _relative(*values[node])
    if not errors.any():
        return None
    worst = np.unravel_index(errors.argmax(), errors.shape)
    before, after, wanted, got = (float(x[worst]) for x in (*given, *values[node]))
    return (
        f"quantize turned its entry {before:.6g} into {after:.6g}, so the {node.op} at "
        f"{node.place.site.source} gives {got:.3g} in place of {wanted:.3g}"
    )


def _relative(true: jax.Array, found: jax.Array) -> np.ndarray:
    return np.asarray(jnp.nan_to_num(jnp.where(true == 0, 0, abs(found - true) / abs(true))))


def _in_all(true: jax.Array, found: jax.Array) -> float:
    is_finite = jnp.isfinite(true)
    error = jnp.linalg.norm(jnp.where(is_finite, found - true, 0).ravel())
    return float(error / jnp.linalg.norm(jnp.where(is_finite, true, 0).ravel()))
