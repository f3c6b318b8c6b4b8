"""Max effort reads more of the text that it is given."""

from types import SimpleNamespace

import pytest
import tiny
import torch
from running import Listener, open_source

import bitwright
from bitwright.calibrate import windows
from bitwright.pipeline import estimate, stages

USUAL, AMPLE = 512, 1536


@pytest.fixture
def most(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "DEFAULT_TOKENS", USUAL)
    monkeypatch.setattr(windows, "TOKENS_PER_EXPERT", USUAL)
    (text := tmp_path / "long.txt").write_text(tiny.words(6000), encoding="utf-8")
    return {"bits": 4, "effort": "max", "calibration": text}


@pytest.mark.parametrize(
    ("hidden", "experts", "top_k", "tokens"),
    [(576, 0, 0, 32_768), (2048, 0, 0, 49_152), (8192, 0, 0, 98_304), (1024, 32, 8, 98_304), (2048, 128, 8, 393_216)],
)
def test_the_count_grows_with_width_and_sparsity(hidden, experts, top_k, tokens):
    assert windows.ample_tokens(SimpleNamespace(hidden=hidden, experts=experts, top_k=top_k)) == tokens


def test_all_of_it_is_measured_and_the_usual_count_is_shifted_on(dense, out, most, monkeypatch):
    shifted_on = []
    monkeypatch.setattr(stages, "round_in_order", lambda _, own, *rest: shifted_on.append(own.calibration.numel()))
    manifest = bitwright.quantize(dense, out, **most).manifest
    (tensor,) = (own for own in manifest.tensors if own.name == "model.layers.0.self_attn.q_proj.weight")
    assert (tensor.parts[0].tokens[0], shifted_on) == (1.25 * AMPLE, [1.25 * USUAL])


@pytest.mark.parametrize(
    "other",
    [{"effort": "standard"}, {"tokens": USUAL}, {"max_memory": "20GB"}, {"max_disk": "5GB"}, {"calibration": "self"}],
)
def test_a_limit_or_written_text_keeps_the_usual_count(dense, most, other):
    assert bitwright.plan(dense, **most | other).calibration.tokens == USUAL


def test_a_machine_without_room_to_spare_keeps_the_usual_count(dense, most, monkeypatch):
    monkeypatch.setattr(estimate, "correction_bytes", lambda _, tokens, __: 10**15 * (tokens > AMPLE))
    assert bitwright.plan(dense, **most).calibration.tokens == USUAL


@pytest.mark.parametrize(("saved", "tokens"), [(0, USUAL), (1, AMPLE)])
def test_a_disk_has_room_to_spare_if_saved_work_is_what_fills_it(dense, most, tmp_path, monkeypatch, saved, tokens):
    bitwright.plan(dense, bits=4, tokens=64, work_dir=(work := tmp_path / "work"))
    peak = estimate.disk_bytes(open_source(dense).inventory, int(1.25 * AMPLE), torch.float32).peak
    (work / "other").write_bytes(bytes(saved * peak))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=int(1.2 * peak)))
    assert bitwright.plan(dense, work_dir=work, **most).calibration.tokens == tokens


def test_a_shorter_text_still_has_windows_held_out(dense, out, most):
    tokenizer = open_source(dense).tokenizer
    ids = tokenizer.encode(most["calibration"].read_text(encoding="utf-8"))
    most["calibration"].write_text(tokenizer.backend.decode(ids[:5600]), encoding="utf-8")
    result = bitwright.quantize(dense, out, reporter=(listener := Listener()), **most)
    assert USUAL < result.plan.calibration.tokens < AMPLE and "held-out" in result.comparison.text
    assert not any("fewer than the usual" in notice for notice in listener.notices)


@pytest.mark.parametrize(("planned", "rounded", "tokens"), [("max", "standard", AMPLE), ("standard", "max", USUAL)])
def test_a_plan_finds_its_tokens_again_at_another_effort(dense, out, most, planned, rounded, tokens):
    plan = bitwright.plan(dense, **most | {"effort": planned})
    result = bitwright.quantize(dense, out, plan=plan, effort=rounded)
    assert (plan.calibration.tokens, result.manifest.calibration.sha256) == (tokens, plan.calibration.sha256)


def test_pictures_stay_with_their_windows():
    ids = torch.arange(6)[:, None].repeat(1, 4)
    fewer = windows.Windows(ids, None, tuple({"pixel_values": row} for row in ids)).at_most(13)
    assert fewer.calibration[:, 0].tolist() == [own["pixel_values"][0] for own in fewer.images] == [1, 3, 5]
