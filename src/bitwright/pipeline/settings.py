"""How hard a job tries, and on what text."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, get_args

from bitwright.allocate.plan import SELF, CalibrationRecord, Effort, Plan
from bitwright.calibrate.library import BUILT_IN
from bitwright.calibrate.windows import MIN_TOKENS
from bitwright.errors import BitwrightError
from bitwright.store.locate import Location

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
