"""Check a written output: run its files beside the source, and gather every reason why they do not work."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from bitwright.allocate.allocation import schemes_of
from bitwright.allocate.plan import Plan, PlannedTensor
from bitwright.calibrate.windows import HELD_OUT_LENGTH, HELD_OUT_WINDOWS
from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.errors import BitwrightError, NotFiniteError, SourceChangedError
from bitwright.evaluate.comparison import Compared, check_same_model, compare_models, keep_trace
from bitwright.evaluate.diagnosis import NotScoredError
from bitwright.evaluate.examples import EXAMPLES, built_in_examples
from bitwright.evaluate.plain import RoundToNearest, Uniform, even_grid, uniform_scheme
from bitwright.evaluate.results import Comparison, PlainRounding, Score
from bitwright.evaluate.runtimes import Scorer, find_scorer
from bitwright.evaluate.serving import quantize_cache, round_as_served, rounding_inputs
from bitwright.evaluate.text import LONG_SAMPLE, Scored, built_in_windows, long_windows
from bitwright.evaluate.verdict import is_far_above
from bitwright.formats.gguf.format import Gguf
from bitwright.formats.read.model import Artifact, open_model
from bitwright.model.run.blocks import BlockModel
from bitwright.model.weights.loader import Weights
from bitwright.pipeline.calibration import Calibration
from bitwright.pipeline.estimate import comparison_batch
from bitwright.pipeline.job import Job
from bitwright.pipeline.ranges import TypeLimits, activation_ranges
from bitwright.store.privacy import without_locations
from bitwright.text.examples import Encoder

#: `--max-kl` chooses on every other window, and its output is scored on the rest.
CHOOSING = slice(0, None, 2)
REPORTING = slice(1, None, 2)

#: At quick effort, the closing comparison has only so many windows, or so many examples.
_QUICK_WINDOWS = 2
_QUICK_EXAMPLES = 64
#: Of each kind of text in the long sample, a CPU scores so many windows and a GPU up to so many.
WINDOWS_OF_KIND = 8
_WINDOWS_OF_KIND_ON_GPU = 32
#: A sound output's KL may be this many times the predicted one.
_PREDICTION_ERROR = 2
#: Up to so many bits, rounding to nearest loses so much that bfloat16 matmuls add under 1% to its KL.
_COARSE_BITS = 5


class UnreadableOutputError(BitwrightError):
    """The files that were just written cannot be opened as the model that they were made from."""


class CheckResults(NamedTuple):
    """What the closing checks found."""

    #: This is None if the files could not be run.
    comparison: Comparison | None
    #: A sentence for each check that failed.
    failures: tuple[str, ...]
    #: For each runtime that must not load the files: why.
    cautions: dict[str, str]


def closing_checks(job: Job, calibration: Calibration | None, plan: Plan, folder: Path, name: str) -> CheckResults:
    """Run the written files, and gather every reason why they do not work. The files are kept whatever is found."""
    comparison = None
    failures = []
    try:
        comparison = compare_output(job, calibration, folder, name, REPORTING if plan.kl_search else None, plan)
    except SourceChangedError:
        raise
    except NotFiniteError:
        failures.append("The written weights or their source give NaN or infinite outputs")
    except UnreadableOutputError as error:
        failures.append(f"The written files cannot be read back: {without_locations(str(error)).removesuffix('.')}")
    except BitwrightError as error:
        job.reporter.notice(f"The output was not compared with its source. {error}")

    cautions = {}
    if isinstance(job.target, Gguf):
        limits = TypeLimits(job.target, activation_ranges(job, calibration))
        overflow = limits.overflowing(plan.tensors, on_cuda=False)
        failures += filter(None, (overflow, limits.overflowing_cache()))
        cuda_overflow = None if overflow else limits.overflowing(plan.tensors, on_cuda=True)
        if cuda_overflow:
            cautions["llama.cpp on CUDA"] = f"{cuda_overflow}."

    if comparison:
        score = comparison.artifacts[0]
        if plan.kl_search and score.kl > plan.kl_search.max_kl:
            failures.append(f"The KL of {score.kl:.4g} is over the {plan.kl_search.max_kl:g} that --max-kl asked for")
        failures = [*score.failures, *failures]
        score.failures = failures
    return CheckResults(comparison, tuple(f"{failure}." for failure in failures), cautions)


def compare_output(
    job: Job, calibration: Calibration | None, folder: Path, name: str, half: slice | None, plan: Plan | None = None
) -> Comparison:
    """Compare the written files with the source, on text that calibration never saw, or on half of that.

    With their `plan`, they run as the card says to run them: in their runtime if it is here, and with the planned
    cache. Where llama.cpp is not here, its rounding of inputs is imitated. Unless they are a trial of `--max-kl`,
    round-to-nearest (RTN) at one width then runs beside them.
    """
    is_trial = half is CHOOSING
    scored = _held_out(job, calibration, halved=bool(half)).only(half or slice(None))
    files, output = open_output(job, folder, name, job.source.weights)
    uniform = _plain_rounding(job, plan) if plan and not is_trial else None
    models = [as_served(job, plan, files, output) if plan else output]
    imitates = isinstance(job.target, Gguf) and not models[0].scorer
    if plan and imitates:
        _imitate_llama_cpp(job, plan, output.model)
    # The rungs of a ladder often have the same baseline.
    plain_key = plan and uniform and repr((uniform.scheme, *_quantized_matrices(job, plan), plan.kv_cache, half))
    if plan and uniform and plain_key not in job.plain_scores:
        models.append(_uniformly_rounded(job, plan, uniform.scheme))

    result = compare_with_source(job, models, scored)
    score = result.artifacts[0]
    score.imitates_runtime = bool(plan and imitates)
    if uniform and plain_key:
        if plain_key not in job.plain_scores:
            job.plain_scores[plain_key] = result.artifacts.pop()
        rtn = job.plain_scores[plain_key]
        bpw = score.bpw * (output.nbytes + uniform.more_bytes) / score.bytes
        score.plain_rounding = PlainRounding(scheme=str(uniform.scheme), bpw=bpw, kl=rtn.kl, top1=rtn.top1)
    if plan and not is_trial:
        failure = _worse_than_nearest(job, plan, output, score, scored)
        if failure:
            score.failures.append(failure)
    return result


def trace_ahead(job: Job, calibration: Calibration) -> Iterator[None]:
    """Compute the source's side of the closing comparison early, and yield after each block."""
    # These may need several batches, each of which reads the weights.
    if scores_long_sample(job, calibration) or job.source.inventory.readout:
        return
    with suppress(BitwrightError):  # The comparison meets the same error later, and reports it.
        yield from keep_trace(job.source.model, _held_out(job, calibration, halved=False).windows, job.traces)


def scores_long_sample(job: Job, calibration: Calibration | None) -> bool:
    """Return whether the closing comparison takes the long sample: for a publisher, or where it costs only seconds."""
    resources = job.source.resources
    is_fast = resources.device.type == "cuda" and resources.max_disk is None and resources.max_memory is None
    return job.settings.is_thorough or bool(is_fast and calibration and calibration.windows.held_out is None)


def closing_windows(job: Job, calibration: Calibration | None, plan: Plan) -> Scored:
    """Return the windows of a plan's closing comparison."""
    scored = _held_out(job, calibration, halved=bool(plan.kl_search))
    return scored.only(REPORTING) if plan.kl_search else scored


def _held_out(job: Job, calibration: Calibration | None, *, halved: bool) -> Scored:
    """Return the windows to score on: the long sample, those held out of the user's text, or the short sample."""
    if job.source.inventory.readout:
        encoder = Encoder(job.source.tokenizer, job.source.inventory)
        return built_in_examples(encoder, EXAMPLES if calibration else _QUICK_EXAMPLES)
    if scores_long_sample(job, calibration) and not halved:
        most = WINDOWS_OF_KIND if job.source.resources.device.type == "cpu" else _WINDOWS_OF_KIND_ON_GPU
        return long_windows(job.source.tokenizer, job.source.inventory.longest(HELD_OUT_LENGTH), most)
    if calibration and calibration.windows.held_out is not None:
        return Scored(calibration.windows.held_out, "held-out calibration text")
    most = HELD_OUT_WINDOWS if calibration else _QUICK_WINDOWS
    length = HELD_OUT_LENGTH
    if halved:  # The windows are shorter, so that each half has all the sample's kinds of text.
        most = 2 * HELD_OUT_WINDOWS
        length //= 2
    return built_in_windows(job.source.tokenizer, None, job.source.inventory.longest(length), most)


def _original(job: Job) -> Compared:
    return Compared(job.source.artifact.title, job.source.artifact.nbytes, job.source.model)


def compare_with_source(job: Job, models: list[Compared], scored: Scored) -> Comparison:
    """Score some models against the job's source."""

    def run() -> Comparison:
        at_once = 0
        if scored.text == LONG_SAMPLE or scored.examples:  # The job's memory was claimed for the short sample.
            at_once, _ = comparison_batch(job.source.inventory, scored.windows, len(models), job.source.resources)
        return compare_models(_original(job), models, scored, job.reporter, at_once, job.traces)

    return job.retry_on_oom(run)


def open_output(job: Job, folder: Path, name: str, source: Weights) -> tuple[Artifact, Compared]:
    """Read back files that were made from `source`, or raise `UnreadableOutputError` if they are at fault.

    A whole GGUF is not blamed, since its layout may need a converter that is not here.
    """
    files = None
    try:
        files = open_model(folder)
        output = Compared.of(files, name, source, job.target.options.llama_cpp, is_ours=True)
        check_same_model(_original(job), output)
    except SourceChangedError:
        raise
    except BitwrightError as error:
        if files and files.gguf and not (files.gguf.missing or files.gguf.truncated):
            raise
        raise UnreadableOutputError(str(error)) from error
    return files, output


def as_served(job: Job, plan: Plan, files: Artifact, output: Compared, *, tries_runtime: bool = True) -> Compared:
    """Give the output its runtime, if a quick one is installed, and make both use the planned cache."""
    scorer = _quick_scorer(job, files, output.nbytes) if tries_runtime else None
    if scorer and plan.kv_cache:
        scorer = replace(scorer, cache_bits=plan.kv_cache.default_bits, cache_group=plan.kv_cache.default_group_size)
    _use_planned_cache(output.model, plan)
    return replace(output, scorer=scorer, scorer_is_optional=True)


def _imitate_llama_cpp(job: Job, plan: Plan, model: BlockModel) -> None:
    """From now on, round the model's inputs as llama.cpp does on a CPU for a GGUF with the plan's types."""
    target = job.target
    assert isinstance(target, Gguf)
    blocks = {}
    for name, tensor in _quantized_matrices(job, plan).items():
        weight = job.source.inventory.weights[name]
        block = target.input_block(weight, schemes_of(target, tensor)[0])
        if block:
            blocks[weight] = block
    rounding_inputs(model, blocks, {weight: target.column_basis(weight) for weight in blocks})


def _use_planned_cache(model: BlockModel, plan: Plan) -> None:
    """Quantize the model's KV cache if `--fit` planned that. With `--kv-cache`, the files say so themselves."""
    planned = plan.kv_cache
    if plan.memory and planned and planned.default_bits < 16 and not plan.options.kv_cache:
        quantize_cache(model, plan.memory.runtime or "", planned.default_bits, planned.default_group_size)


def _quick_scorer(job: Job, files: Artifact, nbytes: int) -> Scorer | None:
    """Return the output's runtime, if it is installed and quick, and there is memory for it.

    A runtime holds the whole model in a process of its own, so it is never run under `--max-memory`.
    """
    resources = job.source.resources
    try:
        scorer = find_scorer(files, "The output", job.target.options.llama_cpp, job.source.inventory.task)
    except NotScoredError as error:
        if files.gguf:  # The other runtimes need a GPU or a Mac, and the card says what ran.
            job.reporter.notice(f"{error} Only Bitwright's own decoding of it is checked.")
        return None
    if not scorer.is_quick:
        return None
    if resources.max_memory is not None or nbytes > resources.capacity().spare:
        job.reporter.notice(f"The output is not run in {scorer.name}, which would need more memory than the job has.")
        return None
    is_old = cache(lambda: any(runtime.is_old() for runtime in job.target.runtimes()))
    return replace(scorer, is_old=is_old, has_mismatch=job.target.has_mismatch)


def _quantized_matrices(job: Job, plan: Plan) -> dict[str, PlannedTensor]:
    """Return the matrices of the language model that the plan quantizes, by name."""
    weights = job.source.inventory.weights
    return {
        tensor.name: tensor
        for tensor in plan.tensors
        if weights[tensor.name].quantizable and tensor.scheme != str(FLOAT)
    }


def _rounded_to_nearest(job: Job, schemes: Mapping[str, Scheme], dtype: torch.dtype = torch.float32) -> BlockModel:
    """Return the source as the runtime takes it, without any rotation, and with these weights rounded to nearest."""
    weights = job.target.as_served(job.source.untransformed_weights)
    return BlockModel(weights.then(RoundToNearest(schemes)).at(dtype))


def _uniformly_rounded(job: Job, plan: Plan, scheme: Scheme) -> Compared:
    """Return the model in which every matrix that the plan quantizes is rounded to nearest at one scheme."""
    dtype = job.precision if scheme.bits <= _COARSE_BITS else torch.float32
    model = _rounded_to_nearest(job, dict.fromkeys(_quantized_matrices(job, plan), scheme), dtype)
    _use_planned_cache(model, plan)
    return Compared("plain rounding", plan.bytes, model, force_routing=False)


def _plain_rounding(job: Job, plan: Plan) -> Uniform | None:
    """Return the one scheme of an RTN baseline that is at least as large as the output.

    There is none where it would not be like for like, where a streamed source would have to be fetched again, or where
    `--baseline` gives a better one.
    """
    source = job.source
    weights = source.inventory.weights
    matrices = _quantized_matrices(job, plan).values()
    rounds_activations = any(
        job.target.inputs(weights[tensor.name], scheme)
        for tensor in matrices
        for scheme in schemes_of(job.target, tensor)
    )
    if not matrices or rounds_activations or plan.options.kv_cache or plan.predicted_loss == 0:
        return None
    if source.stream or not source.artifact.is_original or job.settings.has_baseline:
        return None
    return uniform_scheme({weights[tensor.name]: tensor.bytes for tensor in matrices})


def _worse_than_nearest(job: Job, plan: Plan, output: Compared, score: Score, scored: Scored) -> str | None:
    """Return the failure, if the files lose far more than rounding to nearest would.

    Where the runtime ran, they must do so both in it and as we decode them, since our decoding may be what is wrong.

    One width throughout may well beat a plan with pins, or one of types that it cannot match. So a KL that is
    suspicious is held against a second model, in which each tensor is rounded to nearest at its own planned width.
    """
    decoded_kl = score.kl if score.kl_decoded is None else score.kl_decoded
    kl = min(score.kl, decoded_kl)
    expected = score.plain_rounding.kl if score.plain_rounding else _PREDICTION_ERROR * (plan.predicted_loss or 0)
    if not is_far_above(kl, expected):
        return None

    weights = job.source.inventory.weights
    grids = {
        tensor.name: even_grid(schemes_of(job.target, tensor)) for tensor in plan.tensors if weights[tensor.name].shape
    }
    model = _rounded_to_nearest(job, {name: grid for name, grid in grids.items() if grid})
    if output.stored:
        round_as_served(model, output.stored, output.model.inventory)
    if score.imitates_runtime:
        _imitate_llama_cpp(job, plan, model)
    _use_planned_cache(model, plan)
    nearest = Compared("round-to-nearest", output.nbytes, model, force_routing=False)
    nearest_kl = compare_with_source(job, [nearest], scored).artifacts[0].kl
    if not is_far_above(kl, nearest_kl):
        return None
    return (
        f"The decoded weights have a KL of {decoded_kl:.3g}, far above the {nearest_kl:.3g} of rounding to nearest "
        "at the same widths: the format's scales may not hold these weights, or the device may have a fault"
    )
