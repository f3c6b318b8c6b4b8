"""FP8, INT8 and FP4 in Transformers and MLX, and what files for servers must keep to. tests/servers has vLLM."""

import json
from functools import cache

import loaders
import pytest
import tiny
import torch
from running import Listener, cli, decoded, logits

import bitwright
from bitwright.formats.hf.base import NOT_FOR_TRANSFORMERS

WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
SCHEMES = ("fp8", "fp8-block", "int8", "nvfp4", "mxfp4", "mxfp8")
CASES = {
    **{f"dense-{bits}": {"bits": bits} for bits in SCHEMES},
    **{f"{'wide' if bits == 'fp8-block' else 'moe'}-{bits}": {"bits": bits} for bits in SCHEMES},
    "dense-int8-weights": {"bits": "int8", "weights_only": True},
    "dense-mixed": {"bits": "nvfp4", "weights_only": True, "pins": ["*.0.*=fp8", "lm_head=8"]},
    "dense-widths": {"bits": 5, "pins": ["*.0.*attn*=6", "*.1.*attn*=7"]},
    "dense-cache": {"bits": 8, "kv_cache": "fp8"},
    "dense-embedding": {"bits": 8, "pins": ["*embed_tokens=4"]},
    "moe-mxfp4-weights": {"bits": "mxfp4", "weights_only": True},
    "moe-fp8-weights": {"bits": "fp8", "weights_only": True},
    "moe-fp8-beside-integers": {"bits": "fp8", "pins": ["*experts*=4"]},
    "moe-layers": {"bits": "fp8", "pins": ["*.0.*experts*=4"]},
}
#: Those whose config.json stops Transformers.
STOPPED = ("moe-nvfp4", "moe-int8", "moe-mxfp8", "wide-fp8-block", "moe-layers", "dense-embedding")
DOWN, EXPERT = "model.layers.0.mlp.down_proj", "model.layers.0.mlp.experts.down_proj.weight"


def quantize(source, output, to="compressed-tensors", **options):
    return bitwright.quantize(source, output, to=to, effort="quick", **options)


def schemes(source, to="compressed-tensors", **options):
    plan = bitwright.plan(source, to=to, effort="quick", **options)
    return {tensor.name.removesuffix(".weight"): tensor.scheme for tensor in plan.tensors}


def distance(found, expected):
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("native")
    tiny.make(root / "dense", **WIDE)
    tiny.make(root / "moe", "qwen3_moe", moe_intermediate_size=128, num_experts=4, **WIDE)
    tiny.make(root / "wide", "qwen3_moe", moe_intermediate_size=256, num_experts=4, **WIDE)  # of several blocks
    return root


@pytest.fixture(scope="module")
def output_of(root):
    """Return a function that gives the folder of one of CASES, and makes each only once."""

    @cache
    def output(name):
        return quantize(root / name.partition("-")[0], root / name, **CASES[name]).output

    return output


@pytest.fixture(scope="module")
def transformers():
    with loaders.Subprocess(loaders.transformers) as process:
        yield process


@pytest.mark.families
@pytest.mark.parametrize("name", STOPPED)
def test_transformers_is_stopped_only_where_it_would_fail_or_give_nonsense(output_of, transformers, out, name):
    stated = tiny.config(output_of(name))["quantization_config"] | {"global_compression_ratio": None}
    theirs = transformers.outcome(tiny.edited(output_of(name), out, quantization_config=stated))
    assert isinstance(theirs, str) or not distance(theirs, logits(output_of(name), rounds_for_experts=False)) < 0.05


@pytest.mark.families
@pytest.mark.parametrize("name", ["moe-fp8-weights", "moe-fp8-beside-integers"])
def test_integer_experts_set_the_overall_format_that_sglang_reads(output_of, name):
    stated = tiny.config(output_of(name))["quantization_config"]
    assert {group["format"] for group in stated["config_groups"].values()} == {"float-quantized", "pack-quantized"}
    assert stated["format"] == "pack-quantized"


def test_blackwell_gets_no_int8_activations(root, output_of, out):
    assert "no kernel for INT8" in bitwright.load_manifest(output_of("dense-int8")).cautions["vLLM on Blackwell"]
    manifest = quantize(root / "moe", out, bits="int8", hardware="blackwell").manifest
    groups = tiny.config(out)["quantization_config"]["config_groups"].values()
    kinds = {(group["weights"]["type"], group.get("input_activations", {}).get("type")) for group in groups}
    assert kinds == {("int", None), ("float", "float")}  # the experts get FP8
    assert not any("vLLM" in runtime for runtime in manifest.cautions)


def test_mx_weights_alone_stay_so_on_blackwell(root, output_of, out):
    assert (
        "rounds the activations"
        in bitwright.load_manifest(output_of("moe-mxfp4-weights")).cautions["vLLM on Blackwell"]
    )
    plan = quantize(root / "moe", out, bits="mxfp4", weights_only=True, hardware="blackwell").plan
    assert {tensor.scheme for tensor in plan.tensors if tensor.role == "expert"} == {"4/32"}
    assert "vllm serve . --linear-backend marlin" in (out / "README.md").read_text()


def test_only_the_widths_that_marlin_lacks_need_humming(output_of):
    odd, usual = (bitwright.load_manifest(output_of(name)).requirements for name in ("dense-widths", "dense-cache"))
    assert "5, 6, 7 bits, it needs Humming" in odd["vLLM"] and "SGLang" not in odd
    assert "0.32.0" in usual["vLLM"] and "Humming" not in usual["vLLM"] and "--dtype bfloat16" in usual["SGLang"]


@pytest.mark.families
def test_autoround_gives_servers_only_a_head_that_vllm_loads(root, out):
    for size in ({"bits": 6}, {"bpw": 10}, {"bits": 4, "pins": ["lm_head=3"]}):
        assert schemes(root / "dense", "autoround", hardware="hopper", **size)["lm_head"][0] in "48"
    manifest = quantize(root / "dense", out, to="autoround", bits=4, pins=["lm_head=6"]).manifest
    assert "head only of 4 or 8 bits" in manifest.cautions["vLLM"] and list(manifest.requirements) == ["Transformers"]


@pytest.mark.families
@pytest.mark.parametrize("name", CASES)
def test_transformers_matches_unless_the_card_forbids_it(output_of, transformers, name):
    folder, manifest = output_of(name), bitwright.load_manifest(output_of(name))
    theirs, card = transformers.outcome(folder), (folder / "README.md").read_text()
    limit = 0.05 if name.endswith("int8") else 0.01  # it scales a token to 127.5, and vLLM and we to 127
    matches = not isinstance(theirs, str) and distance(theirs, logits(folder, rounds_for_experts=False)) < limit
    assert matches == ("Do not load it in Transformers" not in card), theirs
    assert matches or NOT_FOR_TRANSFORMERS in theirs
    assert matches == ("Transformers" in manifest.requirements)
    assert ("transformers.pipeline" in card) == (matches and "Transformers needs" not in card)
    assert "\n    vllm serve ." in card and not bitwright.audit(folder).findings
    assert (
        manifest.bytes == bitwright.inspect(folder).bytes == bitwright.load_plan(folder / "bitwright_plan.json").bytes
    )


@pytest.mark.families
@pytest.mark.parametrize("name", ["dense-nvfp4", "moe-nvfp4", "wide-fp8-block", "dense-int8-weights", "dense-cache"])
def test_convert_keeps_every_byte_and_scale(output_of, out, name):
    bitwright.convert(output_of(name), out, to="compressed-tensors")
    assert tiny.config(out)["quantization_config"] == tiny.config(output_of(name))["quantization_config"]
    found, expected = tiny.tensors(out), tiny.tensors(output_of(name))
    assert found.keys() == expected.keys() and all(found[key].double().equal(expected[key].double()) for key in found)


@pytest.mark.parametrize("bits", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize("model", ["dense", "moe"])
def test_mlx_runs_its_float_modes(root, out, model, bits):
    result = quantize(root / model, out, to="mlx", bits=bits)
    assert tiny.config(out)["quantization"]["mode"] == bits and not bitwright.audit(out).findings
    assert distance(loaders.mlx_logits(out), logits(out)) < 0.001
    assert result.plan.bytes == sum(tensor.nbytes for tensor in tiny.tensors(out).values())


@pytest.mark.families
@pytest.mark.parametrize("name", ["moe-mxfp4", "dense-mxfp8"])
def test_mx_moves_to_mlx_and_back_exactly(output_of, tmp_path, name):
    bitwright.convert(output_of(name), tmp_path / "mlx", to="mlx")
    bitwright.convert(tmp_path / "mlx", tmp_path / "back", to="compressed-tensors")
    found, expected = tiny.tensors(tmp_path / "back"), tiny.tensors(output_of(name))
    assert all(found[key].double().equal(expected[key].double()) for key in expected)


@pytest.mark.families
@pytest.mark.parametrize("options", [{"bits": "fp8-block"}, {"bpw": 12, "hardware": "hopper"}])
def test_an_fp8_release_is_repacked_with_its_float32_scales(root, tmp_path, out, options):
    def narrow(stored):
        stored |= {name: value.bfloat16() for name, value in stored.items()}
        for name in [name for name in stored if "_proj" in name]:
            scales = torch.rand(stored[name].shape[0] // 128, stored[name].shape[1] // 128) / 100 + 0.002
            codes = stored[name] / torch.kron(scales, torch.ones(128, 128))
            stored |= {name: codes.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}

    block = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
    source = tiny.edited(root / "moe", tmp_path / "fp8", narrow, quantization_config=block)
    actions = {t.action for t in quantize(source, out, **options).manifest.tensors if t.name.endswith("_proj.weight")}
    assert actions == {"repacked"} and decoded(out, EXPERT).equal(decoded(source, EXPERT))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"4", "8", "float"}),
        ({"hardware": "ampere"}, {"5", "6", "7", "8"}),
        ({"hardware": "blackwell"}, {"nvfp4", "fp8", "float"}),
    ],
)
def test_a_budget_mixes_what_the_hardware_runs(root, options, expected):
    chosen = schemes(root / "dense", bpw=10 if options else 12, **options)
    widths = {scheme.partition("/")[0] for name, scheme in chosen.items() if "_proj" in name}
    assert len(widths) > 1 and widths <= expected
    assert (chosen["lm_head"] == "float") == (not options) and chosen["model.embed_tokens"] == "float"


def test_a_wide_pattern_spares_the_tables(root):
    chosen = schemes(root / "dense", bits=4, pins=["*=8"])
    assert (chosen[DOWN], chosen["lm_head"], chosen["model.embed_tokens"]) == ("8/128", "float", "float")


@pytest.mark.families
@pytest.mark.parametrize("to", ["autoround", "compressed-tensors"])
def test_groups_divide_each_shard_and_scales_are_positive(root, out, to):
    result = quantize(root / "moe", out, to=to, bits=4, tensor_parallel=4)
    chosen = {tensor.name.split(".")[-2]: tensor.scheme for tensor in result.plan.tensors}
    assert (chosen["down_proj"], chosen["o_proj"], chosen["q_proj"]) == ("4/32", "4/64", "4/128")
    assert all(value.min() >= 0 for name, value in tiny.tensors(out).items() if "scale" in name)
    assert "vllm serve . --tensor-parallel-size 4" in (out / "README.md").read_text()


def test_blocks_that_a_shard_would_cut_give_way_to_rows(root):
    chosen = schemes(root / "dense", bits="fp8-block", tensor_parallel=2)
    assert (chosen[DOWN], chosen["model.layers.0.self_attn.q_proj"]) == ("fp8-block", "fp8")


def test_a_width_never_becomes_a_float_type(tmp_path):
    source = tiny.make(tmp_path / "source", intermediate_size=48)
    assert (schemes(source, bits=8)[DOWN], schemes(source, bits="mxfp8")[DOWN]) == ("float", "fp8")


@pytest.mark.families
@pytest.mark.parametrize("to", ["autoround", "compressed-tensors"])
def test_shared_experts_follow_the_routed_ones_unless_pinned(source_of, out, to):
    chosen = schemes(source_of("glm4_moe"), to, bpw=11)
    assert len({scheme for name, scheme in chosen.items() if "experts" in name}) == 1
    result = quantize(source_of("glm4_moe"), out, to=to, bits=4, pins=["*shared_experts*=float", "*attn*=float"])
    assert any("--disable-shared-experts-fusion" in said for said in result.manifest.cautions.values())


@pytest.mark.families
def test_what_sglang_would_misread_stays_in_float(source_of):
    assert schemes(source_of("deepseek_v3"), "autoround", bits=4)["model.layers.0.self_attn.kv_b_proj"] == "float"
    plain, served = (schemes(source_of("llama"), bits=4, **more) for more in ({}, {"hardware": "ampere"}))
    assert [chosen["model.layers.0.self_attn.o_proj"] for chosen in (plain, served)] == ["4/64", "float"]


@pytest.mark.families
def test_what_the_flags_change_is_said(root, tmp_path):
    listener = Listener()
    quantize(root / "dense", tmp_path / "old", bits="nvfp4", hardware="hopper", reporter=listener)
    assert "input_" not in json.dumps(tiny.config(tmp_path / "old")) and "16-bit activations" in listener.notices[0]
    chosen = schemes(root / "moe", bits="fp8", weights_only=True, reporter=listener)
    assert chosen[EXPERT.removesuffix(".weight")] == "8/128" and "integers in groups" in listener.notices[-1]


@pytest.mark.families
def test_a_plan_keeps_the_flags(source_of, tmp_path, out):
    """Transformers drops this family's experts, so only a scheme for servers admits it."""
    options = ["--to", "compressed-tensors", "--bits", "nvfp4", "--weights-only", "--kv-cache", "fp8"]
    cli("plan", source_of("granitemoe"), "-o", tmp_path / "plan.json", "--effort", "quick", *options)
    cli("quantize", source_of("granitemoe"), "-o", out, "--plan", tmp_path / "plan.json")
    leaves = {name.rpartition(".")[2] for name in tiny.tensors(out)}
    assert {"k_scale", "weight_global_scale"} <= leaves and "input_global_scale" not in leaves


@pytest.mark.parametrize(
    ("family", "arguments", "message"),
    [
        ("llama", "--to mlx --bits fp8", "--to compressed-tensors has it"),
        ("llama", "--to autoround --bits nvfp4", "--to compressed-tensors has it"),
        ("llama", "--to gguf --bits 4 --hardware hopper", "is for vLLM"),
        ("llama", "--to autoround --bits 4 --kv-cache fp8", "no place for the scales"),
        ("llama", "--to autoround --bits 4 --tensor-parallel 3", "do not split 3 ways"),
        ("qwen3_moe", "--to autoround --bits 4 --tensor-parallel 2", "smaller --tensor-parallel"),
        ("deepseek_v3", "--to compressed-tensors --bits fp8 --kv-cache fp8", "Drop --kv-cache"),
    ],
)
def test_what_cannot_be_served_is_refused(source_of, out, family, arguments, message):
    assert message in " ".join(cli("quantize", source_of(family), "-o", out, *arguments.split(), code=2).stderr.split())
