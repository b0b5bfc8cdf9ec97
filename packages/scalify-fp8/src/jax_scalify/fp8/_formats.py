"""The formats that values can be cast to, and their names."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

FP8_FORMATS: Mapping[str, np.dtype] = {
    "e4m3": np.dtype(jnp.float8_e4m3fn),
    "e5m2": np.dtype(jnp.float8_e5m2),
    "e4m3fnuz": np.dtype(jnp.float8_e4m3fnuz),
    "e5m2fnuz": np.dtype(jnp.float8_e5m2fnuz),
}
FORMATS: Mapping[str, np.dtype] = {
    **FP8_FORMATS,
    "bfloat16": np.dtype(jnp.bfloat16),
    "float16": np.dtype(jnp.float16),
    "float32": np.dtype(jnp.float32),
}


def is_fp8(dtype: DTypeLike) -> bool:
    return np.dtype(dtype) in FP8_FORMATS.values()


def find_format(spec: DTypeLike, known: Mapping[str, np.dtype] = FORMATS) -> np.dtype:
    """The entry of `known` that a short name, a dtype or a dtype's name stands for."""
    if isinstance(spec, str) and spec.lower() in known:
        return known[spec.lower()]
    try:
        name = np.dtype(spec).name
    except TypeError:
        name = str(spec)
    for dtype in known.values():
        if dtype.name == name:
            return dtype
    choices = ", ".join(short if short == dtype.name else f"{short} ({dtype})" for short, dtype in known.items())
    raise ValueError(f"Unknown or unsupported format {name!r}. Use one of: {choices}.")
