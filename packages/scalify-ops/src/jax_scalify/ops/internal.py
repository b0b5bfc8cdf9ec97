"""What scalify-fp8 and scalify-nn use of this package.

It is no API: these names hold for one minor version.
"""

from ._cpu.matmul import gains_by_scaling_first, matrix_product
from ._cpu.rows import fill_rows, fill_terms
from ._fuse.attention import attention_fusions, attention_products, is_large_attention
from ._fuse.experts import expert_fusions
from ._fuse.fusion import Fusion
from ._fuse.transform import fused_attention, run_fused
from ._products.bfloat16 import bfloat16_product, fp8_dot
from ._products.float32 import narrow_dot, scaled_product
from ._products.geometry import PRIMITIVES, Convolution, Dot, Product, product_of
from ._products.ragged import RESULT, Ragged
from ._products.read_once import has_few_rows
from ._products.stored import decoded_after, unless_read_once
from ._program.edits import (
    CUSTOM_DERIVATIVES,
    INLINED_CALLS,
    Address,
    Edits,
    Node,
    Step,
    as_array,
    enclosing_equations,
)
from ._program.program import (
    Program,
    call_as_program,
    holds_scaled_arrays,
    is_numpy_float,
    on_plain_arrays,
    path_name,
    uncrossed,
    views,
)
from ._program.switches import switchboard

__all__ = [
    "CUSTOM_DERIVATIVES",
    "INLINED_CALLS",
    "PRIMITIVES",
    "RESULT",
    "Address",
    "Convolution",
    "Dot",
    "Edits",
    "Fusion",
    "Node",
    "Product",
    "Program",
    "Ragged",
    "Step",
    "as_array",
    "attention_fusions",
    "attention_products",
    "bfloat16_product",
    "call_as_program",
    "decoded_after",
    "enclosing_equations",
    "expert_fusions",
    "fill_rows",
    "fill_terms",
    "fp8_dot",
    "fused_attention",
    "gains_by_scaling_first",
    "has_few_rows",
    "holds_scaled_arrays",
    "is_large_attention",
    "is_numpy_float",
    "matrix_product",
    "narrow_dot",
    "on_plain_arrays",
    "path_name",
    "product_of",
    "run_fused",
    "scaled_product",
    "switchboard",
    "uncrossed",
    "unless_read_once",
    "views",
]
