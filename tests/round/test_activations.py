"""Runtimes that round activations: scales, smoothing, prices, and the same rounding in `compare`."""

import pytest
import tiny
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from transformers import AutoModelForCausalLM

import bitwright
from bitwright.codecs.activations import FP8_CACHE, INPUTS
from bitwright.codecs.scheme import NATIVE, NVFP4
from bitwright.evaluate.comparison import Compared
from bitwright.evaluate.divergence import trace
from bitwright.formats.artifact import open_artifact
from bitwright.measure.inputs import Watcher
from bitwright.measure.observations import observe
from bitwright.measure.smoothing import Smoothed
from bitwright.model.blocks import BlockModel
from bitwright.model.weights import Weights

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
    watcher = Watcher(len(x))
    watcher(x)
    return watcher.inputs()


def features(model):
    return trace(model, IDS, lambda _: None)[0].features


def as_compared(folder):
    artifact = open_artifact(folder)
    return Compared.of(artifact, "", Weights(artifact)).model


@pytest.mark.parametrize("scheme", NATIVE, ids=str)
def test_inputs_are_rounded_as_compressed_tensors_does(scheme):
    x, arguments = randn(1, 64, 256) * randn(256).exp(), preset_name_to_scheme(PRESETS[scheme], []).input_activations
    ours = seen(x[0]).calibrated(INPUTS[scheme], 2)
    scale, zero = compute_dynamic_scales_and_zp(x, arguments, None, ours.scale)
    theirs = fake_quantize(x, scale, zero, arguments, global_scale=ours.scale)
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
    model = BlockModel(Weights(open_artifact(source_of(family))))
    found = observe(model, None, [], tmp_path, bitwright.Reporter())
    smoothing = {fold: s for layer in range(model.inventory.layers) for fold, s in found.smoothing(layer).items()}
    assert {fold.divided[0].split(".")[-2] for fold in smoothing} == expected
    assert all(scales.std() > 0 for scales in smoothing.values())
    assert tiny.distance(features(BlockModel(Smoothed(model.weights, smoothing))), features(model)) < 1e-4


@pytest.mark.parametrize(
    "asked", [{"bits": "nvfp4"}, {"bits": "int8", "kv_cache": "fp8"}, {"bits": "fp8", "weights_only": True, "kv_cache": "fp8"}], ids=str
)
def test_compare_runs_a_checkpoint_as_transformers_does(dense, out, calibrated, asked):
    result = bitwright.quantize(dense, out, **SERVED, **asked, **calibrated)
    assert result.plan.bytes == sum(tensor.nbytes for tensor in tiny.tensors(out).values())
    loaded = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32, device_map="cpu")
    with torch.no_grad():
        loaded(IDS[:, :1]) if "nvfp4" not in asked.values() else None
        theirs = loaded.float().model(IDS).last_hidden_state
    unrounded = features(BlockModel(Weights(open_artifact(out))))
    assert tiny.distance(features(as_compared(out)), theirs) < 0.3 * tiny.distance(unrounded, theirs)
