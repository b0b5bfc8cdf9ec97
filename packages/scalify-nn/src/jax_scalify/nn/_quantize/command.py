"""The command `scalify quantize`: its flags and errors.

The work is imported once the arguments have passed.
"""

import argparse
from pathlib import Path

from jax_scalify.nn._commands import MODEL_HELP, integer, run_job

FOLDER_FORMATS = ("fp8", "int8", "int4", "nvfp4")
GGUF_FORMATS = ("f16", "q8_0", "q4_0", "iq4_nl")


def main(argv: list[str]) -> int:
    """Quantize a Llama-family model, and write it for serving engines or for llama.cpp."""
    parser = _make_parser()
    args = parser.parse_args(argv)
    if args.group_size and args.format != "int4":
        parser.error("--group-size applies to --format int4 alone")
    if args.activations and args.format not in ("fp8", "int8"):
        parser.error("--activations applies to --format fp8 and int8 alone")
    _check_output(parser, args)

    def quantize() -> None:
        from jax_scalify.nn._quantize import job

        job.run(args)

    return run_job("quantize", quantize, interrupted="interrupted. Nothing was written.")


def _check_output(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Make sure that the name of the output says what the format makes it, and note that."""
    args.is_gguf = args.out.suffix.lower() == ".gguf"
    if args.is_gguf and args.format not in GGUF_FORMATS:
        parser.error(f"a GGUF file takes --format {', '.join(GGUF_FORMATS)}, not {args.format}")
    if not args.is_gguf and args.format in GGUF_FORMATS:
        parser.error(f"--format {args.format} is llama.cpp's, so end the name of OUT in .gguf")
    if args.calibration and args.format == "f16":
        parser.error("--format f16 has nothing to calibrate; leave out --calibration")


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scalify quantize", description=main.__doc__, allow_abbrev=False
    )
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "out", type=Path, metavar="OUT", help="a new or empty folder, or a new .gguf file"
    )
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=FOLDER_FORMATS + GGUF_FORMATS,
        required=True,
        help="of the weights: the first four for a folder, and the others for GGUF",
    )
    parser.add_argument(
        "--group-size",
        type=integer(2),
        metavar="N",
        help="of int4 (default: the longest of 128, 64 and 32 that fits)",
    )
    parser.add_argument(
        "--activations",
        choices=["dynamic"],
        help="have the engine quantize each token too (default: weights only)",
    )
    texts = parser.add_argument_group("text, of at most 1 GiB a file")
    texts.add_argument(
        "--calibration",
        "--calibration-text",
        type=Path,
        metavar="FILE",
        help="text on which to keep the error low (default: round to nearest)",
    )
    texts.add_argument(
        "--eval-text",
        type=Path,
        metavar="FILE",
        help="text to measure on (default: Python's documentation)",
    )
    texts.add_argument(
        "--encoding", metavar="NAME", help="of both files (default: detect UTF-8, UTF-16 or UTF-32)"
    )
    for flag, default, meaning in [
        ("--calibration-tokens", 8192, "tokens to calibrate on"),
        ("--eval-tokens", 4096, "tokens to measure on"),
        ("--context", 512, "tokens in a window of text"),
    ]:
        texts.add_argument(
            flag,
            type=integer(16),
            default=default,
            metavar="N",
            help=f"{meaning} (default: {default})",
        )
    return parser
