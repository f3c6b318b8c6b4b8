"""The passes in bfloat16, which is imitated where the processor lacks it."""

import shutil

import pytest
import tiny
import torch
from running import Listener, block_model, open_source

import bitwright
from bitwright.backend.device import Backend
from bitwright.backend.precision import Precision
from bitwright.backend.resources import Resources
from bitwright.calibrate import sampling
from bitwright.calibrate.windows import Windows
from bitwright.measure import measurements, passes
from bitwright.model.run import lowbit
from bitwright.model.run.blocks import BlockModel
from bitwright.pipeline.job import precision_for, uses_integers
from bitwright.progress import Reporter

WINDOWS = Windows(torch.randint(2, tiny.IMAGE, (8, 64), generator=torch.Generator().manual_seed(2)))


def measured(folder, work, dtype, integers=False):
    work.mkdir()
    model = BlockModel(block_model(folder).weights.at(dtype, integers=integers))
    return passes.measure(model, WINDOWS, 0, work, Reporter())


@pytest.fixture
def integers(monkeypatch):
    """Let even a few tokens be multiplied in integers."""
    monkeypatch.setattr(lowbit, "_LEAST_INTEGER_TOKENS", 1)


# Each limit is about twice the family's largest distance.
@pytest.mark.parametrize(("family", "limit"), [("llama", 0.025), ("deepseek_v3", 0.25), ("qwen3_5_text", 0.1)])
def test_hessians_move_a_little_and_are_summed_in_float32(source_of, family, limit, tmp_path):
    exact = measured(source_of(family), tmp_path / "float32", torch.float32)
    narrow = measured(source_of(family), tmp_path / "bfloat16", torch.bfloat16)
    distances = []
    for input_group in block_model(source_of(family)).inventory.input_groups():
        H = narrow.load(input_group).H
        assert H.dtype == torch.float32
        distances.append(tiny.distance(H, exact.load(input_group).H))
    assert 1e-4 < min(distances) <= max(distances) < limit
    assert torch.tensor(distances).median() < 0.1


@pytest.mark.skipif(not Backend().has_integers(), reason="this processor has no integer matmul")
@pytest.mark.parametrize(("family", "limit"), [("llama", 0.15), ("granitemoe", 0.3)])
def test_integers_move_the_hessians_far_less_than_other_text_does(source_of, family, limit, tmp_path, recipe, integers):
    recipe(min_gradient_tokens=128)
    exact = measured(source_of(family), tmp_path / "float32", torch.float32)
    rounded = measured(source_of(family), tmp_path / "integers", torch.float32, integers=True)
    input_groups = block_model(source_of(family)).inventory.input_groups()
    distances = [tiny.distance(rounded.load(name).H, exact.load(name).H) for name in input_groups]
    assert 1e-3 < torch.tensor(distances).median() <= max(distances) < limit


@pytest.mark.parametrize("least_sampled", [128, 2048])
def test_activations_kept_in_bfloat16_give_the_same_hessians(
    moe, tmp_path, monkeypatch, recipe, integers, least_sampled
):
    recipe(min_gradient_tokens=least_sampled)
    kept = measured(moe, tmp_path / "kept", torch.bfloat16, integers=True)
    monkeypatch.setattr(measurements, "KEPT_HESSIAN_BYTES", 0)
    rebuilt = measured(moe, tmp_path / "rebuilt", torch.bfloat16, integers=True)
    assert all(
        kept.load(input_group).H.equal(rebuilt.load(input_group).H)
        for input_group in block_model(moe).inventory.input_groups()
    )


def test_the_imitation_computes_what_the_hardware_does():
    x, weight = torch.randn(2, 48, 64, generator=torch.Generator().manual_seed(0))
    real, imitated = (Precision(torch.bfloat16, native).linear(x, weight) for native in (True, False))
    assert (real == imitated).float().mean() > 0.99 and real.dtype == torch.float32


@pytest.mark.parametrize("family", ["gpt_oss", "granitemoe"])
@pytest.mark.families
def test_a_job_in_real_bfloat16_tensors_loses_what_the_imitation_does(source_of, family, tmp_path, monkeypatch):
    """It writes its text from a bfloat16 copy, and rebuilds its experts' Hessians."""
    monkeypatch.setattr(measurements, "KEPT_HESSIAN_BYTES", 0)
    monkeypatch.setattr(sampling, "WIDE", 0)
    monkeypatch.setattr(sampling, "has_integer_matmul", lambda: False)
    losses = []
    for native in (True, False):
        monkeypatch.setattr(Backend, "has_bfloat16", lambda _, native=native: native)
        settings = {"bits": 4, "tokens": 128, "precision": "bfloat16", "work_dir": tmp_path / "work"}
        losses.append(bitwright.quantize(source_of(family), tmp_path / str(native), **settings).plan.predicted_loss)
        for folder in (*tmp_path.glob("work/measured-*"), *tmp_path.glob("work/priced-*")):
            shutil.rmtree(folder)
    assert losses[0] == pytest.approx(losses[1], rel=0.05)


@pytest.mark.families
def test_auto_takes_it_only_where_it_is_faster(dense, glm):
    fast = Resources().capacity()._replace(bfloat16=True)
    assert precision_for(open_source(glm), fast) == torch.bfloat16
    assert precision_for(open_source(glm), fast._replace(bfloat16=False)) == torch.float32
    assert precision_for(open_source(dense), fast) == torch.float32
    fast = fast._replace(integers=True)
    assert uses_integers(open_source(glm), fast) and not uses_integers(open_source(dense), fast)


def test_each_precision_has_its_own_measurements(dense, tmp_path, calibrated):
    listener, settings = Listener(), {"bits": 4, "work_dir": tmp_path / "work", **calibrated}
    for name in ("float32", "bfloat16"):
        result = bitwright.quantize(dense, tmp_path / name, precision=name, reporter=listener, **settings)
        assert result.manifest.precision == name
    assert listener.stages.count("Measuring") == 2
    with pytest.raises(bitwright.BitwrightError, match="'half' is not a precision"):
        bitwright.plan(dense, bits=4, precision="half")
