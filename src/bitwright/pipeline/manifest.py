"""The manifest: what became of each source tensor. See docs/files.md."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from bitwright.allocate.plan import CalibrationRecord, Effort, Plan, Record, SourceRecord, load_record
from bitwright.evaluate.results import Comparison
from bitwright.families.weight import Weight
from bitwright.formats.scheme import FLOAT
from bitwright.pipeline.source import Source

MANIFEST_VERSION = 1
MANIFEST_FILE = "bitwright_manifest.json"


class Fallback(Record):
    expert: int | None
    reason: str


class Part(Record):
    """A source tensor's share of one planned tensor. Fused gate and up have two parts; most tensors have one."""

    planned: str
    scheme: str
    stored_as: tuple[str, ...]
    bytes: int
    #: The calibration tokens that each matrix saw: one count per expert. Empty for a tensor that was not rounded.
    tokens: tuple[int, ...]
    #: ‖W − Ŵ‖ / ‖W‖. Error feedback raises this while it lowers the loss.
    error: float
    #: The KL per token that the Hessians predict for the values written. Null without calibration.
    predicted_loss: float | None
    fallbacks: tuple[Fallback, ...]


class SourceTensor(Record):
    name: str
    dtype: str
    shape: tuple[int, ...]
    action: Literal["quantized", "copied", "left_out"]
    reason: str
    bytes: int
    parts: tuple[Part, ...]


class Manifest(Record):
    kind: Literal["bitwright.manifest"] = "bitwright.manifest"
    version: int = MANIFEST_VERSION
    format: str
    source: SourceRecord
    #: The effort, calibration and seed of the rounding, which need not be those of the plan.
    effort: Effort
    calibration: CalibrationRecord | None
    seed: int
    software: dict[str, str]
    bytes: int
    bpw: float
    #: Of the written files, on text that calibration never saw. Null where it could not be run.
    comparison: Comparison | None
    side_files: tuple[str, ...]
    tensors: tuple[SourceTensor, ...]


def load_manifest(path: str | os.PathLike[str]) -> Manifest:
    """Read a manifest file, or that of an output folder."""
    return load_record(Manifest, Path(path, MANIFEST_FILE) if Path(path).is_dir() else Path(path))


@dataclass(frozen=True)
class Outcome:
    """How one matrix was rounded."""

    tokens: int
    squared_error: float
    squared_norm: float
    loss: float | None
    fallback: str | None


@dataclass(frozen=True)
class Written:
    """One weight in the output. There is an outcome per matrix, unless it stayed in float."""

    stored_as: tuple[str, ...]
    nbytes: int
    outcomes: tuple[Outcome, ...] = ()


def account(source: Source, plan: Plan, written: dict[str, Written]) -> tuple[SourceTensor, ...]:
    """An entry for every tensor of the source."""
    parts: dict[str, list[Part]] = {name: [] for name in source.checkpoint.tensors}
    reasons = dict(source.inventory.left_out)
    for entry in plan.tensors:
        weight = source.inventory.weights[entry.name]
        for index, name in enumerate(weight.sources):
            parts[name].append(_part(weight, entry.scheme, written[weight.name], index))
            reasons.setdefault(name, entry.reason)
    return tuple(
        SourceTensor(
            name=name,
            dtype=info.dtype,
            shape=info.shape,
            action=_action(parts[name]),
            reason=reasons[name],
            bytes=sum(part.bytes for part in parts[name]),
            parts=tuple(parts[name]),
        )
        for name, info in source.checkpoint.tensors.items()
    )


def _action(parts: list[Part]) -> Literal["quantized", "copied", "left_out"]:
    if not parts:
        return "left_out"
    return "copied" if all(part.scheme == str(FLOAT) for part in parts) else "quantized"


def _part(weight: Weight, scheme: str, written: Written, index: int) -> Part:
    """The share of the weight's `index`th source tensor."""
    count = len(written.outcomes) // len(weight.sources)
    outcomes = written.outcomes[index * count : (index + 1) * count]
    error, norm = sum(o.squared_error for o in outcomes), sum(o.squared_norm for o in outcomes)
    losses = [outcome.loss for outcome in outcomes if outcome.loss is not None]
    return Part(
        planned=weight.name,
        scheme=scheme,
        stored_as=written.stored_as,
        bytes=written.nbytes // len(weight.sources),
        tokens=tuple(outcome.tokens for outcome in outcomes),
        error=float(f"{math.sqrt(error / norm):.4g}") if norm else 0.0,
        predicted_loss=float(f"{sum(losses):.4g}") if len(losses) == len(outcomes) else None,
        fallbacks=tuple(
            Fallback(expert=expert if weight.stacked else None, reason=outcome.fallback)
            for expert, outcome in enumerate(outcomes, index * count)
            if outcome.fallback
        ),
    )
