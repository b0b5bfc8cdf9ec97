import io
import re
import sys

import jax
import numpy as np
import pytest
from matplotlib.image import imread
from support import logged

from jax_scalify.nn._train import display, loop
from jax_scalify.nn._train.command import main
from jax_scalify.nn._train.model import GPT
from jax_scalify.nn._train.settings import Settings

pytestmark = pytest.mark.optimized

TEXT = "the quick brown fox jumps over the lazy dog. " * 40
TINY = ["--layers", "1", "--width", "32", "--heads", "2", "--context", "16"]


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "fox.txt").write_text(TEXT)
    return str(tmp_path / "fox.txt")


def table(output):
    """{precision: (held-out loss, state bytes)}"""
    rows = re.findall(r"^\s*(FP\d+)\s+(\S+).* ms\s+([\d,]+)\s*$", output, re.MULTILINE)
    return {name: (float(loss), int(size.replace(",", ""))) for name, loss, size in rows}


@pytest.mark.slow
def test_every_precision_learns_a_sentence(text_file, tmp_path, capsys):
    assert main([text_file, *TINY, "--steps", "150", "--plot", str(tmp_path / "loss.png")]) == 0
    output = capsys.readouterr().out
    rows = table(output)
    assert list(rows) == ["FP32", "FP16", "FP8"]
    assert all(0 < loss < 0.25 for loss, _ in rows.values())
    parameters = int(re.search(r"([\d,]+) parameters", output)[1].replace(",", ""))
    assert rows["FP32"][1] == pytest.approx(12 * parameters, abs=16)
    assert rows["FP16"][1] == rows["FP8"][1] == pytest.approx(6 * parameters, rel=0.01)
    assert "brown fox jumps" in output.partition("Sample from the FP8 run")[2]
    assert imread(tmp_path / "loss.png").std() > 0


@pytest.mark.slow
def test_the_seed_decides_the_result(text_file, capsys):
    def result(seed):
        assert main([text_file, *TINY, "--steps", "1", "--precision", "FP32", "--seed", seed]) == 0
        output = capsys.readouterr().out
        assert list(table(output)) == ["FP32"]
        return table(output), output.partition("Sample")[2]

    assert result("1") == result("1") != result("2")


@pytest.mark.slow
def test_divergence_is_an_error(text_file, capsys):
    assert main([text_file, *TINY, "--steps", "5", "--precision", "fp32", "--learning-rate", "1e30"]) == 1
    assert "diverged in FP32" in capsys.readouterr().err


@pytest.mark.slow
def test_the_report_shows_where_divergence_began(text_file, tmp_path, capsys):
    options = ["--steps", "5", "--precision", "fp32", "--learning-rate", "1e30", "--report", str(tmp_path / "step.txt")]
    assert main([text_file, *TINY, *options]) == 1
    assert "diverged in FP32" in capsys.readouterr().err
    # The first update makes the weights about 1e30, and the first norm's variance overflows.
    assert re.match(r"The first non-finite value: square .* from finite inputs", (tmp_path / "step.txt").read_text())


def test_a_report_does_not_replace_the_text(text_file, capsys):
    assert main([text_file, "--report", text_file]) == 2
    assert "TEXT_FILE and --report are both" in capsys.readouterr().err


@pytest.mark.slow
def test_a_prediction_depends_on_no_later_token():
    model = GPT.init(jax.random.key(0), 10, Settings(width=16, context=4))
    first, second = jax.jit(GPT.__call__)(model, np.array([[1, 2, 3, 4], [1, 2, 9, 4]]))
    np.testing.assert_allclose(first[:2], second[:2], atol=1e-6)
    assert not np.allclose(first[3], second[3], atol=1e-3)


def test_a_sample_prints_on_an_ascii_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    display.show_sample(type("Run", (), {"name": "FP8"}), "[/b] café\x1b")
    assert sys.stdout.buffer.getvalue().endswith(b"[/b] caf??\n")


@pytest.fixture
def error_from(tmp_path, monkeypatch, capsys):
    """What the command prints for arguments that it must refuse before it trains."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loop, "start", lambda *_: pytest.fail("Training began."))
    (tmp_path / "empty.txt").touch()
    (tmp_path / "short.txt").write_text("Too short.")
    (tmp_path / "folder.png").mkdir()

    def error_from(arguments):
        with pytest.raises(SystemExit, match="2"):
            sys.exit(main(arguments.split()))
        return capsys.readouterr().err

    return error_from


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.txt", "missing.txt does not exist"),
        ("empty.txt", "empty.txt is empty"),
        ("short.txt", "short.txt is too short: it has 10 characters"),
        ("folder.png", "folder.png is a directory"),
        ("short.txt/inside", "cannot read short.txt/inside"),
        ("--steps 0", "--steps: must be from 1"),
        ("--steps 1.5", "--steps: invalid integer value: '1.5'"),
        ("--seed -1", "--seed: must be from 0"),
        ("--learning-rate nan", "--learning-rate: must be a positive number"),
        ("--precision fp16,fp4", "'fp4' is not a precision"),
        ("--precision fp32 fp16", "with commas"),
        ("--width 30", "--width 30 must be a multiple of --heads 4"),
        ("--plot missing/loss.png", "the directory missing does not exist"),
        ("--plot folder.png", "it is a directory"),
        ("--plot loss.txt", "must end in one of"),
        ("--report report.xyz", "must end in one of"),
        ("--plot a.png --report a.png", "--plot and --report are both a.png"),
        ("--save short.txt", "it exists"),
        ("--save folder.png", "it is a directory"),
        ("--save missing/run", "the directory missing does not exist"),
        ("--save-every 5", "add --save"),
        ("--resume missing", "cannot resume from missing"),
        ("--resume short.txt", "not a safetensors file"),
    ],
)
def test_bad_arguments_fail_before_training(error_from, arguments, message):
    assert message in error_from(arguments)


def test_a_plot_without_matplotlib_fails_before_training(error_from, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    assert "pip install matplotlib" in error_from("--plot loss.png")


@pytest.mark.slow
def test_tensorboard_gets_each_runs_losses_and_numerics(text_file, tmp_path, capsys):
    flags = [text_file, *TINY, "--steps", "10", "--precision", "fp32,fp8"]
    assert main([*flags, "--tensorboard", str(tmp_path / "logs")]) == 0
    rows = table(capsys.readouterr().out)
    plain, narrow = logged(tmp_path / "logs/fp32"), logged(tmp_path / "logs/fp8")
    assert set(plain) == {"loss/training", "loss/held_out"} and list(narrow["loss/training"]) == list(range(1, 11))
    assert narrow["loss/held_out"] == {10: pytest.approx(rows["FP8"][0], abs=1e-3)}
    for ending in ("/gradient/underflow", "/activation/peak", "/update"):
        assert {tuple(steps) for name, steps in narrow.items() if name.endswith(ending)} == {(1, 10)}


def test_tensorboard_needs_a_folder_and_its_library(text_file, tmp_path, capsys, monkeypatch):
    assert main([text_file, "--tensorboard", text_file + "/logs"]) == 2
    assert "Give --tensorboard a writable folder" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    assert main([text_file, "--tensorboard", str(tmp_path / "logs")]) == 2
    assert "pip install tensorboardX" in capsys.readouterr().err and not (tmp_path / "logs").exists()
