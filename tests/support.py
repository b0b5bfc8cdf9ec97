"""Helpers that the tests of core and ops share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_scalify as jsa


def normal(seed, *shape, scale=1.0):
    return jnp.asarray(np.random.RandomState(seed).standard_normal(shape) * scale, jnp.float32)


def value(x):
    """The values of a plain or scaled array in float64, computed without the library."""
    if not isinstance(x, jsa.ScaledArray):
        return np.asarray(x).astype(np.float64)
    scale = value(x.scale)
    for axis, size in enumerate(x.block_shape or ()):
        if size > 1:
            scale = scale.take(np.arange(x.shape[axis]) // size, axis)
    return value(x.data) * scale


def error(got, want):
    """The largest normwise relative error among the leaves."""
    pairs = [(value(a), value(b)) for a, b in zip(jsa.tree.leaves(got), jsa.tree.leaves(want), strict=True)]
    assert all(a.shape == b.shape for a, b in pairs)
    return np.max([np.linalg.norm(a - b) / max(np.linalg.norm(b), 1e-300) for a, b in pairs])


def half(tree, **options):
    return jsa.quantize(tree, jnp.float16, **options)


def seen_as_half(x, scale):
    """`x` at `scale`, as a function that sees float16 gets it."""
    return jsa.as_scaled_array(jnp.asarray(x, jnp.float32), scale).astype(jnp.float16)


def unrounded(fn):
    """`fn` under `scalify`, with plain float32 results. A result of unknown range would come back as bfloat16."""
    return jsa.scalify(lambda *args, **kwargs: jsa.lax.stop_scaling(fn(*args, **kwargs), jnp.float32))


def equations(fn, *args):
    """Every equation of `fn`, at any depth."""

    def within(jaxpr):
        for eqn in jaxpr.eqns:
            yield eqn
            for inner in jax.extend.core.jaxprs_in_params(eqn.params):
                yield from within(inner)

    return list(within(jax.make_jaxpr(fn)(*args).jaxpr))


def named(name, fn, *args):
    return [eqn for eqn in equations(fn, *args) if eqn.primitive.name == name]


def import_nnx():
    """Flax's NNX, or a skip. It reads JAX's private modules, and so may lag behind the newest JAX."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def logged(folder):
    """{tag: {step: value}} from TensorBoard's files in `folder`, where a record lies between 12 bytes and 4."""
    from tensorboardX.proto.event_pb2 import Event

    found = {}
    for file in sorted(folder.glob("events.out.tfevents.*")):
        content = file.read_bytes()
        while content:
            end = 12 + int.from_bytes(content[:8], "little")
            event = Event.FromString(content[12:end])
            content = content[end + 4 :]
            for each in event.summary.value:
                found.setdefault(each.tag, {})[event.step] = each.simple_value
    return found
