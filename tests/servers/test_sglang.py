"""SGLang's matchers, from its own source, on the configs that we write. No model is run in it."""

import re

import pytest
import tiny
import torch
from servers.sglang_source import config_of, scheme_of

import bitwright
from bitwright.codecs.scheme import FLOAT, INT8, parse_scheme

#: As its models name the linears that they join, and a layer's experts.
JOINED = {
    r"\.experts\.\w+$": ".experts",
    r"\.[qkv]_proj$": ".qkv_proj",
    r"\.(gate_proj|up_proj|w1|w3)$": ".gate_up_proj",
    r"\.(q_a_proj|kv_a_proj_with_mqa)$": ".fused_qkv_a_proj_with_mqa",
    r"\.in_proj_(qkv|z)$": ".in_proj_qkvz",
    r"\.in_proj_[ab]$": ".in_proj_ba",
}
WIDE = {"hidden_size": 128, "intermediate_size": 128}
REQUESTS = [
    ("autoround", {"bpw": 15.5, "tensor_parallel": 1}),
    ("autoround", {"bits": 4, "pins": ["*.0.*=8", "*.1.*attn*=float"], "hardware": "ampere"}),
    ("compressed-tensors", {"bpw": 15.5}),
    ("compressed-tensors", {"bpw": 11, "hardware": "blackwell"}),
    ("compressed-tensors", {"bits": "nvfp4", "pins": ["*.0.*=fp8", "*.1.*attn*=float"]}),
    ("compressed-tensors", {"bits": "fp8", "pins": ["*.1.*=4/32"]}),
]


def assert_as_written(result):
    config, found = config_of(tiny.config(result.output)["quantization_config"]), set()
    for tensor in result.plan.tensors:
        if tensor.role in ("attention", "mlp", "expert", "shared_expert") and len(tensor.shape) > 1:
            name, scheme = tensor.name.removesuffix(".weight"), parse_scheme(tensor.scheme)
            for pattern, joined in JOINED.items():
                name = re.sub(pattern, joined, name)
            kind = "float" if scheme.name and scheme != INT8 else "int"
            assert scheme_of(config, name) == (None if scheme == FLOAT else (scheme.bits, kind, scheme.group)), name
            found.add(scheme)
    return found


@pytest.mark.parametrize(("to", "options"), REQUESTS)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v3", "glm4_moe", "qwen3_5_text", "lfm2_moe"])
def test_every_fused_layer_gets_the_scheme_that_was_written(source_of, out, family, to, options):
    result = bitwright.quantize(source_of(family), out, to=to, effort="quick", **options)
    assert len(assert_as_written(result)) > 1 or "bpw" in options


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("bits", ["fp8", "fp8-block", "int8", "nvfp4", "mxfp4", "mxfp8", "5"])
def test_it_has_a_kernel_unless_the_card_says_otherwise(tmp_path, out, bits, weights_only):
    source = tiny.make(tmp_path / "source", "qwen3_moe", moe_intermediate_size=128, head_dim=64, **WIDE)
    options = {"bits": bits, "weights_only": weights_only}
    result = bitwright.quantize(source, out, to="compressed-tensors", effort="quick", **options)
    if "SGLang" in result.manifest.cautions:
        with pytest.raises((RuntimeError, ImportError, ValueError, AttributeError)):
            assert_as_written(result)
    else:
        assert parse_scheme(bits) in assert_as_written(result)


@pytest.mark.parametrize("to", ["autoround", "compressed-tensors"])
def test_its_name_for_the_mtp_block_is_in_float(source_of, tmp_path, out, to):
    extra = {"model.layers.2.self_attn.q_proj.weight": torch.randn(64, 64)}
    source = tiny.edited(source_of("glm4_moe"), tmp_path / "s", lambda t: t.update(extra), num_nextn_predict_layers=1)
    bitwright.quantize(source, out, to=to, bits=4, effort="quick")
    config = config_of(tiny.config(out)["quantization_config"])
    assert not any(scheme_of(config, f"model.decoder.{name}") for name in ("self_attn.qkv_proj", "mlp.experts"))


def test_its_integer_experts_need_the_overall_format(source_of, out):
    options = {"bits": "fp8", "weights_only": True}
    bitwright.quantize(source_of("qwen3_moe"), out, to="compressed-tensors", effort="quick", **options)
    stated = tiny.config(out)["quantization_config"]
    assert scheme_of(config_of(stated), "model.layers.0.mlp.experts") == (8, "int", 32)
    with pytest.raises(ValueError, match="only pack-quantized"):
        scheme_of(config_of(stated | {"format": "mixed-precision"}), "model.layers.0.mlp.experts")


def test_it_refuses_experts_that_it_would_skip(source_of, out):
    bitwright.quantize(source_of("mixtral"), out, to="autoround", bits=4, effort="quick")
    with pytest.raises(ValueError, match="quantize it with --hardware"):
        config_of(tiny.config(out)["quantization_config"])
