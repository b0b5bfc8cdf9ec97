"""Loss and gradients of a transformer: time, compile time, bytes saved and measurements."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

import jax_scalify as jsa

from . import model
from .model import Contender, Size
from .timing import Row, compile_anew, interleave, peak_bytes, ratio

FP8_PEERS = ("Flax FP8", "Qwix FP8")


def steps(size: Size, rounds: int) -> Iterator[Row]:
    contenders = model.ours(size) | model.peers(size)
    compiled: dict[str, Any] = {}

    def build(name: str) -> None:
        compiled[name] = compile_anew(contenders[name].step, *contenders[name].args)

    building = interleave({name: partial(build, name) for name in contenders}, max(rounds // 10, 1), warm_up=0)
    times = interleave({name: partial(compiled[name], *each.args) for name, each in contenders.items()}, rounds)
    faster = min(FP8_PEERS, key=lambda name: sorted(times[name])[rounds // 2])
    others = [name for name in contenders if name != "FP32"]
    yield Row("FP32 step", f"{1000 * sorted(times['FP32'])[rounds // 2]:.0f} ms")
    yield Row(f"Step: autocast / the faster FP8 peer ({faster})", ratio(times["autocast"], times[faster]), "1.0")
    for name in others:
        yield Row(f"Step: {name} / FP32", ratio(times[name], times["FP32"]), {"scalify FP16": "1.1"}.get(name, ""))
    for name in others:
        target = {"autocast": "1.5", "scalify FP16": "1.5"}.get(name, "")
        yield Row(f"Trace and compile: {name} / FP32", ratio(building[name], building["FP32"]), target)
    saved = {name: saved_bytes(each) for name, each in contenders.items()}
    for name in others:
        target = {"autocast": "below both peers", "scalify FP16": "0.55"}.get(name, "")
        yield Row(f"Bytes saved for the backward pass: {name} / FP32", f"{saved[name] / saved['FP32']:.2f}", target)
    for name in others:
        share = peak_bytes(compiled[name]) / peak_bytes(compiled["FP32"])
        yield Row(f"Memory of the compiled step: {name} / FP32", f"{share:.2f}")


def saved_bytes(contender: Contender) -> int:
    """The size of what `jax.vjp` hands from the forward pass to the backward pass."""

    def residuals(variables: Any, tokens: jax.Array) -> list[Any]:
        return jax.tree.leaves(jax.vjp(lambda v: contender.loss(v, tokens), variables)[1])

    shapes = jax.eval_shape(contender.outer(residuals), *contender.args)
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def measurements(size: Size, rounds: int) -> Iterator[Row]:
    """What one more layer adds to the maxima that the program takes, beyond those of FP32's own softmax."""
    shallow, deep = (model.ours(replace(size, layers=layers)) for layers in (1, 2))

    def added(name: str, counts: Any) -> int:
        return sum(map(counts, _maxima(deep[name]))) - sum(map(counts, _maxima(shallow[name])))

    for label, counts, target in [("Tensors", _is_tensor, "12"), ("Vectors", lambda shape: not _is_tensor(shape), "")]:
        count = added("scalify FP16", counts) - added("FP32", counts)
        yield Row(f"{label} measured per layer under scalify in FP16", str(count), target)


def _is_tensor(shape: tuple[int, ...]) -> bool:
    """Whether it is more than a vector, or than one number for each token."""
    return len(shape) > 1 and shape[-1] > 1


def _maxima(contender: Contender) -> list[tuple[int, ...]]:
    """The shape of each array that the step takes a maximum of."""

    def within(jaxpr: Any) -> Iterator[tuple[int, ...]]:
        for eqn in jaxpr.eqns:
            if eqn.primitive.name == "reduce_max":
                yield eqn.invars[0].aval.shape
            for inner in jaxprs_in_params(eqn.params):
                yield from within(inner)

    return list(within(jax.make_jaxpr(contender.step)(*contender.args).jaxpr))


def plain_inputs(size: Size, rounds: int) -> Iterator[Row]:
    fp32 = model.ours(size)["FP32"]
    texts = {jax.jit(fn).lower(*fp32.args).as_text() for fn in (fp32.step, jsa.scalify(fp32.step))}
    yield Row("scalify on plain inputs: the lowered program", "the same" if len(texts) == 1 else "differs", "the same")
