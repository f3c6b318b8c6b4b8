"""A job's share of the disk: what is free, and what `--max-disk` allows its work folder and a streamed source."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from bitwright.errors import BitwrightError
from bitwright.measure.passes import is_measured
from bitwright.pipeline import estimate
from bitwright.pipeline.source import Source
from bitwright.sizes import format_size
from bitwright.store.staging import check_space
from bitwright.store.writer import SHARD_BYTES

_TOKEN_BYTES = 32  # tokens are saved as given and as mixed
_LEAST_CHUNKS = 8
_KEPT_BYTES = 2  # at most, for a weight's code, its grid and what is learned of that


@dataclass(frozen=True)
class DiskBudget:
    source: Source
    work: Path
    #: Of the calibration. Zero without one.
    tokens: int
    precision: torch.dtype
    corrects: bool
    distils: bool

    @property
    def limit(self) -> int | None:
        return self.source.resources.max_disk

    def check(self, output: Path | None, nbytes: int, measured: Sequence[Path]) -> None:
        """Refuse a job that would not fit, if its measurements are in one of those folders."""
        stream, downloads = self.source.stream, self.source.downloads
        peak, kept = min((self.measuring(folder) for folder in measured), default=self.measuring(None))
        growth = max(peak, kept + (self.rounding(nbytes, _size(self.work, "rounded-*/*")) if output else 0))
        self._room(growth + (_LEAST_CHUNKS * stream.chunk_bytes if stream else 0))
        if stream:
            growth = min(growth + sum(stream.sizes.values()), self._room(0)) - self._cached()
        # The shard being written is spooled before it gets its header.
        needs = ({output: nbytes + min(nbytes, SHARD_BYTES)} if output else {}) | downloads
        remedy = ", or ask for fewer --tokens or --effort quick" if self.tokens else ""
        remedy += ", or stream the source under --max-disk" if self.limit is None and (stream or downloads) else ""
        check_space(needs | {self.work: max(0, growth)}, remedy)

    def reserve(self, nbytes: int) -> None:
        """Leave room for the work folder to grow by so much. A streamed source has the rest."""
        room = self._room(nbytes)
        if self.source.stream:
            self.source.stream.resize(room)

    def measuring(self, folder: Path | None) -> tuple[int, int]:
        """What the passes add at their peak, and in the end."""
        if not self.tokens or (folder and is_measured(folder)):
            return 0, 0
        there, frugal = _size(folder, "*") if folder else 0, self.limit is not None
        peak, kept = estimate.disk_bytes(self.source.inventory, self.tokens, self.precision, frugal=frugal)
        return max(0, peak - there), kept - there

    def rounding(self, nbytes: int, done: int) -> int:
        """What an output of `nbytes` adds, if its pieces take so many bytes already."""
        inventory = self.source.inventory
        shifts = estimate.correction_disk_bytes(inventory, self.tokens) if self.corrects else 0
        pieces = estimate.rounded_bytes(inventory, nbytes)
        kept = pieces + _KEPT_BYTES * inventory.parameters if self.distils else 0
        return max(0, pieces + shifts + kept - done)

    def _room(self, growth: int) -> int:
        if self.limit is None:
            return sys.maxsize
        small = _TOKEN_BYTES * self.tokens + estimate.small_bytes(self.source.inventory)
        if stream := self.source.stream:  # its checksums, and its folder's own entries
            small += sum(4096 + 64 * (size // stream.chunk_bytes) for size in stream.sizes.values())
        self.source.close()  # so that no chunk comes or goes meanwhile
        there = _size(self.work, "**/*") - self._cached()
        needed = there + growth + max(0, small - sum(_size(self.work, own) for own in ("tokens-*", "priced-*/*")))
        if needed > self.limit:
            raise BitwrightError(
                f"This job needs about {format_size(needed)} in its work folder, and --max-disk is "
                f"{format_size(self.limit)}. Raise the limit, ask for fewer --tokens, or name an empty --work-dir."
            )
        return self.limit - needed

    def _cached(self) -> int:
        return _size(self.source.stream.folder_in(self.work), "*.chunk") if self.source.stream else 0


def _size(folder: Path, pattern: str) -> int:
    return sum(file.stat().st_size for file in folder.glob(pattern) if file.is_file())
