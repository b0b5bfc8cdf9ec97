"""`custom_scale`: a scale rule for a whole function."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import jet
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

import jax_scalify as jsa
from jax_scalify.extend import Op, Rule, adopt, inside_scalify, near_unit

_custom_scale_p = Primitive("custom_scale")
_custom_scale_p.multiple_results = True


class custom_scale:
    """Give a function its own scale rule, as `jax.custom_jvp` gives it its own derivative.

    Under `scalify` the rule runs in the function's place. It gets the same arguments, with each
    scaled one as a ScaledArray of float32 data, and returns ScaledArrays or plain arrays of the
    function's shapes. Derivatives are those of the function, and so is a call on plain arrays.

    Example:
      >>> @custom_scale
      ... def cube(x):
      ...     return x**3
      >>> @cube.defscale
      ... def _(x):
      ...     return jsa.ScaledArray(x.data**3, x.scale**3)
    """

    def __init__(self, fun: Callable[..., Any]) -> None:
        functools.update_wrapper(self, fun)
        self._fun = fun
        self._rule: Callable[..., Any] | None = None

    def defscale(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Set the rule. Returns it, so that this works as a decorator."""
        self._rule = rule
        return rule

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = jsa.tree.flatten((args, kwargs))
        if any(isinstance(x, jsa.ScaledArray) for x in leaves):
            return jsa.scalify(self)(*args, **kwargs)
        if not inside_scalify():
            return self._fun(*args, **kwargs)
        name = getattr(self, "__name__", repr(self._fun))
        if (rule := self._rule) is None:
            raise ValueError(f"{name} is a custom_scale function without a rule. Give it one with @{name}.defscale.")
        traced = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)}

        def call(fn: Callable[..., Any], *arrays: Any) -> Any:
            replaced = dict(zip(traced, arrays, strict=False))
            new_args, new_kwargs = structure.unflatten([replaced.get(i, x) for i, x in enumerate(leaves)])
            return fn(*new_args, **new_kwargs)

        jaxpr, shapes = jax.make_jaxpr(functools.partial(call, self._fun), return_shape=True)(*traced.values())

        def plain(*arrays: Any) -> list[Any]:
            return jax.core.eval_jaxpr(jaxpr.jaxpr, arrays[len(traced) :], *arrays[: len(traced)])

        def scaled(*arrays: Any) -> list[Any]:
            return jsa.tree.leaves(call(rule, *arrays))

        results = _call(plain, scaled, name, *traced.values(), *jaxpr.consts)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _call(plain: Callable[..., list[Any]], scaled: Callable[..., list[Any]], name: str, *arrays: Any) -> list[Any]:
    return _custom_scale_p.bind(*arrays, jaxpr=jax.make_jaxpr(plain)(*arrays), rule=scaled, name=name)


def _jvp(primals: list[Any], tangents: list[Any], **params: Any) -> tuple[list[Any], list[Any]]:
    _, changes = jax.jvp(jaxpr_as_fun(params["jaxpr"]), list(primals), list(map(ad.instantiate_zeros, tangents)))
    return _custom_scale_p.bind(*primals, **params), changes


def _evaluate(*arrays: Any, jaxpr: Any, **_: Any) -> list[Any]:
    return jaxpr_as_fun(jaxpr)(*arrays)


def _batch(
    arrays: list[Any], axes: list[int | None], *, jaxpr: Any, rule: Any, name: str
) -> tuple[list[Any], list[int]]:
    plain = jax.vmap(jaxpr_as_fun(jaxpr), tuple(axes))

    def scaled(*operands: Any) -> list[Any]:
        # Each element may come back with its own scale.
        return [_one_scale(y) for y in jax.vmap(rule, tuple(axes))(*operands)]

    results = _call(plain, scaled, name, *arrays)
    return results, [0] * len(results)


def _one_scale(y: Any) -> Any:
    if not isinstance(y, jsa.ScaledArray):
        return y
    return jsa.as_scaled_array(y.to_array(jnp.promote_types(y.dtype, jnp.float32)), y.scale.max())


def _taylor(primals: list[Any], series: list[Any], *, jaxpr: Any, **_: Any) -> tuple[list[Any], list[Any]]:
    return jet.jet(jaxpr_as_fun(jaxpr), primals, series, factorial_scaled=False)


def _rule(op: Op, *operands: Any) -> list[Any]:
    return adopt(op, op.params["rule"](*map(near_unit, operands)), f"The custom_scale rule of {op.params['name']}")


_custom_scale_p.def_impl(_evaluate)
_custom_scale_p.def_effectful_abstract_eval(lambda *_, jaxpr, **__: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(_custom_scale_p, mlir.lower_fun(_evaluate, multiple_results=True))
batching.primitive_batchers[_custom_scale_p] = _batch
ad.primitive_jvps[_custom_scale_p] = _jvp
jet.jet_rules[_custom_scale_p] = _taylor  # type: ignore[assignment]

RULES = {_custom_scale_p.name: Rule(_rule, "the function's own rule")}
