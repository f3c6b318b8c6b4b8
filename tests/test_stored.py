"""What releases stored: a plan with its work folder, an output, a repair record and, from 0.5.0, a ladder."""

import json
import shutil
from pathlib import Path

import pytest
from running import Listener

import bitwright
from bitwright.auditing.results import Repair


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "stored" / "0.3.0", tmp_path / "stored")


@pytest.fixture
def later(tmp_path):
    """Release 0.5.0 made these from the same source."""
    return shutil.copytree(Path(__file__).parent / "stored" / "0.5.0", tmp_path / "later")


def kl(stored, output):
    """On that release's built-in sample."""
    return bitwright.compare(stored / "source", output, text=stored / "sample.txt", windows=8).artifacts[0].kl


def holds(found, stored):
    """Whether nothing that was stored is lost or changed."""
    if isinstance(stored, dict):
        return all(holds(found[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(found) == len(stored) and all(map(holds, found, stored))
    return found == stored


@pytest.mark.parametrize(
    ("file", "load"),
    [
        ("plan.json", bitwright.load_plan),
        ("output/bitwright_manifest.json", bitwright.load_manifest),
        ("bitwright_repair.json", lambda path: Repair.model_validate_json(path.read_text())),
    ],
)
def test_a_record_opens_whole(stored, later, file, load):
    for path in (stored / file, later / file):
        assert holds(load(path).model_dump(mode="json"), json.loads(path.read_text()))


def test_a_plan_is_followed_on_its_saved_tokens_and_new_measurements(stored, tmp_path):
    first, second = Listener(), Listener()
    tokens = {path: path.read_bytes() for path in stored.glob("plan.json.work/tokens-*")}
    result = bitwright.quantize(stored / "source", tmp_path / "a", plan=stored / "plan.json", reporter=first)
    before = bitwright.load_manifest(stored / "output")
    assert result.plan.tensors == bitwright.load_plan(stored / "plan.json").tensors
    assert (result.manifest.bytes, result.manifest.calibration) == (before.bytes, before.calibration)
    assert kl(stored, result.output) == pytest.approx(before.comparison.artifacts[0].kl, rel=0.2)
    assert "Measuring" in first.stages and "Writing calibration text" not in first.stages
    assert "another version of the method" in first.notices[0]
    assert "lacks checksums" in (tmp_path / "a/README.md").read_text()
    assert tokens and all(path.read_bytes() == data for path, data in tokens.items())
    bitwright.quantize(
        stored / "source", tmp_path / "b", bpw=7, tokens=128, work_dir=stored / "plan.json.work", reporter=second
    )
    assert not {"Measuring", "Writing calibration text"} & set(second.stages) and not second.notices


def test_an_output_is_read_as_it_was_measured(stored):
    measured = bitwright.load_manifest(stored / "output").comparison.artifacts[0].kl
    assert kl(stored, stored / "output") == pytest.approx(measured, rel=1e-3)


def test_a_later_plan_is_followed_on_its_saved_tokens(stored, later, tmp_path):
    tokens = {path: path.read_bytes() for path in later.glob("plan.json.work/tokens-*")}
    heard = Listener()
    result = bitwright.quantize(stored / "source", tmp_path / "a", plan=later / "plan.json", reporter=heard)
    before = bitwright.load_manifest(later / "output")
    assert result.passed and result.plan.tensors == bitwright.load_plan(later / "plan.json").tensors
    assert (result.manifest.bytes, result.manifest.calibration) == (before.bytes, before.calibration)
    assert kl(stored, result.output) == pytest.approx(kl(stored, later / "output"), rel=0.2)
    assert "Writing calibration text" not in heard.stages and "another version of the method" in heard.notices[0]
    work, again = later / "plan.json.work", Listener()
    bitwright.quantize(stored / "source", tmp_path / "b", bpw=7, tokens=128, work_dir=work, reporter=again)
    assert not {"Measuring", "Writing calibration text"} & set(again.stages)
    assert tokens and all(path.read_bytes() == data for path, data in tokens.items())


def add_rung(stored, later):
    options = {"to": "gguf", "name": "tiny", "tokens": 128, "work_dir": later / "plan.json.work"}
    return bitwright.quantize(stored / "source", later / "ladder", like="Q5_0", **options)


def test_a_stored_ladder_keeps_its_rungs_and_takes_another(stored, later, converter):
    before = {path: path.read_bytes() for path in later.glob("ladder/**/*Q[48]_0*") if path.is_file()}
    result = add_rung(stored, later)
    assert result.passed and [rung.output.name for rung in result.rungs] == [f"tiny-Q{n}_0.gguf" for n in (4, 5, 8)]
    assert len(before) == 4 and all(path.read_bytes() == data for path, data in before.items())


@pytest.mark.parametrize("file", ["chat_template.jinja", "generation_config.json"])
def test_a_stored_ladder_takes_no_rung_with_another_template_or_stop_token(stored, later, file, converter):
    path = stored / "source" / file
    path.write_text(path.read_text().replace("<|end|>", "<|end|>!").replace('"eos_token_id": 1', '"eos_token_id": 2'))
    with pytest.raises(bitwright.BitwrightError, match=f"another tokenizer, template.*{file}"):
        add_rung(stored, later)


def test_stored_tokens_serve_until_the_stop_tokens_change(stored, later):
    def writes_text():
        work = later / "plan.json.work"
        bitwright.plan(stored / "source", bpw=6, tokens=128, work_dir=work, reporter=(heard := Listener()))
        return "Writing calibration text" in heard.stages

    assert not writes_text()
    (stored / "source/generation_config.json").write_text('{"eos_token_id": [1, 40]}')
    assert writes_text()
