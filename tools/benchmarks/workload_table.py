"""The table of the workloads: our time and memory as a share of the peer's, modelled or measured."""

import math
import sys
import time
from typing import Any

import jax
import numpy as np

from . import roofline, tables
from .timing import interleave, peak_bytes, ratio
from .workloads import WORKLOADS, Program, Setting, Workload

# A round repeats a short program for about this long, so that waiting for its result does not count.
_ROUND_SECONDS = 0.02


def _donation(workload: Workload) -> dict[str, Any]:
    return {"donate_argnums": (0,) if workload.is_step else ()}


def model(names: list[str], shrink: int, gpu: roofline.Gpu, top: int) -> None:
    print(f"JAX {jax.__version__}, compiled for an {gpu.name}. Every time is modelled.")
    tables.header("Workload", "Peer", "Peer's ms, modelled", "Our ms, modelled", "Time", "Memory")
    our_kernels = {}
    for name in names:
        workload = WORKLOADS[name]
        peer, ours = (_compile_for(gpu, workload, program) for program in workload.build(Setting(shrink)))
        our_kernels[name] = roofline.kernels(ours, gpu)
        peer_ms = 1e3 * roofline.seconds(roofline.kernels(peer, gpu))
        our_ms = 1e3 * roofline.seconds(our_kernels[name])
        shares = our_ms / peer_ms, peak_bytes(ours) / peak_bytes(peer)
        tables.row(name, workload.peer_name, f"{peer_ms:.3g}", f"{our_ms:.3g}", *(f"{x:.2f}" for x in shares))
        jax.clear_caches()
    if top:
        for name, kernels in our_kernels.items():
            tables.costliest(name, kernels, top)


def _compile_for(gpu: roofline.Gpu, workload: Workload, program: Program) -> Any:
    arguments = jax.eval_shape(program.arguments)
    return roofline.compile_for(gpu, program.fun, *arguments, triton=not workload.is_step, **_donation(workload))


class _Run:
    """A program with its arguments on the device. Each call runs it `repeats` times."""

    def __init__(self, workload: Workload, program: Program) -> None:
        self._arguments = list(jax.jit(program.arguments)())
        self._is_step = workload.is_step
        self.compiled = jax.jit(program.fun, **_donation(workload)).lower(*self._arguments).compile()
        self.repeats = 1

    def __call__(self) -> Any:
        for _ in range(self.repeats):
            results = self.compiled(*self._arguments)
            if self._is_step:
                self._arguments[0] = results[0]
        return results


def measure(names: list[str], shrink: int, rounds: int, seconds: float = math.inf) -> bool:
    """Time the workloads one after the other, and start none after `seconds`. Returns whether all were timed."""
    deadline = time.monotonic() + seconds
    device = jax.devices()[0]
    setting = Setting(shrink, has_cudnn=device.platform == "gpu")
    print(f"JAX {jax.__version__} on {device.device_kind}. Medians of {rounds} interleaved rounds.")
    tables.header("Workload", "Peer", "Peer's ms, measured", "Our ms, measured", "Time", "Memory")
    problems = []
    for name in names:
        if time.monotonic() > deadline:
            problems.append(f"{name} was not timed, because the time was up.")
            continue
        try:
            tables.row(name, *_measured_cells(WORKLOADS[name], setting, rounds))
        except (RuntimeError, NotImplementedError) as error:  # The GPU may be too small, or too old for a peer.
            problems.append(f"{name} failed: {error}")
        jax.clear_caches()
    for problem in problems:
        print(problem, file=sys.stderr)
    return not problems


def _measured_cells(workload: Workload, setting: Setting, rounds: int) -> list[str]:
    peer, ours = (_Run(workload, program) for program in workload.build(setting))
    runs = {"peer": peer, "ours": ours}
    shortest = min(times[0] for times in interleave(runs, rounds=1, warm_up=2).values())
    peer.repeats = ours.repeats = math.ceil(_ROUND_SECONDS / shortest)
    times = interleave(runs, rounds)
    milliseconds = [f"{1e3 * np.median(times[name]) / run.repeats:.3g}" for name, run in runs.items()]
    memory = peak_bytes(ours.compiled) / peak_bytes(peer.compiled)
    return [workload.peer_name, *milliseconds, ratio(times["ours"], times["peer"]), f"{memory:.2f}"]
