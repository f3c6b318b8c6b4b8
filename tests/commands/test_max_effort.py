"""Blocks that make up for the errors before them."""

import pytest
import tiny
from loopback import loopback_only
from running import Listener

import bitwright
from bitwright.calibrate import sampling
from bitwright.pipeline import estimate, stages
from bitwright.round import quantize, sequential


def kl(result):
    return result.comparison.artifacts[0].kl


def drifts(result):
    """Return the relative error of each block's output."""
    return result.comparison.artifacts[0].drift_by_layer


def weights(result):
    return (result.output / "model.safetensors").read_bytes()


def tokens_seen(result):
    (tensor,) = (
        tensor for tensor in result.manifest.tensors if tensor.name == "model.layers.0.self_attn.q_proj.weight"
    )
    return tensor.parts[0].tokens[0]


def with_and_without_shifts(source, folder, monkeypatch, **settings):
    """Round twice from one measurement, and return both results."""
    settings |= {"effort": "max", "work_dir": folder / "work"}
    shifted = bitwright.quantize(source, folder / "shifted", **settings)
    monkeypatch.setattr(stages, "round_sequential", lambda *_: None)
    return shifted, bitwright.quantize(source, folder / "plain", **settings)


def strengthen_the_residual_stream(stored):
    """Give the embedding the size of a block's output.

    Otherwise the random blocks drown it. Rounding then leaves the hidden state half off or more, and any comparison of
    two roundings is noise.
    """
    for name, value in stored.items():
        if "embed_tokens" in name:
            value.mul_(8)


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "helium"])
def test_shifts_bring_every_block_of_every_family_closer(source_of, family, text, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "is_practical", lambda *_, **__: False)  # writing more text would take longest
    source = source_of(family)
    if not family.startswith("gemma"):  # It scales its embedding up itself.
        source = tiny.edited(source, tmp_path / "source", strengthen_the_residual_stream)
    shifted, plain = with_and_without_shifts(source, tmp_path, monkeypatch, bits=3, calibration=text, tokens=3072)
    assert all(ours < theirs for ours, theirs in zip(drifts(shifted), drifts(plain), strict=True))
    assert kl(shifted) < kl(plain)
    assert shifted.manifest.bytes == plain.manifest.bytes


@pytest.mark.families
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"to": "gguf", "bits": 4}),
        ("lfm2_moe", {"to": "cactus", "bpw": 3.5}),
        ("granitemoe", {"to": "autoround", "bits": 4}),
        ("glm_shared", {"to": "autoround", "bits": 4}),
        ("granitemoe", {"bits": 3, "pins": ["*.0.*down_proj*=float", "*.1.*up_proj*=float"]}),
    ],
)
def test_shifts_serve_every_kind_of_grid(source_of, family, settings, text, tmp_path, monkeypatch):
    settings |= {"calibration": text, "tokens": 3072}
    shifted, plain = with_and_without_shifts(source_of(family), tmp_path, monkeypatch, **settings)
    assert kl(shifted) < kl(plain)


@pytest.mark.families
def test_the_model_adds_a_quarter_to_given_text_only(dense, tmp_path, calibrated):
    given = bitwright.quantize(dense, tmp_path / "given", bits=4, effort="max", **calibrated)
    self_written = bitwright.quantize(dense, tmp_path / "own", bits=4, effort="max", tokens=256)
    assert (given.manifest.calibration.tokens, tokens_seen(given), tokens_seen(self_written)) == (2048, 2560, 256)


def test_a_single_window_is_enough(moe, out, text):
    assert tokens_seen(bitwright.quantize(moe, out, bits=4, effort="max", calibration=text, tokens=16)) == 16


@pytest.mark.families
def test_its_plan_gives_the_same_bytes_again(moe, tmp_path, calibrated):
    plan = bitwright.plan(moe, bpw=5, effort="max", **calibrated)
    direct = bitwright.quantize(moe, tmp_path / "direct", bpw=5, effort="max", **calibrated)
    assert weights(bitwright.quantize(moe, tmp_path / "planned", plan=plan)) == weights(direct)


@pytest.mark.families
def test_a_model_too_large_to_write_is_still_shifted(dense, out, calibrated, monkeypatch):
    monkeypatch.setattr(sampling, "is_practical", lambda *_, **__: False)
    shifts, listener, shift = [], Listener(), sequential.linear_correction
    monkeypatch.setattr(sequential, "linear_correction", lambda *a, **k: shifts.append(a) or shift(*a, **k))
    result = bitwright.quantize(dense, out, bits=4, effort="max", reporter=listener, **calibrated)
    assert shifts and tokens_seen(result) == 2048 and "none is added" in " ".join(listener.notices)


def test_a_limit_that_only_standard_effort_meets_costs_the_shifts_and_not_the_run(dense, out, calibrated, monkeypatch):
    monkeypatch.setattr(estimate, "correction_bytes", lambda *_: 3 * 10**9)
    monkeypatch.setattr(stages, "round_sequential", None)
    listener = Listener()
    bitwright.quantize(dense, out, bits=4, effort="max", max_memory="2GB", reporter=listener, **calibrated)
    assert "only tries more grids" in " ".join(listener.notices)


@pytest.mark.system
def test_interruptions_at_every_save_end_in_the_same_bytes(moe, tmp_path, out, calibrated, monkeypatch, batches):
    batches(elements=3 * 96 * 96)  # several tasks to a stack
    settings = {"bits": 4, "effort": "max", "work_dir": tmp_path / "work", **calibrated}
    expected, save, runs = weights(bitwright.quantize(moe, tmp_path / "clean", **settings)), quantize.save_atomically, 0

    def interrupting(tensors, path):
        save(tensors, path)
        if path not in saved or path.name == "streams":
            saved.add(path)
            raise KeyboardInterrupt

    saved = set()
    for module in (quantize, sequential):
        monkeypatch.setattr(module, "save_atomically", interrupting)
    while not out.exists():
        runs += 1
        try:
            result = bitwright.quantize(moe, out, **settings)
        except KeyboardInterrupt:
            continue
    assert runs > 10 and weights(result) == expected


@pytest.mark.families
def test_trials_of_other_sizes_leave_nothing_stale(dense, tmp_path, calibrated):
    found = bitwright.quantize(dense, tmp_path / "found", max_kl=0.01, effort="max", **calibrated)
    again = bitwright.quantize(dense, tmp_path / "again", plan=found.plan, **calibrated)
    assert kl(found) <= 0.01 and weights(found) == weights(again)


@pytest.mark.system
@loopback_only
def test_ray_gives_the_same_bytes(moe, tmp_path, calibrated):
    settings = {"bits": 4, "effort": "max", "work_dir": tmp_path / "work", **calibrated}
    alone, spread = (bitwright.quantize(moe, tmp_path / str(ray), ray=ray, **settings) for ray in (None, "local"))
    assert weights(alone) == weights(spread)
