"""Combine an audit with what was recorded about a runtime into a decision on deployment."""

from pathlib import Path

from pydantic import StrictBool

from bitwright.auditing.results import Decision, Gate, Result
from bitwright.errors import BitwrightError
from bitwright.textfiles import parse_json_object, read_bytes, validate


class Evidence(Result):
    """Evidence is what is known of the runtime that will serve the model. Other keys, even a decision, are ignored."""

    #: The biases are still float32 after loading.
    parameter_site_fp32: StrictBool | None = None
    #: They reach the top-k kernel in float32.
    aiter_boundary_fp32: StrictBool | None = None
    #: The runtime's fix for that is merged, and is in the pinned release.
    proposal_merged: StrictBool | None = None
    release_contains_fix: StrictBool | None = None
    #: An earlier audit's result. It can fail the gate, but never stands in for this audit.
    checkpoint_audit_passed: StrictBool | None = None
    focused_tests_passed: StrictBool | None = None
    full_runtime_canary_passed: StrictBool | None = None


#: Each step is a fact, and the decision and the reason if it is false. The first that is false decides.
_STEPS: tuple[tuple[str, Decision, str], ...] = (
    ("parameterSiteFp32", "reject", "parameter-is-destroyed-before-routing"),
    ("aiterBoundaryFp32", "reject", "aiter-boundary-re-downcasts-the-bias"),
    ("checkpointAuditPassed", "reject", "checkpoint-audit-failed"),
    ("proposalMerged", "hold", "source-proposal-is-open-or-not-in-a-pinned-release"),
    ("releaseContainsFix", "hold", "source-proposal-is-open-or-not-in-a-pinned-release"),
    ("focusedTestsPassed", "hold", "numeric-or-runtime-gate-is-incomplete"),
    ("fullRuntimeCanaryPassed", "hold", "numeric-or-runtime-gate-is-incomplete"),
)


def load_evidence(path: Path) -> Evidence:
    """Read the JSON file that `audit --evidence` names."""
    stored = parse_json_object(read_bytes(path), str(path))
    if "deploymentGate" in stored or "fixtures" in stored:
        raise BitwrightError(f"{path} is a report, not evidence. Give one object with keys such as parameterSiteFp32.")
    return validate(Evidence, stored, str(path))


def decide(evidence: Evidence, audit_passed: bool) -> Gate:
    """Decide on deployment. A model is eligible only if every fact is known to be true."""
    facts = evidence.model_dump()
    facts["checkpointAuditPassed"] = audit_passed and evidence.checkpoint_audit_passed is not False
    missing = [key for key, value in facts.items() if value is None]
    for fact, decision, reason in _STEPS:
        if facts[fact] is False:
            return Gate(decision=decision, reason=reason, evidence=facts, missing=missing)
    if missing:
        return Gate(decision="hold", reason="evidence-is-missing", evidence=facts, missing=missing)
    reason = "both-dtype-sites-and-all-promotion-gates-pass"
    return Gate(decision="eligible-for-bounded-canary", reason=reason, evidence=facts, missing=missing)
