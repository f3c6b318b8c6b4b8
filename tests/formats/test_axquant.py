import json

import pytest
import tiny
from axquant.schema.loading import load_quantization_plan
from loaders import mlx_logits
from running import Listener, cli, cli_json, logits

import bitwright
from bitwright.allocate.axquant.rules import average_bits, axquant_role, distribution
from bitwright.allocate.axquant.schema import AxPlan
from bitwright.model.graph.roles import role_of


@pytest.fixture
def path(tmp_path):
    return tmp_path / "plan.json"


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("llama", ["--bpw", 11, "--tokens", 256]),
        ("granitemoe", ["--bpw", 5, "--effort", "quick"]),
        ("qwen3_vl_moe", ["--fit", "5.1MB", "--context", 1024, "--effort", "quick"]),
        ("glm4_moe", ["--bits", 2, "--effort", "quick"]),
    ],
)
def test_axquant_accepts_our_plan_and_we_carry_it_out(source_of, family, arguments, path, out):
    ours = cli_json("plan", source_of(family), "-o", path, "--as", "axquant", *arguments)
    theirs = load_quantization_plan(path)
    assert theirs.schema_version == "axquant.plan.v1" and bitwright.inspect(path).consistent
    assert {entry.tensor for entry in theirs.assignments} == set(tiny.tensors(source_of(family)))
    assert (theirs.evidence_kind == "architecture_prior") == ("quick" in arguments) == (theirs.calibration is None)
    assert (theirs.kv_cache is not None) == ("--fit" in arguments)
    assert {metric for entry in json.loads(path.read_text())["assignments"] for metric in entry["metrics"]} == {
        "output_kl"
    }
    carried = bitwright.quantize(source_of(family), out, plan=path, effort="quick").plan
    assert [tensor.scheme for tensor in carried.tensors] == [tensor["scheme"] for tensor in ours["tensors"]]


@pytest.mark.families
def test_a_v2_plan_with_mxfp4_and_quantized_routers(source_of, path, out):
    source = source_of("qwen3_moe")
    bitwright.plan(source, path, as_="axquant", bits=4, group_size=32, effort="quick")
    plan = AxPlan.model_validate_json(path.read_text())
    for entry in plan.assignments:
        entry.method = "mxfp4" if entry.role == "expert" else entry.method
        if entry.role == "router":
            entry.bits, entry.group_size, entry.method = 8, 32, "affine"
    plan.schema_version, plan.weight_distribution = "axquant.plan.v2", distribution(plan.assignments)
    plan.nominal_bpw, plan.effective_bpw = average_bits(plan.assignments)
    plan.hardware.supported_methods.append("mxfp4")
    path.write_text(plan.model_dump_json())
    assert load_quantization_plan(path).schema_version == "axquant.plan.v2"
    listener = Listener()
    result = bitwright.quantize(source, out, plan=path, tokens=512, reporter=listener)
    assert {t.scheme for t in result.plan.tensors if t.role == "expert"} == {
        "mxfp4"
    } and "2 routers" in listener.notices[0]
    assert result.plan.evidence == "imported" and result.plan.predicted_loss is None
    assert tiny.distance(mlx_logits(out), logits(out)) < 1e-4


def test_a_plan_for_another_model_or_against_the_rules_is_refused(dense, moe, path, out):
    bitwright.plan(dense, path, as_="axquant", bits=4, effort="quick")
    assert "only one of" in cli("quantize", moe, "-o", out, "--plan", path, code=2).stderr
    path.write_text(path.read_text().replace('"bits": 8', '"bits": 4'))
    assert "breaks AXQuant's rules" in cli("quantize", dense, "-o", out, "--plan", path, code=2).stderr


def test_its_floors_are_a_policy(dense):
    plan = bitwright.plan(dense, bits=2, policy="axquant", effort="quick")
    found = {tensor.role: tensor.scheme.partition("/")[0] for tensor in plan.tensors}
    assert found == {"embedding": "8", "head": "float", "attention": "4", "mlp": "2", "norm": "float"}


def test_its_limits_are_options_of_compare(dense, out):
    bitwright.quantize(dense, out, bits=8, effort="quick")
    cli("compare", dense, out, "--min-quality-retention", 0.98, "--max-size-ratio", 2.1)
    assert "size ratio" in cli("compare", dense, out, "--max-size-ratio", 1.1, code=1).stdout
    assert "retention" in cli("compare", dense, out, "--min-quality-retention", 1.5, code=1).stdout


def test_the_samples_roles(samples):
    entries = json.loads((samples / "axquant/plan.json").read_text())["assignments"]
    assert [axquant_role(role_of(entry["tensor"])) for entry in entries] == [entry["role"] for entry in entries]
