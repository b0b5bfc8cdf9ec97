"""The command `scalify finetune`: its flags. The work is imported once they have passed."""

import argparse
import dataclasses
from pathlib import Path

from jax_scalify.nn._commands import MODEL_HELP, integer, positive_number, run_job
from jax_scalify.nn._finetune import settings
from jax_scalify.nn._finetune.resume import Saved
from jax_scalify.nn._finetune.settings import Settings
from jax_scalify.nn._train import board
from jax_scalify.nn._train.options import add_checkpoints


def main(argv: list[str]) -> int:
    """Fine-tune a Llama-family model on text or on chats, and write it for Transformers."""
    parser = _make_parser()

    def finetune() -> int:
        args = parser.parse_args(argv)
        saved = None
        if args.resume:
            saved = Saved.read(args.resume)
            args = parser.parse_args(argv, argparse.Namespace(**dataclasses.asdict(saved.settings)))
            args.save = args.save or args.resume
        if args.rank and not args.lora:
            parser.error("--rank applies to adapters; add --lora")
        if (args.save_every or args.stop_after) and not args.save:
            parser.error("--save-every and --stop-after need a file; add --save FILE")

        from jax_scalify.nn._finetune import job

        return job.run(args, saved)

    return run_job("finetune", finetune, interrupted="interrupted. OUT was not written.")


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scalify finetune", description=main.__doc__, allow_abbrev=False
    )
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "data",
        type=Path,
        metavar="DATA",
        help='plain text, or JSON Lines with a list of "messages" on each line; at most 1 GiB',
    )
    parser.add_argument("out", type=Path, metavar="OUT", help="a new or empty folder")
    parser.add_argument(
        "--encoding", metavar="NAME", help="of DATA (default: detect UTF-8, UTF-16 or UTF-32)"
    )
    training = parser.add_argument_group("training")
    training.add_argument(
        "--lora",
        action="store_true",
        help="train adapters on a 4-bit base (default: all weights, with FP8 products)",
    )
    steps = f"{settings.EPOCHS} passes over DATA, up to {settings.MOST_STEPS}"
    rates = f"{settings.LEARNING_RATE}, or {settings.ADAPTERS_LEARNING_RATE} with --lora"
    for name, convert, meaning, default in [
        ("rank", integer(1), "of the adapters", settings.RANK),
        ("steps", integer(1), "optimizer steps", steps),
        ("batch_size", integer(1), "examples in a step, over all devices", Settings.batch_size),
        ("learning_rate", positive_number, "at the peak of the schedule", rates),
        ("context", integer(2), "the most tokens in an example", Settings.context),
        ("seed", integer(0), "of the batches and the adapters", Settings.seed),
    ]:
        training.add_argument(
            "--" + name.replace("_", "-"),
            type=convert,
            default=getattr(Settings, name),
            metavar="N",
            help=f"{meaning} (default: {default})",
        )
    board.add_flag(parser)
    add_checkpoints(parser)
    return parser
