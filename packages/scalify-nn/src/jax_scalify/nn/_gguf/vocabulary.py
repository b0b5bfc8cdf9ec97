"""A tokenizer.json in llama.cpp's terms.

llama.cpp has its own tokenizers. A file names one and lists its tokens, so a tokenizer that none of
them equals is refused.
"""

import re
from dataclasses import dataclass
from typing import Any

from jax_scalify.nn._llama.chat import Chat
from jax_scalify.nn._llama.files import library

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # which stands for a space in SentencePiece
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_LOWEST_SCORE = -1e9
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|\p{{N}}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name for each way to split a text before the merges.
_SPLITS = {
    ("bytes in words",): "gpt-2",
    ("each digit", "bytes in words"): "smollm",
    (_WORDS + r"\p{N}{1,3}" + _REST, "bytes"): "llama-bpe",
    (_WORDS + r"\p{N}" + _REST, "bytes"): "qwen2",
    (_TEKKEN, "bytes"): "tekken",
}
_REMEDY = "Write a folder instead, and convert it with llama.cpp's convert_hf_to_gguf.py"


@dataclass(frozen=True)
class Vocabulary:
    """What a GGUF file says of its tokenizer.

    Attributes:
        chat: The tokenizer.
        tokens: The text of each token of the model.
        kinds: The `gguf.TokenType` of each.
        merges: The pairs that are joined, the first one first.
        split: The name of a byte-level tokenizer's split, or None for SentencePiece's kind.
        adds_space: Whether SentencePiece's kind puts a space before the text.
    """

    chat: Chat
    tokens: list[str]
    kinds: list[int]
    merges: list[list[str]]
    split: str | None
    adds_space: bool

    @staticmethod
    def of(chat: Chat, size: int) -> "Vocabulary":
        """The vocabulary of a model that has `size` tokens."""
        description = chat.description
        model = description["model"]
        is_plain = not (model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"))
        if model.get("type", "BPE") != "BPE" or not is_plain:
            raise ValueError(f"its tokenizer is no plain BPE, as llama.cpp needs. {_REMEDY}.")
        splits = _steps(description.get("pre_tokenizer"), "pretokenizers")
        normalizers = _steps(description.get("normalizer"), "normalizers")
        split = _SPLITS.get(tuple(map(_described, splits)))
        if split is None:
            is_known = all(map(_only_marks_spaces, [*splits, *normalizers]))
        else:
            is_known = all(step["type"] == "NFC" for step in normalizers)
        if not is_known:
            raise ValueError(f"its tokenizer splits text in a way that is not known. {_REMEDY}.")
        tokens, kinds = _tokens(description, size, is_by_bytes=split is not None)
        merges = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
        adds_space = any(map(_adds_space, [*splits, *normalizers]))
        return Vocabulary(chat, tokens, kinds, merges, split, adds_space)

    def write(self, writer: Any) -> None:
        if self.split is None:
            writer.add_tokenizer_model("llama")
            writer.add_tokenizer_pre("default")
            writer.add_token_scores(self._scores())
            writer.add_add_space_prefix(self.adds_space)
        else:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self.split)
            writer.add_token_merges([" ".join(pair) for pair in self.merges])
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.kinds)

        opening = self.chat.opening()
        named = {name: self.chat.token(f"{name}_token") for name in ("bos", "eos", "unk", "pad")}
        if opening:
            named["bos"] = opening[0]
        for name, token in named.items():
            if token is not None:
                getattr(writer, f"add_{name}_token_id")(token)
        other_stops = self.chat.stop_tokens() - {named["eos"]}
        if other_stops and max(other_stops) < len(self.tokens):
            writer.add_eot_token_id(max(other_stops))
        writer.add_add_bos_token(bool(opening))
        if self.chat.template is not None:
            writer.add_chat_template(self.chat.template)

    def _scores(self) -> list[float]:
        """SentencePiece joins the pair whose result has the highest score: the earliest merge."""
        scores: dict[str, float] = {}
        for rank, pair in enumerate(self.merges):
            scores.setdefault("".join(pair).replace(" ", _SPACE), -float(rank))
        return [scores.get(token, _LOWEST_SCORE) for token in self.tokens]


def _steps(stated: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if stated is None:
        return []
    return stated[key] if stated["type"] == "Sequence" else [stated]


def _described(step: dict[str, Any]) -> str:
    """A step of a pre-tokenizer, as `_SPLITS` writes it."""
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return "bytes in words" if step.get("use_regex", True) else "bytes"
    if step["type"] == "Digits" and step.get("individual_digits"):
        return "each digit"
    if step["type"] == "Split" and step["behavior"] == "Isolated" and not step.get("invert"):
        return step["pattern"].get("Regex", "unknown")
    return "unknown"


def _only_marks_spaces(step: dict[str, Any]) -> bool:
    if step["type"] == "Replace":
        return step["pattern"] == {"String": " "} and step["content"] == _SPACE
    return _SPACE in (step.get("replacement"), step.get("prepend"))


def _adds_space(step: dict[str, Any]) -> bool:
    if step["type"] == "Metaspace":
        return step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
    return step["type"] == "Prepend"


def _tokens(description: dict[str, Any], size: int, is_by_bytes: bool) -> tuple[list, list]:
    """The text and the kind of each token. A model may have more rows than its tokenizer has."""
    kind = library("gguf").TokenType
    found = {token: (f"[PAD{token}]", kind.UNUSED) for token in range(size)}
    for text, token in description["model"]["vocab"].items():
        if is_by_bytes:
            found[token] = text, kind.NORMAL
        else:
            is_byte = _BYTE.fullmatch(text)
            found[token] = text.replace(" ", _SPACE), kind.BYTE if is_byte else kind.NORMAL
    for added in description.get("added_tokens") or []:
        own = kind.CONTROL if added.get("special") else kind.USER_DEFINED
        if not is_by_bytes and added["content"] == description["model"].get("unk_token"):
            own = kind.UNKNOWN
        found[added["id"]] = added["content"], own
    if len(found) > size:
        raise ValueError(
            f"its tokenizer has the token {max(found)}, and it has {size}. Copy the model again."
        )
    return [text for text, _ in found.values()], [int(own) for _, own in found.values()]
