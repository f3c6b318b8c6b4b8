"""Our files in the real mlx-lm and mlx-vlm."""

from pathlib import Path

import mlx.core as mx
import mlx_lm
import mlx_vlm.utils
import numpy as np
import pytest
import tiny
import torch
from loaders import mlx_logits, vlm_logits
from mlx.utils import tree_flatten
from running import Listener, decoded, logits
from transformers.models.auto import modeling_auto as auto

import bitwright
from bitwright.evaluate.diagnosis import NotScoredError
from bitwright.formats.mlx.config import _LOADED, _ONLY_MLX_VLM
from bitwright.pipeline.trial import check_runtime

MIXED = ["*embed_tokens=8/32", "*q_proj=2/32", "*k_proj=3/64", "*v_proj=5/32", "*gate_proj=6/64", "*0*o_proj=float"]


def test_mixed_schemes_give_our_readers_logits(model, out, calibrated):
    bitwright.quantize(model, out, bits=4, pins=MIXED, **calibrated)
    assert tiny.distance(mlx_logits(out), logits(out)) < 1e-4


def test_eight_bits_give_the_sources_logits(model, out):
    bitwright.quantize(model, out, bits=8, effort="quick")
    differences = (mlx_logits(out) - tiny.whole(model)(tiny.IDS).logits.detach()).norm(dim=-1)
    assert differences.median() < 0.03 * logits(model).norm(dim=-1).median()


def test_the_check_notices_gate_and_up_swapped(model, out, tmp_path):
    def swap(stored):
        for name in [name for name in stored if "gate_proj" in name]:
            other = name.replace("gate_proj", "up_proj")
            stored[name], stored[other] = stored[other], stored[name]

    bitwright.quantize(model, out, bits=4, effort="quick")
    assert tiny.distance(mlx_logits(tiny.edited(out, tmp_path / "swapped", swap)), logits(out)) > 0.1


def test_the_check_notices_a_lost_rope_theta(dense, out, tmp_path):
    bitwright.quantize(dense, out, bits=4, effort="quick")
    assert tiny.distance(mlx_logits(tiny.edited(out, tmp_path / "rope", rope_theta=1e4)), logits(out)) > 0.05


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_model_stays_in_its_dtype(tmp_path, out, dtype):
    source = tiny.make(tmp_path / "half", dtype=dtype, hidden_size=128)
    bitwright.quantize(source, out, bits=4, group_size=128, effort="quick")
    model, tokenizer = mlx_lm.load(str(out))
    assert str(model(mx.array([[1, 2]])).dtype).removeprefix("mlx.core") == str(dtype).removeprefix("torch")
    assert tiny.distance(mlx_logits(out), logits(out)) < 0.03
    assert isinstance(mlx_lm.generate(model, tokenizer, "ka to", max_tokens=3), str)


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.families
@pytest.mark.parametrize(
    "settings",
    [
        {"attention_bias": True, "mlp_bias": True},
        {"head_dim": 32, "tie_word_embeddings": True},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 37.0}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 37.0, **LLAMA3}},
        {"intermediate_size": 100},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_llama_variants(tmp_path, out, settings):
    bitwright.quantize(tiny.make(tmp_path / "source", **settings), out, bpw=14, effort="quick")
    assert tiny.distance(mlx_logits(out), logits(out)) < 1e-4


def test_experts_left_in_float(moe, out):
    bitwright.quantize(moe, out, bits=4, pins=["*.0.*experts*=float", "*.1.*up_proj=float"], effort="quick")
    assert tiny.distance(mlx_logits(out), logits(out)) < 1e-4


def test_we_read_mlx_lms_own_output(dense, out, tmp_path):
    source = tiny.edited(dense, tmp_path / "source", rope_theta=37.0)
    mlx_lm.convert(str(source), str(out), quantize=True, q_bits=3, q_group_size=32)
    assert tiny.distance(logits(out), mlx_logits(out)) < 1e-4


def test_an_activation_that_mlx_lm_would_ignore_is_refused(dense, out, tmp_path):
    with pytest.raises(bitwright.BitwrightError, match="gelu"):
        bitwright.quantize(tiny.edited(dense, tmp_path / "gelu", hidden_act="gelu"), out, bits=4)


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "helium"])
def test_every_family_matches_in_mlx(source_of, family, out):
    result = bitwright.quantize(source_of(family), out, bpw=22 if family in tiny.TOWERS else 9, tokens=256)
    assert result.comparison.artifacts[0].kl < 0.05 and bitwright.audit(out).passed
    assert result.manifest.bytes == result.plan.bytes == sum(tensor.nbytes for tensor in tiny.tensors(out).values())
    if family != "idefics3":
        assert tiny.distance(mlx_logits(out), logits(out)) < 2e-4
    if family in tiny.TOWERS:
        assert tiny.distance(vlm_logits(out), logits(out)) < 2e-4


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5"])
def test_an_image_matches_in_mlx_vlm_with_the_tower_quantized(source_of, family, out, tmp_path):
    plan = bitwright.quantize(source_of(family), out, bits=4, towers=6, effort="quick").plan
    schemes = {tensor.name.removeprefix("model.visual."): tensor.scheme for tensor in plan.tensors}
    assert [schemes[f"blocks.0.mlp.linear_fc{n}.weight"] for n in (1, 2)] == ["6/64", "float"]
    ids, images = tiny.qwen_image()
    expected = tiny.whole(bitwright.convert(out, tmp_path / "float", to="float").output)(ids, **images).logits.detach()
    assert tiny.distance(vlm_logits(out, ids, images), expected) < 2e-3
    assert tiny.distance(vlm_logits(out, ids, images | {"pixel_values": -images["pixel_values"]}), expected) > 0.05


@pytest.mark.families
def test_shared_indexers_run_in_the_loader_that_the_card_names(make, out):
    """With few heads, many positions score exactly zero, and the two libraries break the ties differently."""
    source = make("glm_moe_dsa", **tiny.VARIANTS["glm_shared"][1], index_n_heads=32)
    result = bitwright.quantize(source, out, bits=8, effort="quick")
    assert "Load it with mlx-vlm" in result.manifest.cautions["mlx-lm"]
    assert "mlx_vlm.generate" in (out / "README.md").read_text()
    assert tiny.distance(vlm_logits(out), logits(out)) < 2e-4
    with pytest.raises(ValueError, match="indexer"):
        mlx_logits(out)


def test_a_sliding_window_that_mlx_lm_ignores_is_mentioned(tmp_path):
    listener = Listener()
    bitwright.plan(
        tiny.make(tmp_path / "source", "mistral", sliding_window=6), bits=4, effort="quick", reporter=listener
    )
    assert "beyond 6 tokens" in listener.notices[0]


@pytest.mark.families
def test_mxfp4_loads_and_beats_mlxs_own_rounding(moe, out, calibrated, tmp_path):
    bitwright.quantize(moe, out, bits="mxfp4", **calibrated)
    assert tiny.distance(mlx_logits(out), logits(out)) < 1e-4
    name = "model.layers.0.self_attn.q_proj.weight"
    bitwright.quantize(moe, tmp_path / "quick", bits="mxfp4", effort="quick")
    W = decoded(moe, name)
    theirs = mx.dequantize(*mx.quantize(mx.array(W.numpy()), mode="mxfp4"), mode="mxfp4", dtype=mx.float32)
    assert tiny.distance(decoded(tmp_path / "quick", name), W) <= tiny.distance(torch.tensor(np.array(theirs)), W)


@pytest.mark.families
@pytest.mark.parametrize("mode", ["mxfp4", "nvfp4", "mxfp8"])
def test_we_read_mlx_lms_float_modes(dense, out, tmp_path, mode):
    mlx_lm.convert(str(tiny.edited(dense, tmp_path / "source", rope_theta=37.0)), str(out), quantize=True, q_mode=mode)
    stored, module = mx.load(str(out / "model.safetensors")), "model.layers.1.mlp.up_proj"
    expected = mx.dequantize(stored[f"{module}.weight"], stored[f"{module}.scales"], mode=mode, dtype=mx.float32)
    assert np.array_equal(decoded(out, f"{module}.weight").numpy(), np.array(expected))


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_moe", "lfm2_moe", "gpt_oss"])
def test_we_read_mlx_lms_layouts(source_of, family, out, tmp_path):
    """Its own converter quantizes routers and both halves of kv_b_proj, and drops the tower."""
    bitwright.quantize(source_of(family), tmp_path / "float", bits="float", effort="quick")
    mlx_lm.convert(str(tmp_path / "float"), str(out), quantize=True, q_bits=4, q_group_size=32)
    assert tiny.distance(logits(out), mlx_logits(out)) < 2e-4
    assert bitwright.compare(source_of(family), out, windows=1).artifacts[0].kl > 0


_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 32, "layer_types": ["mamba", "attention"]}
_DELTA = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2, "head_dim": 32}
_DELTA |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
_KDA = {"linear_head_dim": 32, "linear_num_heads": 2, "qk_rope_head_dim": 0, "mlp_layer_types": ["dense", "sparse"]}
_ROUTED = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "intermediate_size": 128}
_LFM3 = {"intermediate_size": 128, "head_dim": 16, "layer_types": ["conv", "full_attention"]}
_QWEN, _SIGLIP = tiny.TOWERS["qwen3_vl_moe"], tiny.TOWERS["idefics3"][1]
_GLM_TOWER = {"depth": 1, "hidden_size": 64, "num_heads": 2, "intermediate_size": 64, "patch_size": 4}
_LINEAR = _ROUTED | {"layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 4, "pad_token_id": 1}
_LINEAR |= {"kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32, "topk_group": 1}
_LINEAR |= {"linear_head_dim": 32, "linear_num_heads": 4, "num_expert_group": 1}
#: What tiny.make lacks: language models, and vision-language families.
_LANGUAGES = {
    "qwen3_next": _ROUTED | _DELTA | {"shared_expert_intermediate_size": 64},
    "granitemoehybrid": _MAMBA | {"num_local_experts": 0, "shared_intermediate_size": 96, "intermediate_size": 128},
    "glm5_next_text": tiny.SETTINGS["glm_moe_dsa"] | _KDA | {"layer_types": ["linear_attention", "full_attention"]},
    "qwen3_vl_text": {"intermediate_size": 128, "head_dim": 16, "rope_parameters": {"mrope_section": [4, 2, 2]}},
    "lfm3": _LFM3,
    "arcee": {"intermediate_size": 128},
    "kimi_linear": _LINEAR,
    "bailing_hybrid": _LINEAR | {"head_dim": 32, "num_nextn_predict_layers": 0},
    "mimo_v2_flash": tiny.SETTINGS["glm4_moe"] | {"head_dim": 48, "v_head_dim": 32, "num_key_value_heads": 1},
    "deepseek_v2": tiny.SETTINGS["deepseek_v3"],
    "mamba2": {"num_heads": 4, "head_dim": 32, "state_size": 32, "n_groups": 1},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "falcon_h1": {"intermediate_size": 128, "mamba_d_ssm": 128, "mamba_n_heads": 4, "mamba_d_state": 32},
}
_SEEING = {
    "qwen3_vl": ("qwen3_vl_text", *_QWEN[1:]),
    "glm5_next": ("glm5_next_text", _GLM_TOWER | {"projection_intermediate_size": 64}, {}),
    "llava": ("llama", _SIGLIP | {"model_type": "clip_vision_model"}, {"image_token_index": tiny.IMAGE}),
    "lfm2_vl": ("lfm2", _SIGLIP | {"model_type": "siglip2_vision_model"}, {"projector_hidden_size": 64}),
}
QUIRKS = {
    "qwen3_next": {},
    "granitemoehybrid": {"attention_multiplier": 0.2},
    "glm5_next": {"pad_token_id": 1},
    "llava": {},
    "lfm3": {"pad_token_id": 1},
    "nemotron_h": {"ssm_state_size": 32},
    "gemma4_text": tiny.VARIANTS["gemma4_moe"][1],
    "deepseek_v4": {"rope_parameters": _YARN},
    "ergo": {},
}


@pytest.fixture
def make(monkeypatch, tmp_path):
    monkeypatch.setattr(tiny, "SETTINGS", tiny.SETTINGS | _LANGUAGES)
    monkeypatch.setattr(tiny, "TOWERS", tiny.TOWERS | _SEEING)
    return lambda family, **settings: tiny.make(tmp_path / "source", family, **settings)


def loader_of(family):
    return mlx_logits if family in ("qwen3_next", "granitemoehybrid", "nemotron_h") else vlm_logits


@pytest.mark.parametrize("family", QUIRKS)
def test_a_loaders_quirks_are_met_with_mixed_schemes(make, family, out):
    source = make(family, **QUIRKS[family])
    bitwright.quantize(source, out, bits="float", effort="quick")
    assert tiny.distance(loader_of(family)(out), tiny.whole(source)(tiny.IDS).logits.detach()) < 2e-3
    mixed = out.with_name("mixed")
    result = bitwright.quantize(source, mixed, bits=4, pins=["*.0.*=6/32", "*.1.*=8/32"], effort="quick")
    assert result.comparison and bitwright.audit(mixed).passed
    assert result.plan.bytes == sum(tensor.nbytes for tensor in tiny.tensors(mixed).values())
    assert tiny.distance(loader_of(family)(mixed), logits(mixed)) < 2e-3


RESAVED = {
    **{family: {} for family in ("kimi_linear", "bailing_hybrid", "deepseek_v2", "mamba2", "gpt_bigcode", "falcon_h1")},
    "gemma4_text": tiny.VARIANTS["gemma4_moe"][1] | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "mimo_v2_flash": {"sliding_window": 8},
    "ernie4_5_moe": {"bias": (0, 0)},
}


@pytest.mark.parametrize("family", RESAVED)
def test_a_config_saved_by_transformers_gets_the_keys_that_mlx_lm_needs(make, family, out):
    source = make(family, **RESAVED[family])
    assert bitwright.quantize(source, out, bits="float", effort="quick").comparison.artifacts[0].kl < 1e-4
    assert tiny.distance(mlx_logits(out), tiny.whole(source)(tiny.IDS).logits.detach()) < 2e-3


@pytest.mark.families
def test_a_towers_pooling_head_is_left_out(make, out):
    source, listener = make("lfm2_vl"), Listener()
    result = bitwright.quantize(source, out, bits=8, towers=8, effort="quick", reporter=listener)
    assert result.comparison and bitwright.audit(out).passed
    assert any("pooling head" in notice for notice in listener.notices)
    assert result.plan.bytes == sum(tensor.nbytes for tensor in tiny.tensors(out).values())
    assert tiny.distance(vlm_logits(out), logits(out)) < 2e-3


@pytest.mark.families
def test_matrices_that_a_loader_joins_share_a_scheme_and_are_read_back_joined(make, out):
    source = make("glm5_next", **QUIRKS["glm5_next"])
    plan = bitwright.quantize(source, out, bits=4, pins=["*.0.*k_proj=8/32"], effort="quick").plan
    schemes = {tensor.name.rpartition("layers.")[2]: tensor.scheme for tensor in plan.tensors}
    assert {schemes[f"0.self_attn.{x}_proj.weight"] for x in "qkv"} == {"8/32"}
    joined = tiny.edited(out, out.with_name("joined"))
    mx.save_safetensors(
        str(joined / "model.safetensors"), dict(tree_flatten(mlx_vlm.utils.load_model(out).parameters()))
    )
    assert any("fbg_a_proj" in name for name in tiny.tensors(joined))
    assert tiny.distance(logits(joined), logits(out)) < 1e-5


@pytest.mark.families
def test_an_image_matches_in_a_dense_qwen3_vl(make, out):
    source, (ids, images) = make("qwen3_vl"), tiny.qwen_image()
    bitwright.quantize(source, out, bits="float", effort="quick")
    assert tiny.distance(vlm_logits(out, ids, images), tiny.whole(source)(ids, **images).logits.detach()) < 2e-3


def test_a_type_that_mlx_lacks_is_refused(make, out):
    with pytest.raises(bitwright.BitwrightError, match=r"lack this type.*--to autoround"):
        bitwright.quantize(make("arcee"), out, bits=8, effort="quick")
    assert not out.exists()


@pytest.mark.families
def test_a_type_that_a_later_mlx_has_is_written_once_it_passes_the_trial(dense, out, monkeypatch):
    def fail(*_):
        raise NotScoredError("it does not start")

    monkeypatch.setattr("bitwright.formats.mlx.config._LOADED", [])
    monkeypatch.setattr("bitwright.pipeline.source.check_runtime", check_runtime)
    with monkeypatch.context() as broken, pytest.raises(bitwright.BitwrightError, match="does not start"):
        broken.setattr("bitwright.evaluate.runtimes.Scorer.logits", fail)
        broken.setattr("bitwright.pipeline.trial._verdicts", {})
        bitwright.quantize(dense, out, bits=8, effort="quick")
    result = bitwright.quantize(dense, out, bits=8, effort="quick")
    assert "release of mlx-lm that has llama" in result.manifest.requirements["mlx-lm"]
    assert tiny.distance(mlx_logits(out), logits(out)) < 1e-4


@pytest.mark.families
def test_only_the_loader_that_runs_a_model_is_offered(source_of, out):
    manifest = bitwright.quantize(source_of("glm_shared"), out, bits=8, effort="quick").manifest
    assert (list(manifest.requirements), list(manifest.cautions)) == (["mlx-vlm"], ["mlx-lm"])


def test_the_list_of_types_is_what_the_installed_loaders_have():
    kinds = {*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
    found = []
    for loader in (mlx_lm.utils, mlx_vlm.utils):
        models = {file.stem for file in Path(loader.__file__).with_name("models").iterdir()}
        found.append({kind for kind in kinds if loader.MODEL_REMAPPING.get(kind, kind) in models})
    in_lm, in_vlm = found
    assert in_lm | in_vlm == set(_LOADED)
    assert in_vlm - in_lm - {"qwen3_5_text", "qwen3_5_moe_text"} == set(_ONLY_MLX_VLM)  # those two are renamed


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("mixtral", {"hidden_act": "gelu"}, "gelu"),
        ("ernie4_5_moe", {}, "selection bias"),
        ("llama4_text", {}, "experts"),
        ("falcon_h1", {"mlp_multipliers": [1.0, 0.5]}, "multipliers"),
        ("mamba2", {"n_groups": 2}, "groups"),
        ("bailing_hybrid", {"expert_swiglu_limit_list": [0, 4]}, "clips"),
    ],
)
def test_what_mlx_would_get_wrong_is_refused(make, out, family, settings, cause):
    with pytest.raises(bitwright.BitwrightError, match=f"{cause}.*--to autoround"):
        bitwright.quantize(make(family, **settings), out, bits=4, effort="quick")
