"""Compile for an NVIDIA GPU that need not be there, and model the time of the kernels that XLA emits.

Kernels, dtypes and memory are XLA's own. The time is a model: a kernel costs its launch, plus the larger of its bytes
at the memory's speed and its multiply-adds at the tensor cores' speed. cuDNN's attention compiles only on a
device, so its call is renamed, and charged its arithmetic at 0.7 of a GEMM's speed. Its workspace is not counted. Of
any other kernel only the bytes count.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.extend.mlir import ir

from . import hlo
from .hlo import Array, Computation, Instruction, Program

PACKAGES = "jax-cuda13-pjrt", "jax-cuda13-plugin", "nvidia-cuda-nvcc", "nvidia-cudnn-cu13"
"""What compiling needs. The first two must have JAX's version."""

_LAUNCH = 2e-6  # seconds
_SPEED = {4: 3.6, 8: 1.8, 16: 1.0, 32: 0.5}  # of a GEMM, by its operands' bits; 32 is TF32
_WITHOUT_TENSOR_CORES = 495 / 67  # how much longer float32 takes at the highest precision
_ATTENTION_SPEED = 0.7  # of a large 16-bit GEMM's
_CUDNN_ATTENTION, _MODELLED_ATTENTION = "__cudnn$fmha", "modelled_fmha"
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all", "add-dependency"}
_PARTIAL_READS = {"slice", "dynamic-slice", "gather"}
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}  # and the operand that each writes


@dataclass(frozen=True)
class Gpu:
    name: str
    major: int
    cores: int
    bandwidth: float
    """Bytes a second that a copy reaches."""
    flops: float
    """What a large 16-bit GEMM reaches."""
    minor: int = 0

    def mesh(self, count: int = 1) -> jax.sharding.Mesh:
        """`count` such devices along the axis "gpu". They can be compiled for, and cannot run anything."""
        description = f"""
        gpu_device_info {{
          threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
          shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
          core_count: {self.cores} fpus_per_core: 128 clock_rate_ghz: 1.98
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          memory_bandwidth: {int(self.bandwidth)} l2_cache_size: 52428800 device_memory_size: {10**13}
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          cuda_compute_capability {{ major: {self.major} minor: {self.minor} }}
        }}
        platform_name: "CUDA" device_description_str: "{self.name}"
        dnn_version_info {{ major: 9 minor: 14 }} runtime_version {{ major: 13 }}"""
        topology = topologies.get_topology_desc(platform="cuda", target_config=description, topology=f"1x1x{count}")
        return jax.sharding.Mesh(np.array(topology.devices), ("gpu",))


H100 = Gpu("NVIDIA H100 80GB HBM3", 9, 132, 3.0e12, 790e12)
B200 = Gpu("NVIDIA B200", 10, 148, 7.0e12, 1600e12)


def compile_for(gpu: Gpu, fun: Callable[..., Any], *args: Any, triton: bool = False, **jit_options: Any) -> Any:
    """`args` may be abstract. Nothing can be autotuned without a device, so `triton` picks its GEMMs or cuBLAS's."""
    whole = jax.NamedSharding(gpu.mesh(), jax.P())
    lowered = jax.jit(fun, **{"in_shardings": whole, "out_shardings": whole} | jit_options).lower(*args)
    module = lowered.compiler_ir()
    with module.context:
        module.operation.walk(_hide_cudnn)
    options = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": triton, "xla_gpu_mock_custom_calls": True}
    return lowered.compile(options)


def _hide_cudnn(op: ir.Operation) -> ir.WalkResult:
    """Rename a call of cuDNN's attention. XLA then plans the same buffers around it, and needs no device."""
    if op.name == "stablehlo.custom_call":
        target = op.attributes["call_target_name"].value
        op.attributes["call_target_name"] = ir.StringAttr.get(target.replace(_CUDNN_ATTENTION, _MODELLED_ATTENTION))
    return ir.WalkResult.ADVANCE


class Gemm(NamedTuple):
    operands: tuple[Array, Array]
    flops: float

    @property
    def bits(self) -> int:
        return max(x.bits for x in self.operands)


@dataclass(frozen=True)
class Kernel:
    op: str
    seconds: float
    results: list[Array] = field(default_factory=list)
    gemms: list[Gemm] = field(default_factory=list)
    source: str = ""
    is_attention: bool = False

    @property
    def kind(self) -> str:
        if self.is_attention:
            return "attention"
        if self.gemms:
            return f"GEMM {self.gemms[0].bits}"
        return "other"


def kernels(compiled: Any, gpu: Gpu = H100) -> list[Kernel]:
    """Every kernel that runs. A loop's body counts once a step, and a conditional as its slowest branch."""
    return list(_kernels(hlo.parse(compiled.as_text()), hlo.ENTRY, gpu))


def seconds(found: list[Kernel]) -> float:
    return sum(kernel.seconds for kernel in found)


def _kernels(program: Program, name: str, gpu: Gpu) -> Iterator[Kernel]:
    for step in program[name].values():
        if step.op == "while":
            count = re.search(r'known_trip_count":\{"n":"(\d+)', step.attributes)
            yield from list(_kernels(program, step.called("body"), gpu)) * (int(count[1]) if count else 1)
        elif step.op == "call":
            yield from _kernels(program, step.called("to_apply"), gpu)
        elif step.op == "conditional":
            names = re.findall(r"%([^\s,}]+)", step.attributes.split("metadata=")[0])
            yield from max((list(_kernels(program, n, gpu)) for n in names if n in program), key=seconds)
            yield Kernel(step.op, 10 * _LAUNCH)  # the host reads the predicate
        elif step.op not in _FREE and not step.op.endswith("-done"):
            yield _kernel(step, program[name], program, gpu)


def _kernel(step: Instruction, scope: Computation, program: Program, gpu: Gpu) -> Kernel:
    gemms = []
    if step.op in ("fusion", "fusion-start"):
        body = program[step.called("calls")]
        step = step._replace(results=list(body.values())[-1].results)
        moved = sum(_read(each, body) for each in body.values() if each.op == "parameter")
        moved += _written(list(body.values())[-1], body)
        gemms = [_gemm(each, body) for each in body.values() if _is_gemm(each)]
    else:
        if _is_gemm(step):
            step = step._replace(results=step.results[:1])  # not the workspace
            gemms = [_gemm(step, scope)]
        moved = step.bytes + sum(scope[name].bytes for name in step.operands)
    busy = max(moved / gpu.bandwidth, sum(gemm.flops / (gpu.flops * _SPEED.get(gemm.bits, 0.5)) for gemm in gemms))
    is_attention = f'custom_call_target="{_MODELLED_ATTENTION}' in step.attributes
    if is_attention:
        busy = max(busy, _attention_flops(step, scope) / (gpu.flops * _ATTENTION_SPEED))
    source = re.search(r'op_name="(.*?)"', step.attributes)
    return Kernel(step.op, _LAUNCH + busy, step.results, gemms, source[1] if source else "", is_attention)


def _attention_flops(step: Instruction, scope: Computation) -> float:
    """cuDNN's attention has two products forward and five backward. A causal mask spares half of each."""
    query, key = (scope[name].results[0] for name in step.operands[:2])
    target = step.attributes.split(",")[0]
    products = 5 if "Backward" in target else 2
    flops = products * 2.0 * query.size * key.shape[1]
    if re.search(r'"mask_type": ?"\w*CAUSAL', step.attributes):
        return flops / 2
    return flops


def _read(array: Instruction, body: Computation) -> float:
    """The bytes that a fusion reads of a parameter: all of it, unless it is only sliced or updated in place."""
    total = 0.0
    for user in (each for each in body.values() if array.name in each.operands):
        is_first = user.operands[0] == array.name
        if user.op == "bitcast":
            total += _read(user, body)
        elif user.op in _PARTIAL_READS and is_first:
            total += user.bytes
        elif not (user.op in _UPDATES and is_first):
            return array.bytes
    return min(total, array.bytes)


def _written(root: Instruction, body: Computation) -> float:
    if root.op in ("tuple", "bitcast"):
        return sum(_written(body[name], body) for name in root.operands)
    return body[root.operands[_UPDATES[root.op]]].bytes if root.op in _UPDATES else root.bytes


def _is_gemm(step: Instruction) -> bool:
    return step.op in ("dot", "scaled-dot") or (step.op == "custom-call" and "__cublas" in step.attributes)


def _gemm(step: Instruction, scope: Computation) -> Gemm:
    left, right = (scope[name].results[0] for name in step.operands[:2])
    summed = re.findall(r'lhs_contracting_dim\w*"?[=:][{\[](.*?)[}\]]', step.attributes)[0]
    flops = 2.0 * math.prod(left.shape[int(axis)] for axis in re.findall(r"\d+", summed)) * step.results[0].size
    settings = re.sub(r"metadata=\{.*?\}", "", step.attributes).lower()
    is_exact = max(left.bits, right.bits) == 32 and "highest" in settings
    return Gemm((left, right), flops * (_WITHOUT_TENSOR_CORES if is_exact else 1))
