"""What the user asked for, checked before any model is opened."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from bitwright.allocate.axquant.schema import AxPlan, is_axquant
from bitwright.allocate.plan import SELF, CalibrationRecord, Effort, Plan, parse_record
from bitwright.allocate.request import SizeRequest
from bitwright.backend.precision import PrecisionName
from bitwright.calibrate.library import BUILT_IN
from bitwright.errors import BitwrightError, refuse_all
from bitwright.formats.base import Format
from bitwright.formats.gguf.importance import ImportanceMatrix, read_importance
from bitwright.formats.labels import Labels
from bitwright.formats.options import Options
from bitwright.formats.registry import format_named
from bitwright.formats.targets import DEFAULT_FORMAT, find_target, mismatched_options
from bitwright.inspecting.axquant import inspect_axquant
from bitwright.pipeline.arguments import REFIT_NEEDS_MAX, check_arguments, with_imatrix
from bitwright.sizes import as_bytes
from bitwright.store.locate import Location
from bitwright.textfiles import parse_json_object, read_bytes, validate

#: A file, a folder, a Hub data set, `self` or `built-in`; a list of such sources; or strings, conversations or records.
Text = Location | Iterable[Any]

LIST_NEEDED = "The plan was measured on a list of texts, which is not here. Give it again as `calibration`."


@dataclass(frozen=True)
class Settings:
    """How hard a job works, and the text that it calibrates on."""

    effort: Effort = "standard"
    #: The sources of text, to be mixed evenly. With none, the default.
    sources: tuple[Text, ...] = ()
    tokens: int | None = None
    seed: int = 0
    #: The calibration that these settings are expected to reproduce, when they come from a plan.
    planned: CalibrationRecord | None = None
    #: Whether that plan is another release's, which may have made other tokens of the same text.
    planned_earlier: bool = False
    #: What weights the columns at quick effort, in place of the probe.
    imatrix: ImportanceMatrix | None = None
    saves_imatrix: bool = False
    has_baseline: bool = False
    #: Whether the job gathers the evidence for a publisher's card, as a ladder and `--baseline` do.
    is_thorough: bool = False

    @property
    def calibrated(self) -> bool:
        """Whether the job measures the model on text."""
        return self.effort != "quick"

    @classmethod
    def resolve(
        cls,
        plan: Plan | None,
        effort: Effort | None,
        calibration: Text | None,
        tokens: int | None,
        seed: int | None,
    ) -> "Settings":
        """Take each setting from the user, or else from the plan, or else from the defaults."""
        sources = _sources(calibration)
        if plan is None:
            return cls(effort or "standard", sources, tokens, seed or 0)
        asks_for_text = calibration is not None or tokens is not None
        if not effort:
            effort = "standard" if asks_for_text and plan.effort == "quick" else plan.effort
        if seed is None:
            seed = plan.seed
        record = plan.calibration
        if record is None:
            return cls(effort, sources, tokens, seed)
        is_same_text = not asks_for_text and (seed == plan.seed or not record.has_own_text)
        if record.kind == "list" and calibration is None and not is_same_text:
            raise BitwrightError(LIST_NEEDED)
        return cls(
            effort,
            sources or record.arguments,
            record.asked_tokens if tokens is None else tokens,
            seed,
            planned=record if is_same_text else None,
            planned_earlier=plan.software.get("bitwright") != version("bitwright"),
        )


def _sources(text: Text | None) -> tuple[Text, ...]:
    """Return the sources that the `calibration` argument names.

    A list names several sources if it holds a path, or only the names of files. Any other list is the text itself.
    """
    if text is None:
        return ()
    if not isinstance(text, list | tuple) or not text:
        return (text,)
    if not any(isinstance(item, os.PathLike) for item in text):
        return tuple(text) if all(map(_names_a_source, text)) else (text,)
    if not all(isinstance(item, str | os.PathLike) for item in text):
        raise BitwrightError("`calibration` holds both paths and records. Save the records as a file, and name that.")
    return tuple(text)


def _names_a_source(item: object) -> bool:
    # Unlike Path.exists, os.path.exists takes any string.
    return isinstance(item, str) and (item in (SELF, BUILT_IN) or os.path.exists(item))  # noqa: PTH110


class ModelInput(NamedTuple):
    """The model to quantize, as the user gave it."""

    model: Location | nn.Module
    adapter: Location | None
    #: The tokenizer of a loaded model.
    tokenizer: Any


class Machine(NamedTuple):
    """Where a job runs and within which limits, as the user gave them."""

    device: str | None
    max_memory: int | str | None
    max_disk: int | str | None
    precision: PrecisionName | None
    ray: str | None


@dataclass(frozen=True)
class Request:
    """The arguments of `quantize` or `plan`, checked as far as they can be without the model."""

    model: ModelInput
    machine: Machine
    #: A size to plan for, or a plan that exists.
    size: SizeRequest | Plan | AxPlan
    format: type[Format]
    options: Options
    settings: Settings
    labels: Labels
    #: The sizes of a ladder, of which `size` is the first. It is empty for one size.
    rungs: tuple[SizeRequest, ...] = ()
    #: Whether neither `--to` nor a plan named the format.
    has_default_format: bool = False
    #: Whether the job ends with a plan, and writes no model.
    plan_only: bool = False
    #: Whether that plan is to be written in AXQuant's schema.
    for_axquant: bool = False

    @classmethod
    def of(
        cls,
        model: ModelInput,
        machine: Machine,
        *,
        to: str | None,
        sizing: Mapping[str, Any],
        options: Mapping[str, Any],
        effort: Effort | None,
        calibration: Text | None,
        tokens: int | None,
        seed: int | None,
        plan: Plan | AxPlan | Location | None = None,
        name: str | None = None,
        base_model: str | None = None,
        split: int | str | None = None,
        output: Location | None = None,
        imatrix: Location | None = None,
        save_imatrix: bool = False,
        baseline: bool = False,
    ) -> "Request":
        """Check a command's arguments, and fill what the user left out from `plan` or from the defaults.

        Args:
            sizing: The fields of `SizeRequest`, of which `like` and `bpw` may hold several values.
            options: The fields of `Options`.
            output: The folder of a model, which must not be named like a file.
        """
        given = {"to": to, "effort": effort, "tokens": tokens, "seed": seed, "plan": plan, "output": output}
        given |= {"name": name, "base_model": base_model, "split": split, **sizing, **options, **machine._asdict()}
        given |= {"calibration": calibration is not None, "imatrix": imatrix, "save_imatrix": save_imatrix}
        given["baseline"] = baseline
        check_arguments(given)

        size: SizeRequest | Plan | AxPlan
        sizes: tuple[SizeRequest, ...] = ()
        if plan is None:
            sizes = _sizes(sizing)
            size = sizes[0]
        else:
            size = plan if isinstance(plan, Plan | AxPlan) else _read_plan(plan)
        stored_plan = size if isinstance(size, Plan) else None

        target = find_target(to or (stored_plan.format if stored_plan else DEFAULT_FORMAT))
        # The type that two memories may need is one of the low ones.
        low_bits = options["low_bits"] or sizing["host_memory"] is not None
        checked_options = _options({**options, "runtime": target.runtime, "low_bits": low_bits}, stored_plan)
        settings = Settings.resolve(stored_plan, "quick" if imatrix else effort, calibration, tokens, seed)
        # A plan may have set the effort or a rotation.
        refuse_all(with_imatrix({**given, **checked_options.model_dump(), "effort": settings.effort}))
        importance = read_importance(imatrix) if imatrix else None
        settings = replace(settings, imatrix=importance, saves_imatrix=save_imatrix, has_baseline=baseline)
        if checked_options.refit and settings.effort != "max":
            raise BitwrightError(REFIT_NEEDS_MAX)

        refuse_all(mismatched_options(target, given))  # A plan may have named the format only now.
        kind = format_named(target.format, checked_options)
        labels = Labels(name, base_model, split=as_bytes(split))
        rungs = sizes if len(sizes) > 1 else ()
        has_default_format = to is None and plan is None
        return cls(model, machine, size, kind, checked_options, settings, labels, rungs, has_default_format)

    @property
    def no_mtp(self) -> str | None:
        """The reason why multi-token-prediction blocks are left out, or None if they are kept."""
        if self.for_axquant:  # AXQuant keeps them in a file of their own, and counts them.
            return None
        return self.format.why_no_mtp(self.options)

    @property
    def reads_weights(self) -> bool:
        """Whether the job reads the weights. A plan at quick effort is made from the headers alone."""
        return self.settings.calibrated or not self.plan_only


def _sizes(sizing: Mapping[str, Any]) -> tuple[SizeRequest, ...]:
    """Return a size for each distinct value of `like` and of `bpw`, or else the one size that was asked for."""
    shared: dict[str, Any] = {**sizing, "like": None, "bpw": None}
    by_label = {}
    for key in ("like", "bpw"):
        values = sizing[key] if isinstance(sizing[key], list | tuple) else [sizing[key]]
        for value in values:
            if value is not None:
                size = SizeRequest(**shared | {key: value})
                by_label[size.label] = size
    return tuple(by_label.values()) or (SizeRequest(**shared),)


def _options(given: Mapping[str, Any], stored_plan: Plan | None) -> Options:
    """Validate the options that were given, and lay them over those of the plan."""
    refit = {given["refit"]} if isinstance(given["refit"], str) else set(given["refit"])
    metadata_from = given["metadata_from"] and os.fspath(given["metadata_from"])
    fields = {**given, "refit": sorted(refit), "metadata_from": metadata_from, "llama_cpp": None}
    options = validate(Options, fields, "The request")
    if stored_plan:
        options = stored_plan.options.model_copy(update=options.model_dump(exclude_defaults=True))
    # A dump leaves this field out, so it is set last.
    return options.model_copy(update={"llama_cpp": given["llama_cpp"] and os.fspath(given["llama_cpp"])})


def _read_plan(file: Location) -> Plan | AxPlan:
    """Read a plan of Bitwright's or of AXQuant's."""
    path = Path(file).expanduser()
    stored = parse_json_object(read_bytes(path), str(path))
    if not is_axquant(stored):
        return parse_record(Plan, stored, str(path))
    plan = validate(AxPlan, stored, str(path))
    problems = inspect_axquant(plan).problems
    if problems:
        raise BitwrightError(f"{path} breaks AXQuant's rules. {problems[0]} See `bitwright inspect` for the rest.")
    return plan
