"""What the user asked for, checked before any model is opened."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from importlib.metadata import version
from pathlib import Path
from typing import Any, get_args

from bitwright.allocate.plan import SELF, CalibrationRecord, Effort, Plan, parse_record
from bitwright.allocate.request import SizeRequest
from bitwright.calibrate.library import BUILT_IN
from bitwright.calibrate.windows import MIN_TOKENS
from bitwright.errors import BitwrightError
from bitwright.formats.axquant.schema import AxPlan, is_axquant
from bitwright.formats.base import Format
from bitwright.formats.labels import Labels
from bitwright.formats.options import Options
from bitwright.formats.registry import format_named
from bitwright.inspecting.axquant import inspect_axquant
from bitwright.sizes import as_bytes
from bitwright.store.locate import Location
from bitwright.textfiles import parse_json_object, read_bytes, validate

#: A file, a folder, a Hub data set, `self` or `built-in`; a list of such sources; or strings, conversations or records.
Text = Location | Iterable[Any]

LIST_NEEDED = "The plan was measured on a list of texts, which is not here. Give it again as `calibration`."


@dataclass(frozen=True)
class Settings:
    effort: Effort = "standard"
    #: The sources of text, to be mixed evenly. With none, the default.
    sources: tuple[Text, ...] = ()
    tokens: int | None = None
    seed: int = 0
    #: The calibration that these settings are expected to reproduce, when they come from a plan.
    planned: CalibrationRecord | None = None
    #: Whether that plan is another release's, which may have made other tokens of the same text.
    planned_earlier: bool = False

    def __post_init__(self) -> None:
        if self.effort not in get_args(Effort):
            raise BitwrightError(f"{self.effort!r} is not an effort. Use one of: {', '.join(get_args(Effort))}.")
        if not 0 <= self.seed < 2**63:
            raise BitwrightError(f"--seed {self.seed} is out of range. Use a whole number from 0 to 2^63 − 1.")
        if self.tokens is not None and self.tokens < MIN_TOKENS:
            raise BitwrightError(f"--tokens {self.tokens} is too few. Ask for at least {MIN_TOKENS}; 32768 is usual.")

    @property
    def calibrated(self) -> bool:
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
        """What the user gave; for the rest, what the plan was made with, or else the defaults."""
        asks_for_text, sources = calibration is not None or tokens is not None, _sources(calibration)
        if plan is None:
            return cls(effort or "standard", sources, tokens, seed or 0)
        effort = effort or ("standard" if asks_for_text and plan.effort == "quick" else plan.effort)
        seed = plan.seed if seed is None else seed
        record = plan.calibration
        if record is None:
            return cls(effort, sources, tokens, seed)
        unchanged = not asks_for_text and (seed == plan.seed or not record.has_own_text)
        if record.kind == "list" and calibration is None and not unchanged:
            raise BitwrightError(LIST_NEEDED)
        tokens = record.asked_tokens if tokens is None else tokens
        earlier = plan.software.get("bitwright") != version("bitwright")
        return cls(effort, sources or record.arguments, tokens, seed, record if unchanged else None, earlier)


def _sources(text: Text | None) -> tuple[Text, ...]:
    """A list names sources if it holds a path, or only the names of files. Any other list is the text itself."""
    if not isinstance(text, list | tuple) or not text:
        return () if text is None else (text,)
    if not any(isinstance(item, os.PathLike) for item in text):
        exists = os.path.exists  # unlike Path.exists, it takes any string
        return (
            tuple(text)
            if all(isinstance(item, str) and (item in (SELF, BUILT_IN) or exists(item)) for item in text)
            else (text,)
        )
    if not all(isinstance(item, str | os.PathLike) for item in text):
        raise BitwrightError("`calibration` holds both paths and records. Save the records as a file, and name that.")
    return tuple(text)


@dataclass(frozen=True)
class Request:
    #: A size to plan for, or a plan that exists.
    size: SizeRequest | Plan | AxPlan
    format: type[Format]
    options: Options
    settings: Settings
    labels: Labels
    #: The sizes of a ladder, of which `size` is the first. Empty for one size.
    rungs: tuple[SizeRequest, ...] = ()

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Request":
        """From a command's arguments, which have the names of the fields that they fill."""
        sizing, plan = {field.name: arguments[field.name] for field in fields(SizeRequest)}, arguments.get("plan")
        if plan is not None and any(value not in (None, (), []) and value is not False for value in sizing.values()):
            raise BitwrightError(
                "--plan already fixes every scheme. Drop the other size options and --set, or edit it."
            )
        sizes = _sizes(sizing) if plan is None else ()
        size = sizes[0] if plan is None else plan if isinstance(plan, Plan | AxPlan) else _read_plan(plan)
        stored, donor = size if isinstance(size, Plan) else None, arguments["metadata_from"]
        given = {name: arguments[name] for name in Options.model_fields}
        given["refit"] = sorted({given["refit"]} if isinstance(given["refit"], str) else {*given["refit"]})
        options = validate(
            Options, given | {"metadata_from": donor and os.fspath(donor), "llama_cpp": None}, "The request"
        )
        if stored:
            options = stored.options.model_copy(update=options.model_dump(exclude_defaults=True))
        options = options.model_copy(update={"llama_cpp": given["llama_cpp"] and os.fspath(given["llama_cpp"])})
        settings = Settings.resolve(stored, *(arguments[name] for name in ("effort", "calibration", "tokens", "seed")))
        if options.refit and settings.effort != "max":
            raise BitwrightError("--refit is a part of distillation, which only max effort has. Add --effort max.")
        kind = format_named(arguments["to"] or (stored.format if stored else "mlx"), options)
        labels = Labels(arguments.get("name"), arguments.get("base_model"), as_bytes(arguments.get("split")))
        if labels.split is not None and kind.name != "gguf":
            raise BitwrightError(f"--split divides a GGUF file, and {kind.name} has shards of its own. Drop it.")
        if sizing["ignore_speed"] and kind.name != "gguf":
            raise BitwrightError(f"--ignore-speed is for GGUF, and {kind.name} is chosen by loss alone. Drop it.")
        return cls(size, kind, options, settings, labels, sizes if len(sizes) > 1 else ())

    @property
    def no_mtp(self) -> str | None:
        return self.format.why_no_mtp(self.options)


def _sizes(sizing: Mapping[str, Any]) -> tuple[SizeRequest, ...]:
    """One for each `like` and each `bpw`."""
    rest: dict[str, Any] = {**sizing, "like": None, "bpw": None}
    asked = [
        SizeRequest(**rest | {key: value})
        for key in ("like", "bpw")
        for value in (sizing[key] if isinstance(sizing[key], list | tuple) else [sizing[key]])
        if value is not None
    ]
    return tuple({size.label: size for size in asked}.values()) or (SizeRequest(**rest),)


def _read_plan(file: str) -> Plan | AxPlan:
    path = Path(file).expanduser()
    stored = parse_json_object(read_bytes(path), str(path))
    if not is_axquant(stored):
        return parse_record(Plan, stored, str(path))
    plan = validate(AxPlan, stored, str(path))
    if problems := inspect_axquant(plan).problems:
        raise BitwrightError(f"{path} breaks AXQuant's rules. {problems[0]} See `bitwright inspect` for the rest.")
    return plan
