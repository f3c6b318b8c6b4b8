"""A finished output: its weights, their comparison with the source, its plan and its manifest."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from bitwright.allocate.allocation import schemes_of
from bitwright.allocate.plan import PLAN_FILE, CalibrationRecord, Plan, PlannedTensor
from bitwright.calibrate.windows import HELD_OUT_LENGTH, HELD_OUT_WINDOWS
from bitwright.codecs.scheme import FLOAT
from bitwright.errors import BitwrightError, NotFiniteError, SourceChangedError
from bitwright.evaluate.comparison import Compared, check_same_model, compare_models, keep_trace
from bitwright.evaluate.diagnosis import NotScoredError
from bitwright.evaluate.plain import RoundToNearest, Uniform, even_grid, uniform_scheme
from bitwright.evaluate.results import Comparison, PlainRounding, Score
from bitwright.evaluate.runtimes import Scorer, find_scorer
from bitwright.evaluate.serving import quantize_cache, round_as_served
from bitwright.evaluate.text import Scored, built_in_windows
from bitwright.evaluate.verdict import is_far_above
from bitwright.formats.gguf.drafter import drafter_files
from bitwright.formats.gguf.format import Gguf
from bitwright.formats.gguf.towers import TOWERS_FILE
from bitwright.formats.gguf.write import FILE
from bitwright.formats.mlx.drafter import MTP_FILE
from bitwright.formats.read.model import Artifact, open_model
from bitwright.model.run.blocks import BlockModel
from bitwright.pipeline.calibration import Calibration
from bitwright.pipeline.job import Job
from bitwright.pipeline.keys import software
from bitwright.pipeline.manifest import MANIFEST_FILE, Manifest, account
from bitwright.pipeline.ranges import TypeLimits, activation_ranges
from bitwright.pipeline.writing import Written
from bitwright.store.privacy import without_locations
from bitwright.store.work import keep_after_failure
from bitwright.textfiles import write_json

#: `--max-kl` chooses on every other window, and its output is scored on the rest.
CHOOSING, REPORTING = slice(0, None, 2), slice(1, None, 2)

WEIGHT_SUFFIXES = (".gguf", ".safetensors", ".weights")

_QUICK_WINDOWS = 2
_PREDICTION_ERROR = 2  # a sound output's KL may be this many times the predicted one


class UnreadableOutputError(BitwrightError):
    """The files that were just written cannot be opened as the model that they were made from."""


class _Checked(NamedTuple):
    comparison: Comparison | None
    failures: tuple[str, ...]
    cautions: dict[str, str]


@dataclass(frozen=True)
class Quantized:
    """A finished output folder, with the plan and the manifest that it holds."""

    output: Path
    plan: Plan
    manifest: Manifest
    #: What must still be done before it runs, in formats that need another step.
    next_step: str | None = None
    #: The files of weights, each with its bytes.
    files: dict[str, int] = field(default_factory=dict)
    #: Of a ladder: each size, from the smallest. The plan and manifest above are then those of the first.
    rungs: tuple["Quantized", ...] = ()

    @property
    def passed(self) -> bool:
        """Whether the files passed the closing checks. A ladder passes if all its rungs do."""
        return not self.failures

    @property
    def failures(self) -> tuple[str, ...]:
        """A sentence for each closing check that failed. In a ladder, each starts with its rung's name."""
        if self.rungs:
            return tuple(f"{rung.output.name}: {failure}" for rung in self.rungs for failure in rung.failures)
        return self.manifest.failures

    @property
    def projector(self) -> str | None:
        """The GGUF of the towers."""
        return TOWERS_FILE if TOWERS_FILE in self.files else None

    @property
    def model_files(self) -> list[str]:
        apart = self.projector, MTP_FILE, *drafter_files(self.files)
        return [name for name in self.files if name not in apart]

    @property
    def file_bytes(self) -> int:
        """Headers included, and neither a projector nor a drafter."""
        return sum(self.files[name] for name in self.model_files)

    @property
    def comparison(self) -> Comparison | None:
        return self.manifest.comparison


def record_output(
    job: Job, calibration: Calibration | None, plan: Plan, written: Written, folder: Path, output: Path
) -> Quantized:
    """Compare the written model with its source, and add its plan and manifest to `folder`, which becomes `output`."""
    source, weights, (outcomes, side_files, set_aside) = job.source, job.source.inventory.weights, written
    nbytes = sum(outcome.nbytes for own in outcomes.values() for outcome in own)
    donor = plan.options.metadata_from and Path(plan.options.metadata_from.partition("?")[0]).name
    options = plan.options.model_copy(update={"metadata_from": donor})
    public = {"source": source.record, "calibration": _publishable(plan.calibration), "options": options}
    plan = plan.model_copy(update=public)
    schemes = {weights[tensor.name]: schemes_of(job.target, tensor)[0] for tensor in plan.tensors}
    checked = _closing_checks(job, calibration, plan, folder, output.absolute().name)
    manifest = Manifest(
        passed=not checked.failures,
        failures=checked.failures,
        format=job.target.name,
        source=source.record,
        effort=job.settings.effort,
        calibration=_publishable(calibration.record if calibration else None),
        seed=job.settings.seed,
        precision=str(job.precision).removeprefix("torch."),
        software=software(),
        bytes=nbytes,
        bpw=8 * nbytes / job.target.parameters,
        comparison=checked.comparison,
        side_files=side_files,
        tensors=account(source, plan, outcomes, set_aside),
        cautions=job.target.cautions(schemes) | checked.cautions,
        requirements=job.target.requirements(schemes),
        run_flags=job.target.run_flags(),
    )
    source.check_unchanged()
    files = {file.name: file.stat().st_size for file in sorted(folder.iterdir()) if file.suffix in WEIGHT_SUFFIXES}
    result = Quantized(output, plan, manifest, job.target.next_step(source.location, output), files)
    if plan.memory and plan.memory.command:
        command = plan.memory.command.replace(FILE, result.model_files[0])
        command = " ".join([command, *map(shlex.quote, manifest.run_flags)])
        plan = plan.model_copy(update={"memory": plan.memory.model_copy(update={"command": command})})
    write_json(folder / PLAN_FILE, plan)
    write_json(folder / MANIFEST_FILE, manifest)
    return replace(result, plan=plan)


def report_failures(job: Job, result: Quantized) -> None:
    """Tell the caller of each failed check, and keep the work folder for another try."""
    for failure in result.failures:
        job.reporter.notice(f"A check failed. {failure}")
    if not result.passed:
        keep_after_failure(job.work)
        job.reporter.notice(f"The files are kept, but do not publish them. --work-dir {job.work} reuses the work.")


def _publishable(record: CalibrationRecord | None) -> CalibrationRecord | None:
    """Outputs get uploaded, so they name a calibration file without its folder."""
    if record and record.kind == "file" and record.name:
        return record.model_copy(update={"name": Path(record.name).name or "."})
    return record and record.model_copy(update={"sources": tuple(map(_publishable, record.sources))})


def compare_output(
    job: Job, calibration: Calibration | None, folder: Path, name: str, half: slice | None, plan: Plan | None = None
) -> Comparison:
    """Compare the written files with the source, on text that calibration never saw, or on half of that.

    With their `plan`, they run as the card says to run them: in their runtime if it is here, and with the planned
    cache. Unless they are a trial of `--max-kl`, plain rounding then goes beside them.
    """
    source = job.source
    scored = _held_out(job, calibration, halved=bool(half)).only(half or slice(None))
    files, artifact = _open_output(job, folder, name)
    each = [artifact]
    plain = _plain_rounding(job, plan) if plan and half is not CHOOSING else None
    if plan:
        scorer = _quick_scorer(job, files, artifact.nbytes)
        if scorer and (planned := plan.kv_cache):
            scorer = replace(scorer, cache_bits=planned.default_bits, cache_group=planned.default_group_size)
        each = [replace(artifact, scorer=scorer, scorer_is_optional=True)]
        _use_planned_cache(artifact.model, plan)
    if plan and plain:
        model = BlockModel(
            source.untransformed_weights.then(RoundToNearest(dict.fromkeys(_rounded(job, plan), plain.scheme)))
        )
        _use_planned_cache(model, plan)
        each.append(Compared("plain rounding", artifact.nbytes + plain.more_bytes, model, force_routing=False))
    result = job.retry_on_oom(lambda: compare_models(_original(job), each, scored, job.reporter, traces=job.traces))
    score = result.artifacts[0]
    if plain:
        other = result.artifacts.pop()
        bpw = score.bpw * other.bytes / score.bytes
        score.plain_rounding = PlainRounding(scheme=str(plain.scheme), bpw=bpw, kl=other.kl, top1=other.top1)
    if plan and half is not CHOOSING and (failure := _worse_than_nearest(job, plan, artifact, score, scored)):
        score.failures.append(failure)
    return result


def _original(job: Job) -> Compared:
    return Compared(job.source.artifact.title, job.source.checkpoint.nbytes, job.source.model)


def _open_output(job: Job, folder: Path, name: str) -> tuple[Artifact, Compared]:
    """A GGUF's layout may need a converter that is not here. Any other failure to read the files is their fault."""
    files = None
    try:
        files = open_model(folder)
        artifact = Compared.of(files, name, job.source.weights, job.target.options.llama_cpp, is_ours=True)
        check_same_model(_original(job), artifact)
    except SourceChangedError:
        raise
    except BitwrightError as error:
        if files and files.gguf and not (files.gguf.missing or files.gguf.truncated):
            raise
        raise UnreadableOutputError(str(error)) from error
    return files, artifact


def _use_planned_cache(model: BlockModel, plan: Plan) -> None:
    """`--fit` may have quantized the cache. With `--kv-cache`, the files say so themselves."""
    planned = plan.kv_cache
    if plan.memory and planned and planned.default_bits < 16 and not plan.options.kv_cache:
        quantize_cache(model, plan.memory.runtime or "", planned.default_bits, planned.default_group_size)


def _quick_scorer(job: Job, files: Artifact, nbytes: int) -> Scorer | None:
    """A runtime holds the whole model, beyond any limit that this process keeps."""
    resources = job.source.resources
    try:
        scorer = find_scorer(files, "The output", job.target.options.llama_cpp)
    except NotScoredError as error:
        if files.gguf:  # the other runtimes need a GPU or a Mac, and the card says what ran
            job.reporter.notice(f"{error} Only Bitwright's own decoding of it is checked.")
        return None
    if not scorer.is_quick:
        return None
    if resources.max_memory is not None or nbytes > resources.capacity().spare:
        job.reporter.notice(f"The output is not run in {scorer.name}, which would need more memory than the job has.")
        return None
    is_old = cache(lambda: any(runtime.is_old() for runtime in job.target.runtimes()))
    return replace(scorer, is_old=is_old, has_mismatch=job.target.has_mismatch)


def _rounded(job: Job, plan: Plan) -> dict[str, PlannedTensor]:
    """Return the matrices of the language model that the plan quantizes, by name."""
    weights = job.source.inventory.weights
    return {t.name: t for t in plan.tensors if weights[t.name].quantizable and t.scheme != str(FLOAT)}


def _plain_rounding(job: Job, plan: Plan) -> Uniform | None:
    """None where it would not be like for like, or where the source would have to be fetched again."""
    source = job.source
    weights = source.inventory.weights
    rounded = _rounded(job, plan).values()
    activations = any(job.target.inputs(weights[t.name], s) for t in rounded for s in schemes_of(job.target, t))
    if not rounded or activations or plan.options.kv_cache or plan.predicted_loss == 0 or source.stream:
        return None
    return uniform_scheme({weights[t.name]: t.bytes for t in rounded}) if source.artifact.is_original else None


def _worse_than_nearest(job: Job, plan: Plan, artifact: Compared, score: Score, scored: Scored) -> str | None:
    """Return the failure, if the decoded files lose far more than rounding to nearest would.

    One width throughout may well beat a plan with pins, or one of types that it cannot match. So a KL that is
    suspicious is held against a second model, in which each tensor is rounded to nearest at its own planned width.
    """
    kl = score.kl if score.kl_decoded is None else score.kl_decoded
    expected = score.plain_rounding.kl if score.plain_rounding else _PREDICTION_ERROR * (plan.predicted_loss or 0)
    if not is_far_above(kl, expected):
        return None
    weights = job.source.inventory.weights
    grids = {t.name: even_grid(schemes_of(job.target, t)) for t in plan.tensors if weights[t.name].shape}
    model = BlockModel(
        job.source.untransformed_weights.then(RoundToNearest({name: grid for name, grid in grids.items() if grid}))
    )
    if artifact.stored:
        round_as_served(model, artifact.stored, artifact.model.inventory)
    _use_planned_cache(model, plan)
    nearest = Compared("round-to-nearest", artifact.nbytes, model, force_routing=False)
    result = job.retry_on_oom(
        lambda: compare_models(_original(job), [nearest], scored, job.reporter, traces=job.traces)
    )
    if not is_far_above(kl, result.artifacts[0].kl):
        return None
    return (
        f"The decoded weights have a KL of {kl:.3g}, far above the {result.artifacts[0].kl:.3g} of rounding to nearest "
        "at the same widths: the format's scales may not hold these weights, or the device may have a fault"
    )


def trace_ahead(job: Job, calibration: Calibration) -> Iterator[None]:
    """The source's side of the closing comparison, a block at a time."""
    with suppress(BitwrightError):  # the comparison will say so
        yield from keep_trace(job.source.model, _held_out(job, calibration, halved=False).windows, job.traces)


def _held_out(job: Job, calibration: Calibration | None, *, halved: bool) -> Scored:
    if calibration and calibration.windows.held_out is not None:
        return Scored(calibration.windows.held_out, "held-out calibration text")
    most, length = HELD_OUT_WINDOWS if calibration else _QUICK_WINDOWS, HELD_OUT_LENGTH
    if halved:  # shorter windows, so that each half has all the sample's kinds of text
        most, length = 2 * HELD_OUT_WINDOWS, length // 2
    return built_in_windows(job.source.tokenizer, None, job.source.inventory.longest(length), most)


def _closing_checks(job: Job, calibration: Calibration | None, plan: Plan, folder: Path, name: str) -> _Checked:
    """Run the written files, and gather every reason why they do not work. The files are kept whatever is found."""
    comparison = None
    failures = []
    try:
        comparison = compare_output(job, calibration, folder, name, REPORTING if plan.kl_search else None, plan)
    except SourceChangedError:
        raise
    except NotFiniteError:
        failures.append("The written weights or their source give NaN or infinite logits")
    except UnreadableOutputError as error:
        failures.append(f"The written files cannot be read back: {without_locations(str(error)).removesuffix('.')}")
    except BitwrightError as error:
        job.reporter.notice(f"The output was not compared with its source. {error}")
    cautions = {}
    if isinstance(job.target, Gguf):
        limits = TypeLimits(job.target, activation_ranges(job, calibration))
        everywhere = limits.overflowing(plan.tensors, on_cuda=False)
        failures += filter(None, (everywhere, limits.overflowing_cache()))
        if not everywhere and (on_cuda := limits.overflowing(plan.tensors, on_cuda=True)):
            cautions["llama.cpp on CUDA"] = f"{on_cuda}."
    if comparison:
        score = comparison.artifacts[0]
        if plan.kl_search and score.kl > plan.kl_search.max_kl:
            failures.append(f"The KL of {score.kl:.4g} is over the {plan.kl_search.max_kl:g} that --max-kl asked for")
        failures = score.failures = [*score.failures, *failures]
    return _Checked(comparison, tuple(f"{failure}." for failure in failures), cautions)
