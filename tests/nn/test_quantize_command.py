"""`scalify quantize`. A slow test compares its model and its figures with Transformers'."""

import json

import huggingface_hub
import numpy as np
import pytest
from exchange_support import PROSE, TINY, TOKENIZER, figures, reference_logits, tiny_tensors, write_model
from scipy.special import log_softmax

import jax_scalify as jsa
from jax_scalify._cli.entry import main
from jax_scalify.nn._llama.files import ModelFiles
from jax_scalify.nn._quantize import samples

pytestmark = pytest.mark.brisk

# No multiple of 128, like SmolLM2's width.
SMALL = TINY | {"hidden_size": 64, "intermediate_size": 96, "torch_dtype": "bfloat16"}


@pytest.fixture
def quantize(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "held-out").write_text(PROSE[:64])
    (tmp_path / "calibration").write_text(PROSE)

    def quantize(*args, status=0):
        assert main(["quantize", "--eval-text", "held-out", *args]) == status
        if status:
            assert not list(tmp_path.glob("out")) + list(tmp_path.rglob("*.tmp"))
        return capsys.readouterr()[bool(status)]

    return quantize


def log_probabilities(tensors, tokens):
    return log_softmax(reference_logits(tensors, tokens[:-1], SMALL), -1)


@pytest.mark.parametrize(
    ("name", "data", "blocks"),
    [
        ("int4", "int4", (1, 32)),
        ("fp8", "float8_e4m3fn", (1, -1)),
        ("int8", "int8", (1, -1)),
        ("nvfp4", "float4_e2m1fn", (1, 16)),
    ],
)
@pytest.mark.sampled(4)
@pytest.mark.filterwarnings(
    "error::UserWarning"
)  # scales that an engine would round, or that fused layers do not share
def test_the_figures_are_those_of_the_written_model(quantize, tmp_path, name, data, blocks):
    write_model(tmp_path / "model", SMALL)
    before, after = figures(quantize("model", "out", "--format", name))
    original, written = jsa.nn.load("model"), jsa.nn.load("out")
    assert {(x.data.dtype.name, x.block_shape) for key, x in written.items() if "_proj" in key} == {(data, blocks)}
    assert all(x.tobytes() == written[key].tobytes() for key, x in original.items() if "_proj" not in key)
    for file in ("tokenizer.json", "generation_config.json"):
        assert (tmp_path / "out" / file).read_bytes() == (tmp_path / "model" / file).read_bytes()

    tokens = np.frombuffer(PROSE[:64].encode(), np.uint8).astype(int)
    p, q = log_probabilities(original, tokens), log_probabilities(written, tokens)
    np.testing.assert_allclose(
        [before[1], after[1]], [np.exp(-x[np.arange(63), tokens[1:]].mean()) for x in (p, q)], 1e-4
    )
    np.testing.assert_allclose(after[2], (np.exp(p) * (p - q)).sum(-1).mean(), atol=2e-6)
    assert 0 < after[2] < {"int8": 5e-4, "fp8": 0.01}.get(name, 0.1) and after[0] < 0.7 * before[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["int4", "nvfp4"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_calibration_lowers_the_divergence_on_other_text(quantize, tmp_path, name):
    write_model(tmp_path / "model", SMALL)
    plain = quantize("model", "plain", "--format", name)
    calibrated = quantize(
        "model", "out", "--format", name, "--calibration", "calibration", "--calibration-tokens", "1024"
    )
    assert "Calibration: 1,024 tokens" in calibrated
    assert figures(calibrated)[1][2] < 0.6 * figures(plain)[1][2]


def test_calibration_leaves_out_the_text_that_is_measured_on(quantize, tmp_path):
    rows = np.arange(640).reshape(10, 64)
    assert samples.unseen(rows, np.arange(96, 160)[None], "text")[:, 0].tolist() == [0, *range(192, 640, 64)]
    write_model(tmp_path / "model", SMALL)
    assert "overlaps" in quantize("model", "out", "--format", "int4", "--calibration", "held-out", status=2)


def test_each_window_starts_with_the_tokenizers_opening_token(tmp_path):
    opening = {
        "type": "TemplateProcessing",
        "pair": [],
        "special_tokens": {"\1": {"id": "\1", "ids": [1], "tokens": ["\1"]}},
    }
    opening["single"] = [{"SpecialToken": {"id": "\1", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    opening["pair"] = [*opening["single"], {"Sequence": {"id": "B", "type_id": 0}}]
    tokenizer = ModelFiles(write_model(tmp_path, tokenizer=TOKENIZER | {"post_processor": opening}), None).tokenizer()
    assert samples.windows(tokenizer, "ab" * 10, "text", 9, 100, 128).tolist() == [[1, *b"abababab"]] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not supported"),
        ({"rope_scaling": {"type": "longrope"}}, "rope type 'longrope'"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "positive number for factor"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_key_value_heads": 3}, "4 heads"),
        ({"hidden_size": "64"}, "positive number for hidden_size"),
        ({"architectures": 5}, "a list of names for architectures"),
        ({"torch_dtype": ["float16"]}, "for torch_dtype"),
        ({"tie_word_embeddings": "false"}, "true or false for tie_word_embeddings"),
        ({"max_position_embeddings": 1}, "a prediction needs two"),
        ({"num_hidden_layers": 10**9}, "up to 4096"),
        ({"vocab_size": 10**400}, "positive number for vocab_size"),
        ({"intermediate_size": 100}, "--format fp8 or int8"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantized, by awq"),
    ],
)
def test_an_unsupported_model_costs_only_the_download_of_its_config(quantize, tmp_path, monkeypatch, change, message):
    (tmp_path / "config.json").write_text(json.dumps(SMALL | change))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda model, name: {"config.json": tmp_path / name}[name])
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *args, **options: pytest.fail("downloaded"))
    assert message in quantize("owner/model", "out", "--format", "nvfp4", status=2)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["."], "not empty"),
        (["held-out"], "is a file"),
        (["held-out/model"], "is a file"),
        (["out", "--calibration", "missing"], "or none to round without calibration"),
    ],
)
def test_bad_paths_are_refused_before_any_download(quantize, monkeypatch, args, message):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *args: pytest.fail("downloaded"))
    assert message in quantize("owner/model", *args, "--format", "fp8", status=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.norm.weight": None}, "lacks the tensor 'model.norm.weight'"),
        ({"model.norm.weight": np.ones(3)}, "has the shape (3,)"),
        ({"model.norm.weight": np.full(64, np.nan)}, "holds NaN"),
        ({"model.layers.0.self_attn.q_proj.bias": np.ones(64)}, "no part of the architecture"),
        ({"lm_head.weight": np.ones((128, 64))}, "they differ"),
    ],
)
def test_weights_that_do_not_match_the_config(quantize, tmp_path, change, message):
    write_model(
        tmp_path / "model", SMALL, {name: x for name, x in (tiny_tensors(SMALL) | change).items() if x is not None}
    )
    assert message in quantize("model", "out", "--format", "fp8", status=2)


def test_offline_a_missing_licence_is_no_error_and_missing_weights_are(quantize, tmp_path, monkeypatch):
    # What an engine leaves in the cache: the repository's listing, and only the files that it reads.
    cache = pytest.importorskip("huggingface_hub._tree_cache")
    repository, commit = tmp_path / "cache/models--someone--tiny", "a" * 40
    (repository / "snapshots").mkdir(parents=True)
    folder = write_model(repository / "snapshots" / commit, SMALL)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    names = [*(file.name for file in folder.iterdir()), "LICENSE"]
    cache.write_tree_cache(str(repository), commit, {name: cache.TreeCacheEntry(1, "b" * 40) for name in names})
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert "Written" in quantize("someone/tiny", "first", "--format", "int4")
    (folder / "model.safetensors").unlink()
    assert "the hub did not give it" in quantize("someone/tiny", "out", "--format", "int4", status=2)


def test_groups_that_no_engine_runs_must_be_asked_for(quantize, tmp_path):
    write_model(tmp_path / "model", SMALL | {"hidden_size": 48, "num_hidden_layers": 1})
    said = quantize("model", "out", "--format", "int4", status=2)
    assert "vLLM and SGLang" in said and "--format fp8 or int8, or --group-size 16" in said
    assert "Neither vLLM nor SGLang" in quantize("model", "out", "--format", "int4", "--group-size", "16")
    assert jsa.nn.load("out")["model.layers.0.mlp.up_proj.weight"].block_shape == (1, 16)
