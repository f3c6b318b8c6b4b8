"""The trial of a shrunken twin in the installed runtime. It must find what the tables of limits do not know."""

import shutil
from pathlib import Path

import pytest
import tiny
from running import Listener, open_source

import bitwright
from bitwright.evaluate import runtimes
from bitwright.evaluate.stream_logits import STARTED
from bitwright.formats.gguf import runtime as llama_cpp
from bitwright.formats.gguf.convert import builtin as metadata
from bitwright.formats.gguf.format import Gguf
from bitwright.formats.mlx import limits
from bitwright.formats.options import Options
from bitwright.model.tiny import tiny_configs
from bitwright.pipeline import trial

pytestmark = pytest.mark.job_steps("trial")

LINEAR = {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 37.0}}


@pytest.fixture(autouse=True)
def _no_earlier_verdicts(monkeypatch):
    monkeypatch.setattr(trial, "_verdicts", {})


def notices(source, out, to):
    bitwright.quantize(source, out, to=to, bits=8, effort="quick", reporter=(listener := Listener()))
    return [notice for notice in listener.notices if "shrunken" in notice or "not tried" in notice]


def test_a_model_that_mlx_lm_follows_passes(moe, out):
    assert notices(moe, out, "mlx") == [] and list(trial._verdicts.values()) == [trial.Verdict()]


def test_a_model_that_llama_cpp_follows_passes(llama_cpp_on_path, moe, out):
    assert notices(moe, out, "gguf") == [] and list(trial._verdicts.values()) == [trial.Verdict()]


@pytest.mark.families
def test_a_setting_that_mlx_ignores_is_found(monkeypatch, tmp_path, out):
    monkeypatch.setattr(limits, "_SCALINGS", {})
    source, listener = tiny.make(tmp_path / "source", "qwen3_moe", **LINEAR), Listener()
    with pytest.raises(bitwright.BitwrightError, match=r"mlx-lm \S+ departs from Transformers.*--to autoround"):
        bitwright.quantize(source, out, bits=8, reporter=listener)
    assert not listener.stages and not out.exists()


def test_a_setting_that_never_reaches_llama_cpp_is_found(llama_cpp_on_path, monkeypatch, tmp_path, out):
    monkeypatch.setattr(metadata, "_add_rope", lambda _writer, _target: None)
    with pytest.raises(bitwright.BitwrightError, match=r"llama\.cpp departs from Transformers"):
        notices(tiny.make(tmp_path / "source", **LINEAR), out, "gguf")


def test_a_flag_is_used_in_the_trial_and_hides_no_other_fault(llama_cpp_on_path, monkeypatch, tmp_path):
    yarn = {"rope_type": "yarn", "rope_theta": 37.0, "factor": 4.0, "original_max_position_embeddings": 16}
    source = tiny.make(tmp_path / "source", "qwen2", rope_parameters=yarn | {"beta_fast": 2.0, "beta_slow": 0.25})
    target = Gguf(open_source(source).inventory, Options())
    assert target.run_flags() and trial.check_runtime(target) == []
    trial._verdicts.clear()
    monkeypatch.setattr(metadata, "attention_factor", lambda *_: 3.0)
    with pytest.raises(bitwright.BitwrightError, match="departs from Transformers"):
        trial.check_runtime(target)


def test_an_old_llama_cpp_does_not_refuse_what_a_later_one_runs(llama_cpp_on_path, converter, source_of):
    target = Gguf(open_source(source_of("glm_shared")).inventory, Options())
    if not target.runtimes()[0].is_old():
        pytest.skip("the installed llama.cpp shares indexers")
    (notice,) = trial.check_runtime(target)
    assert "That release is old" in notice


def test_a_file_that_llama_cpp_rejects_is_refused_unless_its_build_is_old(
    llama_cpp_on_path, monkeypatch, tmp_path, out
):
    monkeypatch.setattr("bitwright.formats.gguf.convert.template.check_describable", lambda _target: None)
    source = tiny.make(tmp_path / "source", "qwen3", attention_bias=True)
    with pytest.raises(bitwright.BitwrightError, match=r"llama\.cpp fails on a shrunken copy.*number of tensors"):
        notices(source, out, "gguf")
    trial._verdicts.clear()
    monkeypatch.setattr(llama_cpp, "_is_old", lambda *_: True)
    assert "That release is old" in notices(source, out, "gguf")[0]


def test_a_checkouts_build_gives_its_verdict(llama_cpp_on_path, monkeypatch, tmp_path, out):
    monkeypatch.setattr("bitwright.formats.gguf.convert.template.check_describable", lambda _target: None)
    library = llama_cpp.find_build(None).library
    (tmp_path / "build").mkdir()
    (tmp_path / "build/bin").symlink_to(library.parent)
    monkeypatch.setenv("PATH", "")
    source = tiny.make(tmp_path / "source", "qwen3", attention_bias=True)
    with pytest.raises(bitwright.BitwrightError, match="number of tensors"):
        bitwright.quantize(source, out, to="gguf", bits=8, effort="quick", llama_cpp=tmp_path)


def test_a_build_without_a_shared_library_is_named(llama_cpp_on_path, monkeypatch, dense, tmp_path, out):
    (tmp_path / "bin").mkdir()
    program = Path(shutil.copy(shutil.which("llama-perplexity"), tmp_path / "bin"))
    monkeypatch.setenv("PATH", str(program.parent))
    (notice,) = notices(dense, out, "gguf")
    assert "not tried in llama.cpp" in notice and "shared libraries" in notice


def test_llama_cpp_is_tried_in_float32(llama_cpp_on_path, monkeypatch, dense):
    errors = []
    measure = trial.median_error
    monkeypatch.setattr(trial, "median_error", lambda *logits: errors.append(measure(*logits)) or errors[-1])
    assert trial.check_runtime(Gguf(open_source(dense).inventory, Options())) == []
    assert errors[0] < 2e-5


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("sys.exit(\"error loading model: unknown model architecture: 'new'\")", "unknown model architecture: 'new'"),
        ("raise ValueError('Model type new not supported.')", "it lacks this type of model"),
        ("raise RuntimeError('no kernel')", "RuntimeError: no kernel"),
        ("sys.exit('llama_init_from_model failed')", "llama_init_from_model failed"),
        ("time.sleep(60)", "it took more than 0.5 seconds"),
    ],
)
def test_a_runtime_that_finds_no_fault_in_the_files_refuses_nothing(
    llama_cpp_on_path, monkeypatch, dense, tmp_path, code, said
):
    script = tmp_path / "runtime.py"
    script.write_text(f"import os, sys, time\nprint({STARTED!r}, file=sys.stderr)\nos.write(1, bytes(4))\n{code}")
    monkeypatch.setattr(runtimes, "_SCRIPT", script)
    monkeypatch.setattr(trial, "_TIMEOUT_SECONDS", 0.5 if "sleep" in code else 60)
    target = Gguf(open_source(dense).inventory, Options())
    assert trial.check_runtime(target) == [f"The model was not tried in llama.cpp: {said}."]


def test_a_complaint_about_shapes_refuses_only_at_full_width(llama_cpp_on_path, monkeypatch, tmp_path, out):
    monkeypatch.setattr("bitwright.formats.gguf.convert.template.check_describable", lambda _target: None)
    source = tiny.make(tmp_path / "source", "qwen2", head_dim=32)
    with pytest.raises(bitwright.BitwrightError, match="wrong shape"):
        notices(source, out, "gguf")
    trial._verdicts.clear()
    monkeypatch.setattr(trial, "_MOST_PARAMETERS", tiny.whole(source).num_parameters() - 1)
    assert "perhaps only for its sizes" in notices(source, out, "gguf")[0]


def test_a_towers_width_stays_where_another_key_repeats_it():
    config = tiny.configured("qwen3_5").to_dict()
    config["vision_config"] |= {"hidden_size": 96, "num_heads": 6}
    widths = [tiny_configs(config | more, 32)[0]["vision_config"]["hidden_size"] for more in ({}, {"projected": 96})]
    assert widths == [32, 96]


def test_a_broken_runtime_costs_only_a_notice(monkeypatch, dense, tmp_path, out):
    (script := tmp_path / "broken.py").write_text("raise ImportError('libmlx.so is missing')")
    monkeypatch.setattr(runtimes, "_SCRIPT", script)
    (notice,) = notices(dense, out, "mlx")
    assert "not tried in mlx-lm" in notice and "is missing" in (out / "README.md").read_text()
