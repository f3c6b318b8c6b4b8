"""Say what an output's figures rest on and leave out, in the same words on the terminal, the card and the page."""

from bitwright.allocate.plan import CalibrationRecord, HostPlan, Plan
from bitwright.codecs.scheme import FLOAT
from bitwright.model.graph.roles import TOWERS, Role
from bitwright.pipeline.manifest import Manifest
from bitwright.sizes import format_size
from bitwright.store.readout import Task

_PICTURED = "was calibrated on pictures, but not tested: only text was compared"
_NEVER_RUN = {Role.VISION: "vision tower", Role.AUDIO: "audio tower", Role.MTP: "multi-token-prediction block"}


#: What is said first of an output that failed a check.
FAILED = "These files failed Bitwright's checks, and should not be used or published."


def evidence_of(plan: Plan) -> str:
    """Say where the plan's predicted losses come from."""
    if plan.evidence == "imported":
        return "The schemes are those of another tool's plan."
    if plan.calibration:
        said = f"Each tensor's loss is predicted from what was measured on {_text(plan.calibration)}."
    else:
        said = "" if plan.predicted_loss == 0 else "Each tensor's loss is a guess, from priors by role."
    if said and plan.source.task is Task.EMBEDDING:
        said += " For an embedder, a KL stands for the cosine distance."
    if search := plan.kl_search:
        said += (
            f" --max-kl {search.max_kl:g} chose the size, at a KL of {search.kl:.4g} on {search.windows} x "
            f"{search.length} tokens of {search.text}."
        )
    if edited := sum(tensor.predicted_loss is None for tensor in plan.tensors):
        said += f" The plan was then edited, so it predicts no loss for {edited:,} of its tensors, nor for the whole."
    if any(tensor.checksum is None for tensor in plan.tensors):
        said += " The plan lacks checksums, so an edit that kept a tensor's size would not show."
    return said.strip()


def rounding_of(plan: Plan, manifest: Manifest) -> str:
    """Say at which effort and on what text the weights were rounded. These may differ from a stored plan's."""
    if not any(tensor.action == "quantized" for tensor in manifest.tensors):
        return ""
    probed = "without calibration text: one pass over random tokens showed which columns matter most"
    how = f"on {_text(manifest.calibration)}" if manifest.calibration else probed
    if manifest.imatrix:
        how = f"with the importance matrix {manifest.imatrix.name}"
    named = plan.calibration if plan.evidence == "measured" else None
    if named and manifest.calibration and named.sha256 == manifest.calibration.sha256:
        how = "on the same text"
    return f"The weights were rounded at {manifest.effort} effort, {how}."


def making_of(plan: Plan, manifest: Manifest) -> str:
    """Say how the plan was made and how the weights were rounded."""
    return f"{evidence_of(plan)} {rounding_of(plan, manifest)}".strip()


def caveats(plan: Plan, manifest: Manifest) -> list[str]:
    """Return what a reader of the closing comparison must also know, a few sentences for each thing."""
    said = list(manifest.cautions.values())
    if (search := plan.kl_search) and manifest.comparison:
        kl = manifest.comparison.artifacts[0].kl
        part = "refused one smaller size" if search.enlarged else "took no part in choosing the size"
        said.append(
            f"These windows {part}. Their KL of {kl:.4g} is "
            f"{'within' if kl <= search.max_kl else 'over'} the {search.max_kl:g} that --max-kl asked for."
        )
    measured = {part.planned for tensor in manifest.tensors for part in tensor.parts if any(part.tokens)}
    seen = {tensor.role for tensor in plan.tensors if tensor.name in measured}
    for role, part in _NEVER_RUN.items():
        schemes = {tensor.scheme for tensor in plan.tensors if tensor.role is role and tensor.bytes}
        if quantized := ", ".join(sorted(schemes - {str(FLOAT)})):
            how = _PICTURED if role in seen else "was not tested or calibrated: it was never run"
            said.append(f"The {part} is quantized to {quantized}, and {how}.")
        elif schemes and role in TOWERS:
            said.append(f"The {part} is kept in float, and was not tested: only text was run.")
    roles = {tensor.name: tensor.role for tensor in plan.tensors}
    rotated = [part for tensor in manifest.tensors if tensor.action == "rotated" for part in tensor.parts]
    smoothed = sum(any(part.smoothed for part in tensor.parts) for tensor in manifest.tensors)
    if any(roles[part.planned] is Role.NORM for part in rotated):
        said.append(
            "The residual stream was rotated, and the norms' weights were folded into the matrices. "
            f"Adapters and steering vectors made for {manifest.source.name} do not fit these files."
        )
    elif plan.options.rotate and not smoothed:
        said.append(f"--rotate may have changed attention's values, so adapters for {manifest.source.name} do not fit.")
    if smoothed:
        said.append(
            f"Channel scales were folded into {smoothed:,} tensors, to even out what is rounded. "
            f"Adapters made for {manifest.source.name} do not fit these files: merge one with --adapter instead."
        )
    if refitted := sum(tensor.action == "refitted" for tensor in manifest.tensors):
        said.append(
            f"{refitted:,} {' and '.join(plan.options.refit)} were refitted to the rounded weights, so they differ "
            f"from those of {manifest.source.name}."
        )
    if plan.options.centre_biases and any(tensor.role is Role.SELECTION_BIAS for tensor in plan.tensors):
        said.append(
            "The experts' selection biases were centred, so that they survive a cast to bfloat16. That changes no "
            "token's experts."
        )
    if repacked := sum(tensor.action == "repacked" for tensor in manifest.tensors):
        said.append(
            f"{repacked:,} tensors were quantized in {manifest.source.name} already, and keep their values. "
            "What they lost before is not in these figures."
        )
    return said


def memory_of(plan: Plan) -> str:
    """Say what `--fit` counted. It holds only if the runtime is started with the plan's command."""
    memory = plan.memory
    cache = plan.kv_cache
    if not memory or not cache:
        return ""
    held = f"a cache at {cache.default_bits} bits" if cache.default_bits < 16 else "an unquantized cache"
    host = memory.host
    total = memory.needed(plan.bytes)
    said = (
        f"For one sequence of {memory.context:,} tokens, {memory.runtime} needs about {format_size(total)} of the "
        f"{format_size(memory.fit_bytes)} given{' on the GPU' if host else ''}: "
        f"{format_size(host.gpu_weight_bytes if host else plan.bytes)} for the weights, "
        f"{format_size(memory.cache_bytes)} for {held}, and an estimated "
        f"{format_size(memory.buffer_bytes)} for buffers."
    )
    if host:
        said += (
            f" The host needs {format_size(host.weight_bytes + host.buffer_bytes)} of its "
            f"{format_size(host.memory_bytes)}, for the embedding and the experts of the first {host.expert_layers} "
            f"layers. {reads_of(host)}"
        )
    return " ".join([said, *cache.warnings])


def reads_of(host: HostPlan) -> str:
    """Say how many bytes of weights a token reads from each of two memories."""
    from_gpu = format_size(host.gpu_read_bytes)
    return f"A token reads {from_gpu} from the GPU and {format_size(host.read_bytes)} from the host."


def gains_of(plan: Plan) -> str:
    """Say what `--rotate` and `--hadamard` would gain, where they could be added."""
    gains = " and ".join(f"{share:.0%} with --{option}" for option, share in plan.gains.items())
    return gains and f"The KL would fall by about {gains}."


def _text(record: CalibrationRecord) -> str:
    unnamed = {"self-written": "built-in and self-written text", "list": "texts given from Python"}
    names = ("built-in text" if part.kind == "built-in" else part.name or unnamed[part.kind] for part in record.parts)
    return f"{record.tokens:,} tokens of {' and '.join(names)}"
