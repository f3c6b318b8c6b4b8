"""What the user asked for, checked before any model is opened."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from bitwright.allocate.plan import Plan, parse_record
from bitwright.allocate.request import SizeRequest
from bitwright.errors import BitwrightError
from bitwright.formats.axquant.schema import AxPlan, is_axquant
from bitwright.formats.format import Format
from bitwright.formats.labels import Labels
from bitwright.formats.options import Options
from bitwright.formats.registry import format_named
from bitwright.inspecting.axquant import inspect_axquant
from bitwright.pipeline.settings import Settings
from bitwright.sizes import as_bytes
from bitwright.textfiles import parse_json_object, read_bytes, validate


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
