"""Fused attention.

cuDNN gets the values themselves in bfloat16, which needs no scale and no measurement.
"""

from dataclasses import replace

from jax_scalify.extend import Op, Rule, Value
from jax_scalify.internal import FLOAT32, activation, exact, observing, wide
from jax_scalify.typing import Operand

from .._attention.formula import widened


def _result(op: Op, y: Operand, index: int) -> Operand:
    result = op.result(wide(y), index)
    if not isinstance(result, Value):
        return result
    # The softmax has used up any mask constant in the bias.
    return activation(result.but(masked=False), op.operands)


def _forward(op: Op, *_: object) -> list[Operand]:
    y, *statistics = op.compute()
    # The backward pass takes exponentials of these, so they stay in float32 wherever they are
    # stored.
    return [_result(op, y, 0), *(Value(x.dtype, x.dtype, None, x) for x in statistics)]


def _backward(op: Op, *_: object) -> list[Operand]:
    return [_result(op, y, i) for i, y in enumerate(op.compute())]


def _fused(op: Op, *operands: Operand) -> list[Operand]:
    """The attention of `fuse`, in 16 bits if its arrays are narrow and it asks for no more."""
    if observing.value:  # A report shows the operations inside.
        return op.interpreter.run(op.params["plain"], operands)
    of = op.params["of"]
    dtype = widened(of.attention.dtype)
    may_round = not of.attention.is_precise and not op.interpreter.is_exact and dtype == FLOAT32
    is_narrow = of.narrow or (may_round and any(map(_is_narrow, operands[:3])))
    on_values = replace(
        of,
        attention=replace(of.attention, dtype=dtype),
        narrow=is_narrow,
        gpu_rounding=op.interpreter.config.gpu_rounding,
    )
    ys = on_values(*(wide(x) for x in operands))
    count = 1 if of.kind == "forward" else len(ys)
    results = []
    for i, y in enumerate(ys[:count]):
        is_rounded = is_narrow and i < 3  # The gradient of a bias is not.
        results.append(_result(op, y, i) if is_rounded else exact(op.result(y, i)))
    return [*results, *ys[count:]]  # The softmax's statistics are plain arrays.


def _is_narrow(x: Operand) -> bool:
    if isinstance(x, Value):
        return x.is_narrow
    return x.dtype.itemsize == 2


_IN_BFLOAT16 = "cuDNN runs on the values in bfloat16"

RULES = {
    "dot_product_attention_fwd_wrapper": Rule(_forward, _IN_BFLOAT16, role="attention"),
    "dot_product_attention_bwd_wrapper": Rule(_backward, _IN_BFLOAT16, role="attention"),
    "fused_attention": Rule(
        _fused, "on the values in bfloat16 if the storage is narrow, and else in float32"
    ),
}
