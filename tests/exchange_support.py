"""A tiny Llama as Transformers stores one, for the tests of `export`, of `jsa.nn.Llama` and of its commands."""

import json
from pydoc_data.topics import topics

import numpy as np
from safetensors.numpy import save_file
from scipy.special import expit, softmax
from support import value

TINY = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rope_theta": 500.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "torch_dtype": "float32",
}
# One token for each ASCII character.
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "model": {"type": "BPE", "vocab": {chr(i): i for i in range(128)}, "merges": []},
}
PROSE = topics["specialnames"][:6000]


def tiny_tensors(config=TINY):
    random, width, hidden = np.random.default_rng(0), config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    block = {f"self_attn.{name}_proj": (keys if name in "kv" else width, width) for name in "qkvo"}
    block |= {"mlp.gate_proj": (hidden, width), "mlp.up_proj": (hidden, width), "mlp.down_proj": (width, hidden)}
    block |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes = {f"layers.{i}.{name}": shape for i in range(config["num_hidden_layers"]) for name, shape in block.items()}
    shapes |= {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}
    shapes = {f"model.{name}": shape for name, shape in shapes.items()}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = config["vocab_size"], width
    return {
        f"{name}.weight": np.float32(random.normal(size=shape) / shape[-1] ** 0.5 + (len(shape) == 1))
        for name, shape in shapes.items()
    }


def write_model(folder, config=TINY, tensors=None, tokenizer=TOKENIZER):
    folder.mkdir(exist_ok=True)
    tensors = tiny_tensors(config) if tensors is None else tensors
    save_file({name: x.astype(config["torch_dtype"]) for name, x in tensors.items()}, folder / "model.safetensors")
    for name, content in {"config": config, "tokenizer": tokenizer, "generation_config": {"eos_token_id": 0}}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def byte_level_tokenizer():
    """A tokenizer like SmolLM2's: three special tokens, the 256 bytes, and a few merges."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [chr(byte) for byte in printable] + [chr(256 + i) for i in range(256 - len(printable))]
    merges = [["Ġ", "t"], ["h", "e"], ["Ġt", "he"], ["i", "n"], ["Ġ", "a"], ["e", "r"], ["o", "n"], ["1", "2"]]
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    tokens = [*special, *alphabet, *("".join(pair) for pair in merges)]
    return {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": text, **flags} for i, text in enumerate(special)],
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "Digits", "individual_digits": True}, by_bytes],
        },
        "decoder": by_bytes,
        "model": {"type": "BPE", "vocab": {text: i for i, text in enumerate(tokens)}, "merges": merges},
    }


CHATTY = TINY | {"vocab_size": 272, "hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 128}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_chat_model(folder, config=CHATTY, template=TEMPLATE, tensors=None):
    write_model(folder, config, tensors, byte_level_tokenizer())
    settings = {"chat_template": template, "eos_token": "<|im_end|>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def reference_logits(tensors, tokens, config=TINY):
    """The logits for one row of tokens in float64, by code that shares nothing with `jsa.nn.Llama`."""
    w = {name.removeprefix("model.").removesuffix(".weight"): value(x) for name, x in tensors.items()}
    length, size = len(tokens), config["hidden_size"] // config["num_attention_heads"]
    turns = np.exp(1j * np.arange(length)[:, None] * config["rope_theta"] ** (-np.arange(0, size, 2) / size))

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * w[name]

    def heads(x, name):
        y = (x @ w[name].T).reshape(length, -1, size).swapaxes(0, 1)
        return np.repeat(y, config["num_attention_heads"] // len(y), 0)

    x = w["embed_tokens"][np.asarray(tokens)]
    for layer in (f"layers.{i}." for i in range(config["num_hidden_layers"])):
        q, k, v = (heads(norm(x, f"{layer}input_layernorm"), f"{layer}self_attn.{name}_proj") for name in "qkv")
        q, k = ((y[..., : size // 2] + 1j * y[..., size // 2 :]) * turns for y in (q, k))
        weights = softmax(np.where(np.tri(length), (q @ k.conj().mT).real / size**0.5, -np.inf), -1)
        x = x + (weights @ v).swapaxes(0, 1).reshape(length, -1) @ w[f"{layer}self_attn.o_proj"].T
        gate, up = (norm(x, f"{layer}post_attention_layernorm") @ w[f"{layer}mlp.{n}_proj"].T for n in ("gate", "up"))
        x = x + (gate * expit(gate) * up) @ w[f"{layer}mlp.down_proj"].T
    return norm(x, "norm") @ w.get("lm_head", w["embed_tokens"]).T


def figures(output):
    """The rows "Before" and "After" of the command's table: size, perplexity and KL divergence."""
    rows = [line.split()[1:] for line in output.splitlines() if line.startswith(("Before", "After"))]
    return [[float(entry.replace(",", "")) for entry in row] for row in rows]
