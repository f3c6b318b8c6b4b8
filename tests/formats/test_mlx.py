"""Our files in the real mlx-lm."""

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import tiny
import torch
from running import logits

import bitwright

MIXED = ["*embed_tokens=8/32", "*q_proj=2/32", "*k_proj=3/64", "*v_proj=5/32", "*gate_proj=6/64", "*0*o_proj=float"]


def mlx_logits(folder):
    model, _ = mlx_lm.load(str(folder))
    return torch.from_numpy(np.array(model(mx.array(tiny.IDS.numpy())).astype(mx.float32)))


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
