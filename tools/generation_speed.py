"""Time `scalify generate` beside Transformers and llama.cpp on a CPU, and print a table of tokens a second.

Each contender runs in a process of its own, in a new order each round. llama.cpp's programs must be on PATH, and
SCALIFY_CLIENT_PYTHON must name a Python that has Transformers.
"""

import argparse
import json
import os
import random
import re
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import smollm
from llama_cpp import quantize, run

PROMPT = "Write a long story about a lighthouse keeper."
CLIENT = Path(__file__).with_name("transformers_client.py")


def ours(model: object, tokens: int, *flags: str) -> float:
    said = run(sys.executable, "-m", "jax_scalify", "generate", model, PROMPT, "--max-tokens", tokens, *flags)
    return float(re.findall(r"([\d.]+) tokens a second", said)[-1])


def by_transformers(model: str, tokens: int, dtype: str) -> float:
    job = json.dumps({"model": model, "prompt": PROMPT, "tokens": tokens, "dtype": dtype})
    said = run(os.environ["SCALIFY_CLIENT_PYTHON"], "-P", CLIENT, "time", job)
    return float(re.findall(r"([\d.]+) tokens a second", said)[-1])


def by_llama_cpp(file: Path, tokens: int) -> float:
    said = run("llama-bench", "-m", file, "-p", 0, "-n", tokens, "-r", 1, "-t", os.cpu_count(), "-o", "json")
    return float(re.findall(r'"avg_ts": ([\d.]+)', said)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=smollm.MODEL)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if "SCALIFY_CLIENT_PYTHON" not in os.environ:
        parser.error("set SCALIFY_CLIENT_PYTHON to the output of `hatch run client:where`")
    with tempfile.TemporaryDirectory() as scratch:
        files = {"int4": Path(scratch, "int4"), **{name: Path(scratch, f"{name}.gguf") for name in ("f16", "q4_0")}}
        for name, path in files.items():
            quantize(args.model, path, name)
        contenders: dict[str, Callable[[], float]] = {
            "Transformers, bfloat16": partial(by_transformers, args.model, args.tokens, "bfloat16"),
            "Transformers, float32": partial(by_transformers, args.model, args.tokens, "float32"),
            "`scalify generate`, bfloat16 weights": partial(ours, args.model, args.tokens),
            "The same with `--cache int8`": partial(ours, args.model, args.tokens, "--cache", "int8"),
            "`scalify generate`, INT4 weights": partial(ours, files["int4"], args.tokens),
            "llama.cpp, F16": partial(by_llama_cpp, files["f16"], args.tokens),
            "llama.cpp, Q4_0": partial(by_llama_cpp, files["q4_0"], args.tokens),
        }
        speeds: dict[str, list[float]] = {name: [] for name in contenders}
        shuffler = random.Random(0)
        for _ in range(args.rounds):
            for name in shuffler.sample(list(contenders), len(contenders)):
                speeds[name].append(contenders[name]())
    print("| Contender | Tokens a second: the median, and the range |\n| --- | --- |")
    for name, found in speeds.items():
        print(f"| {name} | {statistics.median(found):.1f} ({min(found):.1f} to {max(found):.1f}) |")


if __name__ == "__main__":
    main()
