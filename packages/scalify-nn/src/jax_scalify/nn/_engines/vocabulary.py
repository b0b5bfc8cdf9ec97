"""The keys and values of a `quantization_config` that we understand, for each method.

Any other may change what the tensors mean, as a rotation or another packing does. A key that is
null or empty asks for nothing, and always passes.
"""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

Allowed: TypeAlias = "tuple[object, ...] | Mapping[str, Allowed] | None"
"""The values that a key may have: those in a tuple, an object with these keys, or with None any."""

_EACH = "*"  # stands for keys that the checkpoint chooses, such as the names of groups
_ONLY_EMPTY = ()


def _any_value(*keys: str) -> dict[str, Allowed]:
    return dict.fromkeys(keys)


# These say who wrote the model, which layers are quantized, and how an engine is to run it.
_COMMON = _any_value(
    "quant_method",
    "producer",
    "version",
    "ignore",
    "ignored_layers",
    "exclude_modules",
    "modules_to_convert",
    "modules_to_not_convert",
    "dequantize",
    "run_compressed",
    "kv_cache_scheme",
)
_PACKINGS = ("naive", "int", "float", "mxfp8", "pack", "nvfp4-pack", "mxfp4-pack")
_FORMATS = ("dense", "fakequant", "mixed-precision", *(f"{x}-quantized" for x in _PACKINGS))
_WEIGHTS: dict[str, Allowed] = {
    "num_bits": (4, 8),
    "type": ("int", "float"),
    "strategy": ("tensor", "channel", "group", "block", "tensor_group"),
    "symmetric": (True, False),
    "dynamic": (False,),
    "actorder": (True, False, "weight", "static", "group", "dynamic"),
    **_any_value("group_size", "block_structure", "scale_dtype", "zp_dtype"),
    **_any_value("observer", "observer_kwargs"),
}
_GROUP: dict[str, Allowed] = {
    "weights": _WEIGHTS,
    "format": _FORMATS,
    **_any_value("targets", "input_activations", "output_activations"),
}
_COMPRESSED_TENSORS: dict[str, Allowed] = {
    "config_groups": {_EACH: _GROUP},
    "format": _FORMATS,
    "quantization_status": ("initialized", "calibration", "frozen", "compressed", "decompressed"),
    "transform_config": {"config_groups": _ONLY_EMPTY},
    "sparsity_config": {"format": ("dense",), _EACH: None},
    **_any_value("global_compression_ratio", "moe_sparsity_config"),
}
_FP8: dict[str, Allowed] = {
    "fmt": ("e4m3", "e5m2"),
    "scale_fmt": ("float", "ue8m0"),
    "expert_dtype": ("fp8", "fp4"),
    "activation_scheme": ("dynamic", "static"),
    **_any_value("weight_block_size", "weight_per_tensor", "act_per_tensor"),
    **_any_value("is_checkpoint_fp8_serialized", "packed_modules_mapping"),
}
_MODELOPT_LAYER: dict[str, Allowed] = {
    "quant_algo": (
        *("fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "fp8_block_scales"),
        *("nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8"),
        *("mxfp8", "mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8", "w4a8_mxfp4_mxfp8"),
        *("int8", "w8a16", "w8a8_sq_per_channel", "mixed_precision"),
    ),
    "group_size": None,
    "has_zero_point": (False,),
    "pre_quant_scale": (False,),
}
_MODELOPT: dict[str, Allowed] = {
    **_MODELOPT_LAYER,
    "config_groups": {_EACH: _GROUP},
    "quantized_layers": {_EACH: _MODELOPT_LAYER},
    **_any_value("quant_library", "kv_cache_quant_algo"),
}
# Quark packs integers in its own way, so only its FP8 weights are read. Its algorithms include
# rotations.
_QUARK: dict[str, Allowed] = {
    "algo_config": _ONLY_EMPTY,
    **_any_value("global_quant_config", "layer_quant_config", "layer_type_quant_config"),
    **_any_value("kv_cache_quant_config", "kv_cache_post_rope", "softmax_quant_spec"),
    **_any_value("exclude", "export", "pack_method", "quant_mode"),
}
_METHODS: dict[str, dict[str, Allowed]] = {
    "compressed-tensors": _COMPRESSED_TENSORS,
    "sparseml": _COMPRESSED_TENSORS,
    "fp8": _FP8,
    "mxfp8": _FP8,
    "mxfp4": {},
    "modelopt": _MODELOPT,
    "fbgemm_fp8": _any_value("activation_scale_ub"),
    "quark": _QUARK,
}
FP8_ONLY = ("fbgemm_fp8", "quark")
"""The methods of which we read FP8 weights, and no others."""


def unknown_settings(config: Mapping[str, Any]) -> Iterator[str]:
    """Each setting of a `quantization_config` that we do not understand, with its value."""
    method = config.get("quant_method")
    if method is None:
        yield from _unknown("", config, _COMMON | _FP8 | _MODELOPT | _COMPRESSED_TENSORS)
        return
    name = str(method).lower()
    if name.startswith("modelopt"):
        name = "modelopt"
    if name in _METHODS:
        yield from _unknown("", config, _COMMON | _METHODS[name])
    else:
        yield f"quant_method {method!r}"


def _unknown(path: str, value: object, allowed: Allowed) -> Iterator[str]:
    if allowed is None or value in (None, {}, []):
        return
    if isinstance(allowed, Mapping) and isinstance(value, Mapping):
        for key, member in value.items():
            own = allowed.get(key, allowed.get(_EACH, _ONLY_EMPTY))
            yield from _unknown(f"{path}.{key}", member, own)
        return
    is_preset = allowed is _GROUP and isinstance(value, list)  # its name, and a list of targets
    spelled = value.lower() if isinstance(value, str) else value
    if not is_preset and (isinstance(allowed, Mapping) or spelled not in allowed):
        yield f"{path.lstrip('.')} {value!r:.80}"
