"""How hard a job tries, and on what text."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, get_args

from bitwright.allocate.plan import CalibrationRecord, Effort, Plan
from bitwright.calibrate.windows import MIN_TOKENS
from bitwright.errors import BitwrightError
from bitwright.store.locate import Location

#: A file or a Hub data set; or strings, conversations or records.
Text = Location | Iterable[Any]

LIST_NEEDED = "The plan was measured on a list of texts, which is not here. Give it again as `calibration`."


@dataclass(frozen=True)
class Settings:
    effort: Effort = "standard"
    calibration: Text | None = None
    tokens: int | None = None
    seed: int = 0
    #: The calibration that these settings are expected to reproduce, when they come from a plan.
    planned: CalibrationRecord | None = None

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
        asks_for_text = calibration is not None or tokens is not None
        if plan is None:
            return cls(effort or "standard", calibration, tokens, seed or 0)
        effort = effort or ("standard" if asks_for_text and plan.effort == "quick" else plan.effort)
        seed = plan.seed if seed is None else seed
        record = plan.calibration
        if record is None:
            return cls(effort, calibration, tokens, seed)
        unchanged = not asks_for_text and (seed == plan.seed or record.kind != "self-written")
        if record.kind == "list" and calibration is None and not unchanged:
            raise BitwrightError(LIST_NEEDED)
        text = record.name if calibration is None else calibration
        return cls(effort, text, record.asked_tokens if tokens is None else tokens, seed, record if unchanged else None)
