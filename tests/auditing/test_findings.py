"""Each finding is planted in a checkpoint that has none."""

import json

import numpy as np
import pytest
import sparse
from running import cli, cli_json

import bitwright
from bitwright.formats.read import patterns
from bitwright.store.floats import encode, through

ROUTER, DENSE, ATTENTION = "model.layers.1.mlp.gate", "model.layers.0.mlp", "model.layers.0.self_attn"
BIAS, EXPERT = f"{ROUTER}.e_score_correction_bias", "model.layers.1.mlp.experts.3.down_proj"
SECOND = "model-00002-of-00002.safetensors"
HIGH = np.random.default_rng(0).normal(34.4, 0.14, 16).astype(np.float32)


class Case:
    def __init__(self, folder, style=None):
        self.config, self.tensors = sparse.quantized_moe(style) if style else sparse.small_moe()
        self.block = self.config.get("quantization") or self.config.get("quantization_config")
        self.folder = folder / "model"

    def write(self):
        return self.folder if self.folder.exists() else sparse.write(self.folder, self.config, self.tensors)

    def findings(self):
        return [(finding.code, finding.severity) for finding in bitwright.audit(self.write()).findings]

    def has_only(self, code, severity, name):
        result = cli_json("audit", self.write(), code=int(severity == "error"))
        (found,) = result["findings"]
        return (
            (found["code"], found["severity"]) == (code, severity) and found["remedy"] and name in str(found["tensors"])
        )


@pytest.fixture
def case(tmp_path):
    return lambda style=None: Case(tmp_path, style)


@pytest.mark.parametrize("style", [None, "mlx", "gptq", "awq", "auto-round", "compressed", "fp8"])
def test_sound_checkpoints_are_clean(case, style):
    sound = case(style)
    assert "No findings" in cli("audit", sound.write()).stdout
    assert bitwright.inspect(sound.folder).parameters == 2_658_832


def test_our_own_outputs_and_their_sources_are_clean(model, out):
    bitwright.quantize(model, out, bpw=5, effort="quick")
    assert not bitwright.audit(out).findings and not bitwright.audit(model).findings


@pytest.mark.parametrize(
    ("bias", "code", "severity"),
    [
        (HIGH, "bias-fragile", "warning"),
        (through(HIGH, "BF16"), "bias-already-bf16", "error"),
        (through(HIGH - 34.4, "BF16"), "bias-already-bf16", "warning"),
        (("BF16", (16,), encode(HIGH, "BF16")), "bias-narrowed", "error"),
        (HIGH * np.float32("nan"), "bias-not-finite", "error"),
    ],
)
def test_biases(case, bias, code, severity):
    planted = case()
    planted.tensors[BIAS] = bias
    assert planted.has_only(code, severity, BIAS)


@pytest.mark.parametrize("bias", [0 * HIGH, ("BF16", (16,), encode(HIGH - 34.4, "BF16"))])
def test_a_zero_or_centred_bias_is_clean(case, bias):
    planted = case()
    planted.tensors[BIAS] = bias
    assert not planted.findings()


@pytest.mark.parametrize(("bits", "severity"), [(4, "error"), (8, "warning")])
def test_a_quantized_router(case, bits, severity):
    planted = case("mlx")
    sparse.pack(planted.tensors, ROUTER, "mlx", bits)
    planted.block[ROUTER] = {"bits": bits, "group_size": 64}
    assert planted.has_only("router-quantized", severity, ROUTER)


def test_a_narrowed_router(case):
    planted = case()
    planted.config["moe_router_dtype"] = "float32"
    assert planted.has_only("router-narrowed", "warning", ROUTER)


@pytest.mark.parametrize("pattern", [r".*model\.layers\.0\.mlp\.gate.*", f"{DENSE}.gate", r"mlp\.gate"])
def test_a_pattern_that_catches_a_packed_neighbour(case, pattern):
    planted = case("auto-round")
    planted.block["extra_config"][pattern] = {"bits": 16}
    assert planted.has_only("ignore-too-broad", "error", f"{DENSE}.gate_proj")


def test_a_pattern_that_spared_a_neighbour(case):
    planted = case("compressed")
    planted.block["ignore"] = ["lm_head", r"re:.*mlp\.gate"]
    sparse.pack(planted.tensors, f"{DENSE}.gate_proj", "float")
    assert planted.findings() == [("fused-set-mixed", "error"), ("ignore-too-broad", "warning")]


@pytest.mark.parametrize(
    ("style", "key", "pattern"),
    [("compressed", "ignore", "re:.*router$"), ("fp8", "modules_to_not_convert", "mlp.gat")],
)
def test_a_pattern_that_catches_nothing(case, style, key, pattern):
    planted = case(style)
    planted.block[key].append(pattern)
    assert planted.has_only("ignore-matches-nothing", "warning", pattern.removeprefix("re:"))


def test_an_invalid_pattern(case):
    planted = case("auto-round")
    planted.block["extra_config"]["*.gate("] = {"bits": 16}
    assert planted.has_only("ignore-invalid", "error", "*.gate(")


@pytest.mark.parametrize("pattern", [r"(.|\w|\w\w|..)+\d\d\d!?\b\B", "((a{999}){999}){999}"])
def test_a_pattern_that_would_hang_is_refused(case, monkeypatch, pattern):
    monkeypatch.setattr(patterns, "MATCH_SECONDS", 0.2)
    planted = case("auto-round")
    planted.block["extra_config"][pattern] = {"bits": 16}
    assert "implify" in cli("audit", planted.write(), code=2).stderr


@pytest.mark.parametrize(
    ("key", "value", "name"),
    [
        ("num_hidden_layers", 3, "layer 2"),
        ("num_hidden_layers", 1, ROUTER),
        ("hidden_size", 128, "embed_tokens"),
        ("vocab_size", 300, "lm_head"),
        ("intermediate_size", 64, "up_proj"),
        ("n_routed_experts", 32, ROUTER),
        ("quantization_config", {"quant_method": "gptq", "bits": 4}, "quantization_config"),
    ],
)
def test_a_config_that_disagrees(case, key, value, name):
    planted = case()
    planted.config[key] = value
    assert planted.has_only("config-mismatch", "error", name)


@pytest.mark.parametrize("name", ["lm_head", EXPERT])
def test_a_lost_tensor(case, name):
    planted = case()
    del planted.tensors[f"{name}.weight"]
    assert planted.has_only("config-mismatch", "error", name.rpartition(".")[2])


@pytest.mark.parametrize("style", ["mlx", "gptq", "awq", "compressed"])
def test_bits_that_are_not_as_declared(case, style):
    planted = case(style)
    sparse.pack(planted.tensors, f"{ATTENTION}.o_proj", style, bits=8)
    assert planted.has_only("config-mismatch", "error", "o_proj")


def test_packed_tensors_without_a_declaration(case):
    planted = case("gptq")
    del planted.config["quantization_config"]
    assert planted.has_only("config-mismatch", "error", "q_proj")


def test_an_undeclared_float_linear(case):
    planted = case("auto-round")
    sparse.pack(planted.tensors, f"{ATTENTION}.o_proj", "float")
    assert planted.has_only("float-undeclared", "error", "o_proj")


def test_a_missing_shard(case):
    planted = case()
    (planted.write() / SECOND).unlink()
    assert planted.has_only("shard-missing", "error", SECOND)


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_truncated_shard(case, kept):
    planted = case()
    shard = planted.write() / SECOND
    shard.write_bytes(shard.read_bytes()[:kept])
    assert planted.has_only("shard-truncated", "error", SECOND)


@pytest.mark.parametrize(
    "change",
    [
        lambda listed: listed | {"lm_head.weight": SECOND},
        lambda listed: listed | {"lm_head.bias": SECOND},
        lambda listed: {name: file for name, file in listed.items() if "lm_head" not in name},
        lambda listed: dict.fromkeys(listed, "model-00001-of-00009.safetensors"),
    ],
)
def test_a_stale_index(case, change):
    planted = case()
    index = planted.write() / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": change(json.loads(index.read_text())["weight_map"])}))
    assert planted.has_only("index-stale", "error", "lm_head")


def test_a_leftover_shard(case):
    planted = case()
    sparse.write_shard(planted.write() / "model.safetensors", {"old": ("U8", (1,))})
    assert planted.has_only("shard-surplus", "warning", "model.safetensors")


def test_a_tensor_in_two_shards(case):
    planted = case()
    index = planted.write() / "model.safetensors.index.json"
    sparse.write_shard(planted.folder / "z.safetensors", {"lm_head.weight": planted.tensors["lm_head.weight"]})
    index.write_text(
        json.dumps({"weight_map": json.loads(index.read_text())["weight_map"] | {"lm_head.weight": "z.safetensors"}})
    )
    assert planted.has_only("tensor-repeated", "error", "lm_head")


@pytest.mark.parametrize("kept", [None, "mtp.fc.weight", "model.layers.2.eh_proj.weight"])
def test_mtp_that_is_declared(case, kept):
    planted = case()
    planted.config["num_nextn_predict_layers"] = 1
    planted.tensors |= {kept: ("BF16", (256, 512))} if kept else {}
    assert planted.findings() == ([] if kept else [("mtp-absent", "warning")])


def test_fp8_without_its_scale(case):
    planted = case("fp8")
    del planted.tensors[f"{EXPERT}.weight_scale_inv"]
    assert planted.has_only("fp8-scale-missing", "error", EXPERT)


def test_fp8_with_other_blocks_than_declared(case):
    planted = case("fp8")
    planted.block["weight_block_size"] = [64, 64]
    assert planted.has_only("config-mismatch", "error", EXPERT)


@pytest.mark.parametrize("module", [f"{ATTENTION}.v_proj", f"{DENSE}.up_proj", EXPERT, f"{DENSE}.down_proj"])
def test_mixed_schemes_in_a_fused_set(case, module):
    planted = case("auto-round")
    sparse.pack(planted.tensors, module, "gptq", bits=8)
    planted.block["extra_config"][module] = {"bits": 8}
    assert (
        not planted.findings()
        if module == f"{DENSE}.down_proj"
        else planted.has_only("fused-set-mixed", "error", module)
    )


@pytest.mark.parametrize(
    ("signs", "declared", "expected"),
    [
        (1, 1, ("rotation-needs-loader", "warning")),
        (1, 0, ("rotation-ignored", "error")),
        (0, 1, ("rotation-ignored", "error")),
    ],
)
def test_a_rotation(case, signs, declared, expected):
    planted, module = case("mlx"), f"{ATTENTION}.q_proj"
    planted.tensors |= {f"{module}.signs": ("F32", (256,))} if signs else {}
    planted.config |= {"hadamard": {"contract": "prism.hadamard.v1", "forward_modules": [module]}} if declared else {}
    assert planted.has_only(*expected, module)


@pytest.mark.parametrize(
    ("file", "expected"),
    [("tokenizer.json", ("tokenizer-missing", "warning")), ("chat_template.jinja", ("template-missing", "info"))],
)
def test_a_missing_side_file(case, file, expected):
    planted = case()
    (planted.write() / file).unlink()
    assert planted.has_only(*expected, file)


def test_a_tower_needs_its_processor(case):
    planted = case()
    planted.config["vision_config"] = {"hidden_size": 8}
    planted.tensors["model.visual.blocks.5.attn.qkv.weight"] = "BF16", (24, 8)
    assert planted.has_only("processor-missing", "warning", "preprocessor_config.json")
    (planted.folder / "preprocessor_config.json").write_text("{}")
    assert not planted.findings()


def test_names_cannot_drive_the_terminal(case):
    planted = case()
    planted.tensors["model.layers.7.\x1b[2J[red]x"] = "U8", (1,)
    assert r"\x1b[2J[red]x" in cli("audit", planted.write(), code=1).stdout
