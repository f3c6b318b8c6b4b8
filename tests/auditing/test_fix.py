"""The selection rules and the repair, against Transformers' own routers."""

import json

import pytest
import sparse
import tiny
import torch
from running import cli, cli_json
from transformers import AutoModelForCausalLM, AutoTokenizer

import bitwright

BIASED = ["deepseek_v3", "deepseek_v32", "dots1", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "solar_open"]
BIASED += ["lfm2_moe", "minimax_m2", "ernie4_5_moe", "gpt_oss"]
GROUPS = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2}
IDS = torch.randint(tiny.VOCABULARY, (32, 32), generator=torch.Generator().manual_seed(0))
PROMPTS = [tiny.words(20, seed) for seed in range(8)]


@torch.no_grad()
def run(folder, cast=False):
    """The logits, and the last layer's experts."""
    model, chosen = tiny.whole(folder), []
    for name, value in model.state_dict().items():
        if cast and name.endswith("e_score_correction_bias"):
            value.copy_(value.bfloat16())
    experts = [module for name, module in model.named_modules() if name.endswith(".experts")][-1]
    experts.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1].sort().values))
    return model(IDS).logits, chosen[0]


def moved(first, second):
    return float((first[1] != second[1]).any(-1).float().mean())


def audit_loaded(model, folder):
    return bitwright.audit_loaded(model, AutoTokenizer.from_pretrained(folder), PROMPTS)


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    return tiny.make(tmp_path_factory.mktemp("fix") / "fragile", "glm4_moe", bias=(34.0, 34.6), n_routed_experts=32)


@pytest.mark.parametrize(("family", "settings"), [*((family, {}) for family in BIASED), ("deepseek_v3", GROUPS)])
def test_each_known_rule_is_the_real_one_and_survives_the_fix(tmp_path, out, family, settings):
    source = tiny.make(tmp_path / "source", family, **settings)
    live = audit_loaded(tiny.whole(source), source)
    assert not live.findings and all(layer.bias and layer.changed_share == 0 for layer in live.layers)
    result = bitwright.audit(source, fix=True, output=out)
    assert result.passed and len(result.repair.shifts) == len(live.layers)
    before, after = run(source), run(out)
    assert moved(before, after) == 0 and tiny.distance(after[0], before[0]) < 1e-5
    for tensor in result.checkpoint_audit.tensors:
        assert tensor.min == 0 if settings else tensor.min < 0 < tensor.max


@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "olmoe", "qwen3_moe"])
def test_rules_without_a_bias(tmp_path, family):
    source = tiny.make(tmp_path / "source", family)
    live = audit_loaded(tiny.whole(source), source)
    assert live.passed and [(layer.bias, layer.changed_share) for layer in live.layers] == [(None, 0)] * 2


def test_the_fixed_bias_survives_bfloat16(fragile, out):
    assert "Centred 1 biases" in cli("audit", fragile, "--fix", "-o", out).stdout
    exact = run(fragile)
    assert moved(exact, run(fragile, cast=True)) > 0.3 and moved(exact, run(out, cast=True)) < 0.02
    assert not bitwright.audit(out).findings


def test_only_the_biases_change_and_the_source_is_untouched(tmp_path, out):
    source = sparse.write(tmp_path / "source", *sparse.small_moe())
    before = {path.name: path.read_bytes() for path in source.iterdir()}
    (tensor,) = cli_json("audit", source, "--fix", "-o", out)["checkpointAudit"]["tensors"]
    after = {path.name: path.read_bytes() for path in out.iterdir()}
    assert before == {path.name: path.read_bytes() for path in source.iterdir()}
    assert {name for name in after if after[name] != before.get(name)} == {tensor["shard"], "bitwright_repair.json"}
    assert after[tensor["shard"]][:-64] == before[tensor["shard"]][:-64]
    assert [name for name in before if (out / name).samefile(source / name)] == ["model-00001-of-00002.safetensors"]
    assert json.loads(after["bitwright_repair.json"])["version"] == 1


def test_what_cannot_be_fixed_is_refused(fragile, moe, tmp_path, out):
    unknown = tiny.edited(fragile, tmp_path / "unknown", model_type="brand_new_moe")
    assert "not known" in cli("audit", unknown, "--fix", "-o", out, code=2).stderr
    assert "nothing to fix" in cli("audit", moe, "--fix", "-o", out, code=2).stderr
    assert "both or neither" in cli("audit", fragile, "--fix", code=2).stderr
    assert "already exists" in cli("audit", fragile, "--fix", "-o", fragile, code=2).stderr
    assert not out.exists()


def test_a_bfloat16_load_that_spares_the_bias_passes(fragile):
    model = AutoModelForCausalLM.from_pretrained(fragile, dtype=torch.bfloat16, experts_implementation="eager").train()
    live = audit_loaded(model, fragile)
    assert live.passed and live.evidence == {"parameterSiteFp32": True, "aiterBoundaryFp32": True}
    assert model.training and not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_cast_after_loading_is_caught_even_if_undone(fragile, dtype):
    live = audit_loaded(tiny.whole(fragile).bfloat16().to(dtype), fragile)
    assert [finding.code for finding in live.findings] == ["bias-cast-on-load", "experts-differ"]
    assert not live.passed and live.layers[0].changed_share > 0.3 and live.evidence["parameterSiteFp32"] is False


def test_a_cast_at_the_router_is_caught(fragile):
    model = tiny.whole(fragile)
    router = model.model.layers[1].mlp.gate

    def narrowing(hidden):
        logits = hidden.flatten(0, 1) @ router.weight.T
        chosen = (logits.sigmoid() + router.e_score_correction_bias.to(torch.bfloat16)[None].float()).topk(2).indices
        return logits, logits.sigmoid().gather(1, chosen), chosen

    router.forward = narrowing
    live = audit_loaded(model, fragile)
    assert (live.layers[0].loaded_dtype, live.layers[0].router_dtype) == ("float32", "bfloat16")
    assert not live.passed and live.evidence == {"parameterSiteFp32": True, "aiterBoundaryFp32": False}


def test_a_dense_model_has_nothing_to_check(dense):
    with pytest.raises(bitwright.BitwrightError, match="no router"):
        audit_loaded(tiny.whole(dense), dense)
