"""A store is a folder of files that can be read by byte range. This module has the interface and the local store."""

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

#: Configs, indexes and tokenizers are read whole, and refused above this size.
MAX_SMALL_FILE_BYTES = 256_000_000
#: Longer ranges are read in pieces of this size.
PIECE_BYTES = 1 << 26

#: A range is a file's name, an offset in the file and a length.
Range = tuple[str, int, int]

_IN_HUB_CACHE = re.compile(r"/models--([^/]+)/snapshots/([^/]+)(/.+)?$")


class Span(NamedTuple):
    """A span holds the bytes read from a file. They are fewer than were asked for if the file ends first."""

    data: bytes
    file_size: int
    status: int | None = None
    content_range: str | None = None


def is_inside(name: str) -> bool:
    """Return whether a file name from an untrusted index stays within its folder on every platform."""
    path = PurePosixPath(name)
    plain = name.isprintable() and "\\" not in name and ":" not in name
    return plain and bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def joined(ranges: Iterable[Range]) -> list[Range]:
    """Sort byte ranges, and merge those that are adjacent in one file."""
    merged: list[Range] = []
    for file, start, length in sorted(ranges):
        if merged:
            last_file, last_start, last_length = merged[-1]
            if last_file == file and last_start + last_length == start:
                merged[-1] = (file, last_start, last_length + length)
                continue
        merged.append((file, start, length))
    return merged


def read_file_into(path: Path, start: int, buffer: memoryview) -> None:
    """Fill a buffer with a local file's bytes from `start` on, and refuse a file that ends too soon."""
    with path.open("rb") as handle:
        handle.seek(start)
        if handle.readinto(buffer) != len(buffer):
            raise BitwrightError(f"{path} ends within a tensor. Fetch it again.")


class Store(ABC):
    """A store holds a checkpoint's files. Several threads may read from it at once."""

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
        """Return the name that outputs give this store. Of a URL or a local path, that is only the last folder."""
        if "://" not in self.name:
            return self.name
        path = unquote(urlsplit(self.name).path)
        path = re.sub(r"/resolve/[^/]+$", "", path)  # The URL of a mirror of the Hub ends in the revision.
        return PurePosixPath(path).name or "model"

    def listing(self) -> list[str] | None:
        """Return the files at the top level, or None if the store cannot list them."""
        return None

    def all_files(self) -> list[str]:
        """Return the files at any depth, or an empty list if the store cannot list them."""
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
        """Return part of a file, or None if there is no such file."""

    @abstractmethod
    def read(self, file: str) -> bytes | None:
        """Return all of a small file, or None if there is no such file."""

    @abstractmethod
    def locate(self, file: str) -> str:
        """Return a file's path or URL."""

    def read_into(self, file: str, start: int, buffer: memoryview) -> None:
        """Fill a buffer with a file's bytes from `start` on."""
        for first in range(0, len(buffer), PIECE_BYTES):
            piece = buffer[first : first + PIECE_BYTES]
            span = self.read_range(file, start + first, len(piece))
            if not span or len(span.data) != len(piece):
                raise BitwrightError(f"{self.locate(file)} has gone or shrunk. Try again once it is stable.")
            piece[:] = span.data

    def prefetch(self, ranges: Sequence[Range], *, idle: bool) -> None:
        """Read these ranges in the background, so that a cache has them when they are needed.

        Any earlier prefetch is stopped. A new one starts only if the host's processor is `idle`.
        """
        self.stop_prefetching()
        if idle:
            stop = threading.Event()
            thread = threading.Thread(target=self._read_ahead, args=(ranges, stop), daemon=True)
            self._reading_ahead = (thread, stop)
            thread.start()

    def stop_prefetching(self) -> None:
        """Stop the background reads, and wait for the one under way."""
        if self._reading_ahead:
            thread, stop = self._reading_ahead
            stop.set()
            thread.join()

    def _read_ahead(self, ranges: Sequence[Range], stop: threading.Event) -> None:
        longest = max((length for _, _, length in ranges), default=0)
        buffer = memoryview(bytearray(min(PIECE_BYTES, longest)))
        with suppress(BitwrightError, OSError):  # The read that needs these bytes will report the error.
            for file, start, length in ranges:
                for first in range(0, length, PIECE_BYTES):
                    if stop.is_set():
                        return
                    self.read_into(file, start + first, buffer[: length - first])

    def exists(self, file: str) -> bool:
        """Return whether there is such a file at the top level."""
        return file in (self.listing() or ())

    def sha256(self, file: str) -> str | None:
        """Return a whole file's hash, or None if that would take a download."""
        return None

    def on_disk(self, files: Iterable[str]) -> "LocalStore":
        """Return a local folder that holds these files, and download them if need be."""
        raise BitwrightError(f"{self.name} cannot be used by URL for this. Download it and name the folder.")

    def downloads(self, files: Iterable[str]) -> dict[Path, int]:
        """Return the bytes that `on_disk` would download, by the folder that they would go to."""
        return {}

    def _count(self, data: bytes) -> bytes:
        """Add these bytes to `bytes_read`, and return them."""
        with self._lock:
            self.bytes_read += len(data)
        return data

    def _check_small(self, file: str, size: int) -> None:
        if size > MAX_SMALL_FILE_BYTES:
            raise BitwrightError(
                f"{self.locate(file)} is over {MAX_SMALL_FILE_BYTES:,} bytes. Check that it is genuine."
            )


class LocalStore(Store):
    """This store is a folder on this machine. A snapshot in the Hub's cache is named after its repository."""

    readers = 8
    is_on_disk = True

    def __init__(self, folder: Path, name: str | None = None, revision: str | None = None) -> None:
        resolved = folder.resolve()
        cached = _IN_HUB_CACHE.search(resolved.as_posix())
        if name is None and cached:
            repository, revision, subfolder = cached.groups(default="")
            name = repository.replace("--", "/") + subfolder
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
        in_hub_cache = self.revision is not None  # There, every file is a link to a blob outside the snapshot.
        return path.is_file() and (in_hub_cache or path.resolve().is_relative_to(self.folder.resolve()))

    def read_range(self, file: str, start: int, length: int) -> Span | None:
        path = self.folder / file
        try:
            if not path.is_file():
                return None
            with path.open("rb") as handle:
                size = handle.seek(0, 2)
                handle.seek(min(start, size))
                available = max(0, min(length, size - start))
                return Span(self._count(handle.read(available)), size)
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
