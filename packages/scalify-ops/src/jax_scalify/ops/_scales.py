"""The base rules, under the short names that the rule modules use."""

from jax_scalify.extend import scales

factor_scale, largest_scale = scales.factor_scale, scales.largest_scale
power_scale, sum_scale = scales.power_scale, scales.sum_scale
