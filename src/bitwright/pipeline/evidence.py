"""What a publisher's card has beyond the closing comparison: greedy answers, and the same figures for the baseline.

None of it decides whether an output passes, so whatever cannot be measured gets a notice and is left out.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bitwright.allocate.plan import Plan
from bitwright.errors import BitwrightError, SourceChangedError
from bitwright.evaluate import answers
from bitwright.evaluate.answers import Answer, Question
from bitwright.evaluate.comparison import Compared
from bitwright.evaluate.interval import ratio_interval
from bitwright.evaluate.results import Answers, Baseline, Comparison, Score
from bitwright.evaluate.serving import imitating_arithmetic
from bitwright.evaluate.text import EVALUATION_FILE, LONG_SAMPLE
from bitwright.model.run.blocks import BlockModel
from bitwright.model.run.resident import Form, Holding, exact_form, resident
from bitwright.pipeline.baseline import baseline_files
from bitwright.pipeline.calibration import Calibration
from bitwright.pipeline.job import Job
from bitwright.pipeline.output import as_served, closing_windows, compare_with_source, open_output
from bitwright.progress import Advance

STAGE = "Answering"


def add_evidence(
    job: Job, calibration: Calibration | None, plan: Plan, preset: str | None, folder: Path, comparison: Comparison
) -> None:
    """Add answers and the baseline to an output's score, and put the text that it was scored on in its folder."""
    if not job.settings.is_thorough:
        return
    score = comparison.artifacts[0]
    scored = closing_windows(job, calibration, plan)
    if scored.text == LONG_SAMPLE and job.target.name == "gguf":  # The user's own text is never written out.
        text = "".join(map(job.source.tokenizer.backend.decode, scored.windows.tolist()))
        (folder / EVALUATION_FILE).write_text(text, encoding="utf-8", newline="\n")
    files, model = open_output(job, folder, score.artifact, job.source.weights)
    score.answers = _answers(job, as_served(job, plan, files, model) if score.runtime else model)
    if job.settings.has_baseline:
        try:
            score.baseline = _baseline(job, calibration, plan, preset, score)
        except SourceChangedError:
            raise
        except BitwrightError as error:
            job.reporter.notice(f"{score.artifact} has no baseline. {error}")


def _baseline(job: Job, calibration: Calibration | None, plan: Plan, preset: str | None, ours: Score) -> Baseline:
    with baseline_files(job, calibration, plan, preset) as made:
        files, model = open_output(job, made.path, made.tool, job.source.untransformed_weights)
        # It runs as the output did: in the runtime, or else decoded.
        model = as_served(job, plan, files, model, tries_runtime=bool(ours.runtime))
        model = replace(model, scorer_is_optional=False, force_routing=False, is_only_served=bool(model.scorer))
        if ours.imitates_runtime:
            imitating_arithmetic(model.model, wide_blocks=True)
        (theirs,) = compare_with_source(job, [model], closing_windows(job, calibration, plan)).artifacts
        theirs.imitates_runtime = ours.imitates_runtime
        theirs.kl_forced_routing = None
        theirs.answers = _answers(job, model) if ours.answers else None
    interval = ratio_interval(ours.kl_by_window, theirs.kl_by_window)
    return Baseline(tool=made.tool, setting=made.setting, score=theirs, ratio_interval=interval)


def _answers(job: Job, model: Compared) -> Answers | None:
    """Return a model's greedy answers beside the source's, if the model has the positions and the job the memory."""
    source = job.source
    if source.inventory.readout:
        return None
    tokenizer = source.tokenizer
    asked = answers.questions(tokenizer, more=True)
    limit = answers.TOKENS if source.resources.device.type == "cpu" else answers.TOKENS_ON_GPU
    needed = max(len(question.ids) for question in asked) + limit
    if source.inventory.longest(needed) < needed:
        return None
    is_limited = source.resources.max_memory is not None or source.stream
    form = None if is_limited else exact_form(source.inventory, source.resources.capacity().spare)
    if not form:
        job.reporter.notice("No answers are compared, since the job cannot hold the whole source at once.")
        return None
    speed = None
    with job.reporter.stage(STAGE, 1 if job.source_answers else 2) as advance:
        if not job.source_answers:
            job.source_answers.extend(_decoded_answers(job, source.model, form, asked, limit, advance))
        if model.scorer:
            source.resources.backend.release()  # The runtime may want the same GPU.
            try:
                generated, speed = model.scorer.generate([question.ids for question in asked], tokenizer.stops, limit)
            except BitwrightError as error:
                job.reporter.notice(f"No answers are compared for {model.name}. {error}")
                return None
            said = [answers.until_stop(ids, tokenizer.stops) for ids in generated]
        else:
            said = _decoded_answers(job, model.for_generating(), form, asked, limit, advance)
    judged = answers.judged(asked, job.source_answers, said, tokenizer, limit)
    return judged.model_copy(update={"runtime": model.scorer and model.scorer.name, "tokens_per_second": speed})


def _decoded_answers(
    job: Job, model: BlockModel, form: Form, asked: Sequence[Question], limit: int, advance: Advance
) -> list[Answer]:
    with resident(model, Holding(form)):
        return answers.greedy(model, asked, job.source.tokenizer.stops, advance, limit)
