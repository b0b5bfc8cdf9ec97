"""The language model."""

import itertools
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_scalify import ScaledArray, internal
from jax_scalify.internal import FLOAT32
from jax_scalify.nn._cache import KVCache
from jax_scalify.nn._commands import about
from jax_scalify.nn._linear import Embedding, Linear
from jax_scalify.nn._llama.architecture import EMBEDDING, HEAD, NORM, Architecture, prefix
from jax_scalify.nn._llama.blocks import arrays_of, block_of, stacked, transposed
from jax_scalify.nn._llama.files import ModelFiles
from jax_scalify.nn._llama.weights import Tensor, Weights
from jax_scalify.nn._norm import RMSNorm
from jax_scalify.nn._scaled import takes_scaled
from jax_scalify.nn._transformer import TransformerBlock

Cache = tuple[KVCache, ...]


@internal.pickled_in("jax_scalify.nn")
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Llama:
    """A causal language model of the Llama family: Llama, SmolLM, Mistral, Qwen2 or Qwen3.

    Attributes:
        embedding: The vector of each token.
        stacks: The blocks. Each array of a stack has a first axis for its layers, which `lax.scan`
            runs over. There is one stack, unless the layers are quantized in different ways.
        norm: The normalisation after the last block.
        head: The projection to the logits, or None if the embedding serves as that too.
        max_length: The most positions that the model takes.

    Examples:
        >>> model = jsa.nn.Llama.load("HuggingFaceTB/SmolLM2-135M-Instruct")  # doctest: +SKIP
        >>> model(jnp.array([[1, 4093, 198]])).shape  # doctest: +SKIP
        (1, 3, 49152)
    """

    embedding: Embedding
    stacks: tuple[TransformerBlock, ...]
    norm: RMSNorm
    head: Linear | None
    max_length: int = field(kw_only=True, metadata={"static": True})

    @classmethod
    def load(cls, model: str | os.PathLike[str], *, narrow: bool = False) -> Self:
        """Read a model in Transformers' layout.

        Quantized weights stay as they are stored, in ScaledArrays. Whatever the storage, the model
        computes as one in float32.

        Args:
            model: Its folder, or its name on the Hugging Face hub, which needs the extra "hub".
            narrow: Whether 16-bit matrices stay in 16 bits too, as they do in a quantized model.
                Otherwise they become plain float32 arrays.

        Returns:
            The model.

        Raises:
            ValueError: If it is not found, is of another architecture, or is damaged.
        """
        with about(f"Cannot load {model}"):
            files = ModelFiles.find(os.fspath(model))
            architecture = Architecture.from_config(files.config())
            with files.weights(architecture) as weights:
                convert = in_16_bits if narrow or weights.quantized else in_float32
                return jax.device_put(on_host(architecture, weights, convert))

    def tensors(self) -> dict[str, jax.Array]:
        """List the weights as Transformers names and shapes them, which is what `export` takes.

        Returns:
            The arrays by name. Those that are ScaledArrays here are not rounded again.
        """
        found = {EMBEDDING: self.embedding.weight}
        layers = itertools.count()
        for stack in self.stacks:
            for index in range(_depth(stack)):
                start = prefix(next(layers))
                found |= {start + name: x[index].T for name, x in arrays_of(stack).items()}
        found[NORM] = self.norm.weight
        if self.head is not None:
            found[HEAD] = self.head.weight.T
        return found

    def init_cache(self, max_length: int, batch_shape: tuple[int, ...] = ()) -> Cache:
        """Make an empty cache, for decoding a few tokens at a time.

        `jsa.quantize(cache, "int8", block_shape=(1, -1))` keeps it in 8 bits.

        Args:
            max_length: How many positions the cache can hold.
            batch_shape: The leading axes of the tokens, `(*batch_shape, length)`.

        Returns:
            A `KVCache` for each stack, with a first axis for its layers.
        """
        self._check_length(max_length)

        def for_stack(stack: TransformerBlock) -> KVCache:
            one = stack.init_cache(max_length, batch_shape)
            return jax.tree.map(lambda x: jnp.zeros((_depth(stack), *x.shape), x.dtype), one)

        return tuple(map(for_stack, self.stacks))

    @takes_scaled
    def __call__(
        self, tokens: ArrayLike, *, cache: Cache | None = None, remat: bool = False
    ) -> Any:
        """Predict the token after each of some tokens.

        Args:
            tokens: Integers of shape `(..., length)`.
            cache: The positions before `tokens`.
            remat: Whether a backward pass computes each block again, and saves only its input.

        Returns:
            The logits, of shape `(..., length, vocabulary)`, or `(logits, new_cache)` if there is a
            cache.
        """
        if cache is None:
            return self.logits(self.features(tokens, remat=remat))
        features, cache = self.features(tokens, cache=cache, remat=remat)
        return self.logits(features), cache

    @takes_scaled
    def features(
        self, tokens: ArrayLike, *, cache: Cache | None = None, remat: bool = False
    ) -> Any:
        """Run the model up to its head, so that `logits` can be asked of a few positions only.

        Args:
            tokens: Integers of shape `(..., length)`.
            cache: The positions before `tokens`.
            remat: As for a call of the model.

        Returns:
            An array of shape `(..., length, width)`, and the new cache if there is one.
        """
        x = self.embedding(tokens)
        if x.ndim < 2:
            raise ValueError("Llama takes tokens of shape (..., length), and got a single number.")
        self._check_length(x.shape[-2])
        step = jax.checkpoint(_through_block, prevent_cse=False) if remat else _through_block
        caches = []
        for stack, own in zip(self.stacks, cache or [None] * len(self.stacks), strict=True):
            x, own = jax.lax.scan(step, x, (stack, own))
            caches.append(own)
        if cache is None:
            return self.norm(x)
        return self.norm(x), tuple(caches)

    @takes_scaled
    def logits(self, features: jax.Array) -> jax.Array:
        """Apply the head.

        Args:
            features: Shape `(..., width)`, as `features` gives them.

        Returns:
            An array of shape `(..., vocabulary)`.
        """
        if self.head is None:
            return jnp.einsum("...w,vw->...v", features, self.embedding.weight)
        return self.head(features)

    def _check_length(self, length: object) -> None:
        if isinstance(length, int) and length > self.max_length:
            raise ValueError(
                f"This model takes at most {self.max_length} positions, got {length}. Give it a "
                "shorter text."
            )


def _through_block(
    x: jax.Array, layer: tuple[TransformerBlock, KVCache | None]
) -> tuple[jax.Array, KVCache | None]:
    block, cache = layer
    if cache is None:
        return block(x), None
    return block(x, cache=cache)


def _depth(stack: TransformerBlock) -> int:
    return stack.mlp_norm.weight.shape[0]


def in_float32(x: Tensor) -> Tensor:
    if isinstance(x, ScaledArray):
        return np.asarray(jax.device_put(x).to_array(), np.float32)
    return x.astype(np.float32, copy=False)


def in_16_bits(x: Tensor) -> Tensor:
    """A stored matrix as it is, but seen as float32. Vectors are too small to matter."""
    if isinstance(x, ScaledArray):
        return x
    if x.ndim < 2 or x.dtype.itemsize != 2:
        return in_float32(x)
    return internal.assemble(x, np.ones((), np.float32), FLOAT32)  # type: ignore[arg-type]


def on_host(
    model: Architecture,
    weights: Weights,
    convert: Callable[[Tensor], Tensor],
    convert_in_blocks: Callable[[Tensor], Tensor] | None = None,
) -> Any:
    """A `Llama` whose arrays have not gone to a device yet. Each tensor passes `convert`."""
    convert_in_blocks = convert_in_blocks or convert
    names = list(model.block_shapes())

    def formats(layer: int) -> list[Hashable]:
        types = [jax.tree.flatten(weights.types[prefix(layer) + name]) for name in names]
        return [(structure, *(x.dtype for x in leaves)) for leaves, structure in types]

    stacks = []
    for _, run in itertools.groupby(range(model.layers), formats):
        layers = list(run)
        arrays = {}
        for name in names:
            tensors = (convert_in_blocks(weights[prefix(layer) + name]) for layer in layers)
            arrays[name] = stacked([transposed(x) for x in tensors])
        stacks.append(block_of(model, arrays))
    outside: dict[str, Any] = {name: convert(weights[name]) for name in (EMBEDDING, NORM)}
    head = None if model.tied else Linear(transposed(convert(weights[HEAD])))
    norm = RMSNorm(outside[NORM], epsilon=model.epsilon)
    embedding = Embedding(outside[EMBEDDING])
    return Llama(embedding, tuple(stacks), norm, head, max_length=model.context)
