"""Train the model of `scalify train` with each recipe, and print the held-out losses as a Markdown table."""

import argparse
import statistics
from dataclasses import replace

from jax_scalify.fp8 import Recipe
from jax_scalify.nn._train import text
from jax_scalify.nn._train.corpus import Corpus
from jax_scalify.nn._train.loop import Run
from jax_scalify.nn._train.settings import Settings


def losses(precision: str, corpus: Corpus, settings: Settings, seeds: int) -> list[float]:
    """The held-out loss for each seed. One run serves them all, so the step is compiled once."""
    run, found = Run(precision, corpus, settings), []
    for seed in range(seeds):
        seeded = replace(settings, seed=seed)
        run.restart(corpus, seeded)
        for step in range(settings.steps):
            run.advance(corpus.batch(seeded, step))
        found.append(run.held_out_loss(corpus, seeded))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=Recipe.names(), help="default: all")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--layers", type=int, default=Settings.layers)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.recipes) - set(Recipe.names()):
        parser.error(f"unknown recipes {sorted(unknown)}; choose from {', '.join(Recipe.names())}")
    settings = Settings(steps=args.steps, layers=args.layers)
    corpus = Corpus.from_text(text.python_documentation(), settings.context, "Python's documentation")
    reference = losses("fp32", corpus, settings, args.seeds)

    def row(name: str, found: list[float]) -> None:
        mean = statistics.fmean(found)
        change = "" if found is reference else f"{mean / statistics.fmean(reference) - 1:+.2%}"
        print(f"| {name} | {mean:.3f} ({min(found):.3f} to {max(found):.3f}) | {change} |", flush=True)

    print("| Recipe | Held-out loss | Against FP32 |\n| --- | --- | --- |")
    row("FP32", reference)
    for name in args.recipes:
        row(f'`"{name}"`', losses("fp8", corpus, replace(settings, recipe=name), args.seeds))


if __name__ == "__main__":
    main()
