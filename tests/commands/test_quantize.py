import json
import re

import pytest
import tiny
from running import Listener, cli, cli_json, parts

import bitwright
from bitwright.pipeline import writing
from bitwright.store.staging import staged_folder
from bitwright.store.work import work_folder


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("bpw", [4.5, 5.7, 8.0])
def test_lands_just_under_the_budget(model, out, calibrated, bpw):
    result = bitwright.quantize(model, out, bpw=bpw, **calibrated)
    written = sum(tensor.nbytes for tensor in tiny.tensors(out).values())
    parameters = sum(parameter.numel() for parameter in tiny.whole(model).parameters())
    assert 0.99 * bpw <= 8 * written / parameters <= bpw
    assert written == result.plan.bytes == result.manifest.bytes == result.comparison.artifacts[0].bytes


def test_calibration_beats_priors(dense, tmp_path, calibrated):
    unseen = tmp_path / "unseen.txt"
    unseen.write_text(tiny.words(1000, seed=9))
    bitwright.quantize(dense, tmp_path / "quick", bpw=5, effort="quick")
    manifest = bitwright.quantize(dense, tmp_path / "standard", bpw=5, **calibrated).manifest
    quick, standard = bitwright.compare(dense, [tmp_path / "quick", tmp_path / "standard"], text=unseen).artifacts
    assert standard.kl < 0.85 * quick.kl
    assert 0.5 < sum(part.predicted_loss for part in parts(manifest)) / standard.kl < 2


def test_the_manifest_accounts_for_every_source_tensor(model, out, calibrated):
    result = bitwright.quantize(model, out, bpw=6, **calibrated)
    manifest, stored = bitwright.load_manifest(out), tiny.tensors(out)
    assert manifest == result.manifest and bitwright.load_plan(out / "bitwright_plan.json") == result.plan
    assert {tensor.name for tensor in manifest.tensors} == set(tiny.tensors(model))
    assert {name for part in parts(manifest) for name in part.stored_as} == set(stored)
    assert sum(tensor.bytes for tensor in manifest.tensors) == sum(value.nbytes for value in stored.values())
    for part in parts(manifest):
        if part.scheme != "float":
            assert sum(part.tokens) == 2048 * (2 if "experts" in part.planned else 1) and 0 < part.error < 0.6
    assert str(model.parent.parent) not in "".join(path.read_text() for path in out.glob("bitwright_*"))


def test_the_default_needs_no_text_and_repeats_exactly(moe, tmp_path):
    first, second = (bitwright.quantize(moe, tmp_path / name / "out", bpw=6, tokens=1024) for name in "ab")
    assert first.plan.calibration.kind == "self-written" and first.comparison.text == "the built-in sample"
    assert files(first.output) == files(second.output)
    assert [path.name for path in (tmp_path / "a").iterdir()] == ["out"]


@pytest.mark.families
def test_a_work_folder_is_reused_only_for_the_same_model_and_text(dense, tmp_path, calibrated):
    def measures(name, source=dense, **changes):
        listener, settings = Listener(), calibrated | {"bpw": 5} | changes
        bitwright.quantize(source, tmp_path / name, work_dir=tmp_path / "work", reporter=listener, **settings)
        return "Measuring" in listener.stages

    other = tiny.edited(dense, tmp_path / "other", lambda stored: stored["model.norm.weight"].mul_(2))
    assert measures("first") and not measures("larger", bpw=7)
    assert measures("tokens", tokens=1024) and measures("seed", seed=1) and measures("model", other)


def test_a_failed_run_leaves_no_output_and_keeps_its_measurements(dense, out, text, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    arguments = "quantize", dense, "-o", out, "--bpw", 5, "--calibration", text, "--tokens", 512
    with monkeypatch.context() as patch:
        patch.setattr(writing, "copy_side_files", full)
        assert "No space left" in cli(*arguments, code=2).stderr
    assert [path.name for path in out.parent.iterdir()] == ["out.work"]
    assert not {"Measuring:", "Pricing:", "Rounding:"} & set(cli(*arguments).stderr.split())
    assert [path.name for path in out.parent.iterdir()] == ["out"]


def test_nothing_of_the_users_is_overwritten(dense, out, tmp_path):
    for taken in (out, tmp_path / "new.work"):
        taken.mkdir()
        (taken / "mine").write_text("keep")
    for output, message in ((out, "already exists"), (tmp_path / "new", "not a work folder"), (dense, "exists")):
        with pytest.raises(bitwright.BitwrightError, match=message):
            bitwright.quantize(dense, output, bits=4, effort="quick")
    bitwright.quantize(dense, tmp_path / "third", bits=4, tokens=64, work_dir=out)
    assert (out / "mine").read_text() == (tmp_path / "new.work/mine").read_text() == "keep"


def test_an_output_that_appears_meanwhile_is_kept_and_so_is_ours(out):
    with pytest.raises(bitwright.BitwrightError, match="finished output is"), staged_folder(out) as folder:
        (folder / "ours").touch()
        out.mkdir()
        (out / "theirs").touch()
    assert sorted(path.name for path in out.parent.glob("*/*")) == ["ours", "theirs"]


def test_two_runs_cannot_share_a_folder(dense, out, tmp_path):
    with work_folder(tmp_path / "work", named=True), pytest.raises(bitwright.BitwrightError, match="is using"):
        bitwright.quantize(dense, out, bits=4, effort="quick", work_dir=tmp_path / "work")
    with staged_folder(out), pytest.raises(bitwright.BitwrightError, match="is writing"):
        bitwright.quantize(dense, out, bits=4, effort="quick")


def test_the_command_line(moe, out, text, tmp_path):
    shown = cli("quantize", moe, "--to", "mlx", "-o", out, "--size", "220kB", "--calibration", text, "--tokens", 512)
    assert "Its KL is" in shown.stdout and "bitwright_report.html" in shown.stdout
    page = (out / "bitwright_report.html").read_text()
    for expected in ("expert down_proj", "float: 0-1", "measured on 512 tokens", "KL, mean", "Same experts"):
        assert expected in page
    assert "Rounding" in shown.stderr
    summary = cli_json("quantize", moe, "-o", tmp_path / "b", "--bits", 4, "--set", "*v_proj=8", "--effort", "quick")
    assert summary["evidence"] == "priors" and summary["comparison"]["artifacts"][0]["kl"] > 0
    assert json.loads((tmp_path / "b/config.json").read_text())["quantization"]["bits"] == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--bpw", 4, "--bits", 4], "exactly one way"),
        (["--bpw", "nan"], "not a size"),
        (["--size", "big"], "not a size"),
        (["--bits", 7], "2, 3, 4, 5, 6, 8"),
        (["--bits", 4, "--group-size", 48], "32, 64, 128"),
        (["--bpw", 5, "--group-size", 32], "goes with --bits"),
        (["--bpw", 5, "--to", "onnx"], "not a format"),
        (["--bpw", 5, "--set", "*nothing*=4"], "matches no tensor"),
        (["--bpw", 5, "--set", "*norm*=4"], "stay in float"),
        (["--bpw", 5, "--set", "*q_proj"], "GLOB=BITS"),
        (["--bpw", 5, "--tokens", 0], "too few"),
        (["--bpw", 5, "--seed", -1], "out of range"),
        (["--bpw", 5, "--calibration", "missing.txt"], "Cannot read missing.txt"),
        (["--bpw", 5, "--plan", "plan.json"], "already fixes"),
        (["--plan", "missing.json"], "Cannot read"),
    ],
)
def test_bad_options_get_one_message_and_leave_nothing(dense, out, arguments, message):
    result = cli("quantize", dense, "-o", out, *arguments, code=2)
    (said,) = (line for line in result.stderr.splitlines() if not line.startswith("Testing "))  # a GPU
    assert message in said and not result.stdout
    assert not list(out.parent.iterdir())


def test_a_terminal_gets_a_bar_with_the_time_left(dense, out, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    shown = cli("quantize", dense, "-o", out, "--bits", 4, "--effort", "quick").stderr
    assert re.search(r"[A-Z][a-z ]+ .*━.* 0:00:\d\d gone, 0:\d\d:\d\d left", shown) and "done in" not in shown
