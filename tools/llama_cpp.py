"""Compare our GGUF files with those of `llama-quantize`, by llama.cpp's own KL divergence, and print a table.

llama.cpp's programs must be on PATH. The first half of Python's documentation calibrates both, and the second measures.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import smollm

from jax_scalify.nn._train.text import python_documentation

TARGETS = {"q4_0": 0.5, "iq4_nl": 0.65}
CONTEXT, CALIBRATION_TOKENS = 512, 8192


def run(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def quantize(model: str, out: Path, name: str, *flags: object) -> None:
    run(sys.executable, "-m", "jax_scalify", "quantize", model, out, "--format", name, "--eval-tokens", 16, *flags)


def compare(model: str, folder: Path, formats: list[str], windows: int) -> None:
    text = python_documentation()
    calibration, held_out = folder / "calibration.txt", folder / "held-out.txt"
    calibration.write_text(text[: len(text) // 2], "utf-8")
    held_out.write_text(text[len(text) // 2 :], "utf-8")
    exact, importance, logits = folder / "f16.gguf", folder / "importance.gguf", folder / "logits"
    quantize(model, exact, "f16")
    chunks = CALIBRATION_TOKENS // CONTEXT
    run("llama-imatrix", "-m", exact, "-f", calibration, "-o", importance, "-c", CONTEXT, "--chunks", chunks)
    measure = "llama-perplexity", "-c", CONTEXT, "--chunks", windows, "--kl-divergence-base", logits
    run(*measure, "-m", exact, "-f", held_out)

    def figures(file: Path) -> tuple[float, float]:
        found = re.findall(r"Mean +KLD: +([\d.]+)", run(*measure, "-m", file, "--kl-divergence"))
        return file.stat().st_size / 1e6, float(found[0])

    print("| Format | MB, theirs | MB, ours | KL, theirs | KL, ours | Share | Target |\n|" + " --- |" * 7)
    for name in formats:
        theirs, ours = folder / f"theirs-{name}.gguf", folder / f"ours-{name}.gguf"
        run("llama-quantize", "--imatrix", importance, exact, theirs, name)
        quantize(model, ours, name, "--calibration", calibration, "--eval-text", held_out)
        (their_size, their_kl), (size, kl) = figures(theirs), figures(ours)
        cells = f"{their_size:.1f} | {size:.1f} | {their_kl:.4f} | {kl:.4f} | {kl / their_kl:.2f} | {TARGETS[name]}"
        print(f"| {name.upper()} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=smollm.MODEL)
    parser.add_argument("--formats", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--windows", type=int, default=8, help=f"of {CONTEXT} tokens to measure on")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder in which to leave the files")
    args = parser.parse_args()
    if args.keep:
        args.keep.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        compare(args.model, args.keep or Path(scratch), args.formats, args.windows)


if __name__ == "__main__":
    main()
