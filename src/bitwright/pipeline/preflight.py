"""What a job refuses, changes or tells the user before the long work starts."""

from collections.abc import Sequence
from pathlib import Path

from bitwright.allocate.plan import Plan
from bitwright.allocate.request import SizeRequest
from bitwright.auditing.biases import read_biases
from bitwright.auditing.checks.routing import TOLERATED_SHARE
from bitwright.auditing.precision import audit_precision
from bitwright.formats.options import Options
from bitwright.model.graph.roles import Role
from bitwright.model.graph.selection import selection_rule
from bitwright.model.weights.inventory import LeftOut
from bitwright.pipeline.choices import Choices
from bitwright.pipeline.forecast import announce
from bitwright.pipeline.importance import check_imatrix
from bitwright.pipeline.job import Job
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


def with_safe_biases(source: Source, options: Options, reporter: Reporter) -> Options:
    """Turn on the centring of selection biases where a runtime that casts them to bfloat16 would reroute tokens."""
    rule = selection_rule(source.inventory.config)
    has_biases = any(weight.role is Role.SELECTION_BIAS for weight in source.inventory.weights.values())
    if options.centre_biases or not has_biases:
        return options
    found = audit_precision(source.checkpoint, read_biases(source.checkpoint), rule).aggregate.synthetic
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
