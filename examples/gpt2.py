"""Run the pretrained GPT-2 in several precisions, and compare perplexity, weight bytes and generated text.

It needs the `hub` extra of scalify-nn, and downloads 550 MB once.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import gpt2_weights as weights
import jax
from gpt2_model import generate, perplexity

import jax_scalify as jsa

WINDOW = 256


@dataclass(frozen=True)
class Precision:
    """All that differs between the runs: how a weight is stored, and what wraps the unedited model."""

    title: str
    store: Callable[[str, jax.Array], Any]
    wrap: Callable[[Callable[..., Any]], Callable[..., Any]]


PRECISIONS = {
    "fp32": Precision("FP32", weights.fp32, lambda f: f),
    "fp16": Precision("Scaled FP16", weights.fp16, jsa.scalify),
    "fp8-weights": Precision("FP8 weights", weights.fp8, jsa.scalify),
    "fp8-embeddings": Precision("FP8 weights and embeddings", weights.all_fp8, jsa.scalify),
    "fp8": Precision("FP8 weights and activations", weights.fp8, lambda f: jsa.scalify(jsa.fp8.autocast(f))),
}


def default_text() -> str:
    """Prose from the Python language reference, which comes with Python."""
    paragraphs = "\n\n".join(topics[name] for name in ("objects", "execmodel", "types")).split("\n\n")
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs if paragraph.rstrip().endswith("."))


def compare(args: argparse.Namespace) -> None:
    text = args.text.read_text("utf-8-sig") if args.text else default_text()
    folder = weights.fetch(args.model)
    if missing := [name for name in weights.FILES if not (folder / name).is_file()]:
        raise ValueError(f"{folder} lacks {', '.join(missing)}. Give a GPT-2's folder, or its name on Hugging Face.")
    model, tokenizer = weights.read_model(folder), weights.read_tokenizer(folder)
    tokens, prompt = tokenizer.encode(text).ids[: args.tokens + 1], tokenizer.encode(args.prompt).ids
    if len(tokens) < 2 or not prompt:
        raise ValueError("The text needs at least two tokens, and the prompt one.")
    cache = model.empty_cache(len(prompt) + args.generate) if args.generate else []

    print(f"{args.model}, on {len(tokens) - 1} tokens of {args.text or 'the Python language reference'}\n")
    print(f"{'Precision':28}{'Perplexity':>11}{'vs FP32':>9}{'Weight bytes':>14}")
    reference, samples = None, []
    for name, precision in PRECISIONS.items():
        if name not in args.precision:
            continue
        params = weights.read_params(folder, precision.store)
        score = perplexity(jax.jit(precision.wrap(model.token_losses)), params, tokens, min(WINDOW, model.context))
        change = f"{score / reference - 1:+.2%}" if reference else ""
        reference = score if name == "fp32" else reference
        size = sum(x.nbytes for x in params.values())
        print(f"{precision.title:28}{score:11.3f}{change:>9}{size:14,}", flush=True)
        if args.generate:
            new = generate(jax.jit(precision.wrap(model.forward)), params, cache, prompt, args.generate)
            samples.append(f"\n{precision.title}: {tokenizer.decode([*prompt, *new])!r}")
        del params
    print(*samples, sep="\n")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=weights.MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=["fp32", "fp16", "fp8-weights", "fp8"])
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text to measure perplexity on")
    parser.add_argument("--tokens", type=int, default=2048, metavar="N", help="of that text (default: %(default)s)")
    parser.add_argument("--prompt", default="The best way to learn a new language is")
    parser.add_argument("--generate", type=int, default=20, metavar="N", help="new tokens (default: %(default)s)")
    args = parser.parse_args(argv)
    if args.tokens < 1 or args.generate < 0:
        parser.error(f"--tokens must be positive and --generate not negative, got {args.tokens} and {args.generate}")
    try:
        compare(args)
    except ModuleNotFoundError as error:
        sys.exit(f"{error}. Install the hub extra: pip install './packages/scalify-nn[hub]'")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
