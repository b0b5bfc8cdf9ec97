"""Several narrow codes in one byte or word. The first lies in the lowest bits."""

import numpy as np


def pack_nibbles(codes: np.ndarray) -> np.ndarray:
    """The low four bits of one-byte entries, two to a byte along the last axis.

    An odd length gets a zero.
    """
    codes = _padded(codes.view(np.uint8), 2)
    return (codes[..., 0::2] & 15) | (codes[..., 1::2] << 4)


def unpack_nibbles(packed: np.ndarray) -> np.ndarray:
    """The inverse of `pack_nibbles`, with one byte for each code."""
    packed = packed.view(np.uint8)
    codes = np.empty((*packed.shape[:-1], 2 * packed.shape[-1]), np.uint8)
    np.bitwise_and(packed, 15, out=codes[..., 0::2])
    np.right_shift(packed, 4, out=codes[..., 1::2])
    return codes


def pack_words(values: np.ndarray, bits: int) -> np.ndarray:
    """Signed integers of 4 or 8 bits as compressed-tensors holds them: unsigned, and in int32."""
    offset = np.uint8(1 << (bits - 1))
    codes = _padded(values.astype(np.int8).view(np.uint8) + offset, multiple=32 // bits)
    if bits == 4:
        codes = pack_nibbles(codes)
    return np.ascontiguousarray(codes).view(np.int32)


def unpack_words(words: np.ndarray, bits: int, length: int) -> np.ndarray:
    """The first `length` signed integers of 4 or 8 bits in each row of `words`, as int8."""
    codes = np.ascontiguousarray(words).view(np.uint8)
    if bits == 4:
        codes = unpack_nibbles(codes)
    offset = np.uint8(1 << (bits - 1))
    return (codes[..., :length] - offset).view(np.int8)


def ceil_div(count: int, size: int) -> int:
    """How many groups of `size` are needed for `count` entries."""
    return -(-count // size)


def _padded(x: np.ndarray, multiple: int) -> np.ndarray:
    missing = -x.shape[-1] % multiple
    if not missing:
        return x
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)])
