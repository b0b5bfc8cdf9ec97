"""Running a model a token at a time."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

import jax_scalify as jsa
from jax_scalify.nn._llama.model import Cache, Llama

# Attention reads the whole cache, so that grows with the text. Each size is compiled anew.
_SMALLEST_CACHE = 256
_GROWTH = 4
_FORMATS = {"int8": "int8", "fp8": "e4m3"}


@functools.partial(jax.jit, donate_argnums=2)
@jsa.scalify
def _advance(model: Llama, tokens: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
    features, cache = model.features(tokens, cache=cache)
    return model.logits(features[-1]), cache


class Decoder:
    """A model and the cache of one text, which will have at most `longest` tokens."""

    def __init__(self, model: Llama, longest: int, cache_format: str = "float32") -> None:
        self._model = model
        self._longest = longest
        self._format = cache_format
        self._tokens: list[int] = []
        self._room = 0
        self._cache: Cache = ()

    def feed(self, tokens: Sequence[int]) -> np.ndarray:
        """Add tokens to the text. Returns the logits of the next one."""
        self._tokens += tokens
        if len(self._tokens) > self._room:
            self._start_anew()
            tokens = self._tokens
        logits, self._cache = _advance(self._model, np.array(tokens, np.int32), self._cache)
        return np.asarray(logits)

    def _start_anew(self) -> None:
        """Make a larger cache, and compile the step for one token so that no token waits for it."""
        room = _SMALLEST_CACHE
        while room < 2 * len(self._tokens):
            room *= _GROWTH
        self._room = min(room, self._longest)
        self._cache = ()
        jax.block_until_ready(_advance(self._model, np.zeros(1, np.int32), self._empty_cache()))
        self._cache = self._empty_cache()

    def _empty_cache(self) -> Cache:
        cache = self._model.init_cache(self._room)
        if self._format in _FORMATS:  # with a scale for each token and head
            return jsa.quantize(cache, _FORMATS[self._format], block_shape=(1, -1))
        return cache
