"""Cutting a scan over layers into several, so that each part can be converted in its own way.

A branch inside one scan would stop a GPU, and would save the residuals of both ways.
"""

from collections.abc import Mapping
from functools import partial
from itertools import pairwise

import jax.numpy as jnp

from jax_scalify import internal
from jax_scalify.fp8._program import marks
from jax_scalify.ops.internal import Address, Edits, Program, Step
from jax_scalify.typing import Operand


def cut_scans(program: Program, cuts: Mapping[Address, set[int]]) -> Program:
    """`program`, with the scan at each address cut before the given passes."""
    edits = Edits()
    for address, points in cuts.items():
        edits.at[address] = partial(_run_in_parts, sorted(points))
    return program.edited(edits)


def _run_in_parts(points: list[int], step: Step) -> list[Operand]:
    length = step.eqn.params["length"]
    parts = [range(start, stop) for start, stop in pairwise([0, *points, length])]
    in_running_order = parts[::-1] if step.eqn.params["reverse"] else parts
    consts, carry, xs = internal.scan_parts(step.eqn, step.arrays)
    stacked = {}
    for part in in_running_order:
        with marks.as_part_of_stack(part.start, length):
            results = step.run_scan([*consts, *carry, *xs], part)
        carry, stacked[part] = internal.control.split(results, len(carry))
    pieces_by_result = zip(*(stacked[part] for part in parts), strict=True)
    return [*carry, *(jnp.concatenate(pieces) for pieces in pieces_by_result)]
