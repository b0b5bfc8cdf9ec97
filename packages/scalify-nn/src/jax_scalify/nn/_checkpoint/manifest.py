"""The JSON description of a tree, which a checkpoint keeps in its metadata.

docs/file-formats.md specifies it.
"""

import functools
import json
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_scalify import ScaledArray, internal
from jax_scalify.fp8 import History
from jax_scalify.nn._checkpoint.paths import Keys, children, dotted, where
from jax_scalify.nn._files.container import (
    CHECKSUMS_KEY,
    METADATA,
    Source,
    Tensor,
    Writable,
    checksum,
    file_layout,
    with_checksums,
)
from jax_scalify.nn._files.packing import ceil_div, pack_nibbles, unpack_nibbles
from jax_scalify.nn._files.pending import Pending, as_part, on_host
from jax_scalify.typing import PyTree

VERSION = 1
VERSION_KEY, TREE_KEY = "scalify_format_version", "scalify_tree"
SCALARS = (bool, int, float, complex, str)
_NIBBLES = ("int4", "uint4")
# An earlier release refuses a type that it does not know, in a message that quotes the start of
# the entry. So each later type starts with the remedy.
_NEEDS_NEWER = {"needs": "a newer scalify-nn"}

Entry = dict[str, Any]
"""The JSON object that describes one node of the tree."""


class OmittedFunction:
    """Stands for a leaf that was code, and was not stored."""


def describe(tree: PyTree) -> tuple[dict[str, str], dict[str, Writable]]:
    """The metadata of `tree`, and its arrays by their names in the file."""
    arrays: dict[str, Writable] = {}
    root = _describe(tree, (), arrays)
    return {VERSION_KEY: str(VERSION), TREE_KEY: json.dumps(root, separators=(",", ":"))}, arrays


def is_function(x: object) -> bool:
    """Whether `x` is code and not data.

    An instance of a class with `__call__` has no name, and may hold weights.
    """
    return isinstance(x, functools.partial | np.dtype) or (callable(x) and hasattr(x, "__name__"))


def _describe(x: PyTree, path: Keys, arrays: dict[str, Writable]) -> Any:
    """The JSON value for `x`. Its arrays are added to `arrays`."""
    if x is None or type(x) in (bool, int, float, str):
        return x
    if type(x) is complex:
        return {"type": "complex", "real": x.real, "imag": x.imag}
    if isinstance(x, jax.Array | np.ndarray | np.generic):
        return _describe_array(x, path, arrays)
    items = children(x)
    if items is None:
        if is_function(x):
            return {"type": "function"}
        raise TypeError(
            f"Cannot save the {type(x).__name__} at {where(path)}, because nothing is pickled. "
            "Use arrays, numbers and strings, or register its class as a pytree."
        )
    nodes = [(key, _describe(child, (*path, key), arrays)) for key, child in items]
    if isinstance(x, ScaledArray):
        return _describe_scaled(x, {str(key): node for key, node in nodes}, arrays)
    if type(x) in (list, tuple):
        return {"type": type(x).__name__, "items": [node for _, node in nodes]}
    for key, _ in nodes:
        if not all(isinstance(part, str | int | float | None) for part in jax.tree.leaves(key)):
            raise TypeError(
                f"Cannot save the key {key!r} at {where(path)}. Use strings, numbers or tuples of "
                "them."
            )
    entry: Entry = {"type": "dict", "items": nodes}
    if isinstance(x, History):
        entry["history"] = {"names": x.names, "shapes": x.shapes}
    return entry


def _describe_scaled(x: ScaledArray, parts: dict[str, Entry], arrays: dict[str, Writable]) -> Entry:
    """The entry for `x`, given those of its data and its scale."""
    if len(parts) == 1:
        return {"type": "unscaled", **_NEEDS_NEWER, **parts, "dtype": x.dtype.name}
    static = {"dtype": x.dtype.name, "block_shape": x.block_shape, "filled": internal.is_filled(x)}
    data = parts["data"]
    has_nibbles = data["dtype"] in _NIBBLES
    if x.levels is None and not has_nibbles:
        return {"type": "scaled", **parts, **static}
    if has_nibbles:
        data["packed"] = True
        arrays[data["tensor"]] = _packed(arrays[data["tensor"]])
    return {"type": "coded", **_NEEDS_NEWER, **parts, **static, "levels": x.levels}


def _describe_array(
    x: jax.Array | np.ndarray | np.generic, path: Keys, arrays: dict[str, Writable]
) -> Entry:
    if isinstance(x, jax.core.Tracer):
        raise TypeError(
            f"Cannot save the traced array at {where(path)}. Call save outside jit, grad and "
            "scalify."
        )
    node: Entry = {"type": "jax"}
    if not isinstance(x, jax.Array):
        if isinstance(x, np.ma.MaskedArray) or not _is_numeric(x.dtype):
            raise TypeError(
                f"Cannot save the {type(x).__name__} of {x.dtype} at {where(path)}. Use a numeric "
                "array."
            )
        node["type"] = "numpy" if isinstance(x, np.ndarray) else "numpy_scalar"
        x = np.asarray(x)
        if x.dtype.byteorder == ">":
            x = x.astype(x.dtype.newbyteorder("="))
    elif x.is_deleted():
        raise ValueError(
            f"The array at {where(path)} was donated or deleted. Save the state that the step "
            "returned."
        )
    elif jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        node["key_impl"] = str(jax.random.key_impl(x))
        x = jax.random.key_data(x)
    elif x.weak_type:
        node["weak_type"] = True
    name = dotted(path) or "array"
    while name in arrays or name == METADATA:
        name += "~"
    arrays[name] = x
    return {**node, "tensor": name, "dtype": x.dtype.name, "shape": x.shape}


def _packed(codes: Writable) -> Pending:
    return Pending(lambda: pack_nibbles(on_host(codes).ravel()), *_packed_layout(codes.shape))


def _packed_layout(shape: tuple[int, ...]) -> tuple[np.dtype, tuple[int, ...]]:
    """Integers of four bits stand in a file as one row of bytes, two to a byte."""
    return np.dtype(np.uint8), (ceil_div(math.prod(shape), 2),)


def _is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind == "b" or (dtype.kind != "m" and jnp.issubdtype(dtype, jnp.number))


def parse(source: Source) -> PyTree:
    """The saved tree in plain containers, with a `Pending` for each array."""
    _check_version(source)
    unused = dict(with_checksums(source).tensors)
    try:
        _check_tree(source)
        tree = _parse(json.loads(source.metadata[TREE_KEY]), unused)
        if unused:
            raise ValueError(f"the tensor {next(iter(unused))!r} is not in the tree")
    except KeyError as error:
        raise _damaged(source, f"{error} is missing") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise _damaged(source, str(error)) from None
    return tree


def _check_version(source: Source) -> None:
    version = source.metadata[VERSION_KEY]
    if version == str(VERSION):
        return
    is_newer = version.isdecimal() and version.lstrip("0") not in ("", str(VERSION))
    if is_newer:
        remedy = "The file is newer: upgrade scalify-nn."
    else:
        remedy = "The file is damaged: copy it again."
    raise ValueError(
        f"{source.path} has the format version {version!r}, and this release reads version "
        f"{VERSION}. {remedy}"
    )


def _damaged(source: Source, cause: str) -> ValueError:
    return ValueError(
        f"{source.path} is damaged: its metadata does not describe its tensors ({cause}). Copy it "
        "again, or upgrade scalify-nn if a newer release wrote it."
    )


def _check_tree(source: Source) -> None:
    """Compare the description of the tree with its checksum. The first releases wrote none."""
    if CHECKSUMS_KEY not in source.metadata:
        return
    checksums = json.loads(source.metadata[CHECKSUMS_KEY])
    if checksums["metadata"][TREE_KEY] != checksum(source.metadata[TREE_KEY].encode()):
        raise ValueError("the tree does not match its checksum")


def _parse(node: Any, unused: dict[str, Tensor]) -> PyTree:
    """The tree that the JSON value `node` describes. Its tensors are removed from `unused`."""
    if node is None or isinstance(node, SCALARS):
        return node
    match node:
        case {
            "type": "dict",
            "items": [["bits", bits]],
            "history": {"names": list(names), "shapes": list(shapes)},
        }:
            return _history(_parse(bits, unused), _hashable(names), _hashable(shapes))
        case {"type": "dict", "items": list(items)}:
            return {_hashable(key): _parse(item, unused) for key, item in items}
        case {"type": "list", "items": list(items)}:
            return [_parse(item, unused) for item in items]
        case {"type": "tuple", "items": list(items)}:
            return tuple(_parse(item, unused) for item in items)
        case {"type": "complex", "real": float(real), "imag": float(imag)}:
            return complex(real, imag)
        case {"type": "function"}:
            return OmittedFunction()
        case {"type": "scaled" | "coded", "dtype": str(dtype), "filled": bool(filled)}:
            data, scale = _parse(node["data"], unused), _parse(node["scale"], unused)
            blocks = _hashable(node["block_shape"])
            return _scaled(data, scale, _dtype(dtype), blocks, filled, node.get("levels"))
        case {
            "type": "unscaled",
            "data": {"type": "jax" | "numpy" | "numpy_scalar"} as data,
            "dtype": str(dtype),
        }:
            return internal.unscaled_array(_parse(data, unused), _dtype(dtype))
        case {
            "type": "jax" | "numpy" | "numpy_scalar",
            "tensor": str(name),
            "dtype": str(dtype),
            "shape": list(shape),
        }:
            return _pending(node, unused.pop(name), _dtype(dtype), tuple(shape))
    raise ValueError(f"unknown entry {str(node)[:80]}")


def _pending(node: Entry, tensor: Tensor, dtype: np.dtype, shape: tuple[int, ...]) -> Pending:
    is_packed = node.get("packed") is True and dtype.name in _NIBBLES
    if is_packed:
        stored = _packed_layout(shape)
    else:
        stored = file_layout(dtype, shape)
    if (tensor.dtype, tensor.shape) != stored or any(type(n) is not int for n in shape):
        raise ValueError(
            f"{tensor.name!r} is {tensor.dtype}{list(tensor.shape)}, not {dtype}{list(shape)}"
        )

    def read() -> np.ndarray:
        codes = tensor.read()
        if is_packed:
            codes = unpack_nibbles(codes)[: math.prod(shape)]
        return codes.reshape(-1).view(dtype).reshape(shape)

    impl = node.get("key_impl")
    if impl is not None:
        wrap = functools.partial(jax.random.wrap_key_data, impl=impl)
        keys = jax.eval_shape(wrap, jax.ShapeDtypeStruct(shape, dtype))
        return Pending(read, keys.dtype, keys.shape, key_impl=impl)
    return Pending(read, dtype, shape, kind=node["type"], weak_type=node.get("weak_type") is True)


def _scaled(
    data: PyTree,
    scale: PyTree,
    dtype: np.dtype,
    blocks: tuple[int, ...] | None,
    filled: bool,
    levels: Sequence[float] | None,
) -> ScaledArray:
    is_whole = (
        isinstance(data, Pending)
        and isinstance(scale, Pending | ScaledArray)
        and jnp.issubdtype(dtype, jnp.floating)
        and jnp.issubdtype(scale.dtype, jnp.floating)
    )
    if not is_whole:
        raise ValueError("a ScaledArray lacks its data, a float scale or a float dtype")
    if levels is not None:
        levels = tuple(float(level) for level in levels)
    x = internal.assemble(data, scale, dtype, blocks, filled, levels)
    if x.block_shape != blocks:
        raise ValueError(
            f"a scale of shape {scale.shape} does not fit data of shape {data.shape} in blocks of "
            f"{blocks}"
        )
    return x


def _history(bits: PyTree, names: tuple[str, ...], shapes: tuple[tuple[int, ...], ...]) -> History:
    rows = len(names)
    if shapes:
        rows = sum(math.prod(shape) for shape, _ in zip(shapes, names, strict=True))
    if not isinstance(bits, Pending) or bits.shape[-2:-1] != (rows,):
        raise ValueError(f"a History of {rows} rows lacks them")
    return History(as_part(bits), names, shapes)


def _dtype(name: str) -> np.dtype:
    if not (name.isidentifier() and _is_numeric(np.dtype(name))):
        raise ValueError(f"{name!r} is not a numeric dtype")
    return np.dtype(name)


def _hashable(value: Any) -> Any:
    """A JSON value with tuples for its lists, as it was before it was saved."""
    if isinstance(value, list):
        return tuple(_hashable(entry) for entry in value)
    return value
