"""Switches that choose, while a compiled program runs, which of its products are narrow.

`check` tries many choices with them, and compiles the step once.
"""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np


class Product(NamedTuple):
    """What a recipe's `exclude` knows a product by: a path, or without one its source line."""

    path: str
    source: str


class Switches:
    """A switch for each product that `autocast` converts while `switchboard` holds this object.

    Attributes:
        products: Those that have been traced, in their order.
        wide: Those that are to run as they were written.
    """

    def __init__(self) -> None:
        self.products: list[Product] = []
        self.wide: frozenset[Product] = frozenset()

    def is_narrow(self, path: str, source: str) -> jax.Array:
        """The position of a product's switch at the time when the program runs."""
        product = Product(path, "" if path else source)
        if product not in self.products:
            self.products.append(product)
        return jax.pure_callback(partial(self._read, product), jax.ShapeDtypeStruct((), bool))

    def _read(self, product: Product) -> np.ndarray:
        return np.array(product not in self.wide)


# Part of jit's cache key.
switchboard = jax.make_user_context(None)
