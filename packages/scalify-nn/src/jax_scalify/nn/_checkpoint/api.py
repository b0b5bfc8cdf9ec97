"""`save` and `load`."""

import os
from contextlib import ExitStack
from pathlib import Path

from jax_scalify.nn._checkpoint import manifest, restore
from jax_scalify.nn._engines import pairing
from jax_scalify.nn._files import shards
from jax_scalify.nn._files.atomic import replacing
from jax_scalify.nn._files.container import write_file
from jax_scalify.typing import PyTree


def save(path: str | os.PathLike[str], tree: PyTree) -> None:
    """Write a pytree to a safetensors file, bit for bit.

    An interrupted save leaves the old file whole. Nothing is pickled.

    Args:
        path: The file, in a folder that exists.
        tree: A pytree of arrays, ScaledArrays, random keys, Python numbers and strings. Functions,
            such as a module's activation, are not stored: `load` takes them from `like`.

    Raises:
        TypeError: If a leaf is of any other type, or is traced.
        FileNotFoundError: If the folder does not exist.

    Examples:
        >>> jsa.nn.save("run.safetensors", {"step": 7, "w": jsa.quantize(jnp.ones(2), "e4m3")})
        >>> jsa.nn.load("run.safetensors")["step"]
        7
    """
    path = _checked_path(path, "save(path, tree)")
    metadata, arrays = manifest.describe(tree)
    with replacing(path) as file:
        write_file(file, arrays, metadata)


def load(path: str | os.PathLike[str], like: PyTree = None, *, raw: bool = False) -> PyTree:
    """Read what `save` wrote, or another tool's safetensors checkpoint.

    Each quantized weight of another tool's checkpoint becomes one ScaledArray.

    Args:
        path: A safetensors file, the JSON index of a sharded checkpoint, or a model's folder.
        like: A tree with the checkpoint's paths, shapes and dtypes, which may be abstract
            (`jax.eval_shape`). The result has its containers and its shardings.
        raw: Whether to return a flat dict of the tensors as they are stored, with codes and scales
            apart. Checksums are still checked, and quantization settings are not.

    Returns:
        A tree in the structure of `like`. Without `like` it is made of dicts, lists and tuples,
        with a dict of fields for any other container, and another tool's checkpoint is one flat
        dict.

    Raises:
        ValueError: If the checkpoint is damaged, has a newer format or an unknown quantization, or
            does not match `like`.

    Examples:
        >>> layer = jsa.nn.Linear(jnp.ones((4, 2)), jnp.zeros(2))
        >>> jsa.nn.save("layer.safetensors", layer)
        >>> sorted(jsa.nn.load("layer.safetensors"))
        ['bias', 'weight']
        >>> jsa.nn.load("layer.safetensors", like=layer).weight.shape
        (4, 2)
    """
    path = _checked_path(path, "load(path, like)")
    with ExitStack() as files:
        source = shards.open_checkpoint(path, files)
        is_own = manifest.VERSION_KEY in source.metadata and not raw
        if is_own:
            saved = manifest.parse(source)
        elif raw:
            saved = pairing.as_stored(source)
        else:
            saved = pairing.pair_scales(source, restore.plain_names(like))
        if like is None:
            return restore.plain(saved)
        return restore.into(like, saved, path, is_own)


def _checked_path(path: object, call: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"The first argument of {call} must be a file's path, got a {type(path).__name__}."
        )
    return Path(path).expanduser()
