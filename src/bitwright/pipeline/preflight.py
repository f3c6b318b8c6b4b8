"""What a job refuses, changes or tells the user before the long work starts."""

from collections.abc import Sequence
from pathlib import Path

from bitwright.allocate.plan import Plan
from bitwright.allocate.request import SizeRequest
from bitwright.auditing.biases import read_biases
from bitwright.auditing.checks.routing import TOLERATED_SHARE
from bitwright.auditing.precision import audit_precision
from bitwright.errors import BitwrightError
from bitwright.formats.base import Format
from bitwright.formats.gguf.format import Gguf
from bitwright.formats.options import Options
from bitwright.model.graph.roles import Role
from bitwright.model.graph.selection import selection_rule
from bitwright.model.text_only import lacks_towers
from bitwright.model.weights.inventory import LeftOut
from bitwright.pipeline.baseline import check_baseline
from bitwright.pipeline.choices import Choices
from bitwright.pipeline.forecast import announce
from bitwright.pipeline.importance import check_imatrix
from bitwright.pipeline.job import Job
from bitwright.pipeline.request import Request
from bitwright.pipeline.source import Source
from bitwright.progress import Reporter
from bitwright.solver.placement import cuda_failure


def check_job(job: Job, choices: Choices, output: Path | None, sizes: Sequence[Choices] = ()) -> Job:
    """Give the notices, and refuse a full disk, an unusable model, or a plan that was made for another model.

    Before any weight is read, the user hears what making these `sizes` will cost.

    Returns:
        The job to go on with, whose format has seen the model's values.
    """
    check_imatrix(job)
    check_baseline(job, max((size.nbytes for size in sizes), default=0))
    give_notices(job)
    announce(job, sizes)
    tries_sizes = isinstance(choices.size, SizeRequest) and choices.size.max_kl is not None
    job = job.check(output, choices.nbytes, choices.possible_schemes(job.target), tries_sizes=tries_sizes)
    if isinstance(choices.size, Plan):
        job.source.check_same(choices.size.source)
    return job


def give_notices(job: Job) -> None:
    """Tell the user of ignored tensors, of a slow rounding kernel, and of the format's own notices."""
    source = job.source
    reporter = job.reporter
    surplus = source.checkpoint.surplus_shards()
    if surplus:
        reporter.notice(f"{source.name} has more weights than Transformers would load. {surplus[0]} is not read.")
    unexpected = [name for name, reason in source.inventory.left_out.items() if reason is LeftOut.UNEXPECTED]
    if unexpected:
        reporter.notice(
            f"The model has no place for {len(unexpected)} stored tensors, such as {unexpected[0]}. Transformers "
            "ignores them, and so they are left out."
        )
    device = source.resources.device
    failure = cuda_failure(device) if device.type == "cuda" else None
    if failure:
        reporter.notice(
            f"The rounding kernel does not run on this GPU ({failure}), so it runs on the CPU, which is slower. "
            "It needs Triton, a C compiler and Python's headers."
        )
    for notice in job.notices:
        reporter.notice(notice)


def check_options_for_task(source: Source, request: Request) -> None:
    """Refuse, for a model that does not generate text, the options that are only for one that does."""
    if not source.inventory.readout:
        return
    options = request.options
    size = request.size if isinstance(request.size, SizeRequest) else SizeRequest()
    given = {
        "--fit": size.fit,
        "--kv-cache": options.kv_cache,
        "--rotate": options.rotate,
        "--hadamard": options.hadamard,
        "--refit": options.refit,
        "--metadata-from": options.metadata_from,
    }
    if flag := next((flag for flag, value in given.items() if value), None):
        remedy = "Give --size instead" if flag == "--fit" else "Drop it"
        raise BitwrightError(f"{flag} is for models that generate text, and {source.name} does not. {remedy}.")


def gguf_notices(source: Source, target: Format, reporter: Reporter) -> list[str]:
    """Return what an output's users should know of a source that is a GGUF, or refuse a format that it cannot give."""
    model = source.artifact.gguf
    if not model:
        return []
    notices = []
    if any(tensor.kind == "Q8_0" for tensor in model.tensors.values()):
        notices.append(
            f"The source, {source.name}, is in Q8_0. What that lost is small, but is not in these figures, which are "
            "measured against that file."
        )
    if not isinstance(target, Gguf) and lacks_towers(source.inventory):
        raise target.refuse("a GGUF lacks its towers", "Name its checkpoint, or decode it with `convert --to float`")
    if not isinstance(target, Gguf) and source.artifact.projector:
        notices.append("The output takes only text, since only a GGUF can take over an mmproj file.")
    unused = [file for file in model.store.listing() or () if "mmproj" in file and file.endswith(".gguf")]
    if unused and not source.artifact.projector:
        reporter.notice(
            f"{unused[0]} is not taken for this model's towers, by its name or its width. If it is this model's, "
            f"rename it to mmproj-{Path(min(model.parts)).name}."
        )
    return notices


def with_safe_biases(source: Source, options: Options, reporter: Reporter) -> Options:
    """Turn on the centring of selection biases where a runtime that casts them to bfloat16 would reroute tokens."""
    rule = selection_rule(source.inventory.config)
    has_biases = any(weight.role is Role.SELECTION_BIAS for weight in source.inventory.weights.values())
    if options.centre_biases or not has_biases:
        return options
    files = source.artifact.weight_files
    found = audit_precision(files, read_biases(files), rule).aggregate.synthetic
    if not found or found.bf16_changed_share <= TOLERATED_SHARE:
        return options
    harm = (
        "A runtime that casts this model's selection biases to bfloat16 would reroute "
        f"{found.bf16_changed_share:.0%} of synthetic tokens."
    )
    if not rule.known:
        reporter.notice(f"{harm} They are not centred, since this family's way of choosing experts is not known.")
        return options
    reporter.notice(
        f"{harm} So they are centred, which changes no token's experts and brings that to "
        f"{found.centred_bf16_changed_share:.1%}."
    )
    return options.model_copy(update={"centre_biases": True})
