"""A model's tensors, which are checked at once and read one at a time."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jax_scalify import ScaledArray
from jax_scalify.nn._engines import pairing
from jax_scalify.nn._files import shards
from jax_scalify.nn._files.pending import Pending
from jax_scalify.nn._llama.architecture import EMBEDDING, HEAD, Architecture

Tensor = np.ndarray | ScaledArray
"""A tensor on the host, with its outputs first, as PyTorch holds it."""

# What a checkpoint may hold for an engine's own use. Here activations and caches are not rounded.
_NOT_WEIGHTS = (
    "rotary_emb.inv_freq",
    ".input_scale",
    ".input_global_scale",
    ".input_zero_point",
    ".q_scale",
    ".k_scale",
    ".v_scale",
)
_CHECKED_AT_ONCE = 2**22  # entries


class Weights(Mapping[str, Tensor]):
    """Exactly the tensors that an architecture computes with. Each lookup reads one from disk."""

    def __init__(self, stored: Mapping[str, Pending | ScaledArray], model: Architecture) -> None:
        found = {name: x for name, x in stored.items() if not name.endswith(_NOT_WEIGHTS)}
        self.types = found
        if model.tied and HEAD in found:
            found.setdefault(EMBEDDING, found[HEAD])
            if not np.array_equal(self[EMBEDDING], self[HEAD]):
                raise ValueError(
                    f"its config ties {HEAD} to the embedding, but they differ. Correct "
                    "tie_word_embeddings."
                )
            del found[HEAD]
        shapes = model.shapes()
        for name, shape in shapes.items():
            _check_type(name, found.get(name), shape)
        extra = found.keys() - shapes.keys()
        if extra:
            raise ValueError(
                f"it has the tensor {min(extra)!r}, which is no part of the architecture in its "
                "config."
            )
        self.types = {name: found[name] for name in shapes}

    def __getitem__(self, name: str) -> Tensor:
        x = jax.tree.map(lambda part: part.read(), self.types[name])
        if isinstance(x, np.ndarray) and not is_finite(x):
            raise ValueError(f"{name!r} holds NaN or an infinity. Copy it again.")
        return x

    def __iter__(self) -> Iterator[str]:
        return iter(self.types)

    def __len__(self) -> int:
        return len(self.types)

    def __contains__(self, name: object) -> bool:
        return name in self.types

    @property
    def quantized(self) -> list[str]:
        """The names of the tensors that have scales."""
        return [name for name, x in self.types.items() if isinstance(x, ScaledArray)]


@contextlib.contextmanager
def open_weights(folder: Path, model: Architecture) -> Iterator[Weights]:
    """The weights in a folder, which can be read inside the block."""
    if not any(folder.glob("*.safetensors*")):
        raise ValueError(
            "it has no weights in safetensors. Transformers converts others, with save_pretrained."
        )
    with contextlib.ExitStack() as files:
        yield Weights(pairing.pair_scales(shards.open_checkpoint(folder, files), set()), model)


def is_finite(x: np.ndarray) -> bool:
    flat = x.reshape(-1)
    starts = range(0, flat.size, _CHECKED_AT_ONCE)
    return all(np.isfinite(flat[start : start + _CHECKED_AT_ONCE]).all() for start in starts)


def _check_type(name: str, x: Pending | ScaledArray | None, shape: tuple[int, ...]) -> None:
    if x is None:
        raise ValueError(
            f"it lacks the tensor {name!r}, which its config calls for. Copy it again."
        )
    if x.shape != shape:
        raise ValueError(
            f"{name!r} has the shape {x.shape}, and its config calls for {shape}. Copy it again."
        )
    is_wide_float = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize > 1
    if not isinstance(x, ScaledArray) and not is_wide_float:
        raise ValueError(
            f"{name!r} is already quantized to {x.dtype}, and has no scale. Give the original "
            "model, or copy all its files again."
        )
