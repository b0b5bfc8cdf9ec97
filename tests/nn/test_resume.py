"""Saving and resuming `scalify train`."""

import functools

import numpy as np
import pytest

from jax_scalify.nn import load, save
from jax_scalify.nn._train import loop, resume
from jax_scalify.nn._train.command import main

pytestmark = [pytest.mark.slow, pytest.mark.brisk]

TEXT = "the quick brown fox jumps over the lazy dog. " * 10
TINY = "fox.txt --layers 1 --width 32 --heads 2 --context 16 --steps 6 --precision fp32,fp16"


def train(arguments):
    return main(arguments.split())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder with the text, and the checkpoint of an unbroken run."""
    folder = tmp_path_factory.mktemp("resume")
    (folder / "fox.txt").write_text(TEXT)
    # Every command starts from step 0, but they share their compiled steps.
    cached = functools.cache(lambda precision, settings: loop.Run(precision, corpora[-1], settings))
    corpora = []

    def start(precisions, corpus, settings):
        corpora.append(corpus)
        runs = [cached(precision, settings) for precision in precisions]
        for run in runs:
            run.restart(corpus, settings)
        return runs

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(loop, "start", start)
        assert train(f"{TINY} --save whole") == 0
        yield folder


def test_a_resumed_run_matches_an_unbroken_one_bit_for_bit(folder, capsys):
    assert train(f"{TINY} --save first --stop-after 2") == 0
    assert [len(run["losses"]) for run in load("first")["runs"].values()] == [2, 2]
    before = (folder / "first").read_bytes()
    assert train("fox.txt --resume first --save second --stop-after 5") == 0
    assert train(f"{TINY} --resume second") == 0
    assert "Resumed after step 5" in capsys.readouterr().out
    assert (folder / "second").read_bytes() == (folder / "whole").read_bytes()
    assert (folder / "first").read_bytes() == before


@pytest.mark.parametrize(("fault", "kept"), [(KeyboardInterrupt, 3), (MemoryError, 2)])
def test_ctrl_c_keeps_every_whole_step_and_a_crash_the_last_save(folder, monkeypatch, capsys, fault, kept):
    advance, name = loop.Run.advance, fault.__name__

    def failing(run, batch):
        if run.name == "FP16" and len(run.losses) == 3:  # The FP32 run is a step ahead.
            raise fault
        advance(run, batch)

    with monkeypatch.context() as patch:
        patch.setattr(loop.Run, "advance", failing)
        if fault is KeyboardInterrupt:
            assert train(f"{TINY} --save {name} --save-every 2") == 130
            assert f"after step 3. Continue with --resume {name}" in capsys.readouterr().err
        else:
            with pytest.raises(fault):
                train(f"{TINY} --save {name} --save-every 2")
    assert [len(run["losses"]) for run in load(name)["runs"].values()] == [kept, kept]
    assert train(f"fox.txt --resume {name}") == 0
    assert (folder / name).read_bytes() == (folder / "whole").read_bytes()


def test_a_finished_run_shows_its_results(folder, capsys):
    before = (folder / "whole").read_bytes()
    assert train("fox.txt --resume whole") == 0
    assert "Held-out loss" in capsys.readouterr().out
    assert (folder / "whole").read_bytes() == before


def test_delayed_scaling_resumes_with_its_history_and_is_reported_on(folder, capsys):
    delayed = f"{TINY},fp8 --recipe delayed"
    assert train(f"{delayed} --save unbroken") == train(f"{delayed} --save broken --stop-after 3") == 0
    assert train("fox.txt --resume broken --report step.html") == 0
    assert (folder / "broken").read_bytes() == (folder / "unbroken").read_bytes()
    assert "Report on a step of the FP8 run: step.html" in capsys.readouterr().out
    assert "float8_e4m3fn" in (folder / "step.html").read_text("utf-8")


def test_a_full_disk_is_an_error(folder, monkeypatch, capsys):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(resume, "save", full)
    assert train(f"{TINY} --save lost") == 1
    assert "cannot save to lost: No space left" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fox.txt --resume whole --steps 9 --seed 1", "trained with --steps 6, not 9; --seed 0, not 1"),
        ("fox.txt --resume whole --precision fp8", "--precision fp32,fp16, not fp8"),
        ("reversed.txt --resume whole", "another text than reversed.txt"),
        ("--resume whole", "another text than Python's documentation"),
        ("fox.txt --resume whole --save other", "it exists"),
        ("fox.txt --resume whole --save new --report whole", "--resume and --report are both"),
        ("fox.txt --resume other", "not a checkpoint of scalify train"),
        (f"{TINY} --save whole", "Continue it with --resume"),
    ],
)
def test_a_resume_that_cannot_match_is_refused(folder, capsys, arguments, message):
    (folder / "reversed.txt").write_text(TEXT[::-1])
    save("other", {"weights": np.ones(2)})
    before = (folder / "whole").read_bytes()
    assert train(arguments) == 2
    assert message in capsys.readouterr().err
    assert (folder / "whole").read_bytes() == before
