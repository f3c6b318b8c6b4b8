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

_TIMEOUT_SECONDS = 120


class RejectedError(Exception):
    """The runtime works and knows the architecture, but fails on these files."""


class UntriedError(Exception):
    """The runtime gave no verdict: it lacks the architecture, or does not work here."""


@dataclass(frozen=True)
class Runtime:
    """An installed runtime, in which a tiny random model of the user's architecture can be tried."""

    name: str
    #: Makes the format that writes the tiny model for it.
    format: Callable[["Inventory", "Options"], "Format"]
    #: Runs the model in a folder. It returns some token ids, and logits that end at the last of them but one.
    run: Callable[[Path], tuple[Tensor, Tensor]]
    #: Whether it predates the release that the format is written for, so that a fault may be its own.
    is_old: Callable[[], bool]
    #: Whether the model is refused unless this runtime, or another of its format's, passes the trial.
    must_pass: bool = False


def run_program(command: Sequence[object]) -> subprocess.CompletedProcess[str]:
    """Run a runtime's program offline and capture its output. Raise `UntriedError` if it hangs or does not start."""
    # llama.cpp takes options from the environment too, among them models to download.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_ARG_")}
    try:
        return subprocess.run(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment | {"HF_HUB_OFFLINE": "1"},
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise UntriedError(f"it took more than {_TIMEOUT_SECONDS} seconds") from error
    except OSError as error:
        raise UntriedError(f"{Path(str(command[0])).name} does not start ({error.strerror})") from error
