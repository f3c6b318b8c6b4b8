"""`bitwright audit`: what is wrong with a checkpoint, from its headers."""

from pathlib import Path

from bitwright.auditing.biases import read_biases
from bitwright.auditing.checks.activations import check_activations
from bitwright.auditing.checks.config import check_config
from bitwright.auditing.checks.files import check_shards, check_side_files
from bitwright.auditing.checks.gguf import check_gguf
from bitwright.auditing.checks.ignores import check_ignores
from bitwright.auditing.checks.routing import check_biases, check_routers
from bitwright.auditing.checks.schemes import check_rotation, check_schemes
from bitwright.auditing.gate import Evidence, decide, load_evidence
from bitwright.auditing.precision import audit_precision
from bitwright.auditing.repair import repair
from bitwright.auditing.results import Audit, Receipt
from bitwright.errors import BitwrightError
from bitwright.formats.gguf.container import GgufModel, as_checkpoint, open_either
from bitwright.formats.read.layout import read_stored_layout
from bitwright.inspecting.checkpoint import checkpoint_items
from bitwright.inspecting.gguf import gguf_items
from bitwright.model.graph.selection import selection_rule
from bitwright.progress import Reporter
from bitwright.store.layout import Checkpoint, read_checkpoint, read_checkpoint_in
from bitwright.store.locate import Location
from bitwright.store.staging import check_new, new_file, write_new

# llama.cpp loads no other file, and never casts a bias.
_NOT_IN_GGUF = ("shard-surplus", "bias-fragile")


def audit(
    model: Location,
    *,
    evidence: Evidence | Location | None = None,
    fix: bool = False,
    output: Location | None = None,
    html: Location | None = None,
    reporter: Reporter | None = None,
) -> Audit:
    """Check a checkpoint from its headers and selection biases, without downloading its weights.

    Args:
        model: A folder, a Hub id with an optional `@revision`, or the URL of a folder.
        evidence: What is known about the runtime, or a JSON file of it. Adds a decision on deployment.
        fix: Write a copy with centred selection biases to the new folder `output`. The result is then that copy's.
        html: A new file for a report that a browser shows.
    """
    if fix != (output is not None):
        raise BitwrightError("--fix writes a new folder, and -o names it. Give both or neither.")
    if evidence is not None and not isinstance(evidence, Evidence):
        evidence = load_evidence(Path(evidence).expanduser())
    path = None if output is None else Path(output).expanduser()
    if path:
        check_new(path, folder=True)
    page = new_file(html)
    found = open_either(model)
    if isinstance(found, GgufModel):
        if path:
            raise BitwrightError("llama.cpp keeps selection biases in float32, so a GGUF needs no --fix. Drop it.")
        checkpoint = as_checkpoint(found)
        gguf = found
    else:
        checkpoint = read_checkpoint_in(found)
        gguf = None
    result = _audit(checkpoint, evidence, gguf)
    if path:
        before = result.checkpoint_audit.aggregate.synthetic
        rule = selection_rule(checkpoint.config)
        record = repair(checkpoint, read_biases(checkpoint), rule, before, path, reporter or Reporter())
        checkpoint = read_checkpoint(path)
        result = _audit(checkpoint, evidence).model_copy(update={"repair": record})
    if page:
        from bitwright.report.html.audit import audit_page  # The templates are slow to import.

        items = gguf_items(gguf) if gguf else checkpoint_items(read_stored_layout(checkpoint))
        write_new(page, audit_page(result, items))
    return result


def _audit(checkpoint: Checkpoint, evidence: Evidence | None, gguf: GgufModel | None = None) -> Audit:
    """Run every check that applies to the checkpoint, and list the findings from the worst."""
    rule = selection_rule(checkpoint.config)
    biases = read_biases(checkpoint)
    precision = audit_precision(checkpoint, biases, rule)
    findings = check_shards(checkpoint) + check_biases(biases, precision.tensors, rule)
    if gguf:
        findings = [finding for finding in findings if finding.code not in _NOT_IN_GGUF] + check_gguf(gguf)
    else:
        layout = read_stored_layout(checkpoint)
        for check in (check_routers, check_config, check_schemes, check_activations, check_ignores, check_rotation):
            findings += check(layout)
        findings += check_side_files(checkpoint)
    findings.sort(key=lambda finding: ("error", "warning", "info").index(finding.severity))
    sound = not any(finding.severity == "error" for finding in findings)
    gate = decide(evidence, sound) if evidence else None
    model_type = checkpoint.config.get("model_type")
    return Audit(
        model=checkpoint.store.name,
        revision=checkpoint.store.revision,
        model_type=model_type if isinstance(model_type, str) else None,
        passed=gate.decision == "eligible-for-bounded-canary" if gate else sound,
        findings=findings,
        checkpoint_audit=precision,
        deployment_gate=gate,
        bytes_read=checkpoint.store.bytes_read,
        source_receipts=_receipts(checkpoint),
    )


def _receipts(checkpoint: Checkpoint) -> list[Receipt]:
    """Return the hash of each file and header that was read."""
    locate = checkpoint.store.locate
    files = [
        Receipt(file=file, url=locate(file), part="file", bytes=size, sha256=digest)
        for file, (size, digest) in checkpoint.receipts.items()
    ]
    return files + [
        Receipt(file=file, url=locate(file), part="header", bytes=shard.header_length, sha256=shard.header_sha256)
        for file, shard in checkpoint.shards.items()
        if shard.header_length
    ]
