"""An installed program that runs a format's files."""

import os
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from bitwright.formats.base import Format
    from bitwright.formats.options import Options
    from bitwright.model.weights.inventory import Inventory

#: How many tokens a runtime is tried on.
TOKENS = 32

_SECONDS = 120


class RejectedError(Exception):
    """The runtime works and knows the architecture, but fails on these files."""


class UntriedError(Exception):
    """The runtime gave no verdict: it lacks the architecture, or does not work here."""


@dataclass(frozen=True)
class Runtime:
    name: str
    #: What writes a twin for it.
    format: Callable[["Inventory", "Options"], "Format"]
    #: From a folder to some token ids, and the logits of the last of them but one.
    run: Callable[[Path], tuple[Tensor, Tensor]]
    #: Whether it predates the release that the format is written for, so that a fault may be its own.
    is_old: Callable[[], bool]
    #: Whether the model is refused unless this runtime, or another of its format's, passes the trial.
    must_pass: bool = False


def run_program(command: Sequence[object]) -> subprocess.CompletedProcess[str]:
    """llama.cpp takes options from the environment too, among them models to download."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_ARG_")}
    try:
        return subprocess.run(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment | {"HF_HUB_OFFLINE": "1"},
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise UntriedError(f"it took more than {_SECONDS} seconds") from error
    except OSError as error:
        raise UntriedError(f"{Path(str(command[0])).name} does not start ({error.strerror})") from error
