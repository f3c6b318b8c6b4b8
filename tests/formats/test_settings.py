"""Each setting of a config is followed by the real runtime, or refused, or the subject of a notice."""

from functools import partial

import pytest
import tiny
from changing import outcome, outcomes
from loaders import mlx_logits, vlm_logits
from running import Listener, logits

import bitwright
from bitwright.formats.gguf.convert.builtin import ARCHITECTURES

YARN = {"rope_type": "yarn", "rope_theta": 37.0, "factor": 4.0, "original_max_position_embeddings": 16}
#: Leaves out the rarer rotary settings, which the same code handles in every family.
USUAL = r"^(?!.* (yarn \w|proportional|llama3|partial))"


def check(to, family, pattern, followed):
    found = {label: rest for label, *rest in outcomes(to, partial(tiny.configured, family), pattern)}
    assert {label: rest for label, rest in found.items() if rest[0] in ("wrong", "fails")} == {}
    assert {label: found[label] for label in ("nothing", *followed) if found[label][0] != "agrees"} == {}
    return found


@pytest.mark.families
@pytest.mark.parametrize(
    ("family", "pattern", "followed"),
    [
        ("llama", "", ["attention_bias=True", "rope proportional", "rope yarn attention_factor", "rope yarn mscale"]),
        ("qwen2", USUAL, ["rope yarn"]),
        ("qwen3", USUAL, ["rope yarn"]),
        ("qwen3_moe", USUAL, ["norm_topk_prob=True", "rope dynamic"]),
        ("mixtral", USUAL, []),
        ("olmoe", USUAL, []),
        ("phi3", USUAL, ["rope theta"]),
        ("gemma2", USUAL, []),
        ("gemma3_text", USUAL, ["full_attention linear"]),
        ("gpt_oss", USUAL, ["tie_word_embeddings=True"]),
        ("deepseek_v3", "", ["tie_word_embeddings=True", "rope yarn attention_factor", "rope yarn mscale_all_dim"]),
        ("qwen3_vl_moe", USUAL, ["rope dynamic"]),
    ],
)
def test_every_setting_in_mlx(family, pattern, followed):
    check("mlx", family, pattern, followed)


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_every_setting_in_llama_cpp(llama_cpp_on_path, monkeypatch, family):
    required = {"qwen3_moe": {"norm_topk_prob": True}, "olmoe": {"num_key_value_heads": 4}}.get(family, {})
    monkeypatch.setitem(tiny.SETTINGS, family, tiny.SETTINGS[family] | required)
    yarn = [f"rope yarn {key}" for key in ("attention_factor", "mscale_all_dim", "no_factor")]
    followed = {
        "qwen3": [*yarn, "rope yarn betas"],
        "llama": [*yarn, "rope yarn betas", "rope yarn truncate", "attention_bias=True"],
    }
    found = check("gguf", family, "" if family in followed else "^(?!rope )", followed.get(family, []))
    if family == "llama":
        assert found["rope longrope"][0] == "agrees"
    if family == "qwen3":
        assert found["rope yarn truncate"][0] == "refused"


@pytest.mark.parametrize(("to", "runtime"), [("mlx", "MLX"), ("jang", "MLX"), ("gguf", "llama.cpp")])
def test_a_refusal_names_the_setting_and_comes_first(tmp_path, out, to, runtime):
    source, listener = tiny.make(tmp_path / "source", "qwen3", attention_bias=True), Listener()
    with pytest.raises(bitwright.BitwrightError, match=f"{runtime} .*attention_bias.*--to autoround"):
        bitwright.quantize(source, out, to=to, bits=8, reporter=listener)
    assert not listener.stages and not out.exists()


@pytest.mark.families
@pytest.mark.parametrize(
    ("to", "settings", "words"),
    [
        ("mlx", {"sliding_window": 6}, "beyond 6 tokens"),
        ("jang", {"sliding_window": 6}, "beyond 6 tokens"),
        ("gguf", {"sliding_window": 6}, "beyond 6 tokens"),
        ("gguf", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "beyond 64 tokens"),
        ("mlx", {"rope_parameters": YARN | {"truncate": False}}, "truncates"),
        ("cactus", {"rope_parameters": YARN}, "yarn rotary scaling"),
    ],
)
def test_a_notice_reaches_the_card(tmp_path, out, to, settings, words):
    family = "mistral" if "sliding_window" in settings else "gpt_oss" if words == "truncates" else "llama"
    source = tiny.make(tmp_path / "source", family, **settings)
    bitwright.quantize(source, out, to=to, bits=4, effort="quick", reporter=(listener := Listener()))
    assert sum(words in notice for notice in listener.notices) == 1 and words in (out / "README.md").read_text()


def test_a_window_that_no_text_outgrows_gets_no_notice(tmp_path):
    source, listener = tiny.make(tmp_path / "source", "phi3", sliding_window=128), Listener()
    bitwright.plan(source, bits=4, effort="quick", reporter=listener)
    assert not any("window" in notice for notice in listener.notices)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 0.8}}),
        ("deepseek_v3", {"tie_word_embeddings": True}),
    ],
)
def test_what_is_respelled_for_mlx_means_the_same_to_our_reader(tmp_path, out, family, settings):
    result = bitwright.quantize(tiny.make(tmp_path / "source", family, **settings), out, bits=8, effort="quick")
    assert result.comparison.artifacts[0].kl < 0.01 and bitwright.audit(out).passed
    assert result.plan.bytes == sum(tensor.nbytes for tensor in tiny.tensors(out).values())
    assert tiny.distance(mlx_logits(out), logits(out)) < 2e-4


@pytest.mark.parametrize("more", [{"attention_factor": 1.0}, {"factor": 16.0}])
def test_a_longrope_gain_that_mlx_would_not_derive_is_refused(tmp_path, more):
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 32}
    rope |= {"short_factor": [2.0] * 8, "long_factor": [2.0] * 8}
    assert outcome("mlx", partial(tiny.configured, "llama"), {"rope_parameters": rope}, tmp_path)[0] == "agrees"
    word, reason = outcome("mlx", partial(tiny.configured, "llama"), {"rope_parameters": rope | more}, tmp_path)
    assert word == "refused" and "attention_factor" in reason


@pytest.mark.families
def test_an_image_matches_where_the_config_leaves_mrope_section_to_its_default(tmp_path, out):
    source = tiny.make(tmp_path / "source", "qwen3_vl_moe", head_dim=128, rope_parameters={"rope_theta": 37.0})
    bitwright.quantize(source, out, bits="float", effort="quick")
    ids, images = tiny.qwen_image()
    assert tiny.distance(vlm_logits(out, ids, images), tiny.whole(source)(ids, **images).logits.detach()) < 2e-3
