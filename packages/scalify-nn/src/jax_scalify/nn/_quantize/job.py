"""The steps of `scalify quantize`. Progress goes to stderr and results to stdout."""

import argparse
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from rich.console import Console
from rich.progress import track

from jax_scalify import internal
from jax_scalify.nn._commands import about
from jax_scalify.nn._engines.layouts import half_dtype
from jax_scalify.nn._engines.serving import int4_support
from jax_scalify.nn._engines.settings import quantization_config
from jax_scalify.nn._files.container import byte_count
from jax_scalify.nn._gguf.file import Layout
from jax_scalify.nn._llama.architecture import EMBEDDING, HEAD, NORM, Architecture, prefix
from jax_scalify.nn._llama.chat import Chat
from jax_scalify.nn._llama.files import ModelFiles
from jax_scalify.nn._quantize import quality, rounding, samples
from jax_scalify.nn._quantize.layers import Tensors
from jax_scalify.nn._quantize.outputs import Folder, Gguf, Output, draft_of
from jax_scalify.nn._quantize.rounding import Target
from jax_scalify.nn._train import text

_LINES_IN_A_LOG = 10
_Item = TypeVar("_Item")


def run(args: argparse.Namespace) -> None:
    """Quantize the model, write it and measure it.

    Everything that can be refused without the weights is refused before they are fetched.
    """
    calibration = None
    if args.calibration:
        without = "to round without calibration"
        calibration = text.read_text(args.calibration, args.encoding, without)
    if args.eval_text:
        held_out = text.read_text(args.eval_text, args.encoding)
    else:
        held_out = text.python_documentation()
    with (
        draft_of(args.out.expanduser(), args.is_gguf) as draft,
        about(f"cannot quantize {args.model}"),
    ):
        files = ModelFiles.find(args.model)
        _refuse_quantized(quantization_config(files.folder))
        config = files.config()
        model = Architecture.from_config(config)
        target = Target.choose(args.format, args.group_size, model, half_dtype(config))
        output = _output(args, draft, files, model, target)
        measured, windows = _windows(args, files.tokenizer(), model, held_out, calibration)
        # The files that were just fetched may show it too.
        _refuse_quantized(quantization_config(files.folder))
        with files.weights(model) as original:
            if original.quantized:
                _refuse_quantized({"quant_method": repr(original.quantized[0])})
            _describe(args, model, target, windows)
            _write(output, model, original, target, windows)
            # What is measured is what was written.
            inputs = target.format if args.activations else None
            indices = _shown(range(model.layers), model.layers, "Measuring")
            with output.written() as written:
                found = quality.compare(model, original, written, measured, inputs, indices)
        size_before = sum(byte_count(x.dtype, x.shape) for x in original.types.values())
        size_after = output.size()
    print(f"Measured on: {_amount(measured)} of {_measured_name(args)}\n")
    print(f"{'':8}{'Size (MB)':>12}{'Perplexity':>14}{'KL divergence':>16}")
    print(f"{'Before':8}{size_before / 1e6:12,.2f}{found.before:14.3f}{0:16.6f}")
    print(f"{'After':8}{size_after / 1e6:12,.2f}{found.after:14.3f}{found.divergence:16.6f}")
    layout = "for llama.cpp" if args.is_gguf else "in the compressed-tensors layout"
    print(f"\nWritten {layout}: {args.out}")
    _advise(args, model, target)


def _advise(args: argparse.Namespace, model: Architecture, target: Target) -> None:
    """Say what an engine needs for this folder, or lacks."""
    if args.format == "nvfp4" and target.half != jnp.bfloat16:
        print('Transformers decodes NVFP4 to bfloat16, so load it with dtype="bfloat16".')
    untiled = int4_support(model.fused_matrices()).untiled
    if not target.has_engines_group:
        print(f"Neither vLLM nor SGLang runs groups of {target.group}; they take 32, 64 or 128.")
    elif untiled and args.format in ("int4", "int8") and not args.activations:
        outputs, inputs = untiled[0]
        print(
            f"vLLM runs it. SGLang has no kernel for integer matrices of {outputs} x {inputs}, so "
            "use --format fp8 for that engine."
        )


def _refuse_quantized(settings: dict[str, Any]) -> None:
    if settings:
        raise ValueError(
            f"it is already quantized, by {settings.get('quant_method', 'its config')}, and would "
            "be rounded twice. Give the original model."
        )


def _output(
    args: argparse.Namespace, draft: Path, files: ModelFiles, model: Architecture, target: Target
) -> Output:
    if not args.is_gguf:
        return Folder(draft, files, model, args.activations, strict=target.has_engines_group)
    layout = Layout(model, args.format)
    title = files.name or files.folder.resolve().name
    return Gguf(draft, layout, Chat(files, model.vocabulary), title)


def _write(
    output: Output,
    model: Architecture,
    original: Tensors,
    target: Target,
    windows: np.ndarray | None,
) -> None:
    if windows is None:
        blocks = rounding.rounded(model, original, target)
    else:
        blocks = rounding.calibrated(model, original, target, windows)
    output.add({EMBEDDING: original[EMBEDDING]})
    for index in _shown(range(model.layers), model.layers, "Rounding"):
        output.add({prefix(index) + name: x for name, x in next(blocks).items()})
    del blocks
    internal.trim_heap(model.vocabulary * model.width)
    output.add({name: original[name] for name in (NORM, HEAD) if name in original})


def _windows(
    args: argparse.Namespace,
    tokenizer: Any,
    model: Architecture,
    held_out: str,
    calibration: str | None,
) -> tuple[np.ndarray, np.ndarray | None]:
    """The windows to measure on, and any to calibrate on.

    The former do not depend on the calibration text, so that runs can be compared.
    """
    context = min(args.context, model.context)
    rows = samples.windows(
        tokenizer, held_out, _measured_name(args), context, args.eval_tokens, model.vocabulary
    )
    measured = samples.spread(rows, args.eval_tokens)
    if calibration is None:
        return measured, None
    name, wanted = str(args.calibration), args.calibration_tokens
    rows = samples.windows(tokenizer, calibration, name, context, wanted, model.vocabulary)
    return measured, samples.spread(samples.unseen(rows, measured, name), wanted)


def _describe(
    args: argparse.Namespace,
    model: Architecture,
    target: Target,
    windows: np.ndarray | None,
) -> None:
    parameters = sum(math.prod(shape) for shape in model.shapes().values())
    scales = "a scale for each row" if target.is_by_row else f"groups of {target.group}"
    activations = "dynamic activations" if args.activations else "weights only"
    calibration = "none"
    if windows is not None:
        calibration = f"{_amount(windows)} of {args.calibration}"
    print(f"Model: {args.model}, {parameters:,} parameters in {model.layers} layers")
    if args.is_gguf:
        print(f"Format: {args.format} in GGUF")
    else:
        print(f"Format: {args.format} with {scales}, {activations}")
    print(f"Calibration: {calibration}", flush=True)


def _measured_name(args: argparse.Namespace) -> str:
    return str(args.eval_text or "Python's documentation")


def _amount(windows: np.ndarray) -> str:
    return f"{windows.size:,} tokens ({len(windows)} x {windows.shape[1]})"


def _shown(items: Iterable[_Item], total: int, description: str) -> Iterable[_Item]:
    """The items under a bar. A log, which cannot redraw, gets a line at each tenth."""
    console = Console(stderr=True)
    for done, item in enumerate(
        track(items, description, total, console=console, refresh_per_second=2), 1
    ):
        yield item
        if not console.is_interactive and done % max(total // _LINES_IN_A_LOG, 1) == 0:
            console.print(f"{description}: layer {done}/{total}", highlight=False)
