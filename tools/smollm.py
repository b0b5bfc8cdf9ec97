"""The pretrained model that the tools measure on."""

import numpy as np

import jax_scalify as jsa
from jax_scalify.nn._llama.files import ModelFiles

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(name: str = MODEL) -> jsa.nn.Llama:
    """The model of that name on Hugging Face, in plain float32."""
    return jsa.nn.Llama.load(name)


def tokenize(text: str, name: str = MODEL) -> np.ndarray:
    return np.array(ModelFiles.find(name).tokenizer().encode(text).ids, np.int32)
