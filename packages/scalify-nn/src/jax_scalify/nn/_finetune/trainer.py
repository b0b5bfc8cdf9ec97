"""The training step and the held-out loss, sharded over all local devices."""

import math
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding

import jax_scalify as jsa
from jax_scalify.nn._finetune.data import Batch, Data
from jax_scalify.nn._finetune.methods import Method, mean_loss
from jax_scalify.nn._llama.model import Llama
from jax_scalify.typing import PyTree

_AXIS = "devices"
_SMALLEST_SHARDED = 2**12  # entries


class Devices:
    """All local devices, which share out the rows of a batch and each large array, as in FSDP."""

    def __init__(self) -> None:
        self._mesh = jax.sharding.Mesh(np.array(jax.local_devices()), (_AXIS,))
        self.count = self._mesh.size

    def rows_for(self, examples: int) -> int:
        """The rows of a batch with so many examples, of which each device gets as many."""
        return math.ceil(examples / self.count) * self.count

    def put_batch(self, batch: Batch) -> Batch:
        return jax.device_put(batch, NamedSharding(self._mesh, jax.P(_AXIS)))

    def put(self, tree: PyTree) -> PyTree:
        return jax.device_put(tree, self.shardings(tree))

    def shardings(self, tree: PyTree) -> PyTree:
        return jax.tree.map(self._sharding, tree)

    def _sharding(self, x: Any) -> NamedSharding:
        """Along the longest of a matrix's two axes that the devices divide."""
        axes = [axis for axis in range(x.ndim)[-2:] if x.shape[axis] % self.count == 0]
        if x.ndim < 2 or x.size < _SMALLEST_SHARDED or not axes:
            return NamedSharding(self._mesh, jax.P())
        axis = max(axes, key=lambda axis: x.shape[axis])
        return NamedSharding(self._mesh, jax.P(*[None] * axis, _AXIS))


@jax.jit
@jsa.scalify
def _loss(model: Llama, batch: Batch) -> jax.Array:
    return mean_loss(model, batch)


def held_out_loss(model: Llama, data: Data, devices: Devices, rows: int) -> float:
    """The mean loss over the counted tokens of the held-out examples."""
    total = count = 0.0
    for batch in data.held_out_batches(rows):
        tokens = int(batch.is_counted[:, 1:].sum())
        total += tokens * float(_loss(model, devices.put_batch(batch)))
        count += tokens
    return total / count


class Trainer:
    """A state, and the ordinary FP32 step that `scalify` runs on it.

    Attributes:
        state: The trained arrays and the optimizer's own. It is None until it is set or started.
        types: Its types, with their shardings.
        numerics: Those of the last step, if it is monitored.
    """

    def __init__(
        self,
        method: Method,
        base: Llama,
        optimizer: optax.GradientTransformation,
        devices: Devices,
        is_monitored: bool = False,
    ) -> None:
        self._devices = devices
        self._base: Llama | None = devices.put(base)
        self._frozen = method.frozen(self._base)

        def start(base: Llama) -> PyTree:
            return method.start(base, optimizer)

        def step(state: PyTree, frozen: Llama | None, batch: Batch) -> tuple[PyTree, jax.Array]:
            trained, moments = state
            loss, grads = jax.value_and_grad(method.loss)(trained, frozen, batch)
            updates, moments = optimizer.update(grads, moments, trained)
            return (optax.apply_updates(trained, updates), moments), loss

        shapes = jax.eval_shape(start, self._base)
        shardings = devices.shardings(shapes)
        self.types = jax.tree.map(lambda x, own: x.update(sharding=own), shapes, shardings)
        self.state: PyTree = None
        self._start = jax.jit(start, out_shardings=shardings)

        def narrow_step(*args: PyTree) -> tuple[tuple[PyTree, jax.Array], dict[str, jax.Array]]:
            if is_monitored:
                return jsa.ops.monitor(jsa.scalify(step))(*args)
            return jsa.scalify(step)(*args), {}

        self._step = jax.jit(narrow_step, donate_argnums=0, out_shardings=((shardings, None), None))
        self.numerics: dict[str, jax.Array] = {}

    def begin(self, state: PyTree = None) -> None:
        """Take a saved state, or make the first. The base is then kept only if steps read it."""
        self.state = self._start(self._base) if state is None else state
        self._base = None

    def advance(self, batch: Batch) -> float:
        """Take a step, and give its loss."""
        batch = self._devices.put_batch(batch)
        (self.state, loss), self.numerics = self._step(self.state, self._frozen, batch)
        return float(loss)
