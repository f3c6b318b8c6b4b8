"""Several sources of calibration text."""

import json
import shutil

import pytest
from running import Listener, cli, cli_json, open_source

import bitwright
from bitwright.calibrate import sampling
from bitwright.pipeline.calibration import Calibrator
from bitwright.pipeline.request import Settings


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private" / "notes").mkdir(parents=True)
    paths = [tmp_path / "private" / name for name in ("long.txt", "notes/a.jsonl", "short.txt")]
    for path, content in zip(paths, ("7" * 90_000, json.dumps({"text": "8" * 9000}), "9" * 20), strict=True):
        path.write_text(content)
    return paths[0], paths[1].parent, paths[2]


def digits(model, work, given, tokens):
    source, listener = open_source(model), Listener()
    found = Calibrator(source, Settings.resolve(None, None, given, tokens, None), work, listener).calibrate().windows
    text = source.tokenizer.backend.decode(found.calibration.flatten())
    return [text.count(digit) for digit in "789"], listener.notices


@pytest.mark.parametrize("tokens", [64, 2048])
def test_sources_of_any_size_get_even_shares(dense, files, tmp_path, tokens):
    for given in (files[:2], [str(files[0]), files[1]], list(map(str, files[:2]))):
        assert digits(dense, tmp_path, given, tokens) == ([tokens // 2, tokens // 2, 0], [])


def test_the_others_make_up_for_a_short_source(dense, files, tmp_path):
    length = open_source(dense).inventory.longest(512)
    counts, (notice,) = digits(dense, tmp_path, [files[0], files[2]], 8 * length)
    assert counts == [7 * length, 0, length] and "short.txt has only 20 tokens" in notice


@pytest.mark.families
def test_a_plan_is_followed_on_all_its_sources_and_the_output_hides_their_folders(dense, files, tmp_path, out):
    given = [word for name in (*files[:2], "self") for word in ("--calibration", name)]
    planned = cli_json("plan", dense, "-o", "p.json", "--bits", 4, "--tokens", 96, "--work-dir", "elsewhere", *given)
    sources = planned["calibration"]["sources"]
    assert [(one["kind"], one["tokens"]) for one in sources] == [("file", 32), ("file", 32), ("self-written", 32)]
    assert bitwright.quantize(dense, out, plan="p.json").manifest.calibration.sha256 == planned["calibration"]["sha256"]
    assert "--calibration long.txt --calibration notes --calibration self" in (out / "README.md").read_text()
    assert not any(b"private" in file.read_bytes() for file in out.iterdir())
    (files[1] / "0.txt").write_text("6" * 9000 * 2)
    assert "notes has changed" in cli("quantize", dense, "-o", "again", "--plan", "p.json", code=2).stderr


@pytest.mark.families
def test_self_alone_is_the_default(dense):
    default, named = (bitwright.plan(dense, bits=4, tokens=32, calibration=text) for text in (None, "self"))
    assert default.calibration == named.calibration


def test_a_source_that_cannot_be_had_is_refused(dense, files, monkeypatch):
    given = "plan", dense, "--bits", 4, "--calibration", files[0], "--calibration"
    assert "Cannot read missing.txt" in cli(*given, "missing.txt", code=2).stderr
    monkeypatch.setattr(sampling, "is_practical", lambda *_, **__: False)
    assert "read again for every token" in " ".join(cli(*given, "self", "--tokens", 64).stderr.split())
    with pytest.raises(bitwright.BitwrightError, match="both paths and records"):
        bitwright.plan(dense, bits=4, calibration=[files[0], {"text": "a"}])


@pytest.mark.families
def test_a_plan_of_an_earlier_release_is_followed_on_text_that_reads_otherwise(dense, files, out):
    made, listener = bitwright.plan(dense, bits=4, tokens=32, calibration=files[0]), Listener()
    record = made.calibration.model_copy(update={"sha256": "0" * 64})
    earlier = made.model_copy(update={"calibration": record, "software": {"bitwright": "0.3.0"}})
    used = bitwright.quantize(dense, out, plan=earlier, reporter=listener).manifest.calibration
    assert used.sha256 == made.calibration.sha256 and "gives other tokens" in listener.notices[0]


@pytest.mark.parametrize("flag", ["--text", "--adapter"])
def test_a_second_input_does_not_replace_the_first(dense, flag):
    assert "it takes one value" in cli("compare", dense, dense, flag, "a", flag, "b", code=2).stderr


def test_a_preview_says_that_it_reads_no_text(dense, files):
    assert "is not read" in cli("plan", dense, "--bits", 4, "--effort", "quick", "--calibration", files[0]).stderr


@pytest.mark.families
def test_text_that_the_model_wrote_is_reused_until_its_stop_tokens_change(dense, tmp_path):
    def writes_text():
        bitwright.plan(source, bits=4, tokens=128, work_dir=tmp_path / "work", reporter=(heard := Listener()))
        return "Writing calibration text" in heard.stages

    source = shutil.copytree(dense, tmp_path / "source")
    assert writes_text()
    (source / "LICENSE").write_text("Anyone may use it.")
    assert not writes_text()
    (source / "generation_config.json").write_text('{"eos_token_id": [1, 40]}')
    assert writes_text()
