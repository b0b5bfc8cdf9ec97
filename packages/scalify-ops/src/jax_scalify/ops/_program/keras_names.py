"""The names of a Keras model's weights, which its stateless functions take as bare lists.

Keras is used only if the caller has imported it.
"""

import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import jax

from jax_scalify.typing import Function, PyTree

# How many functions, each called by the one before, are searched for a model.
_DEEPEST_CALL = 3


def keras_names(fun: Function, arguments: PyTree) -> dict[int, str]:
    """The variable's path for each array that stands for one in a call, by the array's `id`.

    The models are those that `fun` refers to or is given. A list of arrays stands for the variables
    that have their shapes. One that fits several models gets no names.
    """
    keras = sys.modules.get("keras")
    if keras is None:
        return {}
    parts = jax.tree.leaves(arguments, is_leaf=_is_list_of_arrays)
    found = (x for part in (fun, *parts) for x in _referred_to(part, _DEEPEST_CALL))
    models = {id(x): x for x in found if isinstance(x, keras.Layer)}
    if not models:
        return {}

    names = {}
    by_shapes: dict[tuple, set[tuple[str, ...]]] = defaultdict(set)
    for model in models.values():
        # A variable in a call that is not stateless gives the array that it holds.
        names.update({id(vars(x).get("_value")): x.path for x in model.variables})
        for variables in (model.trainable_variables, model.non_trainable_variables, model.weights):
            by_shapes[_shapes(variables)].add(tuple(x.path for x in variables))
    for arrays in filter(_is_list_of_arrays, parts):
        fitting = by_shapes.get(_shapes(arrays), set())
        if len(fitting) == 1:
            names.update(zip(map(id, arrays), *fitting, strict=True))
    return names


def _is_list_of_arrays(x: object) -> bool:
    return isinstance(x, list | tuple) and all(map(_has_shape, x))


def _has_shape(x: object) -> bool:
    return isinstance(getattr(x, "shape", None), tuple)


def _shapes(arrays: Any) -> tuple:
    return tuple(tuple(x.shape) for x in arrays)


def _referred_to(x: object, depth: int) -> Iterator[object]:
    """`x`, and what it is bound to, closes over or names if it is a function."""
    yield x
    if not depth or not callable(x):
        return
    function = inspect.unwrap(x)
    inner: list[object] = []
    if isinstance(function, functools.partial):
        inner += [function.func, *function.args, *function.keywords.values()]
    elif inspect.isfunction(function):
        inner += [function.__globals__.get(name) for name in function.__code__.co_names]
        inner += [cell.cell_contents for cell in function.__closure__ or () if _is_filled(cell)]
    inner += [each.__self__ for each in (x, function) if inspect.ismethod(each)]
    for each in inner:
        yield from _referred_to(each, depth - 1)


def _is_filled(cell: Any) -> bool:
    """Whether the variable of a closure has been assigned yet."""
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True
