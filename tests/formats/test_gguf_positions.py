"""Windows and rotary settings that llama.cpp follows only within a limit, or with a flag."""

import pytest
import tiny
from running import open_source

import bitwright
from bitwright.allocate.cache import context_to_fit
from bitwright.formats.gguf.container import open_either
from bitwright.formats.gguf.format import Gguf
from bitwright.formats.gguf.positions import RunSettings, run_settings, settings_for
from bitwright.formats.gguf.releases import is_too_old, why_later_build
from bitwright.formats.options import Options

YARN = {"rope_type": "yarn", "rope_theta": 37.0, "factor": 4.0, "original_max_position_embeddings": 16}
BETAS = {"beta_fast": 4.0, "beta_slow": 0.25}
LONGROPE = {"rope_type": "longrope", "rope_theta": 37.0, "original_max_position_embeddings": 32}
LONGROPE |= {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8}


def target_for(folder, family, **settings):
    return Gguf(open_source(tiny.make(folder, family, **settings)).inventory, Options())


def test_the_context_ends_at_an_ignored_window_and_the_config_keeps_its_own(tmp_path, out):
    source = tiny.make(tmp_path / "source", "mistral", sliding_window=16)
    bitwright.quantize(source, out, to="gguf", bits="float", effort="quick")
    model = open_either(out)
    assert model.get(".context_length") == 16 and run_settings(model) == RunSettings(window=16)
    bitwright.convert(out, tmp_path / "back", to="float")
    config = tiny.config(tmp_path / "back")
    assert (config["max_position_embeddings"], config["sliding_window"]) == (64, 16)


@pytest.mark.parametrize(("family", "window"), [("mixtral", 8), ("phi3", 8), ("gemma3_text", None), ("llama", None)])
def test_only_a_window_that_the_model_has_and_llama_cpp_ignores_is_a_limit(converter, tmp_path, family, window):
    assert target_for(tmp_path / "source", family, sliding_window=8).run_settings.window == window


def test_fit_stays_within_the_window(tmp_path):
    target = target_for(tmp_path / "source", "mistral", sliding_window=16)
    assert (context_to_fit(target, None, 8192), context_to_fit(target, 12, 8192)) == (16, 12)
    with pytest.raises(bitwright.BitwrightError, match="--context 16"):
        context_to_fit(target, 17, 8192)


@pytest.mark.parametrize(
    ("family", "rope", "flags"),
    [
        ("qwen2", YARN | BETAS, "--yarn-beta-fast 4.0 --yarn-beta-slow 0.25"),
        ("mixtral", YARN | BETAS, "--yarn-beta-fast 4.0 --yarn-beta-slow 0.25"),
        ("llama", YARN | BETAS, ""),  # its file holds the frequencies
        ("qwen2", YARN, ""),
        ("llama", LONGROPE, "-c 32"),
    ],
)
def test_the_flags_that_a_rotary_embedding_needs(converter, tmp_path, family, rope, flags):
    target = target_for(tmp_path / "source", family, rope_parameters=rope, head_dim=16)
    assert " ".join(target.run_flags()) == flags


def test_another_tools_file_gives_its_flags_from_its_metadata():
    metadata = {"qwen2.rope.scaling.type": "yarn", "qwen2.rope.scaling.yarn_beta_fast": 8.0}
    assert settings_for("qwen2", metadata, None, has_long_factors=False) == RunSettings(yarn_betas=(8.0, 1.0))


@pytest.mark.parametrize(
    ("architecture", "metadata", "said"),
    [
        ("qwen35", {"qwen35.nextn_predict_layers": 1}, None),
        ("deepseek2", {}, None),
        ("deepseek2", {"deepseek2.nextn_predict_layers": 1}, "--drop-mtp"),
        ("deepseek4", {}, "architecture"),
        ("glm-dsa", {"glm-dsa.attention.indexer.types": [True, True]}, None),
        ("glm-dsa", {"glm-dsa.attention.indexer.types": [True, False]}, "share an indexer"),
    ],
)
def test_a_file_that_needs_a_late_build_says_so(architecture, metadata, said):
    feature = why_later_build(architecture, metadata)
    assert said in feature if said else feature is None


@pytest.mark.parametrize(
    ("printed", "old", "old_for_a_late_file"),
    [
        ("version: 9221 (abc)", True, True),
        ("version: 9222 (abc)", False, True),
        ("version: 0 (unknown)", False, True),
        ("version: 0.1.0 (build 9000, commit abc)", True, True),
        ("version: 1.0.0-dev (build 0, commit unknown)", False, False),
    ],
)
def test_both_ways_of_printing_a_version_are_read(printed, old, old_for_a_late_file):
    assert is_too_old(printed, needs_later_build=False) == old
    assert is_too_old(printed, needs_later_build=True) == old_for_a_late_file
