"""Decide where calibration text comes from, and turn it into windows of tokens."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from bitwright.allocate.plan import CalibrationRecord, TextKind
from bitwright.calibrate import sampling
from bitwright.calibrate.documents import Pictured, documents_in, fetch_dataset, read_documents
from bitwright.calibrate.images import with_images
from bitwright.calibrate.windows import WINDOW, Windows, cut_windows, default_tokens, window_shape
from bitwright.errors import BitwrightError, UnreachableError
from bitwright.model.blocks import Images
from bitwright.pipeline.settings import LIST_NEEDED, Settings, Text
from bitwright.pipeline.source import Source
from bitwright.progress import Reporter
from bitwright.store.locate import HUB_ID
from bitwright.store.scratch import Saved, save_atomically

DEFAULT_DATASET = "NeelNanda/pile-10k"

#: At max effort, the model adds so many windows of its own to each one that is given.
ADDED_SHARE = 0.25

_PASSAGE = 128  # tokens of added text from one prompt: many short ones are quicker to write than a few long ones
_FILE_SUFFIXES = (".txt", ".raw", ".json", ".jsonl", ".gz", ".parquet", ".csv", ".tsv", ".md")


@dataclass(frozen=True)
class Calibration:
    windows: Windows
    record: CalibrationRecord
    #: Whether the model wrote some of the text, which is then of many kinds.
    has_own_text: bool = False


def with_added(tokens: int) -> int:
    return tokens + int(tokens * ADDED_SHARE)


class Calibrator:
    """Text that is read is read on construction, so that bad text fails at once. Writing text waits for `calibrate`."""

    def __init__(
        self, source: Source, settings: Settings, work: Path, reporter: Reporter, *, widens: bool = False
    ) -> None:
        self._source, self._settings, self._work, self._reporter = source, settings, work, reporter
        self.tokens = settings.tokens or default_tokens(source.inventory)
        #: The calibration, if it can be had without running the model.
        self.ready = self._planned(settings.planned) if settings.planned else self._found()
        self._widens = widens and self._can_widen()

    @property
    def most_tokens(self) -> int:
        return with_added(self.tokens) if self._widens else self.tokens

    def calibrate(self) -> Calibration:
        """The windows to measure on. If it widens, also some that the model writes, on all kinds of subjects."""
        self.ready = self.ready or self._write()
        given, record = self.ready.windows, self.ready.record
        if not (self._settings.planned and self._path(record.sha256).exists()):
            _save(given, self._path(record.sha256))
        if self._widens and not self._added_path(given).exists():
            count, length = _added_shape(given)
            passage = min(length, _PASSAGE)
            written = self._written((-(-count * length // passage), passage))
            _save(Windows(written.flatten()[: count * length].view(count, length)), self._added_path(given))
        return Calibration(self.widened_already() or given, record, self._widens or record.kind == "self-written")

    def widened_already(self) -> Windows | None:
        """Those windows, if they can be had without running the model."""
        if not (self.ready and self._widens):
            return self.ready.windows if self.ready else None
        given = self.ready.windows
        if not self._added_path(given).exists():
            return None
        added = _load(self._added_path(given)).calibration
        images = (*given.images, *({} for _ in added)) if given.images else ()
        return Windows(torch.cat([given.calibration, added]), given.held_out, images)

    def _can_widen(self) -> bool:
        if not self.ready or self.ready.record.kind == "self-written" or not _added_shape(self.ready.windows)[0]:
            return False
        fits = sampling.fits_in_memory(self._source.inventory, self._source.resources.memory)
        if not fits:
            self._reporter.notice(
                "The model is too large to add text of its own in the memory that it has, so none is added."
            )
        return fits

    def _added_path(self, given: Windows) -> Path:
        source = self._source
        return self._path(
            source.key("added", given.calibration.shape, self._settings.seed, source.tokenizer.fingerprint)
        )

    def _planned(self, record: CalibrationRecord) -> Calibration | None:
        """The tokens that a plan was measured on."""
        if self._path(record.sha256).exists() and _load(self._path(record.sha256)).sha256 == record.sha256:
            return Calibration(_load(self._path(record.sha256)), record)
        if record.kind == "list":
            raise BitwrightError(LIST_NEEDED)
        if record.kind == "file" and not Path(record.name or "").expanduser().is_file():
            raise BitwrightError(f"The plan's calibration text, {record.name}, is not here. Give --calibration FILE.")
        found = self._found()
        if found and record.kind != "self-written" and found.record.sha256 != record.sha256:
            raise BitwrightError(
                f"{record.name} has changed since the plan was measured on it. "
                f"Restore it, or give --calibration {record.name} to use it as it is now."
            )
        return found

    def _found(self) -> Calibration | None:
        if self._settings.calibration is not None:
            return self._read(self._settings.calibration)
        if sampling.fits_in_memory(self._source.inventory, self._source.resources.memory):
            return None
        too_large = "The model is too large to write its own calibration text in the memory that it has"
        try:
            found = self._read(DEFAULT_DATASET)
        except UnreachableError as error:
            raise UnreachableError(
                f"{too_large}, and the default data set, {DEFAULT_DATASET}, cannot be reached. "
                "Give --calibration FILE with your own text."
            ) from error
        self._reporter.notice(f"{too_large}, so {DEFAULT_DATASET} is used.")
        return found

    def _read(self, text: Text) -> Calibration:
        tokenizer, pictured = self._source.tokenizer, list[Pictured]()
        kind: TextKind
        if isinstance(text, str | os.PathLike):
            name = os.fspath(text)
            path = Path(name).expanduser()
            is_file = not isinstance(text, str) or name.lower().endswith(_FILE_SUFFIXES) or path.exists()
            dataset = None if is_file else HUB_ID.fullmatch(name)
            kind, path = ("dataset", fetch_dataset(*dataset.groups())) if dataset else ("file", path)
            documents = read_documents(path, tokenizer.render_chat, pictured)
        else:
            kind, name, documents = "list", "the list", documents_in(text, tokenizer.render_chat, pictured)
        longest, exact = self._source.inventory.longest(WINDOW), self._settings.tokens is not None
        documents = [re.sub(r"\A\s*\n", "", text).rstrip() for text in documents]  # editors differ in blank ends
        windows = cut_windows(documents, tokenizer, self.tokens, longest, exact=exact)
        if pictured and self._source.inventory.has_towers:
            windows = with_images(windows, pictured, self._source.checkpoint.on_disk(weights=False))
        elif pictured:
            self._reporter.notice(f"The model has no vision tower, so only the text of {name} is used.")
        if not exact and windows.calibration.numel() < 0.99 * self.tokens:
            self._reporter.notice(
                f"{name} gives {windows.calibration.numel():,} tokens, fewer than the usual {self.tokens:,}. "
                "More text would give a closer model."
            )
        return self._described(windows, kind, None if kind == "list" else name)

    def _write(self) -> Calibration:
        source, seed = self._source, self._settings.seed
        shape = window_shape(self.tokens, source.inventory.longest(sampling.LENGTH))
        path = self._path(source.key(shape, seed, source.tokenizer.fingerprint))
        if not path.exists():
            _save(Windows(self._written(shape)), path)
        return self._described(_load(path), "self-written", None)

    def _written(self, shape: tuple[int, int]) -> Tensor:
        source, seed = self._source, self._settings.seed
        return sampling.write_text(source.model, source.tokenizer, shape, seed, source.resources.memory, self._reporter)

    def _path(self, key: str) -> Path:
        return self._work / f"tokens-{key[:20]}.safetensors"

    def _described(self, windows: Windows, kind: TextKind, name: str | None) -> Calibration:
        record = CalibrationRecord(
            kind=kind,
            name=name,
            asked_tokens=self._settings.tokens,
            tokens=windows.calibration.numel(),
            length=windows.calibration.shape[1],
            sha256=windows.sha256,
        )
        return Calibration(windows, record)


def _added_shape(given: Windows) -> tuple[int, int]:
    return int(len(given.calibration) * ADDED_SHARE), given.calibration.shape[1]


def _save(windows: Windows, path: Path) -> None:
    held_out = {} if windows.held_out is None else {"held_out": windows.held_out}
    images = {f"{row}.{name}": value for row, own in enumerate(windows.images) for name, value in own.items()}
    save_atomically({"calibration": windows.calibration, **held_out, **images}, path)


def _load(path: Path) -> Windows:
    saved = Saved(path).load_all()
    ids, held_out = saved.pop("calibration"), saved.pop("held_out", None)
    images: list[Images] = [{} for _ in ids] if saved else []
    for key, value in saved.items():
        row, _, name = key.partition(".")
        images[int(row)][name] = value
    return Windows(ids, held_out, tuple(images))
