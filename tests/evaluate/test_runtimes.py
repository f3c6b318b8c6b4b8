"""Artifacts scored in llama.cpp and mlx-lm."""

import json
import shutil
import sys
from pathlib import Path

import gguf
import pytest
import tiny
from faulty import after_writing, set_field
from running import Listener, cli, cli_json

import bitwright
from bitwright.evaluate import comparison, runtimes
from bitwright.evaluate.verdict import is_far_above
from bitwright.formats.read.model import open_model

pytestmark = pytest.mark.job_steps("runtime", "plain_rounding")

QUICK, SHORT = {"bits": 4, "effort": "quick"}, {"windows": 3, "length": 48}


@pytest.fixture(scope="module")
def made(dense, tmp_path_factory, llama_cpp_on_path):
    return bitwright.quantize(dense, tmp_path_factory.mktemp("gguf") / "out", to="gguf", **QUICK)


def test_llama_cpp_agrees_with_the_decoded_file_and_closes_the_job(dense, made):
    (score,) = cli_json("compare", dense, made.output, "--runtime", "--windows", 3, "--length", 48)["artifacts"]
    (decoded,) = bitwright.compare(dense, made.output, **SHORT).artifacts
    assert (score["runtime"], decoded.runtime) == ("llama.cpp", None) and score["kl_decoded"] == pytest.approx(
        decoded.kl
    )
    assert score["kl"] != decoded.kl and score["kl"] == pytest.approx(decoded.kl, rel=0.1)
    assert made.comparison.artifacts[0].runtime == "llama.cpp"
    assert "The files ran in llama.cpp" in (made.output / "README.md").read_text()


def test_a_fault_in_a_ggufs_metadata_shows_only_in_the_runtime(dense, made, tmp_path):
    file = shutil.copy(made.output / "model.gguf", tmp_path)
    field = gguf.GGUFReader(file, "r+").fields["llama.attention.layer_norm_rms_epsilon"]
    field.parts[field.data[0]][0] = 10.0
    (score,) = bitwright.compare(dense, file, runtime=True, **SHORT).artifacts
    assert score.kl > 5 * score.kl_decoded
    assert "metadata may be wrong" in " ".join(cli("compare", dense, file, "--runtime", code=1).stdout.split())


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


@pytest.mark.usefixtures("output_may_fail")
@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("llama.feed_forward_length", 32, "llama.cpp fails on these files"),
        ("llama.attention.layer_norm_rms_epsilon", 10.0, "far above"),
        ("llama.rope.freq_base", 1.5, "far above"),
    ],
)
def test_files_that_llama_cpp_gets_wrong_fail_the_job(dense, out, llama_cpp_on_path, monkeypatch, key, value, said):
    after_writing(monkeypatch, lambda folder: set_field(folder / "model.gguf", key, value))
    result = cli_json("quantize", dense, "--to", "gguf", "--bits", 8, "--effort", "quick", "-o", out, code=1)
    assert said in result["failures"][0] and said in (out / "README.md").read_text().partition("\n# ")[0]


def test_an_old_llama_cpp_that_rejects_the_files_is_only_a_notice(dense, out, llama_cpp_on_path, monkeypatch):
    monkeypatch.setattr("bitwright.formats.gguf.runtime.is_too_old", lambda *_, **__: True)
    after_writing(monkeypatch, lambda folder: set_field(folder / "model.gguf", "llama.feed_forward_length", 32))
    assert bitwright.quantize(dense, out, to="gguf", reporter=(heard := Listener()), **QUICK).passed
    assert "too old" in " ".join(heard.notices)


@pytest.mark.usefixtures("output_may_fail")
def test_nan_in_llama_cpp_fails_the_job(dense, out, tmp_path, llama_cpp_on_path):
    def huge_keys(stored):
        stored["model.layers.0.self_attn.k_proj.weight"] *= 1e5
        stored["model.layers.0.self_attn.q_proj.weight"] *= 0

    result = bitwright.quantize(tiny.edited(dense, tmp_path / "m", huge_keys), out, to="gguf", bits=8, effort="quick")
    assert result.failures == ("llama.cpp gives NaN or infinite logits on these files.",)


def test_a_loss_that_the_runtimes_own_arithmetic_explains_is_no_failure(dense, out, tmp_path, llama_cpp_on_path):
    """One large input makes llama.cpp's 8-bit blocks coarse for its neighbours."""

    def outlier(stored):
        for layer in (0, 1):
            stored[f"model.layers.{layer}.input_layernorm.weight"][::32] *= 120
            for part in "qkv":
                stored[f"model.layers.{layer}.self_attn.{part}_proj.weight"][:, ::32] = 0

    bitwright.quantize(source := tiny.edited(dense, tmp_path / "m", outlier), out, to="gguf", bits=8, effort="quick")
    result = bitwright.compare(source, out, runtime=True, length=16)  # longer windows may go to BLAS, in float
    (score,) = result.artifacts
    assert is_far_above(score.kl, score.kl_decoded) and result.passed


def test_llama_cpp_is_found_with_ggml_in_another_folder(dense, made, tmp_path, monkeypatch):
    library = runtimes.find_scorer(open_model(made.output), "", None).library
    (tmp_path / "build/bin").mkdir(parents=True)
    shutil.copy(library, tmp_path / "build/bin")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(Path(library).parent))
    (score,) = bitwright.compare(dense, made.output, runtime=True, llama_cpp=tmp_path, **SHORT).artifacts
    assert score.runtime == "llama.cpp" and score.kl == pytest.approx(score.kl_decoded, rel=0.1)


def test_a_broken_installation_is_only_a_notice(dense, out, tmp_path):
    (tmp_path / "build/bin").mkdir(parents=True)
    (tmp_path / "build/bin/libllama.so").write_text("not a library")
    result = bitwright.quantize(dense, out, to="gguf", llama_cpp=tmp_path, reporter=(heard := Listener()), **QUICK)
    assert result.passed and "does not run on this machine" in " ".join(heard.notices)


LONGER = {"max_position_embeddings": 512}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("family", "settings", "flags"),
    [
        ("mistral", {"sliding_window": 16}, ""),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 4.0, "beta_slow": 2.0}}, " --yarn-beta-fast 4.0"),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64, **LONGER}, " -c 64"),
    ],
)
def test_llama_cpp_is_run_as_the_card_says(tmp_path, out, llama_cpp_on_path, family, settings, flags):
    result = bitwright.quantize(tiny.make(tmp_path / "m", family, **settings), out, to="gguf", bits=8, effort="quick")
    (score,) = result.comparison.artifacts
    assert result.passed and score.runtime == "llama.cpp" and score.kl < 0.002
    assert f"llama-cli -m model.gguf{flags}" in (out / "README.md").read_text()


def test_the_cache_that_fit_chose_is_in_the_figures(tmp_path, out, llama_cpp_on_path):
    source = tiny.make(tmp_path / "m", head_dim=128, max_position_embeddings=65536)
    result = bitwright.quantize(source, out, to="gguf", fit="134MB", context=65536, effort="quick")
    (score,) = result.comparison.artifacts
    (unquantized,) = bitwright.compare(source, out, windows=2).artifacts
    assert result.plan.kv_cache.default_bits == 4 and result.passed
    assert min(score.kl, score.kl_decoded) > 5 * unquantized.kl and score.kl == pytest.approx(score.kl_decoded, rel=0.5)
    assert "OLLAMA_KV_CACHE_TYPE=q4_0 ollama serve" in (out / "README.md").read_text()


@pytest.mark.families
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
