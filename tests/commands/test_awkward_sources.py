"""Checkpoints on which quantizers are known to go wrong, often silently."""

import pytest
import tiny
import torch
from running import Listener, decoded, logits, parts
from safetensors.torch import save_file

import bitwright
from bitwright.formats.mlx.format import Mlx
from bitwright.model.graph.roles import Role, role_of

MOE = "model.layers.0.block_sparse_moe"
UP = "model.layers.1.mlp.up_proj.weight"


def refusal(source, out, **settings):
    """The error, which must come before any long work."""
    listener = Listener()
    with pytest.raises(bitwright.BitwrightError) as caught:
        bitwright.quantize(source, out, bits=4, reporter=listener, **settings)
    assert set(listener.stages) <= {"Checking the weights", "Testing cuda", "Testing mps"} and not out.exists()
    return str(caught.value)


def test_experts_that_no_token_reaches(moe, tmp_path, out, text):
    def starve(stored):
        """Channel 0 is large and positive for every token, and expert 5 dislikes it."""
        stored["model.embed_tokens.weight"][:, 0] = 2.0
        stored[f"{MOE}.router.layer.weight"][:, 0] = 0.0
        stored[f"{MOE}.router.layer.weight"][5, 0] = -1e4

    source = tiny.edited(moe, tmp_path / "starved", starve)
    result = bitwright.quantize(source, out, bits=4, calibration=text, tokens=32)
    for part in (part for part in parts(result.manifest) if part.planned.startswith(f"{MOE}.experts")):
        assert part.tokens[5] == 0 and 0 < min(count for count in part.tokens if count) < 16
        reasons = {fallback.expert: fallback.reason for fallback in part.fallbacks}
        assert "no token reached it" in reasons[5] and any("too few" in reason for reason in reasons.values())
        for ours, theirs in zip(decoded(out, part.planned), decoded(source, part.planned), strict=True):
            assert tiny.distance(ours, theirs) < 0.25


def one_by_one(stored):
    for name in [name for name in stored if name.endswith("_linear.weight")]:
        parent, kinds = name.rsplit(".", 2)[0], ("gate", "up") if "input" in name else ("down",)
        for expert, matrix in enumerate(stored.pop(name)):
            for kind, rows in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                stored[f"{parent}.experts.{expert}.{kind}_proj.weight"] = rows.clone()


def fused_and_transposed(stored):
    for name in [name for name in stored if name.endswith("_linear.weight")]:
        kind = "gate_up_proj" if "input" in name else "down_proj"
        stored[f"{name.rsplit('.', 2)[0]}.experts.{kind}"] = stored.pop(name).mT


@pytest.mark.families
@pytest.mark.parametrize("layout", [one_by_one, fused_and_transposed])
def test_every_expert_layout_gives_the_same_output(moe, tmp_path, calibrated, layout):
    source = tiny.edited(moe, tmp_path / "source", layout)
    bitwright.quantize(moe, tmp_path / "a", bpw=6, **calibrated)
    manifest = bitwright.quantize(source, tmp_path / "b", bpw=6, **calibrated).manifest
    assert logits(tmp_path / "a").equal(logits(tmp_path / "b"))
    assert {tensor.name for tensor in manifest.tensors} == set(tiny.tensors(source))
    assert sum(tensor.bytes for tensor in manifest.tensors) == manifest.bytes


def test_a_missing_expert_is_refused(moe, tmp_path, out):
    def lose(stored):
        one_by_one(stored)
        del stored[f"{MOE}.experts.3.up_proj.weight"]

    assert "up_proj for 7 experts" in refusal(tiny.edited(moe, tmp_path / "source", lose), out)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_is_named(dense, tmp_path, out, value):
    assert UP in refusal(tiny.edited(dense, tmp_path / "source", lambda stored: stored[UP][3].fill_(value)), out)


def test_a_huge_weight_is_held_or_named(tmp_path, out):
    def enlarge(stored):
        stored[UP] = stored[UP].bfloat16()
        stored[UP][0, 0] = 1e6

    half = tiny.edited(tiny.make(tmp_path / "f16", dtype=torch.float16), tmp_path / "a", enlarge)
    assert f"{UP} holds 9.99e+05" in refusal(half, out)
    wide = tiny.edited(tiny.make(tmp_path / "bf16", dtype=torch.bfloat16), tmp_path / "b", enlarge)
    bitwright.quantize(wide, out, bits=4, tokens=256)
    assert decoded(out, UP)[0, 0] == pytest.approx(1e6, rel=0.01)


@pytest.mark.families
@pytest.mark.parametrize(("width", "group"), [(96, "/32"), (100, "float"), (4304, "float")])
def test_widths_that_groups_do_not_divide(tmp_path, out, calibrated, width, group):
    source = tiny.make(tmp_path / "source", intermediate_size=width, dtype=torch.bfloat16)
    plan = bitwright.quantize(source, out, bpw=8, **calibrated).plan
    down = next(tensor for tensor in plan.tensors if "down_proj" in tensor.name)
    assert down.scheme.endswith(group) and plan.bpw <= 8
    assert group != "float" or f"divides its width of {width}" in down.reason


def test_routers_and_norms_keep_their_bytes(moe, out):
    bitwright.quantize(moe, out, bits=2, pins=["*=2/32"], effort="quick")
    source, stored = tiny.tensors(moe), tiny.tensors(out)
    for name in (name for name in source if "router" in name or "norm" in name):
        assert stored[name].dtype == source[name].dtype and stored[name].equal(source[name])
    assert tiny.config(out)["quantization"][f"{MOE}.router.layer"] is False
    assert stored[f"{MOE}.switch_mlp.gate_proj.weight"].dtype == torch.uint32


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("mlp.gate.weight", Role.ROUTER),
        ("block_sparse_moe.gate.weight", Role.ROUTER),
        ("block_sparse_moe.router.layer.weight", Role.ROUTER),
        ("mlp.shared_expert_gate.weight", Role.ROUTER),
        ("mlp.gate.e_score_correction_bias", Role.SELECTION_BIAS),
        ("mlp.gate_proj.weight", Role.MLP),
        ("mlp.shared_expert.gate_proj.weight", Role.SHARED_EXPERT),
        ("mlp.experts.3.gate_proj.weight", Role.EXPERT),
    ],
)
def test_routers_are_told_from_their_neighbours(name, role):
    assert role_of(f"model.layers.1.{name}") is role


def test_a_tied_table_is_counted_and_stored_once(moe, tmp_path, out):
    def repeat(stored):
        stored["lm_head.weight"] = stored["model.embed_tokens.weight"].clone()

    source = tiny.edited(moe, tmp_path / "source", repeat)
    result = bitwright.quantize(source, out, bpw=6, effort="quick")
    assert result.plan.source.parameters == sum(parameter.numel() for parameter in tiny.whole(moe).parameters())
    assert not any("lm_head" in name for name in tiny.tensors(out))
    assert [t.action for t in result.manifest.tensors if t.name == "lm_head.weight"] == ["left_out"]
    differing = tiny.edited(source, tmp_path / "differing", lambda stored: stored["lm_head.weight"].neg_())
    assert "values differ" in refusal(differing, tmp_path / "other")


def test_a_block_that_never_runs_is_accounted_for(dense, tmp_path, out):
    extra = {"mtp.fc.weight": torch.ones(4, 64), "model.layers.2.mlp.up_proj.weight": torch.ones(4, 64)}
    source = tiny.edited(dense, tmp_path / "source", lambda stored: stored.update(extra))
    manifest = bitwright.quantize(source, out, bits=4, effort="quick").manifest
    assert {t.name for t in manifest.tensors if "multi-token" in t.reason and t.action == "left_out"} == set(extra)


def test_side_files_travel_and_stale_weights_do_not(dense, tmp_path, out):
    source = tiny.edited(dense, tmp_path / "source")
    wanted = ["LICENSE", "preprocessor_config.json", "merges.txt", "additional_chat_templates/tools.jinja"]
    (source / "additional_chat_templates").mkdir()
    for name in (*wanted, "pytorch_model.bin", "trainer_state.json"):
        (source / name).write_text("{}")
    bitwright.quantize(source, out, bits=4, effort="quick")
    for name in (*wanted, "chat_template.jinja", "tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    assert not (out / "pytorch_model.bin").exists() and not (out / "trainer_state.json").exists()


def test_weights_of_a_fused_set_share_a_scheme(dense, calibrated, monkeypatch):
    monkeypatch.setattr(Mlx, "unit", lambda _, w: f"{w.layer}" if w.part[:2] in ("q_", "k_", "v_") else w.name)
    plan = bitwright.plan(dense, bpw=5, **calibrated)
    assert len({t.scheme for t in plan.tensors if t.layer == 0 and "attn" in t.name and "o_" not in t.name}) == 1


def test_broken_sources_are_refused_early(dense, tmp_path, out):
    assert "lacks" in refusal(tiny.edited(dense, tmp_path / "a", lambda stored: stored.pop(UP)), out)
    assert "has shape" in refusal(tiny.edited(dense, tmp_path / "b", intermediate_size=64), out)
    assert "cannot be run" in refusal(tiny.edited(dense, tmp_path / "c", model_type="brand_new"), out)
    assert "not a folder" in refusal(tmp_path / "absent", out)
    cut = tiny.edited(dense, tmp_path / "d") / "model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-10])
    assert "unfinished" in refusal(cut.parent, out)
    cut.rename(cut.with_name("pytorch_model.bin"))
    assert "pickled" in refusal(cut.parent, out)
    bitwright.quantize(dense, tmp_path / "e", bits=4, effort="quick")
    assert "already quantized" in refusal(tmp_path / "e", out)


def test_without_a_tokenizer_only_quick_effort_runs(dense, tmp_path, out):
    source = tmp_path / "bare"
    source.mkdir()
    (source / "config.json").write_bytes((dense / "config.json").read_bytes())
    save_file(tiny.tensors(dense), source / "model.safetensors")
    assert "no tokenizer" in refusal(source, out)
    listener = Listener()
    assert bitwright.quantize(source, out, bits=4, effort="quick", reporter=listener).comparison is None
    assert "not compared" in listener.notices[0]


def test_remote_code_is_never_run(dense, tmp_path, out):
    source = tiny.edited(dense, tmp_path / "source", auto_map={"AutoModelForCausalLM": "custom.Model"})
    (source / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    bitwright.quantize(source, out, bits=4, effort="quick")
    assert not (tmp_path / "ran").exists()
