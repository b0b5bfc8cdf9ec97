"""Transformers with compressed-tensors reads what we write, and we read what it writes.

PyTorch lives in another environment, and starts slowly, so each test hands it all its models at once.
"""

import json
import os
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exchange_support import CHATTY, PROSE, TINY, TOKENIZER, figures, reference_logits, tiny_tensors, write_chat_model
from scipy.special import log_softmax
from support import error, value

import jax_scalify as jsa
from jax_scalify._cli.entry import main
from jax_scalify.nn._llama.chat import Chat
from jax_scalify.nn._llama.files import ModelFiles
from jax_scalify.nn._quantize import command

PYTHON = os.environ.get("SCALIFY_CLIENT_PYTHON")
pytestmark = [
    pytest.mark.brisk,
    pytest.mark.slow,
    pytest.mark.client,
    pytest.mark.skipif(not PYTHON, reason="set SCALIFY_CLIENT_PYTHON to the output of `hatch run client:where`"),
]

TOKENS = np.frombuffer(PROSE[:48].encode("ascii"), np.uint8).astype(np.int64)[None]
# The format, its blocks, and the arguments of `export`.
LAYOUTS = {
    "fp8 by tensor": ("e4m3", None, {}),
    "fp8 by channel": ("e4m3", (1, -1), {}),
    "fp8 by block": ("e4m3", (128, 128), {}),
    "fp8 by partial blocks": ("e4m3", (48, 96), {}),
    "fine-grained fp8": ("e4m3", (128, 128), {"layout": "fp8"}),
    "int8": ("int8", (1, -1), {}),
    "int4": ("int4", None, {}),
    "int4 in groups of 32": ("int4", (1, 32), {}),
    "nvfp4": ("nvfp4", None, {}),
    "mxfp4": ("mxfp4", None, {}),
    "mxfp8": ("mxfp8", None, {}),
}
DECODED_TO_BFLOAT16 = ("nvfp4", "mxfp4", "mxfp8")


def client(*jobs):
    script = Path(__file__).parents[2] / "tools/transformers_client.py"
    environment = {name: text for name, text in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run([PYTHON, "-P", script, *jobs], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


def run(root, *jobs):
    np.save(root / "tokens.npy", TOKENS)
    client("run", root, *jobs)
    assert {file.parent.name: file.read_text() for file in root.glob("*/error.txt")} == {}
    return {file.parent.name: np.load(file) for file in root.glob("*/logits.npy")}


def load_with(folder, **options):
    (folder / "options.json").write_text(json.dumps(options))


def test_each_exported_layout_gives_our_logits(tmp_path):
    original, expected = tiny_tensors(), {}

    def quantized(storage, blocks, include=lambda name, x: "_proj" in name, tensors=original):
        return jsa.quantize(tensors, storage, block_shape=blocks, include=include)

    def add(name, tensors, tolerance, seen=jnp.float32, dtype="float32", **options):
        config = TINY | {"torch_dtype": dtype}
        jsa.nn.export(tmp_path / name, tensors, config, max_shard_bytes=200_000, strict=False, **options)
        plain = {key: np.asarray(x).astype(seen if "_proj" in key else np.float32) for key, x in tensors.items()}
        expected[name] = reference_logits(plain, TOKENS[0])[None], tolerance

    for name, (storage, blocks, options) in LAYOUTS.items():
        tensors = quantized(storage, blocks)
        add(name, tensors, 1e-5, jnp.bfloat16 if name in DECODED_TO_BFLOAT16 else jnp.float32, **options)
        if name in DECODED_TO_BFLOAT16:
            load_with(tmp_path / name, dequantize=True)
        # As a user loads it. Arithmetic in bfloat16 alone costs 1.5%.
        add(f"{name} in bfloat16", tensors, 0.025, dtype="bfloat16", **options)
    attention = quantized("e4m3", (1, -1), lambda name, x: "self_attn" in name and "layers.1" not in name)
    add("mixed", quantized("int4", (1, 64), lambda name, x: "mlp" in name, attention), 1e-5)
    # Rounded inputs leave only a loose bound: E4M3 has three bits of mantissa.
    add("dynamic blocks", quantized("e4m3", (128, 128)), 0.12, activations="dynamic")
    scales = {key.replace(".weight", ".input_scale"): np.float32(0.05) for key in original if "_proj" in key}
    add("static", quantized("e4m3", None) | scales, 0.12)

    found = run(tmp_path)
    errors = {name: (error(found[name], logits), tolerance) for name, (logits, tolerance) in expected.items()}
    assert {name: pair for name, pair in errors.items() if not pair[0] < pair[1]} == {}
    assert min(errors["dynamic blocks"][0], errors["static"][0]) > 0.01


def test_we_read_the_clients_files_and_it_confirms_the_commands_figures(tmp_path, capsys):
    layers, models, text = tmp_path / "layers", tmp_path / "models", tmp_path / "text"
    client("layers", layers, "models", models)
    assert len(list(layers.iterdir())) == 10
    for folder in layers.iterdir():
        tree = jsa.nn.load(folder)
        tolerance = 2**-8 if tree["expected"].dtype == jnp.bfloat16 else 1e-6
        np.testing.assert_allclose(
            value(tree["fc.weight"]), value(tree["expected"]), rtol=tolerance, err_msg=folder.name
        )

    ours = {}
    for folder in list(models.iterdir()):
        ours[folder.name] = jax.jit(jsa.nn.Llama.__call__)(jsa.nn.Llama.load(folder), TOKENS)
        (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
        load_with(folder, dtype="float32")
    text.write_text(PROSE[:48])
    (tmp_path / "calibration").write_text(PROSE[48:])
    runs = {
        "fp8": ["qwen3", "--format", "fp8"],
        "int8": ["biases", "--format", "int8", "--activations", "dynamic"],
        "int4": ["llama3", "--format", "int4", "--calibration", str(tmp_path / "calibration")],
        "nvfp4": ["llama3", "--format", "nvfp4"],
    }
    printed = {}
    for name, (source, *flags) in runs.items():
        assert command.main([str(models / source), str(models / name), "--eval-text", str(text), *flags]) == 0
        printed[name] = figures(capsys.readouterr().out)
        load_with(models / name, dtype="float32", dequantize=name == "nvfp4")

    found = run(models)
    assert len(ours) == 7 and all(error(found[name], logits) < 1e-5 for name, logits in ours.items())
    for name, (before, after) in printed.items():
        p, q = (log_softmax(np.float64(found[key][0, :-1]), -1) for key in (runs[name][0], name))
        perplexities = [np.exp(-each[np.arange(47), TOKENS[0, 1:]].mean()) for each in (p, q)]
        # The client rounds NVFP4's values to bfloat16, and the inputs of INT8 under a scale that is 0.4% smaller.
        close, near = {"nvfp4": (0.005, 0.02), "int8": (0.02, 0.25)}.get(name, (1e-4, 1e-3))
        np.testing.assert_allclose([before[1], after[1]], perplexities, rtol=close, err_msg=name)
        np.testing.assert_allclose(after[2], (np.exp(p) * (p - q)).sum(-1).mean(), rtol=near, err_msg=name)


def test_a_tuned_folder_gives_our_logits_and_our_tokens(tmp_path):
    model, root = write_chat_model(tmp_path / "model", CHATTY | {"num_hidden_layers": 1}), tmp_path / "models"
    roles = "system", "user", "assistant"
    chats = [[{"role": r, "content": f" {r} é\n{n}12 "} for r in roles[n % 2 :]] for n in range(4)]
    (tmp_path / "chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    root.mkdir()
    tuned = root / "tuned"
    flags = "--lora", "--steps", "2", "--learning-rate", "0.01"
    assert main(["finetune", str(model), str(tmp_path / "chats.jsonl"), str(tuned), *flags]) == 0
    (tuned / "chats.json").write_text(json.dumps(chats))

    found = run(root, "chats", tuned)["tuned"][0]
    config = json.loads((model / "config.json").read_text())
    before, after = (reference_logits(jsa.nn.load(folder), TOKENS[0], config) for folder in (model, tuned))
    assert error(found, after) < 1e-5 < 0.01 < error(found, before)
    chat = Chat(ModelFiles.find(str(tuned)), config["vocab_size"])
    ours = [[chat.prompt(messages[:-1]), chat.example(messages, 128)[0].tolist()] for messages in chats]
    assert ours == json.loads((tuned / "chat_tokens.json").read_text())
