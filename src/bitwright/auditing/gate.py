"""Combine an audit with what was recorded about a runtime into a decision on deployment."""

from pathlib import Path

from pydantic import StrictBool

from bitwright.auditing.results import Decision, Gate, Result
from bitwright.errors import BitwrightError
from bitwright.textfiles import parse_json_object, read_bytes, validate


class Evidence(Result):
    """What is known about the runtime that will serve the model. Other keys, a stated decision too, are ignored."""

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


# The first fact that is false decides.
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
    stored = parse_json_object(read_bytes(path), str(path))
    if "deploymentGate" in stored or "fixtures" in stored:
        raise BitwrightError(f"{path} is a report, not evidence. Give one object with keys such as parameterSiteFp32.")
    return validate(Evidence, stored, str(path))


def decide(evidence: Evidence, audit_passed: bool) -> Gate:
    facts = evidence.model_dump()
    facts["checkpointAuditPassed"] = audit_passed and evidence.checkpoint_audit_passed is not False
    missing = [key for key, value in facts.items() if value is None]
    decision: Decision = "hold" if missing else "eligible-for-bounded-canary"
    reason = "evidence-is-missing" if missing else "both-dtype-sites-and-all-promotion-gates-pass"
    decision, reason = next((step[1:] for step in _STEPS if facts[step[0]] is False), (decision, reason))
    return Gate(decision=decision, reason=reason, evidence=facts, missing=missing)
