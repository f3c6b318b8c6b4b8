"""A folder of files that can be read by byte range."""

import hashlib
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from bitwright.errors import BitwrightError

MAX_SMALL_FILE_BYTES = 256_000_000  # configs, indexes, tokenizers
PIECE_BYTES = 1 << 26

#: A file, a place in it and a length.
Range = tuple[str, int, int]

_IN_HUB_CACHE = re.compile(r"/models--([^/]+)/snapshots/([^/]+)(/.+)?$")


class Span(NamedTuple):
    """Bytes from a file, fewer than asked for if the file ends first."""

    data: bytes
    file_size: int
    status: int | None = None
    content_range: str | None = None


def is_inside(name: str) -> bool:
    """Whether a file name from a stranger's index stays within its folder on every platform."""
    path = PurePosixPath(name)
    plain = name.isprintable() and "\\" not in name and ":" not in name
    return plain and bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def joined(ranges: Iterable[Range]) -> list[Range]:
    """In order, and neighbours as one."""
    found: list[Range] = []
    for file, start, length in sorted(ranges):
        if found and found[-1][0] == file and sum(found[-1][1:]) == start:
            _, start, before = found.pop()
            length += before
        found.append((file, start, length))
    return found


def read_file_into(path: Path, start: int, buffer: memoryview) -> None:
    with path.open("rb") as handle:
        handle.seek(start)
        if handle.readinto(buffer) != len(buffer):
            raise BitwrightError(f"{path} ends within a tensor. Fetch it again.")


class Store(ABC):
    """Where a checkpoint's files are. Safe to read from several threads."""

    #: How many pieces or files are worth reading at once.
    readers = 1
    #: Whether `locate` gives a local path for each file other than the weights.
    is_on_disk = False

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.revision = revision
        self.bytes_read = 0
        self._lock = threading.Lock()
        self._reading_ahead: tuple[threading.Thread, threading.Event] | None = None

    @property
    def public_name(self) -> str:
        """The name that outputs give this store. Of a URL, as of a local path, that is only the last folder."""
        if "://" not in self.name:
            return self.name
        path = re.sub(r"/resolve/[^/]+$", "", unquote(urlsplit(self.name).path))  # as a mirror of the Hub has it
        return PurePosixPath(path).name or "model"

    def listing(self) -> list[str] | None:
        """The files at the top level, or None where they cannot be listed."""
        return None

    def all_files(self) -> list[str]:
        """The files at any depth, where they can be listed."""
        return []

    def subfolders(self) -> list[str]:
        """Return the folders at the top level, where they can be listed."""
        return sorted({file.partition("/")[0] for file in self.all_files() if "/" in file})

    def holds(self, file: str) -> bool:
        """Return whether a file, at any depth, is on disk and within this store's folder."""
        return False

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise `SourceChangedError` if a file that was read from here has other content now."""

    @abstractmethod
    def read_range(self, file: str, start: int, length: int) -> Span | None:
        """Part of a file, or None if there is no such file."""

    @abstractmethod
    def read(self, file: str) -> bytes | None:
        """All of a small file, or None if there is no such file."""

    @abstractmethod
    def locate(self, file: str) -> str:
        """A file's path or URL."""

    def read_into(self, file: str, start: int, buffer: memoryview) -> None:
        for first in range(0, len(buffer), PIECE_BYTES):
            piece = buffer[first : first + PIECE_BYTES]
            span = self.read_range(file, start + first, len(piece))
            if not span or len(span.data) != len(piece):
                raise BitwrightError(f"{self.locate(file)} has gone or shrunk. Try again once it is stable.")
            piece[:] = span.data

    def prefetch(self, ranges: Sequence[Range], *, idle: bool) -> None:
        """Read in the background, so that a cache has these next. What was asked for before is given up."""
        self.stop_prefetching()
        if idle:
            stop = threading.Event()
            self._reading_ahead = threading.Thread(target=self._read_ahead, args=(ranges, stop), daemon=True), stop
            self._reading_ahead[0].start()

    def stop_prefetching(self) -> None:
        if ahead := self._reading_ahead:
            ahead[1].set()
            ahead[0].join()

    def _read_ahead(self, ranges: Sequence[Range], stop: threading.Event) -> None:
        buffer = memoryview(bytearray(min(PIECE_BYTES, max((length for _, _, length in ranges), default=0))))
        with suppress(BitwrightError, OSError):  # the read that needs these bytes will report it
            for file, start, length in ranges:
                for first in range(0, length, PIECE_BYTES):
                    if stop.is_set():
                        return
                    self.read_into(file, start + first, buffer[: length - first])

    def exists(self, file: str) -> bool:
        return file in (self.listing() or ())

    def sha256(self, file: str) -> str | None:
        """A whole file's hash, where it can be had without a download."""
        return None

    def on_disk(self, files: Iterable[str]) -> "LocalStore":
        """A local folder that holds these files, downloaded if need be."""
        raise BitwrightError(f"{self.name} cannot be used by URL for this. Download it and name the folder.")

    def downloads(self, files: Iterable[str]) -> dict[Path, int]:
        """The bytes that `on_disk` would add, and where."""
        return {}

    def _count(self, data: bytes) -> bytes:
        with self._lock:
            self.bytes_read += len(data)
        return data

    def _check_small(self, file: str, size: int) -> None:
        if size > MAX_SMALL_FILE_BYTES:
            raise BitwrightError(
                f"{self.locate(file)} is over {MAX_SMALL_FILE_BYTES:,} bytes. Check that it is genuine."
            )


class LocalStore(Store):
    readers = 8
    is_on_disk = True

    def __init__(self, folder: Path, name: str | None = None, revision: str | None = None) -> None:
        resolved = folder.resolve()
        if name is None and (cached := _IN_HUB_CACHE.search(resolved.as_posix())):
            name, revision = cached[1].replace("--", "/") + (cached[3] or ""), cached[2]
        super().__init__(name or resolved.name, revision)
        self.folder = folder

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalStore, (self.folder.absolute(), self.name, self.revision)

    def listing(self) -> list[str]:
        return sorted(path.name for path in self.folder.iterdir() if path.is_file())

    def all_files(self) -> list[str]:
        return sorted(path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file())

    def subfolders(self) -> list[str]:
        return sorted(path.name for path in self.folder.iterdir() if path.is_dir())

    def holds(self, file: str) -> bool:
        path = self.folder / file
        in_hub_cache = self.revision is not None  # where every file is a link to a blob outside the snapshot
        return path.is_file() and (in_hub_cache or path.resolve().is_relative_to(self.folder.resolve()))

    def read_range(self, file: str, start: int, length: int) -> Span | None:
        path = self.folder / file
        try:
            if not path.is_file():
                return None
            with path.open("rb") as handle:
                size = handle.seek(0, 2)
                handle.seek(min(start, size))
                return Span(self._count(handle.read(max(0, min(length, size - start)))), size)
        except OSError as error:
            raise BitwrightError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error

    def read(self, file: str) -> bytes | None:
        probe = self.read_range(file, 0, 0)
        if probe is None:
            return None
        self._check_small(file, probe.file_size)
        span = self.read_range(file, 0, probe.file_size)
        return span.data if span else None

    def read_into(self, file: str, start: int, buffer: memoryview) -> None:
        read_file_into(self.folder / file, start, buffer)

    def locate(self, file: str) -> str:
        return str(self.folder / file)

    def sha256(self, file: str) -> str:
        with (self.folder / file).open("rb") as handle:
            return hashlib.file_digest(handle, "sha256").hexdigest()

    def on_disk(self, files: Iterable[str]) -> "LocalStore":
        return self
