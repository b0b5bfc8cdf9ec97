"""A model as a GGUF file, which is written and read back a tensor at a time."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import jax_scalify as jsa
from jax_scalify import ScaledArray
from jax_scalify.nn._gguf import blocks
from jax_scalify.nn._gguf.vocabulary import Vocabulary
from jax_scalify.nn._llama.architecture import EMBEDDING, HEAD, Architecture
from jax_scalify.nn._llama.files import library
from jax_scalify.nn._llama.weights import Tensor, is_finite
from jax_scalify.nn._rotary import geometric_frequencies

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_ENTRIES_AT_ONCE = 2**22


class Layout:
    """The name, the type and the order of rows that llama.cpp wants for each tensor of a model."""

    def __init__(self, model: Architecture, format: str) -> None:
        self.model = model
        self.format = format
        self.architecture = _ARCHITECTURES[model.kind]
        self.slowing = geometric_frequencies(model.base, model.head_size) / model.frequencies
        self._check()
        gguf = library("gguf")
        known = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
        if self.architecture not in known:
            raise ImportError(f"this gguf lacks {self.architecture}: pip install --upgrade gguf")
        self._names = gguf.get_tensor_name_map(known[self.architecture], model.layers)

    def _check(self) -> None:
        model = self.model
        widths = sorted({inputs for _, inputs in model.matrices().values()})
        if self.format != "f16" and any(width % blocks.BLOCK for width in widths):
            raise ValueError(
                f"its layers have {widths} inputs, which llama.cpp's blocks of {blocks.BLOCK} do "
                "not divide. Use --format f16."
            )
        is_slowed_unevenly = not np.allclose(self.slowing, self.slowing[0])
        lacks_biases = self.architecture == "qwen3" and bool(model.biased)
        if self.architecture != "llama" and (is_slowed_unevenly or lacks_biases):
            raise ValueError(
                f"llama.cpp's {self.architecture} lacks its biases or its rope type. Write a "
                "folder for another engine instead."
            )

    def name(self, tensor: str) -> str:
        return self._names.get_name(tensor, try_suffixes=(".weight", ".bias"))

    def type(self, tensor: str, shape: tuple[int, ...]) -> str:
        """The format of a tensor. The head gets the bits that llama.cpp's own tool gives it."""
        if len(shape) == 1:
            return "f32"
        is_head = tensor == (EMBEDDING if self.model.tied else HEAD)
        if is_head and self.format in ("q4_0", "iq4_nl"):
            return "q8_0" if shape[1] % blocks.LONG_BLOCK else "q6_k"
        return self.format

    def row_order(self, tensor: str, rows: int) -> np.ndarray | slice:
        """llama.cpp's Llama turns neighbouring features together, and Transformers two halves."""
        if self.architecture != "llama" or not (".q_proj." in tensor or ".k_proj." in tensor):
            return slice(None)
        return np.arange(rows).reshape(-1, 2, self.model.head_size // 2).swapaxes(1, 2).ravel()


class Writer:
    """Writes the settings at once, and then takes the tensors in the order of `model.shapes()`."""

    def __init__(self, path: Path, layout: Layout, vocabulary: Vocabulary, title: str) -> None:
        gguf = library("gguf")
        self._layout = layout
        self._file = gguf.GGUFWriter(path, layout.architecture)
        self._file.add_name(title)
        self._file.add_file_type(gguf.LlamaFileType[f"MOSTLY_{layout.format.upper()}"])
        self._file.add_quantization_version(gguf.GGML_QUANT_VERSION)
        self._add_sizes()
        vocabulary.write(self._file)
        factors = self._add_slowing()
        for tensor, shape in layout.model.shapes().items():
            kind = gguf.GGMLQuantizationType[layout.type(tensor, shape).upper()]
            in_bytes = gguf.quant_shape_to_byte_shape(shape, kind)
            self._file.add_tensor_info(
                layout.name(tensor), in_bytes, np.dtype(np.uint8), math.prod(in_bytes), kind
            )
        self._file.write_header_to_file()
        self._file.write_kv_data_to_file()
        self._file.write_ti_data_to_file()
        if factors is not None:
            self._file.write_tensor_data(factors)

    def _add_sizes(self) -> None:
        file, model = self._file, self._layout.model
        file.add_vocab_size(model.vocabulary)
        file.add_context_length(model.context)
        file.add_embedding_length(model.width)
        file.add_feed_forward_length(model.hidden)
        file.add_block_count(model.layers)
        file.add_head_count(model.heads)
        file.add_head_count_kv(model.key_heads)
        file.add_key_length(model.head_size)
        file.add_value_length(model.head_size)
        file.add_layer_norm_rms_eps(model.epsilon)
        file.add_rope_dimension_count(model.head_size)
        file.add_rope_freq_base(model.base)

    def _add_slowing(self) -> np.ndarray | None:
        """Say how the rotary frequencies are slowed. Returns a tensor if that takes one."""
        slowing = self._layout.slowing.astype(np.float32)
        if np.allclose(slowing, 1):
            return None
        if np.allclose(slowing, slowing[0]):
            self._file.add_rope_scaling_type(library("gguf").RopeScalingType.LINEAR)
            self._file.add_rope_scaling_factor(float(slowing[0]))
            return None
        self._file.add_tensor_info(
            "rope_freqs.weight", slowing.shape, slowing.dtype, slowing.nbytes
        )
        return slowing

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """Write the next tensors. A plain matrix is rounded to nearest here."""
        for tensor, x in tensors.items():
            kind = self._layout.type(tensor, x.shape)
            if isinstance(x, ScaledArray):
                rows = blocks.packed(x, kind)
            else:
                step = max(_ENTRIES_AT_ONCE // x[0].size, 1)
                starts = range(0, len(x), step)
                rows = np.concatenate([_rounded(x[i : i + step], kind) for i in starts])
            self._file.write_tensor_data(rows[self._layout.row_order(tensor, len(rows))])

    def close(self) -> None:
        self._file.close()


def _rounded(x: np.ndarray, kind: str) -> np.ndarray:
    if kind == "q6_k":
        return blocks.rounded_to_q6_k(x)
    values = x.astype(np.float32)
    if kind == "f32":
        return values
    if kind != "f16":
        return blocks.packed(jsa.quantize(values, kind), kind)
    with np.errstate(over="ignore"):
        half = values.astype(np.float16)
    if not is_finite(half):
        raise ValueError("it has weights that are too large for FP16. Use --format q8_0.")
    return half


class Reader(Mapping[str, Any]):
    """The values in a GGUF file as the library decodes them, by the names of Transformers."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self._layout = layout
        self._tensors = {each.name: each for each in library("gguf").GGUFReader(path).tensors}

    def __getitem__(self, tensor: str) -> Any:
        stored = self._tensors[self._layout.name(tensor)]
        if tensor in (EMBEDDING, HEAD):
            return _Rows(stored)
        values = _Rows(stored)[:]
        restored = np.empty_like(values)
        restored[self._layout.row_order(tensor, len(values))] = values
        return restored

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout.model.shapes())

    def __len__(self) -> int:
        return len(self._layout.model.shapes())


class _Rows:
    """A tensor whose rows are decoded when they are asked for."""

    def __init__(self, stored: Any) -> None:
        self._stored = stored

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        return library("gguf").dequantize(self._stored.data[rows], self._stored.tensor_type)
