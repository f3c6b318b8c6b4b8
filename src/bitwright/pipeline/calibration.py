"""A job's calibration: decide where its text comes from, have the model write its share, and keep the tokens."""

import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from bitwright.allocate.plan import SELF, CalibrationRecord
from bitwright.backend.resources import Capacity
from bitwright.backend.workers import Workers
from bitwright.calibrate import MIN_TOKENS, sampling
from bitwright.calibrate.library import BUILT_IN, SHARE, USUAL_TOKENS, library_windows
from bitwright.calibrate.unfinished import UNFINISHED_FILE, UnfinishedText
from bitwright.calibrate.windows import (
    HELD_OUT_LENGTH,
    HELD_OUT_WINDOWS,
    LONG_WINDOW,
    WINDOW,
    Windows,
    default_text_tokens,
    default_tokens,
    joined,
    lengthened,
)
from bitwright.errors import BitwrightError, UnreachableError
from bitwright.model.weights.inventory import Inventory
from bitwright.pipeline import keys
from bitwright.pipeline.calibration_text import Shape, Share, TextReader, TextSource, is_self
from bitwright.pipeline.request import LIST_NEEDED, Settings
from bitwright.pipeline.source import Source
from bitwright.pipeline.token_files import TokenFiles, load_windows, save_windows
from bitwright.progress import Reporter
from bitwright.sizes import format_size
from bitwright.store.scratch import Saved

#: Mixed with the built-in passages, it is the default text of a model that is too large to write its own.
DEFAULT_DATASET = "NeelNanda/pile-10k@127bfedcd5047750df5ccf3a12979a47bfa0bafa"

#: At max effort, the model adds so many windows of its own to each one that is given.
ADDED_SHARE = 0.25

#: For distillation it writes this share again, up to so many tokens.
FRESH_SHARE = 0.5
FRESH_TOKENS = 8_192

#: The model writes so many tokens from one prompt, since many short passages are quicker than a few long ones.
_PASSAGE_TOKENS = 128
#: The model's own tokens are saved as written, and again as mixed, at eight bytes each time.
_SAVED_TOKEN_BYTES = 16
#: This is allowed for the header of a file of tokens, and for that of each window's pictures.
_HEADER_BYTES = 1024
_TOO_LARGE = "The model is too large to write its own calibration text in the memory that it has"


@dataclass(frozen=True)
class Calibration:
    """The windows of tokens that a model is measured on, with the record that a plan keeps of them."""

    windows: Windows
    record: CalibrationRecord


def token_count(inventory: Inventory, settings: Settings) -> int:
    """Return how many tokens to calibrate on."""
    if settings.tokens:
        return settings.tokens
    if all(map(is_self, settings.sources)) and not inventory.readout:
        return default_text_tokens(inventory, is_max_effort=settings.effort == "max")
    return default_tokens(inventory)


def with_added(tokens: int) -> int:
    """Return a count of tokens together with those that the model adds at max effort."""
    return tokens + int(tokens * ADDED_SHARE)


def writing_bytes(inventory: Inventory, settings: Settings, capacity: Capacity) -> int:
    """Return the most memory that writing text takes at standard effort, or 0 if the model writes none.

    It needs no tokenizer, and so counts as if the built-in passages saved no writing.
    """
    if inventory.readout:
        return 0
    passages = _passages((1, token_count(inventory, settings)))
    by_default = not settings.sources and sampling.is_practical(inventory, passages, capacity, streamed=False)
    writes = by_default or any(map(is_self, settings.sources))
    return sampling.writing_bytes(inventory, passages, capacity) if writes else 0


def expected_passages(inventory: Inventory, settings: Settings, capacity: Capacity) -> tuple[int, int, int]:
    """Return about how many passages the model writes at standard effort, their length, and how many go together."""
    tokens = token_count(inventory, settings) // max(1, len(settings.sources))
    written = tokens - min(int(SHARE * tokens), USUAL_TOKENS)
    count, length = _passages((1, written))
    if not writing_bytes(inventory, settings, capacity):
        return 0, length, 1
    _, at_once = sampling.holding_for(inventory, (count, length), capacity)
    return count, length, at_once


class Calibrator:
    """Provides one job's calibration.

    Text from files is read on construction, so that bad text fails at once. The model writes its own text only in
    `calibrate`. A calibrator that `widens`, as at max effort, adds some of the model's own text to the user's.
    """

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
        self._source = source
        self._settings = settings
        self._work = work
        self._reporter = reporter
        self._workers = workers or Workers(source.resources)
        self._files = TokenFiles(source, work)
        self._shares: list[Share] = []
        self.tokens = token_count(source.inventory, settings)
        #: The bytes that a text may take in the work folder while it is being written.
        self.unfinished_room = sys.maxsize
        #: The calibration, if it can be had without running the model.
        self.ready = self._follow_plan(settings.planned) if settings.planned else self._read_sources()
        self._widens = widens and self._can_widen()

    @property
    def most_tokens(self) -> int:
        """The most tokens that the job will measure on."""
        tokens = self.ready.windows.tokens if self.ready else self.tokens
        return with_added(tokens) if self._widens else tokens

    @property
    def pictures_bytes(self) -> int:
        """The bytes of the calibration's pictures, as the processor made them, or zero if it has none."""
        known = [self.ready.windows] if self.ready else [part for _, part in self._shares if isinstance(part, Windows)]
        pictured = [images for windows in known for images in windows.images if images]
        return sum(_HEADER_BYTES + sum(value.nbytes for value in images.values()) for images in pictured)

    @property
    def unsaved_bytes(self) -> int:
        """The most that `calibrate` leaves in the work folder."""
        if self.ready and self.widened_already() and self._is_saved(self.ready):
            return 0
        held_out = 8 * HELD_OUT_WINDOWS * min(HELD_OUT_LENGTH, self.tokens)
        places = max(self.most_tokens, self.ready.windows.calibration.numel() if self.ready else 0)  # with any padding
        return _SAVED_TOKEN_BYTES * places + held_out + 3 * _HEADER_BYTES + self.pictures_bytes

    def calibrate(self) -> Calibration:
        """Have the model write any text that is lacking, save the tokens, and return the windows to measure on."""
        self.ready = self.ready or self._mix()
        given = self.ready.windows
        record = self.ready.record
        if not self._is_saved(self.ready):
            save_windows(given, self._files.path(record.sha256))
        if self._widens and not self._added_path(given).exists():
            added = self._write(_added_shape(given), self._settings.seed)
            self._save_written(added, self._added_path(given))
        return Calibration(self.widened_already() or given, record)

    def fresh(self, like: Tensor) -> Tensor:
        """Return more of the model's own text, which nothing was measured on, in windows as long as those given."""
        count, length = like.shape
        seed = self._settings.seed + 1
        shape = (max(1, min(int(FRESH_SHARE * count), FRESH_TOKENS // length)), length)
        path = self._files.find_written("fresh", shape, seed)
        if not path.exists():
            self._save_written(self._write(shape, seed), path)
        return load_windows(path).calibration

    def recall(self) -> Windows | None:
        """Return the windows to measure on, if the model has no text left to write. The source must be hashed."""
        shapes = (part for _, part in self._shares if not isinstance(part, Windows))
        if not self.ready and all(self._default_path(shape).exists() for shape in shapes):
            self.ready = self._mix()
        return self.widened_already()

    def widened_already(self) -> Windows | None:
        """Return the windows to measure on, with any added ones, if they can be had without running the model."""
        if not self.ready:
            return None
        given = self.ready.windows
        if not self._widens:
            return given
        added = self._added_path(given)
        return joined([given, load_windows(added)]) if added.exists() else None

    def _follow_plan(self, record: CalibrationRecord) -> Calibration | None:
        """Find the tokens that a plan was measured on: in the work folder, or else by reading its sources again."""
        path = self._files.path(record.sha256)
        if path.exists():
            saved = load_windows(path)
            if saved.sha256 == record.sha256:
                return Calibration(saved, record)
        if record.kind == "list":
            raise BitwrightError(LIST_NEEDED)
        for part in record.parts:
            if part.kind == "file" and not Path(part.name or "").expanduser().exists():
                raise BitwrightError(f"The plan's calibration text, {part.name}, is not here. Give --calibration FILE.")
        found = self._read_sources()
        self._check_unchanged_since(record)
        return found

    def _check_unchanged_since(self, record: CalibrationRecord) -> None:
        """Refuse text that gives other tokens than the plan's, unless another release may have read it otherwise."""
        planned = {part.name: part.sha256 for part in record.parts}
        for source, windows in self._shares:
            if not isinstance(windows, Windows) or planned.get(source.name, windows.sha256) == windows.sha256:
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

    def _read_sources(self) -> Calibration | None:
        """Read the user's sources or the default one. Return the calibration, unless the model has text to write."""
        sources = self._settings.sources
        can_write = self._can_write((1, self.tokens))
        if not can_write and any(map(is_self, sources)):
            self._check_slow_writing()
        reader = TextReader(self._source, self.tokens, self._settings.tokens is not None, self._work, self._reporter)
        if sources or can_write:
            self._shares = reader.read(sources or (SELF,))
        else:
            self._shares = self._read_default_dataset(reader)
        return self._mix() if all(isinstance(part, Windows) for _, part in self._shares) else None

    def _check_slow_writing(self) -> None:
        """Refuse to write text beyond `--max-memory`, and otherwise warn that it will take very long."""
        needed = self._writing_bytes((1, self.tokens))
        limit = self._source.resources.max_memory
        if limit is not None and needed > limit:
            raise BitwrightError(
                f"Writing calibration text needs about {format_size(needed, up=True)} of memory, and --max-memory "
                f"is {format_size(limit)}. Raise the limit, or give --calibration FILE in place of {SELF}."
            )
        self._reporter.notice(f"{_TOO_LARGE}, so part of it is read again for every token. That takes very long.")

    def _read_default_dataset(self, reader: TextReader) -> list[Share]:
        sources = (BUILT_IN, DEFAULT_DATASET) if self.tokens >= 2 * MIN_TOKENS else (DEFAULT_DATASET,)
        self._reporter.notice(
            f"{_TOO_LARGE}, so the Hub data set {DEFAULT_DATASET} is downloaded and used instead. "
            "For other text, give --calibration FILE."
        )
        try:
            return reader.read(sources)
        except UnreachableError as error:
            raise UnreachableError(
                f"{_TOO_LARGE}, and the default data set, {DEFAULT_DATASET}, cannot be reached. "
                f"Give --calibration FILE with your own text, or {SELF} to have it written slowly."
            ) from error

    def _mix(self) -> Calibration:
        """Join the windows of every source, after the model has written its share."""
        parts = [part if isinstance(part, Windows) else self._default_windows(part) for _, part in self._shares]
        records = tuple(self._record(windows, source) for (source, _), windows in zip(self._shares, parts, strict=True))
        if len(parts) == 1:
            return Calibration(parts[0], records[0])
        windows = joined(parts)
        return Calibration(windows, self._record(windows, TextSource("mixed"), records))

    def _record(
        self, windows: Windows, source: TextSource, sources: tuple[CalibrationRecord, ...] = ()
    ) -> CalibrationRecord:
        return CalibrationRecord(
            kind=source.kind,
            name=source.name,
            asked_tokens=self._settings.tokens,
            tokens=windows.tokens,
            length=windows.calibration.shape[1],
            sha256=windows.sha256,
            sources=sources,
        )

    def _is_saved(self, calibration: Calibration) -> bool:
        """Return whether the work folder holds these tokens, and the same held-out ones or else those of the plan."""
        path = self._files.path(calibration.record.sha256)
        if not path.exists():
            return False
        if self._settings.planned:
            return True
        saved = Saved(path)
        held_out = calibration.windows.held_out
        if "held_out" not in saved.tensors:
            return held_out is None
        return held_out is not None and saved.load("held_out").equal(held_out)

    def _can_widen(self) -> bool:
        """Return whether the model can add text of its own to text that has none."""
        if not self.ready or self.ready.record.has_own_text:
            return False
        count, length = _added_shape(self.ready.windows)
        if not count:
            return False
        fits = self._can_write((count, length))
        if not fits:
            self._reporter.notice(
                "The model is too large to add text of its own in the memory that it has, so none is added."
            )
        return fits

    def _added_path(self, given: Windows) -> Path:
        return self._files.find_written("added", given.calibration.shape, self._settings.seed)

    def _default_windows(self, shape: Shape) -> Windows:
        """Return the default text: the built-in passages, and then what the model writes.

        It is saved in short windows, which are joined as this job's options allow.
        """
        released = self._released_default(shape)
        if released:
            return load_windows(released)
        source = self._source
        path = self._default_path(shape)
        if not path.exists():
            count, length = shape
            built_in = library_windows(source.tokenizer, shape)
            written = self._write((count - len(built_in), length), self._settings.seed)
            self._save_written(torch.cat([built_in, written]), path)
        if len(self._shares) > 1:  # The windows of a mix have one length.
            return load_windows(path)
        # A limit on memory was checked for windows of the usual length.
        longest = source.inventory.longest(WINDOW if source.resources.max_memory else LONG_WINDOW)
        return Windows(lengthened(load_windows(path).calibration, longest))

    def _default_path(self, shape: Shape) -> Path:
        return self._released_default(shape) or self._files.written_path("default", shape, self._settings.seed)

    def _released_default(self, shape: Shape) -> Path | None:
        """Return an earlier release's default text. Release 0.3.0 took the same count of tokens for any text."""
        seed = self._settings.seed
        is_alone = len(self._shares) == 1
        if is_alone and self._settings.tokens is None:
            _, length = shape
            usual_shape = (default_tokens(self._source.inventory) // length, length)
            path = self._files.released_path("default", usual_shape, seed)
            if path:
                return path
        path = self._files.released_path("default", shape, seed)
        return path if path and (is_alone or load_windows(path).calibration.shape == shape) else None

    def _can_write(self, shape: Shape) -> bool:
        """Return whether the model can write so much text in reasonable time, and within `--max-memory`."""
        source = self._source
        capacity = self._workers.capacity()
        practical = sampling.is_practical(source.inventory, _passages(shape), capacity, streamed=bool(source.stream))
        return practical and self._writing_bytes(shape) <= (source.resources.max_memory or sys.maxsize)

    def _writing_bytes(self, shape: Shape) -> int:
        return sampling.writing_bytes(self._source.inventory, _passages(shape), self._workers.capacity())

    def _write(self, shape: Shape, seed: int) -> Tensor:
        """Have the model write short passages, and return them as windows of this shape."""
        source = self._source
        for draft in self._work.glob(f"{UNFINISHED_FILE}.*.partial"):  # A run that was killed leaves these.
            draft.unlink()
        unfinished = UnfinishedText(self._work.absolute() / UNFINISHED_FILE, keys.model(source), self.unfinished_room)
        written = sampling.write_text(
            source.model, source.tokenizer, _passages(shape), seed, self._workers, self._reporter, unfinished
        )
        count, length = shape
        return written.flatten()[: count * length].view(shape)

    def _save_written(self, written: Tensor, path: Path) -> None:
        """Save a finished text, and remove the progress that was saved on the way to it."""
        save_windows(Windows(written), path)
        (self._work / UNFINISHED_FILE).unlink(missing_ok=True)


def _passages(shape: Shape) -> Shape:
    """Return the count and the length of the passages that fill windows of this shape."""
    count, length = shape
    passage = min(length, _PASSAGE_TOKENS)
    return -(-count * length // passage), passage


def _added_shape(given: Windows) -> Shape:
    count, length = given.calibration.shape
    return int(count * ADDED_SHARE), length
