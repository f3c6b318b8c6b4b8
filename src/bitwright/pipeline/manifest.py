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
from bitwright.formats.gguf.container import IMATRIX_FILE
from bitwright.model.weights.weight import Weight
from bitwright.pipeline.source import Source

MANIFEST_VERSION = 1
WEIGHT_SUFFIXES = (".gguf", ".safetensors", ".weights")
MANIFEST_FILE = "bitwright_manifest.json"

Action = Literal["quantized", "repacked", "copied", "rescaled", "rotated", "refitted", "merged", "left_out"]


class Fallback(Record):
    """Why a matrix, or one expert of it, was not rounded in the usual way."""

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
    """One tensor of the source, with what was done to it and why."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    action: Action
    reason: str
    bytes: int
    parts: tuple[Part, ...]


class Validated(Record):
    """What validation chose for one kind of matrix."""

    kind: str
    #: The strengths of shrinkage, of which 1 is what the token counts suggest. Null says that G is not used.
    input_strength: float
    output_strength: float | None
    #: The held-out loss as a share of that at the usual strengths.
    share_of_usual: float
    #: The held-out loss as a multiple of the predicted one, at the median of the validated layers.
    unseen_factor: float


class ImatrixRecord(Record):
    """The file of `--imatrix`."""

    name: str
    sha256: str


class Manifest(Record):
    """The content of an output's `bitwright_manifest.json`."""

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
    imatrix: ImatrixRecord | None = Field(default=None, exclude_if=lambda value: value is None)
    seed: int
    #: The dtype in which the measuring passes ran.
    precision: str = "float32"
    software: dict[str, str]
    bytes: int
    bpw: float
    #: The written files beside the source, on text that calibration never saw. It is null if they could not be run.
    comparison: Comparison | None
    #: It is empty if the calibration had too few tokens to validate.
    validation: tuple[Validated, ...] = ()
    side_files: tuple[str, ...]
    #: The bytes of each file that was checked, by its path in the output. `publish` uploads these and the documents.
    written: dict[str, int] = Field(default_factory=dict)
    tensors: tuple[SourceTensor, ...]
    #: For each runtime that must not load the output, or not as it is: why.
    cautions: dict[str, str] = Field(default_factory=dict)
    #: For each runtime that loads the output: the least version that is known to.
    requirements: dict[str, str] = Field(default_factory=dict)
    #: The arguments that the runtime's command needs for this model.
    run_flags: tuple[str, ...] = ()

    @property
    def weights(self) -> dict[str, int]:
        """The written files that hold weights, each with its bytes."""
        beside = {name: nbytes for name, nbytes in self.written.items() if "/" not in name and name != IMATRIX_FILE}
        return {name: nbytes for name, nbytes in beside.items() if name.endswith(WEIGHT_SUFFIXES)}


def load_manifest(path: str | os.PathLike[str]) -> Manifest:
    """Read a manifest file, or that of an output folder."""
    return load_record(Manifest, Path(path, MANIFEST_FILE) if Path(path).is_dir() else Path(path))


def account(
    source: Source, plan: Plan, outcomes: Mapping[str, Sequence[Outcome]], set_aside: Mapping[str, str]
) -> tuple[SourceTensor, ...]:
    """Return an entry for every tensor of the source. A stored scale or the like counts with the tensor it serves.

    Args:
        outcomes: What became of each planned weight, with one outcome for each expert.
        set_aside: The tensors that went to a file apart from the model, each with the reason.
    """
    entries = source.artifact.entries
    stored = source.artifact.weight_files.tensors
    unplanned = {**source.inventory.left_out, **set_aside}
    reasons = {origin: reason for name, reason in unplanned.items() for origin in entries[name].origins}
    copied = {origin for name in set_aside for origin in entries[name].origins}
    parts: dict[str, list[Part]] = {name: [] for name in stored}
    merged: set[str] = set()
    for planned in plan.tensors:
        weight = source.inventory.weights[planned.name]
        per_source = len(outcomes[planned.name]) // len(weight.sources)
        for index, name in enumerate(weight.sources):
            if not entries[name].origins:  # A GGUF lacks the tensors that nothing uses.
                continue
            main, *others = entries[name].origins
            first = index * per_source
            parts[main].append(_part(weight, outcomes[planned.name][first : first + per_source], first))
            reasons.setdefault(main, planned.reason)
            reasons |= dict.fromkeys(others, f"read as part of {main}")
            merged.update(others)
    written = {name for of_weight in outcomes.values() for outcome in of_weight for name in outcome.stored_as}
    for name in stored.keys() - reasons.keys():
        reasons[name] = "a tensor of llama.cpp's own, such as a rotary table or a drafting block"
        copied |= {name} & written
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


def _action(parts: list[Part], is_merged: bool, is_rotated: bool) -> Action:
    if not parts:
        return "merged" if is_merged else "left_out"
    if any(part.scheme != str(FLOAT) for part in parts):
        return "quantized" if any(part.tokens for part in parts) else "repacked"
    if parts[0].refitted:
        return "refitted"
    if is_rotated:
        return "rotated"
    return "rescaled" if parts[0].smoothed else "copied"


def _part(weight: Weight, outcomes: Sequence[Outcome], first_expert: int) -> Part:
    """Sum up the outcomes of the matrices that come from one source tensor."""
    squared_error = sum(outcome.squared_error for outcome in outcomes)
    squared_norm = sum(outcome.squared_norm for outcome in outcomes)
    losses = [outcome.loss for outcome in outcomes if outcome.loss is not None]
    schemes = [outcome.scheme for outcome in outcomes]
    was_rounded = any(outcome.tokens is not None for outcome in outcomes)
    return Part(
        planned=weight.name,
        scheme=",".join(schemes) if len(set(schemes)) > 1 else schemes[0],
        stored_as=tuple(dict.fromkeys(name for outcome in outcomes for name in outcome.stored_as)),
        bytes=sum(outcome.nbytes for outcome in outcomes),
        tokens=tuple(outcome.tokens or 0 for outcome in outcomes) if was_rounded else (),
        error=float(f"{math.sqrt(squared_error / squared_norm):.4g}") if squared_norm else 0.0,
        predicted_loss=float(f"{sum(losses):.4g}") if len(losses) == len(outcomes) else None,
        smoothed=outcomes[0].smoothed,
        refitted=outcomes[0].refitted,
        fallbacks=tuple(
            Fallback(expert=expert if weight.stacked else None, reason=outcome.fallback)
            for expert, outcome in enumerate(outcomes, first_expert)
            if outcome.fallback
        ),
    )
