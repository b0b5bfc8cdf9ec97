"""The names of the formats that values can be cast to and stored in."""

from collections.abc import Iterable, Mapping

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_scalify.fp8._formats.ggml import GGML_FORMATS, Ggml
from jax_scalify.fp8._formats.storage import NF4, NVFP4, Float8, Int4, Int8, Microscaling

FP8_FORMATS: Mapping[str, np.dtype] = {
    "e4m3": np.dtype(jnp.float8_e4m3fn),
    "e5m2": np.dtype(jnp.float8_e5m2),
    "e4m3fnuz": np.dtype(jnp.float8_e4m3fnuz),
    "e5m2fnuz": np.dtype(jnp.float8_e5m2fnuz),
}
ELEMENTS: Mapping[str, np.dtype] = {
    **FP8_FORMATS,
    "e2m3": np.dtype("float6_e2m3fn"),
    "e3m2": np.dtype("float6_e3m2fn"),
    "e2m1": np.dtype(jnp.float4_e2m1fn),
    "bfloat16": np.dtype(jnp.bfloat16),
    "float16": np.dtype(jnp.float16),
    "float32": np.dtype(jnp.float32),
}
_MX_ELEMENTS = {
    "mxfp8": "e4m3",
    "mxfp8_e5m2": "e5m2",
    "mxfp6": "e2m3",
    "mxfp6_e3m2": "e3m2",
    "mxfp4": "e2m1",
}

FORMATS: Mapping[str, Float8 | Microscaling | NVFP4 | Int8 | NF4 | Ggml] = {
    **{name: Float8(dtype) for name, dtype in FP8_FORMATS.items()},
    **{name: Microscaling(ELEMENTS[element]) for name, element in _MX_ELEMENTS.items()},
    **{
        f"{name}_ceil": Microscaling(ELEMENTS[element], round_up=True)
        for name, element in _MX_ELEMENTS.items()
    },
    "nvfp4": NVFP4(),
    "int8": Int8(),
    "int4": Int4(),
    "nf4": NF4(),
    **GGML_FORMATS,
}


def is_fp8(dtype: DTypeLike) -> bool:
    """Whether `dtype` is one of the four FP8 dtypes that matmuls take."""
    return np.dtype(dtype) in FP8_FORMATS.values()


def find_format(
    spec: DTypeLike, known: Mapping[str, np.dtype] = ELEMENTS, others: Iterable[str] = ()
) -> np.dtype:
    """The entry of `known` that a short name, a dtype or a dtype's name stands for.

    The error also offers `others`.
    """
    if isinstance(spec, str) and spec.lower() in known:
        return known[spec.lower()]
    try:
        # NumPy would read None as float64.
        name = "None" if spec is None else np.dtype(spec).name
    except TypeError:
        name = str(spec)
    for dtype in known.values():
        if dtype.name == name:
            return dtype
    listed = [_both_names(short, dtype) for short, dtype in known.items()]
    choices = ", ".join([*listed, *map(repr, others)])
    raise ValueError(f"Unknown or unsupported format {name!r}. Use one of: {choices}.")


def _both_names(short: str, dtype: np.dtype) -> str:
    if short == dtype.name:
        return short
    return f"{short} ({dtype})"
