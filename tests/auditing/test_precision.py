import hashlib
import json

import numpy as np
import pytest
import sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from running import cli, cli_json

import bitwright
from bitwright.auditing.precision import aggregate
from bitwright.auditing.results import BiasAudit
from bitwright.store.floats import through

BIAS = "model.layers.3.mlp.gate.e_score_correction_bias"
CONFIG = {"model_type": "glm_moe_dsa", "num_experts_per_tok": 8}


@pytest.fixture
def layer_3(tmp_path):
    return sparse.write(tmp_path / "model", CONFIG, {"lm_head.weight": ("BF16", (9, 9)), BIAS: sparse.LAYER_3}, 1)


@given(st.lists(st.floats(-6e4, 6e4, width=32) | st.sampled_from([1 + 2**-8, 1 + 3 * 2**-8]), min_size=1))
def test_casts_equal_torchs(values):
    for name, dtype in (("BF16", torch.bfloat16), ("F16", torch.float16)):
        assert through(np.float32(values), name).tolist() == torch.tensor(values).to(dtype).tolist()


def test_figures_equal_an_independent_computation(layer_3):
    result = cli_json("audit", layer_3)
    (found,), bias = result["checkpointAudit"]["tensors"], torch.from_numpy(sparse.LAYER_3)
    bf16, fp16, exact = bias.bfloat16().double(), bias.half().double(), bias.double()
    expected = {
        "layer": 3,
        "valueCount": 174,
        "fp32Distinct": 174,
        "bf16Distinct": 3,
        "fp16Distinct": len(fp16.unique()),
        "bf16Min": 34,
        "bf16Max": 34.5,
        "spread": 0.6376495361328125,
        "mean": exact.mean(),
        "standardDeviation": exact.std(correction=0),
        "meanAbsoluteQuantizationError": (bf16 - exact).abs().mean(),
        "maxAbsoluteQuantizationError": (bf16 - exact).abs().max(),
        "fp16MaxAbsoluteQuantizationError": (fp16 - exact).abs().max(),
        "zeroLogitTop8SetDifference": 8,
    }
    assert {key: found[key] for key in expected} == pytest.approx({k: float(v) for k, v in expected.items()}, rel=1e-12)

    scores = torch.randn(20_000, 174, generator=torch.Generator().manual_seed(5)).sigmoid()
    before, after = ((scores + b.float()).topk(8).indices.sort().values for b in (bias, bf16))
    assert found["synthetic"]["bf16ChangedShare"] == pytest.approx(
        float((before != after).any(-1).float().mean()), abs=0.03
    )
    assert found["synthetic"]["centredBf16ChangedShare"] < 0.02
    assert "Synthetic" in result["checkpointAudit"]["simulation"]["statement"]


def test_ranges_and_hashes_point_at_the_files_bytes(layer_3):
    result = bitwright.audit(layer_3)
    (found,) = result.checkpoint_audit.tensors
    data, (first, last) = (layer_3 / found.shard).read_bytes(), found.tensor_byte_range
    assert data[first : last + 1] == sparse.LAYER_3.tobytes()
    assert found.tensor_sha256 == hashlib.sha256(sparse.LAYER_3).hexdigest()
    assert found.header_sha256 == hashlib.sha256(data[8 : 8 + found.header_length]).hexdigest()
    receipts = {receipt.file: receipt.sha256 for receipt in result.source_receipts}
    assert receipts["config.json"] == hashlib.sha256((layer_3 / "config.json").read_bytes()).hexdigest()
    assert "synthetic logits" in cli("audit", layer_3).stdout


def test_every_kind_of_bias_is_found(tmp_path):
    names = [
        "model.layers.0.feed_forward.expert_bias",
        "model.layers.1.mlp.router.bias",
        "model.layers.2.block_sparse_moe.e_score_correction_bias",
        "model.layers.10.mlp.gate.e_score_correction_bias",
        "mtp.layers.0.mlp.gate.e_score_correction_bias",
    ]
    others = ["model.layers.1.mlp.gate_proj.bias", "model.layers.1.mlp.experts.gate_up_proj_bias"]
    tensors = dict.fromkeys(sorted(names + others), sparse.LAYER_3)
    found = bitwright.audit(sparse.write(tmp_path / "m", {"num_hidden_layers": 10}, tensors)).checkpoint_audit
    assert [(tensor.tensor, tensor.mtp) for tensor in found.tensors] == [(n, i > 2) for i, n in enumerate(names)]
    assert "assumed" in found.simulation.rule


def test_the_samples_field_names_and_aggregate(samples, layer_3):
    sample = json.loads((samples / "routing-audit/glm52_audit.json").read_text())["checkpointAudit"]
    (ours,) = bitwright.audit(layer_3).checkpoint_audit.tensors
    assert set(sample["tensors"][0]) <= set(ours.model_dump())
    tensors = [BiasAudit.model_validate(ours.model_dump() | tensor) for tensor in sample["tensors"]]
    found = aggregate(tensors, 755_617_140_416).model_dump()
    assert {key: found[key] for key in sample["aggregate"]} == sample["aggregate"]
