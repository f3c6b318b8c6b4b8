"""AutoRound and compressed-tensors files in Transformers, and theirs in our reader."""

import json
from functools import cache

import loaders
import pytest
import tiny
import torch
from running import Listener, cli, decoded, logits

import bitwright
from bitwright.codecs.packing import pack_bits
from bitwright.formats.hf.base import NOT_FOR_TRANSFORMERS
from bitwright.formats.hf.fusion import fused_set, served_names

FAMILIES = [family for family in (*tiny.FAMILIES, "glm_shared") if family != "gpt_oss"]
MIXED = ["*.0.*o_proj=8/32", "*.1.*o_proj=float", "*.0.*down_proj=8/32"]
_SMALL = {"intermediate_size": 128, "head_dim": 16, "pad_token_id": 1}
_DELTA = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2}
#: Each meets another limit of a loader.
AWKWARD = {
    # Published under other names than Transformers has in memory, with experts that have no gate.
    "nemotron_h": _SMALL
    | {"layers_block_type": ["attention", "moe"], "n_routed_experts": 4, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 64},
    # Three stored convolutions are joined by a rule that the loaders disable.
    "olmo_hybrid": _SMALL
    | _DELTA
    | {"linear_num_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]},
    # Its initialization reads the weight of o_proj.
    "nanochat": _SMALL,
    # Its attention computes a mask as it is initialized.
    "gpt_neo": {"intermediate_size": 128, "attention_types": [[["global", "local"], 1]], "window_size": 8},
}
#: A format and a family. The two that are left out of compressed-tensors are refused there.
CASES = [(to, family) for to in ("autoround", "compressed-tensors") for family in (*FAMILIES, "low_bits", *AWKWARD)]
CASES.remove(("compressed-tensors", "granitemoe"))
CASES.remove(("compressed-tensors", "qwen3_vl_moe"))
UP = "model.layers.0.mlp.up_proj"


def amplify(stored):
    for part in ("up_proj", "down_proj"):
        stored[f"model.layers.0.mlp.{part}.weight"].mul_(1000)


def options_for(to, family):
    """Return the options of a family's output, so that the families together meet each feature of the format."""
    options = {"bits": 4, "group_size": 32}
    if family == "low_bits":
        return options | {"low_bits": True, "pins": [*MIXED, "*[qkv]_proj=3", "*.1.mlp.*=2/32"]}
    if family in ("qwen3_moe", "mixtral"):
        return options | {"pins": MIXED if to == "autoround" else [*MIXED[:2], "*experts*=8/32"]}
    if family in ("qwen3_5", "idefics3") or (family, to) == ("gemma3", "autoround"):
        return options | {"towers": 8}
    if family in AWKWARD:
        return options | {"pins": ["*.0.*[qkv]_proj=float"] if family == "nemotron_h" else ["*.1.mlp.*=8/32"]}
    return options


@pytest.fixture(scope="module")
def source_for(source_of, tmp_path_factory):
    """Return a function like `source_of`, which also knows the cases of this module."""

    @cache
    def source(family):
        if family not in AWKWARD:
            return source_of("llama" if family == "low_bits" else family)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(tiny.SETTINGS, family, AWKWARD[family])
            return tiny.make(tmp_path_factory.mktemp("awkward") / family, family)

    return source


@pytest.fixture(scope="module")
def output_of(source_for, tmp_path_factory):
    """Return a function that gives the folder of a family's output in a format, and makes each only once."""

    @cache
    def output(to, family):
        folder = tmp_path_factory.mktemp(to) / family
        return bitwright.quantize(source_for(family), folder, to=to, effort="quick", **options_for(to, family)).output

    return output


@pytest.fixture(scope="module")
def transformers():
    """Give each format a process of its own, since their loaders patch Transformers in different ways."""
    with loaders.Subprocess(loaders.transformers) as autoround, loaders.Subprocess(loaders.transformers) as compressed:
        yield {"autoround": autoround, "compressed-tensors": compressed}


@pytest.mark.parametrize(("to", "family"), CASES)
def test_transformers_loads_every_key_and_matches(output_of, transformers, to, family):
    folder = output_of(to, family)
    ours, theirs = logits(folder), transformers[to].logits(folder)
    assert ((theirs - ours).norm(dim=-1) / ours.norm(dim=-1)).median() < 0.02
    assert not [finding for finding in bitwright.audit(folder).findings if finding.code != "processor-missing"]
    assert bitwright.load_manifest(folder).bytes == sum(tensor.nbytes for tensor in tiny.tensors(folder).values())


@pytest.mark.families
@pytest.mark.parametrize("to", ["autoround", "compressed-tensors"])
def test_published_names_are_kept(source_for, output_of, to):
    source = tiny.tensors(source_for("nemotron_h"))
    output = tiny.tensors(output_of(to, "nemotron_h"))
    assert {name.rpartition(".")[0] for name in output} == {name.rpartition(".")[0] for name in source}


@pytest.mark.families
def test_a_tensor_is_stored_for_transformers_or_for_the_servers_and_only_they_are_offered(source_for, output_of, out):
    source = source_for("olmo_hybrid")
    served = bitwright.quantize(source, out, to="autoround", bits=4, effort="quick", hardware="hopper").manifest
    assert {name for name in tiny.tensors(out) if "conv" in name} == {n for n in tiny.tensors(source) if "conv" in n}
    assert "Transformers" in served.cautions and "vLLM" in served.requirements
    assert list(bitwright.load_manifest(output_of("autoround", "olmo_hybrid")).requirements) == ["Transformers"]


def test_sglang_is_not_offered_shapes_that_its_marlin_lacks(output_of):
    assert "no tile" in bitwright.load_manifest(output_of("autoround", "llama")).cautions["SGLang"]


@pytest.mark.families
def test_transformers_stops_at_experts_that_are_named_for_servers(source_of, transformers, out):
    bitwright.quantize(source_of("mixtral"), out, to="autoround", bits=4, effort="quick", hardware="hopper")
    assert NOT_FOR_TRANSFORMERS in transformers["autoround"].outcome(out)


def test_a_float32_model_that_would_overflow_float16_runs_in_bfloat16(dense, transformers, tmp_path, out):
    bitwright.quantize(tiny.edited(dense, tmp_path / "source", amplify), out, to="autoround", bits=4, effort="quick")
    ours, theirs = logits(out), transformers["autoround"].logits(out)
    assert tiny.config(out)["dtype"] == "bfloat16"
    assert ((theirs - ours).norm(dim=-1) / ours.norm(dim=-1)).median() < 0.05


@pytest.mark.families
def test_what_only_one_loader_needs_in_float_is_packed_for_the_other(output_of):
    module = "model.layers.0.self_attn.o_proj"
    assert f"{module}.weight" in tiny.tensors(output_of("compressed-tensors", "nanochat"))
    assert f"{module}.qweight" in tiny.tensors(output_of("autoround", "nanochat"))


@pytest.mark.families
@pytest.mark.parametrize("to", ["autoround", "compressed-tensors"])
def test_a_budget_keeps_to_what_servers_run(source_of, to, out, calibrated):
    plan = bitwright.quantize(source_of("glm4_moe"), out, to=to, bpw=11, **calibrated).plan
    assert plan.bpw <= 11 and {t.scheme.partition("/")[0] for t in plan.tensors} == {"4", "8", "float"}
    assert not bitwright.audit(out).findings


def test_a_router_pattern_spares_its_neighbours(source_of, out):
    bitwright.quantize(source_of("glm4_moe"), out, to="autoround", bits=4, group_size=32, effort="quick")
    assert list(tiny.config(out)["quantization_config"]["extra_config"]) == [r"^model\.layers\.\d+\.mlp\.gate$"]


def test_an_all_positive_group_does_not_wrap(dense, tmp_path, out):
    source = tiny.edited(dense, tmp_path / "source", lambda stored: stored[f"{UP}.weight"].abs_().add_(0.2))
    bitwright.quantize(source, out, to="autoround", bits=4, effort="quick")
    assert tiny.tensors(out)[f"{UP}.qzeros"].unique().tolist() == [0x77777777]
    assert tiny.distance(decoded(out, f"{UP}.weight"), decoded(source, f"{UP}.weight")) < 0.1


def test_a_mamba_layer_is_also_listed_as_vllm_names_it():
    assert served_names("model.layers.0.mamba.in_proj") == ["model.layers.0.mixer.in_proj"]


def test_a_fused_set_with_a_member_missing_is_still_one_set():
    assert fused_set("model.layers.0.self_attn.q_proj") == fused_set("model.layers.0.self_attn.k_proj")
    assert fused_set("model.layers.0.self_attn.o_proj") is None


@pytest.mark.parametrize(
    ("family", "arguments", "message"),
    [
        ("granitemoe", ["--to", "compressed-tensors", "--bits", 4], "drops this family's packed experts"),
        ("granitemoe", ["--to", "compressed-tensors", "--bits", 4], "Use --to autoround"),
        ("gpt_oss", ["--to", "autoround", "--bits", 4], "plain MLP"),
        ("gemma3", ["--to", "compressed-tensors", "--bits", 4, "--towers", 8], "reads its weight on loading"),
        ("gpt_oss", ["--to", "compressed-tensors", "--bits", 4], "Use --to mlx"),
        ("llama", ["--to", "autoround", "--bits", 1], "Choose from 2, 3, 4, 5, 6, 7, 8 bits"),
        ("llama", ["--to", "autoround", "--bits", 4, "--set", "*q_proj=4", "--set", "*v_proj=8"], "fuses them"),
        ("olmoe", ["--to", "autoround", "--bits", 4, "--set", "*experts*=float"], "need it packed"),
    ],
)
def test_what_loaders_would_get_wrong_is_refused(source_of, out, family, arguments, message):
    assert message in cli("quantize", source_of(family), "-o", out, *arguments, code=2).stderr


@pytest.mark.families
@pytest.mark.parametrize("to", ["autoround", "compressed-tensors"])
def test_mtp_is_kept_and_declared_or_dropped(source_of, tmp_path, to):
    extra = {f"model.layers.2.{part}.weight": torch.randn(64, 64) for part in ("eh_proj", "self_attn.q_proj")}
    source = tiny.edited(source_of("glm4_moe"), tmp_path / "s", lambda t: t.update(extra), num_nextn_predict_layers=1)
    listener = Listener()
    bitwright.quantize(source, tmp_path / "kept", to=to, bits=4, effort="quick", reporter=listener)
    assert all(tiny.tensors(tmp_path / "kept")[name].equal(value) for name, value in extra.items())
    assert r"layers\\.2\\." in json.dumps(tiny.config(tmp_path / "kept")) and not listener.notices[1:]
    bitwright.quantize(source, tmp_path / "dropped", to=to, bits=4, effort="quick", drop_mtp=True)
    assert not set(extra) & set(tiny.tensors(tmp_path / "dropped"))
    assert not bitwright.audit(tmp_path / "kept").findings and not bitwright.audit(tmp_path / "dropped").findings


@pytest.mark.parametrize("style", ["gptq", "gptq_v2", "act_order", "awq", "auto_round", "compressed"])
def test_we_read_other_packings(dense, tmp_path, style):
    """Packed here a code at a time, as their specifications put it."""
    codes, zeros, scales = torch.randint(16, (128, 64)), torch.randint(1, 16, (128, 2)), torch.rand(128, 2).half()
    group = torch.randperm(64) // 32 if style == "act_order" else torch.arange(64) // 32

    def words(fields, order=range(8)):
        packed = sum(fields[:, column::8] << (4 * place) for place, column in enumerate(order))
        return torch.where(packed < 2**31, packed, packed - 2**32).int()

    awq, stored_zeros = (0, 2, 4, 6, 1, 3, 5, 7), zeros.T - int(style in ("gptq", "act_order"))
    leaves = {"qweight": words(codes).T, "qzeros": words(stored_zeros), "scales": scales.T}
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": style}
    if style == "awq":
        leaves |= {"qweight": words(codes.T, awq), "qzeros": words(zeros.T, awq)}
        config["quant_method"] = "awq"
    elif style == "auto_round":
        config |= {"quant_method": "auto-round", "packing_format": "auto_round", "sym": False}
    elif style == "compressed":
        leaves = {"weight_packed": words(codes), "weight_scale": scales, "weight_zero_point": words(zeros.T).T}
        group_0 = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}
        config = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group_0}}
    else:
        leaves["g_idx"] = group.int()

    def pack(stored):
        del stored[f"{UP}.weight"]
        stored.update({f"{UP}.{leaf}": value for leaf, value in leaves.items()})

    assert words(codes).equal(pack_bits(codes.to(torch.uint8), 4).view(torch.int32))
    folder = tiny.edited(dense, tmp_path / "packed", pack, quantization_config=config)
    assert decoded(folder, f"{UP}.weight").equal((codes - zeros[:, group]) * scales.float()[:, group])
