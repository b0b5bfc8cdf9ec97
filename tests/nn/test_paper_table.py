"""The tool behind the paper's table: each row stores what its name says, and an interrupted experiment resumes."""

import importlib.util
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from support import equations

pytestmark = pytest.mark.brisk

spec = importlib.util.spec_from_file_location("paper_table", Path(__file__).parents[2] / "tools/paper_table.py")
tool = importlib.util.module_from_spec(spec)
spec.loader.exec_module(tool)


TINY = {"steps": 4, "batch_size": 256, "layers": 1, "width": 32, "heads": 1, "context": 4}


@pytest.mark.parametrize(("row", "size"), list(zip(tool.ROWS, [12, 12, 10, 10, 6, 4], strict=True)))
@pytest.mark.sampled(6)
def test_each_row_has_its_precisions(row, size):
    settings = tool.Settings(**TINY)
    init, step, _ = tool.build(row, settings)
    params = jax.eval_shape(lambda: tool.GPT.init(jax.random.key(0), 64, settings))
    state = jax.eval_shape(init, params)
    stored = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    assert size <= stored / sum(x.size for x in jax.tree.leaves(params)) < size + 0.2
    dots = [eqn for eqn in equations(step, state, np.zeros((2, 5), int)) if eqn.primitive.name == "dot_general"]
    assert f"FP{8 * min(x.aval.dtype.itemsize for eqn in dots for x in eqn.invars)}" == row.matmuls


@pytest.mark.slow
def test_only_missing_runs_are_trained(tmp_path, monkeypatch, capsys):
    results, plot = tmp_path / "results.json", tmp_path / "curves.png"
    flags = [f"--{name.replace('_', '-')}={number}" for name, number in TINY.items()]
    flags += [f"--results={results}", f"--plot={plot}"]
    monkeypatch.setattr(tool, "ROWS", tool.ROWS[:1])
    tool.main([*flags, "--seeds=1"])
    saved = json.loads(results.read_text())
    saved["runs"][0]["loss"] = 100.0
    results.write_text(json.dumps(saved))
    tool.main([*flags, "--seeds=2"])
    first, second = json.loads(results.read_text())["runs"]
    assert first["loss"] == 100 > second["loss"]
    assert f"{second['loss']:.4f} to 100.0000" in capsys.readouterr().out
    assert plot.read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit):
        tool.main([*flags, "--steps=5"])
    assert "Give another --results file" in capsys.readouterr().err


def test_one_flag_gives_the_papers_model(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    _, args = tool.parse(["--paper", "tokens.npy"])
    settings = tool.Settings(**{name: getattr(args, name) for name in tool.SIZE})
    params = jax.eval_shape(lambda: tool.GPT.init(jax.random.key(0), tool.paper_setup.VOCABULARY, settings))
    assert sum(x.size for x in jax.tree.leaves(params)) // 10**6 == 168
    assert settings.batch_size * settings.context == 32768
    assert settings.steps * 32768 == pytest.approx(800e6, rel=1e-4)


@pytest.mark.slow
def test_a_token_file_is_trained_on(tmp_path, monkeypatch):
    tokens, results = np.arange(4000) % 7 + 1, tmp_path / "results.json"
    np.save(tmp_path / "tokens.npy", tokens)
    tokens.astype("<u2").tofile(tmp_path / "tokens.bin")
    monkeypatch.setattr(tool, "ROWS", tool.ROWS[-1:])
    flags = ["--steps=30", "--batch-size=4", "--layers=1", "--width=32", "--context=8", "--learning-rate=0.03"]
    for name in ("tokens.npy", "tokens.bin"):  # the same tokens, so the second call finds its run done
        tool.main(["--paper", str(tmp_path / name), *flags, f"--results={results}", f"--plot={tmp_path / 'a.png'}"])
    (run,) = json.loads(results.read_text())["runs"]
    assert run["loss"] < np.log(7)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.txt", lambda path: path.write_text("words"), "no token file"),
        ("a.npy", lambda path: None, "Cannot read"),
        ("a.npy", lambda path: path.write_text("1 2 3"), "Cannot read"),
        ("a.npy", lambda path: np.save(path, np.ones(99)), "no array of integers"),
        ("a.npy", lambda path: np.save(path, np.arange(-1, 99)), "ids from -1"),
        ("a.npy", lambda path: np.save(path, np.arange(3)), "has 3 tokens"),
        ("a.bin", lambda path: np.arange(99, dtype="<i4").tofile(path), "32-bit"),
    ],
)
def test_a_bad_token_file_is_refused(tmp_path, capsys, name, write, message):
    write(tmp_path / name)
    with pytest.raises(SystemExit):
        tool.main(["--paper", str(tmp_path / name), "--context=4"])
    assert message in capsys.readouterr().err
