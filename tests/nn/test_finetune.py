"""`scalify finetune`, on the four CPU devices of the tests."""

import json
import re
import signal
from pathlib import Path

import jax
import numpy as np
import pytest
from exchange_support import CHATTY, PROSE, reference_logits, write_chat_model
from scipy.special import log_softmax
from support import logged, value

import jax_scalify as jsa
from jax_scalify._cli.entry import main
from jax_scalify.nn._finetune import trainer
from jax_scalify.nn._finetune.data import Data
from jax_scalify.nn._llama.chat import Chat
from jax_scalify.nn._llama.files import ModelFiles
from jax_scalify.nn._train.text import read_text

pytestmark = pytest.mark.brisk

CONFIG = CHATTY | {"torch_dtype": "bfloat16"}


def line(question, answer="Yes, it is."):
    return json.dumps({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]})


CHATS = "\n".join(line(f"Is it {n}?") for n in range(20)) + "\n"


@pytest.fixture
def finetune(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_chat_model(tmp_path / "model", CONFIG)
    Path("chats.jsonl").write_text(CHATS)

    def finetune(*flags, data="chats.jsonl", out="out", status=0):
        assert main(["finetune", "model", data, out, *flags]) == status
        assert not (status and Path(out).exists()) and not list(tmp_path.rglob("*.tmp"))
        return "".join(capsys.readouterr())

    return finetune


def read(name="chats.jsonl", context=128):
    return Data.read(Path(name), read_text(Path(name)), Chat(ModelFiles.find("model"), 272), context)


def held_out_loss(folder, data):
    terms = []
    for tokens, is_counted in data.held_out:
        logs = log_softmax(reference_logits(jsa.nn.load(folder), tokens[:-1], CONFIG), -1)
        terms += list(-logs[np.arange(len(logs)), tokens[1:]][is_counted[1:]])
    return np.mean(terms)


def losses(said):
    return [float(x) for x in re.findall(r"Held-out loss \w+: +([\d.]+)", said)]


@pytest.mark.slow
@pytest.mark.parametrize("method", [[], ["--lora", "--rank", "4"]], ids=["all weights", "lora"])
def test_it_learns_and_a_resumed_run_gives_the_same_model(finetune, monkeypatch, method):
    flags = [*method, "--steps", "12", "--batch-size", "6", "--learning-rate", "0.01"]
    advance, seen = trainer.Trainer.advance, []

    def interrupted_in_step_5(self, batch):
        seen.append(max(jax.tree.leaves(self.state), key=lambda x: x.size).sharding)
        if len(seen) == 12 + 5:
            signal.raise_signal(signal.SIGINT)
        return advance(self, batch)

    monkeypatch.setattr(trainer.Trainer, "advance", interrupted_in_step_5)
    said = finetune(*flags)
    before, after = losses(said)
    np.testing.assert_allclose([before, after], [held_out_loss(name, read()) for name in ("model", "out")], atol=2e-3)
    assert after < 0.7 * before and "on 4 CPU" in said and "step 12/12" in said
    assert seen[0].num_devices == 4 and (method or not seen[0].is_fully_replicated)
    assert Path("out/tokenizer_config.json").exists() and jsa.nn.load("out")["model.norm.weight"].dtype == "bfloat16"

    assert "after step 5 of 12" in finetune(*flags, "--save", "run", out="again", status=130)
    assert "--seed 0, not 1" in finetune("--resume", "run", "--seed", "1", out="again", status=2)
    Path("other.jsonl").write_text(CHATS + line("Well?"))
    assert "another DATA" in finetune("--resume", "run", data="other.jsonl", out="again", status=2)
    assert "Resumed after step 5" in finetune("--resume", "run", "--tensorboard", "logs", out="again")
    log = logged(Path("logs"))
    assert list(log["loss/training"]) == list(range(6, 13)) and log["loss/held_out"][12] == pytest.approx(
        after, abs=1e-3
    )
    assert method or {f"stacks/0/{layer}/mlp/up/gradient/peak" for layer in range(2)} <= set(log), sorted(log)
    assert Path("again/model.safetensors").read_bytes() == Path("out/model.safetensors").read_bytes()


@pytest.mark.slow
def test_plain_text_and_a_run_that_stops_early(finetune):
    Path("prose.txt").write_text(PROSE)
    said = finetune("--lora", "--context", "32", "--save", "run", "--stop-after", "1", data="prose.txt")
    np.testing.assert_allclose(losses(said), [held_out_loss("model", read("prose.txt", 32))], atol=2e-3)
    assert "Stopped after step 1" in said and not Path("out").exists()
    write_chat_model(Path("model"), CONFIG, tensors={k: 2 * value(x) for k, x in jsa.nn.load("model").items()})
    assert "another MODEL" in finetune("--resume", "run", data="prose.txt", status=2)


BAD_LINES = {
    '{"messages": [': "not valid JSON",
    '{"conversation": []}': 'no "messages"',
    '{"messages": "Hi"}': "no list of objects",
    '{"messages": [{"role": "human", "content": "Hi"}]}': "message 1 has the \"role\" 'human'",
    '{"messages": [{"role": "assistant", "content": 3}]}': "no text",
    '{"messages": [{"role": "user", "content": "Hi"}]}': "no answer",
    line("\ud83d"): "surrogate",
    line("x" * 200): "within 128 tokens",
    "[" * 100_000: "nested more than 32 deep",
}


@pytest.mark.parametrize("bad", BAD_LINES, ids=BAD_LINES.values())
def test_a_bad_line_is_named_before_any_weight_is_read(finetune, bad):
    Path("model/model.safetensors").unlink()
    Path("chats.jsonl").write_text(f"{line('a')}\n\n{bad}\n{line('b')}\n")
    said = finetune(status=2)
    assert "line 3 of chats.jsonl" in said and BAD_LINES[bad] in said


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it_gives_the_same_examples(finetune, encoding):
    Path("saved.txt").write_bytes(("\n" + CHATS.replace("\n", " \r\n")).encode(encoding))
    for got, want in zip(read("saved.txt").batch(0, 18, 0, 18), read().batch(0, 18, 0, 18), strict=True):
        np.testing.assert_array_equal(got, want)


def test_no_copy_of_a_held_out_example_is_trained_on(finetune):
    Path("chats.jsonl").write_text(CHATS * 3)
    data = read()
    held_out, training = ({each.tokens.tobytes() for each in part} for part in (data.held_out, data.training))
    assert (len(held_out), len(training), len(data.training)) == (2, 18, 54) and not held_out & training
    batch = data.batch(0, 3, 0, rows=4)
    assert batch.is_counted.any(axis=1).tolist() == [True, True, True, False]


def test_places_that_would_lose_work_are_refused_first(finetune):
    assert "lies in OUT" in finetune("--save", "out/run", status=2)
    assert "lies in OUT" in finetune("--tensorboard", "out", status=2)
    assert "it exists" in finetune("--save", "chats.jsonl", status=2)
    assert "not a checkpoint" in finetune("--resume", "model/model.safetensors", status=2)
