"""Attention by cuDNN, through `jax.nn.dot_product_attention`."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_scalify import internal
from jax_scalify.internal import BFLOAT16, FLOAT32
from jax_scalify.typing import Function, Operand

from .blocks import Blocks
from .definition import Arrays, Attention, Saved, underflow, with_moved
from .plan import Kind, Plan, plan_for

FORWARD = "dot_product_attention_fwd_wrapper"
BACKWARD = "dot_product_attention_bwd_wrapper"

_AMPERE = 8.0
_HOPPER = 9.0
_DEEPEST = 128  # Every GPU from Ampere on takes such heads in both passes. Hopper takes twice that.
_DEPTH_MULTIPLE = 8
_MOST_BATCHES = 65535  # the length of an axis of a CUDA grid
# JAX masks with this too, because cuDNN goes wrong on a difference of two lower numbers.
_MASKED = -(2.0**41)
# Beside a larger bias, float32 rounds the scores themselves more than bfloat16 does.
_LARGEST_BIAS = 2.0**16
_LARGEST_UNSHIFTED = 30.0


@functools.cache
def is_installed() -> bool:
    """Whether JAX finds cuDNN's library. That takes no GPU."""
    x = jax.ShapeDtypeStruct((1, 2, 1, _DEPTH_MULTIPLE), BFLOAT16)
    attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    try:
        jax.eval_shape(attend, x, x, x)
    except RuntimeError:
        return False
    return True


def cudnn_for(
    attention: Attention, arrays: Arrays, capability: float, blocks: Blocks
) -> "Cudnn | None":
    """cuDNN's form, if it applies on a GPU of that compute capability. 0 stands for any."""
    plan = plan_for(attention, arrays.lengths)
    if isinstance(plan, str) or not is_installed() or 0 < capability < _AMPERE:
        return None
    dtype = arrays.q.dtype
    # The mask that float16 can hold is one that a large score outweighs.
    suits_dtype = dtype == BFLOAT16 or (dtype == np.float16 and plan.kind is Kind.FLAGS)
    if not suits_dtype or arrays.v.dtype != dtype:
        return None
    form = Cudnn(attention, arrays, plan, blocks)
    deepest = 2 * _DEEPEST if capability == _HOPPER else _DEEPEST
    if form.depth > deepest or math.prod(arrays.q.shape[:-4]) > _MOST_BATCHES:
        return None
    if attention.moving and plan.kind is not Kind.BIAS:
        return None
    return form if form.is_accepted() else None


def call_cudnn(
    q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array | None, plan: Plan
) -> jax.Array:
    return jax.nn.dot_product_attention(
        q,
        k,
        v,
        bias,
        scale=plan.scale,
        is_causal=plan.is_causal,
        local_window_size=plan.window,
        implementation="cudnn",
    )


class _Bias(NamedTuple):
    """A formula's masks and biases, as cuDNN gets them.

    Attributes:
        array: The bias, with each row's largest entry at 0, so that bfloat16 keeps what counts.
        shift: What was taken off each row.
        is_blind: For a `Kind.MASK`, whether each row is masked whole.
        is_sound: For a `Kind.BIAS`, whether cuDNN computes what the formula says.
    """

    array: jax.Array | None = None
    shift: jax.Array | float = 0.0
    is_blind: jax.Array | None = None
    is_sound: jax.Array | None = None


class Cudnn:
    """The forward and the backward pass of one attention. `blocks` takes what cuDNN cannot."""

    def __init__(self, attention: Attention, arrays: Arrays, plan: Plan, blocks: Blocks) -> None:
        self._attention = attention
        self._arrays = arrays
        self._plan = plan
        self._blocks = blocks
        widest = max(arrays.q.shape[-1], arrays.v.shape[-1])
        self.depth = math.ceil(widest / _DEPTH_MULTIPLE) * _DEPTH_MULTIPLE
        # Training needs even lengths. Under a causal mask, no row sees one more key at the end.
        rows, columns = arrays.lengths
        self._padding = rows % 2 if plan.is_causal and rows == columns else 0

    def is_accepted(self) -> bool:
        """Whether JAX's own checks let both passes through, which must take the same form."""

        def train(arrays: Arrays) -> Arrays:
            form = Cudnn(self._attention, arrays, self._plan, self._blocks)
            bias = form._bias()
            saved = form._forward(bias)
            return form._backward(bias, saved, saved.result)

        try:
            jax.eval_shape(train, self._arrays)
        except NotImplementedError:
            return False
        return True

    def forward(self) -> Saved:
        bias = self._bias()
        if bias.is_sound is None:
            return self._forward(bias)
        return lax.cond(bias.is_sound, lambda: self._forward(bias), self._blocks.forward)

    def backward(self, saved: Saved, cotangent: jax.Array) -> Arrays:
        bias = self._bias()
        if bias.is_sound is None:
            return self._backward(bias, saved, cotangent)
        return lax.cond(
            bias.is_sound,
            lambda: self._backward(bias, saved, cotangent),
            lambda: self._blocks.backward(saved, cotangent),
        )

    def _bias(self) -> _Bias:
        plan, arrays = self._plan, self._arrays
        if plan.kind is Kind.FLAGS:
            return _Bias()
        visible = self._spread(arrays.whole().evaluate(plan.visible))
        if plan.kind is Kind.MASK:
            is_blind = ~visible.any(axis=-1, keepdims=True)
            array = jnp.where(visible | is_blind, 0, _MASKED).astype(BFLOAT16)
            return _Bias(array, is_blind=is_blind)

        offsets = self._offsets(arrays.extras)
        shift = jnp.where(visible, offsets, -np.inf).max(axis=-1, keepdims=True)
        hidden = jnp.where(visible, -np.inf, offsets).max(axis=-1, keepdims=True)
        array = jnp.where(visible, jnp.maximum(offsets - shift, _MASKED), _MASKED)
        reach = plan.scale * arrays.reach()
        largest = _LARGEST_BIAS if self._attention.is_shifted else _LARGEST_UNSHIFTED
        hides = hidden - shift + 2 * reach < underflow(FLOAT32)
        is_sound = jnp.all(hides & (jnp.abs(shift) < largest)) & (reach < -_MASKED / 4)
        return _Bias(array.astype(BFLOAT16), shift, is_sound=is_sound)

    def _offsets(self, extras: Sequence[jax.Array]) -> jax.Array:
        """The scores, had every product of a query and a key been 0."""
        tile = self._arrays._replace(extras=tuple(extras)).whole()
        offsets = tile.evaluate(self._attention.scores, jnp.zeros((), FLOAT32))
        return self._spread(offsets).astype(FLOAT32)

    def _spread(self, x: jax.Array) -> jax.Array:
        """`x` with the axes of the scores, and with every row and column."""
        x = lax.broadcast_to_rank(x, self._arrays.q.ndim)
        return jnp.broadcast_to(x, (*x.shape[:-2], *self._arrays.lengths))

    def _forward(self, bias: _Bias) -> Saved:
        q, _, v, _ = self._arrays
        found = _Passes()
        found.call(lambda *args: jax.vjp(self._attend, *args)[0], self._operands(bias))
        result, log_sum = found.forward_results
        result = self._from_cudnn(result, (*q.shape[:-1], v.shape[-1]))
        log_sum = log_sum[..., : q.shape[-2]].reshape(*q.shape[:-1], 1)
        shift = jnp.broadcast_to(jnp.asarray(bias.shift, FLOAT32), log_sum.shape)
        if bias.is_blind is not None:
            result = jnp.where(bias.is_blind, self._for_blind_rows(v), result)
            shift = jnp.where(bias.is_blind, self._plan.filling, shift)
            log_sum = jnp.where(bias.is_blind, math.log(v.shape[-2]), log_sum)
        return Saved(result.astype(self._attention.dtype), shift, log_sum)

    def _for_blind_rows(self, v: jax.Array) -> jax.Array:
        """What the plain program gives a row that is masked whole."""
        mean = v.mean(axis=-2, keepdims=True, dtype=FLOAT32).astype(v.dtype)[..., None, :, :]
        if self._plan.zeroes_masked:
            return jnp.zeros_like(mean)
        if self._plan.filling == -math.inf:
            return mean * np.nan
        return mean

    def _backward(self, bias: _Bias, saved: Saved, cotangent: jax.Array) -> Arrays:
        q, k, v, _ = self._arrays
        result, given = saved.result, cotangent
        log_sum = (saved.shift - bias.shift) + saved.log_sum
        if bias.is_blind is not None:
            # Such a row then has a softmax of zeros, and gives cuDNN no gradient.
            result, given = (jnp.where(bias.is_blind, 0, x) for x in (result, given))
            log_sum = jnp.where(bias.is_blind, -_MASKED, log_sum)
        log_sum = log_sum.reshape(-1, math.prod(q.shape[-4:-2]), q.shape[-2])
        log_sum = jnp.pad(log_sum, [(0, 0), (0, 0), (0, self._padding)])

        def pull_back(given: jax.Array, *operands: jax.Array) -> tuple[jax.Array, ...]:
            return jax.vjp(self._attend, *operands)[1](given)

        passes = _Passes([self._to_cudnn(result), log_sum], bool(self._attention.moving))
        of_q, of_k, of_v, *of_bias = passes.call(
            pull_back, [self._to_cudnn(given), *self._operands(bias)]
        )
        of_q = self._from_cudnn(of_q, q.shape)
        of_k = self._from_cudnn(of_k, k[..., None, :, :].shape).reshape(k.shape)
        of_v = self._from_cudnn(of_v, v[..., None, :, :].shape).reshape(v.shape)
        if bias.is_blind is not None:
            of_blind = jnp.where(bias.is_blind, cotangent, 0).astype(FLOAT32)
            of_v += self._through_blind_rows(of_blind, bias.is_blind).astype(v.dtype)
        return Arrays(of_q, of_k, of_v, self._of_extras(bias, of_bias))

    def _through_blind_rows(self, cotangent: jax.Array, is_blind: jax.Array) -> jax.Array:
        """The gradient of the values from the rows that are masked whole."""
        if self._plan.zeroes_masked:
            return jnp.zeros((), FLOAT32)
        if self._plan.filling == -math.inf:
            cotangent = jnp.where(is_blind, np.nan, cotangent)
        return cotangent.sum(axis=(-3, -2))[..., None, :] / self._arrays.lengths[1]

    def _of_extras(self, bias: _Bias, of_bias: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        moving, extras = self._attention.moving, self._arrays.extras
        if not moving or bias.array is None:
            return ()
        shape = bias.array.shape

        def as_bias(*moved: jax.Array) -> jax.Array:
            offsets = self._offsets(with_moved(extras, moved, moving))
            return self._bias_for_cudnn(jnp.broadcast_to(offsets, shape))

        _, pull_back = jax.vjp(as_bias, *(extras[i] for i in moving))
        return pull_back(of_bias[0].astype(FLOAT32))

    def _attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array | None = None
    ) -> jax.Array:
        return call_cudnn(q, k, v, bias, self._plan)

    def _operands(self, bias: _Bias) -> list[jax.Array]:
        q, k, v, _ = self._arrays
        operands = [self._to_cudnn(x) for x in (q, k[..., None, :, :], v[..., None, :, :])]
        if bias.array is not None:
            operands.append(self._bias_for_cudnn(bias.array))
        return operands

    def _to_cudnn(self, x: jax.Array) -> jax.Array:
        """From `(*batch, heads, group, length, depth)` to `(batch, length, heads, depth)`."""
        *_, heads, group, length, depth = x.shape
        x = x.astype(self._arrays.q.dtype).reshape(-1, heads * group, length, depth).swapaxes(1, 2)
        return jnp.pad(x, [(0, 0), (0, self._padding), (0, 0), (0, self.depth - depth)])

    def _from_cudnn(self, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return x[:, : shape[-2], :, : shape[-1]].swapaxes(1, 2).reshape(shape)

    def _bias_for_cudnn(self, bias: jax.Array) -> jax.Array:
        """A bias with one axis for the batch and one for the heads, each whole or of length 1."""
        batch, heads = bias.shape[:-4], bias.shape[-4:-2]
        if math.prod(batch) > 1:
            batch = self._arrays.q.shape[:-4]
        if math.prod(heads) > 1:
            heads = self._arrays.q.shape[-4:-2]
        lengths = self._arrays.lengths
        bias = jnp.broadcast_to(bias, (*batch, *heads, *lengths))
        bias = bias.reshape(math.prod(batch), math.prod(heads), *lengths)
        return jnp.pad(bias, [(0, 0), (0, 0), (0, self._padding), (0, self._padding)])


class _Passes(internal.Rewriter):
    """Runs JAX's two calls of cuDNN apart from each other.

    JAX hands out the softmax's statistics only in 16 bits, and has no function that takes them
    back. Its backward pass alone would thus run the forward one again.

    Args:
        forward_results: What to take in place of the forward call. Without them, they are noted.
        needs_bias_gradient: JAX asks cuDNN for that whenever there is a bias.
    """

    def __init__(
        self, forward_results: Sequence[jax.Array] = (), needs_bias_gradient: bool = False
    ) -> None:
        self.forward_results = list(forward_results)
        self._needs_bias_gradient = needs_bias_gradient

    def call(self, fun: Function, args: Sequence[jax.Array]) -> list[Operand]:
        return self.run(jax.make_jaxpr(fun)(*args), args)

    def apply(self, eqn: JaxprEqn, operands: list[Operand]) -> list[jax.Array]:
        if eqn.primitive.name not in (FORWARD, BACKWARD):
            return super().apply(eqn, operands)
        has_bias, _ = eqn.params["variadic_args"]
        options = has_bias, has_bias and self._needs_bias_gradient
        if eqn.primitive.name == BACKWARD:
            results = internal.rebind(eqn, operands, variadic_args=options)
            left_out = internal.compat.avals(eqn.outvars[len(results) :])
            return [*results, *(jnp.zeros(aval.shape, aval.dtype) for aval in left_out)]
        if not self.forward_results:
            self.forward_results = internal.rebind(eqn, operands, variadic_args=options)
        return self.forward_results
