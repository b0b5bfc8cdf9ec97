"""The command `scalify generate`: its flags. The work is imported once they have passed."""

import argparse

from jax_scalify.nn._commands import MODEL_HELP, integer, number, positive_number, run_job

CACHES = ("float32", "int8", "fp8")


def main(argv: list[str]) -> int:
    """Answer a prompt with a Llama-family model."""
    parser = _make_parser()
    args = parser.parse_args(argv)
    if args.raw and args.system is not None:
        parser.error("--system needs the chat template, which --raw leaves out")

    def generate() -> None:
        from jax_scalify.nn._generate import job

        job.run(args)

    return run_job("generate", generate, interrupted="interrupted.")


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scalify generate", description=main.__doc__, allow_abbrev=False
    )
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("prompt", metavar="PROMPT", help="what the user says")
    parser.add_argument("--system", metavar="TEXT", help="a system message before the prompt")
    parser.add_argument(
        "--raw", action="store_true", help="continue the prompt, without the chat template"
    )
    parser.add_argument(
        "--max-tokens",
        "--max-new-tokens",
        type=integer(1),
        default=256,
        metavar="N",
        help="the most tokens to generate (default: %(default)s)",
    )
    parser.add_argument(
        "--cache",
        type=str.lower,
        choices=CACHES,
        default=CACHES[0],
        help="the format of the keys and values; the last two have 8 bits (default: %(default)s)",
    )
    sampling = parser.add_argument_group("sampling (default: the model's generation_config.json)")
    share = number(lambda x: 0 <= x <= 1, "from 0 to 1")
    for flag, convert, name, meaning in [
        (
            "--temperature",
            number(lambda x: x >= 0, "0 or more"),
            "T",
            "0 takes the likeliest token",
        ),
        ("--top-k", integer(0), "K", "draw from the K likeliest tokens; 0 for all"),
        ("--top-p", share, "P", "draw from the likeliest tokens that have this share together"),
        ("--min-p", share, "P", "leave out tokens below this share of the likeliest"),
        ("--repetition-penalty", positive_number, "R", "above 1, discourages earlier tokens"),
        ("--seed", integer(0), "N", "of the draws (default: a new one in each run)"),
    ]:
        sampling.add_argument(flag, type=convert, metavar=name, help=meaning)
    return parser
