"""What the other Scalify packages use of core.

This module is not a public API: its names hold for one minor version.
"""

from . import _blocks as blocks
from . import _compat as compat
from . import _gauges as gauges
from . import _kinds as kinds
from . import _probes as probes
from . import _thresholds as thresholds
from ._array import assemble, is_filled, is_scaled, unscaled_array
from ._compat import enclosing_transforms
from ._config import current_config, inside_scalify, rounding_as_gpu, unrounded
from ._dtypes import (
    BFLOAT16,
    FLOAT32,
    LARGEST_SCALE,
    SMALLEST_SCALE,
    is_float,
    is_narrow,
    result_storage,
    storage_dtype,
    times,
    widen,
)
from ._interpreter import scales
from ._interpreter.activations import activation, exact, is_activation
from ._interpreter.borders import barrier
from ._interpreter.lazy import Lazy, derive
from ._interpreter.plugin_rules import adopt, near_unit
from ._interpreter.probing import is_inexact, is_numeric
from ._interpreter.value import wide
from ._jaxpr import control, dataflow
from ._jaxpr.control import scan_parts
from ._jaxpr.identities import known_zeros
from ._jaxpr.rewriter import Rewriter
from ._jaxpr.sources import callers_of
from ._jaxpr.tracing import Traced, trace
from ._jaxpr.walk import Site, current_site, last_readers, name_in_jax, reaches, rebind, walk
from ._jaxpr.widener import Widener, round_mantissa
from ._keywords import jax_scalify_keywords
from ._memory import trim_heap
from ._paths import path_matches
from ._pickles import open_released_pickles, pickled_in
from ._pow2 import pow2_reciprocal, pow2_round
from ._probes import label_scope, note_result, note_rounding, observing, unobserved
from ._rules.scaling import at_scale
from ._storage import cache_writes, rounding, shards
from ._storage.bfloat16 import as_on_gpu, in_16_bits, to_bfloat16
from ._storage.construct import holding_exactly
from ._storage.dither import mix, positions
from ._storage.layers import Layer
from ._storage.narrowing import (
    ceiling,
    decode,
    fills_range,
    fit,
    float_scale,
    move_scale,
    narrowed,
    nearest_data,
    scale_factors,
    scale_for,
    unscaled_data,
)
from ._storage.peak import peak, peak_along
from ._storage.platforms import by_device, on_one_cpu, tuned
from ._storage.primitives import annotation, scalar_query, scaled_like, unscaled
from ._transforms.leafwise import leafwise
from ._transforms.modules import keeping_updates

__all__ = [
    "BFLOAT16",
    "FLOAT32",
    "LARGEST_SCALE",
    "SMALLEST_SCALE",
    "Layer",
    "Lazy",
    "Rewriter",
    "Site",
    "Traced",
    "Widener",
    "activation",
    "adopt",
    "annotation",
    "as_on_gpu",
    "assemble",
    "at_scale",
    "barrier",
    "blocks",
    "by_device",
    "cache_writes",
    "callers_of",
    "ceiling",
    "compat",
    "control",
    "current_config",
    "current_site",
    "dataflow",
    "decode",
    "derive",
    "enclosing_transforms",
    "exact",
    "fills_range",
    "fit",
    "float_scale",
    "gauges",
    "holding_exactly",
    "in_16_bits",
    "inside_scalify",
    "is_activation",
    "is_filled",
    "is_float",
    "is_inexact",
    "is_narrow",
    "is_numeric",
    "is_scaled",
    "jax_scalify_keywords",
    "keeping_updates",
    "kinds",
    "known_zeros",
    "label_scope",
    "last_readers",
    "leafwise",
    "mix",
    "move_scale",
    "name_in_jax",
    "narrowed",
    "near_unit",
    "nearest_data",
    "note_result",
    "note_rounding",
    "observing",
    "on_one_cpu",
    "open_released_pickles",
    "path_matches",
    "peak",
    "peak_along",
    "pickled_in",
    "positions",
    "pow2_reciprocal",
    "pow2_round",
    "probes",
    "reaches",
    "rebind",
    "result_storage",
    "round_mantissa",
    "rounding",
    "rounding_as_gpu",
    "scalar_query",
    "scale_factors",
    "scale_for",
    "scaled_like",
    "scales",
    "scan_parts",
    "shards",
    "storage_dtype",
    "thresholds",
    "times",
    "to_bfloat16",
    "trace",
    "trim_heap",
    "tuned",
    "unobserved",
    "unrounded",
    "unscaled",
    "unscaled_array",
    "unscaled_data",
    "walk",
    "wide",
    "widen",
]
