"""Our files in the real mlx-lm."""

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import tiny
import torch
from loaders import mlx_logits, vlm_logits
from running import Listener, cli, decoded, logits

import bitwright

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
    result = bitwright.quantize(source_of(family), out, bpw=9 + 13 * (family in tiny.TOWERS), tokens=256)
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


def test_shared_indexers_are_refused_early_with_a_target_that_works(source_of, out):
    assert "--to autoround" in cli("quantize", source_of("glm_shared"), "-o", out, "--bits", 4, code=2).stderr


def test_a_sliding_window_that_mlx_lm_ignores_is_mentioned(tmp_path):
    listener = Listener()
    bitwright.plan(
        tiny.make(tmp_path / "source", "mistral", sliding_window=6), bits=4, effort="quick", reporter=listener
    )
    assert "beyond 6 tokens" in listener.notices[0]


def test_mxfp4_loads_and_beats_mlxs_own_rounding(moe, out, calibrated, tmp_path):
    bitwright.quantize(moe, out, bits="mxfp4", **calibrated)
    assert tiny.distance(mlx_logits(out), logits(out)) < 1e-4
    name = "model.layers.0.self_attn.q_proj.weight"
    bitwright.quantize(moe, tmp_path / "quick", bits="mxfp4", effort="quick")
    W = decoded(moe, name)
    theirs = mx.dequantize(*mx.quantize(mx.array(W.numpy()), mode="mxfp4"), mode="mxfp4", dtype=mx.float32)
    assert tiny.distance(decoded(tmp_path / "quick", name), W) <= tiny.distance(torch.tensor(np.array(theirs)), W)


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
