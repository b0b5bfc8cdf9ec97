"""`export`. The bytes are checked against the layouts' definitions, and Transformers reads them in a slow test."""

import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from support import normal, value

import jax_scalify as jsa
from jax_scalify.nn import export, load
from jax_scalify.nn._checkpoint import exporting

W = normal(0, 160, 256)
ROW = jsa.from_codes(np.ones((2, 8), np.int8), np.full((2, 1), 0.5, np.float32), block_shape=(1, -1))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def stored(folder):
    files = [safetensors.deserialize(file.read_bytes()) for file in folder.glob("*.safetensors")]
    return {name: (x["dtype"], tuple(x["shape"]), bytes(x["data"])) for file in files for name, x in file}


def settings(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("storage", "blocks", "kind", "strategy", "tensors"),
    [
        ("e4m3", None, "float", "tensor", {"": ("F8_E4M3", (160, 256)), "_scale": ("F32", (1,))}),
        ("e4m3", (1, -1), "float", "channel", {"": ("F8_E4M3", (160, 256)), "_scale": ("F32", (160, 1))}),
        ("e4m3", (128, 128), "float", "block", {"": ("F8_E4M3", (160, 256)), "_scale": ("F32", (2, 2))}),
        (
            "int8",
            (1, -1),
            "pack",
            "channel",
            {"_packed": ("I32", (160, 64)), "_scale": ("F32", (160, 1)), "_shape": ("I64", (2,))},
        ),
        (
            "int4",
            None,
            "pack",
            "group",
            {"_packed": ("I32", (160, 32)), "_scale": ("F32", (160, 2)), "_shape": ("I64", (2,))},
        ),
        (
            "nvfp4",
            None,
            "nvfp4-pack",
            "tensor_group",
            {"_packed": ("U8", (160, 128)), "_scale": ("F8_E4M3", (160, 16)), "_global_scale": ("F32", (1,))},
        ),
        ("mxfp4", None, "mxfp4-pack", "group", {"_packed": ("U8", (160, 128)), "_scale": ("U8", (160, 8))}),
        ("mxfp8", None, "mxfp8", "group", {"": ("F8_E4M3", (160, 256)), "_scale": ("U8", (160, 8))}),
    ],
)
def test_each_scheme_has_its_tensors_and_comes_back_bit_for_bit(out, storage, blocks, kind, strategy, tensors):
    x = jsa.quantize(W, storage, block_shape=blocks)
    export(out, {"fc": {"weight": x}}, config={"model_type": "toy"})
    assert {name.removeprefix("fc.weight"): y[:2] for name, y in stored(out).items()} == tensors
    (group,) = settings(out)["config_groups"].values()
    assert (settings(out)["format"], group["weights"]["strategy"]) == (f"{kind}-quantized", strategy)
    assert (group["targets"], group["input_activations"], settings(out)["ignore"]) == (["Linear"], None, ["lm_head"])
    back = load(out)["fc.weight"]
    assert back.block_shape == x.block_shape
    assert [y.tobytes() for y in jax.tree.leaves(back)] == [y.tobytes() for y in jax.tree.leaves(x)]


def test_the_order_of_the_bits(out):
    fp4 = np.array([[1, -6] * 8], jnp.float4_e2m1fn)
    inner = jsa.from_codes(np.ones((1, 1), jnp.float8_e4m3fn), 0.25)
    tensors = {
        "a.weight": jsa.from_codes(np.arange(-8, 1).astype(jnp.int4)[None], 1.0),
        "b.weight": jsa.from_codes(fp4, inner, block_shape=(1, 16)),
    }
    export(out, tensors, strict=False)
    found = {name: x[2] for name, x in stored(out).items()}
    assert found["a.weight_packed"] == np.array([0x76543210, 8], "<u4").tobytes()
    assert (found["b.weight_packed"], found["b.weight_global_scale"]) == (b"\xf2" * 8, np.float32(4).tobytes())
    assert settings(out)["format"] == "mixed-precision"
    assert [group["targets"] for group in settings(out)["config_groups"].values()] == [["a"], ["b"]]
    assert value(load(out)["a.weight"]).tolist() == [list(range(-8, 1))]


def nvfp4(outer):
    inner = jsa.internal.assemble(np.ones((2, 2), jnp.float8_e4m3fn), np.float32(outer), jnp.float32)
    return jsa.internal.assemble(np.ones((2, 32), jnp.float4_e2m1fn), inner, jnp.float32, (1, 16))


def test_an_outer_scale_that_two_reciprocals_would_change_comes_back(out):
    outer = next(x for x in np.float32(np.linspace(1.5, 2, 50)) if 1 / (1 / x) != x)
    export(out, {"fc.weight": nvfp4(outer)})
    assert load(out)["fc.weight"].scale.scale == outer


def test_fused_layers_under_different_outer_scales_are_refused(tmp_path):
    qkv = jsa.quantize(W, "nvfp4")
    export(tmp_path / "a", {"x.q_proj.weight": qkv[:96], "x.k_proj.weight": qkv[96:], "x.up_proj.weight": nvfp4(3)})
    with pytest.raises(ValueError, match=r"vLLM.*gate_proj.weight, x.up_proj.*concatenation"):
        export(tmp_path / "b", {"x.gate_proj.weight": nvfp4(2), "x.up_proj.weight": nvfp4(3)})


def test_scales_take_the_models_dtype_only_where_that_is_exact(out):
    tensors = {"a.weight": ROW, "b.weight": jsa.from_codes(ROW.data, ROW.scale * 0.6, block_shape=(1, -1))}
    with pytest.raises(ValueError, match=r"'b.weight'.*bfloat16.*from_codes"):
        export(out, tensors, {"torch_dtype": "bfloat16"})
    x = jsa.quantize(W, "int4")
    x = jsa.from_codes(x.data, x.scale.astype("bfloat16").astype("float32"), block_shape=x.block_shape)
    export(out.with_name("rounded"), {"a.weight": x}, {"torch_dtype": "bfloat16"})
    export(out, tensors, {"torch_dtype": "bfloat16"}, strict=False)
    assert [stored(out)[f"{name}_scale"][0] for name in tensors] == ["BF16", "F32"]
    assert (load(out)["b.weight"].scale == np.float32(0.3)).all()


def test_a_weight_no_larger_than_a_block_joins_the_scheme_of_the_others(tmp_path):
    for storage, blocks, key, size in [
        ("int4", (1, 64), "group_size", 64),
        ("e4m3", (64, 64), "block_structure", [64, 64]),
    ]:
        tensors = jsa.quantize(
            {"a.weight": W[:32, :64], "b.weight": W[:32], "c.weight": W}, storage, block_shape=blocks
        )
        export(tmp_path / storage, tensors)
        (group,) = settings(tmp_path / storage)["config_groups"].values()
        assert group["weights"][key] == size
        jax.tree.map(np.testing.assert_array_equal, *(jax.tree.leaves(x) for x in (load(tmp_path / storage), tensors)))


def test_fine_grained_fp8(out):
    x = jsa.quantize(W, "e4m3", block_shape=(128, 128))
    with pytest.raises(ValueError, match="partial blocks"):
        export(out, {"fc.weight": x}, layout="fp8")
    export(out, {"fc.weight": x, "gate.weight": W}, layout="fp8", strict=False)
    assert stored(out)["fc.weight_scale_inv"] == ("F32", (2, 2), x.scale.tobytes())
    assert (settings(out)["weight_block_size"], settings(out)["modules_to_not_convert"]) == (
        [128, 128],
        ["gate", "lm_head"],
    )
    np.testing.assert_array_equal(value(load(out)["fc.weight"]), value(x))


def test_static_and_dynamic_activations(out):
    tensors = {"a.weight": ROW, "b.weight": ROW, "b.input_scale": 0.25, "c.weight": nvfp4(1), "c.input_scale": 0.25}
    export(out, tensors, activations="dynamic")
    found = [group["input_activations"] for group in settings(out)["config_groups"].values()]
    assert [(x["strategy"], x["dynamic"]) for x in found] == [
        ("token", True),
        ("tensor", False),
        ("tensor_group", "local"),
    ]
    assert (load(out)["b.input_scale"].tolist(), load(out)["c.input_global_scale"].tolist()) == ([0.25], [4])


def test_shards_keep_a_weight_with_its_scale_and_the_config_is_kept(out, tmp_path):
    (tmp_path / "config.json").write_text('{"vocab_size": 7, "quantization_config": {"quant_method": "awq"}}')
    export(out, {"a.weight": ROW, "b.weight": ROW, "c.bias": np.ones(9, np.float32)}, tmp_path, max_shard_bytes=30)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"] == {"total_size": 116}
    assert [int(file[10]) for file in index["weight_map"].values()] == [1, 1, 1, 2, 2, 2, 3]
    with safetensors.safe_open(out / "model-00003-of-00003.safetensors", "numpy") as file:
        assert (file.metadata()["format"], file.keys()) == ("pt", ["c.bias"])
    assert json.loads((out / "config.json").read_text())["vocab_size"] == 7
    assert settings(out)["quant_method"] == "compressed-tensors"


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: jsa.quantize(W, "nf4"), {}, "table of levels.*int4"),
        (lambda: jsa.quantize(W, "e5m2"), {}, "float8_e5m2 data.*e4m3"),
        (lambda: jsa.quantize(W, "nvfp4").T, {}, r"first axis.*x\.T"),
        (lambda: jsa.quantize(W, "int8", block_shape=(-1, 1)), {}, r"first axis.*x\.T"),
        (lambda: jsa.quantize(W[:, :192], "int4"), {}, r"192 inputs.*block_shape=\(1, 64\)"),
        (lambda: jsa.quantize(W, "nvfp4", block_shape=(16, 16)), {}, r"NVFP4 in \(1, 16\)"),
        (lambda: jsa.quantize(W, "int8", block_shape=(32, 32)), {}, "by rows or in groups"),
        (lambda: jsa.quantize(W.at[0, 0].set(np.nan), "e4m3"), {}, "NaN"),
        (lambda: jsa.quantize(W.at[0, 0].set(np.inf), "int4"), {}, "NaN"),
        (lambda: ROW[None], {}, "stack"),
        (lambda: ROW[0], {}, "exclude="),
        (lambda: W.astype(jnp.float8_e4m3fn), {}, "plain array of float8"),
        (lambda: jsa.quantize(W, "e4m3"), {"layout": "fp8"}, r"block_shape=\(128, 128\)"),
        (lambda: jsa.quantize(W, "int4"), {"activations": "dynamic"}, "Leave out activations="),
        (lambda: ROW, {"layout": "gguf"}, 'Use "compressed-tensors".*"fp8"'),
    ],
)
def test_what_does_not_fit_is_refused_before_anything_is_written(out, make, options, message):
    with pytest.raises(ValueError, match=message):
        export(out, {"fc.weight": make()}, **options)
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"model.embed_tokens.weight": ROW}, "linear layers"),
        ({"lm_head.weight": ROW}, "ties it"),
        ({"fc.kernel": ROW}, "LAYER.weight"),
        ({"fc.weight": ROW, "fc.weight_scale": 1.0}, "a part of"),
        ({"fc.weight": ROW, "fc": {"weight": ROW}}, "name is taken"),
        ({"fc.weight": ROW, "fc.input_scale": 0.0}, "finite and positive"),
        ({}, "nothing to export"),
    ],
)
def test_names_that_an_engine_would_misread(out, tensors, message):
    with pytest.raises(ValueError, match=message):
        export(out, tensors, {"tie_word_embeddings": True})


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(("owner", "step"), [(exporting, "write_file"), (os, "replace")])
def test_an_interrupted_export_leaves_nothing(out, monkeypatch, exists, owner, step):
    real, calls = getattr(owner, step), []
    last = 2 if step == "write_file" else 4 if exists else 1

    def interrupted(*args, **options):
        calls.append(step)
        if len(calls) == last:
            # A process that is killed here leaves the folder as it is now.
            with pytest.raises((ValueError, FileNotFoundError)):
                load(out)
            raise KeyboardInterrupt
        return real(*args, **options)

    if exists:
        out.mkdir()
    monkeypatch.setattr(owner, step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        export(out, {"a.weight": ROW, "b.weight": ROW}, max_shard_bytes=1)
    assert list(out.parent.rglob("*")) == [out] * exists


def test_nothing_is_overwritten(out, monkeypatch):
    out.mkdir()
    monkeypatch.chdir(out)
    export(".", {"a.weight": ROW})
    before = stored(out)
    with pytest.raises(ValueError, match="not empty"):
        export(out, {"b.weight": ROW})
    with pytest.raises(ValueError, match="is a file"):
        export(out / "config.json" / "model", {"b.weight": ROW})
    assert stored(out) == before and len(os.listdir()) == 3
