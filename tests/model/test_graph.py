"""Structure that is read from a traced pass, and the twin that checks it."""

import json

import pytest
import tiny
import torch
from running import Listener, block_model, logits
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import bitwright
from bitwright.model import tiny as twin
from bitwright.model.graph.roles import Role
from bitwright.model.run.tape import Returns, placed


def roles(folder, layer):
    weights = block_model(folder).inventory.weights.values()
    return {w.name.split(f".{layer}.")[1]: w for w in weights if w.layer == layer}


def test_a_model_whose_names_say_nothing_is_understood(source_of):
    found = roles(source_of("opt"), 0)
    assert [found[f"{name}.weight"].role for name in ("self_attn.k_proj", "fc1", "fc2")] == ["attention", "mlp", "mlp"]
    assert {name for name, weight in found.items() if weight.writes_residual} == {
        "self_attn.out_proj.weight",
        "fc2.weight",
    }


@pytest.mark.parametrize(
    ("family", "closing"), [("llama", {"down_proj"}), ("granitemoe", set()), ("gemma3_text", set())]
)
def test_a_linear_closes_its_block_only_if_its_output_is_simply_added(source_of, family, closing):
    linears = block_model(source_of(family)).graph.linears
    assert {name.split(".")[-2] for name, linear in linears.items() if linear.is_last_op} == closing


def test_a_rotary_embedding_in_complex_numbers_is_no_choice(source_of):
    assert all(weight.quantizable for name, weight in roles(source_of("llama4_text"), 0).items() if "_proj" in name)


def test_what_a_runtime_gets_wrong_is_on_the_card(source_of, out):
    bitwright.quantize(source_of("glm_shared"), out, bits=4, effort="quick")
    assert "cannot share an indexer among layers" in (out / "README.md").read_text()


def test_a_table_of_experts_by_token_is_no_fault(tmp_path):
    assert bitwright.audit(tiny.make(tmp_path / "source", "deepseek_v4", num_hash_layers=1)).passed


def test_routers_biases_and_indexers_are_found_by_what_they_choose(source_of):
    graph = block_model(source_of("glm_moe_dsa")).graph
    found = {name.removeprefix("model.layers.1."): role for name, role in graph.choosers.items() if ".1." in name}
    assert found.pop("mlp.gate.weight") is Role.ROUTER
    assert found.pop("mlp.gate.e_score_correction_bias") is Role.SELECTION_BIAS
    assert len(found) == 3 and all("indexer" in name and role is Role.INDEXER for name, role in found.items())
    assert graph.linears["model.layers.1.self_attn.q_a_proj.weight"].role is Role.ATTENTION


@pytest.mark.parametrize(("family", "gain"), [("mixtral", 1.0), ("granitemoe", 0.7), ("gemma4_moe", None)])
def test_what_a_block_does_with_its_experts_output_is_seen(source_of, family, gain):
    experts = block_model(source_of(family)).graph.experts[1]
    assert (experts.count, experts.top_k, experts.gain) == (8, 2, gain)


@pytest.mark.parametrize("family", tiny.UNUSUAL)
def test_unusual_structures_run_at_max_effort_on_their_own_text(source_of, family, out):
    settings = {"bits": 8, "group_size": 32, "effort": "max", "tokens": 64}
    settings["to"] = "compressed-tensors" if family in ("llama4_text", "opt") else "mlx"
    assert bitwright.quantize(source_of(family), out, **settings).comparison.artifacts[0].kl < 0.02


def test_state_is_passed_on_whether_or_not_a_mask_comes_before_it():
    hidden, keys, longer = torch.ones(1, 5, 8), torch.ones(1, 2, 5, 4), torch.ones(3, 2, 20, 4)
    traced = {"mask": None, "shared": {"0": keys}}
    returns = Returns.of(hidden + 1, (hidden,), traced, placed((hidden,), traced))
    given = {"mask": torch.ones(20, 20), "shared": {"0": longer}}
    assert returns.imitate((torch.ones(3, 20, 8),), given)[0].shape == (3, 20, 8) and given["shared"]["0"] is longer


@pytest.mark.families
def test_a_deep_model_that_amplifies_rounding_passes():
    twin.check_tiny_model(json.loads(AutoConfig.for_model("gemma4").to_json_string()))


def test_names_without_their_prefix_are_read(dense, tmp_path):
    def strip(stored):
        stored.update({name.removeprefix("model."): stored.pop(name) for name in list(stored)})

    assert logits(tiny.edited(dense, tmp_path / "bare", strip)).equal(logits(dense))


def test_a_tensor_without_a_place_is_left_out_with_a_notice(dense, tmp_path, out):
    listener, extra = Listener(), {"v_head.weight": torch.ones(1, 64)}
    source = tiny.edited(dense, tmp_path / "source", lambda stored: stored.update(extra))
    plan = bitwright.quantize(source, out, bits=4, effort="quick", reporter=listener).plan
    assert list(plan.left_out) == ["v_head.weight"] and "v_head.weight" in listener.notices[0]


def test_state_that_bypasses_the_forward_pass_is_refused_and_placed(tmp_path, out, monkeypatch):
    source, forward = tiny.make(tmp_path / "source", num_hidden_layers=3, rms_norm_eps=3e-6), LlamaDecoderLayer.forward

    def leaking(self, hidden, **kwargs):
        """The last block reads the first block's weights, which are not loaded when it runs alone."""
        index, config = self.self_attn.layer_idx, self.self_attn.config
        if index == 0:
            monkeypatch.setattr(type(config), "first", self, raising=False)
        return forward(self, hidden, **kwargs) * (config.first.input_layernorm.weight if index == 2 else 1)

    monkeypatch.setattr(LlamaDecoderLayer, "forward", leaking)
    listener = Listener()
    with pytest.raises(bitwright.BitwrightError, match="departs from Transformers at block 2"):
        bitwright.quantize(source, out, bits=4, reporter=listener)
    with pytest.raises(bitwright.BitwrightError, match="departs from Transformers at block 2"):
        bitwright.compare(source, source, reporter=listener)
    assert not listener.stages


@pytest.mark.system
def test_the_twin_of_a_huge_model_is_small_and_has_all_its_layers(glm, monkeypatch):
    twins, weights = [], twin.Weights
    monkeypatch.setattr(twin, "Weights", lambda source: twins.append(weights(source)) or twins[-1])
    twin._check.cache_clear()
    twin.check_tiny_model(tiny.config(glm))
    assert twins[0].inventory.layers == 78 and twins[0].inventory.parameters < 1e9


@pytest.mark.parametrize(("family", "reason"), [("gpt2", "are not linears or experts"), ("t5", "encoder-decoder")])
def test_what_cannot_be_quantized_is_refused(dense, tmp_path, out, family, reason):
    with pytest.raises(bitwright.BitwrightError, match=reason):
        bitwright.quantize(tiny.edited(dense, tmp_path / "source", model_type=family), out, bits=4)
