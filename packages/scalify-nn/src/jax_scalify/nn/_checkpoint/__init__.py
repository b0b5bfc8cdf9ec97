"""Checkpoints in the safetensors format. See docs/checkpoints.md."""

from jax_scalify.nn._checkpoint.api import load, save

__all__ = ["load", "save"]
