"""Tell a runtime that rejects a model's files from one that is broken, too old or short of memory."""

import re
import signal

from bitwright.errors import BitwrightError
from bitwright.evaluate.stream_logits import STARTED
from bitwright.store.privacy import without_locations

_SHORT_OF_MEMORY = re.compile(
    r"out of (device )?memory|OutOf\w*Memory|MemoryError|(failed|unable) to allocate|cannot allocate|bad_alloc"
    r"|insufficient memory|not enough (space|memory)|attempting to allocate|free memory on device|mmap failed"
    r"|no available memory|decoding failed with status -2|mem_buffer != NULL",
    re.IGNORECASE,
)
_TOO_OLD = re.compile(
    r"unknown (model architecture|pre-tokenizer|tokenizer)|invalid ggml type|undefined symbol|symbol not found"
    r"|function '\w+' not found|Model type \S+ not supported|architectures .* are not supported"
    r"|^(ImportError|ModuleNotFoundError)\b",
    re.MULTILINE,
)
#: Faults of a driver, a device or a compiler, which any model would meet.
_BROKEN = re.compile(r"CUDA error|ROCm error|ErrorDeviceLost|failed to initialize \S+ backend|\[(metal::\w+|Compile)")
#: A runtime's own complaint. An exception that ends in a colon goes on in the next line.
_CAUSE = re.compile(
    r"error loading model.*|GGML_ASSERT.*|^[\w.]*(?:Error|Exception)\b(?:.*: *\n(?=.))?.*", re.MULTILINE
)
#: The signals with which a program stops itself, when it meets something that it cannot handle.
_CRASHES = signal.SIGABRT, signal.SIGSEGV, signal.SIGFPE
_WINDOWS_STATUS = 0xC0000000


class NotScoredError(BitwrightError):
    """The runtime gave no logits. Unless this is a `RuntimeFaultError`, that says nothing about the files."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        #: Why the runtime ended, in one line and mostly in its own words. It is empty if the runtime did not end.
        self.cause = cause


class TooSlowError(NotScoredError):
    """The runtime was stopped at its deadline."""


class RuntimeFaultError(NotScoredError):
    """The runtime works, but rejects the files or computes NaN from them."""

    @property
    def is_explained(self) -> bool:
        """Whether the runtime said what is wrong, and did not merely crash."""
        return bool(_CAUSE.match(self.cause))


def diagnose(runtime: str, status: int, log: str, *, is_old: bool = False) -> NotScoredError:
    """Return the error for a runtime that ended early, with this exit status and this text on stderr.

    A runtime that `is_old` predates the release that the files need, so a rejection is not held against them.
    """
    cause = _cause(status, log)
    if status == -9 or _SHORT_OF_MEMORY.search(log):  # The system kills a process that takes too much.
        return NotScoredError(f"{runtime} ran out of memory ({cause}).", cause)
    stopped_from_outside = status < 0 and -status not in _CRASHES
    if STARTED not in log or stopped_from_outside or _BROKEN.search(log):
        return NotScoredError(f"{runtime} does not run on this machine ({cause}).", cause)
    if is_old or _TOO_OLD.search(log):
        return NotScoredError(f"This release of {runtime} is too old for these files ({cause}).", cause)
    return RuntimeFaultError(f"{runtime} fails on these files ({cause}).", cause)


def _cause(status: int, log: str) -> str:
    """Return one short line that says why a runtime ended, without any local path."""
    causes = _CAUSE.findall(log)
    if causes:
        cause = causes[-1]
    elif status < 0:
        cause = f"signal {-status}"
    elif status >= _WINDOWS_STATUS or not log.strip():
        cause = f"status {status}"
    else:
        cause = log.strip().splitlines()[-1]
    return " ".join(without_locations(cause).split())[:200].rstrip(".,")  # It may go on the model card.
