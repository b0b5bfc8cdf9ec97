"""Run a pretrained PyTorch model under Scalify, through torchax. It needs torch, torchax and transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchax
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import jax_scalify as jsa

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REVIEWS = [
    "A warm and very funny film.",
    "Dull, and far too long.",
    "I would see it again.",
    "The plot makes no sense.",
]
SAMPLES = [
    f"The {part} {verdict}."
    for part in ("acting", "script", "music", "ending", "story of the two sisters", "first hour", "camera work", "cast")
    for verdict in ("is a delight", "falls flat", "kept me awake for days", "is neither good nor bad")
]


class Classifier(torch.nn.Module):
    """Gives the logits alone, since JAX does not know the class that Transformers returns."""

    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(NAME, attn_implementation="eager")

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        # Transformers takes a mask of four axes as it is. It would read the values of any other.
        bias = (1 - mask[:, None, None, :].float()) * torch.finfo(torch.float32).min
        return self.model(input_ids=tokens, attention_mask=bias).logits


def main() -> None:
    tokenizer, module = AutoTokenizer.from_pretrained(NAME), Classifier().eval()

    def encode(texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        encoded = tokenizer(texts, padding="max_length", max_length=16, return_tensors="np")
        return encoded["input_ids"].astype(np.int32), encoded["attention_mask"].astype(np.int32)

    batch = encode(REVIEWS)
    with torch.no_grad():
        wanted = module(*map(torch.from_numpy, batch)).numpy()

    weights, apply = torchax.extract_jax(module)

    def forward(weights: dict[str, jax.Array], batch: tuple[jax.Array, jax.Array]) -> jax.Array:
        return apply(weights, tuple(map(jnp.asarray, batch)))

    compressed = jsa.fp8.compress(forward, weights, [encode(SAMPLES)], "int4", block=128)
    runs = {
        "FP16": (jsa.scalify(forward), jsa.quantize(weights, jnp.float16)),
        "FP8": (jsa.fp8.autocast(forward), weights),
        "INT4": (jsa.scalify(forward), compressed),
    }
    for name, (fun, stored) in runs.items():
        with jsa.ScalifyConfig(gpu_rounding=True):
            logits = np.asarray(jax.jit(fun)(stored, batch))
        error = np.linalg.norm(logits - wanted) / np.linalg.norm(wanted)
        megabytes = sum(x.nbytes for x in jsa.tree.leaves(stored)) / 1e6
        print(f"{name}: {megabytes:.0f} MB, labels {logits.argmax(1).tolist()}, {error:.2%} off PyTorch's logits")


if __name__ == "__main__":
    main()
