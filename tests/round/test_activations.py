"""Runtimes that round activations: scales, smoothing, prices, and the same rounding in `compare`."""

import re
from unittest.mock import Mock

import pytest
import tiny
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from running import block_model
from transformers import AutoModelForCausalLM

import bitwright
from bitwright.allocate.activations import channel_costs
from bitwright.codecs.activations import _TYPES, FP8_CACHE, INPUTS
from bitwright.codecs.scheme import FP8, NATIVE, NVFP4
from bitwright.evaluate.comparison import Compared
from bitwright.evaluate.divergence import trace
from bitwright.formats.read.model import open_model
from bitwright.measure.hessians import Statistics, regularized_hessians
from bitwright.measure.inputs import Observer
from bitwright.measure.observations import observe
from bitwright.model.run.blocks import BlockModel
from bitwright.model.weights.loader import Weights
from bitwright.model.weights.smoothing import ChannelSmoothing

SERVED = {"to": "compressed-tensors"}
IDS = torch.randint(3, 200, (4, 32), generator=torch.Generator().manual_seed(0))
PRESETS = dict(zip(NATIVE, ("FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "NVFP4", "MXFP4", "MXFP8"), strict=True))


@pytest.fixture(autouse=True)
def _uncompiled():
    with torch.compiler.set_stance("force_eager"):
        yield


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def seen(x):
    watcher = Observer(len(x))
    watcher(x)
    return watcher.inputs()


def features(model):
    return trace(model, IDS, lambda _: None)[0].features


def as_compared(folder):
    artifact = open_model(folder)
    return Compared.of(artifact, "", Weights(artifact)).model


@pytest.mark.parametrize("scheme", NATIVE, ids=str)
def test_inputs_are_rounded_as_compressed_tensors_does(scheme):
    x, arguments = randn(1, 64, 256) * randn(256).exp(), preset_name_to_scheme(PRESETS[scheme], []).input_activations
    ours = seen(x[0]).calibrated(INPUTS[scheme], 2)
    scale, zero = compute_dynamic_scales_and_zp(x, arguments, None, ours.scale)
    theirs = fake_quantize(x, scale, zero, arguments, global_scale=ours.scale)
    if scheme.name == "int8":  # the library scales a token to 127.5, and vLLM's kernel to 127
        theirs = fake_quantize(x, scale * (127.5 / 127), zero, arguments)
    assert tiny.distance(ours(x), theirs) < 0.05 * tiny.distance(x, theirs)


@pytest.mark.parametrize("rounding", [INPUTS[NVFP4], FP8_CACHE], ids=["inputs", "cache"])
def test_a_scale_leaves_room_where_that_is_free_and_clips_a_freak(rounding):
    x = randn(4096, 64)
    roomy = seen(x).calibrated(rounding, 2)
    assert tiny.distance(roomy(4 * x), 4 * x) < 1.01 * tiny.distance(roomy(x), x)
    freak = x.clone()
    freak[7, 3] = 3e6
    by_largest = type(rounding)(rounding.values, rounding.scales, rounding.group, rounding.scale_for(freak.max()))
    assert tiny.distance(seen(freak).calibrated(rounding, 2)(x), x) < 0.5 * tiny.distance(by_largest(x), x)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", {"input_layernorm", "post_attention_layernorm", "up_proj"}),
        ("gemma3_text", {"input_layernorm", "pre_feedforward_layernorm", "up_proj"}),
        ("opt", {"self_attn_layer_norm", "final_layer_norm"}),
        ("granitemoe", {"input_layernorm"}),
        ("deepseek_v32", {"up_proj"}),
        ("qwen3_5_moe_text", {"input_layernorm", "up_proj"}),
    ],
)
def test_smoothing_keeps_the_function_and_spares_what_routers_and_indexers_read(source_of, tmp_path, family, expected):
    model = BlockModel(Weights(open_model(source_of(family))))
    found = observe(model, None, [], tmp_path, bitwright.Reporter())
    smoothing = {fold: s for layer in range(model.inventory.layers) for fold, s in found.smoothing(layer).items()}
    assert {fold.divided[0].split(".")[-2] for fold in smoothing} == expected
    assert all(scales.std() > 0 for scales in smoothing.values())
    assert tiny.distance(features(BlockModel(model.weights.then(ChannelSmoothing(smoothing)))), features(model)) < 1e-4


@pytest.mark.parametrize(
    "asked",
    [{"bits": "nvfp4"}, {"bits": "int8", "kv_cache": "fp8"}, {"bits": "fp8", "weights_only": True, "kv_cache": "fp8"}],
    ids=str,
)
def test_compare_runs_a_checkpoint_as_transformers_does(dense, out, calibrated, asked, monkeypatch):
    monkeypatch.setitem(_TYPES, "int8", (127.5, _TYPES["int8"][1]))  # vLLM has 127
    result = bitwright.quantize(dense, out, **SERVED, **asked, **calibrated)
    assert result.plan.bytes == sum(tensor.nbytes for tensor in tiny.tensors(out).values())
    loaded = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32, device_map="cpu")
    with torch.no_grad():
        loaded.hf_quantizer.compressor.decompress_model(loaded)  # NVFP4 comes out in bfloat16
        theirs = torch.nn.Module.float(loaded).model(IDS).last_hidden_state
    unrounded = features(BlockModel(Weights(open_model(out))))
    assert tiny.distance(features(as_compared(out)), theirs) < 0.3 * tiny.distance(unrounded, theirs)


@pytest.fixture(scope="module")
def outlier(dense, tmp_path_factory):
    """It computes what `dense` does, with one huge channel into each attention and each down projection."""

    def change(tensors):
        for layer in ("model.layers.0", "model.layers.1"):
            tensors[f"{layer}.input_layernorm.weight"][5] *= 200
            for part in "qkv":
                tensors[f"{layer}.self_attn.{part}_proj.weight"][:, 5] /= 200
            tensors[f"{layer}.mlp.up_proj.weight"][9] *= 200
            tensors[f"{layer}.mlp.down_proj.weight"][:, 9] /= 200

    return tiny.edited(dense, tmp_path_factory.mktemp("outlier") / "model", change)


@pytest.mark.parametrize(("bits", "effort"), [("int8", "quick"), ("nvfp4", "standard"), ("int8", "max")])
@pytest.mark.families
def test_a_huge_channel_costs_little_and_smoothing_is_recorded(dense, outlier, tmp_path, calibrated, bits, effort):
    asked = SERVED | {"bits": bits, "effort": effort} | (calibrated if effort != "quick" else {})
    plain, found = (bitwright.quantize(source, tmp_path / source.name, **asked) for source in (dense, outlier))
    assert found.comparison.artifacts[0].kl < 1.5 * plain.comparison.artifacts[0].kl
    before, after = tiny.tensors(outlier), tiny.tensors(found.output)
    for tensor in (tensor for tensor in found.manifest.tensors if len(tensor.shape) == 1):
        assert (tensor.action == "copied") == after[tensor.name].equal(before[tensor.name])
        assert tensor.action == ("rescaled" if "layernorm" in tensor.name else "copied")
    assert "Channel scales were folded" in (found.output / "README.md").read_text()


def test_a_matrix_kept_in_float_is_not_rescaled(dense, out):
    bitwright.quantize(dense, out, **SERVED, bits="int8", effort="quick", pins=["*.0.mlp.down_proj*=float"])
    name = "model.layers.0.mlp.down_proj.weight"
    assert tiny.tensors(out)[name].equal(tiny.tensors(dense)[name])


@pytest.mark.families
def test_fused_sets_share_their_scales_and_an_unreached_expert_gets_its_layers(source_of, tmp_path, out, calibrated):
    def starve(tensors):
        tensors["model.layers.1.mlp.gate.e_score_correction_bias"][3] = -1e4
        tensors["model.layers.1.self_attn.k_proj.weight"] *= 8
        tensors["model.layers.1.mlp.experts.2.up_proj.weight"] *= 8

    source = tiny.edited(source_of("glm4_moe"), tmp_path / "source", starve)
    result = bitwright.quantize(source, out, **SERVED, bits="nvfp4", **calibrated)
    stored = tiny.tensors(out)

    def scales(pattern):
        found = [float(value) for name, value in stored.items() if re.search(rf"layers\.1\.{pattern}_global", name)]
        assert len(found) > 1 and all(0 < scale < 1e5 for scale in found)
        return set(found)

    assert [t.parts[0].tokens for t in result.manifest.tensors if "1.mlp.experts.3.down" in t.name] == [(0,)]
    for shared in (
        r"self_attn\.[qkv]_proj\.(weight)",
        r"self_attn\.[qkv]_proj\.input",
        r"mlp.experts.2.(gate|up)_proj.weight",
    ):
        assert len(scales(shared)) == 1
    assert len(scales(r"mlp.experts.\d.(gate|up)_proj.input")) == len(scales(r"mlp.experts.\d.down_proj.input")) == 1
    assert len(scales(r"mlp.experts.\d.up_proj.weight")) > 1


def test_compare_rounds_what_experts_read(moe, out):
    bitwright.quantize(moe, out, **SERVED, bits="fp8", effort="quick", pins=["*self_attn*=float"])
    model, rounding = BlockModel(Weights(open_model(out))), INPUTS[FP8]
    unrounded = features(model)
    for experts in model.experts.values():
        experts.inputs = lambda route, run, real=experts.inputs: (rounding(real(route, run)[0]), real(route, run)[1])
        experts.activate = lambda inner, real=experts.activate: rounding(real(inner))
    assert features(as_compared(out)).equal(features(model)) and not unrounded.equal(features(model))


@pytest.mark.parametrize("bits", ["nvfp4", "fp8"])
@pytest.mark.families
def test_a_price_includes_what_rounding_the_inputs_adds(dense, tmp_path, calibrated, bits):
    asked = SERVED | calibrated | {"bits": bits, "work_dir": tmp_path / "work"}
    both, alone = (
        bitwright.quantize(dense, tmp_path / str(only), **asked, weights_only=only) for only in (False, True)
    )
    measured = both.comparison.artifacts[0].kl - alone.comparison.artifacts[0].kl
    assert 0.6 < (both.plan.predicted_loss - alone.plan.predicted_loss) / measured < 1.7


def test_a_sink_does_not_raise_the_price_of_noise_in_other_channels(dense):
    model, watcher, costs = block_model(dense), Observer(1000), []
    input_group, measurements = model.inventory.input_groups()["model.layers.0.mlp.down_proj"], Mock()
    measurements.output_hessians.return_value = ()
    (rows, columns), stored = input_group[0].shape, model.weights.load(input_group[0])[None]
    x = watcher(torch.randn(1000, columns, generator=torch.Generator().manual_seed(0)))
    for seen in (x, torch.cat([x, 1e4 * torch.eye(columns)[:1]])):
        statistics = Statistics(
            (seen.T @ seen)[None], torch.full((1, rows), 1 / rows), torch.tensor([1000]), torch.zeros(1, 2)
        )
        batch = regularized_hessians(input_group, statistics)
        costs.append(channel_costs(measurements, batch, input_group[0], stored, watcher.inputs()))
    torch.testing.assert_close(costs[1], costs[0], rtol=0.01, atol=0)


def test_dynamic_fp8_at_quick_effort_runs_nothing_before_rounding(dense, out, monkeypatch):
    for step in ("probe", "observe"):
        monkeypatch.delattr(f"bitwright.pipeline.stages.{step}")
    assert bitwright.quantize(dense, out, **SERVED, bits="fp8", effort="quick").comparison.artifacts[0].kl < 0.05


def test_convert_keeps_the_stored_scales(dense, tmp_path, out, calibrated):
    bitwright.quantize(dense, tmp_path / "first", **SERVED, bits="nvfp4", kv_cache="fp8", **calibrated)
    bitwright.convert(tmp_path / "first", out, **SERVED)
    before, after = tiny.tensors(tmp_path / "first"), tiny.tensors(out)
    assert before.keys() == after.keys() and all(before[name].float().equal(after[name].float()) for name in before)
