"""Scale rules for JAX's primitives, and functions to steer and inspect scales."""

from jax_scalify import debug_callback
from jax_scalify.lax import get_data_scale, rebalance, set_scaling, stop_scaling

from . import families
from ._axis_scaler import AxisScaler
from ._casting import (
    cast_on_backward,
    cast_on_forward,
    reduce_precision_on_backward,
    reduce_precision_on_forward,
)
from ._check import Check, check
from ._custom_scale import custom_scale
from ._debugging import debug_callback_grad, debug_print, debug_print_grad
from ._fuse.transform import fuse
from ._monitor import monitor
from ._report import Report, report
from ._report.rows import Cause, Measurement, Row, Stored  # noqa: F401 (for pickles)
from ._rescaling import (
    dynamic_rescale_l1,
    dynamic_rescale_l1_grad,
    dynamic_rescale_l2,
    dynamic_rescale_l2_grad,
    dynamic_rescale_max,
    dynamic_rescale_max_grad,
)

__all__ = [
    "AxisScaler",
    "Check",
    "Report",
    "cast_on_backward",
    "cast_on_forward",
    "check",
    "custom_scale",
    "debug_callback",
    "debug_callback_grad",
    "debug_print",
    "debug_print_grad",
    "dynamic_rescale_l1",
    "dynamic_rescale_l1_grad",
    "dynamic_rescale_l2",
    "dynamic_rescale_l2_grad",
    "dynamic_rescale_max",
    "dynamic_rescale_max_grad",
    "families",
    "fuse",
    "get_data_scale",
    "monitor",
    "rebalance",
    "reduce_precision_on_backward",
    "reduce_precision_on_forward",
    "report",
    "set_scaling",
    "stop_scaling",
]
