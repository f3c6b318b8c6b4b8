"""The plan: which scheme each tensor gets, and on what evidence. See docs/files.md."""

import os
import zlib
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from bitwright.allocate.axquant.schema import KvCache
from bitwright.errors import BitwrightError
from bitwright.formats.options import Options
from bitwright.model.graph.roles import Role
from bitwright.textfiles import parse_json_object, read_bytes, validate

PLAN_VERSION = 1
PLAN_FILE = "bitwright_plan.json"

Effort = Literal["quick", "standard", "max"]
Evidence = Literal["measured", "priors", "imported"]
TextKind = Literal["self-written", "built-in", "file", "dataset", "list", "mixed"]

#: What `--calibration` calls the model's own text.
SELF = "self"


class Record(BaseModel):
    """A part of a stored file. A misspelled key is an error rather than a silent no-op."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


Stored = TypeVar("Stored", bound=Record)


class SourceRecord(Record):
    """The model that a plan was made for, with enough to tell whether another is the same."""

    name: str
    revision: str | None
    model_type: str
    parameters: PositiveInt
    #: The hash of config.json and of each weight file. It is null for one neither read nor hashed by its server.
    sha256: dict[str, str | None]
    #: The LoRA adapter that was merged into it.
    adapter: str | None = None


class CalibrationRecord(Record):
    """The calibration text that a plan was measured on."""

    kind: TextKind
    #: The file, folder or data set, as it was named.
    name: str | None
    #: What `--tokens` asked for, if it was given.
    asked_tokens: PositiveInt | None
    tokens: PositiveInt
    length: PositiveInt
    #: The hash of the token ids.
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    #: What a mixed text is made of.
    sources: tuple["CalibrationRecord", ...] = ()

    @property
    def parts(self) -> tuple["CalibrationRecord", ...]:
        """The sources of a mixed text, or else this text alone."""
        return self.sources or (self,)

    @property
    def has_own_text(self) -> bool:
        """Whether the model itself wrote any of the text."""
        return any(part.kind == "self-written" for part in self.parts)

    @property
    def arguments(self) -> tuple[str, ...]:
        """The values of `--calibration` that give this text."""
        if self.sources:
            return tuple(part.name or SELF for part in self.sources)
        return (self.name,) if self.name else ()


class PlannedTensor(Record):
    """The plan's entry for one weight. A person may edit its `scheme`."""

    name: str
    role: Role
    layer: int | None
    shape: tuple[int, ...]
    #: One scheme, or one per expert with commas between.
    scheme: str
    bytes: NonNegativeInt
    #: KL per token that this tensor's rounding is expected to add. Null once its scheme was edited.
    predicted_loss: float | None
    reason: str
    #: A checksum of the scheme and loss as they were planned, which shows an edit. Plans of release 0.3.0 have none.
    checksum: str | None = Field(default=None, exclude_if=lambda value: value is None)

    def signed(self) -> "PlannedTensor":
        """Return the entry with the checksum of its present scheme and loss."""
        checksum = zlib.crc32(f"{self.scheme} {self.predicted_loss}".encode())
        return self.model_copy(update={"checksum": f"{checksum:08x}"})

    @property
    def edited(self) -> bool:
        """Whether the scheme or loss was changed after the entry was signed."""
        return self.checksum not in (None, self.signed().checksum)


class MemoryPlan(Record):
    """What `--fit` was asked to hold: the weights, the cache of one sequence of `context` tokens, and buffers."""

    fit_bytes: NonNegativeInt
    context: PositiveInt
    cache_bytes: NonNegativeInt
    buffer_bytes: NonNegativeInt = 0
    runtime: str | None = None
    #: What starts the runtime so, in the output folder. It is made anew when a plan is carried out.
    command: str | None = None


class KlSearch(Record):
    """What `--max-kl` asked for, and the KL of the plan on the windows that it was chosen on."""

    max_kl: float
    kl: float
    text: str
    windows: PositiveInt
    length: PositiveInt
    #: Whether a smaller size was chosen first, and then missed the limit on the windows of the closing comparison.
    enlarged: bool = Field(default=False, exclude_if=lambda value: not value)


class Estimate(Record):
    """What a run at standard effort would need, from the headers and this device's matmul rate."""

    tokens: PositiveInt
    source_bytes: NonNegativeInt
    #: For the work folder and the output.
    disk_bytes: NonNegativeInt
    memory_bytes: NonNegativeInt
    operations: NonNegativeInt
    device: str
    seconds: NonNegativeInt


class Plan(Record):
    """The contents of bitwright_plan.json: each tensor's scheme, and all that is needed to carry the plan out."""

    kind: Literal["bitwright.plan"] = "bitwright.plan"
    version: int = PLAN_VERSION
    format: str
    options: Options = Options()
    effort: Effort
    #: Whether the predicted losses were measured on this model or are priors by role, or another tool made the plan.
    evidence: Evidence
    source: SourceRecord
    calibration: CalibrationRecord | None
    seed: NonNegativeInt
    software: dict[str, str]
    budget_bytes: int | None
    bytes: NonNegativeInt
    bpw: float
    predicted_loss: float | None
    #: The bytes and predicted loss of the best plans of other sizes, smallest first.
    curve: tuple[tuple[NonNegativeInt, float], ...] = ()
    memory: MemoryPlan | None = None
    kv_cache: KvCache | None = None
    kl_search: KlSearch | None = None
    estimate: Estimate | None = None
    tensors: tuple[PlannedTensor, ...]
    #: Source tensors that the output will not hold, each with the reason.
    left_out: dict[str, str]


def load_plan(path: str | os.PathLike[str]) -> Plan:
    """Read a plan file."""
    return load_record(Plan, Path(path))


def load_record(kind: type[Stored], path: Path) -> Stored:
    """Read a stored file of this kind, and refuse one that is malformed."""
    return parse_record(kind, parse_json_object(read_bytes(path), str(path)), str(path))


def parse_record(kind: type[Stored], stored: dict[str, Any], file: str) -> Stored:
    """Validate a stored object, whose `kind` and `version` must be those that this release writes."""
    name = kind.model_fields["kind"].default
    version = kind.model_fields["version"].default
    if stored.get("kind") != name:
        raise BitwrightError(f'{file} is not a Bitwright {kind.__name__.lower()}: it lacks "kind": "{name}". Check it.')
    found = stored.get("version")
    if isinstance(found, int) and found > version:
        raise BitwrightError(f"{file} has format version {found}, and this release reads {version}. Upgrade Bitwright.")
    if found != version:
        raise BitwrightError(f'{file} has the format version {found!r}. Restore "version": {version}.')
    return validate(kind, stored, file)
