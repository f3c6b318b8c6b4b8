"""Activations that float32 holds, and a runtime's float16 does not."""

import pytest
import tiny
import torch
from running import Listener, block_model

import bitwright
from bitwright.calibrate.windows import Windows
from bitwright.formats.gguf.ranges import SUMMED_ON_CUDA, SUMMED_ON_EVERY_DEVICE
from bitwright.measure.ranges import load_ranges, measure_ranges

DOWN = "model.layers.1.mlp.down_proj.weight"
SUMMED = (*SUMMED_ON_EVERY_DEVICE, *SUMMED_ON_CUDA)


def amplify(stored):
    for name, value in stored.items():
        if "layers.1." in name and any(part in name for part in ("gate_proj", "up_proj", "input_linear")):
            value *= 256


@pytest.fixture(scope="module")
def loud(dense, tmp_path_factory):
    return tiny.edited(dense, tmp_path_factory.mktemp("loud") / "model", amplify)


def schemes(result):
    return {tensor.name: tensor.scheme for tensor in result.plan.tensors}


def test_the_ranges_are_those_of_the_whole_models_inputs(dense, tmp_path):
    model = block_model(dense)
    measure_ranges(model, Windows(tiny.IDS), tmp_path, lambda _: None)
    whole = tiny.whole(dense)
    seen = []
    whole.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with torch.no_grad():
        whole(tiny.IDS)
    sums = torch.stack([block.sum(-1) for block in seen[0].split(32, -1)])
    expected = float(seen[0].abs().max()), float(sums.abs().max())
    assert load_ranges(model.inventory, tmp_path)[DOWN] == pytest.approx(expected, rel=1e-4)


@pytest.mark.families
@pytest.mark.parametrize("size", [{"like": "Q5_K_M"}, {"bpw": 5.2}, {"bits": 5}])
@pytest.mark.parametrize("effort", ["quick", "standard"])
def test_a_matrix_with_large_inputs_gets_no_type_that_sums_them_in_float16(loud, out, text, size, effort):
    given = {"calibration": text, "tokens": 256} if effort == "standard" else {}
    result = bitwright.quantize(loud, out, to="gguf", effort=effort, reporter=(heard := Listener()), **size, **given)
    chosen = schemes(result)
    assert result.passed and chosen.pop(DOWN) not in SUMMED and set(chosen.values()) & set(SUMMED)
    assert result.plan.bytes <= (result.plan.budget_bytes or result.plan.bytes)
    assert ("Finding the largest activations" in heard.stages) == (effort == "quick")


def test_experts_are_watched_too(moe, out, tmp_path):
    result = bitwright.quantize(tiny.edited(moe, tmp_path / "m", amplify), out, to="gguf", bits=5, effort="quick")
    downs = [scheme for name, scheme in schemes(result).items() if "down_proj" in name]
    assert downs[0] in SUMMED and downs[1] not in SUMMED


def test_a_plan_that_saw_no_activations_is_mended_within_its_size(loud, out):
    plan = bitwright.plan(loud, to="gguf", bits="Q5_1", effort="quick")
    result = bitwright.quantize(loud, out, plan=plan, reporter=(heard := Listener()))
    assert result.passed and schemes(result)[DOWN] not in SUMMED and result.plan.bytes <= plan.bytes
    assert any(DOWN in notice and "overflow" in notice for notice in heard.notices)


@pytest.mark.usefixtures("output_may_fail")
def test_a_type_that_is_asked_for_by_name_stays_and_fails(loud, out):
    result = bitwright.quantize(loud, out, to="gguf", bits="Q5_1", effort="quick")
    assert schemes(result)[DOWN] == "Q5_1" and f"NaN, since the inputs of {DOWN}" in result.failures[0]


@pytest.mark.usefixtures("output_may_fail")
def test_values_beyond_llama_cpps_cache_fail_without_llama_cpp(dense, out, tmp_path):
    def huge_values(stored):
        stored["model.layers.0.self_attn.v_proj.weight"] *= 1e5

    source = tiny.edited(dense, tmp_path / "m", huge_values)
    assert "-ctv bf16" in bitwright.quantize(source, out, to="gguf", bits=8, effort="quick").failures[0]


@pytest.mark.parametrize(("to", "dtype"), [("cactus", torch.bfloat16), ("mlx", torch.float16)])
def test_a_runtime_that_would_compute_in_float16_is_refused_before_rounding(tmp_path, out, to, dtype):
    source = tiny.edited(tiny.make(tmp_path / "a", dtype=dtype), tmp_path / "b", amplify)
    with pytest.raises(bitwright.BitwrightError, match=r"would compute in float16.*--to gguf"):
        bitwright.quantize(source, out, to=to, bits=4, effort="quick", reporter=(heard := Listener()))
    assert "Rounding" not in heard.stages


def test_saved_ranges_that_are_damaged_or_lost_are_found_again(loud, text, tmp_path):
    options = {"to": "gguf", "bpw": 5.2, "calibration": text, "tokens": 256, "work_dir": tmp_path}
    first = bitwright.plan(loud, **options)
    damaged, lost, *_ = sorted(tmp_path.glob("measured-*/ranges*"))
    saved = damaged.read_bytes(), lost.read_bytes()
    damaged.write_bytes(saved[0][:-4] + bytes(4))
    lost.unlink()
    assert bitwright.plan(loud, reporter=(heard := Listener()), **options).tensors == first.tensors
    assert "Measuring" not in heard.stages and (damaged.read_bytes(), lost.read_bytes()) == saved
