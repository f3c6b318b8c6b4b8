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
from bitwright.formats.options import Options
from bitwright.formats.registry import format_named
from bitwright.inspecting.axquant import inspect_axquant
from bitwright.pipeline.settings import Settings
from bitwright.textfiles import parse_json_object, read_bytes, validate


@dataclass(frozen=True)
class Request:
    #: A size to plan for, or a plan that exists.
    size: SizeRequest | Plan | AxPlan
    format: type[Format]
    options: Options
    settings: Settings

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Request":
        """From a command's arguments, which have the names of the fields that they fill."""
        sizing, plan = {field.name: arguments[field.name] for field in fields(SizeRequest)}, arguments.get("plan")
        if plan is not None and any(value not in (None, (), []) for value in sizing.values()):
            raise BitwrightError(
                "--plan already fixes every scheme. Drop the other size options and --set, or edit it."
            )
        size = SizeRequest(**sizing) if plan is None else plan if isinstance(plan, Plan | AxPlan) else _read_plan(plan)
        stored, donor = size if isinstance(size, Plan) else None, arguments["metadata_from"]
        given = {name: arguments[name] for name in Options.model_fields}
        options = Options(**given | {"metadata_from": donor and os.fspath(donor), "llama_cpp": None})
        if stored:
            options = stored.options.model_copy(update=options.model_dump(exclude_defaults=True))
        options = options.model_copy(update={"llama_cpp": given["llama_cpp"] and os.fspath(given["llama_cpp"])})
        settings = Settings.resolve(stored, *(arguments[name] for name in ("effort", "calibration", "tokens", "seed")))
        return cls(
            size, format_named(arguments["to"] or (stored.format if stored else "mlx"), options), options, settings
        )

    @property
    def no_mtp(self) -> str | None:
        return self.format.why_no_mtp(self.options)


def _read_plan(file: str) -> Plan | AxPlan:
    path = Path(file).expanduser()
    stored = parse_json_object(read_bytes(path), str(path))
    if not is_axquant(stored):
        return parse_record(Plan, stored, str(path))
    plan = validate(AxPlan, stored, str(path))
    if problems := inspect_axquant(plan).problems:
        raise BitwrightError(f"{path} breaks AXQuant's rules. {problems[0]} See `bitwright inspect` for the rest.")
    return plan
