"""Choosing the next token from its logits, as Transformers does for the same settings."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

_CUTS = ("top_k", "top_p", "min_p")
_USUAL_TOP_K = 50  # of a model that samples and does not say


@dataclass(frozen=True)
class Sampling:
    """The flags of these names. A temperature of 0 takes the likeliest token."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @classmethod
    def of(cls, flags: Mapping[str, Any], defaults: Mapping[str, Any]) -> Self:
        """The flags that are given, and a generation_config.json's `defaults` for the others."""
        names = [each.name for each in fields(cls)]
        stated = {name: defaults[name] for name in names if defaults.get(name) is not None}
        for name, value in stated.items():
            is_number = type(value) in (int, float) and 0 <= value < math.inf
            if not is_number or (name == "repetition_penalty" and value == 0):
                raise ValueError(
                    f"its generation_config.json sets {name} to {value!r}. Give it a positive "
                    "number, or remove it."
                )
        given = {name: flags[name] for name in names if flags.get(name) is not None}
        if defaults.get("do_sample"):
            stated.setdefault("top_k", _USUAL_TOP_K)
        elif not any(name in given for name in _CUTS):
            stated["temperature"] = 0.0
        return cls(**stated | given)

    def choose(self, logits: np.ndarray, seen: Collection[int], random: np.random.Generator) -> int:
        """The next token, after a text that holds the tokens `seen`."""
        if not np.isfinite(logits).all():
            raise ValueError("its predictions are not finite. Check its weights and its config.")
        if self.repetition_penalty != 1:
            logits = logits.copy()
            own = logits[list(seen)]
            penalty = self.repetition_penalty
            logits[list(seen)] = np.where(own > 0, own / penalty, own * penalty)
        if self.temperature == 0:
            return int(logits.argmax())

        tokens = np.arange(len(logits))
        if 0 < self.top_k < len(logits):
            tokens = np.argpartition(-logits, int(self.top_k))[: int(self.top_k)]
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens] - logits.max()).astype(np.float64) / self.temperature)
        if self.top_p < 1:
            order = np.argsort(-weights)
            count = np.searchsorted(np.cumsum(weights[order]), self.top_p * weights.sum()) + 1
            tokens, weights = tokens[order[:count]], weights[order[:count]]
        weights = np.where(weights >= min(self.min_p, 1), weights, 0)
        return int(random.choice(tokens, p=weights / weights.sum()))
