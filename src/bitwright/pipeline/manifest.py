"""The manifest: what became of each source tensor. See docs/files.md."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field

from bitwright.allocate.plan import CalibrationRecord, Effort, Plan, Record, SourceRecord, load_record
from bitwright.codecs.scheme import FLOAT
from bitwright.evaluate.results import Comparison
from bitwright.formats.base import Outcome
from bitwright.model.weights.weight import Weight
from bitwright.pipeline.source import Source

MANIFEST_VERSION = 1
MANIFEST_FILE = "bitwright_manifest.json"

Action = Literal["quantized", "repacked", "copied", "rescaled", "rotated", "refitted", "merged", "left_out"]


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
    #: Whether channel scales were folded into it, so that it matches the source only together with its neighbours.
    smoothed: bool = False
    #: Whether it is a float that `--refit` has changed.
    refitted: bool = False


class SourceTensor(Record):
    name: str
    dtype: str
    shape: tuple[int, ...]
    action: Action
    reason: str
    bytes: int
    parts: tuple[Part, ...]


class Manifest(Record):
    kind: Literal["bitwright.manifest"] = "bitwright.manifest"
    version: int = MANIFEST_VERSION
    #: Whether the written files passed the closing checks, and a sentence for each that they did not.
    passed: bool = True
    failures: tuple[str, ...] = ()
    format: str
    source: SourceRecord
    #: The effort, calibration and seed of the rounding, which need not be those of the plan.
    effort: Effort
    calibration: CalibrationRecord | None
    seed: int
    #: Of the passes.
    precision: str = "float32"
    software: dict[str, str]
    bytes: int
    bpw: float
    #: Of the written files, on text that calibration never saw. Null where it could not be run.
    comparison: Comparison | None
    side_files: tuple[str, ...]
    tensors: tuple[SourceTensor, ...]
    #: For each runtime that must not load the output, or not as it is: why.
    cautions: dict[str, str] = Field(default_factory=dict)
    #: For each runtime that loads the output: the least version that is known to.
    requirements: dict[str, str] = Field(default_factory=dict)
    #: The arguments that the runtime's command needs for this model.
    run_flags: tuple[str, ...] = ()


def load_manifest(path: str | os.PathLike[str]) -> Manifest:
    """Read a manifest file, or that of an output folder."""
    return load_record(Manifest, Path(path, MANIFEST_FILE) if Path(path).is_dir() else Path(path))


def account(
    source: Source, plan: Plan, outcomes: Mapping[str, Sequence[Outcome]], set_aside: Mapping[str, str]
) -> tuple[SourceTensor, ...]:
    """An entry for every tensor of the source. Scales and the like are accounted for with the tensor they belong to."""
    entries, stored = source.artifact.entries, source.checkpoint.tensors
    parts: dict[str, list[Part]] = {name: [] for name in stored}
    unplanned = {**source.inventory.left_out, **set_aside}
    reasons = {origin: reason for name, reason in unplanned.items() for origin in entries[name].origins}
    copied = {origin for name in set_aside for origin in entries[name].origins}
    merged: set[str] = set()
    for entry in plan.tensors:
        weight = source.inventory.weights[entry.name]
        count = len(outcomes[entry.name]) // len(weight.sources)
        for index, name in enumerate(weight.sources):
            main, *others = entries[name].origins
            parts[main].append(_part(weight, outcomes[entry.name][index * count : (index + 1) * count], index * count))
            reasons |= {main: reasons.get(main, entry.reason)} | dict.fromkeys(others, f"read as part of {main}")
            merged.update(others)
    return tuple(
        SourceTensor(
            name=name,
            dtype=info.dtype,
            shape=info.shape,
            action="copied" if name in copied else _action(parts[name], name in merged, name in source.rotated_tensors),
            reason=reasons[name],
            bytes=sum(part.bytes for part in parts[name]),
            parts=tuple(parts[name]),
        )
        for name, info in stored.items()
    )


def _action(parts: list[Part], merged: bool, turned: bool) -> Action:
    if not parts:
        return "merged" if merged else "left_out"
    if all(part.scheme == str(FLOAT) for part in parts):
        if parts[0].refitted:
            return "refitted"
        return "rotated" if turned else "rescaled" if parts[0].smoothed else "copied"
    return "quantized" if any(part.tokens for part in parts) else "repacked"


def _part(weight: Weight, outcomes: Sequence[Outcome], first: int) -> Part:
    error, norm = sum(o.squared_error for o in outcomes), sum(o.squared_norm for o in outcomes)
    losses, schemes = [o.loss for o in outcomes if o.loss is not None], [o.scheme for o in outcomes]
    return Part(
        planned=weight.name,
        scheme=",".join(schemes) if len(set(schemes)) > 1 else schemes[0],
        stored_as=tuple(dict.fromkeys(name for outcome in outcomes for name in outcome.stored_as)),
        bytes=sum(outcome.nbytes for outcome in outcomes),
        tokens=tuple(o.tokens or 0 for o in outcomes) if any(o.tokens is not None for o in outcomes) else (),
        error=float(f"{math.sqrt(error / norm):.4g}") if norm else 0.0,
        predicted_loss=float(f"{sum(losses):.4g}") if len(losses) == len(outcomes) else None,
        smoothed=outcomes[0].smoothed,
        refitted=outcomes[0].refitted,
        fallbacks=tuple(
            Fallback(expert=expert if weight.stacked else None, reason=outcome.fallback)
            for expert, outcome in enumerate(outcomes, first)
            if outcome.fallback
        ),
    )
