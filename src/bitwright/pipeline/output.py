"""A finished output: its weights, their comparison with the source, its plan and its manifest."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from bitwright.allocate.allocation import schemes_of
from bitwright.allocate.plan import PLAN_FILE, CalibrationRecord, Plan
from bitwright.calibrate.windows import HELD_OUT_LENGTH, HELD_OUT_WINDOWS
from bitwright.codecs.scheme import FLOAT
from bitwright.errors import BitwrightError
from bitwright.evaluate.comparison import Compared, compare_models, keep_trace
from bitwright.evaluate.plain import PlainlyRounded
from bitwright.evaluate.results import Comparison, PlainRounding
from bitwright.evaluate.runtimes import NotScoredError, Scorer, find_scorer
from bitwright.evaluate.text import Scored, built_in_windows
from bitwright.formats.artifact import Artifact, open_any
from bitwright.formats.gguf.container import GgufModel
from bitwright.formats.gguf.writing import FILE
from bitwright.formats.mlx.drafter import MTP_FILE
from bitwright.model.blocks import BlockModel
from bitwright.pipeline.calibration import Calibration
from bitwright.pipeline.job import Job, software
from bitwright.pipeline.manifest import MANIFEST_FILE, Manifest, account
from bitwright.pipeline.writing import Written
from bitwright.textfiles import write_json

#: `--max-kl` chooses on every other window, and its output is scored on the rest.
CHOOSING, REPORTING = slice(0, None, 2), slice(1, None, 2)

WEIGHT_SUFFIXES = (".gguf", ".safetensors", ".weights")

_QUICK_WINDOWS = 2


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
    def projector(self) -> str | None:
        """The GGUF of the towers."""
        return next((name for name in self.files if "mmproj" in name), None)

    @property
    def model_files(self) -> list[str]:
        return [name for name in self.files if name not in (self.projector, MTP_FILE)]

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
    donor = plan.options.metadata_from and Path(plan.options.metadata_from).name
    options = plan.options.model_copy(update={"metadata_from": donor})
    plan = plan.model_copy(update={"calibration": _publishable(plan.calibration), "options": options})
    schemes = {weights[tensor.name]: schemes_of(job.target, tensor)[0] for tensor in plan.tensors}
    manifest = Manifest(
        format=job.target.name,
        source=source.record,
        effort=job.settings.effort,
        calibration=_publishable(calibration.record if calibration else None),
        seed=job.settings.seed,
        precision=str(job.precision).removeprefix("torch."),
        software=software(),
        bytes=nbytes,
        bpw=8 * nbytes / job.target.parameters,
        comparison=_closing_comparison(job, calibration, plan, folder, output.absolute().name),
        side_files=side_files,
        tensors=account(source, plan, outcomes, set_aside),
        cautions=job.target.cautions(schemes),
        requirements=job.target.requirements(schemes),
        run_flags=job.target.run_flags(),
    )
    files = {file.name: file.stat().st_size for file in sorted(folder.iterdir()) if file.suffix in WEIGHT_SUFFIXES}
    result = Quantized(output, plan, manifest, job.target.next_step(source.location, output), files)
    if plan.memory and plan.memory.command:
        command = plan.memory.command.replace(FILE, result.model_files[0])
        plan = plan.model_copy(update={"memory": plan.memory.model_copy(update={"command": command})})
    write_json(folder / PLAN_FILE, plan)
    write_json(folder / MANIFEST_FILE, manifest)
    return replace(result, plan=plan)


def _publishable(record: CalibrationRecord | None) -> CalibrationRecord | None:
    """Outputs get uploaded, so they name a calibration file without its folder."""
    if record and record.kind == "file" and record.name:
        return record.model_copy(update={"name": Path(record.name).name or "."})
    return record and record.model_copy(update={"sources": tuple(map(_publishable, record.sources))})


def compare_output(
    job: Job, calibration: Calibration | None, folder: Path, name: str, half: slice | None, plan: Plan | None = None
) -> Comparison:
    """The written files against the source, on text that calibration never saw, or on half of that.

    With their `plan`, they also go through their runtime, and plain rounding goes beside them.
    """
    source, scored = job.source, _held_out(job, calibration, halved=bool(half)).only(half or slice(None))
    original = Compared(source.name, source.checkpoint.nbytes, source.model)
    files = open_any(folder)
    artifact = Compared.of(files, name, source.weights, job.target.options.llama_cpp)
    scorer, plain = (_quick_scorer(job, files, artifact.nbytes), _plain_rounding(job, plan)) if plan else (None, None)
    each = [replace(artifact, scorer=scorer, scorer_is_optional=True)]
    if plain:
        each.append(Compared("plain rounding", artifact.nbytes + plain.more_bytes, BlockModel(plain), forces=False))
    result = job.persevere(lambda: compare_models(original, each, scored, job.reporter, traces=job.traces))
    if plain:
        ours, other = result.artifacts[0], result.artifacts.pop()
        bpw = ours.bpw * other.bytes / ours.bytes
        ours.plain_rounding = PlainRounding(scheme=str(plain.scheme), bpw=bpw, kl=other.kl, top1=other.top1)
    return result


def _quick_scorer(job: Job, files: Artifact | GgufModel, nbytes: int) -> Scorer | None:
    """A runtime holds the whole model, beyond any limit that this process keeps."""
    resources = job.source.resources
    with suppress(NotScoredError):
        scorer = find_scorer(files, "", job.target.options.llama_cpp)
        if scorer.is_quick and resources.max_memory is None and nbytes <= resources.capacity().spare:
            return scorer
    return None


def _plain_rounding(job: Job, plan: Plan) -> PlainlyRounded | None:
    """None where it would not be like for like, or where the source would have to be fetched again."""
    source, target, weights = job.source, job.target, job.source.inventory.weights
    rounded = [t for t in plan.tensors if weights[t.name].quantizable and t.scheme != str(FLOAT)]
    activations = any(target.inputs(weights[t.name], scheme) for t in rounded for scheme in schemes_of(target, t))
    if not rounded or activations or plan.options.kv_cache or plan.predicted_loss == 0 or source.stream:
        return None
    plain = PlainlyRounded(source.turned({}), {tensor.name: tensor.bytes for tensor in rounded})
    return plain if plain.scheme and source.artifact.is_original else None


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


def _closing_comparison(
    job: Job, calibration: Calibration | None, plan: Plan, folder: Path, name: str
) -> Comparison | None:
    """A failure here costs the figures, never the finished weights."""
    try:
        return compare_output(job, calibration, folder, name, REPORTING if plan.kl_search else None, plan)
    except BitwrightError as error:
        job.reporter.notice(f"The output was not compared with its source. {error}")
        return None
