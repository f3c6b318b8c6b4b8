"""Files that do not work fail the job, and stay. Those that need a runtime are in test_runtimes.py."""

import json
import math

import pytest
from faulty import after_writing, scales_times
from running import Listener, cli, cli_json

import bitwright

pytestmark = pytest.mark.job_steps("plain_rounding")

QUICK = "--effort", "quick"


def cut_short(folder):
    file = next(file for file in folder.iterdir() if file.suffix in (".gguf", ".safetensors"))
    file.write_bytes(file.read_bytes()[:-999])


@pytest.mark.usefixtures("output_may_fail")
@pytest.mark.parametrize(
    ("to", "bits", "damage", "said"),
    [
        ("mlx", 8, scales_times(math.nan), "NaN"),
        ("gguf", 8, scales_times(math.nan), "NaN"),
        ("mlx", 4, scales_times(100), "rounding to nearest"),
        ("gguf", 8, scales_times(100), "rounding to nearest"),
        ("compressed-tensors", "int8", scales_times(100), "rounding to nearest"),
        ("mlx", 8, cut_short, "cannot be read back"),
        ("gguf", 8, cut_short, "cannot be read back"),
    ],
)
def test_ruined_files_fail_and_every_record_says_so_first(dense, out, tmp_path, monkeypatch, to, bits, damage, said):
    after_writing(monkeypatch, damage)
    result = cli_json("quantize", dense, "--to", to, "--bits", bits, *QUICK, "-o", out, code=1)
    assert list(result)[:2] == ["passed", "failures"] and not result["passed"] and said in result["failures"][0]
    manifest = bitwright.load_manifest(out)
    assert not manifest.passed and list(manifest.failures) == result["failures"]
    assert manifest.comparison is None or not manifest.comparison.passed
    card = (out / "README.md").read_text()
    assert card.split("---\n")[2].lstrip().startswith("**These files failed") and said in card.partition("\n# ")[0]
    assert said in (out / "bitwright_report.html").read_text().partition("<dl>")[0]
    assert str(tmp_path) not in card + json.dumps(result["failures"])
    assert all((out / name).is_file() for name in result["files"]) and (tmp_path / "out.work").is_dir()


@pytest.mark.usefixtures("output_may_fail")
def test_the_work_of_a_failed_job_serves_the_next_without_its_rounding(dense, calibrated, out, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        after_writing(patch, scales_times(math.nan))
        assert not bitwright.quantize(dense, out, bits=4, **calibrated).passed
    out.rename(tmp_path / "failed")
    assert bitwright.quantize(dense, out, bits=4, reporter=(heard := Listener()), **calibrated).passed
    assert "Measuring" not in heard.stages and "Rounding" in heard.stages
    assert not (tmp_path / "out.work").exists()


def test_a_sound_output_passes(dense, out):
    result = cli_json("quantize", dense, "--bits", 4, *QUICK, "-o", out)
    assert (result["passed"], result["failures"]) == (True, []) and "failed" not in (out / "README.md").read_text()


def test_a_loss_that_the_user_pinned_is_no_failure(dense, out):
    result = bitwright.quantize(dense, out, bits=8, pins=["*layers.0.mlp.down_proj=2"], effort="quick")
    score = result.comparison.artifacts[0]
    assert score.kl > 10 * score.plain_rounding.kl + 0.02 and result.passed


@pytest.mark.usefixtures("output_may_fail")
def test_a_ladder_with_a_failed_rung_fails_and_does_not_suggest_it(dense, out, monkeypatch):
    after_writing(monkeypatch, scales_times(math.nan))
    command = "quantize", dense, "--to", "gguf", "--bpw", 4.9, "--like", "Q8_0", "--name", "m", *QUICK, "-o", out
    result = cli_json(*command, code=1)
    assert [rung["passed"] for rung in result["rungs"]] == [True, False] and "m-Q8_0" in result["failures"][0]
    assert "m-4.9bpw.gguf" in (out / "Modelfile").read_text()
    assert "m-Q8&#95;0" in (out / "README.md").read_text().partition("\n# ")[0]
    assert "failed" in cli(*command, code=1).stdout
