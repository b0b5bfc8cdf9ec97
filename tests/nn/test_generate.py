"""`scalify generate`."""

import json

import numpy as np
import pytest
from exchange_support import CHATTY, reference_logits, tiny_tensors, write_chat_model
from support import error

import jax_scalify as jsa
from jax_scalify._cli.entry import main
from jax_scalify.nn._generate import decoding, job
from jax_scalify.nn._generate.sampling import Sampling
from jax_scalify.nn._llama.chat import Chat
from jax_scalify.nn._llama.files import ModelFiles


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def generate(folder, capsys):
    def generate(*flags, prompt="Hi", model=folder, status=0):
        assert main(["generate", str(model), prompt, "--max-tokens", "6", *flags]) == status
        return capsys.readouterr()

    return generate


def test_it_answers_the_templates_prompt_with_the_likeliest_tokens(generate, folder):
    tokenizer = ModelFiles.find(str(folder)).tokenizer()
    tokens = list(tokenizer.encode("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n").ids)
    for _ in range(6):
        tokens.append(int(reference_logits(tiny_tensors(CHATTY), tokens, CHATTY)[-1].argmax()))
    out, err = generate()
    assert out == job.printable(tokenizer.decode(tokens[-6:])) + "\n"
    assert f"6 tokens after a prompt of {len(tokens) - 6}" in err and "tokens a second" in err


def test_a_seed_repeats_the_draws(generate):
    texts = [generate("--temperature", "1.5", "--seed", seed).out for seed in "112"]
    assert texts[0] == texts[1] != texts[2]


def test_it_stops_at_the_models_end_token(generate, tmp_path):
    write_chat_model(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(272))}))
    out, err = generate(model=tmp_path)
    assert out == "\n" and "stopped" not in err


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("name", "tolerance"), [("int8", 0.03), ("fp8", 0.1), ("float32", 1e-5)])
def test_the_cache_keeps_its_format_and_grows(folder, monkeypatch, name, tolerance):
    monkeypatch.setattr(decoding, "_SMALLEST_CACHE", 4)
    decoder = decoding.Decoder(jsa.nn.Llama.load(folder), 7, name)
    got = [decoder.feed([token]) for token in range(10, 17)]
    assert error(np.stack(got), reference_logits(tiny_tensors(CHATTY), range(10, 17), CHATTY)) < tolerance
    assert decoder._cache[0].keys.nbytes < 2 * decoder._cache[0].keys.size or name == "float32"


def test_text_is_printed_as_soon_as_its_characters_are_whole(folder, capsys):
    chat = Chat(ModelFiles.find(str(folder)), 272)
    stream, printed = job._Stream(chat, chat.text_tokens("x")), []
    for token in chat.text_tokens("aé€\x1b"):
        stream.add(token)
        printed.append(capsys.readouterr().out)
    assert printed == ["a", "", "é", "", "", "€", "\N{REPLACEMENT CHARACTER}"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"temperature": 1}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, np.square([0.5, 0.3, 0.15, 0.05]) / 0.365),
        ({"top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"top_p": 0.85}, np.array([0.5, 0.3, 0.15, 0]) / 0.95),
        ({"min_p": 0.5}, [0.625, 0.375, 0, 0]),
        ({"repetition_penalty": 2}, [0, 1, 0, 0]),
        ({}, [1, 0, 0, 0]),
    ],
    ids=str,
)
def test_each_flag_gives_its_distribution(flags, expected):
    sampling, random = Sampling.of(flags, {}), np.random.default_rng(0)
    draws = [sampling.choose(np.log([0.5, 0.3, 0.15, 0.05]), {0}, random) for _ in range(2000)]
    np.testing.assert_allclose(np.bincount(draws, minlength=4) / 2000, expected, atol=0.03)


def test_the_models_own_settings_are_the_defaults():
    defaults = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
    assert Sampling.of({"top_p": 0.5}, defaults) == Sampling(0.6, 50, 0.5)
    with pytest.raises(ValueError, match="sets top_k to 'many'"):
        Sampling.of({}, {"top_k": "many"})


@pytest.mark.parametrize(
    ("flags", "prompt", "message"),
    [([], "x" * 200, "Shorten the prompt"), (["--raw"], "", "no tokens"), ([], "\udcff", "not valid text")],
    ids=["long", "empty", "bytes"],
)
def test_a_bad_prompt_gets_a_message(generate, flags, prompt, message):
    assert message in generate(*flags, prompt=prompt, status=2).err
