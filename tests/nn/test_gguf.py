"""`scalify quantize` into a GGUF file. The slow tests run llama.cpp on it."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
from exchange_support import CHATTY, PROSE, TEMPLATE, byte_level_tokenizer, figures, tiny_tensors, write_chat_model
from scipy.special import log_softmax
from support import error, normal, value

import jax_scalify as jsa
from jax_scalify._cli.entry import main
from jax_scalify.nn._gguf import blocks, vocabulary
from jax_scalify.nn._gguf.file import Layout, Reader
from jax_scalify.nn._llama.architecture import Architecture
from jax_scalify.nn._llama.chat import Chat
from jax_scalify.nn._llama.files import ModelFiles

pytestmark = pytest.mark.brisk

needs_llama_cpp = [
    pytest.mark.slow,
    pytest.mark.llama_cpp,
    pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="needs llama.cpp's programs on PATH"),
]
TEXT = re.sub(r"\s+", " ", PROSE)[:400].strip()


def with_llama_cpp(test):
    for mark in needs_llama_cpp:
        test = mark(test)
    return test


@pytest.fixture
def quantize(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text(TEXT)

    def quantize(name, *flags, status=0):
        arguments = ["model", "out.gguf", "--format", name, "--eval-text", "text", "--eval-tokens", "16", *flags]
        assert main(["quantize", *arguments]) == status
        assert not list(tmp_path.rglob("*.tmp"))
        return capsys.readouterr()[bool(status)]

    return quantize


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "iq4_nl"])
def test_nothing_is_rounded_again(name):
    x = jsa.quantize(normal(0, 8, 64), name)
    np.testing.assert_array_equal(
        gguf.dequantize(blocks.packed(x, name), gguf.GGMLQuantizationType[name.upper()]), value(x)
    )


def test_a_head_in_six_bits():
    x = np.array(normal(0, 3, 512))
    x[1] = 0
    assert error(gguf.dequantize(blocks.rounded_to_q6_k(x), gguf.GGMLQuantizationType.Q6_K), x) < 0.02


def test_the_file_holds_the_weights_the_tokenizer_and_the_template(quantize):
    write_chat_model(Path("model"), CHATTY)
    before, after = figures(quantize("f16"))
    assert after[2] < 1e-5 and abs(after[1] / before[1] - 1) < 1e-3
    file = gguf.GGUFReader("out.gguf")
    found = {name.removeprefix("tokenizer."): field.contents() for name, field in file.fields.items()}
    assert (found["chat_template"], found["ggml.pre"], found["ggml.eos_token_id"]) == (TEMPLATE, "smollm", 2)
    assert len(found["ggml.tokens"]) == 272 and found["ggml.merges"][0] == "Ġ t"
    (up,) = (x.data for x in file.tensors if x.name == "blk.1.ffn_up.weight")
    np.testing.assert_array_equal(up, np.float16(tiny_tensors(CHATTY)["model.layers.1.mlp.up_proj.weight"]))
    assert "nothing is overwritten" in quantize("f16", status=2)


@pytest.mark.parametrize(
    ("config", "tokenizer", "message"),
    [
        ({"intermediate_size": 100}, {}, "blocks of 32 do not divide"),
        ({}, {"pre_tokenizer": {"type": "Whitespace"}}, "splits text in a way that is not known"),
        ({}, {"normalizer": {"type": "Lowercase"}}, "splits text in a way that is not known"),
    ],
)
def test_what_llama_cpp_would_change_is_refused(quantize, config, tokenizer, message):
    write_chat_model(Path("model"), CHATTY | config)
    Path("model/tokenizer.json").write_text(json.dumps(byte_level_tokenizer() | tokenizer))
    assert message in quantize("q4_0", status=2) and not Path("out.gguf").exists()


@pytest.mark.parametrize(("out", "name"), [("out", "q4_0"), ("out.GGUF", "int4")])
def test_the_format_must_fit_the_name(out, name, capsys):
    with pytest.raises(SystemExit):
        main(["quantize", "model", out, "--format", name])
    assert "gguf" in capsys.readouterr().err.splitlines()[-1].lower()


def llama_cpp(program, *flags):
    done = subprocess.run([program, "-m", "out.gguf", *flags], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout + done.stderr


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
MODELS = {
    "llama3": ("f16", {"rope_scaling": {"rope_type": "llama3", **LLAMA3}, "head_dim": 32}),
    "biases": ("q8_0", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("q4_0", {"model_type": "mistral", "hidden_size": 256, "tie_word_embeddings": False}),
    "qwen2": ("iq4_nl", {"model_type": "qwen2", "rope_scaling": {"type": "linear", "factor": 4.0}}),
    "qwen3": ("f16", {"model_type": "qwen3", "head_dim": 32}),
}


@with_llama_cpp
@pytest.mark.parametrize("model", MODELS)
def test_llama_cpp_predicts_as_we_do(quantize, model):
    name, changes = MODELS[model]
    config, random = CHATTY | changes, np.random.default_rng(0)
    shapes = Architecture.from_config(config).shapes()
    tensors = {key: random.normal(size=x) * 1.5 / x[-1] ** 0.5 + ("norm" in key) for key, x in shapes.items()}
    write_chat_model(Path("model"), config, tensors=tensors)
    Path("calibration").write_text(PROSE[1000:])
    flags = ["--calibration", "calibration", "--calibration-tokens", "1024"] if name == "iq4_nl" else []
    # Of each window, llama.cpp measures the second half. Here there are two windows of 128 tokens.
    Path("text").write_text(TEXT[:320])
    quantize(name, *flags)
    theirs = float(re.search(r"PPL = ([\d.]+)", llama_cpp("llama-perplexity", "-f", "text", "-c", "128"))[1])

    written = Reader(Path("out.gguf"), Layout(Architecture.from_config(config), name))
    write_chat_model(Path("written"), config, tensors={key: written[key][:] for key in shapes})
    tokens = np.array(Chat(ModelFiles.find("model"), 272).text_tokens(TEXT[:320])[:256]).reshape(2, 128)
    logs = log_softmax(np.float64(jsa.nn.Llama.load("written")(tokens)), -1)[:, 64:-1]
    ours = -np.take_along_axis(logs, tokens[:, 65:, None], -1).mean()
    # llama.cpp rounds the activations too, to FP16 or to 8 bits.
    assert abs(np.log(theirs) - ours) < (2e-3 if name == "f16" else 2e-2)


def split_by(name):
    ((pattern, _),) = (steps for steps, own in vocabulary._SPLITS.items() if own == name)
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    return byte_level_tokenizer() | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, by_bytes]}}


def sentence_pieces():
    """A tokenizer like Llama 2's."""
    merges = [["▁", "t"], ["h", "e"], ["▁t", "he"], ["e", "r"], ["t", "h"]]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ther", *map("".join, merges)]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    model = {"type": "BPE", "vocab": {text: i for i, text in enumerate(tokens)}, "merges": merges}
    return {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": text, **flags} for i, text in enumerate(tokens[:3])],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        "model": model | {"byte_fallback": True, "unk_token": "<unk>"},
    }


TOKENIZERS = {
    "smollm": byte_level_tokenizer,
    "llama-bpe": lambda: split_by("llama-bpe"),
    "qwen2": lambda: split_by("qwen2"),
    "tekken": lambda: split_by("tekken"),
    "sentencepiece": sentence_pieces,
}


@with_llama_cpp
@pytest.mark.parametrize("name", TOKENIZERS)
def test_llama_cpp_tokenizes_as_we_do(quantize, name):
    text = "There, on the other\n\n  hand: it's 12312 é€ther THEin"
    write_chat_model(Path("model"), CHATTY)
    Path("model/tokenizer.json").write_text(json.dumps(TOKENIZERS[name]()))
    quantize("f16")
    theirs = re.search(r"(?m)^\[[\d, ]+\]", llama_cpp("llama-tokenize", "-p", text, "--ids"))[0]
    assert json.loads(theirs) == Chat(ModelFiles.find("model"), 272).text_tokens(text)
