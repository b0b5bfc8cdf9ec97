"""GPT-2's files, and its weights in each precision."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from gpt2_model import GPT2, Params
from safetensors import safe_open

import jax_scalify as jsa

MODEL = "openai-community/gpt2"
FILES = ("config.json", "tokenizer.json", "model.safetensors")


def fetch(model: str = MODEL) -> Path:
    """The folder of a model, downloaded from Hugging Face once. `model` may also be a folder."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import hf_hub_download

    paths = [Path(hf_hub_download(model, name)) for name in FILES]
    return paths[0].parent


def read_model(folder: Path) -> GPT2:
    config = json.loads((folder / "config.json").read_bytes())
    if not isinstance(config, dict) or config.get("model_type") != "gpt2":
        raise ValueError(f"{folder} holds no model of the type gpt2. Try {MODEL} or distilbert/distilgpt2.")
    usual = {"activation_function": "gelu_new", "scale_attn_weights": True, "tie_word_embeddings": True}
    for key, value in {**usual, "scale_attn_by_inverse_layer_idx": False}.items():
        if config.get(key, value) != value:
            raise ValueError(f"{folder / 'config.json'} sets {key} to {config[key]!r}. This example needs {value!r}.")
    keys = ("n_layer", "n_head", "n_embd", "n_positions", "layer_norm_epsilon")
    if missing := [key for key in keys if not isinstance(config.get(key), int | float)]:
        raise ValueError(f"{folder / 'config.json'} needs a number for {', '.join(missing)}.")
    return GPT2(*(int(config[key]) for key in keys[:-1]), epsilon=config[keys[-1]])


def read_tokenizer(folder: Path) -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    # From tokenizers 1.0 on, only a compiled tokenizer encodes and decodes.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def fp32(name: str, x: jax.Array) -> Any:
    return x


def fp16(name: str, x: jax.Array) -> Any:
    return jsa.quantize(x, jnp.float16)


def fp8(name: str, x: jax.Array) -> Any:
    """E4M3 for the matrices of the blocks. The token table is also the output layer, which needs more bits."""
    return jsa.quantize(x, jnp.float8_e4m3fn if name.startswith("h.") and x.ndim == 2 else jnp.float16)


def all_fp8(name: str, x: jax.Array) -> Any:
    """E4M3 for the embeddings too."""
    return jsa.quantize(x, jnp.float8_e4m3fn if x.ndim == 2 else jnp.float16)


def read_params(folder: Path, store: Callable[[str, jax.Array], Any] = fp32) -> Params:
    """The weights, each passed through `store` as it is read, so that the FP32 model is never held whole."""
    params = {}
    with safe_open(folder / "model.safetensors", "numpy", backend="pread") as file:
        # The largest first, while little else is in memory.
        for key in sorted(file.keys(), key=lambda key: -max(file.get_slice(key).get_shape(), default=0)):
            # The checkpoint also holds each layer's causal mask, and may repeat the token table.
            if not key.endswith((".attn.bias", ".attn.masked_bias", "lm_head.weight")):
                name = key.removeprefix("transformer.")
                params[name] = jax.block_until_ready(store(name, jnp.asarray(file.get_tensor(key), jnp.float32)))
    return params
