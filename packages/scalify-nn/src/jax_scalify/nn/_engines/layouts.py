"""A model's tensors and `quantization_config`, in each layout that `export` writes."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_scalify import ScaledArray
from jax_scalify.internal import SMALLEST_SCALE
from jax_scalify.nn._engines import serving
from jax_scalify.nn._engines.scales import FLOAT32, USUAL_BLOCK
from jax_scalify.nn._engines.schemes import Scheme, encode, find_schemes, outer_scale, refusal
from jax_scalify.nn._engines.serving import Objection
from jax_scalify.nn._files.container import RECIPROCAL_KEY, Writable
from jax_scalify.nn._files.pending import on_host

_CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale")
_FP8_CACHE = Scheme("fp8", "tensor").arguments()
_HALVES = {"bfloat16": np.dtype(jnp.bfloat16), "float16": np.dtype(np.float16)}


@dataclass
class Model:
    """A model that is being exported.

    Attributes:
        weights: The quantized matrices.
        plain: All other tensors.
        config: The model's own config.
        dynamic: Whether an engine is to quantize the inputs of the quantized layers, under scales
          that it measures.
        earlier: What the given config said of its quantization.
        parts: For each weight, the tensors that stand for it. A layout fills this and the fields
          after it.
        metadata: The entries for the metadata of the safetensors files.
        objections: Where the files are right, but an engine would refuse or change them.
    """

    weights: dict[str, ScaledArray]
    plain: dict[str, Writable]
    config: dict[str, Any]
    dynamic: bool
    earlier: dict[str, Any]
    parts: dict[str, dict[str, Writable]] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    objections: list[Objection] = field(default_factory=list)

    def matrices(self) -> dict[str, None]:
        """The names of all layers' weights, quantized or not, as an ordered set."""
        plain = [name for name, x in self.plain.items() if _is_matrix(name, x)]
        return dict.fromkeys([*self.weights, *plain])

    def has_cache_scales(self) -> bool:
        return any(name.endswith(_CACHE_SCALES) for name in self.plain)

    def cache_scheme(self) -> dict[str, Any] | None:
        """How the given config quantizes the KV cache, as compressed-tensors describes that."""
        scheme = self.earlier.get("kv_cache_scheme") or self.earlier.get("kv_cache_quant_algo")
        if not scheme or not (self.weights or self.has_cache_scales()):
            return None
        if scheme in ("FP8", {"dynamic": False, "num_bits": 8, "type": "float"}):
            return _FP8_CACHE  # ModelOpt's spellings
        if not isinstance(scheme, dict):
            cause = f"compressed-tensors has no scheme for a cache in {scheme!r}"
            raise refusal("kv_cache_scheme", cause, "Remove it from the config")
        return scheme

    def unquantized_layers(self) -> list[str]:
        names = {*self.matrices(), "lm_head.weight"}  # A tied head has no tensor of its own.
        return sorted(_layer(name) for name in names - self.weights.keys())


def half_dtype(config: dict[str, Any]) -> np.dtype | None:
    """The dtype in which an engine runs the model unless told otherwise, if that has 16 bits."""
    name = str(config.get("dtype") or config.get("torch_dtype"))
    return _HALVES.get(name.removeprefix("torch."))


def compressed_tensors(model: Model) -> dict[str, Any]:
    """Fill `model.parts` in the layout of compressed-tensors, and return its config."""
    schemes = find_schemes(model.weights, tiles_only=False)
    input_scales = {}
    members: dict[Scheme, list[str]] = defaultdict(list)
    for name, x in model.weights.items():
        scheme = schemes[name]
        input_scale = _take_input_scale(model, name, scheme)
        if input_scale:
            (input_scales[name],) = (scale.item() for scale in input_scale.values())
            scheme = replace(scheme, inputs="static")
        elif model.dynamic:
            _check_dynamic(name, x, scheme)
            scheme = replace(scheme, inputs="dynamic")
        parts = {name + suffix: part for suffix, part in encode(name, x, scheme).items()}
        model.parts[name] = parts | input_scale
        if scheme.kind == "nvfp4":
            model.metadata[_outer_scale_key(name)] = repr(float(outer_scale(x)))
        model.objections += serving.missing_kernel(name, x, scheme)
        schemes[name] = scheme
        members[scheme].append(_layer(name))
    matrices = model.matrices()
    model.objections += serving.changed_by_fusing(model.weights, schemes, input_scales, matrices)
    _narrow_scales(model)

    groups = {}
    for index, (scheme, layers) in enumerate(members.items()):
        targets = layers
        if len(members) == 1:
            targets = ["Linear", *filter(serving.is_head, layers)]
        groups[f"group_{index}"] = {
            "targets": targets,
            "weights": scheme.arguments(),
            "input_activations": _activations(scheme),
            "format": scheme.format,
        }
    formats = {scheme.format for scheme in members} or {"dense"}
    config = {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "ignore": model.unquantized_layers(),
        "config_groups": groups,
    }
    cache = model.cache_scheme()
    if cache is not None:
        config["kv_cache_scheme"] = cache
        if not cache.get("dynamic") and not model.has_cache_scales():
            cause = "an engine would quantize its cache under scales that are not among the tensors"
            remedy = "Give each layer's k_scale and v_scale, or remove the scheme from the config"
            model.objections.append(Objection("kv_cache_scheme", cause, remedy))
    return config


def fine_grained(model: Model) -> dict[str, Any]:
    """Fill `model.parts` in Transformers' layout of fine-grained FP8, and return its config."""
    other_layout = 'Use layout="compressed-tensors"'
    if model.cache_scheme() is not None:
        cause = "the fine-grained layout has no place for it"
        raise refusal("kv_cache_scheme", cause, f"{other_layout}, or remove it from the config")
    schemes = find_schemes(model.weights, tiles_only=True)
    block = _first_block(schemes)
    for name, scheme in schemes.items():
        x = model.weights[name]
        if scheme != Scheme("fp8", "block", block):
            raise refusal(
                name,
                f"the fine-grained layout holds E4M3 in blocks of {block}, not {scheme.kind} in "
                f"{x.block_shape}",
                f'Quantize the original weight to "e4m3" with block_shape={block}, or use '
                'layout="compressed-tensors"',
            )
        input_scale = f"{_layer(name)}.input_scale"
        if input_scale in model.plain:
            cause = "in the fine-grained layout an engine measures the inputs"
            raise refusal(input_scale, cause, "Leave it out")
        parts = encode(name, x, scheme)
        model.parts[name] = {name: parts[""], f"{name}_scale_inv": parts["_scale"]}
        if serving.is_head(_layer(name)):
            cause = "vLLM and SGLang quantize no head in the fine-grained layout"
            model.objections.append(Objection(name, cause, f"{other_layout}, or leave it plain"))
        if any(n > size and n % size for n, size in zip(x.shape, block, strict=True)):
            cause = (
                f"its shape {x.shape} ends in partial blocks of {block}, which Transformers "
                "refuses or misreads without an FP8 GPU"
            )
            remedy = f"{other_layout}, or blocks that divide each weight"
            model.objections.append(Objection(name, cause, remedy))
    model.objections += serving.changed_by_fusing(model.weights, schemes, {}, model.matrices())
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": block,
        "modules_to_not_convert": model.unquantized_layers(),
    }


def _first_block(schemes: dict[str, Scheme]) -> tuple[int, int]:
    for scheme in schemes.values():
        if scheme.strategy == "block" and scheme.block:
            return scheme.block
    return USUAL_BLOCK


def _is_matrix(name: str, x: Writable) -> bool:
    return name.endswith(".weight") and len(x.shape) == 2


def _outer_scale_key(name: str) -> str:
    """The key of the metadata that holds the exact outer scale of an NVFP4 weight."""
    return f"{RECIPROCAL_KEY}{name}_global_scale"


def _layer(name: str) -> str:
    return name.removesuffix(".weight")


def _take_input_scale(model: Model, name: str, scheme: Scheme) -> dict[str, np.ndarray]:
    """The static scale of the layer's inputs, if any, which is removed from `model.plain`."""
    multiplier = f"{_layer(name)}.input_scale"
    divisor = f"{_layer(name)}.input_global_scale"
    zero = f"{_layer(name)}.input_zero_point"
    if zero in model.plain and on_host(model.plain.pop(zero)).any():
        cause = "only symmetric scales of inputs are written"
        raise refusal(zero, cause, "Leave out the layer's input scale too")
    given = [key for key in (multiplier, divisor) if key in model.plain]
    if not given:
        return {}
    key = given[-1]
    is_usable = scheme.kind == "nvfp4" or (key == multiplier and scheme.kind in ("fp8", "int8"))
    if len(given) > 1 or not is_usable:
        raise refusal(key, f"a layer in {scheme.kind} has no use for it", "Leave it out")
    scale = on_host(model.plain.pop(key)).astype(FLOAT32).ravel()
    if scale.size != 1 or not 0 < scale[0] < np.inf:
        raise refusal(key, f"it holds {scale}", "Give one finite and positive number")
    if scheme.kind == "nvfp4" and key == multiplier:
        return {divisor: 1 / scale}
    return {key: scale}


def _check_dynamic(name: str, x: ScaledArray, scheme: Scheme) -> None:
    if scheme.kind in ("int4", "nvfp4"):
        remedy = "Leave out activations="
        if scheme.kind == "nvfp4":
            remedy += f", or give {_layer(name)}.input_scale"
        raise refusal(name, f"a layer in {scheme.kind} has no dynamic form of its inputs", remedy)
    if scheme.strategy == "block" and scheme.block and x.shape[1] % scheme.block[1]:
        raise refusal(
            name,
            f"dynamic activations need its {x.shape[1]} inputs to be a multiple of "
            f"{scheme.block[1]}",
            "Leave out activations=, or quantize the original weight with block_shape=(1, -1)",
        )


def _activations(scheme: Scheme) -> dict[str, Any] | None:
    """How compressed-tensors describes the inputs of a layer whose weight has this scheme."""
    if scheme.inputs is None:
        return None
    if scheme.kind == "nvfp4":
        return scheme.arguments() | {"dynamic": "local", "scale_dtype": "torch.float8_e4m3fn"}
    if scheme.inputs == "static":
        return Scheme(scheme.kind, "tensor").arguments()
    if scheme.block is not None and scheme.kind != "int8":
        of_inputs = Scheme(scheme.kind, "group", scheme.block)
    else:
        of_inputs = Scheme(scheme.kind, "token")
    return of_inputs.arguments() | {"dynamic": True}


def _narrow_scales(model: Model) -> None:
    """Store the weights' scales in the model's 16 bits where that is exact.

    Others stay in float32.
    """
    half = half_dtype(model.config)
    if half is None:
        return
    for name, parts in model.parts.items():
        scale = on_host(parts[f"{name}_scale"])
        if scale.dtype != FLOAT32:
            continue
        with np.errstate(over="ignore"):
            narrow = scale.astype(half)
        # The smallest scale is that of a block of zeros, which means the same under float16's zero.
        if np.array_equal(np.maximum(narrow.astype(FLOAT32), SMALLEST_SCALE), scale):
            parts[f"{name}_scale"] = narrow
        else:
            cause = f"an engine would round its scales to {half}, the dtype in the config"
            remedy = (
                "Set that dtype to float32, or round the scales yourself with jsa.from_codes("
                f'x.data, x.scale.astype("{half}").astype("float32"), block_shape=x.block_shape)'
            )
            model.objections.append(Objection(name, cause, remedy))
