"""A Llama-family model's config.json.

Whatever `Llama` would not compute exactly is refused here.
"""

import math
import sys
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from jax_scalify.nn._rotary import geometric_frequencies

_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "head_dim": 128,
    },
}
# No model comes near these, and a config beyond them would take long to find out.
_LARGEST = {"num_hidden_layers": 2**12, "head_dim": 2**14}
_LARGEST_COUNT = 2**31 - 1
_ROPES = ("default", "linear", "dynamic", "llama3")
# The layers that read one activation. Engines fuse them, so they are quantized as one matrix.
FUSED = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "o": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
EMBEDDING = "model.embed_tokens.weight"
NORM = "model.norm.weight"
HEAD = "lm_head.weight"
# The settings that `Llama` assumes, each with the values that mean the same.
_ASSUMED = {
    "hidden_act": ("silu", "swish"),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
}


@dataclass(frozen=True)
class Architecture:
    """The sizes and options of a model.

    Attributes:
        kind: The model type in the config.
        base: The base of the rotary frequencies, before any are slowed.
        frequencies: The angle by which each pair of a head's features turns from one token to the
          next.
        context: The longest text in which each token sees all before it, at those frequencies.
        biased: The keys of `FUSED` whose layers have biases.
        norms_heads: Whether queries and keys are normalized.
    """

    kind: str
    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    key_heads: int
    head_size: int
    epsilon: float
    base: float
    frequencies: tuple[float, ...]
    context: int
    tied: bool
    biased: tuple[str, ...]
    norms_heads: bool

    @classmethod
    def from_config(cls, given: dict[str, Any]) -> Self:
        kind = _checked_kind(given)
        config = {"rms_norm_eps": 1e-6, **_DEFAULTS[kind], **given}
        width = _count(config, "hidden_size")
        heads = _count(config, "num_attention_heads")
        key_heads = _count(config, "num_key_value_heads", default=heads)
        size = _count({"head_dim": width // heads} | _stated(config), "head_dim")
        if heads % key_heads or size % 2:
            raise ValueError(
                f"its config has {heads} heads of size {size} over {key_heads} for keys. Correct "
                "it."
            )
        context = _count(config, "max_position_embeddings")
        if kind == "mistral" or (kind != "llama" and _flag(config, "use_sliding_window")):
            context = min(context, _count(config, "sliding_window", context))
        if context < 2:
            raise ValueError(
                f"its config allows texts of {context} token, and a prediction needs two. Correct "
                "max_position_embeddings or sliding_window."
            )
        base, frequencies = _frequencies(config, size)
        return cls(
            kind=kind,
            vocabulary=_count(config, "vocab_size"),
            width=width,
            hidden=_count(config, "intermediate_size"),
            layers=_count(config, "num_hidden_layers"),
            heads=heads,
            key_heads=key_heads,
            head_size=size,
            epsilon=_number(config, "rms_norm_eps"),
            base=base,
            frequencies=tuple(frequencies.tolist()),
            context=context,
            tied=_flag(config, "tie_word_embeddings"),
            biased=_biased(kind, config),
            norms_heads=kind == "qwen3",
        )

    def matrices(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each linear layer in a block."""
        queries = self.heads * self.head_size
        keys = self.key_heads * self.head_size
        return {
            "self_attn.q_proj": (queries, self.width),
            "self_attn.k_proj": (keys, self.width),
            "self_attn.v_proj": (keys, self.width),
            "self_attn.o_proj": (self.width, queries),
            "mlp.gate_proj": (self.hidden, self.width),
            "mlp.up_proj": (self.hidden, self.width),
            "mlp.down_proj": (self.width, self.hidden),
        }

    def fused_matrices(self) -> list[tuple[int, int]]:
        """The same for the matrices of a serving engine, which joins the layers in `FUSED`."""
        shapes = self.matrices()
        return [
            (sum(shapes[name][0] for name in names), shapes[names[0]][1])
            for names in FUSED.values()
        ]

    def block_shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors of a block, by their names after its prefix."""
        matrices = self.matrices()
        shapes: dict[str, tuple[int, ...]] = {}
        for name, shape in matrices.items():
            shapes[f"{name}.weight"] = shape
        for key in self.biased:
            for name in FUSED[key]:
                shapes[f"{name}.bias"] = matrices[name][:1]
        shapes["input_layernorm.weight"] = (self.width,)
        shapes["post_attention_layernorm.weight"] = (self.width,)
        if self.norms_heads:
            shapes["self_attn.q_norm.weight"] = (self.head_size,)
            shapes["self_attn.k_norm.weight"] = (self.head_size,)
        return shapes

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """All tensors of the checkpoint."""
        shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (self.vocabulary, self.width)}
        for index in range(self.layers):
            for name, shape in self.block_shapes().items():
                shapes[prefix(index) + name] = shape
        shapes[NORM] = (self.width,)
        if not self.tied:
            shapes[HEAD] = shapes[EMBEDDING]
        return shapes


def prefix(layer: int) -> str:
    return f"model.layers.{layer}."


def _checked_kind(config: dict[str, Any]) -> str:
    kind = config.get("model_type")
    classes = config.get("architectures") or []
    if not isinstance(classes, list):
        raise _wrong("architectures", classes, "a list of names")
    for key in ("dtype", "torch_dtype"):
        if not isinstance(config.get(key), str | None):
            raise _wrong(key, config[key], 'a name such as "bfloat16"')
    if (
        not isinstance(kind, str)
        or kind not in _DEFAULTS
        or not all(str(name).endswith("ForCausalLM") for name in classes)
    ):
        raise ValueError(
            f"its architecture is not supported (model_type {kind!r}, architectures {classes}). "
            f"Give a causal language model of the Llama family: {', '.join(_DEFAULTS)}. For any "
            "other, use jsa.fp8.compress and jsa.nn.export."
        )
    for key, values in _ASSUMED.items():
        if config.get(key) not in (None, *values):
            raise ValueError(
                f"its config sets {key} to {config[key]!r}, and only {values[0]!r} is supported."
            )
    return kind


def _biased(kind: str, config: dict[str, Any]) -> tuple[str, ...]:
    """The keys of `FUSED` whose layers have biases."""
    biased = []
    if kind == "qwen2":
        biased += ["qkv"]
    if kind in ("llama", "qwen3") and _flag(config, "attention_bias"):
        biased += ["qkv", "o"]
    if kind == "llama" and _flag(config, "mlp_bias"):
        biased += ["gate_up", "down"]
    return tuple(biased)


def _frequencies(config: dict[str, Any], size: int) -> tuple[float, np.ndarray]:
    """The base of the rotary embedding, and the frequency of each pair of a head's features."""
    # Transformers 5 writes `rope_parameters`, and 4 wrote `rope_theta` and `rope_scaling`.
    stated = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(stated, dict) or any(isinstance(entry, dict) for entry in stated.values()):
        raise ValueError(
            f"its rope parameters are {stated!r}, and only one set for all layers is supported."
        )
    original = "original_max_position_embeddings"
    rope = {
        "rope_theta": config.get("rope_theta", 10000.0),
        original: config["max_position_embeddings"],
        **stated,
    }
    rope[original] = config.get(original, rope[original])
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in _ROPES:
        raise ValueError(
            f"its rope type {kind!r} is not supported. The supported ones are {', '.join(_ROPES)}."
        )
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise ValueError(
            f"its partial_rotary_factor is {rope['partial_rotary_factor']!r}, and only 1 is "
            "supported."
        )
    base = _number(rope, "rope_theta")
    frequencies = geometric_frequencies(base, size)
    if kind in ("default", "dynamic"):  # These differ only beyond max_position_embeddings.
        return base, frequencies
    slowed = frequencies / _number(rope, "factor")
    if kind == "linear":
        return base, slowed
    # Pairs that turn often within the original context keep their speed, and those that turn seldom
    # are slowed.
    turns = frequencies * _number(rope, original) / (2 * math.pi)
    ramp = [_number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")]
    kept = np.interp(turns, ramp, [0, 1])
    return base, kept * frequencies + (1 - kept) * slowed


def _stated(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}


def _wrong(key: str, value: object, wanted: str) -> ValueError:
    return ValueError(
        f"its config needs {wanted} for {key}, and has {value!r}. Correct config.json."
    )


def _flag(config: dict[str, Any], key: str) -> bool:
    if config.get(key) not in (None, False, True):
        raise _wrong(key, config[key], "true or false")
    return bool(config.get(key))


def _number(config: dict[str, Any], key: str) -> float:
    value: Any = config.get(key)
    if type(value) not in (int, float) or not 0 < value < sys.float_info.max:
        raise _wrong(key, value, "a positive number")
    return float(value)


def _count(config: dict[str, Any], key: str, default: int | None = None) -> int:
    if config.get(key) is None and default:
        return default
    value = _number(config, key)
    largest = _LARGEST.get(key, _LARGEST_COUNT)
    if not value.is_integer() or value > largest:
        raise _wrong(key, config[key], f"a whole number up to {largest}")
    return int(value)
