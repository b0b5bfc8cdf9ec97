"""The PyTorch side of tests/nn/test_transformers_client.py. It runs in an environment of its own, without JAX.

hatch run client:python tools/transformers_client.py layers tests/nn/compressed_tensors    # the fixtures
"""

import json
import os
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file

PRESETS = [
    "FP8",
    "FP8_DYNAMIC",
    "FP8_BLOCK",
    "W8A8",
    "W8A16",
    "W4A16",
    "W4A16_ASYM",
    "NVFP4A16",
    "MXFP4A16",
    "MXFP8A16",
]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
ARCHITECTURES = {
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}, "head_dim": 32}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0}}),
    "dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
}


def write_layers(root):
    """One linear layer in each preset, with the library's own reading of it as the tensor `expected`."""
    for preset in PRESETS:
        torch.manual_seed(0)
        model = torch.nn.ModuleDict({"fc": torch.nn.Linear(256, 10, bias=False)})
        model.fc.weight.data = torch.randn(10, 256) * torch.linspace(0.01, 0.1, 256) + 0.02
        scheme = preset_name_to_scheme(preset, ["Linear"])
        apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}))
        observe(model.fc, scheme.weights)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        tensors = {name: x.clone().contiguous() for name, x in model.state_dict().items()}
        (folder := root / preset).mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text("{}")
        compressor.update_config(folder)
        compressor.decompress_model(model)
        save_file(tensors | {"expected": model.fc.weight.data}, folder / "model.safetensors", {"format": "pt"})


def observe(layer, args):
    """Choose scales by the extremes of each block. The library leaves that to its caller."""
    w, grid = layer.weight.data, layer.weight_scale.shape
    rows, columns = grid if len(grid) == 2 else (1, 1)
    low, high = (
        extreme(w.reshape(rows, -1, columns, w.shape[1] // columns), (1, 3)) for extreme in (torch.amin, torch.amax)
    )
    outer = generate_gparam(w.min(), w.max()) if hasattr(layer, "weight_global_scale") else None
    scale, zero_point = calculate_qparams(low, high, args, global_scale=outer)
    found = {"weight_scale": scale, "weight_zero_point": zero_point, "weight_global_scale": outer}
    for name, x in (found | {"input_scale": torch.ones(1)}).items():
        if hasattr(layer, name):
            getattr(layer, name).data.copy_(x.reshape(getattr(layer, name).shape))


def write_models(root):
    """A small model of each kind that `scalify quantize` takes, in shards of bfloat16."""
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    for name, (kind, options) in ARCHITECTURES.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(
            kind, num_attention_heads=4, num_key_value_heads=2, **sizes, **options
        )
        model = transformers.AutoModelForCausalLM.from_config(config)
        for x in model.parameters():
            x.data += torch.randn_like(x) * 0.15
        model.to(torch.bfloat16).save_pretrained(root / name, max_shard_size="100KB")


def run_models(root):
    """Beside each model in `root`, write its logits for the tokens in `tokens.npy`, or the error that it gave."""
    tokens = torch.from_numpy(np.load(root / "tokens.npy"))
    for folder in sorted(filter(Path.is_dir, root.iterdir())):
        options = json.loads(path.read_text()) if (path := folder / "options.json").exists() else {}
        if options.pop("dequantize", False):
            options["quantization_config"] = transformers.CompressedTensorsConfig(dequantize=True)
        try:
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                folder, output_loading_info=True, **options
            )
            if any(report.values()):
                raise ValueError(report)
            with torch.no_grad():
                np.save(folder / "logits.npy", model(tokens).logits.float().numpy())
        except Exception as error:
            (folder / "error.txt").write_text(repr(error))


def run_chats(root):
    """Write the tokens that the tokenizer in `root` gives each chat in `chats.json`, without and with its end."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(root)
    found = []
    for messages in json.loads((root / "chats.json").read_text()):
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
        found.append([prompt, tokenizer.apply_chat_template(messages, return_dict=False)])
    (root / "chat_tokens.json").write_text(json.dumps(found))


def time_generation(model, prompt, tokens, dtype):
    """Print the speed of decoding, without the time of the prompt."""
    torch.set_num_threads(os.cpu_count())
    messages = [{"role": "user", "content": prompt}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    seconds = []
    for count in (2, 1, tokens):
        start = time.perf_counter()
        loaded.generate(**inputs, min_new_tokens=count, max_new_tokens=count, do_sample=False)
        seconds.append(time.perf_counter() - start)
    print(f"{(tokens - 1) / (seconds[2] - seconds[1]):.1f} tokens a second")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    jobs = {"layers": write_layers, "models": write_models, "run": run_models, "chats": run_chats}
    for job, argument in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        if job == "time":
            time_generation(**json.loads(argument))
        else:
            jobs[job](Path(argument))
