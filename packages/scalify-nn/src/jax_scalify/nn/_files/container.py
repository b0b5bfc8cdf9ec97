"""Safetensors files, one tensor at a time.

The safetensors library validates each header. The bytes move here, because its loaders fail on FP8
and its writer needs every tensor on the host at once.
"""

import io
import json
import math
import os
import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np

from jax_scalify.nn._files.packing import pack_nibbles, unpack_nibbles
from jax_scalify.nn._files.pending import Pending, on_host

Writable = jax.Array | np.ndarray | np.generic | Pending
"""What `write_file` takes as a tensor."""

DTYPES: Mapping[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    **{f"I{n}": np.dtype(f"int{n}") for n in (8, 16, 32, 64)},
    **{f"U{n}": np.dtype(f"uint{n}") for n in (8, 16, 32, 64)},
    **{f"F{n}": np.dtype(f"float{n}") for n in (16, 32, 64)},
    "C64": np.dtype(np.complex64),
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    "F8_E4M3FNUZ": np.dtype(jnp.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(jnp.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
    "F4": np.dtype(jnp.float4_e2m1fn),
}
METADATA = "__metadata__"
CHECKSUMS_KEY = "scalify_crc32"
# The metadata under this prefix and a tensor's name is the number whose reciprocal the tensor is.
RECIPROCAL_KEY = "scalify_reciprocal:"
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_LARGEST_HEADER = 100_000_000  # The safetensors library opens none that is larger.
_LENGTH_BYTES = 8  # A file starts with the length of its header.
_ALIGNMENT = 64  # JAX's CPU backend adopts a buffer so aligned without a copy.
_OTHER_FILES = {
    b"PK\x03\x04": (
        "It is a zip archive, such as PyTorch's or NumPy's, and nothing is unpickled. "
        "Convert it first."
    ),
    b"version https://git-lfs": "It is a Git LFS pointer. Run `git lfs pull`.",
}


@dataclass(frozen=True)
class Tensor:
    """A tensor in an open file, not yet read."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    file: io.BufferedReader
    offset: int
    checksum: str | None = None

    def read(self) -> np.ndarray:
        size = byte_count(self.dtype, self.shape)
        codes = _aligned_buffer(size)
        self.file.seek(self.offset)
        if self.file.readinto(codes.data) != size:
            raise ValueError(
                f"{self.file.name} was truncated while {self.name!r} was being read. Load it again."
            )
        if self.checksum is not None and self.checksum != checksum(codes.data):
            raise ValueError(
                f"{self.file.name} is damaged: {self.name!r} does not match its checksum. Copy it "
                "again."
            )
        if self.dtype == DTYPES["F4"]:
            codes = unpack_nibbles(codes)
        return codes.view(self.dtype).reshape(self.shape)

    def pending(self) -> Pending:
        return Pending(self.read, self.dtype, self.shape)


def _aligned_buffer(size: int) -> np.ndarray:
    space = np.empty(size + _ALIGNMENT, np.uint8)
    start = -space.ctypes.data % _ALIGNMENT
    return space[start : start + size]


@dataclass(frozen=True)
class Source:
    """The tensors of a file, or of all the shards that `path` lists."""

    path: Path
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def open_file(path: Path, files: ExitStack) -> Source:
    """Read and check the header. The tensors can be read until `files` closes."""
    import safetensors

    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file. Give a safetensors file.")
    file = files.enter_context(path.open("rb"))
    try:
        with safetensors.safe_open(path, "numpy") as header:
            metadata = header.metadata() or {}
            entries = []
            for name in header.offset_keys():
                view = header.get_slice(name)
                entries.append((name, view.get_dtype(), tuple(view.get_shape())))
    except safetensors.SafetensorError as error:
        remedy = _remedy(file.read(32))
        raise ValueError(
            f"{path} ({os.fstat(file.fileno()).st_size} bytes) is truncated or damaged, or is not "
            f"a safetensors file: {error}. {remedy}"
        ) from None
    if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
        return open_file(path, files)  # A save replaced it between the two opens.

    # The library has checked that the tensors follow each other with no gap, up to the end of the
    # file.
    offset = _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little")
    tensors = {}
    for name, code, shape in entries:
        if code not in DTYPES:
            raise ValueError(
                f"{path} stores {name!r} as {code}, which JAX cannot hold. Convert it to a wider "
                "dtype."
            )
        tensors[name] = Tensor(name, DTYPES[code], shape, file, offset)
        offset += byte_count(DTYPES[code], shape)
    return Source(path, tensors, metadata)


def with_checksums(source: Source) -> Source:
    """`source` with tensors that are checked as they are read, if its file has checksums."""
    if CHECKSUMS_KEY not in source.metadata:
        return source
    try:
        checksums = json.loads(source.metadata[CHECKSUMS_KEY])
        tensors = {
            name: replace(x, checksum=str(checksums["tensors"][name]))
            for name, x in source.tensors.items()
        }
    except (KeyError, ValueError, TypeError, RecursionError) as error:
        raise ValueError(
            f"{source.path} is damaged: its checksums do not match its tensors ({error!r}). Copy "
            f"it again. If you changed it on purpose, remove {CHECKSUMS_KEY!r} from its metadata."
        ) from None
    return replace(source, tensors=tensors)


def _remedy(start: bytes) -> str:
    """What to do about a file that the library refuses, judged by its first bytes."""
    for magic, remedy in _OTHER_FILES.items():
        if start.startswith(magic):
            return remedy
    return "Copy it again."


def checksum(content: bytes | memoryview) -> str:
    """The CRC-32 in eight digits, so that a header has its length before its checksums."""
    return f"{zlib.crc32(content):08x}"


def file_layout(dtype: np.dtype, shape: tuple[int, ...]) -> tuple[np.dtype, tuple[int, ...]]:
    """How an array stands in a file: as itself, or as bytes where safetensors has no such dtype.

    Readers of F4 unpack pairs along the last axis, so it needs an even length there.
    """
    has_even_rows = bool(shape) and shape[-1] % 2 == 0
    if dtype in _CODES and (dtype != DTYPES["F4"] or has_even_rows):
        return dtype, shape
    if dtype.itemsize == 1:
        return DTYPES["U8"], shape
    return DTYPES["U8"], (*shape, dtype.itemsize)


def byte_count(dtype: np.dtype, shape: tuple[int, ...]) -> int:
    if dtype == DTYPES["F4"]:
        return math.prod(shape) // 2
    return math.prod(shape) * dtype.itemsize


def write_file(file: BinaryIO, arrays: Mapping[str, Writable], metadata: dict[str, str]) -> None:
    """Write the tensors and the metadata, with checksums of both.

    The header is written twice, because those are known only once each tensor has passed through
    the host.
    """
    entries = _header_entries(arrays)
    of_tensors = dict.fromkeys(entries, checksum(b""))
    of_metadata = {key: checksum(text.encode()) for key, text in metadata.items()}

    def header() -> bytes:
        checksums = {"metadata": of_metadata, "tensors": of_tensors}
        notes = metadata | {CHECKSUMS_KEY: json.dumps(checksums, separators=(",", ":"))}
        content = {METADATA: notes} | entries
        text = json.dumps(content, separators=(",", ":"), ensure_ascii=False).encode()
        return text + b" " * (-len(text) % 8)  # The tensors start at a multiple of 8 bytes.

    text = header()
    if len(text) > _LARGEST_HEADER:
        raise ValueError(
            f"This tree needs a header of {len(text)} bytes, and safetensors allows "
            f"{_LARGEST_HEADER}. Store long strings and lists of numbers as arrays."
        )
    file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    for name, entry in entries.items():
        codes: np.ndarray = on_host(arrays[name]).ravel().view(np.uint8)
        if entry["dtype"] == "F4":
            codes = pack_nibbles(codes)
        file.write(codes.data)
        of_tensors[name] = checksum(codes.data)
    file.seek(_LENGTH_BYTES)
    file.write(header())


def _header_entries(arrays: Mapping[str, Writable]) -> dict[str, dict[str, Any]]:
    """The header's entry for each tensor. The widest come first, which keeps all aligned."""
    layouts = {name: file_layout(x.dtype, x.shape) for name, x in arrays.items()}
    widths = {name: dtype.itemsize for name, (dtype, _) in layouts.items()}
    entries = {}
    start = 0
    for name in sorted(layouts, key=lambda name: -widths[name]):
        dtype, shape = layouts[name]
        end = start + byte_count(dtype, shape)
        entries[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
        start = end
    return entries
