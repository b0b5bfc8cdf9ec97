"""Measure the peak memory of `scalify quantize` with calibration, on a random model of Llama-3.2-1B's shapes."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import smollm

import jax_scalify as jsa
from jax_scalify.nn._llama.architecture import Architecture
from jax_scalify.nn._llama.files import ModelFiles
from jax_scalify.nn._train.text import python_documentation

CONFIG = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}


def write_model(folder: Path, config: dict) -> None:
    random, tensors = np.random.default_rng(0), {}
    for name, shape in Architecture.from_config(config).shapes().items():
        values = random.standard_normal(shape, np.float32) * 0.02 + (len(shape) == 1)
        tensors[name] = values.astype(jnp.bfloat16)
    jsa.nn.export(folder, tensors, config)
    files = ModelFiles.find(smollm.MODEL)
    files.tokenizer()
    files.copy_companions(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to scalify quantize.")
    parser.add_argument("--format", default="int4")
    parser.add_argument("--layers", type=int, default=CONFIG["num_hidden_layers"])
    parser.add_argument("--write", type=Path, metavar="FOLDER", help="only write the model")
    args, flags = parser.parse_known_args()
    config = CONFIG | {"num_hidden_layers": args.layers}
    if args.write:
        write_model(args.write, config)
        return
    with tempfile.TemporaryDirectory() as scratch:
        model, text = Path(scratch, "model"), Path(scratch, "text")
        out = Path(scratch, "out.gguf" if args.format in ("q8_0", "q4_0", "iq4_nl") else "out")
        # In a process of its own, since the peak of a child starts at the size of its parent.
        subprocess.run([sys.executable, __file__, "--layers", str(args.layers), "--write", model], check=True)
        text.write_text(python_documentation(), "utf-8")
        command = ["quantize", str(model), str(out), "--format", args.format, "--calibration", str(text), *flags]
        child = subprocess.Popen([sys.executable, "-m", "jax_scalify", *command])
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit("scalify quantize failed.")
        size = (model / "model.safetensors").stat().st_size
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"\nPeak resident memory: {peak / 1e9:.2f} GB, {peak / size:.2f} times the file's {size / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
