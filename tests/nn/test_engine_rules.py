"""What we write is what the engines run, and what we read is right or refused. No engine runs here."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file
from support import value

import jax_scalify as jsa
from jax_scalify.nn import export, load
from jax_scalify.nn._engines.serving import int4_support

E4M3 = jnp.float8_e4m3fn
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
PLAIN = np.ones((8, 256), np.float32)


def ones(dtype=E4M3, blocks=(1, -1), scale=1.0):
    grid = [1 if n < 0 else -(-size // n) for size, n in zip(PLAIN.shape, blocks, strict=True)]
    return jsa.from_codes(PLAIN.astype(dtype), np.full(grid, scale, np.float32), block_shape=blocks)


def whole(dtype=E4M3, scale=1.0):
    return jsa.from_codes(PLAIN.astype(dtype), scale)


def settings(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def test_int8_is_packed_unless_its_inputs_are_quantized(tmp_path):
    x = jsa.from_codes(np.int8([[-128, -1, 0, 127]] * 2), np.float32([[1], [2]]), block_shape=(1, -1))
    for activations, format in [(None, "pack-quantized"), ("dynamic", "int-quantized")]:
        export(tmp_path / format, {"fc.weight": x}, activations=activations)
        assert settings(tmp_path / format)["format"] == format
        np.testing.assert_array_equal(value(load(tmp_path / format)["fc.weight"]), value(x))
    assert load(tmp_path / "pack-quantized", raw=True)["fc.weight_packed"].tobytes() == b"\x00\x7f\x80\xff" * 2

    earlier = settings(tmp_path / "int-quantized")
    earlier["config_groups"]["group_0"]["input_activations"] = None  # as earlier releases wrote weights alone
    (tmp_path / "int-quantized/config.json").write_text(json.dumps({"quantization_config": earlier}))
    np.testing.assert_array_equal(value(load(tmp_path / "int-quantized")["fc.weight"]), value(x))


def test_a_quantized_head_is_among_the_targets(tmp_path):
    export(tmp_path, {"fc.weight": ones(), "lm_head.weight": ones()})
    assert settings(tmp_path)["config_groups"]["group_0"]["targets"] == ["Linear", "lm_head"]
    assert settings(tmp_path)["ignore"] == []


DYNAMIC = {"activations": "dynamic"}
STATIC = {"a.q_proj.input_scale": 1.0, "a.k_proj.input_scale": 2.0}
REFUSED = [
    (lambda: {"a.q_proj": ones(), "a.v_proj": ones(np.int8)}, {}, "int8 by channel.*fuse it"),
    (lambda: {"a.gate_proj": PLAIN, "a.up_proj": ones()}, {}, "not quantized"),
    (lambda: {"w1": ones(blocks=(4, 128)), "w3": PLAIN}, {"layout": "fp8"}, "not quantized"),
    (lambda: {"a.experts.0.down_proj": ones(), "a.experts.1.down_proj": PLAIN}, {}, "not quantized"),
    (lambda: {"a.q_proj": whole(), "a.k_proj": whole(scale=2.0)}, DYNAMIC, "concatenation"),
    (lambda: {"a.q_proj": whole(), "a.k_proj": whole()} | STATIC, {}, "largest of their input scales"),
    (lambda: {"a.q_proj": ones(blocks=(6, 128)), "a.k_proj": ones(blocks=(6, 128))}, {}, "blocks of 6 rows"),
    (lambda: {"lm_head": ones(blocks=(4, 128))}, {"layout": "fp8"}, "no head"),
    (lambda: {"fc": ones(blocks=(1, 128))}, {}, "FP8 in groups"),
    (lambda: {"fc": ones(blocks=(4, 128)), "fc.input_scale": 1.0}, {}, "static"),
    (lambda: {"fc": ones(np.int8, (1, 128))}, DYNAMIC, "int8 in groups"),
    (lambda: {"fc": whole(jnp.int4)}, {}, "under one scale"),
    (lambda: {"fc": ones(jnp.int4, (1, 16))}, {}, r"has 16.*\(1, 128\)"),
    (lambda: {"fc": ones()}, {"config": {"quantization_config": {"kv_cache_scheme": CACHE}}}, "k_scale"),
]


@pytest.mark.parametrize(("make", "options", "message"), REFUSED)
def test_what_an_engine_lacks_or_changes_is_written_only_on_request(tmp_path, make, options, message):
    tensors = {name if name.endswith("scale") else f"{name}.weight": x for name, x in make().items()}
    with pytest.raises(ValueError, match=f"{message}.*strict=False"):
        export(tmp_path, tensors, **options)
    assert not list(tmp_path.iterdir())
    export(tmp_path, tensors, strict=False, **options)
    for name, x in load(tmp_path).items():
        np.testing.assert_array_equal(value(x), value(tensors[name]))


def test_fused_weights_alone_may_have_scales_of_their_own(tmp_path):
    export(tmp_path, {"a.q_proj.weight": whole(), "a.k_proj.weight": whole(scale=2.0), "b.v_proj.weight": PLAIN})


def test_what_the_engines_run_in_int4():
    assert int4_support([(3072, 2048), (2048, 8192)]) == ((128, 64, 32), ())
    assert int4_support([(960, 576), (3072, 576), (576, 1536)]) == ((64, 32), ((960, 576),))
    assert int4_support([(128, 48)]).groups == ()


@pytest.mark.parametrize("given", [{"kv_cache_scheme": CACHE}, {"kv_cache_quant_algo": "FP8"}])
@pytest.mark.parametrize("is_quantized", [True, False])
def test_the_scheme_of_the_cache_survives(tmp_path, given, is_quantized):
    tensors = {"fc.weight": ones() if is_quantized else PLAIN, "attn.k_scale": 0.5, "attn.v_scale": 0.5}
    export(tmp_path, tensors, {"quantization_config": given})
    assert settings(tmp_path)["kv_cache_scheme"] == CACHE and load(tmp_path)["attn.k_scale"] == 0.5
    with pytest.raises(ValueError, match="no place"):
        export(tmp_path / "other", tensors, tmp_path, layout="fp8")


@pytest.mark.parametrize("raw", [False, True])
def test_damage_is_refused(tmp_path, raw):
    export(tmp_path / "one", {"a.weight": ones()})
    export(tmp_path / "two", {"a.weight": ones(), "b.weight": ones()}, max_shard_bytes=1)
    jsa.nn.save(tmp_path / "own.safetensors", {"w": PLAIN})
    for file in tmp_path.rglob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="checksum"):
            load(path, raw=raw)


def folder_of(folder, tensors, **config):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


def test_modelopts_fused_experts_in_fp8(tmp_path):
    codes, name = np.full((2, 4, 4), 448, E4M3), "experts.gate_up_proj"
    tensors = {name: codes, f"{name}_weight_scale": np.array(0.5, np.float32), f"{name}_input_scale": PLAIN[0, :1]}
    tree = load(folder_of(tmp_path, tensors, quant_method="modelopt", quant_algo="FP8"))
    assert list(tree) == [name, f"{name}_input_scale"] and (value(tree[name]) == 224).all()
    for other, message in [("_weight_scale", "either axis"), ("_w_scales", "layout of scales"), ("_bias", "without")]:
        with pytest.raises(ValueError, match=message):
            load(folder_of(tmp_path, {name: codes, name + other: np.ones((2, 4), np.float32)}, quant_algo="FP8"))


@pytest.mark.parametrize("group", [16, 32])
@pytest.mark.parametrize("is_fused", [False, True])
def test_modelopts_nvfp4(tmp_path, group, is_fused):
    random = np.random.default_rng(0)
    packed, inner = random.integers(0, 256, (2, 4, 32), np.uint8), random.integers(1, 9, (2, 4, 64 // group))
    expected = FP4[np.stack([packed & 15, packed >> 4], -1)].reshape(2, 4, 64) * inner.repeat(group, -1) / 4
    name = stem = "fc.weight"
    if is_fused:
        name, stem = "experts.down_proj", "experts.down_proj_weight"
        packed, inner, expected = (x.swapaxes(1, 2).copy() for x in (packed, inner, expected))
    tensors = {name: packed, f"{stem}_scale": inner.astype(E4M3), f"{stem}_scale_2": np.array(0.25, np.float32)}
    tree = load(folder_of(tmp_path, tensors, quant_method="modelopt", quant_algo="W4A8_NVFP4_FP8", group_size=group))
    assert list(tree) == [name]
    np.testing.assert_array_equal(value(tree[name]), expected)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"transform_config": {"config_groups": {"v": {"type": "hadamard"}}}}, "transform_config.*hadamard"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ({"config_groups": {"a": {"weights": {"type": "codebook"}}}}, "codebook"),
        ({"config_groups": {"a": {"weights": {"sub_block_structure": [1, 8]}}}}, "sub_block_structure"),
        ({"quant_method": "fp8", "scale_fmt": "log"}, "scale_fmt 'log'"),
        ({"quant_method": "fp8", "rotate": True}, "rotate True"),
        ({"quant_method": "modelopt", "quantized_layers": {"fc": {"quant_algo": "NVFP4_AWQ"}}}, "NVFP4_AWQ"),
        ({"quant_method": "quark", "algo_config": [{"name": "rotation"}]}, "rotation"),
        ({"quant_method": "higgs"}, "higgs"),
    ],
)
@pytest.mark.parametrize("dtype", [E4M3, np.float32])
def test_a_setting_that_we_do_not_understand_is_refused(tmp_path, config, message, dtype):
    tensors = {"fc.weight": PLAIN.astype(dtype), "fc.weight_scale": PLAIN[0, :1]}
    folder_of(tmp_path, tensors, **{"quant_method": "compressed-tensors"} | config)
    with pytest.raises(ValueError, match=f"{message}.*raw=True"):
        load(tmp_path)
    assert load(tmp_path, raw=True).keys() == tensors.keys()
    save_file({"a": PLAIN}, tmp_path / "adapter.safetensors")
    assert list(load(tmp_path / "adapter.safetensors")) == ["a"]


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
        {"quant_method": "quark", "algo_config": None, "exclude": ["lm_head"]},
        {"quant_method": "compressed-tensors", "config_groups": {"FP8": ["Linear"]}, "later": None},
    ],
)
def test_settings_that_change_nothing_are_read(tmp_path, config):
    tensors = {"fc.weight": PLAIN.astype(E4M3), "fc.weight_scale": 2 * PLAIN[0, :1]}
    assert (value(load(folder_of(tmp_path, tensors, **config))["fc.weight"]) == 2).all()
