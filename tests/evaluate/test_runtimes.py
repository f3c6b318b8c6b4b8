"""Artifacts scored in llama.cpp and mlx-lm."""

import json
import shutil
import sys

import gguf
import pytest
import tiny
from running import Listener, cli, cli_json

import bitwright
from bitwright.evaluate import comparison, runtimes

QUICK, SHORT = {"bits": 4, "effort": "quick"}, {"windows": 3, "length": 48}


@pytest.fixture(scope="module")
def made(dense, tmp_path_factory, llama_cpp_on_path):
    return bitwright.quantize(dense, tmp_path_factory.mktemp("gguf") / "out", to="gguf", **QUICK)


def test_llama_cpp_agrees_with_the_decoded_file_and_closes_the_job(dense, made):
    (score,) = cli_json("compare", dense, made.output, "--runtime", "--windows", 3, "--length", 48)["artifacts"]
    (own,) = bitwright.compare(dense, made.output, **SHORT).artifacts
    assert (score["runtime"], own.runtime) == ("llama.cpp", None) and score["kl_decoded"] == pytest.approx(own.kl)
    assert score["kl"] != own.kl and score["kl"] == pytest.approx(own.kl, rel=0.1)
    assert made.comparison.artifacts[0].runtime == "llama.cpp"
    assert "The files ran in llama.cpp" in (made.output / "README.md").read_text()


def test_a_fault_in_a_ggufs_metadata_shows_only_in_the_runtime(dense, made, tmp_path):
    file = shutil.copy(made.output / "model.gguf", tmp_path)
    field = gguf.GGUFReader(file, "r+").fields["llama.attention.layer_norm_rms_epsilon"]
    field.parts[field.data[0]][0] = 10.0
    (score,) = bitwright.compare(dense, file, runtime=True, **SHORT).artifacts
    assert score.kl > 5 * score.kl_decoded
    assert "its metadata may be wrong" in " ".join(cli("compare", dense, file, "--runtime").stdout.split())


def test_a_file_that_llama_cpp_rejects_is_an_error_with_its_cause(dense, made, tmp_path):
    file = shutil.copy(made.output / "model.gguf", tmp_path)
    field = gguf.GGUFReader(file, "r+").fields["llama.feed_forward_length"]
    field.parts[field.data[0]][0] += 32
    with pytest.raises(bitwright.BitwrightError, match=r"llama.cpp fails on these files .*wrong shape"):
        bitwright.compare(dense, file, runtime=True, **SHORT)


def test_a_slow_runtime_costs_the_job_nothing(dense, out, llama_cpp_on_path, monkeypatch):
    monkeypatch.setattr(comparison, "GRACE", 0.001)
    monkeypatch.setattr(comparison, "PATIENCE", 0)
    (score,) = bitwright.quantize(dense, out, to="gguf", reporter=(heard := Listener()), **QUICK).comparison.artifacts
    assert score.runtime is None and score.kl > 0 and "too slow here" in " ".join(heard.notices)
    assert "not in their own runtime" in (out / "README.md").read_text()


def test_mlx_lm_agrees_and_shows_a_setting_that_only_it_reads(moe, out):
    pytest.importorskip("mlx_lm")
    bitwright.quantize(moe, out, **QUICK)
    (score,) = bitwright.compare(moe, out, runtime=True, reporter=(heard := Listener()), **SHORT).artifacts
    assert any("MLX has no GPU" in notice for notice in heard.notices) == (sys.platform != "darwin")
    assert score.runtime == "mlx-lm" and score.kl == pytest.approx(score.kl_decoded, rel=0.2) and score.routing
    (out / "config.json").write_text(json.dumps(tiny.config(out) | {"rope_theta": 2.0}))
    (faulty,) = bitwright.compare(moe, out, runtime=True, **SHORT).artifacts
    assert faulty.kl > 3 * faulty.kl_decoded


@pytest.mark.parametrize(
    ("to", "message"),
    [("gguf", "library was not found"), ("autoround", "pip install vllm"), ("jang", "without --runtime")],
)
def test_a_runtime_that_is_absent_is_named_before_the_work(dense, out, to, message, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(runtimes, "_installed", lambda _: False)
    bitwright.quantize(dense, out, to=to, **QUICK)
    with pytest.raises(bitwright.BitwrightError, match=message):
        bitwright.compare(dense, out, runtime=True, reporter=(heard := Listener()))
    assert "Comparing" not in heard.stages
