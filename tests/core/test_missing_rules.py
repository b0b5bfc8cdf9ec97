import warnings

import jax.numpy as jnp
import pytest
from jax.extend.core import Primitive
from support import seen_as_half, value

import jax_scalify as jsa

X = seen_as_half([2.0**20, 2.0**21], 2.0**20)


def cube_without_rule(name):
    primitive = Primitive(name)
    primitive.def_impl(lambda x: x**3)
    primitive.def_abstract_eval(lambda x: x)
    return jsa.scalify(lambda x: primitive.bind(x) + primitive.bind(x))


def test_the_fallback_is_right_and_warns_once_with_the_users_line():
    fn = cube_without_rule("warned_cube")
    with pytest.warns(jsa.MissingRuleWarning, match=r"'warned_cube', used at .*test_missing_rules\.py:17") as caught:
        results = [fn(X), fn(X)]
    assert len(caught) == 1
    assert (value(results[0]).tolist(), results[0].data.dtype) == ([2.0**61, 2.0**64], jnp.float16)


def test_raise():
    with jsa.ScalifyConfig(on_missing_rule="raise"), pytest.raises(NotImplementedError, match=r"raised_cube.*:17"):
        cube_without_rule("raised_cube")(X)


def test_ignore_and_plain_operands_are_silent():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert cube_without_rule("plain_cube")(jnp.ones(())) == 2
        with jsa.ScalifyConfig(on_missing_rule="ignore"):
            assert value(cube_without_rule("ignored_cube")(X))[0] == 2.0**61
