"""`scalify_keras`: a Keras model whose `fit`, `evaluate` and `predict` run under Scalify.

Keras is the caller's, and is never imported here. Its JAX trainer takes the variables' values out
for each epoch, hands them to a pure step, and assigns the results. So the variables are made to
hold ScaledArrays, which only that step gets to see.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jax_scalify as jsa
from jax_scalify import ScaledArray, internal
from jax_scalify.typing import AnyArray, Function, PyTree

Model = TypeVar("Model")

_STEPS = "train_step", "test_step", "predict_step"
_PASSES = "compute_loss_and_updates", "stateless_call"
# The flags of the trainer's `_get_jax_state`, in the order of its result.
_GROUPS = "trainable", "non_trainable", "optimizer", "metrics"


def scalify_keras(
    model: Model,
    dtype: DTypeLike = "float16",
    recipe: jsa.fp8.Recipe | str | None = "token",
    *,
    exclude: str | Sequence[str] = (),
) -> Model:
    """Make a Keras 3 model on JAX train and predict under Scalify.

    Its trainable weights and its optimizer's moments are then stored narrow, during `fit` and after
    it, each as `variable.stored`. Whatever else reads them, such as `get_weights`, `save` or a
    callback, gets their values in float32. Call it before or after `compile`, and again on a model
    that has been loaded.

    Args:
        model: The model, which is changed in place.
        dtype: The storage, "float16" or "bfloat16".
        recipe: That of `jsa.fp8.autocast` for the model's layers, or None to keep them in 16 bits.
        exclude: Variables to leave in float32, as runs of names in their `path`, such as
            "embedding" or "dense_*/bias".

    Returns:
        The model.

    Raises:
        TypeError: If `model` is no Keras model.
        ValueError: If Keras does not run on JAX, or if the recipe needs a history.

    Examples:
        >>> import keras  # with KERAS_BACKEND=jax
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        >>> jsa.nn.scalify_keras(model).compile("adam", "mse")
        >>> model.layers[0].kernel.stored.data.dtype
        dtype('float16')
    """
    _check_model(model)
    storage = internal.storage_dtype(dtype)
    if storage.itemsize != 2:
        raise ValueError(
            f"Weights that train need 16 bits, got {storage}. Use float16 or bfloat16."
        )
    if isinstance(recipe, str):
        recipe = jsa.fp8.Recipe.named(recipe)
    if recipe is not None and not isinstance(recipe, jsa.fp8.Recipe):
        raise TypeError(
            f"recipe must be a jsa.fp8.Recipe, the name of one, or None, got {recipe!r}."
        )
    if recipe is not None and recipe.scaling == "delayed":
        raise ValueError("Keras has no place for the history of delayed scaling. Use 'token'.")
    patterns = (exclude,) if isinstance(exclude, str) else tuple(exclude)
    if not all(isinstance(pattern, str) and pattern.strip("/.") for pattern in patterns):
        raise TypeError(f"exclude takes paths of variables, such as 'dense/bias', got {exclude!r}.")
    _Wrapper(model, storage, recipe, patterns).install()
    return model


def _check_model(model: Any) -> None:
    keras = sys.modules.get("keras")
    if keras is None or not isinstance(model, keras.Model):
        raise TypeError(f"scalify_keras takes a keras.Model, got a {type(model).__name__}.")
    if keras.backend.backend() != "jax":
        raise ValueError(
            f"Keras runs on {keras.backend.backend()}. Set KERAS_BACKEND=jax before you import it."
        )
    if keras.config.is_nnx_enabled():
        raise ValueError(
            "With NNX enabled, a Keras model is an NNX module. Wrap its step in jsa.scalify, or "
            "unset KERAS_NNX_ENABLED."
        )


class _Narrow:
    """What is mixed into the class of a variable that is stored narrow.

    Keras reads and writes a variable's array as `_value`.
    """

    stored: AnyArray | None
    storage: np.dtype | None

    @property
    def _value(self) -> jax.Array | None:
        # Keras may read this while it traces, as for a variable that it leaves out of the state.
        if isinstance(self.stored, ScaledArray):
            return self.stored.to_array()
        return self.stored

    @_value.setter
    def _value(self, values: jax.Array | None) -> None:
        if values is None or self.storage is None:
            self.stored = values
        else:
            self.stored = _quantize(values, self.storage)

    def assign(self, value: Any) -> Any:
        if not isinstance(value, ScaledArray) or internal.inside_scalify():
            return super().assign(value)  # type: ignore[misc]
        if not _is_stored(value):
            # The step found that its values may not fit the storage, so they stay in float32.
            self.storage = None
            value = value.to_array()
        self.stored = value
        return value


_quantize = jax.jit(jsa.quantize, static_argnums=1)


@functools.cache
def _narrow_class(base: type) -> type:
    return type(base.__name__, (_Narrow, base), {})


def _is_stored(x: AnyArray) -> bool:
    """Whether `x` has data and a scale. Any other result of a step is one leaf of true values."""
    return len(jax.tree.leaves(x)) > 1


def _held(variable: Any) -> AnyArray:
    if isinstance(variable, _Narrow) and variable.stored is not None:
        return variable.stored
    return variable.value


class _Wrapper:
    """The methods that take the place of a model's own."""

    def __init__(
        self, model: Any, storage: np.dtype, recipe: jsa.fp8.Recipe | None, exclude: Sequence[str]
    ) -> None:
        self._model = model
        self._storage = storage
        self._recipe = recipe
        self._exclude = exclude
        self._is_converting = False

    def install(self) -> None:
        model = self._model
        methods: dict[str, Function] = {name: self._step(self._own(name)) for name in _STEPS}
        methods |= {name: self._pass(self._own(name)) for name in _PASSES}
        methods["_get_jax_state"] = self._state
        methods["_get_state_sharding_spec"] = self._shardings
        for name, method in methods.items():
            setattr(model, name, method)
        model.train_function = model.test_function = model.predict_function = None
        self._adopt_all(anew=True)

    def _own(self, name: str) -> Function:
        """A method as the model's class has it, so that a second call replaces the first."""
        return getattr(type(self._model), name).__get__(self._model)

    def _variables(self, *groups: str) -> Iterable[Any]:
        for group in groups:
            if group == "optimizer":
                yield from getattr(getattr(self._model, "optimizer", None), "variables", ())
            else:
                yield from getattr(self._model, f"{group}_variables")

    def _adopt_all(self, anew: bool = False) -> None:
        for variable in self._variables("trainable"):
            self._adopt(variable, anew)
        adopted = [self._adopt(variable, anew) for variable in self._variables("optimizer")]
        if any(adopted):
            self._widen_what_is_no_state()

    def _widen_what_is_no_state(self) -> None:
        """Put back into float32 what the optimizer computes anew, as Adafactor does its estimate.

        A step would do that by itself, but a loop over steps needs the types to stay as they are.
        """
        optimizer = self._model.optimizer
        weights = [_held(x) for x in self._variables("trainable")]
        if not optimizer.built or len(weights) != len(optimizer._trainable_variables):
            return

        def update(weights: list[jax.Array], moments: list[jax.Array]) -> PyTree:
            grads = jax.grad(lambda weights: sum(jnp.sum(w) for w in weights) ** 2)(weights)
            return optimizer.stateless_apply(moments, grads, weights)

        held = [_held(x) for x in optimizer.variables]
        _, moments = jax.eval_shape(jsa.scalify(update), weights, held)
        for variable, new in zip(optimizer.variables, moments, strict=True):
            if isinstance(variable, _Narrow) and not _is_stored(new):
                variable.storage = None
                variable._value = variable._value

    def _adopt(self, variable: Any, anew: bool) -> bool:
        """Have a variable stored narrow, if it is a float32 array that is not excluded.

        Returns:
            Whether that changed anything.
        """
        if isinstance(variable, _Narrow) and not anew:
            return False
        is_excluded = any(internal.path_matches(each, variable.path) for each in self._exclude)
        is_array = variable.dtype == "float32" and np.prod(variable.shape) > 1
        if not isinstance(variable, _Narrow) and (is_excluded or not is_array):
            return False
        values = variable.value
        vars(variable).pop("_value", None)
        if not isinstance(variable, _Narrow):
            variable.__class__ = _narrow_class(variable.__class__)
        variable.storage = None if is_excluded else self._storage
        variable._value = values
        return True

    def _state(self, purge_model_variables: bool = False, **wanted: bool) -> tuple[list, ...]:
        """The arrays for a step. A model and its optimizer may have been built since the last."""
        groups = [group for group in _GROUPS if wanted.get(f"{group}_variables")]
        self._adopt_all()
        state = tuple([_held(x) for x in self._variables(group)] for group in groups)
        if purge_model_variables:
            self._model._purge_model_variables(**wanted)
        return state

    def _shardings(self) -> tuple[list, ...]:
        """Where a distributed step is to leave each array, with its scale on every device."""
        self._adopt_all()
        held = tuple([_held(x) for x in self._variables(group)] for group in _GROUPS)
        return jax.tree.map(lambda x: x.sharding, held)

    def _step(self, step: Function) -> Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]:
        scalified = jsa.scalify(step)

        @functools.wraps(step)
        def narrow_step(state: PyTree, data: PyTree) -> tuple[PyTree, PyTree]:
            outputs, new_state = scalified(state, data)
            if step.__name__ == "predict_step":  # which gives back the non-trainable group alone
                state = state[1]
            pairs = zip(jsa.tree.leaves(new_state), jsa.tree.leaves(state), strict=True)
            leaves = [_as_before(new, old) for new, old in pairs]
            return jsa.asarray(outputs), jsa.tree.structure(new_state).unflatten(leaves)

        return narrow_step

    def _pass(self, forward: Function) -> Function:
        """`forward` under `autocast`, inside a step. The outermost call sees most of the model."""

        @functools.wraps(forward)
        def converted(*args: PyTree, **kwargs: PyTree) -> PyTree:
            if self._recipe is None or self._is_converting or not internal.inside_scalify():
                return forward(*args, **kwargs)
            self._is_converting = True
            try:
                return jsa.fp8.autocast(forward, self._recipe)(*args, **kwargs)
            finally:
                self._is_converting = False

        return converted


def _as_before(new: AnyArray, old: AnyArray) -> AnyArray:
    """A variable that was plain stays so."""
    if isinstance(new, ScaledArray) and not isinstance(old, ScaledArray):
        return jnp.asarray(new.to_array(), old.dtype)
    return new
