"""Run `jsa.ops.check` on a pretrained ResNet-50 under `autocast`, and follow its advice.

The check sees a crop of each of scikit-learn's two photographs, and the advice is then measured on other crops.
"""

import argparse
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from sklearn.datasets import load_sample_images

import jax_scalify as jsa

MODEL = "microsoft/resnet-50"
DEPTHS = 3, 4, 6, 3
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
SIDE = 224


def load() -> dict[str, Any]:
    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"))

    def layer(name: str) -> dict[str, jax.Array]:
        norm = {
            key: tensors[f"{name}.normalization.{key}"] for key in ("weight", "bias", "running_mean", "running_var")
        }
        return jax.tree.map(
            jnp.asarray, {"kernel": tensors[f"{name}.convolution.weight"].transpose(2, 3, 1, 0), "norm": norm}
        )

    def block(stage: int, index: int) -> dict[str, Any]:
        name = f"resnet.encoder.stages.{stage}.layers.{index}"
        layers = {own: layer(f"{name}.layer.{i}") for i, own in enumerate(("reduce", "spatial", "expand"))}
        if index == 0:
            layers["shortcut"] = layer(f"{name}.shortcut")
        return layers

    return {
        "stem": layer("resnet.embedder.embedder"),
        "stages": [[block(stage, index) for index in range(depth)] for stage, depth in enumerate(DEPTHS)],
        "head": {
            "kernel": jnp.asarray(tensors["classifier.1.weight"].T),
            "bias": jnp.asarray(tensors["classifier.1.bias"]),
        },
    }


def convolve(layer: dict[str, Any], x: jax.Array, stride: int = 1) -> jax.Array:
    padding = [(layer["kernel"].shape[0] // 2,) * 2] * 2
    x = jax.lax.conv_general_dilated(
        x, layer["kernel"], (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    norm = layer["norm"]
    return (x - norm["running_mean"]) * jax.lax.rsqrt(norm["running_var"] + 1e-5) * norm["weight"] + norm["bias"]


def logits(params: dict[str, Any], images: jax.Array) -> jax.Array:
    x = jax.nn.relu(convolve(params["stem"], images, 2))
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)])
    for stage, blocks in enumerate(params["stages"]):
        for index, block in enumerate(blocks):
            stride = 2 if stage and not index else 1
            y = jax.nn.relu(convolve(block["reduce"], x))
            y = convolve(block["expand"], jax.nn.relu(convolve(block["spatial"], y, stride)))
            x = jax.nn.relu(y + (convolve(block["shortcut"], x, stride) if "shortcut" in block else x))
    return x.mean((1, 2)) @ params["head"]["kernel"] + params["head"]["bias"]


def crops(photographs: list[np.ndarray], count: int, seed: int) -> np.ndarray:
    random, found = np.random.default_rng(seed), []
    for index in range(count):
        photograph = photographs[index % len(photographs)]
        top, left = (random.integers(length - SIDE) for length in photograph.shape[:2])
        found.append(photograph[top : top + SIDE, left : left + SIDE])
    return (np.stack(found).astype(np.float32) / 255 - MEAN) / DEVIATION


def error(params: dict[str, Any], images: np.ndarray, recipe: jsa.fp8.Recipe) -> float:
    """The relative error of the logits under a recipe, with a GPU's roundings."""
    with jsa.ScalifyConfig(gpu_rounding=True):
        narrow = jax.jit(jsa.fp8.autocast(logits, recipe))(params, images)
    exact = jax.jit(logits)(params, images)
    return float(jnp.linalg.norm(narrow - exact) / jnp.linalg.norm(exact))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tolerance", type=float, default=0.1)
    parser.add_argument("--shortcuts", action="store_true", help="convert the shortcuts too")
    args = parser.parse_args()
    params, photographs = load(), load_sample_images().images
    recipe = jsa.fp8.Recipe(shortcuts=args.shortcuts)

    def step(params: dict[str, Any], images: jax.Array) -> tuple[dict[str, Any], jax.Array]:
        return params, jsa.fp8.autocast(logits, recipe)(params, images)

    found = jsa.ops.check(step, params, [crops(photographs, 2, seed=0)], tolerance=args.tolerance)
    print(found, flush=True)
    others = crops(photographs, 8, seed=1)
    advised = dataclasses.replace(recipe, exclude=found.recipe_exclude)
    before, after = (error(params, others, each) for each in (recipe, advised))
    print(f"On other crops the logits are {before:.1%} off, and {after:.1%} with that advice.")


if __name__ == "__main__":
    main()
