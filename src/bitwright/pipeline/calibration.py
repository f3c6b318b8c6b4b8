"""Decide where calibration text comes from, and turn it into windows of tokens."""

import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitwright.allocate.plan import SELF, CalibrationRecord, TextKind
from bitwright.backend.resources import Capacity
from bitwright.backend.workers import Workers
from bitwright.calibrate import sampling
from bitwright.calibrate.documents import Pictured, Reader, fetch_dataset
from bitwright.calibrate.images import with_images
from bitwright.calibrate.library import BUILT_IN, library_tokens, library_windows
from bitwright.calibrate.unfinished import UNFINISHED_FILE, UnfinishedText
from bitwright.calibrate.windows import (
    HELD_OUT_LENGTH,
    HELD_OUT_WINDOWS,
    LONG_WINDOW,
    MIN_DEFAULT_TEXT,
    MIN_TOKENS,
    WINDOW,
    Windows,
    cut_windows,
    default_tokens,
    even_shares,
    joined,
    lengthened,
    own_tokens,
    token_stream,
    window_shape,
)
from bitwright.errors import BitwrightError, UnreachableError
from bitwright.model.run.blocks import Images
from bitwright.model.weights.inventory import Inventory
from bitwright.pipeline import keys
from bitwright.pipeline.request import LIST_NEEDED, Settings, Text
from bitwright.pipeline.source import Source
from bitwright.progress import Quiet, Reporter
from bitwright.sizes import format_size
from bitwright.store.locate import hub_name
from bitwright.store.scratch import Saved, save_atomically

#: Mixed with the built-in passages, it is the default text of a model that is too large to write its own.
DEFAULT_DATASET = "NeelNanda/pile-10k@127bfedcd5047750df5ccf3a12979a47bfa0bafa"

#: At max effort, the model adds so many windows of its own to each one that is given.
ADDED_SHARE = 0.25

#: For distillation it writes this share again, up to so many tokens.
FRESH_SHARE, FRESH_TOKENS = 0.5, 8_192

_PASSAGE = 128  # tokens from one prompt: many short ones are quicker to write than a few long ones
_SAVED_TOKEN_BYTES = 16  # the model's own tokens are saved as written, and again as mixed
_HEADER_BYTES = 1024  # of a file of tokens, and for each window's pictures
_SPARE_PICTURES = 8  # records with images, in case some cannot be read
_FILE_SUFFIXES = (".arrow", ".zst", ".txt", ".raw", ".json", ".jsonl", ".gz", ".parquet", ".csv", ".tsv", ".md")


@dataclass(frozen=True)
class Calibration:
    windows: Windows
    record: CalibrationRecord
    #: Whether the model wrote some of the text, which is then of many kinds.
    has_own_text: bool = False


@dataclass(frozen=True)
class _Text:
    """One source. It has no tokens if the model is to write them."""

    kind: TextKind
    name: str | None = None
    ids: Tensor | None = None
    pictured: list[Pictured] = field(default_factory=list)

    @property
    def label(self) -> str:
        return self.name or "the list"


def token_count(inventory: Inventory, settings: Settings) -> int:
    """The default text is so varied that a narrow model needs less of it, except at max effort."""
    own = all(map(_is_self, settings.sources)) and settings.effort != "max"
    return settings.tokens or (own_tokens if own else default_tokens)(inventory)


def with_added(tokens: int) -> int:
    return tokens + int(tokens * ADDED_SHARE)


def writing_bytes(inventory: Inventory, settings: Settings, capacity: Capacity) -> int:
    """Return the most memory that writing text takes at standard effort, or 0 if the model writes none.

    It needs no tokenizer, and so counts as if the built-in passages saved no writing.
    """
    passages = _passages((1, token_count(inventory, settings)))
    by_default = not settings.sources and sampling.is_practical(inventory, passages, capacity, streamed=False)
    writes = by_default or any(map(_is_self, settings.sources))
    return sampling.writing_bytes(inventory, passages, capacity) if writes else 0


class Calibrator:
    """Text that is read is read on construction, so that bad text fails at once. Writing text waits for `calibrate`."""

    def __init__(
        self,
        source: Source,
        settings: Settings,
        work: Path,
        reporter: Reporter,
        workers: Workers | None = None,
        *,
        widens: bool = False,
    ) -> None:
        self._workers = workers or Workers(source.resources)
        self._source, self._settings, self._work, self._reporter = source, settings, work, reporter
        self.tokens = token_count(source.inventory, settings)
        #: The bytes that a text may take in the work folder while it is being written.
        self.unfinished_room = sys.maxsize
        #: Per source its windows, or the shape of those that the model is to write.
        self._parts: list[tuple[_Text, Windows | tuple[int, int]]] = []
        #: The calibration, if it can be had without running the model.
        self.ready = self._planned(settings.planned) if settings.planned else self._found()
        self._widens = widens and self._can_widen()

    @property
    def most_tokens(self) -> int:
        tokens = self.ready.windows.calibration.numel() if self.ready else self.tokens
        return with_added(tokens) if self._widens else tokens

    @property
    def pictures_bytes(self) -> int:
        """The bytes of the calibration's pictures, as the processor made them. Zero if it has none."""
        known = [self.ready.windows] if self.ready else [part for _, part in self._parts if isinstance(part, Windows)]
        pictured = [images for windows in known for images in windows.images if images]
        return sum(_HEADER_BYTES + sum(value.nbytes for value in images.values()) for images in pictured)

    @property
    def unsaved_bytes(self) -> int:
        """The most that `calibrate` leaves in the work folder."""
        if self.ready and self.widened_already() and self._is_saved(self.ready):
            return 0
        held_out = 8 * HELD_OUT_WINDOWS * min(HELD_OUT_LENGTH, self.tokens)
        return _SAVED_TOKEN_BYTES * self.most_tokens + held_out + 3 * _HEADER_BYTES + self.pictures_bytes

    def calibrate(self) -> Calibration:
        """The windows to measure on. If it widens, also some that the model writes, on all kinds of subjects."""
        self.ready = self.ready or self._mixed()
        given, record = self.ready.windows, self.ready.record
        if not self._is_saved(self.ready):
            _save(given, self._path(record.sha256))
        if self._widens and not self._added_path(given).exists():
            self._keep(self._written(_added_shape(given), self._settings.seed), self._added_path(given))
        return Calibration(self.widened_already() or given, record, self._widens or record.has_own_text)

    def fresh(self, like: Tensor) -> Tensor:
        """More of the model's own text, which nothing was measured on."""
        count, length = like.shape
        seed = self._settings.seed + 1
        shape = max(1, min(int(FRESH_SHARE * count), FRESH_TOKENS // length)), length
        if not (path := self._text_path("fresh", shape, seed)).exists():
            self._keep(self._written(shape, seed), path)
        return _load(path).calibration

    def recall(self) -> Windows | None:
        """Return the windows to measure on, if the model has no text left to write. The source must be hashed."""
        unwritten = (part for _, part in self._parts if not isinstance(part, Windows))
        if not self.ready and all(self._own_path(shape).exists() for shape in unwritten):
            self.ready = self._mixed()
        return self.widened_already()

    def widened_already(self) -> Windows | None:
        """Those windows, if they can be had without running the model."""
        if not (self.ready and self._widens):
            return self.ready.windows if self.ready else None
        given = self.ready.windows
        if not self._added_path(given).exists():
            return None
        return joined([given, _load(self._added_path(given))])

    def _is_saved(self, calibration: Calibration) -> bool:
        """Return whether the work folder holds these tokens, and the same held-out ones or else those of the plan."""
        path, held_out = self._path(calibration.record.sha256), calibration.windows.held_out
        if not path.exists() or self._settings.planned:
            return path.exists()
        saved = Saved(path)
        if held_out is None or "held_out" not in saved.tensors:
            return held_out is None and "held_out" not in saved.tensors
        return saved.load("held_out").equal(held_out)

    def _can_widen(self) -> bool:
        if not self.ready or self.ready.record.has_own_text or not _added_shape(self.ready.windows)[0]:
            return False
        fits = self._can_write(_added_shape(self.ready.windows))
        if not fits:
            self._reporter.notice(
                "The model is too large to add text of its own in the memory that it has, so none is added."
            )
        return fits

    def _can_write(self, shape: tuple[int, int]) -> bool:
        inventory, capacity = self._source.inventory, self._workers.capacity()
        practical = sampling.is_practical(inventory, _passages(shape), capacity, streamed=bool(self._source.stream))
        return practical and self._writing_bytes(shape) <= (self._source.resources.max_memory or sys.maxsize)

    def _writing_bytes(self, shape: tuple[int, int]) -> int:
        return sampling.writing_bytes(self._source.inventory, _passages(shape), self._workers.capacity())

    def _added_path(self, given: Windows) -> Path:
        return self._text_path("added", given.calibration.shape, self._settings.seed)

    def _text_path(self, purpose: str, shape: Sequence[int], seed: int) -> Path:
        """Return the file of some text that the model writes."""
        return self._released_path(purpose, shape, seed) or self._path(
            keys.written_text(self._source, purpose, shape, seed)
        )

    def _released_path(self, purpose: str, shape: Sequence[int], seed: int) -> Path | None:
        """Return the file in which an earlier release saved that text, if it still serves.

        Its name leaves out the stop tokens. So it is stamped with today's key when it is first met, and serves only
        while that stays the same.
        """
        path = self._path(keys.released_text(self._source, purpose, shape, seed))
        if not path.exists():
            return None
        key = keys.written_text(self._source, purpose, shape, seed)
        if not any(self._work.glob(f"{path.name}.for-*")):
            path.with_name(f"{path.name}.for-{key}").touch()
        return path if path.with_name(f"{path.name}.for-{key}").exists() else None

    def _planned(self, record: CalibrationRecord) -> Calibration | None:
        """The tokens that a plan was measured on."""
        if self._path(record.sha256).exists() and _load(self._path(record.sha256)).sha256 == record.sha256:
            return Calibration(_load(self._path(record.sha256)), record)
        if record.kind == "list":
            raise BitwrightError(LIST_NEEDED)
        for part in record.parts:
            if part.kind == "file" and not Path(part.name or "").expanduser().exists():
                raise BitwrightError(f"The plan's calibration text, {part.name}, is not here. Give --calibration FILE.")
        found = self._found()
        read = [(source, windows) for source, windows in self._parts if isinstance(windows, Windows)]
        planned = {part.name: part.sha256 for part in record.parts}
        for source, windows in read:
            if planned.get(source.name, windows.sha256) == windows.sha256:
                continue
            if not self._settings.planned_earlier:
                again = " ".join(f"--calibration {name}" for name in record.arguments)
                raise BitwrightError(
                    f"{source.name} has changed since the plan was measured on it. "
                    f"Restore it, or give {again} to use it as it is now."
                )
            self._reporter.notice(
                f"{source.name} gives other tokens than the plan was measured on: it has changed, or the release "
                "that made the plan read it otherwise. It is used as it reads now."
            )
        return found

    def _found(self) -> Calibration | None:
        sources, can_write = self._settings.sources, self._can_write((1, self.tokens))
        too_large = "The model is too large to write its own calibration text in the memory that it has"
        if not can_write and any(map(_is_self, sources)):
            needed, limit = self._writing_bytes((1, self.tokens)), self._source.resources.max_memory
            if limit is not None and needed > limit:
                raise BitwrightError(
                    f"Writing calibration text needs about {format_size(needed, up=True)} of memory, and --max-memory "
                    f"is {format_size(limit)}. Raise the limit, or give --calibration FILE in place of {SELF}."
                )
            self._reporter.notice(f"{too_large}, so part of it is read again for every token. That takes very long.")
        if sources or can_write:
            self._read(sources or (SELF,))
        else:
            fallback = (BUILT_IN, DEFAULT_DATASET) if self.tokens >= 2 * MIN_TOKENS else (DEFAULT_DATASET,)
            self._reporter.notice(
                f"{too_large}, so the Hub data set {DEFAULT_DATASET} is downloaded and used instead. "
                "For other text, give --calibration FILE."
            )
            try:
                self._read(fallback)
            except UnreachableError as error:
                raise UnreachableError(
                    f"{too_large}, and the default data set, {DEFAULT_DATASET}, cannot be reached. "
                    f"Give --calibration FILE with your own text, or {SELF} to have it written slowly."
                ) from error
        return self._mixed() if all(isinstance(windows, Windows) for _, windows in self._parts) else None

    def _read(self, sources: Sequence[Text]) -> None:
        """Give each source its share of the windows, and cut those that are not the model's to write."""
        texts = [self._text(source) for source in sources]
        count, length = self._shape(texts)
        shares = even_shares(count, [count if text.ids is None else max(1, len(text.ids) // length) for text in texts])
        for text, share in zip(texts, shares, strict=True):
            if text.ids is None:
                self._parts.append((text, (share, length)))
                continue
            windows = cut_windows(text.ids, share, length, self._source.tokenizer.opening)
            if text.pictured and self._source.inventory.has_towers:
                checkpoint = self._source.checkpoint.on_disk(weights=False)
                windows = with_images(windows, text.pictured, checkpoint, self._reporter)
            elif text.pictured:
                self._reporter.notice(f"The model has no vision tower, so only the text of {text.label} is used.")
            if text.kind != "built-in" and len(text.ids) < count // len(texts) * length:
                self._reporter.notice(f"{text.label} has only {len(text.ids):,} tokens, less than an even share.")
            self._parts.append((text, windows))
        if self._settings.tokens is None and sum(shares) * length < 0.99 * self.tokens:
            self._reporter.notice(
                f"{' with '.join(text.label for text in texts)} gives {sum(shares) * length:,} tokens, fewer than the "
                f"usual {self.tokens:,}. More text would give a closer model."
            )

    def _text(self, given: Text) -> _Text:
        if _is_self(given):
            return _Text("self-written")
        if isinstance(given, str) and given == BUILT_IN:
            return _Text("built-in", BUILT_IN, library_tokens(self._source.tokenizer))
        content: Path | Iterable[Any]
        if isinstance(given, str | os.PathLike):
            name = str(os.fspath(given))
            path = Path(name).expanduser()
            is_file = not isinstance(given, str) or name.lower().endswith(_FILE_SUFFIXES) or path.exists()
            dataset = None if is_file else hub_name(name)
            text = _Text("dataset" if dataset else "file", name)
            content = fetch_dataset(*dataset, self._reporter) if dataset else path
        else:
            text, content = _Text("list"), given
        tokenizer, memory = self._source.tokenizer, self._source.resources.memory
        windows, _ = window_shape(self.tokens, self._source.inventory.longest(WINDOW))
        reader = Reader(tokenizer, self._reporter, memory, trim=True, pictures=windows + _SPARE_PICTURES)
        first_pass = None
        if self._source.resources.max_disk is not None and isinstance(content, Path | Sequence):
            first_pass = Reader(tokenizer, Quiet(), memory, trim=True).read(content)
        folder = self._work if self._work.is_dir() else None
        ids = token_stream(reader.read(content), tokenizer, self.tokens, folder, first_pass=first_pass)
        if not len(ids):
            raise BitwrightError(f"There is no text in {text.label}. Give --calibration FILE with some.")
        return replace(text, ids=ids, pictured=reader.pictured)

    def _shape(self, texts: list[_Text]) -> tuple[int, int]:
        """Of all windows together. Unless --tokens was given, a shorter text gives what it has."""
        available = sum(self.tokens if text.ids is None else len(text.ids) for text in texts)
        if available < (self._settings.tokens or MIN_DEFAULT_TEXT):
            fewer = f", or ask for --tokens {available}" if available >= MIN_TOKENS else ""
            raise BitwrightError(
                f"The calibration text has only {available:,} of {self.tokens:,} tokens. Give more{fewer}."
            )
        tokens, only_own = min(self.tokens, available), all(text.ids is None for text in texts)
        if tokens < MIN_TOKENS * len(texts):
            raise BitwrightError(
                f"{tokens} tokens are too few for {len(texts)} sources. Raise --tokens, or name a folder."
            )
        count, length = window_shape(
            tokens // len(texts), self._source.inventory.longest(sampling.LENGTH if only_own else WINDOW)
        )
        return count * len(texts), length

    def _mixed(self) -> Calibration:
        """The windows of every source, once the model has written its own."""
        parts = [(source, part if isinstance(part, Windows) else self._own(part)) for source, part in self._parts]
        records = tuple(self._record(windows, source) for source, windows in parts)
        if len(parts) == 1:
            return Calibration(parts[0][1], records[0])
        windows = joined([windows for _, windows in parts])
        return Calibration(windows, self._record(windows, _Text("mixed"), records))

    def _released_default(self, shape: tuple[int, int]) -> Path | None:
        """Return an earlier release's default text. Release 0.3.0 took the same count of tokens for any text."""
        seed, is_alone = self._settings.seed, len(self._parts) == 1
        if is_alone and self._settings.tokens is None:
            usual = default_tokens(self._source.inventory) // shape[1], shape[1]
            if path := self._released_path("default", usual, seed):
                return path
        path = self._released_path("default", shape, seed)
        return path if path and (is_alone or _load(path).calibration.shape == shape) else None

    def _own_path(self, shape: tuple[int, int]) -> Path:
        key = keys.written_text(self._source, "default", shape, self._settings.seed)
        return self._released_default(shape) or self._path(key)

    def _own(self, shape: tuple[int, int]) -> Windows:
        """Return the default text. It is saved in short windows, which are joined as this job's options allow."""
        if released := self._released_default(shape):
            return _load(released)
        source, path = self._source, self._own_path(shape)
        if not path.exists():
            given = library_windows(source.tokenizer, shape)
            written = self._written((shape[0] - len(given), shape[1]), self._settings.seed)
            self._keep(torch.cat([given, written]), path)
        if len(self._parts) > 1:  # the windows of a mix have one length
            return _load(path)
        # A limit on memory was checked for windows of the usual length.
        length = source.inventory.longest(WINDOW if source.resources.max_memory else LONG_WINDOW)
        return Windows(lengthened(_load(path).calibration, length))

    def _written(self, shape: tuple[int, int], seed: int) -> Tensor:
        """Windows of this shape, made of short passages."""
        source, passages = self._source, _passages(shape)
        for draft in self._work.glob(f"{UNFINISHED_FILE}.*.partial"):  # that of a run that was killed
            draft.unlink()
        unfinished = UnfinishedText(self._work.absolute() / UNFINISHED_FILE, keys.model(source), self.unfinished_room)
        written = sampling.write_text(
            source.model, source.tokenizer, passages, seed, self._workers, self._reporter, unfinished
        )
        return written.flatten()[: shape[0] * shape[1]].view(shape)

    def _keep(self, written: Tensor, path: Path) -> None:
        """Save a finished text, and remove the progress that was saved on the way to it."""
        _save(Windows(written), path)
        (self._work / UNFINISHED_FILE).unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self._work / f"tokens-{key[:20]}.safetensors"

    def _record(
        self, windows: Windows, source: _Text, sources: tuple[CalibrationRecord, ...] = ()
    ) -> CalibrationRecord:
        return CalibrationRecord(
            kind=source.kind,
            name=source.name,
            asked_tokens=self._settings.tokens,
            tokens=windows.calibration.numel(),
            length=windows.calibration.shape[1],
            sha256=windows.sha256,
            sources=sources,
        )


def _is_self(source: Text) -> bool:
    return isinstance(source, str) and source == SELF


def _passages(shape: tuple[int, int]) -> tuple[int, int]:
    passage = min(shape[1], _PASSAGE)
    return -(-shape[0] * shape[1] // passage), passage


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
