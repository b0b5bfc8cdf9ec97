"""The bytes of llama.cpp's blocks. Each function gives a row of bytes for each row of a matrix."""

import jax
import numpy as np

from jax_scalify import ScaledArray
from jax_scalify.nn._llama.files import library

BLOCK = 32
LONG_BLOCK = 256  # of Q6_K
_SUB_BLOCK = 16


def packed(x: ScaledArray, name: str) -> np.ndarray:
    """A matrix in the format "q8_0", "q4_0" or "iq4_nl", with its entries and scales kept."""
    data, scale = (np.asarray(leaf) for leaf in jax.tree.leaves(x))
    blocks = data.reshape(len(data), -1, BLOCK)
    scale = scale.reshape(len(data), -1, 1)
    if name == "q8_0":
        return _rows(scale, blocks)
    grid = library("gguf").quants.IQ4_NL.kvalues if name == "iq4_nl" else range(-8, 8)
    code_of = np.full(256, -1, np.int8)  # which a negative entry indexes from its end
    code_of[list(grid)] = range(len(grid))
    # A block whose entries are not on the grid has their negatives there, and a negative scale.
    is_negated = (code_of[blocks] < 0).any(axis=-1, keepdims=True)
    codes = code_of[np.where(is_negated, -blocks, blocks)]
    if (codes < 0).any():
        raise RuntimeError(f"Some weights do not lie on the grid of {name}.")
    low, high = np.split(codes.view(np.uint8), 2, axis=-1)
    return _rows(np.where(is_negated, -scale, scale), low | high << 4)


def rounded_to_q6_k(x: np.ndarray) -> np.ndarray:
    """Six bits for each entry, an 8-bit scale for each 16, and an FP16 scale for each 256."""
    values = x.astype(np.float32).reshape(len(x), -1, LONG_BLOCK // _SUB_BLOCK, _SUB_BLOCK)
    wanted = _extreme(values) / -32
    with np.errstate(over="ignore"):
        outer = (_extreme(wanted) / -128).astype(np.float16)[..., None]
    inner = np.clip(_steps(wanted, outer), -128, 127)
    codes = np.clip(_steps(values, (inner * outer)[..., None]), -32, 31) + 32

    # Each half of a block is four runs of 32. Runs 0 and 2 share bytes, and so do runs 1 and 3.
    runs = codes.astype(np.uint8).reshape(len(x), -1, 2, 4, BLOCK)
    low = runs[..., :2, :] & 15 | (runs[..., 2:, :] & 15) << 4
    shifts = np.arange(0, 8, 2, dtype=np.uint8)[:, None]
    high = np.bitwise_or.reduce(runs >> 4 << shifts, axis=-2)
    count = runs.shape[:2]
    return _rows(low.reshape(*count, -1), high.reshape(*count, -1), inner.astype(np.int8), outer)


def _extreme(x: np.ndarray) -> np.ndarray:
    """The entry of the largest magnitude along the last axis, with its sign."""
    return np.take_along_axis(x, np.abs(x).argmax(-1)[..., None], -1)[..., 0]


def _steps(x: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return np.rint(x / np.where(scale == 0, np.float32(np.inf), scale))


def _rows(*fields: np.ndarray) -> np.ndarray:
    """The fields of each block one after another. They have the axes `(rows, blocks, entries)`."""
    for field in fields:
        if field.dtype == np.float16 and not np.isfinite(field).all():
            raise ValueError("it has weights that are too large for GGUF's 16-bit scales.")
    as_bytes = [np.ascontiguousarray(field).view(np.uint8) for field in fields]
    return np.concatenate(as_bytes, axis=-1).reshape(len(fields[0]), -1)
