"""The settings of a PEFT adapter that decide what it changes, checked before any is used."""

import math
import re
from typing import Annotated, Any

import regex
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from bitwright.errors import BitwrightError

Alpha = Annotated[float, Field(allow_inf_nan=False, ge=-1e15, le=1e15)]
Rank = Annotated[int, Field(gt=0)]

_MATCH_SECONDS = 1.0  # for one pattern and one name, which takes microseconds unless the pattern backtracks
_MOST_REPEATS = 100_000  # `regex` unrolls counted repeats as it compiles them
_PLAIN_NAME = re.compile(r"[\w.]+", re.ASCII)


class PeftConfig(BaseModel):
    """The fields of adapter_config.json that merging reads, with PEFT's defaults."""

    model_config = ConfigDict(strict=True)

    r: Rank | None = None
    lora_alpha: Alpha = 8
    use_rslora: bool | None = None
    use_dora: bool | None = None
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, Alpha] | None = None
    target_modules: list[str] | str | None = None
    target_parameters: list[str] | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    modules_to_save: list[str] | None = None

    _compiled: dict[str, Any] = PrivateAttr(default_factory=dict)

    def scale(self, names: list[str], rank: int) -> float:
        """The multiple of B A that is added to a module, which patterns may know by any of `names`."""
        alpha = self._first_match("alpha_pattern", self.alpha_pattern, names)
        return (self.lora_alpha if alpha is None else alpha) / (rank**0.5 if self.use_rslora else rank)

    def rank(self, names: list[str]) -> float | None:
        """The rank that the config states for a module, if it states one."""
        return self._first_match("rank_pattern", self.rank_pattern, names) or self.r

    def targets(self, module: str, layer: int) -> bool:
        """Whether PEFT would give factors to this module of a block."""
        kept_whole = any(f".{name}." in f".{module}." for name in self.modules_to_save or ())
        if kept_whole or self._names("exclude_modules", self.exclude_modules, module):
            return False
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        return self._names("target_modules", self.target_modules, module) and (not layers or layer in layers)

    def _names(self, key: str, modules: list[str] | str | None, module: str) -> bool:
        """A list gives the ends of names, and a string is a pattern for the whole name."""
        if isinstance(modules, str):
            return self._matches(key, modules, rf"(?:{modules})", module)
        return any(module == name or module.endswith(f".{name}") for name in modules or ())

    def _first_match(self, key: str, patterns: dict[str, Any] | None, names: list[str]) -> float | None:
        for pattern, value in (patterns or {}).items():
            # A config may list thousands of modules by name, and few of those share a module's last part.
            last_part = pattern.rpartition(".")[2] if _PLAIN_NAME.fullmatch(pattern) else ""
            for name in names:
                if name.endswith(last_part) and self._matches(key, pattern, rf"(.*\.)?({pattern})", name):
                    return float(value)
        return None

    def _matches(self, key: str, stated: str, pattern: str, name: str) -> bool:
        def refusal(fault: str) -> BitwrightError:
            return BitwrightError(
                f"In the adapter's adapter_config.json, {key} has {stated[:100]!r}, which {fault}. "
                "Write a module's name, or a plain regular expression such as '.*q_proj'."
            )

        try:
            if pattern not in self._compiled:
                counts = re.findall(r"\{(\d+)", pattern)
                if math.prod(max(int(count[:9]), 1) for count in counts) > _MOST_REPEATS:
                    raise refusal("repeats more often than any name is long")
                self._compiled[pattern] = regex.compile(pattern)
            return self._compiled[pattern].fullmatch(name, timeout=_MATCH_SECONDS) is not None
        except (regex.error, RecursionError, OverflowError) as error:
            raise refusal(f"is not a regular expression ({error})") from error
        except TimeoutError as error:
            raise refusal("takes too long to match") from error
