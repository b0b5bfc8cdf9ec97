import functools
import runpy
import statistics
from pathlib import Path

import pytest

import jax_scalify as jsa
from jax_scalify.nn._train import text
from jax_scalify.nn._train.command import main
from jax_scalify.nn._train.corpus import Corpus
from jax_scalify.nn._train.settings import Settings


@functools.cache
def mean_loss(precision, recipe="current"):
    losses = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "recipe_losses.py"))["losses"]
    settings = Settings(steps=150, layers=1, width=32, recipe=recipe)
    corpus = Corpus.from_text(text.python_documentation(), settings.context, "Python's documentation")
    with jsa.ScalifyConfig(gpu_rounding=True):
        return statistics.fmean(losses(precision, corpus, settings, seeds=3))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["delayed", "propagated", "mxfp8"])
def test_an_8_bit_recipe_trains_as_well_as_fp32_with_a_gpu_s_roundings(recipe):
    assert mean_loss("fp32") < 3  # the frequencies of characters alone give more
    assert mean_loss("fp8", recipe) != mean_loss("fp32")
    assert mean_loss("fp8", recipe) == pytest.approx(mean_loss("fp32"), rel=0.02)


@pytest.mark.parametrize(
    ("arguments", "message"), [("--recipe fast", "delayed"), ("--recipe row --precision fp16", "add fp8")]
)
def test_the_command_refuses_a_recipe_that_it_cannot_use(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err
