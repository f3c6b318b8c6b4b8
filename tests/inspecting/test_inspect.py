import copy
import json

import pytest
import tiny
from running import cli, cli_json
from serving import serve

import bitwright


def assignment(tensor, role, parameters, bits):
    scheme = {"bits": bits, "group_size": 64 if bits < 16 else None, "method": "affine" if bits < 16 else "bf16"}
    rest = {"predicted_loss": 0.1, "metrics": {}, "reason": "test"}
    return {"tensor": f"{tensor}.weight", "module_path": tensor, "role": role, "parameters": parameters} | scheme | rest


AXQUANT = {
    "schema_version": "axquant.plan.v1",
    "source_model": {"model_id": "owner/model"},
    "profile": "general",
    "target_bpw": 8.0,
    "nominal_bpw": 7.0,
    "effective_bpw": 7.375,
    "target_class": "8bit",
    "target_mode": "balanced",
    "candidate_bits": [4, 16],
    "group_size": 64,
    "objective": {"output_kl": 1.0},
    "hardware": {},
    "mtp": {},
    "constraints": {"effective_bpw_limit": 8.0},
    "software_versions": dict.fromkeys(("axquant", "python", "safetensors", "pydantic"), "1"),
    "analysis_sha256": "0" * 64,
    "evidence_kind": "architecture_prior",
    "weight_distribution": {
        "4bit": {"parameters": 192, "fraction": 0.75},
        "bf16": {"parameters": 64, "fraction": 0.25},
    },
    "mtp_distribution": {},
    "random_seed": 0,
    "assignments": [assignment("model.layers.0.mlp.up_proj", "mlp", 192, 4), assignment("model.norm", "norm", 64, 16)],
}
JANG = {
    "format": "jang",
    "quantization": {
        "bit_widths_used": [2],
        "effective_bits_per_parameter": 1.8605,
        "tensor_quantization_manifest_count": 1,
        "tensor_quantization_manifest": {
            "lm_head": {"bits": 2, "group_size": 128, "storage": "ternary_packed_26b", "runtime_bits": 2}
        },
    },
    "hadamard": {"contract": "prism.hadamard.v1", "block_size": 512, "forward_modules": ["lm_head"]},
    "runtime": {"requires_hadamard_activation_transform": True, "requires_jang_ternary_packed_expansion": True},
    "size_report": {"bytes_by_class": {"text_packed": 2800, "text_float16": 200}, "total_weight_bytes": 3000},
}
CACTUS = [
    {
        "source_name": "model.layers.0.mlp.up_proj.weight",
        "output_file": "layer_0_ffn_up.weights",
        "shape": [8, 128],
        "bytes": 1440 + 512,
        "precision": "CQ4",
        "bits": 4,
        "policy": "convert",
        "status": "converted",
        "hessian_missing_reason": "no samples",
    }
]
AUTOROUND = {
    "quant_method": "auto-round",
    "bits": 4,
    "group_size": 128,
    "extra_config": {r".*layers\.1\.mlp\.gate.*": {"bits": 16}, r"^model\.layers\.\d+\.mlp\.gate$": {"bits": 16}},
}


def inspect(tmp_path, document, code=0):
    (tmp_path / "file.json").write_text(json.dumps(document))
    cli("inspect", tmp_path / "file.json", code=code)
    return cli_json("inspect", tmp_path / "file.json", code=code)


def test_a_checkpoint_by_role(moe, out):
    plan = bitwright.quantize(moe, out, bpw=5, effort="quick").plan
    source, result, planned = (bitwright.inspect(path) for path in (moe, out, out / "bitwright_plan.json"))
    assert source.parameters == result.parameters == sum(p.numel() for p in tiny.whole(moe).parameters())
    assert (source.family, source.bpw, result.bytes) == ("granitemoe", 32, plan.bytes)
    assert {r.role: (r.parameters, r.bytes) for r in result.roles} == {
        r.role: (r.parameters, r.bytes) for r in planned.roles
    }
    assert result.consistent and planned.consistent and "priors" in planned.notes[0]


def test_a_wrong_index_total(dense, out):
    bitwright.quantize(dense, out, bits=4, effort="quick")
    index = out / "model.safetensors.index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"metadata": {"total_size": 5}}))
    assert "NO" in cli("inspect", out, code=1).stdout


@pytest.mark.parametrize(
    ("document", "expected", "note"),
    [
        (AXQUANT, {"parameters": 256, "bytes": 236, "bpw": 7.375}, "rests on architecture priors"),
        (JANG, {"parameters": 12_900, "bytes": 3000}, "Hadamard-rotated"),
        (CACTUS, {"parameters": 1024, "bytes": 1952}, "No tensor was calibrated"),
        (
            {"quantization_config": AUTOROUND},
            {"counts": {"patterns": 2, "router_patterns": 2}},
            "1 router patterns are not",
        ),
    ],
)
def test_sound_files(tmp_path, document, expected, note):
    result = inspect(tmp_path, document)
    assert {key: result[key] for key in expected} == expected and note in " ".join(result["notes"])


@pytest.mark.parametrize(
    ("document", "path", "value", "message"),
    [
        (AXQUANT, ["effective_bpw"], 7.0, "effective_bpw"),
        (AXQUANT, ["surprise"], 1, "surprise"),
        (AXQUANT, ["target_bpw"], 7.0, "exceed"),
        (AXQUANT, ["assignments", 0, "role"], "router", "floor"),
        (AXQUANT, ["assignments", 0, "bits"], 5, "does not support"),
        (AXQUANT, ["assignments", 0, "method"], "bf16", "go together"),
        (AXQUANT, ["assignments", 0, "tensor"], "model.norm.weight", "twice"),
        (AXQUANT, ["weight_distribution", "4bit", "parameters"], 191, "4bit parameters"),
        (JANG, ["size_report", "total_weight_bytes"], 3001, "total_weight_bytes"),
        (JANG, ["quantization", "effective_bits_per_parameter"], 1.75, "effective_bits"),
        (JANG, ["quantization", "tensor_quantization_manifest_count"], 2, "manifest count"),
        (JANG, ["hadamard", "block_size"], 256, "block_size"),
        (JANG, ["hadamard", "forward_modules"], ["other"], "not a quantized module"),
        (JANG, ["runtime"], {}, "requires_hadamard"),
        (CACTUS, [0, "bytes"], 1953, "do not follow"),
        (CACTUS, [0, "bits"], 3, "not those of its precision"),
        (CACTUS, [0, "precision"], "INT8", "INT8 matrix"),
        (AUTOROUND, ["bits"], 9, "not AutoRound's"),
        (AUTOROUND, ["extra_config", "("], {"bits": 16}, "regular expression"),
    ],
)
def test_files_that_disagree_with_themselves(tmp_path, document, path, value, message):
    place = document = copy.deepcopy(document)
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = value
    result = inspect(tmp_path, document, code=1)
    assert message in str(result["problems"] + [total["name"] for total in result["totals"] if not total["agrees"]])


def test_a_file_by_url_and_files_that_are_not_known(tmp_path):
    (tmp_path / "jang_config.json").write_text(json.dumps(JANG))
    with serve(tmp_path) as server:
        assert bitwright.inspect(f"{server.url}/jang_config.json").bytes == 3000
    for content, message in (("[]", "is not a Bitwright"), ("{", "not valid JSON")):
        (tmp_path / "other.json").write_text(content)
        assert message in cli("inspect", tmp_path / "other.json", code=2).stderr
    assert "There is no" in cli("inspect", tmp_path / "absent.json", code=2).stderr


def test_the_samples_totals(samples):
    files = "axquant/plan", "jang/jang_config", "cactus/conversion_manifest", "autoround/quantization_config"
    axquant, jang, cactus, autoround = (cli_json("inspect", samples / f"{file}.json") for file in files)
    assert round(axquant["bpw"], 7) == 5.9999975
    assert (jang["bytes"], round(jang["bpw"], 4)) == (6_523_346_336, 1.9076)
    assert (cactus["bytes"], cactus["counts"]["missing_hessians"]) == (4_392_339_744, 66)
    assert autoround["counts"]["router_patterns"] == 69
