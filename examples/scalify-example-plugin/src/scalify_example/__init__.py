"""An example of a Scalify plugin."""

from .layer import SquaredReluLayer
from .primitive import squared_relu

__all__ = ["SquaredReluLayer", "squared_relu"]
