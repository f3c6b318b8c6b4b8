import json

import pytest
import sparse
from running import cli, cli_json

FACTS = (
    "parameterSiteFp32 aiterBoundaryFp32 proposalMerged releaseContainsFix focusedTestsPassed fullRuntimeCanaryPassed"
)
COMPLETE = dict.fromkeys(FACTS.split(), True)
ELIGIBLE = "eligible-for-bounded-canary"


@pytest.fixture
def folder(tmp_path):
    return sparse.write(tmp_path / "model", *sparse.small_moe())


def gate(folder, evidence, code=1):
    path = folder.parent / "evidence.json"
    path.write_text(json.dumps(evidence), encoding="utf-8-sig")
    if code == 2:
        return cli("audit", folder, "--evidence", path, code=2).stderr
    found = cli_json("audit", folder, "--evidence", path, code=code)["deploymentGate"]
    return found["decision"], found["reason"]


def test_complete_evidence_is_eligible(folder):
    assert gate(folder, COMPLETE, code=0)[0] == ELIGIBLE


@pytest.mark.parametrize("fact", COMPLETE)
def test_no_fact_may_be_false_or_missing(folder, fact):
    assert gate(folder, COMPLETE | {fact: False})[0] == ("reject" if "Fp32" in fact else "hold")
    assert gate(folder, COMPLETE | {fact: None}) == ("hold", "evidence-is-missing")
    misspelt = {f"{key}x" if key == fact else key: True for key in COMPLETE} | {"decision": ELIGIBLE}
    assert gate(folder, misspelt) == ("hold", "evidence-is-missing")


def test_evidence_cannot_overrule_the_audit(folder):
    assert gate(folder, COMPLETE | {"checkpointAuditPassed": False}) == ("reject", "checkpoint-audit-failed")
    next(folder.glob("*.safetensors")).unlink()
    assert gate(folder, COMPLETE | {"checkpointAuditPassed": True}) == ("reject", "checkpoint-audit-failed")


def test_evidence_must_be_booleans(folder):
    assert "proposalMerged" in gate(folder, COMPLETE | {"proposalMerged": "false"}, code=2)
    assert "JSON object" in gate(folder, [COMPLETE], code=2)


def test_the_samples_fixtures(folder, samples):
    fixtures = json.loads((samples / "routing-audit/glm52_audit.json").read_text())["deploymentGate"]["fixtures"]
    found = [gate(folder, fixture, code=int(fixture["decision"] != ELIGIBLE)) for fixture in fixtures]
    assert found == [(fixture["decision"], fixture["reason"]) for fixture in fixtures] and len(found) == 5
