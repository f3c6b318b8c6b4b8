"""FP8, INT8 and FP4 as llm-compressor and NVIDIA's Model Optimizer store them."""

import json

import pytest
import tiny
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, compute_dynamic_scales_and_zp
from running import decoded

import bitwright
from bitwright.formats.read.model import open_model

ATTENTION = "model.layers.0.self_attn"
Q, K, V = (f"{ATTENTION}.{part}_proj" for part in "qkv")
G, INPUT_G, INPUT_SCALE = torch.tensor([3000.0]), torch.tensor([700.0]), torch.tensor([0.02])
FORMATS = {
    "FP8": "float-quantized",
    "FP8_DYNAMIC": "float-quantized",
    "W8A8": "int-quantized",
    "NVFP4": "nvfp4-pack-quantized",
    "MXFP8": "mxfp8-quantized",
}


def compressed(dense, folder, preset, change=None, **inputs):
    """With one attention's q, k and v packed by the compressed-tensors library. Also returns what it decodes."""
    scheme, compressor = (
        preset_name_to_scheme(preset, [Q, K, V]),
        BaseCompressor.get_value_from_registry(FORMATS[preset]),
    )
    scheme.input_activations = scheme.input_activations.model_copy(update=inputs)
    args, g, values = scheme.weights, G if preset == "NVFP4" else None, {}

    def pack(stored):
        for module in (Q, K, V):
            W = stored.pop(f"{module}.weight")
            groups = W.view(1, -1) if preset == "FP8" else W.unflatten(-1, (-1, args.group_size or W.shape[1]))
            parts = {"weight": W, "weight_scale": calculate_qparams(groups.amin(-1), groups.amax(-1), args, g)[0]}
            parts |= {"weight_global_scale": G.clone(), "input_global_scale": INPUT_G.clone()} if g else {}
            parts |= {"input_scale": INPUT_SCALE.clone()} if preset == "FP8" else {}
            parts = compressor.compress(parts, scheme)
            values[module] = compressor.decompress(dict(parts), scheme)["weight"].float()
            stored |= {f"{module}.{leaf}": value for leaf, value in parts.items()}
        if change:
            change(stored)

    block = {"quant_method": "compressed-tensors", "format": FORMATS[preset]}
    block["config_groups"] = {"group_0": scheme.model_dump(mode="json")}
    return tiny.edited(dense, folder, pack, quantization_config=block), values[Q], scheme.input_activations


@pytest.mark.parametrize(("preset", "inputs"), [*((preset, {}) for preset in FORMATS), ("W8A8", {"symmetric": False})])
def test_weights_and_inputs_are_read_as_the_library_reads_them(dense, out, preset, inputs):
    folder, expected, args = compressed(dense, out, preset, **inputs)
    assert tiny.distance(decoded(folder, f"{Q}.weight"), expected) < 0.004  # it decodes FP4 to bfloat16
    x, g = torch.randn(1, 16, 64, generator=torch.Generator().manual_seed(0)), INPUT_G if preset == "NVFP4" else None
    scale, zero = compute_dynamic_scales_and_zp(x, args, None, g) if args.dynamic else (INPUT_SCALE, None)
    if preset == "W8A8" and args.symmetric:  # as in vLLM's kernels
        scale = x.abs().amax(-1, keepdim=True) / 127
    ours = open_model(folder).entries[f"{Q}.weight"].inputs()(x)
    assert tiny.distance(ours, fake_quantize(x, scale, zero, args, global_scale=g)) < 1e-3 < tiny.distance(ours, x)
    summary = bitwright.inspect(folder)
    assert summary.parameters == bitwright.inspect(dense).parameters and not summary.problems
    assert "inputs of 3 matrices" in " ".join(summary.notes) and not bitwright.audit(folder).findings


@pytest.mark.parametrize("beside", [True, False])
def test_modelopt_has_reciprocal_scales_and_a_config_of_its_own(dense, tmp_path, beside):
    theirs = compressed(dense, tmp_path / "theirs", "NVFP4")[0]

    def respell(stored):
        for module in (Q, K, V):
            stored[f"{module}.weight"] = stored.pop(f"{module}.weight_packed")
            stored[f"{module}.weight_scale_2"] = 1 / stored.pop(f"{module}.weight_global_scale")[0]
            stored[f"{module}.input_scale"] = 1 / stored.pop(f"{module}.input_global_scale")[0]
        stored |= {f"{K}.k_scale": torch.tensor(0.5), f"{V}.v_scale": torch.tensor(0.25)}

    stated = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    block = None if beside else {"quant_method": "modelopt", **stated}
    folder = tiny.edited(theirs, tmp_path / "modelopt", respell, quantization_config=block)
    if beside:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": stated}))
    artifact = open_model(folder)
    assert torch.allclose(decoded(folder, f"{Q}.weight"), decoded(theirs, f"{Q}.weight"))
    assert torch.allclose(artifact.entries[f"{Q}.weight"].inputs().scale, INPUT_G)
    scales = {module: list(map(float, pair)) for module, pair in artifact.cache_scales().items()}
    assert scales == {ATTENTION: [0.5, 0.25], "model.layers.1.self_attn": [1, 1]}
    assert not bitwright.audit(folder).findings


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda stored: stored.pop(f"{K}.input_global_scale"), "input-scale-missing"),
        (lambda stored: stored.pop(f"{K}.weight_global_scale"), "config-mismatch"),
        (lambda stored: stored[f"{K}.weight_global_scale"].mul_(2), "global-scale-unshared"),
        (lambda stored: stored[f"{K}.input_global_scale"].fill_(torch.inf), "scale-invalid"),
    ],
)
def test_the_audit_finds_bad_scales(dense, out, change, code):
    assert [finding.code for finding in bitwright.audit(compressed(dense, out, "NVFP4", change)[0]).findings] == [code]


def test_the_audit_finds_a_config_for_other_tensors(dense, tmp_path):
    block = tiny.config(compressed(dense, tmp_path / "mx", "MXFP8")[0])["quantization_config"]
    block["config_groups"]["group_0"]["weights"]["num_bits"] = 4
    block["kv_cache_scheme"] = {"type": "float", "num_bits": 8}
    findings = bitwright.audit(tiny.edited(tmp_path / "mx", tmp_path / "edited", quantization_config=block)).findings
    assert {finding.code for finding in findings} == {"config-mismatch", "cache-scale-missing"}


def test_inputs_that_cannot_be_reproduced_are_not_ignored(dense, out):
    with pytest.raises(bitwright.BitwrightError, match="rounded to int4"):
        bitwright.compare(dense, [compressed(dense, out, "W8A8", num_bits=4)[0]])
