"""What vLLM and SGLang run, and what they would change. This was read from their source."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jax_scalify import ScaledArray
from jax_scalify.nn._engines.schemes import Scheme, outer_scale
from jax_scalify.nn._files.pending import on_host

MARLIN_GROUPS = (128, 64, 32)
"""The lengths of groups that Marlin takes, the kernel of both engines for integer weights alone."""
# A matrix must be a whole number of one of these tiles of (outputs, inputs), or be padded to that.
_MARLIN_TILES = ((64, 128), (128, 64))
# The layers of one module that an engine joins into one matrix, in the order of its rows.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)
_EXPERT = re.compile(r"(.*\bexperts)\.\d+\.\w+\.weight")
_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out)|output")


class Objection(NamedTuple):
    """Why an engine would refuse or change the tensor of this `name`, though its file is right."""

    name: str
    cause: str
    remedy: str


class Int4Support(NamedTuple):
    """What the engines run of a model in INT4.

    Attributes:
        groups: The lengths of groups that fit all its matrices, the longest first. Without one,
            neither engine runs it.
        untiled: The shapes that fill no tile of Marlin. vLLM pads them, and SGLang refuses them.
    """

    groups: tuple[int, ...]
    untiled: tuple[tuple[int, int], ...]


def int4_support(shapes: Iterable[tuple[int, int]]) -> Int4Support:
    """What the engines run of matrices with these `(outputs, inputs)`, on one GPU.

    Give layers that an engine fuses, such as q, k and v, as one matrix.
    """
    distinct = sorted(set(shapes))
    groups = [n for n in MARLIN_GROUPS if all(inputs % n == 0 for _, inputs in distinct)]
    untiled = [
        (outputs, inputs)
        for outputs, inputs in distinct
        if all(outputs % rows or inputs % columns for rows, columns in _MARLIN_TILES)
    ]
    return Int4Support(tuple(groups), tuple(untiled))


def is_head(layer: str) -> bool:
    """Whether an engine holds this layer as the model's head, which is no `Linear` there."""
    return _HEAD.fullmatch(layer) is not None


def missing_kernel(name: str, x: ScaledArray, scheme: Scheme) -> Iterator[Objection]:
    """An objection if neither engine has this scheme."""
    by_rows = "Quantize the original weight with block_shape=(1, -1)"
    lacking = "neither vLLM nor SGLang has"
    if scheme.kind == "fp8" and scheme.strategy == "group":
        remedy = f'{by_rows} or (128, 128), or to "mxfp8"'
        yield Objection(name, f"{lacking} FP8 in groups other than MX", remedy)
    elif scheme.kind == "fp8" and scheme.strategy == "block" and scheme.inputs == "static":
        remedy = 'Leave out its input_scale, and pass activations="dynamic"'
        yield Objection(name, f"{lacking} FP8 in blocks with a static scale of inputs", remedy)
    elif scheme.kind == "int8" and scheme.strategy == "group" and scheme.inputs:
        remedy = f"{by_rows}, or leave its inputs unquantized"
        yield Objection(name, f"{lacking} int8 in groups with quantized inputs", remedy)
    elif scheme.is_in_words and scheme.strategy == "tensor":
        yield Objection(name, f"{lacking} {scheme.kind} weights alone under one scale", by_rows)
    elif scheme.is_in_words and scheme.block and scheme.block[1] not in MARLIN_GROUPS:
        outputs, inputs = x.shape
        fitting = int4_support([(outputs, inputs)]).groups
        remedy = by_rows
        if fitting:
            remedy += f" or (1, {fitting[0]})"
        cause = f"vLLM and SGLang take groups of 32, 64 or 128, and it has {scheme.block[1]}"
        yield Objection(name, cause, remedy)


def changed_by_fusing(
    weights: Mapping[str, ScaledArray],
    schemes: Mapping[str, Scheme],
    input_scales: Mapping[str, float],
    matrices: Collection[str],
) -> Iterator[Objection]:
    """An objection for each set of `matrices`, quantized or not, that an engine cannot join."""
    for names in _fused_sets(matrices):
        yield from _differing_schemes(names, schemes)
        scheme = schemes.get(names[0])
        if scheme is None or any(schemes.get(name) != scheme for name in names):
            continue
        fuses = f"vLLM fuses {', '.join(names)}"
        if len({_shared_scale(weights[name], scheme) for name in names}) > 1:
            yield Objection(
                names[0],
                f"{fuses} under one scale, which would change their values",
                "Quantize their concatenation along the first axis, and export its slices",
            )
        if len({input_scales.get(name) for name in names}) > 1:
            cause = f"{fuses} under one scale of inputs, and theirs differ"
            yield Objection(names[0], cause, "Give each the largest of their input scales")
        rows = scheme.block[0] if scheme.block else 1
        if any(weights[name].shape[0] % rows for name in names[:-1]):
            cause = f"{fuses}, and their outputs are no multiple of their blocks of {rows} rows"
            yield Objection(names[0], cause, "Quantize them with block_shape=(1, -1)")
    for names in _experts(matrices):
        yield from _differing_schemes(names, schemes)


def _fused_sets(matrices: Collection[str]) -> Iterator[list[str]]:
    modules = dict.fromkeys(re.sub(r"[^.]*\.weight$", "", name) for name in matrices)
    for module in modules:
        for layers in _FUSED:
            names = [f"{module}{layer}.weight" for layer in layers]
            present = [name for name in names if name in matrices]
            if len(present) > 1:
                yield present


def _experts(matrices: Collection[str]) -> Iterable[list[str]]:
    """The matrices of each mixture of experts, all of which one kernel runs."""
    layers = defaultdict(list)
    for name in matrices:
        match = _EXPERT.fullmatch(name)
        if match:
            layers[match[1]].append(name)
    return layers.values()


def _differing_schemes(names: list[str], schemes: Mapping[str, Scheme]) -> Iterator[Objection]:
    first = names[0]
    for name in names:
        if schemes.get(name) != schemes.get(first):
            yield Objection(
                name,
                f"it is {_described(schemes.get(name))}, but vLLM and SGLang fuse it with "
                f"{first!r}, which is {_described(schemes.get(first))}",
                "Quantize such layers in the same way, or none of them",
            )


def _described(scheme: Scheme | None) -> str:
    if scheme is None:
        return "not quantized"
    text = f"{scheme.kind} by {scheme.block or scheme.strategy}"
    if scheme.inputs:
        text += f" with {scheme.inputs} inputs"
    return text


def _shared_scale(x: ScaledArray, scheme: Scheme) -> float | None:
    """The scale that an engine keeps only one of for a fused layer, if the scheme has such a one.

    Other scales of a whole tensor become scales of its rows.
    """
    if scheme.kind == "nvfp4":
        return float(outer_scale(x))
    if scheme.kind == "fp8" and scheme.strategy == "tensor" and scheme.inputs:
        return on_host(x.scale).astype(np.float32).item()
    return None
