"""A job's share of the disk: what is free, and what `--max-disk` allows its work folder and a streamed source.

`DiskBudget.check` counts every later step, and is the only refusal that rests on an estimate. Each step then reserves
its part, and a streamed source is cached in whatever room that leaves.
"""

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from bitwright.calibrate.unfinished import UNFINISHED_FILE
from bitwright.errors import BitwrightError
from bitwright.measure.passes import is_measured
from bitwright.model.weights.weight import Weight
from bitwright.pipeline import estimate
from bitwright.pipeline.source import Source
from bitwright.sizes import format_size
from bitwright.store.staging import check_space
from bitwright.store.writer import SHARD_BYTES

_ROUNDED = f"rounded-{'[0-9a-f]' * 20}/*"
#: A streamed source needs room for at least so many chunks.
_LEAST_CHUNKS = 8
#: Distillation keeps at most so many bytes for a weight: its code, its grid and what is learned of that.
_KEPT_BYTES = 2
#: A stored tensor takes so many bytes in the headers, index and config of a written model.
_HEADER_BYTES = 512
#: A GGUF holds the vocabulary too, and its header is written apart first.
_TOKENIZER_COPIES = 3
#: A runtime's log and token ids take so many bytes in the system's temporary folder.
_SCRATCH_BYTES = 1 << 17


class SavedWork(NamedTuple):
    """The folders that may hold results of this job already."""

    measured: Sequence[Path]
    observed: Sequence[Path]


@dataclass(frozen=True)
class Demand:
    """What a job will do after measuring."""

    #: The output's folder, unless the job only plans, and the most bytes of its weights.
    output: Path | None
    nbytes: int
    #: Whether it samples activations.
    observes: bool = False
    #: Whether it writes models into the work folder, to measure their KL.
    tries_sizes: bool = False
    #: The linears of a tower whose Hessians it measures.
    towers: Sequence[Weight] = ()


@dataclass(frozen=True)
class DiskBudget:
    """Counts what each step of a job adds to its work folder, and keeps that within the disk and the limit."""

    source: Source
    work: Path
    #: The count of calibration tokens, which is zero at quick effort.
    tokens: int
    precision: torch.dtype
    corrects: bool
    distils: bool
    #: The bytes of the calibration's tokens and pictures that are still to be saved.
    text_bytes: int
    #: Whether the output holds scales for a cache, whose keys and values are then sampled too.
    has_cache_scales: bool

    @property
    def limit(self) -> int | None:
        """The bytes that `--max-disk` allows, if it was given."""
        return self.source.resources.max_disk

    def check(self, demand: Demand, saved: SavedWork | None) -> None:
        """Refuse a job that would not fit, at any of its steps, on the free disk or within the limit.

        While it is not known which `saved` work is this job's, any that the folder holds is taken to be.
        """
        stream = self.source.stream
        downloads = self.source.downloads
        saved_text = 0
        if saved is None:
            saved = SavedWork(list(self.work.glob("measured-*")), list(self.work.glob("observed-*")))
            saved_text = min(self.text_bytes, _size(self.work, "tokens-*.safetensors"))
        folders: Sequence[Path | None] = saved.measured or [None]
        growth = min(self._growth(demand, folder, saved.observed) for folder in folders) - saved_text
        room = self._room(growth)
        if self.limit is not None and room < 0:
            raise self._refusal(self.limit - room)
        if stream:
            growth += min(sum(stream.sizes.values()), room) - self._cached()
        # The shard being written is spooled before it gets its header.
        output = {demand.output: demand.nbytes + min(demand.nbytes, SHARD_BYTES)} if demand.output else {}
        remedy = ", or ask for fewer --tokens or --effort quick" if self.tokens else ""
        if self.limit is None and (stream or downloads):
            remedy += ", or stream the source under --max-disk"
        check_space(output | downloads | {self.work: max(0, growth + self.text_bytes)}, remedy)

    def reserve(self, nbytes: int, in_use: Collection[Path] | None = None) -> None:
        """Leave room for the work folder to grow by so much. A streamed source has the rest.

        If the results of rounding that are `in_use` are named, other rounded pieces give way where room is short. They
        are those of an earlier size or run, and would be removed at the end of the job.
        """
        if in_use is not None and self._room(nbytes) < 0:
            self._remove_rounded(in_use)
        if self.limit is not None:
            held = self._held()
            if held > self.limit:  # Something else has filled the folder.
                raise self._refusal(held + nbytes)
        if self.source.stream:
            self.source.stream.resize(max(0, self._room(nbytes) - _SCRATCH_BYTES))

    def measuring(self, folder: Path | None) -> tuple[int, int]:
        """Return the bytes that measuring adds to this folder at its peak, and those that it leaves there."""
        if not self.tokens or (folder and is_measured(folder)):
            return 0, 0
        there = _size(folder, "*") if folder else 0
        low_disk = self.limit is not None
        peak, kept = estimate.disk_bytes(self.source.inventory, self.tokens, self.precision, low_disk=low_disk)
        return max(0, peak - there), kept - there

    def observing(self, folder: Path | None) -> int:
        """Return what sampling the activations adds to the folder. Its last file is that of the head."""
        if folder and (folder / "head.safetensors").exists():
            return 0
        whole = estimate.observed_bytes(self.source.inventory, self.tokens, caches=self.has_cache_scales)
        return max(0, whole - (_size(folder, "*") if folder else 0))

    def towers(self, weights: Sequence[Weight], measured: Path | None) -> int:
        """Return what the Hessians of these linears add to the folder of the measurements."""
        lacking = (w for w in weights if not (measured and (measured / f"{w.input_group}.safetensors").exists()))
        return estimate.tower_bytes(lacking)

    def rounding(self, nbytes: int, done: int) -> int:
        """Return what rounding an output of `nbytes` adds, if its pieces take `done` bytes already."""
        inventory = self.source.inventory
        correction = estimate.correction_disk_bytes(inventory, self.tokens) if self.corrects else 0
        pieces = estimate.rounded_bytes(inventory, nbytes)
        distillation = pieces + _KEPT_BYTES * inventory.parameters if self.distils else 0
        return max(0, pieces + correction + distillation - done)

    def trial(self, nbytes: int) -> int:
        """Return the peak of writing a model with `nbytes` of weights, whose last shard is there twice for a moment."""
        headers = _HEADER_BYTES * sum(weight.matrices for weight in self.source.inventory.weights.values())
        return nbytes + min(nbytes, SHARD_BYTES) + headers + _TOKENIZER_COPIES * self._side_file_bytes()

    def _growth(self, demand: Demand, measured: Path | None, observed: Sequence[Path]) -> int:
        """Return the most that the work folder grows by, with the least cache that a streamed source needs."""
        source = self.source
        peak, final = self.measuring(measured)
        if demand.observes:
            final += min(map(self.observing, observed), default=self.observing(None))
        if demand.output or demand.tries_sizes:
            # Rounded pieces that turn out not to be this job's give way to those that are.
            pieces = self.rounding(demand.nbytes, 0) + (self.trial(demand.nbytes) if demand.tries_sizes else 0)
            final += self.towers(demand.towers, measured) + max(0, pieces - _size(self.work, _ROUNDED))
        if source.stream:
            chunks = _LEAST_CHUNKS * source.stream.chunk_bytes
            final += chunks
            # Each pass uses a block twice, and would fetch it twice if it could not be kept meanwhile.
            if peak:
                peak += chunks + estimate.block_bytes(source.inventory, source.artifact.nbytes)
        return max(peak, final)

    def _room(self, growth: int) -> int:
        """Return what the limit leaves for a streamed source's cache, which is negative if the job does not fit."""
        if self.limit is None:
            return sys.maxsize
        small = self.text_bytes + max(0, estimate.small_bytes(self.source.inventory) - _size(self.work, "priced-*/*"))
        stream = self.source.stream
        if stream:
            checksums = sum(4096 + 64 * (size // stream.chunk_bytes) for size in stream.sizes.values())
            small += max(0, checksums - _size(stream.folder_in(self.work), "*.hashes"))
            small += 2 * self._side_file_bytes()  # They wait in a temporary folder, and are copied to be loaded.
        # Unfinished text is removed before measuring starts, and has the room that is reserved for that.
        unfinished = _size(self.work, f"{UNFINISHED_FILE}*") if self.text_bytes else 0
        return self.limit - (self._held() - unfinished + growth + small)

    def _held(self) -> int:
        """Return the bytes in the work folder, other than a streamed source's cache."""
        self.source.close()  # No chunk may come or go while the files are counted.
        return _size(self.work, "**/*") - self._cached()

    def _cached(self) -> int:
        return _size(self.source.stream.folder_in(self.work), "*.chunk") if self.source.stream else 0

    def _side_file_bytes(self) -> int:
        checkpoint = self.source.checkpoint.on_disk(weights=False)
        return sum(Path(checkpoint.store.locate(file)).stat().st_size for file in checkpoint.side_files())

    def _remove_rounded(self, in_use: Collection[Path]) -> None:
        """Remove the rounded pieces that are not in use.

        A result's companion files have its name and a suffix, and the hidden states of max effort lie beside it.
        """
        kept = {path.absolute() for result in in_use for path in (result, result.with_name("streams"))}
        for file in list(self.work.absolute().glob(_ROUNDED)):
            if file.is_file() and file.with_suffix("") not in kept:
                file.unlink()

    def _refusal(self, needed: int) -> BitwrightError:
        return BitwrightError(
            f"This job needs about {format_size(needed, up=True)} in its work folder, and --max-disk is "
            f"{format_size(self.limit or 0)}. Raise the limit, ask for fewer --tokens, or name an empty --work-dir."
        )


def _size(folder: Path, pattern: str) -> int:
    return sum(file.stat().st_size for file in folder.glob(pattern) if file.is_file())
