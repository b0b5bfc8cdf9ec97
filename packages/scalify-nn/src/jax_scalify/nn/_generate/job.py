"""The steps of `scalify generate`. The text goes to stdout, and all else to stderr."""

import argparse
import sys
import time

import jax
import numpy as np

from jax_scalify.nn._commands import about, printable
from jax_scalify.nn._generate.decoding import Decoder
from jax_scalify.nn._generate.sampling import Sampling
from jax_scalify.nn._llama.architecture import Architecture
from jax_scalify.nn._llama.chat import Chat
from jax_scalify.nn._llama.files import ModelFiles
from jax_scalify.nn._llama.model import in_16_bits, on_host

_LONGEST_CHARACTER = 4  # tokens of one byte each


def run(args: argparse.Namespace) -> None:
    """Print the model's answer as it comes. The weights are fetched once all else has passed."""
    with about(f"cannot generate from {args.model}"):
        files = ModelFiles.find(args.model)
        architecture = Architecture.from_config(files.config())
        chat = Chat(files, architecture.vocabulary)
        sampling = Sampling.of(vars(args), files.optional_json("generation_config.json"))
        prompt = _prompt(args, chat, architecture.context)
        with files.weights(architecture) as weights:
            model = jax.device_put(on_host(architecture, weights, in_16_bits))

        most = min(args.max_tokens, architecture.context - len(prompt))
        decoder = Decoder(model, len(prompt) + most, args.cache)
        random = np.random.default_rng(args.seed)
        stream, stops, seen = _Stream(chat, prompt), chat.stop_tokens(), set(prompt)
        logits = decoder.feed(prompt)
        start = time.perf_counter()
        for count in range(1, most + 1):
            token = sampling.choose(logits, seen, random)
            if token in stops:
                break
            stream.add(token)
            seen.add(token)
            if count < most:
                logits = decoder.feed([token])
        seconds = time.perf_counter() - start
    stream.close()
    _show_summary(args, len(prompt), count, seconds, has_ended=token in stops)


def _prompt(args: argparse.Namespace, chat: Chat, context: int) -> list[int]:
    for text in (args.prompt, args.system or ""):
        if text != text.encode("utf-8", "ignore").decode():
            raise ValueError("the prompt is not valid text. Set the terminal's encoding to UTF-8.")
    if args.system is not None and chat.template is None:
        raise ValueError("it has no chat template, which --system needs. Leave that flag out.")
    if args.raw or chat.template is None:
        tokens = chat.opening() + chat.text_tokens(args.prompt)
    else:
        messages = [{"role": "user", "content": args.prompt}]
        if args.system is not None:
            messages.insert(0, {"role": "system", "content": args.system})
        tokens = chat.prompt(messages)
    if not tokens:
        raise ValueError("the prompt has no tokens. Give some text to continue.")
    if len(tokens) >= context:
        raise ValueError(
            f"the prompt has {len(tokens)} tokens, and the model takes {context} with its answer. "
            "Shorten the prompt."
        )
    if chat.template is None and not args.raw:
        print("The model has no chat template, so it continues the prompt.", file=sys.stderr)
    return tokens


class _Stream:
    """Prints the text of tokens as soon as they make whole characters.

    A token's text can depend on the one before it, as a leading space does.
    """

    def __init__(self, chat: Chat, prompt: list[int]) -> None:
        self._chat = chat
        self._before = prompt[-_LONGEST_CHARACTER:]
        self._waiting: list[int] = []

    def add(self, token: int) -> None:
        self._waiting.append(token)
        text = self._text()
        is_unfinished = text.endswith("\N{REPLACEMENT CHARACTER}")
        if text and not (is_unfinished and len(self._waiting) < 2 * _LONGEST_CHARACTER):
            print(printable(text), end="", flush=True)
            self._before, self._waiting = self._waiting, []

    def close(self) -> None:
        print(printable(self._text()), flush=True)

    def _text(self) -> str:
        known = self._chat.decode(self._before)
        return self._chat.decode(self._before + self._waiting)[len(known) :]


def _show_summary(
    args: argparse.Namespace, prompt: int, count: int, seconds: float, has_ended: bool
) -> None:
    summary = f"\n{count} tokens after a prompt of {prompt}"
    if count > 1:  # The first token comes with the prompt.
        summary += f", {(count - 1) / seconds:.1f} tokens a second"
    if not has_ended:
        limit = "--max-tokens" if count == args.max_tokens else "the model's longest text"
        summary += f". It stopped at {limit}"
    print(f"{summary}.", file=sys.stderr)
