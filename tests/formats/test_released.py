"""FP8 and MXFP4, in each of the ways that released checkpoints store them."""

import json

import pytest
import tiny
import torch
from compressed_tensors.compressors.mxfp4.base import MXFP4PackedCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import bitwright
from bitwright.codecs.scheme import MXFP4
from bitwright.formats.read.decode import decode_entries
from bitwright.formats.read.layout import read_stored_layout
from bitwright.store.layout import read_checkpoint

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
LINEAR, STACK = "model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.experts.gate_up_proj"
MODULE = LINEAR.removesuffix(".weight")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def survey_of(tmp_path):
    def survey(tensors, block=FP8):
        save_file(tensors, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": block}))
        return read_stored_layout(read_checkpoint(tmp_path))

    return survey


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", **weights}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


def fp8(*shape):
    return torch.randn(shape).to(torch.float8_e4m3fn)


def exponents(*shape):
    return torch.randint(120, 130, shape, dtype=torch.uint8)


def theirs(codes, scales):
    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


def assert_only(survey, name, expected):
    ((found, entry),) = decode_entries(survey).items()
    assert (found, entry.info.shape) == (name, expected.shape)
    assert entry.load(slice(None)).equal(expected) and entry.load(slice(1, 3)).equal(expected[1:3])
    return entry


@pytest.mark.parametrize("leaf", ["weight_scale_inv", "weight_scale", "scale", "scale_weight", "qscale_weight"])
@pytest.mark.parametrize("grid", [(), (1,), (1, 1), (256, 1), (2, 3), (4, 6), (8, 3), (256, 12)])
def test_fp8_matrices_decode_as_in_transformers(survey_of, leaf, grid):
    codes, scales = fp8(256, 384), torch.rand(grid) + 0.1
    survey = survey_of({LINEAR: codes, f"{MODULE}.{leaf}": scales, f"{MODULE}.input_scale": torch.ones(1) * 3})
    assert_only(survey, LINEAR, theirs(codes, scales))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_ue8m0_scales(survey_of, dtype):
    codes, scales = fp8(256, 384), exponents(2, 3).view(dtype)
    assert_only(survey_of({LINEAR: codes, f"{MODULE}.scale": scales}), LINEAR, theirs(codes, scales))


@pytest.mark.parametrize("block", [FP8 | {"weight_block_size": [64, 32]}, compressed(block_structure=[64, 32])])
def test_declared_blocks_may_be_cut_short_at_the_edges(survey_of, block):
    codes, scales = fp8(100, 72), torch.rand(2, 3)
    expected = codes.float() * torch.kron(scales, torch.ones(64, 32))[:100, :72]
    assert_only(survey_of({LINEAR: codes, f"{LINEAR}_scale": scales}, block), LINEAR, expected)


@pytest.mark.parametrize(("shape", "grid"), [((100, 72), (3, 5)), ((4, 64, 64), (3, 1, 1)), ((64, 64), (2, 2, 2))])
def test_scales_that_fit_no_block_are_refused(survey_of, shape, grid):
    entries = decode_entries(survey_of({LINEAR: fp8(*shape), f"{LINEAR}_scale": torch.rand(grid)}))
    with pytest.raises(bitwright.BitwrightError, match="do not fit blocks"):
        entries[LINEAR].load(slice(None))


@pytest.mark.parametrize("ending", ["_scale_inv", "_scale", "_weight_scale"])
@pytest.mark.parametrize("grid", [(4,), (4, 2), (4, 256), (4, 1, 1), (4, 256, 1), (4, 1, 384), (4, 2, 3), (4, 4, 6)])
def test_fp8_stacks_decode_as_in_transformers(survey_of, ending, grid):
    codes, scales = fp8(4, 256, 384), torch.rand(grid) + 0.1
    survey = survey_of({STACK: codes, f"{STACK}_activation_scale": torch.rand(4), STACK + ending: scales})
    assert_only(survey, STACK, theirs(codes, scales.view(*grid, *[1] * (3 - len(grid)))))


def test_a_transposed_stack_with_a_scale_for_each_output(survey_of):
    codes, scales = fp8(4, 128, 64), torch.rand(4, 64, 1)
    assert_only(survey_of({STACK: codes, f"{STACK}_scale": scales}), STACK, (codes.float().mT * scales).mT)


def test_an_input_scale_does_not_pass_for_the_weights(survey_of):
    survey = survey_of({STACK: fp8(4, 8, 8), f"{STACK}_input_scale": torch.ones(4)})
    assert survey.weights[STACK].fault == "it has no scale"


def test_cache_and_input_scales_are_not_weights(dense, tmp_path, out):
    attention, plain = "model.layers.0.self_attn", {}
    sides = [f"{attention}.{name}" for name in ("k_scale", "v_scale", "k_proj.k_scale", "o_proj.input_scale")]

    def narrow(stored):
        name = f"{attention}.k_proj.weight"
        plain[name] = (stored[name] * 64).to(torch.float8_e4m3fn).float() / 64
        stored |= {name: (stored[name] * 64).to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor([1 / 64])}
        stored |= {side: torch.ones(1) for side in sides}

    source = tiny.edited(dense, tmp_path / "fp8", narrow, quantization_config=compressed())
    twin = tiny.edited(dense, tmp_path / "float", lambda stored: stored.update(plain))
    checkpoint, summary = read_checkpoint(source), bitwright.inspect(source)
    assert read_stored_layout(checkpoint).weights.keys() == tiny.tensors(dense).keys()
    assert (summary.parameters, summary.bytes) == (bitwright.inspect(dense).parameters, checkpoint.nbytes)
    found, expected = (
        tiny.tensors(bitwright.quantize(model, folder, bits=8, effort="quick").output)
        for model, folder in ((source, out), (twin, tmp_path / "twin"))
    )
    assert found.keys() == expected.keys() and all(found[name].equal(expected[name]) for name in found)


def test_a_float_model_keeps_a_parameter_that_is_named_like_a_cache_scale(survey_of):
    assert list(survey_of({"attention.k_scale": torch.ones(4)}, None).weights) == ["attention.k_scale"]


def nibbles(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def test_gpt_oss_mxfp4(survey_of):
    codes, scales = nibbles(4, 8, 3, 16), exponents(4, 8, 3)
    survey = survey_of({f"{STACK}_blocks": codes, f"{STACK}_scales": scales}, {"quant_method": "mxfp4"})
    assert assert_only(survey, STACK, convert_moe_packed_tensors(codes, scales, dtype=torch.float32).mT).scheme == MXFP4


def test_compressed_tensors_mxfp4(survey_of):
    stored = {"weight_packed": nibbles(8, 48), "weight_scale": exponents(8, 3)}
    expected = MXFP4PackedCompressor.decompress(stored, preset_name_to_scheme("MXFP4A16", ["Linear"]))["weight"]
    block = compressed(num_bits=4, group_size=32) | {"format": "mxfp4-pack-quantized"}
    survey = survey_of({f"{MODULE}.{leaf}": value for leaf, value in stored.items()}, block)
    assert assert_only(survey, LINEAR, expected.float()).scheme == MXFP4


@pytest.mark.parametrize(
    ("name", "scale", "rows", "floats"),
    [
        (LINEAR, f"{MODULE}.scale", (8,), False),
        (STACK, f"{STACK}_scale_inv", (4, 8), False),
        (LINEAR, f"{LINEAR}_scale_inv", (8,), True),
    ],
)
def test_deepseek_v4_mxfp4(survey_of, name, scale, rows, floats):
    codes = nibbles(*rows, 48).view(torch.int8)
    scales = torch.rand(*rows, 3) if floats else exponents(*rows, 3).view(torch.float8_e8m0fnu)
    entry = assert_only(survey_of({name: codes, scale: scales}), name, theirs(codes, scales))
    assert entry.scheme == (None if floats else MXFP4)


@pytest.mark.parametrize(("dtype", "scale_dtype"), [(torch.int8, torch.float16), (torch.uint8, torch.float8_e4m3fn)])
def test_int8_and_nvfp4_do_not_pass_for_mxfp4(survey_of, dtype, scale_dtype):
    stored = {LINEAR: nibbles(8, 48).view(dtype), f"{LINEAR}_scale": torch.rand(8, 3).to(scale_dtype)}
    assert survey_of(stored, compressed()).weights[LINEAR].packing == "other"
